"""Reads the header of a GGUF file, and its tensors one at a time."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from gguf import GGMLQuantizationType, GGUFEndian, GGUFReader, GGUFValueType
from torch import Tensor

from autodeploy.errors import CheckpointError
from autodeploy.store.hub import damaged

_LENGTH = struct.Struct("<Q")
_ARRAY_HEADER = struct.Struct("<IQ")  # The type of its items, and their number.


@dataclass(frozen=True)
class GgufTensor:
    """A tensor in a GGUF file, not yet read."""

    path: Path
    name: str
    type: GGMLQuantizationType
    shape: torch.Size  # In PyTorch's order of axes, which is the reverse of the file's.
    offset: int
    num_bytes: int

    def read_bytes(self) -> Tensor:
        """Returns the bytes, with those of a row along the last axis."""
        # It is not mapped: pages of a file that stayed mapped would count as this process's memory.
        data = numpy.fromfile(self.path, numpy.uint8, self.num_bytes, offset=self.offset)
        if len(data) < self.num_bytes:
            raise damaged(self.path, ValueError(f"it ends inside {self.name}"))
        return torch.from_numpy(data).view(*self.shape[:-1], -1)


class GgufFile:
    """The metadata and the list of tensors of one model.

    Args:
        parts: The file, or all parts of a split one.

    Raises:
        CheckpointError: A file is damaged, or holds no model.
    """

    def __init__(self, parts: Sequence[Path]) -> None:
        self.path = parts[0]
        self.metadata, self.tensors = _read_header(self.path)
        for path in parts[1:]:
            self.tensors |= _read_header(path)[1]
        if self.metadata.get("split.count", 0) > len(parts):
            raise self.error("is one part of a split file. Give the parts names like NAME-00001-of-00002.gguf")
        if self.metadata.get("split.tensors.count", len(self.tensors)) != len(self.tensors):
            raise self.error("and its other parts do not belong together. Download or split the file again")
        if self.metadata.get("general.type") == "adapter":
            raise self.error("is a LoRA adapter in GGUF, which is not supported. Use the adapter in PEFT's format")
        self.architecture = str(self.metadata.get("general.architecture"))

    def error(self, fault: str) -> CheckpointError:
        """Returns an error whose message is the file's name followed by `fault`."""
        return CheckpointError(f"{str(self.path)!r} {fault}.")


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    try:
        reader = _Reader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except Exception as error:  # The reader checks little, so NumPy raises what it may.
        if GGMLQuantizationType.__name__ in str(error):
            raise CheckpointError(
                f"{str(path)!r} has tensors of a type that the package gguf does not know ({error}). Use a file in"
                " another quantization, such as Q4_K_M."
            ) from None
        raise damaged(path, error) from None
    if reader.endianess != GGUFEndian.LITTLE:
        raise CheckpointError(f"{str(path)!r} is big-endian, which is not supported. Use the little-endian file.")
    tensors = {}
    for tensor in reader.tensors:
        shape = torch.Size(reversed(tensor.shape.tolist()))
        offset = int(tensor.data_offset)
        tensors[tensor.name] = GgufTensor(path, tensor.name, tensor.tensor_type, shape, offset, int(tensor.n_bytes))
    return metadata, tensors


class _Reader(GGUFReader):
    """Reads each array of the metadata at once. The base class takes seconds for a vocabulary, item by item."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY or self.endianess != GGUFEndian.LITTLE:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type, count = _ARRAY_HEADER.unpack_from(self.data.data, orig_offs)
        start = orig_offs + _ARRAY_HEADER.size
        if item_type == GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        if item_type == GGUFValueType.STRING:
            items, end = self._read_strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[item_type], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _read_strings(self, offset: int, count: int) -> tuple[numpy.ndarray, int]:
        """Returns the strings, and the offset of their end."""
        data = self.data.data
        strings = []
        for _ in range(count):
            (length,) = _LENGTH.unpack_from(data, offset)
            start = offset + _LENGTH.size
            offset = start + length
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return numpy.array(strings, dtype=object), offset
