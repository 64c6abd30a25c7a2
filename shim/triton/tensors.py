"""The tensors of a Triton request and response, and their conversion to and from Python values."""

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
    """Imports PyTriton, or raises a `DeploymentError` that says how to install it."""
    try:
        return importlib.import_module("pytriton")
    except ImportError as error:
        raise DeploymentError(
            f"Triton Inference Server is missing ({describe(error)}). Under Python 3.12, install autodeploy with the"
            ' extra pytriton: pip install ".[pytriton]"'
        ) from error


def inputs() -> tuple[Any, ...]:
    """Returns the specifications of the input tensors. All but the prompts are optional."""
    options = [_tensor(name, dtype, optional=True) for name, dtype in _OPTIONS.items()]
    return (_tensor("prompts", bytes), *options)


def outputs() -> tuple[Any, ...]:
    """Returns the specification of the output tensor."""
    return (_tensor("outputs", bytes),)


def _tensor(name: str, dtype: type, optional: bool = False) -> Any:
    return import_pytriton().model_config.Tensor(name=name, shape=(-1,), dtype=dtype, optional=optional)


def read_request(request: Tensors) -> list[tuple[str, dict[str, Any]]]:
    """Returns each prompt of a request, with the options that the request gives for it.

    Raises:
        InvalidRequestError: An input is unknown, is missing, has the wrong shape or is not UTF-8.
    """
    known = ["prompts", *_OPTIONS]
    for name in request:
        if name not in known:
            raise InvalidRequestError(f"Unknown input {name!r}.{suggestion(name, known)}")
    if "prompts" not in request or not request["prompts"].size:
        raise InvalidRequestError("The input 'prompts' must hold at least one text.")
    columns = {name: _values(name, request[name], request["prompts"].shape) for name in request}
    prompts = columns.pop("prompts")
    rows = []
    for index, prompt in enumerate(prompts):
        options = {name: values[index] for name, values in columns.items()}
        rows.append((prompt, options))
    return rows


def _values(name: str, tensor: numpy.ndarray, shape: tuple[int, ...]) -> list[Any]:
    """Returns a value for each prompt. `shape` is that of the prompts, to which the tensor is broadcast."""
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
    """Returns the response's tensors, with the texts in the shape of the request's prompts."""
    encoded = numpy.array([text.encode() for text in texts], dtype=object)  # NumPy's own strings drop final zeros.
    return {"outputs": encoded.reshape(request["prompts"].shape)}
