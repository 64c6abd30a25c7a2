"""The factory for a model in a GGUF file."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from autodeploy.errors import OptionError, describe
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.factories.checkpoint import Checkpoint
from autodeploy.factories.gguf.architectures import architecture_of
from autodeploy.factories.gguf.blocks import has_kernel, is_widened
from autodeploy.factories.gguf.config import config_fields
from autodeploy.factories.gguf.file import GgufFile
from autodeploy.factories.gguf.tokenizer import Vocabulary
from autodeploy.factories.gguf.weights import GgufCheckpoint
from autodeploy.factories.overrides import apply_overrides
from autodeploy.store import gguf_files
from autodeploy.utils.gc import gc_paused

logger = logging.getLogger(__name__)

# The sampling defaults in a file's metadata, each with its key in generation_config.json.
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GgufFactory(AutoModelForCausalLMFactory):
    """The factory for a GGUF file, which holds a model's config, tokenizer and weights.

    Its `model` is the file, or the first part of a split one.
    """

    _parts: list[Path] | None = None

    @property
    def model(self) -> str:
        return str(self._parts[0]) if self._parts else self._model

    @property
    def source_revision(self) -> str | None:
        return gguf_files.commit_of(Path(self.model))

    @property
    def has_config(self) -> bool:
        return True

    def prefetch_checkpoint(self, force: bool = False, skip_loading_weights: bool | None = None) -> None:
        if force or self._parts is None:  # The config is in the same file as the weights.
            self._parts = gguf_files.fetch(self._model, self.revision)

    @cached_property
    def _file(self) -> GgufFile:
        self.prefetch_checkpoint()
        assert self._parts
        return GgufFile(self._parts)

    @cached_property
    def config(self) -> Any:
        """The transformers config that the file's metadata describes, with `model_kwargs` applied."""
        fields = config_fields(self._file, architecture_of(self._file))
        with gc_paused():
            from transformers import AutoConfig

            try:
                config = AutoConfig.for_model(**fields)
            except Exception as error:
                raise self._file.error(f"has metadata that transformers cannot use ({describe(error)})") from error
        if "full_attention" in fields["rope_parameters"] and "rope_type" in config.rope_parameters:
            raise self._file.error("has a RoPE for each type of layer, which needs a later release of transformers")
        if self.model_kwargs:
            return apply_overrides(config, fields, self.model_kwargs)
        return config

    def init_tokenizer(self) -> Any:
        if self._tokenizer and self._tokenizer != self._model:
            return self._load_auto_tokenizer()
        if self.tokenizer_revision or self.tokenizer_kwargs.get("use_fast") is False:
            raise OptionError(
                "The tokenizer in a GGUF file has no tokenizer_revision and no slow mode. Leave those options unset, or"
                " name another tokenizer."
            )
        strips_after_special = architecture_of(self._file).strips_after_special
        with gc_paused():
            return Vocabulary(self._file).tokenizer(strips_after_special, self.tokenizer_kwargs)

    def get_eos_token_ids(self) -> list[int]:
        if "eos_token_id" in self.model_kwargs:
            return super().get_eos_token_ids()
        return Vocabulary(self._file).eos_token_ids()

    def get_generation_config(self) -> dict[str, Any]:
        return {key: self._file.metadata.get(f"general.sampling.{name}") for name, key in _SAMPLING_KEYS.items()}

    def get_quant_config(self) -> dict[str, Any]:
        if any(map(has_kernel, self._file.tensors.values())):
            return {"quant_method": "gguf"}
        return {}

    def open_checkpoint(self, module: nn.Module, warns: bool) -> Checkpoint:
        checkpoint = GgufCheckpoint(self._file, architecture_of(self._file), module)
        if not warns:
            return checkpoint
        types = sorted({tensor.type.name for tensor in self._file.tensors.values() if is_widened(tensor)})
        if types:
            logger.warning(
                "%r has weights in %s, for which there is no kernel. They are widened to 16 bits, which takes more"
                " memory and time. A file in Q4_K_M or Q8_0 stays quantized.",
                self._model,
                ", ".join(types),
            )
        else:
            self._warn_of_dequantized(checkpoint)
        return checkpoint
