"""Builds a module whose parameters take no memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode


class _HugeOnMeta(TorchFunctionMode):
    """A parameter is allocated before it is registered, and the largest would fail even that. No buffer is so large."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.empty, torch.zeros):
            hollow = function(*args, **(kwargs or {}) | {"device": "meta"})
            if hollow.numel() > 2**26:
                return hollow
        return function(*args, **kwargs or {})


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Parameters made by this thread take no memory. Buffers keep their values, which no checkpoint may hold."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if threading.get_ident() != thread or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta), _HugeOnMeta():  # type: ignore[arg-type]
        yield
