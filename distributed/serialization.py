"""Messages between ranks, as JSON followed by raw bytes. Reading one makes plain data, and runs no code."""

import dataclasses
import json
import sys
from array import array
from typing import Any

from autodeploy import errors

_SCALARS = (str, int, float, bool, type(None))
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_ERRORS = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, Exception)}
_RECORDS: dict[str, Any] = {}


def allow(*records: type) -> None:
    """Lets these dataclasses travel."""
    _RECORDS.update({record.__name__: record for record in records})


def encode(message: Any) -> tuple[bytes, list[memoryview]]:
    """Raises TypeError for what is not plain data."""
    blobs: list[memoryview] = []
    torch: Any = sys.modules.get("torch")  # A rank reports for duty before it has imported PyTorch.

    def blob(data: Any) -> int:
        blobs.append(view.cast("B") if (view := memoryview(data)).nbytes else memoryview(b""))
        return view.nbytes

    def plain(value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind is array:
            return ["array", value.typecode, blob(value)]
        if isinstance(value, dict):
            return ["dict", *(plain(part) for item in value.items() for part in item)]
        if kind in _COLLECTIONS.values():
            return [kind.__name__, *map(plain, value)]
        if _RECORDS.get(kind.__name__) is kind:
            return ["record", kind.__name__, *(plain(getattr(value, f.name)) for f in dataclasses.fields(value))]
        if kind is bytes:
            return ["bytes", blob(value)]
        if kind is range:
            return ["range", value.start, value.stop, value.step]
        if isinstance(value, errors.AutoDeployError):
            return ["error", next(base.__name__ for base in kind.__mro__ if base in _ERRORS.values()), str(value)]
        if isinstance(value, _SCALARS):  # Of a subclass.
            return value
        if torch and isinstance(value, torch.dtype):
            return ["dtype", str(value).removeprefix("torch.")]
        if torch and isinstance(value, torch.Tensor):
            flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).view(-1)
            return ["tensor", plain(value.dtype), plain(list(value.shape)), blob(flat.view(torch.uint8).numpy())]
        if hasattr(value, "tolist"):  # NumPy's numbers.
            return plain(value.tolist())
        raise TypeError(f"a {kind.__name__} cannot be sent to another rank")

    return json.dumps(plain(message)).encode(), blobs


def decode(header: bytes | bytearray, body: bytearray) -> Any:
    rest = memoryview(body)

    def blob(size: int) -> memoryview:
        nonlocal rest
        taken = rest[:size]
        rest = rest[size:]
        return taken

    def value_of(plain: Any) -> Any:
        if not isinstance(plain, list):
            return plain
        tag, *parts = map(value_of, plain)
        match tag:
            case "array":
                return array(parts[0], bytes(blob(parts[1])))
            case "dict":
                return dict(zip(parts[::2], parts[1::2], strict=True))
            case "record":
                record = _RECORDS[parts[0]]
                return record(**{f.name: part for f, part in zip(dataclasses.fields(record), parts[1:], strict=True)})
            case "bytes":
                return bytes(blob(parts[0]))
            case "range":
                return range(*parts)
            case "error":
                return _ERRORS[parts[0]](parts[1])
            case "dtype":
                return _dtype(parts[0])
            case "tensor":
                return _tensor(parts[0], parts[1], blob(parts[2]))
        return _COLLECTIONS[tag](parts)

    return value_of(json.loads(header))


def _dtype(name: str) -> Any:
    import torch

    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is not a type of tensor")
    return dtype


def _tensor(dtype: Any, shape: list[int], data: memoryview) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=dtype)
    if tensor.numel():
        tensor.view(-1).view(torch.uint8).numpy()[:] = data
    return tensor
