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
    """Allocates very large tensors on the meta device.

    A parameter is allocated before it is registered, and for the largest even that would fail. No buffer is so large.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.empty, torch.zeros):
            on_meta = function(*args, **(kwargs | {"device": "meta"}))
            if on_meta.numel() > 2**26:
                return on_meta
        return function(*args, **kwargs)


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Puts the parameters that this thread creates on the meta device, where they take no memory.

    Buffers keep their values, because a checkpoint may not hold them.
    """
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if threading.get_ident() != thread or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta), _HugeOnMeta():  # type: ignore[arg-type]
        yield
