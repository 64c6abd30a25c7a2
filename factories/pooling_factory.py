"""What the factories for models that embed or score have in common: the files of sentence-transformers."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.errors import CheckpointError
from autodeploy.factories.base import ExportInfo
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory, stated_positions
from autodeploy.store import hub
from autodeploy.utils.gc import gc_paused

SETTINGS = "sentence_bert_config.json"
GENERAL_SETTINGS = "config_sentence_transformers.json"
# Our names for PyTorch's modules.
ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu", "Sigmoid": "sigmoid"}
_MODULES = "modules.json"
_UNSUPPORTED_SETTINGS = (
    *("query_length", "document_length", "query_expansion"),
    *("model_args", "config_args", "tokenizer_args"),
    *("model_kwargs", "config_kwargs", "processor_kwargs"),
)


class PoolingFactory(AutoModelForCausalLMFactory):
    """The base class of the factories for models that do not generate. A subclass defines `pooling`."""

    _purpose: str  # For error messages.

    def _unsupported(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._model!r} cannot be used for {self._purpose}, because {reason}.")

    def _read_if_present(self, name: str) -> dict[str, Any]:
        self.prefetch_checkpoint(skip_loading_weights=True)
        path = Path(self.model, name)
        if not path.exists():
            return {}
        return hub.read_json(path)

    def _read_settings(self, required: dict[str, Any]) -> dict[str, Any]:
        """Reads the Transformer module's settings. Those in `required` must have these values, if they have any."""
        settings = self._read_if_present(SETTINGS)
        for name, supported in (required | dict.fromkeys(_UNSUPPORTED_SETTINGS)).items():
            if settings.get(name) and settings[name] != supported:
                raise self._unsupported(f"{name} in its {SETTINGS} is not supported")
        return settings

    def get_export_infos(self, model: Any) -> list[ExportInfo]:
        (info,) = super().get_export_infos(model)
        limit = self._max_length(model, stated_positions(self.config.get_text_config()))
        has_causal_layers = any(getattr(part, "is_causal", False) for part in model.modules())
        is_bidirectional = not (has_causal_layers and getattr(self.config, "is_causal", True))
        return [replace(info, max_positions=limit, is_two_way=is_bidirectional)]

    def _max_length(self, model: Any, max_positions: int | None) -> int | None:
        """Returns the most tokens of a text: the lower of the checkpoint's setting and the model's own limit."""
        stated = self._read_if_present(SETTINGS).get("max_seq_length")
        if not stated:
            stated = self._read_if_present("tokenizer_config.json").get("model_max_length")
        limits = [stated]
        if max_positions:
            limits.append(max_positions - _first_position(model))
        # A tokenizer without a limit states a huge one.
        return min((int(limit) for limit in limits if limit and limit < 2**31), default=None)


def has_modules(factory: AutoModelForCausalLMFactory) -> bool:
    """Returns whether sentence-transformers has saved the checkpoint, with its list of modules."""
    factory.prefetch_checkpoint(skip_loading_weights=True)
    return Path(factory.model, _MODULES).exists()


def list_modules(factory: AutoModelForCausalLMFactory) -> tuple[list[str], list[str]]:
    """Returns the class and the subfolder of each module that sentence-transformers has saved, if it has."""
    if not has_modules(factory):
        return [], []
    file = Path(factory.model, _MODULES)
    try:
        modules = hub.read_json_list(file)
        return [module["type"].rpartition(".")[2] for module in modules], [module["path"] for module in modules]
    except (KeyError, TypeError, AttributeError) as error:
        raise hub.damaged(file, error) from None


def prompts_of(general_settings: dict[str, Any]) -> dict[str, str]:
    """Returns a checkpoint's prompts by name."""
    return {name: text or "" for name, text in (general_settings.get("prompts") or {}).items()}


def is_encoder(config: Any) -> bool:
    """Returns whether a model's attention is bidirectional. transformers can build many encoders as decoders too."""
    with gc_paused():
        from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    if not getattr(config, "is_causal", True):
        return True
    if getattr(config, "is_decoder", False) or getattr(config, "causal", False):
        return False
    remote_classes = getattr(config, "auto_map", None)
    if remote_classes and "AutoModelForCausalLM" in remote_classes:
        return False
    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or "AutoModelForMaskedLM" in (remote_classes or ())


def module_inputs(model: nn.Module, input_ids: Tensor, position_ids: Tensor) -> dict[str, Any]:
    """Returns the keywords with which a module is called on whole texts.

    Only the export is given the positions. The reference counts them itself, so verification shows that they agree.
    """
    inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), "use_cache": False}
    if torch.compiler.is_exporting():
        inputs["position_ids"] = position_ids + _first_position(model)
    return inputs


def _first_position(model: Any) -> int:
    """Returns the position id of the first token. RoBERTa and similar models count from after their padding index."""
    embeddings = getattr(getattr(model, "base_model", model), "embeddings", None)
    padding_index = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    if padding_index is None:
        return 0
    return padding_index + 1
