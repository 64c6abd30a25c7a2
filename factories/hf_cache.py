"""Calls a transformers module with its own KV cache, by the argument names that its `forward` declares."""

import inspect
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autodeploy.core.module_call import ModuleCall

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@lru_cache(maxsize=8)
def _parameters(forward: Callable[..., Any]) -> frozenset[str]:
    """Returns the names of the keywords that may be passed to `forward`."""
    parameters = inspect.signature(forward).parameters
    names = set(parameters)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        names.add("use_cache")  # A module that takes any keyword passes this one on to its layers.
    return frozenset(names)


def run_module_call(model: nn.Module, call: ModuleCall) -> tuple[Tensor, Any]:
    """Runs some tokens of one sequence through the module, for transformers mode.

    Returns:
        The logits as [1, tokens, vocabulary], and the module's new cache, or None if it uses none.
    """
    ids = call.input_ids
    accepted = _parameters(type(model).forward)
    stop = call.start + ids.shape[1]
    # A cross-attention mask is needed again with every token, and the inputs come only with position 0.
    use_cache = call.use_cache and "cross_attention_mask" not in call.inputs

    # Each of these is passed only if `forward` accepts it.
    optional: dict[str, Any] = {"use_cache": use_cache, "logits_to_keep": call.num_logits, "return_dict": True}
    if call.is_guided or call.start == 0:  # Recurrent models take no mask together with a cache.
        optional["attention_mask"] = ids.new_ones(1, stop)
    cache = call.cache
    if call.is_guided and use_cache:
        from transformers import DynamicCache

        if cache is None:
            cache = DynamicCache(config=model.config)
        positions = torch.arange(call.start, stop, device=ids.device)
        optional["position_ids"] = positions[None]
        optional["cache_position"] = positions
    cache_name = next((name for name in _CACHE_NAMES if name in accepted), None)
    if cache_name and cache is not None:
        optional[cache_name] = cache

    arguments = {name: _extend_input(name, value, stop) for name, value in call.inputs.items()}
    arguments |= {name: value for name, value in optional.items() if name in accepted}
    arguments["input_ids"] = ids
    outputs = model(**arguments)

    if isinstance(outputs, Tensor):
        return outputs, None
    if not isinstance(outputs, Mapping):
        return outputs[0], None
    if not use_cache:
        return outputs["logits"], None
    new_cache = next((value for name, value in outputs.items() if name in _CACHE_NAMES), cache)
    return outputs["logits"], new_cache


def _extend_input(name: str, value: Tensor, length: int) -> Tensor:
    """Extends an input that has an entry for each token of the prompt over the generated tokens."""
    if name.endswith("type_ids"):
        return functional.pad(value, (0, length - value.shape[1]))
    if name == "cross_attention_mask":
        return value[:, torch.arange(length).clamp(max=value.shape[1] - 1)]
    return value
