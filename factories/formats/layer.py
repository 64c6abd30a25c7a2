"""What the formats share: checked access to a quantized layer's tensors, and the unpacking of their bits."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Annotated

import torch
from pydantic import BaseModel, BeforeValidator
from torch import Tensor

from autodeploy.errors import CheckpointError
from autodeploy.factories.tensor_index import StoredTensor
from autodeploy.quantization.quantized_weight import Kind, QuantizedWeight

INTEGER_TYPES: dict[int, Kind] = {4: "int4", 8: "int8"}
SCALE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
EXPONENT_DTYPES = (torch.uint8, torch.float8_e8m0fnu)  # Of scales that are powers of two.
PACKED_DTYPES = (torch.int32,)
INDEX_DTYPES = (torch.int32, torch.int64)
# The type of a field for an unsupported feature. It takes only null, false, 0 and empty values.
Unset = Annotated[None, BeforeValidator(lambda value: value or None)]


class QuantizedLayer:
    """The tensors that a checkpoint holds for one quantized module."""

    def __init__(self, prefix: str, folder: str, tensors: dict[str, StoredTensor]) -> None:
        self._prefix = prefix
        self._folder = folder
        self._tensors = tensors
        self._used = {"bias"}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def error(self, fault: str) -> CheckpointError:
        """Returns an error whose message is the name of this layer followed by `fault`."""
        return CheckpointError(f"{self._prefix.rstrip('.')} in {self._folder!r} {fault}.")

    def dtype(self, name: str) -> torch.dtype | None:
        return self._tensors[name].dtype if name in self else None

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape or ()) if name in self else ()

    def convert(
        self,
        name: str,
        function: Callable[[Tensor], Tensor],
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Replaces a tensor with a function of it. `shape` and `dtype` are the result's, if they are new."""
        entry = self._tensors[name]
        size = torch.Size(shape) if shape else entry.shape
        self._tensors[name] = StoredTensor(lambda: function(entry.read()), size, dtype or entry.dtype)

    def require(self, name: str, dtypes: Collection[torch.dtype], ndim: int | None = None) -> tuple[int, ...]:
        """Checks a tensor that the format needs, marks it as used and returns its shape."""
        if name not in self:
            raise self.error(f"has {', '.join(self._tensors)} but no {name}, which its quantization_config needs")
        shape = self.shape(name)
        if self.dtype(name) not in dtypes:
            raise self.error(f"has {name} in a type other than {' or '.join(map(str, dtypes))}")
        if ndim not in (None, len(shape)) or 0 in shape:
            raise self.error(f"has {name} in the shape {list(shape)}, which is not that of a layer's")
        self._used.add(name)
        return shape

    def shape_error(self) -> CheckpointError:
        shapes = ", ".join(f"{name} {list(entry.shape or ())}" for name, entry in self._tensors.items())
        return self.error(f"has shapes that do not fit the bits and groups of its quantization_config: {shapes}")

    def check_all_used(self) -> None:
        """Rejects a tensor that the format has not asked for, since it may change what the weight means."""
        unused = self._tensors.keys() - self._used
        if unused:
            raise self.error(f"has {min(unused)}, which is not supported")

    def read(self, name: str) -> Tensor:
        return self._tensors[name].read()

    def make_weight(
        self, kind: Kind, codes: Tensor, scales: Tensor, groups: Tensor, zeros: Tensor | None
    ) -> QuantizedWeight:
        """Builds the quantized weight, after checking the values that the kernels will trust."""
        if groups.min() < 0 or groups.max() >= scales.shape[1]:
            raise self.error(f"is damaged: its g_idx names a group outside of the {scales.shape[1]} that it has")
        if not scales.isfinite().all():
            raise self.error("is damaged: a scale is not a finite number")
        zero_points = None
        if zeros is not None and zeros.any():
            zero_points = zeros.short().contiguous()
        return QuantizedWeight(kind, codes.contiguous(), scales.contiguous(), groups.long(), zero_points)


class QuantFormat(BaseModel):
    """A quantized checkpoint's format: the fields of its `quantization_config` that say what the tensors mean.

    The types of the fields allow only what is supported.
    """

    quant_method: str

    @abstractmethod
    def weight(self, layer: QuantizedLayer) -> StoredTensor:
        """Returns a layer's weight. Types and shapes are checked now, and the values when they are read."""

    def not_applied(self) -> Sequence[str]:
        """Returns what the config would quantize besides the weights, in words for a warning."""
        return ()


def has_finite_scales(weight: QuantizedWeight) -> bool:
    """Returns whether all scales and mins are finite numbers, which the kernels trust."""
    floats = [values for values in (weight.scales, weight.mins) if values is not None]
    if weight.sub_scales is not None and weight.encoding.sub_scale_type != "int8":
        floats.append(weight.sub_scales.view(getattr(torch, str(weight.encoding.sub_scale_type))).float())
    return all(values.isfinite().all() for values in floats)


def ceil_div(size: int, block: int) -> int:
    """Returns the number of blocks that cover `size` items."""
    return -(-size // block)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """Unpacks the first `count` values of each row of an integer tensor, lowest bits first.

    Returns:
        The values as int8, with the middle of their range subtracted.
    """
    fields = packed.flatten().contiguous().view(torch.uint8).view(len(packed), -1)
    if bits == 4:
        fields = torch.stack([fields & 15, fields >> 4], dim=-1).flatten(1)
    return (fields[:, :count] - 2 ** (bits - 1)).view(torch.int8)
