"""TensorRT-LLM has no registry of backends, so these patches stand in for one."""

import functools
import importlib
import importlib.util
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from autodeploy.shim.trtllm import upstream

logger = logging.getLogger(__name__)

BACKEND = "_autodeploy"
PLUGIN_FOLDER = Path(__file__).resolve().parent / "custom_modules" / "autodeploy_plugin"

_PACKAGE = "tensorrt_llm._torch.auto_deploy"
_COMMANDS = ("tensorrt_llm.commands.serve", "tensorrt_llm.commands.bench")

_replaces_pytorch = False  # While a command runs that was meant for us, but can only ask for "pytorch".


@functools.cache
def install() -> None:
    """Makes TensorRT-LLM's `_autodeploy` backend ours, in this process. Calling it again does nothing.

    Raises `DeploymentError`, and patches nothing, if TensorRT-LLM is absent or does not fit.
    """
    llm_class = upstream.load().llm_class
    from autodeploy.shim.trtllm.llm import LLM

    _divert_construction(llm_class, LLM)
    _replace_package(LLM)
    for command in _commands():
        _offer_backend(command)


def take_over_command() -> None:
    """For a command that has parsed its flags: ours becomes the backend, unless `--backend` names another."""
    import click

    install()
    if (context := click.get_current_context(silent=True)) is None:
        return
    source = context.get_parameter_source("backend")
    backend = context.params.get("backend")
    if source is click.core.ParameterSource.DEFAULT:
        _replace_pytorch_during(context)
    elif backend != BACKEND:
        logger.warning("--backend %s is TensorRT-LLM's own engine. Leave it out to run autodeploy's.", backend)


def _replace_pytorch_during(context: Any) -> None:
    def switch(is_on: bool) -> None:
        global _replaces_pytorch
        _replaces_pytorch = is_on

    switch(True)
    context.call_on_close(lambda: switch(False))


def _divert_construction(llm_class: Any, ours: type) -> None:
    """Python skips `__init__` where `__new__` returns another class. Subclasses need TensorRT-LLM's own engine."""

    def new(cls: type, /, *args: Any, **options: Any) -> Any:
        backend = options.get("backend") or "pytorch"
        if cls is llm_class and (backend == BACKEND or (backend == "pytorch" and _replaces_pytorch)):
            return ours(*args, **options | {"backend": BACKEND})
        return object.__new__(cls)

    llm_class.__new__ = staticmethod(new)


def _replace_package(ours: type) -> None:
    """Without importing the real one, which is slow and may be gone. Its other modules can still be imported."""
    if _PACKAGE not in sys.modules:
        spec = importlib.util.find_spec(_PACKAGE)
        package = sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec) if spec else ModuleType(_PACKAGE)
        parent, _, name = _PACKAGE.rpartition(".")
        setattr(sys.modules[parent], name, package)
    vars(sys.modules[_PACKAGE])["LLM"] = ours
    for name in ("tensorrt_llm.commands.serve", "tensorrt_llm.bench.benchmark"):  # Early releases bind it on import.
        if hasattr(sys.modules.get(name), "AutoDeployLLM"):
            vars(sys.modules[name])["AutoDeployLLM"] = ours


def _commands() -> Iterator[Any]:
    for name in _COMMANDS:
        try:
            group = importlib.import_module(name).main
        except Exception as error:  # Whoever runs that command meets the same error.
            logger.debug("%s is not patched: %r", name, error)
        else:
            yield from group.commands.values()


def _offer_backend(command: Any) -> None:
    """A release without AutoDeploy refuses the name, in the flag and further on. So it sees "pytorch" instead."""
    import click

    flag = next((flag for flag in command.params if flag.name == "backend"), None)
    if flag is None or BACKEND in getattr(flag.type, "choices", [BACKEND]):
        return
    flag.type = click.Choice([*flag.type.choices, BACKEND])
    run = command.callback

    def run_on_ours(*args: Any, **flags: Any) -> Any:
        if flags["backend"] == BACKEND:
            flags["backend"] = "pytorch"
            _replace_pytorch_during(click.get_current_context())
        return run(*args, **flags)

    command.callback = run_on_ours
