"""Finds the weight of the model that a key of an adapter stands for.

An adapter has the names of the module that it was trained on. That may be another of transformers' classes for the same
checkpoint, or the same class in an earlier release.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from autodeploy.factories.base import ModelFactory
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.factories.key_mapping import key_renamer


class AdapterKeys:
    """The names of a base model's weights, as adapters may spell them.

    The module is built, without weights, only for a key that is not one of its own names.

    Args:
        factory: The base model's factory.
        names: For each name in the model's state dict, its canonical name: the first that is tied to it.
    """

    def __init__(self, factory: ModelFactory, names: Mapping[str, str]) -> None:
        self._factory = factory
        self.names = names

    def find(self, key: str) -> str | None:
        """Returns the name in the model's state dict that `key` stands for, if there is one."""
        if key in self.names:
            return key
        if self._module is None:
            return None
        for name in (self._renamed(key), self._in_text_model(key)):
            if name in self.names:
                return name
        return None

    def is_unused(self, key: str) -> bool:
        """Returns whether `key` is of a part of the checkpoint that does not run, such as the head of an encoder."""
        if ".pooler.dense." in f".{key}":  # BERT's. It plays no part in an embedding, and many checkpoints lack it.
            return True
        return self._module is not None and self._renamed(key) in self._unused_keys

    @cached_property
    def _module(self) -> Any:
        """The transformers module on the meta device, or None if the model has none."""
        if isinstance(self._factory, AutoModelForCausalLMFactory) and self._factory.can_build_model:
            return self._factory.build_model("meta")
        return None

    @cached_property
    def _unused_keys(self) -> set[str]:
        factory: Any = self._factory
        return factory.unused_keys(self._module)

    @cached_property
    def _renamed(self) -> Callable[[str], str]:
        return key_renamer(self._module, self.names)

    def _in_text_model(self, key: str) -> str | None:
        """Translates a key of the text model that `AutoModelForCausalLM` makes of a vision-language checkpoint."""
        if not key.startswith("model.") or self._text_model_name is None:
            return None
        return self._text_model_name + key.removeprefix("model")

    @cached_property
    def _text_model_name(self) -> str | None:
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        if type(self._module.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            return None
        decoder = self._module.get_decoder()
        return next((name for name, part in self._module.named_modules() if name and part is decoder), None)
