"""Swaps the state functions of recurrent models, which are globals of their modelling files, for one thread."""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

Function = Callable[..., Any]

_BINDER = "transformers.integrations.hub_kernels"
_swapping = threading.RLock()  # Two swaps that overlapped would undo each other.


@contextmanager
def swapped(functions: Mapping[tuple[str, str], Function]) -> Iterator[None]:
    """`functions` are by file and name. Other threads go on getting the originals."""
    thread = threading.get_ident()

    def dispatch(stand_in: Function, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return (stand_in if threading.get_ident() == thread else original)(*args, **kwargs)

    with ExitStack() as undo:
        if functions:
            undo.enter_context(_swapping)
        for (file, name), function in functions.items():
            original = getattr(sys.modules[file], name)
            undo.callback(setattr, sys.modules[file], name, original)
            setattr(sys.modules[file], name, partial(dispatch, function, original))
        yield


@contextmanager
def with_pytorch_state_functions(model: nn.Module) -> Iterator[None]:
    """The model runs transformers' own PyTorch code, whatever is installed.

    transformers binds the GPU kernels of fla, causal_conv1d or mamba_ssm when it is imported, and some of its releases
    then call them on any device.
    """
    files = {kind.__module__ for module in model.modules() for kind in type(module).__mro__} & sys.modules.keys()
    with _swapping:  # What another thread has swapped would not be found.
        members = {(file, name): x for file in files for name, x in vars(sys.modules[file]).items()}
    plain = {place: function for place, member in members.items() if (function := _pytorch_version(member))}
    with swapped(plain):
        yield


def _pytorch_version(member: object) -> Function | None:
    if issubclass(kind := type(member), nn.Module):  # The `kernels` package wraps the function in a module.
        is_function = isinstance(kind.forward, FunctionType)
        member = inspect.getclosurevars(kind.forward).nonlocals.get("func") if is_function else None
    if type(member) is not FunctionType or member.__globals__.get("__name__") != _BINDER:
        return None
    if not (function := getattr(member, "__wrapped__", None)):
        return None
    names = inspect.signature(function).parameters  # As transformers does, it drops what only a kernel takes.
    return lambda *args, **kwargs: function(*args, **{name: x for name, x in kwargs.items() if name in names})
