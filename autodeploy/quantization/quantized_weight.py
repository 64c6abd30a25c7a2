"""A quantized matrix, as plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from autodeploy.quantization.levels import levels_of
from autodeploy.quantization.nibbles import pack_nibbles, unpack_nibbles
from autodeploy.utils.tensors import empty_bytes

Kind = Literal["int4", "int4_nl", "int8", "fp8"]
BITS: dict[str, int] = {"int4": 4, "int4_nl": 4, "int8": 8, "fp8": 8}
BLOCK = 32  # Kernels take a matrix's inputs in blocks of so many, each inside one group.


@dataclass
class QuantizedWeight:
    """A matrix of int4, int8 or fp8 codes, with a scale for each group of a row's inputs.

    matrix[..., o, k] = scales[..., o, g] * (codes[..., o, k] - zeros[..., o, g]) * input_scales[k], where
    g = groups[k]

    In the non-linear kind `int4_nl`, each code first gives way to its level (see `levels.py`), and there are no zeros.
    """

    kind: Kind
    codes: Tensor  # int8, from -8 to 7 in 4 bits. For fp8 they are the bits of float8_e4m3fn.
    scales: Tensor
    groups: Tensor  # int64. The group of each input, like GPTQ's g_idx.
    zeros: Tensor | None = None  # int16. None stands for all 0.
    transposed: bool = False  # The model's own weight is [..., inputs, outputs].
    input_scales: Tensor | None = None  # float32. Kernels multiply the inputs by them. None stands for all 1.

    def __post_init__(self) -> None:
        if self.kind == "int4_nl" and self.zeros is not None:
            raise ValueError('a matrix of the kind "int4_nl" cannot have zeros')

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.codes, self.scales, self.zeros, self.input_scales) if x is not None)

    def dequantize(self) -> Tensor:
        """The matrix in float32."""
        matrix = self._scaled_codes()
        if self.input_scales is not None:
            matrix.mul_(self.input_scales)
        return matrix

    def _scaled_codes(self) -> Tensor:
        codes = self.codes
        if self.kind == "fp8":
            codes = codes.view(torch.float8_e4m3fn)
        values = codes.float()
        if self.kind == "int4_nl":
            values = levels_of(values)
        size = self.group_size
        if size and values.shape[-1] % size == 0:  # The same as below, with no second tensor of the matrix's size.
            groups = values.unflatten(-1, (-1, size))
            if self.zeros is not None:
                groups.sub_(self.zeros.unsqueeze(-1))
            return groups.mul_(self.scales.unsqueeze(-1)).flatten(-2)
        if self.zeros is not None:
            values.sub_(self.zeros.index_select(-1, self.groups))
        return values.mul_(self.scales.index_select(-1, self.groups))

    def weight(self) -> Tensor:
        """The matrix in float32, with its axes as the model holds them."""
        matrix = self.dequantize()
        return matrix.mT if self.transposed else matrix

    @property
    def group_size(self) -> int | None:
        """The size of the groups, or None unless they lie in order and, but for a shorter last one, have one size."""
        size = int((self.groups == 0).sum())
        depth = len(self.groups)
        if not size or self.scales.shape[-1] != -(-depth // size):
            return None
        if not self.groups.equal(torch.arange(depth, device=self.groups.device) // size):
            return None
        return size

    def to(self, device: torch.device | str) -> Self:
        """A copy on the device."""
        moved: dict[str, Any] = {name: x.to(device, copy=True) for name, x in vars(self).items() if torch.is_tensor(x)}
        return replace(self, **moved)

    def select(self, dim: int, index: Tensor) -> Self:
        """Picks entries of one axis, as `torch.index_select` does."""
        codes = self.codes.index_select(dim, index)
        if dim % codes.ndim == codes.ndim - 1:
            used, groups = self.groups[index].unique(return_inverse=True)
            input_scales = None if self.input_scales is None else self.input_scales[index]
            return replace(self._selected_scales(-1, used), codes=codes, groups=groups, input_scales=input_scales)
        return replace(self._selected_scales(dim, index), codes=codes)

    def rows(self, start: int, stop: int) -> Self:
        """A view of some entries of the first axis."""
        zeros = None if self.zeros is None else self.zeros[start:stop]
        return replace(self, codes=self.codes[start:stop], scales=self.scales[start:stop], zeros=zeros)

    def has_input_scales_of(self, other: Self) -> bool:
        if self.input_scales is None or other.input_scales is None:
            return self.input_scales is other.input_scales
        return self.input_scales.equal(other.input_scales)

    def _selected_scales(self, dim: int, index: Tensor) -> Self:
        zeros = None if self.zeros is None else self.zeros.index_select(dim, index)
        return replace(self, scales=self.scales.index_select(dim, index), zeros=zeros)

    @classmethod
    def concat(cls, parts: Sequence[Self], dim: int = -2) -> Self:
        """Concatenates matrices of one kind and with equal `input_scales`, along any axis but that of the inputs.

        Two inputs share a group in the result if they do in all parts.
        """
        if len(parts) == 1:
            return parts[0]
        assert all(part.has_input_scales_of(parts[0]) for part in parts)
        origins, groups = torch.stack([part.groups for part in parts]).unique(dim=1, return_inverse=True)
        parts = [part._selected_scales(-1, own) for part, own in zip(parts, origins, strict=True)]
        zeros = None
        if any(part.zeros is not None for part in parts):
            zeros = torch.cat([part._explicit_zeros() for part in parts], dim)
        scales = [part.scales for part in parts]
        if len({x.dtype for x in scales}) > 1:
            scales = [x.float() for x in scales]
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        out = empty_bytes(*shape) if parts[0].codes.is_cpu else None
        codes = torch.cat([part.codes for part in parts], dim, out=out)
        return replace(parts[0], codes=codes, scales=torch.cat(scales, dim), groups=groups, zeros=zeros)

    def _explicit_zeros(self) -> Tensor:
        if self.zeros is None:
            return torch.zeros_like(self.scales, dtype=torch.int16)
        return self.zeros

    def in_blocks(self) -> tuple[Self, Tensor | None]:
        """Sorts and pads the inputs into whole groups of one size, a multiple of BLOCK, as the kernels need them.

        Returns:
            The new matrix, and the input that each of its columns is for. Columns that pad a group have the code 0 and
            the input -1. None in place of the inputs says that they are in order, with any padding at the end.
        """
        counts = self.groups.bincount(minlength=self.scales.shape[-1])
        padded = -(-counts // BLOCK) * BLOCK
        size = math.gcd(*padded.tolist())
        ranked = self.groups.argsort(stable=True)
        padding = padded - counts
        padding_before = padding.cumsum(0) - padding
        places = torch.arange(len(ranked)) + padding_before[self.groups[ranked]]
        order = torch.full((int(padded.sum()),), -1).index_copy(0, places, ranked)
        is_in_order = order[: len(ranked)].equal(torch.arange(len(ranked)))
        codes = self.codes
        if not is_in_order or len(order) > len(ranked):
            codes = codes.index_select(-1, order.clamp(min=0)).masked_fill_(order < 0, 0)
        blocks = self._selected_scales(-1, torch.arange(len(counts)).repeat_interleave(padded // size))
        input_scales = None if self.input_scales is None else self.input_scales[order]
        blocks = replace(blocks, codes=codes, groups=torch.arange(len(order)) // size, input_scales=input_scales)
        if is_in_order:
            return blocks, None
        return blocks, order

    def stored(self) -> dict[str, Tensor]:
        """The tensors that an artifact holds. docs/features/artifacts.md describes them."""
        codes = self.codes
        if BITS[self.kind] == 4:
            codes = pack_nibbles(codes)
        tensors = {"codes": codes, "scales": self.scales, "groups": self.groups.int(), "zeros": self.zeros}
        tensors["input_scales"] = self.input_scales
        return {name: x.contiguous() for name, x in tensors.items() if x is not None}

    @classmethod
    def from_stored(cls, kind: Kind, tensors: Mapping[str, Tensor], transposed: bool) -> Self:
        """The inverse of `stored`."""
        codes = tensors["codes"]
        groups = tensors["groups"].long()
        if BITS[kind] == 4:
            codes = unpack_nibbles(codes)[..., : len(groups)]
        return cls(
            kind, codes, tensors["scales"], groups, tensors.get("zeros"), transposed, tensors.get("input_scales")
        )

    # The names in release 0.1.0.
    floats = dequantize
    joined = concat


def as_weight(value: Tensor | QuantizedWeight) -> Tensor:
    """A weight in floats, whether or not it was quantized."""
    if isinstance(value, QuantizedWeight):
        return value.weight()
    return value
