"""Swaps the state functions of recurrent models for one thread.

The state functions are the convolutions and scans that transformers keeps as globals of its modelling files.
"""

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

_HUB_KERNELS_MODULE = "transformers.integrations.hub_kernels"  # It wraps each function that may have a GPU kernel.
_swap_lock = threading.RLock()  # Two swaps that overlapped would undo each other.


@contextmanager
def swapped(functions: Mapping[tuple[str, str], Function]) -> Iterator[None]:
    """Replaces global functions for the current thread. Other threads go on getting the originals.

    Args:
        functions: Each replacement, by the name of the Python module and the name of the global.
    """
    thread = threading.get_ident()

    def dispatch(replacement: Function, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return replacement(*args, **kwargs)
        return original(*args, **kwargs)

    with ExitStack() as undo:
        if functions:
            undo.enter_context(_swap_lock)
        for (file, name), function in functions.items():
            original = getattr(sys.modules[file], name)
            undo.callback(setattr, sys.modules[file], name, original)
            setattr(sys.modules[file], name, partial(dispatch, function, original))
        yield


@contextmanager
def with_pytorch_state_functions(model: nn.Module) -> Iterator[None]:
    """Makes the model run transformers' own PyTorch code, whatever kernel packages are installed.

    transformers binds the GPU kernels of fla, causal_conv1d or mamba_ssm when it is imported, and some of its releases
    then call them on any device.
    """
    replacements = {}
    for key, member in _globals_of(model).items():
        function = _pytorch_version(member)
        if function:
            replacements[key] = function
    with swapped(replacements | stable_selections(model)):
        yield


def _globals_of(model: nn.Module) -> dict[tuple[str, str], Any]:
    files = {cls.__module__ for module in model.modules() for cls in type(module).__mro__} & sys.modules.keys()
    with _swap_lock:  # What another thread has swapped would not be found.
        return {(file, name): x for file in files for name, x in vars(sys.modules[file]).items()}


def stable_selections(model: nn.Module) -> dict[tuple[str, str], Function]:
    """Returns what to swap for the model's indexer to give a tie to the earlier key, as the op `select_keys` does.

    By default `topk` settles it by the length of the row, so a token would select other keys once more tokens follow.
    """
    selections: dict[tuple[str, str], Function] = {}
    for (file, name), member in _globals_of(model).items():
        if name == "select_topk_indices" and "deterministic" in inspect.signature(member).parameters:
            selections[file, name] = partial(_select_stably, member)
    return selections


def _select_stably(select: Function, scores: Any, budget: int, deterministic: bool = True) -> Any:
    return select(scores, budget, deterministic=True)


def _pytorch_version(member: object) -> Function | None:
    """Returns the PyTorch function behind a global, if that is one of transformers' kernel wrappers."""
    cls = type(member)
    if issubclass(cls, nn.Module):  # The `kernels` package wraps the function in a module.
        if not isinstance(cls.forward, FunctionType):
            return None
        member = inspect.getclosurevars(cls.forward).nonlocals.get("func")
    if type(member) is not FunctionType or member.__globals__.get("__name__") != _HUB_KERNELS_MODULE:
        return None
    function = getattr(member, "__wrapped__", None)
    if not function:
        return None
    parameters = inspect.signature(function).parameters

    def call(*args: Any, **kwargs: Any) -> Any:
        # As transformers does, this drops the keywords that only a kernel takes.
        known = {name: value for name, value in kwargs.items() if name in parameters}
        return function(*args, **known)

    return call
