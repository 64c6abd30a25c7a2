"""The factory for the vision-language models of transformers, and the choice between it and the one for text."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autodeploy.errors import CheckpointError, DeploymentError, describe
from autodeploy.factories import hub
from autodeploy.factories.base import ExportInfo, ModelFactoryRegistry
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.factories.processor import load_processor
from autodeploy.factories.vision import Vision, use_sdpa_in_encoder
from autodeploy.utils.gc import gc_paused

logger = logging.getLogger(__name__)

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@ModelFactoryRegistry.register("AutoModelForImageTextToText")
class AutoModelForImageTextToTextFactory(AutoModelForCausalLMFactory):
    auto_class = "AutoModelForImageTextToText"
    _why_no_processor: str | None = None

    @property
    def has_processor(self) -> bool:
        self.prefetch_checkpoint(skip_loading_weights=True)
        return any(Path(self.model, name).exists() for name in _PROCESSOR_FILES)

    def init_processor(self) -> Any:
        """None if it does not load. Text needs none."""
        if not self.has_processor:
            return None
        try:
            processor = load_processor(self.model, self.config, self.trust_remote_code)
        except Exception as error:
            may_lack = "torchvision" in str(error).lower() or not find_spec("torchvision")
            advice = " It may need torchvision: pip install 'autodeploy[vision]'." if may_lack else ""
            self._why_no_processor = f"Its processor does not load ({describe(error)}).{advice}"
            logger.warning("%r takes text only. %s", self._model, self._why_no_processor)
            return None
        if not hasattr(processor, "tokenizer"):  # AutoProcessor settles for any part that loads.
            return None
        processor.chat_template = self.tokenizer_kwargs.get("chat_template", processor.chat_template)
        return processor

    def init_input_processor(self, base: Any) -> Any:
        base.why_text_only = self._why_no_processor or base.why_text_only
        return base

    def load_model(self, dtype: torch.dtype, device: torch.device) -> nn.Module:
        use_sdpa_in_encoder(module := super().load_model(dtype, device))
        return module

    def get_export_infos(self, model: Any) -> list[ExportInfo]:
        (info,) = super().get_export_infos(model)
        info.vision = Vision(model)
        info.position_axes = info.vision.position_axes
        return [info]


def _is_plainly_text(folder: Path) -> bool:
    """Seen without transformers' config, whose import takes over a second."""
    config = hub.read_json(folder / "config.json")
    is_causal = str(config.get("architectures")).endswith("ForCausalLM']") and "vision_config" not in config
    return is_causal and not any((folder / name).exists() for name in _PROCESSOR_FILES)


def choose_factory(**options: Any) -> AutoModelForCausalLMFactory:
    """By the config. But a checkpoint may have a multimodal one, and hold a text model alone."""
    text = AutoModelForCausalLMFactory(**options)
    text.prefetch_checkpoint()
    if _is_plainly_text(Path(text.model)):
        return text
    with gc_paused():
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    kind = type(text.config)
    remote = getattr(text.config, "auto_map", None) or {}
    takes_images = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or "AutoModelForImageTextToText" in remote
    if not takes_images or text.config.is_encoder_decoder:
        return text
    both = AutoModelForImageTextToTextFactory(**options)
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING and "AutoModelForCausalLM" not in remote:
        return both
    if not both.has_processor:
        return text
    try:
        if not both.skip_loading_weights:
            both.open_checkpoint(both.build_model("meta"), warns=False)
    except (CheckpointError, DeploymentError) as error:
        logger.info("%r is loaded as a text model. %s", options["model"], error)
        return text
    return both
