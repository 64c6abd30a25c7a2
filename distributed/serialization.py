"""Encodes messages between ranks as JSON followed by raw bytes. Decoding makes plain data, and runs no code.

A JSON scalar stands for itself. Every other value is a JSON list that begins with a tag, such as `["range", 0, 9, 1]`.
The contents of arrays, tensors and `bytes` follow the JSON, in the order in which it mentions them.
"""

import dataclasses
import json
import sys
from array import array
from typing import Any

from autodeploy import errors

Encoded = tuple[bytes, list[memoryview]]  # The JSON, and the raw bytes that follow it.

_SCALARS = (str, int, float, bool, type(None))
_COLLECTIONS: dict[str, type] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_COLLECTION_TAGS = {kind: tag for tag, kind in _COLLECTIONS.items()}
_ERRORS = {name: kind for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, Exception)}


class UnknownMessageError(ValueError):
    """A message has arrived that its receiver does not take."""


class Codec:
    """Encodes and decodes plain data, tensors, this package's errors, and the dataclasses that it is given."""

    def __init__(self, *records: type) -> None:
        self.records = {record.__name__: record for record in records}
        assert len(self.records) == len(records), "A dataclass travels under its name, so names must differ."
        self.field_names = {record: [field.name for field in dataclasses.fields(record)] for record in records}

    def encode(self, message: object) -> Encoded:
        """Encodes a message.

        Raises:
            TypeError: If it holds anything that this codec does not take, such as a function.
        """
        encoder = _Encoder(self)
        header = json.dumps(encoder.encode(message))
        return header.encode(), encoder.blobs

    def decode(self, header: bytes | bytearray, body: bytearray) -> Any:
        """Decodes a message from its JSON and its raw bytes.

        Raises:
            UnknownMessageError: If it holds anything that this codec does not take.
        """
        return _Decoder(self, body).decode(json.loads(header))


PLAIN_DATA = Codec()


class _Encoder:
    """Turns one message into values that JSON can hold, and collects its raw bytes."""

    def __init__(self, codec: Codec) -> None:
        self._field_names = codec.field_names
        self.blobs: list[memoryview] = []

    def encode(self, value: Any) -> Any:
        """Handles the types that every step sends."""
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind is array:
            return ["array", value.typecode, self._add_blob(value)]
        if kind in self._field_names:
            fields = [self.encode(getattr(value, name)) for name in self._field_names[kind]]
            return ["record", kind.__name__, *fields]
        if kind in _COLLECTION_TAGS:
            return [_COLLECTION_TAGS[kind], *map(self.encode, value)]
        if isinstance(value, dict):
            keys_and_values = [self.encode(part) for item in value.items() for part in item]
            return ["dict", *keys_and_values]
        return self._encode_other(value)

    def _encode_other(self, value: Any) -> Any:
        kind = type(value)
        torch: Any = sys.modules.get("torch")  # A rank connects before it has imported PyTorch.
        if kind is bytes:
            return ["bytes", self._add_blob(value)]
        if kind is range:
            return ["range", value.start, value.stop, value.step]
        if isinstance(value, errors.AutoDeployError):
            public_base = next(base for base in kind.__mro__ if base in _ERRORS.values())
            return ["error", public_base.__name__, str(value)]
        if isinstance(value, _SCALARS):  # Of a subclass.
            return value
        if torch and isinstance(value, torch.dtype):
            from autodeploy.utils.dtypes import dtype_name

            return ["dtype", dtype_name(value)]
        if torch and isinstance(value, torch.Tensor):
            on_host = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
            size = self._add_blob(on_host.view(-1).view(torch.uint8).numpy())
            return ["tensor", self.encode(value.dtype), self.encode(list(value.shape)), size]
        if hasattr(value, "tolist"):  # NumPy's numbers.
            return self.encode(value.tolist())
        raise TypeError(f"a {kind.__name__} cannot be sent to another rank")

    def _add_blob(self, data: Any) -> int:
        """Appends a buffer to the raw bytes, and returns its size."""
        view = memoryview(data)
        if view.nbytes:  # An empty view cannot be cast.
            self.blobs.append(view.cast("B"))
        return view.nbytes


class _Decoder:
    """Rebuilds one message from its parsed JSON and its raw bytes."""

    def __init__(self, codec: Codec, body: bytearray) -> None:
        self._codec = codec
        self._unread = memoryview(body)

    def decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        tag, *parts = map(self.decode, value)
        match tag:
            case "array":
                typecode, size = parts
                return array(typecode, bytes(self._read_blob(size)))
            case "record":
                record = _look_up(self._codec.records, parts[0])
                return record(**dict(zip(self._codec.field_names[record], parts[1:], strict=True)))
            case "dict":
                return dict(zip(parts[::2], parts[1::2], strict=True))
            case "bytes":
                return bytes(self._read_blob(parts[0]))
            case "range":
                return range(*parts)
            case "error":
                name, text = parts
                return _look_up(_ERRORS, name)(text)
            case "dtype":
                return _decode_dtype(parts[0])
            case "tensor":
                dtype, shape, size = parts
                return _decode_tensor(dtype, shape, self._read_blob(size))
        return _look_up(_COLLECTIONS, tag)(parts)

    def _read_blob(self, size: int) -> memoryview:
        blob = self._unread[:size]
        self._unread = self._unread[size:]
        return blob


def _look_up(types: dict[str, Any], name: str) -> Any:
    if name not in types:
        raise UnknownMessageError(f"{name!r} is not a type that can be received here")
    return types[name]


def _decode_dtype(name: str) -> Any:
    import torch

    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UnknownMessageError(f"{name!r} is not a type of tensor")
    return dtype


def _decode_tensor(dtype: Any, shape: list[int], data: memoryview) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=dtype)
    if tensor.numel():
        tensor.view(-1).view(torch.uint8).numpy()[:] = data
    return tensor
