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
from autodeploy.factories import hub
from autodeploy.factories.base import ExportInfo, ModelFactory, ModelFactoryRegistry, OpenModel, assign_weights
from autodeploy.factories.checkpoint import Checkpoint, random_weights
from autodeploy.factories.formats import format_of
from autodeploy.factories.hf_cache import run_piece
from autodeploy.factories.on_meta import parameters_on_meta
from autodeploy.factories.overrides import overridden
from autodeploy.utils.gc import gc_paused

logger = logging.getLogger(__name__)


@ModelFactoryRegistry.register("AutoModelForCausalLM")
class AutoModelForCausalLMFactory(ModelFactory):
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
        self._has_weights = self._was_opened = False

    @property
    def model(self) -> str:
        return str(self._folder or self._model)

    @property
    def vocab_size_padded(self) -> int:
        return self.config.get_text_config().vocab_size

    def prefetch_checkpoint(self, force: bool = False, skip_loading_weights: bool | None = None) -> None:
        weights = not (self.skip_loading_weights if skip_loading_weights is None else skip_loading_weights)
        if force or self._folder is None or weights > self._has_weights:
            self._folder = hub.fetch(self._model, self.revision, weights, code=self.trust_remote_code)
            self._has_weights = weights

    @cached_property
    def config(self) -> Any:
        """The transformers config, with `model_kwargs` applied."""
        from transformers import CONFIG_MAPPING, AutoConfig

        self.prefetch_checkpoint(skip_loading_weights=True)
        path = Path(self.model, "config.json")
        saved = hub.read_json(path)
        if saved.get("model_type") not in CONFIG_MAPPING and saved.get("auto_map") and not self.trust_remote_code:
            raise OptionError(
                f"{self._model!r} comes with code of its own. If you trust it, pass trust_remote_code=True."
            )
        try:
            with gc_paused():
                config = AutoConfig.from_pretrained(self.model, trust_remote_code=self.trust_remote_code)
        except Exception as error:
            raise CheckpointError(f"transformers cannot use {str(path)!r} ({describe(error)})") from error
        return overridden(config, saved, self.model_kwargs) if self.model_kwargs else config

    def init_tokenizer(self) -> Any:
        with gc_paused():
            import transformers

        is_own = not (self._tokenizer or self.tokenizer_revision or self.tokenizer_kwargs)
        if is_own and self.tokenizer_class:
            return getattr(transformers, self.tokenizer_class).from_pretrained(self.model)
        config, folder = self.config, Path(self.model)  # A fault in the config is reported as that.
        if self._tokenizer or self.tokenizer_revision:
            folder = hub.fetch(self._tokenizer or self._model, self.tokenizer_revision, False, self.trust_remote_code)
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
        if is_own and getattr(transformers, type(tokenizer).__name__, None) is type(tokenizer):
            self.tokenizer_class = type(tokenizer).__name__
        return tokenizer

    def get_eos_token_ids(self) -> list[int]:
        self.prefetch_checkpoint(skip_loading_weights=True)
        ids = None
        path = Path(self.model, "generation_config.json")
        if path.exists() and "eos_token_id" not in self.model_kwargs:
            ids = hub.read_json(path).get("eos_token_id")
            if not all(isinstance(token, int) for token in as_list(ids)):
                raise hub.damaged(path, ValueError(f"eos_token_id is {ids!r}"))
        return as_list(getattr(self.config.get_text_config(), "eos_token_id", None) if ids is None else ids)

    def get_sharding_config(self) -> dict[str, Any]:
        return {"tp_plan": getattr(self.config.get_text_config(), "base_model_tp_plan", None)}

    def get_quant_config(self) -> dict[str, Any]:
        names = ("quantization_config", "compression_config")  # Early releases of compressed-tensors wrote the second.
        found = (getattr(config, x, None) for config in (self.config, self.config.get_text_config()) for x in names)
        stated: Any = next(filter(None, found), {})
        if not isinstance(stated, dict):
            raise hub.damaged(Path(self.model, "config.json"), ValueError(f"quantization_config is {stated!r}"))
        return dict(stated)

    def _build_model(self, device: str, dtype: torch.dtype = torch.float32) -> nn.Module:
        import transformers

        config = self.config
        # Eager attention is the definition: the other implementations leave out soft-capping.
        options = {"attn_implementation": "eager", "dtype": dtype, "trust_remote_code": self.trust_remote_code}
        with parameters_on_meta() if device == "meta" else torch.device(device):
            try:
                return getattr(transformers, self.auto_class).from_config(copy.deepcopy(config), **options)
            except Exception as error:
                raise DeploymentError(
                    f"transformers cannot build {self._model!r} with {self.auto_class} ({describe(error)})"
                ) from error

    def _open(self, module: nn.Module) -> OpenModel:
        is_first = not self._was_opened
        self._was_opened = True
        if self.skip_loading_weights:
            if is_first and self.get_quant_config():
                logger.warning("With skip_loading_weights the weights are floats, whatever quantization_config says.")
            dtype = self.config.dtype or torch.float32
            return OpenModel(module, random_weights(module, dtype), dtype)
        checkpoint = self.open_checkpoint(module, warns=is_first)
        read = checkpoint.read
        model = OpenModel(module, read, checkpoint.dtype, read, checkpoint.kinds, checkpoint.read_coded)
        model.places = checkpoint.places
        return model

    def open_checkpoint(self, module: nn.Module, warns: bool) -> Checkpoint:
        layout = format_of(self.get_quant_config(), self._model)
        self.prefetch_checkpoint()
        warn_of_unused = warns and "num_hidden_layers" not in self.model_kwargs
        checkpoint = Checkpoint(hub.weight_files(Path(self.model)), module, warn_of_unused, layout)
        if warns and layout and (others := " and ".join(layout.not_applied())):
            logger.warning("%r gives its quantized weights. Its scheme for %s is not applied.", self._model, others)
        if warns and (names := checkpoint.widened):
            logger.warning(
                "%d weights, such as %r, are held as floats: their quantized parts do not join.", len(names), names[0]
            )
        return checkpoint

    def open_model(self) -> OpenModel:
        return self._open(self.build_model("meta"))

    def load_model(self, dtype: torch.dtype, device: torch.device) -> nn.Module:
        module = self._build_model("meta", dtype).eval()  # Built in its type, it keeps RoPE's frequencies in float32.
        lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
        wide = [pattern for name in lists for pattern in getattr(module, name, None) or ()]

        def dtype_of(name: str, like: Tensor) -> torch.dtype:
            return torch.float32 if any(re.search(pattern, name) for pattern in wide) else like.dtype

        assign_weights(self._open(module), dtype_of, device)
        return module.to(device)

    def load_or_random_init(self, model: nn.Module, device: str, disable_preload: bool = False) -> None:
        self._load_checkpoint(model, device)

    def _load_checkpoint(self, model: nn.Module, device: str) -> None:
        read = self._open(model).read
        model.load_state_dict(
            {name: read(name).to(like.dtype) for name, like in model.state_dict().items()}, assign=True
        )
        model.to(device)

    def get_export_infos(self, model: Any) -> list[ExportInfo]:
        embedding = None
        limit = _max_positions(self.config.get_text_config())
        with suppress(NotImplementedError):  # Remote code need not say where its embeddings are.
            embedding = model.get_input_embeddings()
        return [ExportInfo(_forward, embedding, max_positions=limit, run_piece=run_piece)]


def _forward(model: nn.Module, input_ids: Tensor, position_ids: Tensor) -> Tensor:
    # Without a padding mask, transformers looks for sequence borders in the positions. The engine keeps those itself.
    mask = torch.ones_like(input_ids)
    return model(input_ids=input_ids, position_ids=position_ids, attention_mask=mask, use_cache=False)[0]


def _max_positions(config: Any) -> int | None:
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit if limit and limit > 0 else None
