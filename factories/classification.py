"""The factories for models that score texts: classifiers, cross-encoders, and rerankers built on a language model."""

import inspect
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from autodeploy.errors import OptionError
from autodeploy.factories import token_logits
from autodeploy.factories.base import ExportInfo, ModelFactoryRegistry
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.factories.pooling_factory import (
    ACTIVATIONS,
    GENERAL_SETTINGS,
    SETTINGS,
    PoolingFactory,
    is_encoder,
    list_modules,
    prompts_of,
)
from autodeploy.ops.pooling import Head, Pooling
from autodeploy.store import hub


class _ScoringFactory(PoolingFactory):
    """A factory whose model gives logits for labels. Pairs are scored as sentence-transformers' CrossEncoder does."""

    _purpose = "scoring"
    _task: str  # The `transformer_task` of sentence-transformers.

    def _read_head(self) -> Head:
        """Returns what the model's config says about its labels."""
        raise NotImplementedError

    @cached_property
    def pooling(self) -> Pooling:  # type: ignore[override]
        """How the model's outputs become scores."""
        settings = self._read_settings({"transformer_task": self._task})
        general = self._read_if_present(GENERAL_SETTINGS)
        processing = {name: options for name, options in (settings.get("processing_kwargs") or {}).items() if options}
        if processing.keys() - {"chat_template"}:
            raise self._unsupported(f"processing_kwargs in its {SETTINGS} has more than chat_template")
        head = self._read_head()
        head.score_activation = self._score_activation(general, len(head.labels))
        head.chat_template_kwargs = processing.get("chat_template", {})
        if settings.get("modality_config"):
            head.uses_chat_template = "message" in settings["modality_config"]
        return Pooling(
            prompts=prompts_of(general),
            default_prompt=general.get("default_prompt_name"),
            lower_case=bool(settings.get("do_lower_case")),
            head=head,
        )

    def _score_activation(self, general_settings: dict[str, Any], num_labels: int) -> str | None:
        stated = (
            general_settings.get("activation_fn")
            or (getattr(self.config, "sentence_transformers", None) or {}).get("activation_fn")
            or getattr(self.config, "sbert_ce_default_activation_function", None)
        )
        if not stated:
            return "sigmoid" if num_labels == 1 else None
        name = str(stated).rpartition(".")[2]
        known = ACTIVATIONS | {"Softmax": "softmax"}
        if not str(stated).startswith("torch.") or name not in known:
            raise self._unsupported(f"its activation {stated!r} is none of PyTorch's {', '.join(known)}")
        return known[name]


class _ClassificationFactory(_ScoringFactory):
    """A factory for a model with a classification head."""

    def _read_head(self) -> Head:
        config = self.config
        labels = [str(config.id2label.get(index, f"LABEL_{index}")) for index in range(config.num_labels)]
        head = Head(labels, "all", columns=list(range(len(labels))), label_activation="softmax")
        if config.problem_type == "regression":
            head.label_activation = None
        elif config.problem_type == "multi_label_classification" or len(labels) == 1:
            head.label_activation = "sigmoid"
        head.num_token_types = getattr(config, "type_vocab_size", 2) or 1
        return head

    def get_export_infos(self, model: Any) -> list[ExportInfo]:
        (info,) = super().get_export_infos(model)
        head = self.pooling.head
        assert head
        has_parameter = "token_type_ids" in inspect.signature(model.forward).parameters
        takes_token_types = has_parameter and info.is_two_way and head.num_token_types > 1
        info = replace(
            info,
            forward=partial(token_logits.for_each_token, head),
            reference_forward=partial(token_logits.checked, head),
            run_piece=partial(token_logits.run_unmodified, takes_token_types),
            takes_token_types=takes_token_types,
        )
        return [info]


@ModelFactoryRegistry.register("AutoModelForSequenceClassification")
class SequenceClassificationFactory(_ClassificationFactory):
    """The factory for a classifier of texts, a reward model or a cross-encoder.

    It takes the same arguments as `AutoModelForCausalLMFactory`.
    """

    auto_class = "AutoModelForSequenceClassification"
    _task = "sequence-classification"

    def _read_head(self) -> Head:
        head = super()._read_head()
        config = self.config
        if getattr(config, "is_causal", True) and is_encoder(config):
            return replace(head, reads="first")
        return replace(head, reads="last", pad_token_id=getattr(config.get_text_config(), "pad_token_id", None))


@ModelFactoryRegistry.register("AutoModelForTokenClassification")
class TokenClassificationFactory(_ClassificationFactory):
    """The factory for a classifier of tokens. It takes the same arguments as `AutoModelForCausalLMFactory`."""

    auto_class = "AutoModelForTokenClassification"
    _task = "token-classification"


@ModelFactoryRegistry.register("CausalLMReranker")
class CausalLMRerankerFactory(_ScoringFactory):
    """The factory for a language model that reranks. Its score is the next token's logit for "yes", less that for "no".

    A checkpoint of sentence-transformers names those tokens in its LogitScore module. It takes the same arguments as
    `AutoModelForCausalLMFactory`.
    """

    _task = "text-generation"

    def _read_head(self) -> Head:
        true_id, false_id = self._read_token_ids()
        for token in (true_id, 0 if false_id is None else false_id):
            if type(token) is not int or not 0 <= token < self.vocab_size_padded:
                raise self._unsupported(f"its LogitScore module names the token {token!r}, which the model lacks")
        return Head(["relevant"], "last", [true_id], false_id, label_activation="sigmoid", uses_chat_template=True)

    def _read_token_ids(self) -> tuple[Any, Any]:
        types, paths = list_modules(self)
        if types[1:] == ["LogitScore"]:
            folder = hub.fetch_inside(self._model, Path(self.model), paths[1])
            config = hub.read_json(folder / "config.json")
            return config.get("true_token_id"), config.get("false_token_id")
        vocabulary = self.init_tokenizer().get_vocab()
        if not {"yes", "no"} <= vocabulary.keys():
            raise OptionError(
                f'{self._model!r} cannot rerank, because its tokenizer lacks "yes" or "no". Save it with a LogitScore'
                " module of sentence-transformers, which names other tokens."
            )
        return vocabulary["yes"], vocabulary["no"]


def find_scoring_factory(factory: AutoModelForCausalLMFactory) -> type[AutoModelForCausalLMFactory] | None:
    """Returns the class of factory for a checkpoint that scores texts, and None for any other."""
    types, paths = list_modules(factory)
    if types == ["Transformer", "LogitScore"] and not paths[0]:
        return CausalLMRerankerFactory
    if types[1:] or any(paths):
        return None
    saved = hub.read_json(Path(factory.model, "config.json")) | factory.model_kwargs
    architecture = str((saved.get("architectures") or [""])[0])
    if architecture.endswith("ForSequenceClassification"):
        return SequenceClassificationFactory
    if architecture.endswith("ForTokenClassification"):
        return TokenClassificationFactory
    return None
