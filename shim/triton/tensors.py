"""The tensors of a Triton request, and the values in them."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy

from autodeploy.errors import DeploymentError, InvalidRequestError, describe, suggestion

Tensors = Mapping[str, numpy.ndarray]

_OPTIONS: dict[str, type] = {
    "max_output_len": numpy.int64,
    "top_k": numpy.int64,
    "top_p": numpy.float32,
    "temperature": numpy.float32,
    "lora_model_name": bytes,
}


def import_pytriton() -> Any:
    try:
        return importlib.import_module("pytriton")
    except ImportError as error:
        raise DeploymentError(
            f"Triton Inference Server is missing ({describe(error)}). Under Python 3.12, install autodeploy with the"
            ' extra pytriton: pip install ".[pytriton]"'
        ) from error


def inputs() -> tuple[Any, ...]:
    return _tensor("prompts", bytes), *(_tensor(name, dtype, optional=True) for name, dtype in _OPTIONS.items())


def outputs() -> tuple[Any, ...]:
    return (_tensor("outputs", bytes),)


def _tensor(name: str, dtype: type, optional: bool = False) -> Any:
    return import_pytriton().model_config.Tensor(name=name, shape=(-1,), dtype=dtype, optional=optional)


def read_request(request: Tensors) -> list[tuple[str, dict[str, Any]]]:
    """Each prompt, with the options that the request states for it."""
    if unknown := [name for name in request if name not in ("prompts", *_OPTIONS)]:
        raise InvalidRequestError(f"Unknown input {unknown[0]!r}.{suggestion(unknown[0], ['prompts', *_OPTIONS])}")
    if "prompts" not in request or not request["prompts"].size:
        raise InvalidRequestError("The input 'prompts' must hold at least one text.")
    columns = {name: _values(name, request[name], request["prompts"].shape) for name in request}
    prompts = columns.pop("prompts")
    return [(prompt, {name: values[at] for name, values in columns.items()}) for at, prompt in enumerate(prompts)]


def _values(name: str, tensor: numpy.ndarray, shape: tuple[int, ...]) -> list[Any]:
    try:
        values = numpy.broadcast_to(tensor, shape).ravel().tolist()
    except ValueError:
        raise InvalidRequestError(
            f"The input {name!r} has the shape {tensor.shape}, and 'prompts' has {shape}. Give a value for each prompt."
        ) from None
    try:
        return [value.decode() if isinstance(value, bytes) else value for value in values]
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"The input {name!r} must be UTF-8 ({error}).") from None


def write_response(request: Tensors, texts: Sequence[str]) -> dict[str, numpy.ndarray]:
    encoded = numpy.array([text.encode() for text in texts], dtype=object)  # NumPy's own strings drop final zeros.
    return {"outputs": encoded.reshape(request["prompts"].shape)}
