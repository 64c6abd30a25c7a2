"""Tells whether the code that a cache entry was made with is still the code that would run."""

import os
import sys
from abc import ABCMeta
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any

import autodeploy
from autodeploy.utils.files import stamp
from autodeploy.utils.packages import top_package

if TYPE_CHECKING:
    from torch import nn

# The packages that a cached model's code may come from. Remote code is in the checkpoint's folder, and so in the key.
_LIBRARIES = {"torch", "transformers", "transformers_modules", "huggingface_hub", "accelerate", "kernels"}
_LIBRARIES |= {"numpy", "typing_extensions", *sys.stdlib_module_names}
_MODEL_CODE = ("transformers.models.", "transformers_modules.", "torch.nn.modules.")


def source_files() -> list[Path]:
    """Returns every Python file of this package, also behind its links. Any of them may shape a plan."""
    files: list[Path] = []
    for folder, _, names in os.walk(Path(autodeploy.__file__).parent, followlinks=True):
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return sorted(files)


def stamp_code(module: "nn.Module") -> dict[str, Any] | None:
    """Returns the file and stamp of each Python module that defines the model.

    It is None if any of that code is the user's, since that could call on any other.
    """
    names: set[str] = set()
    for submodule in module.modules():
        names.update(cls.__module__ for cls in type(submodule).__mro__ if cls is not object)
    names = {name for name in names if top_package(name) != "autodeploy"}  # `source_files` covers these.
    if not all(_is_library(name) for name in names) or _is_patched(names):
        return None
    files = {name: str(sys.modules[name].__file__) for name in sorted(names)}
    return {name: (file, stamp(file)) for name, file in files.items()}


def has_code_changed(code: Mapping[str, Any]) -> bool:
    """Returns whether the modules that `stamp_code` listed have been patched in memory or edited on disk."""
    return _is_patched(code) or any(stamp(file) != old_stamp for file, old_stamp in code.values())


def _is_library(module_name: str) -> bool:
    return top_package(module_name) in _LIBRARIES


def _is_patched(module_names: Iterable[str]) -> bool:
    """Returns whether a class or a function in these modules comes from elsewhere.

    A module that is not imported yet has none.
    """
    members: list[Any] = []
    for name in module_names:
        if name in sys.modules and name.startswith(_MODEL_CODE):
            members += vars(sys.modules[name]).values()
    classes = [member for member in members if type(member) is type or type(member) is ABCMeta]
    for cls in classes:
        members += vars(cls).values()
    defined_in = [cls.__module__ for cls in classes]
    defined_in += [member.__globals__.get("__name__", "") for member in members if type(member) is FunctionType]
    return any(name and not _is_library(name) for name in defined_in)
