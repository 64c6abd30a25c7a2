"""Wraps a module in a new adapter that PEFT can train."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from autodeploy.errors import OptionError, describe, suggestion
from autodeploy.shim.openllm.extras import requires_extra

with requires_extra("peft", "training"):
    import peft


def trainable(load: Callable[[], Any], use_gradient_checkpointing: bool, options: Mapping[str, Any]) -> Any:
    """Returns a PEFT model in training mode.

    Args:
        load: Loads the base module. It is called only once the options are known to be valid.
        use_gradient_checkpointing: Whether activations are computed again in the backward pass.
        options: Fields of PEFT's `LoraConfig`.
    """
    known = [field.name for field in fields(peft.LoraConfig) if field.init]
    for name in options.keys() - known:
        raise OptionError(f"PEFT's LoraConfig has no option {name!r}.{suggestion(name, known)}")
    try:
        config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", **options})
    except (TypeError, ValueError) as error:
        raise _training_error(error) from error
    module = load()
    if "task_type" not in options and not hasattr(module, "prepare_inputs_for_generation"):
        config.task_type = peft.TaskType.FEATURE_EXTRACTION
    try:
        if use_gradient_checkpointing:  # Later releases of transformers have the first name.
            enable = getattr(module, "activation_checkpointing_enable", None) or module.gradient_checkpointing_enable
            enable()
        return peft.get_peft_model(module, config).train()
    except ValueError as error:
        raise _training_error(error) from error


def _training_error(error: Exception) -> OptionError:
    return OptionError(f"The model cannot be prepared for training with these options ({describe(error)})")
