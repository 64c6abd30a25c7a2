"""A quantized matrix, as plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

Kind = Literal["int4", "int8", "fp8"]
BITS: dict[str, int] = {"int4": 4, "int8": 8, "fp8": 8}
BLOCK = 32  # Kernels take a matrix's inputs in blocks of so many, each inside one group.


@dataclass
class QuantizedWeight:
    """matrix[..., o, k] = scales[..., o, g] * (codes[..., o, k] - zeros[..., o, g]), where g = groups[k]"""

    kind: Kind
    codes: Tensor  # int8, from -8 to 7 for int4. For fp8 they are the bits of float8_e4m3fn.
    scales: Tensor
    groups: Tensor  # int64
    zeros: Tensor | None = None  # int16. None stands for all 0.
    transposed: bool = False  # The model's own weight is [..., inputs, outputs].

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.codes, self.scales, self.zeros) if x is not None)

    def dequantize(self) -> Tensor:
        """The matrix in float32."""
        values = (self.codes.view(torch.float8_e4m3fn) if self.kind == "fp8" else self.codes).float()
        size = self.group_size
        if size and values.shape[-1] % size == 0:  # The same, with no second tensor of the matrix's size.
            groups = values.unflatten(-1, (-1, size))
            groups = groups if self.zeros is None else groups.sub_(self.zeros.unsqueeze(-1))
            return groups.mul_(self.scales.unsqueeze(-1)).flatten(-2)
        values = values if self.zeros is None else values.sub_(self.zeros.index_select(-1, self.groups))
        return values.mul_(self.scales.index_select(-1, self.groups))

    def weight(self) -> Tensor:
        """As the model holds it."""
        return self.dequantize().mT if self.transposed else self.dequantize()

    @property
    def group_size(self) -> int | None:
        """If all groups lie in order and, but for a shorter last one, have one size."""
        size = int((self.groups == 0).sum())
        depth = len(self.groups)
        if not size or self.scales.shape[-1] != -(-depth // size):
            return None
        return size if self.groups.equal(torch.arange(depth, device=self.groups.device) // size) else None

    def to(self, device: torch.device | str) -> Self:
        moved: dict[str, Any] = {name: x.to(device, copy=True) for name, x in vars(self).items() if torch.is_tensor(x)}
        return replace(self, **moved)

    def select(self, dim: int, index: Tensor) -> Self:
        """What `index_select` gives."""
        codes = self.codes.index_select(dim, index)
        if dim % codes.ndim == codes.ndim - 1:
            used, groups = self.groups[index].unique(return_inverse=True)
            return replace(self._selected_scales(-1, used), codes=codes, groups=groups)
        return replace(self._selected_scales(dim, index), codes=codes)

    def _selected_scales(self, dim: int, index: Tensor) -> Self:
        zeros = None if self.zeros is None else self.zeros.index_select(dim, index)
        return replace(self, scales=self.scales.index_select(dim, index), zeros=zeros)

    @classmethod
    def concat(cls, parts: Sequence[Self], dim: int = -2) -> Self:
        """Parts of one kind, along any axis but that of the inputs. Inputs share a group if they do in all parts."""
        if len(parts) == 1:
            return parts[0]
        origins, groups = torch.stack([part.groups for part in parts]).unique(dim=1, return_inverse=True)
        parts = [part._selected_scales(-1, own) for part, own in zip(parts, origins, strict=True)]
        zeros = None
        if any(part.zeros is not None for part in parts):
            zeros = torch.cat([x.scales.short() * 0 if x.zeros is None else x.zeros for x in parts], dim)
        wide = len({part.scales.dtype for part in parts}) > 1
        scales = torch.cat([part.scales.float() if wide else part.scales for part in parts], dim)
        return replace(
            parts[0], codes=torch.cat([x.codes for x in parts], dim), scales=scales, groups=groups, zeros=zeros
        )

    def in_blocks(self) -> tuple[Self, Tensor | None]:
        """With whole groups of one size, a multiple of BLOCK, and the input that each column is then for.

        Columns that pad a group have the code 0 and the input -1. None says that the inputs are in order, with any
        padding at the end.
        """
        counts = self.groups.bincount(minlength=self.scales.shape[-1])
        padded = -(-counts // BLOCK) * BLOCK
        size = math.gcd(*padded.tolist())
        ranked = self.groups.argsort(stable=True)
        places = torch.arange(len(ranked)) + ((padded - counts).cumsum(0) - (padded - counts))[self.groups[ranked]]
        order = torch.full((int(padded.sum()),), -1).index_copy(0, places, ranked)
        is_in_order = order[: len(ranked)].equal(torch.arange(len(ranked)))
        codes = self.codes
        if not is_in_order or len(order) > len(ranked):
            codes = codes.index_select(-1, order.clamp(min=0)).masked_fill_(order < 0, 0)
        blocks = self._selected_scales(-1, torch.arange(len(counts)).repeat_interleave(padded // size))
        return replace(blocks, codes=codes, groups=torch.arange(len(order)) // size), None if is_in_order else order

    def stored(self) -> dict[str, Tensor]:
        """The tensors that an artifact holds. docs/artifacts.md describes them."""
        codes = self.codes
        if self.kind == "int4":
            nibbles = torch.nn.functional.pad((codes + 8).view(torch.uint8), (0, codes.shape[-1] % 2))
            codes = nibbles[..., ::2] | nibbles[..., 1::2] << 4
        tensors = {"codes": codes, "scales": self.scales, "groups": self.groups.int(), "zeros": self.zeros}
        return {name: x.contiguous() for name, x in tensors.items() if x is not None}

    @classmethod
    def from_stored(cls, kind: Kind, tensors: Mapping[str, Tensor], transposed: bool) -> Self:
        codes = tensors["codes"]
        groups = tensors["groups"].long()
        if kind == "int4":
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)[..., : len(groups)].view(torch.int8) - 8
        return cls(kind, codes, tensors["scales"], groups, tensors.get("zeros"), transposed)

    # The names in release 0.1.0.
    floats = dequantize
    joined = concat


def as_weight(value: Tensor | QuantizedWeight) -> Tensor:
    return value.weight() if isinstance(value, QuantizedWeight) else value
