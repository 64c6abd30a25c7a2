"""The factory for the vision-language models of transformers, and the choice between it and the one for text."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autodeploy.errors import CheckpointError, DeploymentError, describe
from autodeploy.factories import model_kinds
from autodeploy.factories.base import ExportInfo, ModelFactoryRegistry
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.factories.processor import load_processor
from autodeploy.factories.vision import Vision, use_sdpa_in_encoder
from autodeploy.utils.gc import gc_paused

logger = logging.getLogger(__name__)

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@ModelFactoryRegistry.register("AutoModelForImageTextToText")
class AutoModelForImageTextToTextFactory(AutoModelForCausalLMFactory):
    """The factory for a vision-language model of transformers, which takes images as well as text.

    It takes the same arguments as `AutoModelForCausalLMFactory`.
    """

    auto_class = "AutoModelForImageTextToText"
    _why_no_processor: str | None = None

    @property
    def has_processor(self) -> bool:
        """Whether the checkpoint has the config of a processor."""
        self.prefetch_checkpoint(skip_loading_weights=True)
        return any(Path(self.model, name).exists() for name in _PROCESSOR_FILES)

    def init_processor(self) -> Any:
        """Loads the checkpoint's processor. Returns None if it does not load, since text needs none."""
        if not self.has_processor:
            return None
        try:
            processor = load_processor(self.model, self.config, self.trust_remote_code)
        except Exception as error:
            self._why_no_processor = f"Its processor does not load ({describe(error)})."
            if "torchvision" in str(error).lower() or not find_spec("torchvision"):
                self._why_no_processor += " It may need torchvision: pip install 'autodeploy[vision]'."
            logger.warning("%r takes text only. %s", self._model, self._why_no_processor)
            return None
        if not hasattr(processor, "tokenizer"):  # AutoProcessor settles for any part that loads.
            return None
        processor.chat_template = self.tokenizer_kwargs.get("chat_template", processor.chat_template)
        return processor

    def init_input_processor(self, base: Any) -> Any:
        """Tells the input processor `base` why it cannot take images, if the processor did not load."""
        base.why_text_only = self._why_no_processor or base.why_text_only
        return base

    def load_model(self, dtype: torch.dtype, device: torch.device) -> nn.Module:
        module = super().load_model(dtype, device)
        use_sdpa_in_encoder(module)
        return module

    def get_export_infos(self, model: Any) -> list[ExportInfo]:
        (info,) = super().get_export_infos(model)
        info.vision = Vision(model)
        info.position_axes = info.vision.position_axes
        return [info]


def _is_plainly_text(name: str, folder: Path) -> bool:
    """Recognizes a text model from its files, without transformers' config, whose import takes over a second."""
    config = model_kinds.read_config(name, folder)
    is_causal = str(config.get("architectures")).endswith("ForCausalLM']") and "vision_config" not in config
    return is_causal and not any((folder / file).exists() for file in _PROCESSOR_FILES)


def choose_factory(**options: Any) -> AutoModelForCausalLMFactory:
    """Creates the factory for a text model or for a vision-language model, whichever the checkpoint holds.

    The config decides, except that a checkpoint may have a multimodal config and hold only the text model.

    Args:
        **options: The arguments of either factory.
    """
    text_factory = AutoModelForCausalLMFactory(**options)
    text_factory.prefetch_checkpoint(skip_loading_weights=True)
    if _is_plainly_text(options["model"], Path(text_factory.model)):
        return text_factory
    with gc_paused():
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    config = text_factory.config
    remote_classes = getattr(config, "auto_map", None) or {}
    takes_images = (
        type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or "AutoModelForImageTextToText" in remote_classes
    )
    if not takes_images or config.is_encoder_decoder:
        return text_factory

    image_factory = AutoModelForImageTextToTextFactory(**options)
    has_text_class = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote_classes
    if not has_text_class:
        return image_factory
    if not image_factory.has_processor:
        return text_factory
    error = _why_text_only(image_factory)
    if error:
        logger.info("%r is loaded as a text model. %s", options["model"], error)
        return text_factory
    return image_factory


def _why_text_only(factory: AutoModelForImageTextToTextFactory) -> Exception | None:
    """Returns why the whole vision-language model cannot be built or given its weights, or None if it can."""
    try:
        module = factory.build_model("meta")
    except DeploymentError as error:
        return error
    if factory.skip_loading_weights:
        return None
    factory.prefetch_checkpoint()  # A download that fails says nothing about the model, so its error is raised.
    try:
        factory.open_checkpoint(module, warns=False)
    except (CheckpointError, DeploymentError) as error:
        return error
    return None
