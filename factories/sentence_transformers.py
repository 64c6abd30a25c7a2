"""The factory for checkpoints of sentence-transformers, which embed and do not generate."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.errors import CheckpointError, OptionError
from autodeploy.factories import hub
from autodeploy.factories.base import ExportInfo, ModelFactoryRegistry
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.factories.image_text import choose_factory
from autodeploy.factories.tensor_index import list_file
from autodeploy.ops.pooling import MODES, Dense, Pooling

_MODULES = "modules.json"
_SETTINGS = "sentence_bert_config.json"
_OLD_MODE_NAMES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu", "Sigmoid": "sigmoid"}
# Settings that must have these values, if they have any.
_PLAIN = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    **dict.fromkeys(("processing_kwargs", "query_length", "document_length", "query_expansion")),
    **dict.fromkeys(("model_args", "config_args", "tokenizer_args")),
    **dict.fromkeys(("model_kwargs", "config_kwargs", "processor_kwargs")),
}


@ModelFactoryRegistry.register("SentenceTransformer")
class SentenceTransformerFactory(AutoModelForCausalLMFactory):
    auto_class = "AutoModel"

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._model!r} cannot be used for embeddings, because {reason}.")

    def _optional(self, name: str) -> dict[str, Any]:
        self.prefetch_checkpoint(skip_loading_weights=True)
        return hub.read_json(path) if (path := Path(self.model, name)).exists() else {}

    @cached_property
    def pooling(self) -> Pooling:  # type: ignore[override]
        own = self._optional(_SETTINGS)
        general = self._optional("config_sentence_transformers.json")
        if unknown := [name for name, plain in _PLAIN.items() if own.get(name) and own[name] != plain]:
            raise self._refusal(f"{unknown[0]} in its {_SETTINGS} is not supported")
        if "message" in (own.get("modality_config") or ()):
            raise self._refusal(f'"message" in the modality_config of its {_SETTINGS} puts texts in a chat template')
        try:
            modules = [
                (x["type"].rpartition(".")[2], x["path"]) for x in hub.read_json_list(Path(self.model, _MODULES))
            ]
        except (KeyError, TypeError, AttributeError) as error:
            raise hub.damaged(Path(self.model, _MODULES), error) from None
        kinds = [kind for kind, _ in modules]
        dense = kinds[2 : len(kinds) - (kinds[-1:] == ["Normalize"])]
        if modules[:1] != [("Transformer", "")] or kinds[1:2] != ["Pooling"] or set(dense) - {"Dense"}:
            raise self._refusal(
                f"its modules are {', '.join(kinds)}, and only a Transformer in the folder itself, Pooling, any Dense"
                " and Normalize are supported, in that order"
            )
        config, *layers = (
            hub.fetch_inside(self._model, Path(self.model), path) for _, path in modules[1 : 2 + len(dense)]
        )
        settings = hub.read_json(config / "config.json")
        old = [mode for mode, name in zip(MODES, _OLD_MODE_NAMES, strict=True) if settings.get(f"pooling_mode_{name}")]
        modes = [stated] if isinstance(stated := settings.get("pooling_mode") or old or "mean", str) else stated
        if any(mode not in MODES for mode in modes):
            raise self._refusal(f"its pooling mode {stated!r} is not supported")
        return Pooling(
            tuple(modes),
            list(map(self._dense, layers)),
            normalize=kinds[-1] == "Normalize",
            dimensions=general.get("truncate_dim"),
            prompts={name: text or "" for name, text in (general.get("prompts") or {}).items()},
            default_prompt=general.get("default_prompt_name"),
            include_prompt=settings.get("include_prompt", True),
            lower_case=bool(own.get("do_lower_case")),
        )

    def _dense(self, folder: Path) -> Dense:
        config = hub.read_json(folder / "config.json")
        activation = str(config.get("activation_function", "Tanh")).rpartition(".")[2]
        features = {config.get(name) or "sentence_embedding" for name in ("module_input_name", "module_output_name")}
        if activation not in _ACTIVATIONS or config.get("use_residual") or features != {"sentence_embedding"}:
            raise self._refusal(f"its module {folder.name} is more than a linear layer with a common activation")
        tensors = {
            key: x.read().float().clone() for path in hub.weight_files(folder) for key, x in list_file(path).items()
        }
        if "linear.weight" not in tensors:
            raise self._refusal(f"its module {folder.name} has no linear.weight")
        return Dense(tensors["linear.weight"], tensors.get("linear.bias"), _ACTIVATIONS[activation])

    def _build_model(self, device: str, dtype: torch.dtype = torch.float32) -> nn.Module:
        if self.config.is_encoder_decoder:
            raise OptionError(f"{self._model!r} is an encoder-decoder model, which is not supported.")
        module: Any = super()._build_model(device, dtype)
        if getattr(module, "pooler", None) is not None:  # It plays no part, and many checkpoints lack it.
            module.pooler = None
            module._keys_to_ignore_on_load_unexpected = [*(module._keys_to_ignore_on_load_unexpected or ()), "pooler"]
        return module

    def get_export_infos(self, model: Any) -> list[ExportInfo]:
        (info,) = super().get_export_infos(model)
        stated = self._optional(_SETTINGS).get("max_seq_length")
        stated = stated or self._optional("tokenizer_config.json").get("model_max_length")
        limits = (stated, info.max_positions and info.max_positions - _first_position(model))
        limit = min((int(x) for x in limits if x and x < 2**31), default=None)
        is_two_way = not any(getattr(part, "is_causal", False) for part in model.modules())
        return [ExportInfo(_hidden_states, info.embedding, max_positions=limit, is_two_way=is_two_way)]


def _first_position(model: Any) -> int:
    """RoBERTa and its like count from after their padding token."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    return 0 if (padding := getattr(table, "padding_idx", None)) is None else padding + 1


def _hidden_states(model: nn.Module, input_ids: Tensor, position_ids: Tensor) -> Tensor:
    """A trace gets the positions. The reference counts them itself, so verification shows that they are the same."""
    own = {"position_ids": position_ids + _first_position(model)} if torch.compiler.is_exporting() else {}
    return model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False, **own)[0]


def choose_any_factory(**options: Any) -> AutoModelForCausalLMFactory:
    factory = choose_factory(**options)
    return SentenceTransformerFactory(**options) if Path(factory.model, _MODULES).exists() else factory
