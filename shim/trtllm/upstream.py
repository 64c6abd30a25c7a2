"""Every name that the plug-in takes from TensorRT-LLM, and the check that a release has them."""

import functools
import importlib
import importlib.util
import re
from dataclasses import dataclass
from typing import Any

from autodeploy.errors import DeploymentError, describe

_OLDEST = (1, 2)
_ADVICE = "`autodeploy serve` and `autodeploy.LLM` work without it."
_NAMES = {
    "llm_class": "tensorrt_llm:LLM",
    "args_class": "tensorrt_llm.llmapi:TorchLlmArgs",
    "cache_config_class": "tensorrt_llm.llmapi:KvCacheConfig",
    "tokenizer_class": "tensorrt_llm.llmapi.tokenizer:TransformersTokenizer",
    "metric_names": "tensorrt_llm.metrics:MetricNames",
}


@dataclass(frozen=True)
class Upstream:
    """The classes that the plug-in imports from TensorRT-LLM."""

    llm_class: Any
    args_class: Any
    cache_config_class: Any
    tokenizer_class: Any
    metric_names: Any


def is_installed() -> bool:
    """Returns whether TensorRT-LLM is installed, without importing it."""
    spec = importlib.util.find_spec("tensorrt_llm")
    return spec is not None and spec.origin is not None  # A mere folder of that name has no origin.


@functools.cache
def load() -> Upstream:
    """Imports TensorRT-LLM, and the classes that the plug-in needs from it.

    Raises:
        DeploymentError: TensorRT-LLM is missing, does not load, is too old or lacks one of the classes.
    """
    if not is_installed():
        raise DeploymentError(f"TensorRT-LLM is not installed. {_ADVICE}")
    try:
        version = str(getattr(importlib.import_module("tensorrt_llm"), "__version__", "of unknown version"))
    except Exception as error:
        raise DeploymentError(f"TensorRT-LLM is installed, but does not load ({describe(error)}). {_ADVICE}") from error
    major_minor = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if major_minor < _OLDEST:
        raise DeploymentError(f"TensorRT-LLM {version} does not fit the plug-in, which needs 1.2 or later. {_ADVICE}")
    return Upstream(**{field: find(path) for field, path in _NAMES.items()})


def find(path: str) -> Any:
    """Imports "module:name" from TensorRT-LLM. Raises `DeploymentError` if this release lacks it."""
    module, name = path.split(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        version = importlib.import_module("tensorrt_llm").__version__
        raise DeploymentError(
            f"TensorRT-LLM {version} does not fit the plug-in, which needs {module}.{name} ({describe(error)})."
            f" {_ADVICE}"
        ) from error


def defaults_of(model: Any) -> dict[str, Any]:
    """Returns the default of each optional field of a pydantic class."""
    fields = model.model_fields.items()
    return {name: field.get_default(call_default_factory=True) for name, field in fields if not field.is_required()}
