"""Calls a transformers module with its own cache, by the argument names that its `forward` declares."""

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
    """A module that takes any keyword hands the cache's on to its layers."""
    parameters = inspect.signature(forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return frozenset([*parameters, *["use_cache"] * takes_any])


def run_piece(model: nn.Module, piece: ModuleCall) -> tuple[Tensor, Any]:
    ids = piece.input_ids
    names = _parameters(type(model).forward)
    stop = piece.start + ids.shape[1]
    cache_name = next((name for name in _CACHE_NAMES if name in names), None)
    # A cross-attention mask is needed again with every token, and the inputs come only with position 0.
    use_cache = piece.use_cache and "cross_attention_mask" not in piece.inputs
    offered: dict[str, Any] = {"use_cache": use_cache, "logits_to_keep": piece.num_logits, "return_dict": True}
    if piece.needs_explicit_inputs or not piece.start:  # Recurrent models take no mask beside a cache.
        offered["attention_mask"] = ids.new_ones(1, stop)
    cache = piece.cache
    if piece.needs_explicit_inputs and use_cache:
        from transformers import DynamicCache

        cache = DynamicCache(config=model.config) if cache is None else cache
        positions = torch.arange(piece.start, stop, device=ids.device)
        offered |= {"position_ids": positions[None], "cache_position": positions}
    if cache_name and cache is not None:
        offered[cache_name] = cache
    arguments = {name: _fitted(name, value, stop) for name, value in piece.inputs.items()}
    arguments |= {name: value for name, value in offered.items() if name in names}
    outputs = model(**arguments | {"input_ids": ids})
    if not isinstance(outputs, Mapping):
        return outputs if isinstance(outputs, Tensor) else outputs[0], None
    cache = next((value for name, value in outputs.items() if name in _CACHE_NAMES), cache)
    return outputs["logits"], cache if use_cache else None


def _fitted(name: str, value: Tensor, length: int) -> Tensor:
    """An input with an entry for each token of the prompt, extended over the generated ones."""
    if name.endswith("type_ids"):
        return functional.pad(value, (0, length - value.shape[1]))
    if name == "cross_attention_mask":
        return value[:, torch.arange(length).clamp(max=value.shape[1] - 1)]
    return value
