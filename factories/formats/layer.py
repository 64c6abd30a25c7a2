"""What the formats share: the checked access to a quantized layer's tensors, and the unpacking of their bits."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Annotated

import torch
from pydantic import BaseModel, BeforeValidator
from torch import Tensor

from autodeploy.errors import CheckpointError
from autodeploy.factories.tensor_index import Stored
from autodeploy.quantization.quantized_weight import Kind, QuantizedWeight

INTEGER_KINDS: dict[int, Kind] = {4: "int4", 8: "int8"}
SCALES = (torch.float32, torch.float16, torch.bfloat16)
WORDS = (torch.int32,)
INDICES = (torch.int32, torch.int64)
Unset = Annotated[None, BeforeValidator(lambda value: value or None)]  # The type of a feature that is refused.


class Layer:
    """The tensors that a checkpoint holds for one module."""

    def __init__(self, prefix: str, folder: str, tensors: dict[str, Stored]) -> None:
        self._prefix = prefix
        self._folder = folder
        self._tensors = tensors
        self._taken = {"bias"}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def error(self, fault: str) -> CheckpointError:
        return CheckpointError(f"{self._prefix.rstrip('.')} in {self._folder!r} {fault}.")

    def dtype(self, name: str) -> torch.dtype | None:
        return self._tensors[name].dtype if name in self else None

    def take(self, name: str, dtypes: Collection[torch.dtype], ndim: int | None = None) -> tuple[int, ...]:
        """The shape of a tensor that the format needs."""
        if name not in self:
            raise self.error(f"has {', '.join(self._tensors)} but no {name}, which its quantization_config needs")
        shape = tuple(self._tensors[name].shape or ())
        if self.dtype(name) not in dtypes:
            raise self.error(f"has {name} in a type other than {' or '.join(map(str, dtypes))}")
        if ndim not in (None, len(shape)) or 0 in shape:
            raise self.error(f"has {name} in the shape {list(shape)}, which is not that of a layer's")
        self._taken.add(name)
        return shape

    def misfit(self) -> CheckpointError:
        shapes = ", ".join(f"{name} {list(entry.shape or ())}" for name, entry in self._tensors.items())
        return self.error(f"has shapes that do not fit the bits and groups of its quantization_config: {shapes}")

    def check_all_taken(self) -> None:
        if others := sorted(self._tensors.keys() - self._taken):
            raise self.error(f"has {others[0]}, which is not supported")

    def read(self, name: str) -> Tensor:
        return self._tensors[name].read()

    def coded(self, kind: Kind, codes: Tensor, scales: Tensor, groups: Tensor, zeros: Tensor | None) -> QuantizedWeight:
        """Checks the values, which kernels will trust."""
        if groups.min() < 0 or groups.max() >= scales.shape[1]:
            raise self.error(f"is damaged: its g_idx names a group outside of the {scales.shape[1]} that it has")
        if not scales.isfinite().all():
            raise self.error("is damaged: a scale is not a finite number")
        zeros = zeros.short().contiguous() if zeros is not None and zeros.any() else None
        return QuantizedWeight(kind, codes.contiguous(), scales.contiguous(), groups.long(), zeros)


class Format(BaseModel):
    """The fields of a `quantization_config` that say what the tensors mean. Their types allow what is supported."""

    quant_method: str

    @abstractmethod
    def weight(self, layer: Layer) -> Stored:
        """Checks types and shapes now, and reads the values when it is asked."""

    def not_applied(self) -> Sequence[str]:
        """What the config would round besides the weights."""
        return ()


def count_blocks(size: int, block: int) -> int:
    return -(-size // block)


def unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row, lowest bits first, as int8 with the middle of their range taken off."""
    fields = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], dim=-1).flatten(1)
    return (fields[:, :count] - 2 ** (bits - 1)).view(torch.int8)
