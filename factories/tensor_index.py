"""Lists the tensors in a checkpoint's files, each with a function that reads it."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor

from autodeploy.errors import CheckpointError
from autodeploy.factories.base import Part
from autodeploy.quantization.quantized_weight import Kind, QuantizedWeight
from autodeploy.store.hub import WeightFiles, damaged
from autodeploy.store.weights import read_tensor

logger = logging.getLogger(__name__)

FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
CODE_DTYPES = (torch.int8, torch.uint8, torch.float8_e4m3fn)  # A weight in one of these needs scales.
_SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
}


@dataclass
class StoredQuantized:
    """The quantized form of a weight in a checkpoint, not yet read."""

    kind: Kind
    read: Callable[[], QuantizedWeight]
    is_reordered: bool = False  # Its groups are not runs of consecutive inputs.
    has_linear_layout: bool = False  # It is [outputs, inputs], even where the module's own weight is not.


@dataclass
class StoredTensor:
    """A tensor in a checkpoint, or one that is made from such tensors, not yet read."""

    read: Callable[[], Tensor]
    shape: torch.Size | None = None  # Unknown for a tensor that is made from others.
    dtype: torch.dtype | None = None
    read_part: Callable[[Part], Tensor] | None = None
    quantized: StoredQuantized | None = None  # If this is set, `read` dequantizes it.
    was_quantized: bool = False  # Whether it, or a tensor that it is made from, is stored quantized.
    location: tuple[Path, str] | None = None  # The safetensors file and the key, if `read` converts nothing.

    @classmethod
    def from_quantized(cls, quantized: StoredQuantized, *shape: int) -> "StoredTensor":
        return cls(lambda: quantized.read().weight(), torch.Size(shape), quantized=quantized, was_quantized=True)

    def transposed(self) -> "StoredTensor":
        """Returns the tensor with its last two axes swapped, for a module whose weight is [..., inputs, outputs]."""
        result = replace(self, read=lambda: self.read().mT, read_part=None, location=None)
        if self.shape:
            *leading, outputs, inputs = self.shape
            result.shape = torch.Size([*leading, inputs, outputs])
        quantized = self.quantized
        if quantized:
            result.quantized = replace(quantized, read=lambda: replace(quantized.read(), transposed=True))
        return result


def list_tensors(files: WeightFiles) -> dict[str, StoredTensor]:
    """Lists the tensors in safetensors or PyTorch files, by key.

    Of several copies of a tensor, the one in the shard that the index names counts. A tensor that is not where the
    index says, or that the index leaves out, is taken from the one shard that has it, as transformers would.

    Raises:
        CheckpointError: A file is damaged.
    """
    tensors = {}
    strays: dict[str, dict[Path, StoredTensor]] = defaultdict(dict)
    for path, indexed_keys in files.items():
        try:
            entries = _list_file(path)
        except Exception as error:  # The unpickler raises many types.
            raise damaged(path, error) from None
        for key, entry in entries.items():
            if indexed_keys is None or key in indexed_keys:
                tensors[key] = entry
            else:
                strays[key][path] = entry
    unindexed = {key: _only_copy(key, copies) for key, copies in strays.items() if key not in tensors}
    if unindexed:
        key = next(iter(unindexed))
        shard = str(next(iter(strays[key])))
        logger.warning("The index does not say where %d tensors are, such as %r in %r.", len(unindexed), key, shard)
    return tensors | unindexed


def _only_copy(key: str, copies: dict[Path, StoredTensor]) -> StoredTensor:
    """Returns a tensor that the index does not locate. If its copies differ, reading it raises `CheckpointError`."""
    first, *others = copies.values()
    if not others:
        return first

    def read() -> Tensor:
        tensor = first.read()
        if not all(other.read().equal(tensor) for other in others):
            shards = " and ".join(repr(str(path)) for path in copies)
            raise CheckpointError(
                f"{key} differs between {shards}, and the index names none of them. Download or save the checkpoint"
                " again."
            )
        return tensor

    return StoredTensor(read, first.shape, first.dtype)


def _list_file(path: Path) -> dict[str, StoredTensor]:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return {key: _safetensors_entry(path, file, key) for key in file.keys()}  # noqa: SIM118
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    return {key: StoredTensor(tensor.detach, tensor.shape, tensor.dtype) for key, tensor in tensors.items()}


def _safetensors_entry(path: Path, file: Any, key: str) -> StoredTensor:
    header = file.get_slice(key)
    shape = torch.Size(header.get_shape())
    dtype = _SAFETENSORS_DTYPES.get(header.get_dtype())
    if dtype and shape.numel() <= 2:
        # Read it now: a quantized checkpoint has thousands of these, and opening a file is slow.
        tensor = file.get_tensor(key).clone()
        return StoredTensor(tensor.clone, shape, dtype, location=(path, key))
    read = partial(read_tensor, path, key)
    return StoredTensor(read, shape, dtype, read_part=read, location=(path, key))
