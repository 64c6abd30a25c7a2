"""Patches TensorRT-LLM so that it uses this engine. It has no registry of backends to do that with."""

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

# True while a command runs that was meant for this engine, but can only ask for "pytorch".
_replaces_pytorch = False


@functools.cache
def install() -> None:
    """Makes this engine TensorRT-LLM's `_autodeploy` backend, in this process. Calling it again does nothing.

    Raises:
        DeploymentError: TensorRT-LLM is missing or is not compatible. Nothing has been patched then.
    """
    llm_class = upstream.load().llm_class
    from autodeploy.shim.trtllm.llm import LLM

    _divert_construction(llm_class, LLM)
    _replace_package(LLM)
    for command in _commands():
        _offer_backend(command)


def take_over_command() -> None:
    """Makes this engine the backend of the running TensorRT-LLM command, unless `--backend` names another."""
    import click

    install()
    context = click.get_current_context(silent=True)
    if context is None:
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
    """Makes TensorRT-LLM's `LLM(...)` return an object of the class `ours` when this backend is asked for.

    Python skips `__init__` where `__new__` returns another class. Subclasses still get TensorRT-LLM's own engine.
    """

    def new(cls: type, /, *args: Any, **options: Any) -> Any:
        backend = options.get("backend") or "pytorch"
        if cls is llm_class and (backend == BACKEND or (backend == "pytorch" and _replaces_pytorch)):
            return ours(*args, **options | {"backend": BACKEND})
        return object.__new__(cls)

    llm_class.__new__ = staticmethod(new)


def _replace_package(ours: type) -> None:
    """Makes `ours` the `LLM` of TensorRT-LLM's AutoDeploy package.

    It does not import the real package, which is slow and may be gone. That package's modules can still be imported.
    """
    if _PACKAGE not in sys.modules:
        spec = importlib.util.find_spec(_PACKAGE)
        package = importlib.util.module_from_spec(spec) if spec else ModuleType(_PACKAGE)
        sys.modules[_PACKAGE] = package
        parent, _, name = _PACKAGE.rpartition(".")
        setattr(sys.modules[parent], name, package)
    vars(sys.modules[_PACKAGE])["LLM"] = ours
    for name in ("tensorrt_llm.commands.serve", "tensorrt_llm.bench.benchmark"):  # Early releases bind it on import.
        if hasattr(sys.modules.get(name), "AutoDeployLLM"):
            vars(sys.modules[name])["AutoDeployLLM"] = ours


def _commands() -> Iterator[Any]:
    """Yields the click subcommands of trtllm-serve and trtllm-bench."""
    for name in _COMMANDS:
        try:
            group = importlib.import_module(name).main
        except Exception as error:  # Whoever runs that command meets the same error.
            logger.debug("%s is not patched: %r", name, error)
        else:
            yield from group.commands.values()


def _offer_backend(command: Any) -> None:
    """Adds this backend to the choices of a command's `--backend`.

    A release without AutoDeploy rejects the name, in the flag and further on, so it is shown "pytorch" instead.
    """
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
