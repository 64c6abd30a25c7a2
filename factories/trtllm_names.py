"""The names under which AutoDeploy registers its factories for particular models.

Those factories adapt a model's code to AutoDeploy's tracer. Ours needs none of that, so each name stands for the
factory that suits the checkpoint.
"""

from typing import Any

from autodeploy.factories.base import ModelFactoryRegistry
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.factories.image_text import choose_factory

_TEXT_NAMES = ("DeepseekV4AutoModelForCausalLM", "NemotronFlashForCausalLM", "hf")
_MULTIMODAL_NAMES = (
    "Gemma4ForConditionalGeneration",
    "Mistral3ForConditionalGeneration",
    "Mistral3VLM",
    "NemotronNanoOmniForConditionalGeneration",
    "Phi4VisionRAutoModelForImageTextToText",
    "Qwen3_5MoeForConditionalGeneration",
)


class _ChosenByCheckpoint(AutoModelForCausalLMFactory):
    """Creates the factory for a vision-language model, or the one for text if the checkpoint holds only that."""

    def __new__(cls, model: str, **options: Any) -> Any:
        if cls is not _ChosenByCheckpoint:  # A user's subclass must not be passed over.
            return super().__new__(cls)
        return choose_factory(model=model, **options)


def register_trtllm_names() -> None:
    """Adds the names to `ModelFactoryRegistry`."""
    for name in _TEXT_NAMES:
        ModelFactoryRegistry.register(name)(AutoModelForCausalLMFactory)
    for name in _MULTIMODAL_NAMES:
        ModelFactoryRegistry.register(name)(_ChosenByCheckpoint)
