"""Lists the tensors of a checkpoint's files, each with the way to read it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor

from autodeploy.factories.base import Part
from autodeploy.factories.hub import damaged
from autodeploy.quantization.quantized_weight import Kind, QuantizedWeight
from autodeploy.store.weights import read_tensor

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_DTYPES = dict(zip(("F64", "F32", "F16", "BF16"), FLOATS, strict=True))
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn}


@dataclass
class Quantized:
    kind: Kind
    read: Callable[[], QuantizedWeight]
    is_reordered: bool = False  # Its groups are not runs of inputs.
    is_of_product: bool = False  # It is [outputs, inputs] even where the module's own weight is not.


@dataclass
class Stored:
    read: Callable[[], Tensor]
    shape: torch.Size | None = None  # Unknown for a tensor that is made from others.
    dtype: torch.dtype | None = None
    read_part: Callable[[Part], Tensor] | None = None
    quantized: Quantized | None = None  # `read` then gives floats.
    was_quantized: bool = False  # It, or a tensor that it is made from.
    place: tuple[Path, str] | None = None  # The safetensors file and the key, if `read` only reads.

    @classmethod
    def of(cls, quantized: Quantized, *shape: int) -> "Stored":
        return cls(lambda: quantized.read().weight(), torch.Size(shape), quantized=quantized, was_quantized=True)

    def transposed(self) -> "Stored":
        """For a module whose weight is [..., inputs, outputs]."""
        shape = self.shape and torch.Size([*self.shape[:-2], self.shape[-1], self.shape[-2]])
        result = replace(self, read=lambda: self.read().mT, shape=shape, read_part=None, place=None)
        if own := self.quantized:
            result.quantized = replace(own, read=lambda: replace(own.read(), transposed=True))
        return result


def _list_safetensor(path: Path, file: Any, key: str) -> Stored:
    header = file.get_slice(key)
    read = partial(read_tensor, path, key)
    shape = torch.Size(header.get_shape())
    dtype = _DTYPES.get(header.get_dtype())
    if dtype and shape.numel() <= 2:  # A quantized checkpoint has thousands of these, and opening a file is slow.
        return Stored(file.get_tensor(key).clone().clone, shape, dtype, place=(path, key))
    return Stored(read, shape, dtype, read, place=(path, key))


def list_file(path: Path) -> dict[str, Stored]:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return {key: _list_safetensor(path, file, key) for key in file.keys()}  # noqa: SIM118
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
        return {key: Stored(tensor.detach, tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
    except Exception as error:  # The unpickler raises many types.
        raise damaged(path, error) from None
