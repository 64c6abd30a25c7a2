"""The factory for the text models of transformers."""

import copy
import logging
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.config.sampling_params import as_list
from autodeploy.errors import CheckpointError, DeploymentError, OptionError, describe
from autodeploy.factories import model_kinds
from autodeploy.factories.base import ExportInfo, ModelFactory, ModelFactoryRegistry, OpenModel, assign_weights
from autodeploy.factories.checkpoint import Checkpoint
from autodeploy.factories.formats import parse_quant_config
from autodeploy.factories.formats.modelopt import with_modelopt_settings
from autodeploy.factories.hf_cache import run_module_call
from autodeploy.factories.on_meta import parameters_on_meta
from autodeploy.factories.overrides import apply_overrides, sets_num_layers
from autodeploy.factories.random_weights import random_weights
from autodeploy.store import hub
from autodeploy.utils.gc import gc_paused

logger = logging.getLogger(__name__)


@ModelFactoryRegistry.register("AutoModelForCausalLM")
class AutoModelForCausalLMFactory(ModelFactory):
    """The factory for a text model of transformers, from a folder or from the Hugging Face Hub.

    It builds the module on the meta device, and reads the weights one at a time.

    Args:
        *args: The positional arguments of `ModelFactory`, starting with the model's Hub name or folder.
        revision: A branch, tag or commit on the Hub.
        tokenizer_revision: The tokenizer's revision on the Hub.
        trust_remote_code: Whether to run code that comes with the checkpoint.
        **kwargs: The keyword arguments of `ModelFactory`.

    Attributes:
        auto_class: The name of the transformers class that builds the module. A subclass may change it.
    """

    auto_class = "AutoModelForCausalLM"

    def __init__(
        self,
        *args: Any,
        revision: str | None = None,
        tokenizer_revision: str | None = None,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.revision = revision
        self.tokenizer_revision = tokenizer_revision
        self.trust_remote_code = trust_remote_code
        self._folder: Path | None = None
        self._has_weights = False
        self._was_opened = False

    @property
    def model(self) -> str:
        return str(self._folder or self._model)

    @property
    def vocab_size_padded(self) -> int:
        return self.config.get_text_config().vocab_size

    def prefetch_checkpoint(self, force: bool = False, skip_loading_weights: bool | None = None) -> None:
        if skip_loading_weights is None:
            skip_loading_weights = self.skip_loading_weights
        if force or self._folder is None:
            self._folder = hub.fetch(self._model, self.revision, weights=False, code=self.trust_remote_code)
            self._has_weights = False
        if not skip_loading_weights and not self._has_weights:
            self._fetch_weights(self._folder)
            self._has_weights = True

    def _fetch_weights(self, folder: Path) -> None:
        """Downloads the weights, unless the small files already show that they would be of no use."""
        if not self.is_builtin:  # A subclass may make sense of any checkpoint.
            hub.fetch_weights(self._model, folder)
        elif not hub.has_weights(folder):
            self._check_kind()
            parse_quant_config(self.get_quant_config(), self._model)
            self.build_model("meta")
            hub.fetch_weights(self._model, folder)
            if not hub.has_weights(folder):
                model_kinds.check_format(self._model, folder)

    def _check_kind(self) -> None:
        if not self.is_artifact:  # That has run before.
            model_kinds.check_config(self._model, self.config, self.auto_class)

    @cached_property
    def config(self) -> Any:
        """The transformers config, with `model_kwargs` applied."""
        from transformers import CONFIG_MAPPING, AutoConfig

        self.prefetch_checkpoint(skip_loading_weights=True)
        path = Path(self.model, "config.json")
        saved = model_kinds.read_config(self._model, path.parent)
        if saved.get("model_type") not in CONFIG_MAPPING and saved.get("auto_map") and not self.trust_remote_code:
            raise OptionError(
                f"{self._model!r} comes with code of its own. If you trust it, pass trust_remote_code=True."
            )
        try:
            with gc_paused():
                config = AutoConfig.from_pretrained(self.model, trust_remote_code=self.trust_remote_code)
        except Exception as error:
            raise CheckpointError(f"transformers cannot use {str(path)!r} ({describe(error)})") from error
        if self.model_kwargs:
            # Unlike the file's plain JSON, this has the infinities that transformers writes as objects.
            fields, _ = config.get_config_dict(self.model)
            return apply_overrides(config, fields, self.model_kwargs)
        return config

    def init_tokenizer(self) -> Any:
        with gc_paused():
            import transformers

        is_default = not (self._tokenizer or self.tokenizer_revision or self.tokenizer_kwargs)
        if is_default and self.tokenizer_class:
            return getattr(transformers, self.tokenizer_class).from_pretrained(self.model)
        tokenizer = self._load_auto_tokenizer()
        class_name = type(tokenizer).__name__
        if is_default and getattr(transformers, class_name, None) is type(tokenizer):
            self.tokenizer_class = class_name
        return tokenizer

    def _load_auto_tokenizer(self) -> Any:
        import transformers

        config = self.config  # Read first, so that a fault in the config is reported as that.
        if self.is_builtin:
            self._check_kind()
        folder = Path(self.model)
        if self._tokenizer or self.tokenizer_revision:
            name = self._tokenizer or self._model
            folder = hub.fetch(name, self.tokenizer_revision, weights=False, code=self.trust_remote_code)
        options = {"trust_remote_code": self.trust_remote_code} | self.tokenizer_kwargs
        if not (folder / "config.json").exists():
            options.setdefault("config", config)
        advice = "Name a tokenizer with tokenizer=..., or pass skip_tokenizer_init=True and send token ids."
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
        except Exception as error:
            for path in folder.glob("*token*.json"):
                hub.read_json(path)  # Names the file, if that is the cause.
            raise CheckpointError(f"No tokenizer loads from {str(folder)!r}. {advice} ({describe(error)})") from error
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # With no files, transformers makes an empty one.
            raise CheckpointError(f"{str(folder)!r} has no tokenizer files. {advice}")
        if options.get("use_fast") is False and getattr(tokenizer, "is_fast", False):
            raise OptionError("transformers has no slow tokenizer for this model. Leave tokenizer_mode at 'auto'.")
        return tokenizer

    def get_eos_token_ids(self) -> list[int]:
        self.prefetch_checkpoint(skip_loading_weights=True)
        ids = None
        path = Path(self.model, "generation_config.json")
        if path.exists() and "eos_token_id" not in self.model_kwargs:
            ids = hub.read_json(path).get("eos_token_id")
            if not all(isinstance(token, int) for token in as_list(ids)):
                raise hub.damaged(path, ValueError(f"eos_token_id is {ids!r}"))
        if ids is None:
            ids = getattr(self.config.get_text_config(), "eos_token_id", None)
        return as_list(ids)

    def get_generation_config(self) -> dict[str, Any] | None:
        self.prefetch_checkpoint(skip_loading_weights=True)
        path = Path(self.model, "generation_config.json")
        return hub.read_json(path) if path.exists() else {}

    def get_sharding_config(self) -> dict[str, Any]:
        return {"tp_plan": getattr(self.config.get_text_config(), "base_model_tp_plan", None)}

    def get_quant_config(self) -> dict[str, Any]:
        return with_modelopt_settings(self._stated_quant_config(), Path(self.model))

    def _stated_quant_config(self) -> dict[str, Any]:
        for config in (self.config, self.config.get_text_config()):
            # Early releases of compressed-tensors wrote the second name.
            found = getattr(config, "quantization_config", None) or getattr(config, "compression_config", None)
            if not found:
                continue
            if not isinstance(found, dict):
                raise hub.damaged(Path(self.model, "config.json"), ValueError(f"quantization_config is {found!r}"))
            return dict(found)
        return {}

    def _build_model(self, device: str, dtype: torch.dtype = torch.float32) -> nn.Module:
        import transformers

        self._check_kind()
        config = self.config
        # Eager attention is the definition: the other implementations leave out soft-capping.
        options = {"attn_implementation": "eager", "dtype": dtype, "trust_remote_code": self.trust_remote_code}
        on_device = parameters_on_meta() if device == "meta" else torch.device(device)
        with on_device:
            try:
                return getattr(transformers, self.auto_class).from_config(copy.deepcopy(config), **options)
            except Exception as error:
                raise DeploymentError(
                    f"transformers cannot build {self._model!r} with {self.auto_class} ({describe(error)})"
                ) from error

    def _open(self, module: nn.Module) -> OpenModel:
        """Pairs a module with the readers of its weights. Warnings are logged only the first time."""
        is_first = not self._was_opened
        self._was_opened = True
        if self.skip_loading_weights:
            if is_first and self.get_quant_config():
                logger.warning("With skip_loading_weights the weights are floats, whatever quantization_config says.")
            dtype = self.config.dtype or torch.float32
            return OpenModel(module, random_weights(module, dtype), dtype)
        checkpoint = self.open_checkpoint(module, warns=is_first)
        read = checkpoint.read
        model = OpenModel(module, read, checkpoint.dtype, read, checkpoint.quant_types, checkpoint.read_quantized)
        model.places = checkpoint.locations
        return model

    def open_checkpoint(self, module: nn.Module, warns: bool) -> Checkpoint:
        """Fetches the weight files and matches them to a module, without reading the weights.

        Args:
            module: The module that the weights are for. It may be on the meta device.
            warns: Whether to log warnings about what in the checkpoint is unused or not applied.

        Raises:
            CheckpointError: The files are missing or damaged, or do not match the module.
        """
        quant_format = parse_quant_config(self.get_quant_config(), self._model)
        self.prefetch_checkpoint()
        warn_of_unused = warns and not sets_num_layers(self.model_kwargs)
        checkpoint = Checkpoint(hub.weight_files(Path(self.model)), module, warn_of_unused, quant_format)
        if not warns:
            return checkpoint
        if quant_format and quant_format.not_applied():
            others = " and ".join(quant_format.not_applied())
            logger.warning("%r gives its quantized weights. Its scheme for %s is not applied.", self._model, others)
        if Path(self.model, "adapter_config.json").exists():
            logger.warning("The adapter in %r is applied only to requests that name it in lora_request.", self._model)
        self._warn_of_dequantized(checkpoint)
        return checkpoint

    def unused_keys(self, module: nn.Module) -> set[str]:
        """Returns the keys of the checkpoint that a module has no use for, as transformers renames them."""
        if self.is_artifact or self.skip_loading_weights:
            return set()
        return set(self.open_checkpoint(module, warns=False).unused_keys())

    def _warn_of_dequantized(self, checkpoint: Checkpoint) -> None:
        names = checkpoint.dequantized
        if names:
            logger.warning(
                "%d weights, such as %r, are held as floats: their quantized parts cannot be concatenated.",
                len(names),
                names[0],
            )

    def open_model(self) -> OpenModel:
        return self._open(self.build_model("meta"))

    def load_model(self, dtype: torch.dtype, device: torch.device) -> nn.Module:
        module = self._build_model("meta", dtype).eval()  # Built in its type, it keeps RoPE's frequencies in float32.
        float32_patterns = list(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
        if dtype == torch.float16:
            float32_patterns += getattr(module, "_keep_in_fp32_modules", None) or ()

        def dtype_of(name: str, like: Tensor) -> torch.dtype:
            if any(re.search(pattern, name) for pattern in float32_patterns):
                return torch.float32
            return like.dtype

        assign_weights(self._open(module), dtype_of, device)
        return module.to(device)

    def load_or_random_init(self, model: nn.Module, device: str, disable_preload: bool = False) -> None:
        self._load_checkpoint(model, device)

    def _load_checkpoint(self, model: nn.Module, device: str) -> None:
        read = self._open(model).read
        weights = {name: read(name).to(like.dtype) for name, like in model.state_dict().items()}
        model.load_state_dict(weights, assign=True)
        model.to(device)

    def get_export_infos(self, model: Any) -> list[ExportInfo]:
        embedding = None
        limit = _max_positions(self.config.get_text_config())
        with suppress(NotImplementedError):  # Remote code need not say where its embeddings are.
            embedding = model.get_input_embeddings()
        return [ExportInfo(_forward, embedding, max_positions=limit, run_piece=run_module_call)]


def _forward(model: nn.Module, input_ids: Tensor, position_ids: Tensor) -> Tensor:
    # Without a padding mask, transformers looks for sequence boundaries in the positions. The engine has its own.
    mask = torch.ones_like(input_ids)
    return model(input_ids=input_ids, position_ids=position_ids, attention_mask=mask, use_cache=False)[0]


def stated_positions(config: Any) -> int | None:
    """Returns the longest sequence that a config names."""
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if limit and limit > 0:
        return limit
    return None


def _max_positions(config: Any) -> int | None:
    limit = stated_positions(config)
    if limit is None:
        return None
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    lengths = [_scaled_length(rope, limit) for rope in by_layer_type or [parameters]]
    return max(limit, *lengths)


def _scaled_length(rope: dict[str, Any], stated: int) -> int:
    """Returns the length that YaRN or dynamic RoPE stretch a model to, which its config need not state."""
    factor = rope.get("factor") or 1
    if rope.get("rope_type") == "yarn":
        return int(factor * (rope.get("original_max_position_embeddings") or stated))
    if rope.get("rope_type") == "dynamic":
        return int(factor * stated)
    return stated
