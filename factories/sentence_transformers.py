"""The factory for models that embed and do not generate. It reads them as sentence-transformers does."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.errors import OptionError
from autodeploy.factories.base import ExportInfo, ModelFactoryRegistry
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.factories.classification import find_scoring_factory
from autodeploy.factories.image_text import choose_factory
from autodeploy.factories.pooling_factory import (
    ACTIVATIONS,
    GENERAL_SETTINGS,
    SETTINGS,
    PoolingFactory,
    has_modules,
    is_encoder,
    list_modules,
    module_inputs,
    prompts_of,
)
from autodeploy.factories.tensor_index import list_tensors
from autodeploy.ops.pooling import MODES, Dense, Pooling
from autodeploy.store import hub

# The names of `MODES` in the configs of earlier releases.
_OLD_MODE_NAMES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
# The class of a model that was trained for a task, such as a reranker. Its result is its head's, and no embedding.
_TASK_HEAD = re.compile(r"For(?!MaskedLM|PreTraining|CausalLM)[A-Z]")
# Settings that must have these values, if they have any.
_PLAIN = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings", "processing_kwargs": None}


@ModelFactoryRegistry.register("SentenceTransformer")
class SentenceTransformerFactory(PoolingFactory):
    """The factory for an embedding model: one that sentence-transformers has saved, or a plain one such as BERT.

    If it lists modules, they must be a Transformer, Pooling, any number of Dense and optionally Normalize, in that
    order. It takes the same arguments as `AutoModelForCausalLMFactory`.
    """

    auto_class = "AutoModel"
    _purpose = "embeddings"

    @cached_property
    def pooling(self) -> Pooling:  # type: ignore[override]
        """How the hidden states of a text become its embedding."""
        if not has_modules(self):
            mode = "lasttoken" if _is_causal_lm(self.config.to_dict()) else "mean"
            return Pooling((mode,), normalize=False)
        settings = self._read_settings(_PLAIN)
        if "message" in (settings.get("modality_config") or ()):
            raise self._unsupported(f'"message" in the modality_config of its {SETTINGS} puts texts in a chat template')
        general = self._read_if_present(GENERAL_SETTINGS)
        paths, normalize = self._read_modules()
        pooling_folder, *dense_folders = [hub.fetch_inside(self._model, Path(self.model), path) for path in paths]
        pooling_config = hub.read_json(pooling_folder / "config.json")
        return Pooling(
            self._pooling_modes(pooling_config),
            [self._read_dense(folder) for folder in dense_folders],
            normalize=normalize,
            dimensions=general.get("truncate_dim"),
            prompts=prompts_of(general),
            default_prompt=general.get("default_prompt_name"),
            include_prompt=pooling_config.get("include_prompt", True),
            lower_case=bool(settings.get("do_lower_case")),
        )

    def _read_modules(self) -> tuple[list[str], bool]:
        """Returns the subfolders of the Pooling module and of each Dense module, and whether Normalize follows."""
        types, paths = list_modules(self)
        normalize = types[-1:] == ["Normalize"]
        end = len(types) - 1 if normalize else len(types)
        if types[:2] != ["Transformer", "Pooling"] or paths[0] != "" or set(types[2:end]) - {"Dense"}:
            raise self._unsupported(
                f"its modules are {', '.join(types)}, and only a Transformer in the folder itself, Pooling, any Dense"
                " and Normalize are supported, in that order"
            )
        return paths[1:end], normalize

    def _pooling_modes(self, config: dict[str, Any]) -> tuple[str, ...]:
        old_style = []
        for mode, old_name in zip(MODES, _OLD_MODE_NAMES, strict=True):
            if config.get(f"pooling_mode_{old_name}"):
                old_style.append(mode)
        stated = config.get("pooling_mode") or old_style or "mean"
        modes = (stated,) if isinstance(stated, str) else tuple(stated)
        if any(mode not in MODES for mode in modes):
            raise self._unsupported(f"its pooling mode {stated!r} is not supported")
        return modes

    def _read_dense(self, folder: Path) -> Dense:
        config = hub.read_json(folder / "config.json")
        activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
        features = {config.get(name) or "sentence_embedding" for name in ("module_input_name", "module_output_name")}
        if activation not in ACTIVATIONS or config.get("use_residual") or features != {"sentence_embedding"}:
            raise self._unsupported(f"its module {folder.name} is more than a linear layer with a common activation")
        stored = list_tensors(hub.weight_files(folder))
        tensors = {key: entry.read().float().clone() for key, entry in stored.items()}
        if "linear.weight" not in tensors:
            raise self._unsupported(f"its module {folder.name} has no linear.weight")
        return Dense(tensors["linear.weight"], tensors.get("linear.bias"), ACTIVATIONS[activation])

    def _build_model(self, device: str, dtype: torch.dtype = torch.float32) -> nn.Module:
        if self.config.is_encoder_decoder:
            raise OptionError(f"{self._model!r} is an encoder-decoder model, which is not supported.")
        module: Any = super()._build_model(device, dtype)
        if getattr(module, "pooler", None) is not None:  # It plays no part, and many checkpoints lack it.
            module.pooler = None
            ignored = module._keys_to_ignore_on_load_unexpected or ()
            module._keys_to_ignore_on_load_unexpected = [*ignored, "pooler"]
        return module

    def get_export_infos(self, model: Any) -> list[ExportInfo]:
        (info,) = super().get_export_infos(model)
        return [replace(info, forward=_hidden_states, run_piece=None)]


def _only_embeds(factory: AutoModelForCausalLMFactory) -> bool:
    """Returns whether a checkpoint is for embeddings, or is a text model that cannot generate."""
    if has_modules(factory):
        return True
    saved = hub.read_json(Path(factory.model, "config.json")) | factory.model_kwargs
    if _is_causal_lm(saved) and saved.get("is_decoder", True):  # Most models are settled without a slow import.
        return False
    config = factory.config
    if config.is_encoder_decoder or any(_TASK_HEAD.search(name) for name in config.architectures or ()):
        return False
    return is_encoder(config) or _is_decoder_without_head(config)


def _is_causal_lm(config: dict[str, Any]) -> bool:
    """Returns whether a config names a causal language model, by the rule of sentence-transformers."""
    architectures = config.get("architectures") or [""]
    return str(architectures[0]).endswith("ForCausalLM") and bool(config.get("is_causal", True))


def _is_decoder_without_head(config: Any) -> bool:
    """Returns whether a decoder was saved without its LM head, for which its embeddings do not stand in."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or config.get_text_config() is not config:
        return False
    is_base_model = config.architectures == [MODEL_MAPPING_NAMES.get(config.model_type)]
    return is_base_model and not getattr(config, "tie_word_embeddings", False)


def _hidden_states(model: nn.Module, input_ids: Tensor, position_ids: Tensor) -> Tensor:
    """Runs the model for its last hidden states."""
    return model(**module_inputs(model, input_ids, position_ids))[0]


def choose_any_factory(**options: Any) -> AutoModelForCausalLMFactory:
    """Creates the factory for `model_factory="auto"`: for a model that generates, embeds or scores.

    Args:
        **options: The arguments of `AutoModelForCausalLMFactory`.
    """
    factory = choose_factory(**options)
    scoring_factory = find_scoring_factory(factory)
    if scoring_factory:
        return scoring_factory(**options)
    if _only_embeds(factory):
        return SentenceTransformerFactory(**options)
    return factory
