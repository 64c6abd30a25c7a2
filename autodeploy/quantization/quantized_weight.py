"""A quantized matrix, as plain data."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from autodeploy.quantization.high_bits import pack_high_bits, with_high_bits
from autodeploy.quantization.kinds import BITS as BITS
from autodeploy.quantization.kinds import ENCODINGS, Encoding
from autodeploy.quantization.kinds import Kind as Kind
from autodeploy.quantization.levels import levels_of
from autodeploy.quantization.nibbles import pack_nibbles, unpack_nibbles
from autodeploy.utils.tensors import empty_bytes

BLOCK = 32  # Kernels take a matrix's inputs in blocks of so many, each under one float scale.
_GROUP_FIELDS = ("scales", "zeros", "sub_scales", "mins", "sub_mins")  # Each is [..., outputs, groups].


@dataclass
class QuantizedWeight:
    """A matrix of codes of 4 to 8 bits, with a scale for each group of a row's inputs.

    matrix[..., o, k] = scales[..., o, g] * (codes[..., o, k] - zeros[..., o, g]) * input_scales[k], where
    g = groups[k]

    `kinds.py` says what else a kind has. With levels, each code first gives way to its level. With `sub_scales`, the
    scale is `scales * sub_scales`. With mins, `mins * sub_mins` is subtracted from the scaled codes.

    A float scale or min that neighbouring groups share is repeated for each, so that any selection of inputs is again
    such a matrix. Kernels and artifacts hold it once: see `shared_groups`.
    """

    kind: Kind
    codes: Tensor  # int8, from -2 ** (bits - 1) on. For fp8 they are the bits of float8_e4m3fn.
    scales: Tensor
    groups: Tensor  # int64. The group of each input, like GPTQ's g_idx.
    zeros: Tensor | None = None  # int16. None stands for all 0.
    transposed: bool = False  # The model's own weight is [..., inputs, outputs].
    input_scales: Tensor | None = None  # float32. Kernels multiply the inputs by them. None stands for all 1.
    sub_scales: Tensor | None = None  # int8: the bits of the kind's `sub_scale_type`.
    mins: Tensor | None = None
    sub_mins: Tensor | None = None  # int8.

    def __post_init__(self) -> None:
        encoding = self.encoding
        if self.zeros is not None and not encoding.takes_zeros:
            raise ValueError(f'a matrix of the kind "{self.kind}" cannot have zeros')
        needs = {"sub_scales": bool(encoding.sub_scale_type), "mins": encoding.has_mins, "sub_mins": encoding.has_mins}
        for name, is_needed in needs.items():
            if (getattr(self, name) is not None) != is_needed:
                raise ValueError(f'a matrix of the kind "{self.kind}" {"must" if is_needed else "cannot"} have {name}')

    @property
    def encoding(self) -> Encoding:
        return ENCODINGS[self.kind]

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def group_fields(self) -> dict[str, Tensor]:
        """The tensors that have an entry for each output and group."""
        return {name: x for name in _GROUP_FIELDS if (x := getattr(self, name)) is not None}

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.codes, self.input_scales, *self.group_fields.values()) if x is not None)

    def dequantize(self) -> Tensor:
        """The matrix in float32."""
        matrix = self._scaled_codes()
        if self.input_scales is not None:
            matrix.mul_(self.input_scales)
        return matrix

    def _levels(self) -> Tensor:
        """What the codes stand for, in float32."""
        levels = self.encoding.levels
        if self.kind == "fp8":
            return self.codes.view(torch.float8_e4m3fn).float()
        if self.kind == "int4_nl":
            return levels_of(self.codes.float())
        if levels is None:
            return self.codes.float()
        if levels == tuple(range(len(levels))):
            return self.codes.float().add_(len(levels) // 2)
        table = torch.tensor(levels, dtype=torch.float32, device=self.codes.device)
        return table.index_select(0, self.codes.int().add_(len(levels) // 2).flatten()).view(self.shape)

    def _scaled_codes(self) -> Tensor:
        values = self._levels()
        size = self.group_size
        is_regular = size and values.shape[-1] % size == 0  # Then no second tensor of the matrix's size is needed.
        if is_regular:
            values = values.unflatten(-1, (-1, size))

        def for_each_input(x: Tensor) -> Tensor:
            return x.unsqueeze(-1) if is_regular else x.index_select(-1, self.groups)

        if self.zeros is not None:
            values.sub_(for_each_input(self.zeros))
        scales = self.scales
        if self.sub_scales is not None and self.encoding.sub_scale_type:
            scales = scales.float() * self.sub_scales.view(getattr(torch, self.encoding.sub_scale_type)).float()
        values.mul_(for_each_input(scales))
        if self.mins is not None and self.sub_mins is not None:
            values.sub_(for_each_input(self.mins.float() * self.sub_mins))
        return values.flatten(-2) if is_regular else values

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

    @property
    def shared_groups(self) -> int:
        """The largest n such that each n groups share their float scale and min. Without sub-scales, 1."""
        if self.sub_scales is None:
            return 1
        count = self.scales.shape[-1]
        for floats in (self.scales, self.mins):
            if floats is not None:
                is_border = (floats[..., 1:] != floats[..., :-1]).flatten(0, -2).any(0)
                count = math.gcd(count, *(is_border.nonzero().flatten() + 1).tolist())
        return count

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
        return self.map_rows(lambda x: x[start:stop])

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Applies a change of layout, which leaves the last axis alone, to the codes and the `group_fields`."""
        return replace(self._map_groups(change), codes=change(self.codes))

    def _map_groups(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(x) for name, x in self.group_fields.items()}
        return replace(self, **changed)

    def has_input_scales_of(self, other: Self) -> bool:
        if self.input_scales is None or other.input_scales is None:
            return self.input_scales is other.input_scales
        return self.input_scales.equal(other.input_scales)

    def _selected_scales(self, dim: int, index: Tensor) -> Self:
        return self._map_groups(lambda x: x.index_select(dim, index))

    @classmethod
    def concat(cls, parts: Sequence[Self], dim: int = -2) -> Self:
        """Concatenates matrices of one kind and with equal `input_scales`, along any axis but that of the inputs.

        Two inputs share a group in the result if they do in all parts.
        """
        if len(parts) == 1:
            return parts[0]
        assert all(part.has_input_scales_of(parts[0]) for part in parts)
        groups = parts[0].groups
        if not parts[0].group_size or len({part.group_size for part in parts}) > 1:
            origins, groups = torch.stack([part.groups for part in parts]).unique(dim=1, return_inverse=True)
            parts = [part._selected_scales(-1, own) for part, own in zip(parts, origins, strict=True)]
        if any(part.zeros is not None for part in parts):
            parts = [replace(part, zeros=part._explicit_zeros()) for part in parts]
        joined: dict[str, Any] = {}
        for name in parts[0].group_fields:
            tensors = [getattr(part, name) for part in parts]
            if len({x.dtype for x in tensors}) > 1:
                tensors = [x.float() for x in tensors]
            joined[name] = torch.cat(tensors, dim)
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        out = empty_bytes(*shape) if parts[0].codes.is_cpu else None
        codes = torch.cat([part.codes for part in parts], dim, out=out)
        return replace(parts[0], codes=codes, groups=groups, **joined)

    def _explicit_zeros(self) -> Tensor:
        if self.zeros is None:
            return torch.zeros_like(self.scales, dtype=torch.int16)
        return self.zeros

    def in_blocks(self) -> tuple[Self, Tensor | None]:
        """Sorts and pads the inputs into whole groups of one size, as the kernels need them.

        That size is a multiple of BLOCK, or the kind's `sub_group` if it has sub-scales. The groups of a block share
        their float scale.

        Returns:
            The new matrix, and the input that each of its columns is for. Columns that pad a group have the code 0 and
            the input -1. None in place of the inputs says that they are in order, with any padding at the end.
        """
        counts = self.groups.bincount(minlength=self.scales.shape[-1])
        sub_group = self.encoding.sub_group
        unit = BLOCK
        if sub_group < BLOCK and counts.max() <= sub_group and counts.all() and self.shared_groups % 2 == 0:
            unit = sub_group
        padded = -(-counts // unit) * unit
        size = math.gcd(*padded.tolist()) if self.sub_scales is None else sub_group
        ranked = self.groups.argsort(stable=True)
        padding = padded - counts
        padding_before = padding.cumsum(0) - padding
        places = torch.arange(len(ranked)) + padding_before[self.groups[ranked]]
        order = torch.full((int(padded.sum()),), -1).index_copy(0, places, ranked)
        is_in_order = order[: len(ranked)].equal(torch.arange(len(ranked)))
        codes = self.codes
        if not is_in_order or len(order) > len(ranked):
            codes = codes.index_select(-1, order.clamp(min=0)).masked_fill_(order < 0, 0)
        blocks = self
        if (padded != size).any():
            blocks = self._selected_scales(-1, torch.arange(len(counts)).repeat_interleave(padded // size))
        input_scales = None if self.input_scales is None else self.input_scales[order]
        blocks = replace(blocks, codes=codes, groups=torch.arange(len(order)) // size, input_scales=input_scales)
        if is_in_order:
            return blocks, None
        return blocks, order

    def stored(self, pack: Callable[[Tensor], Tensor] = pack_nibbles) -> dict[str, Tensor]:
        """The tensors that an artifact holds. docs/features/artifacts.md describes them."""
        bits = BITS[self.kind]
        tensors = {"codes": self.codes if bits == 8 else pack(self.codes)}
        if 4 < bits < 8:
            tensors["high_bits"] = pack_high_bits(self.codes, bits)
        tensors |= self.group_fields
        step = self.shared_groups
        tensors |= {name: tensors[name][..., ::step] for name in ("scales", "mins") if name in tensors}
        tensors["groups"] = self.groups.int()
        if self.input_scales is not None:
            tensors["input_scales"] = self.input_scales
        return {name: x.contiguous() for name, x in tensors.items()}

    @classmethod
    def from_stored(
        cls,
        kind: Kind,
        tensors: Mapping[str, Tensor],
        transposed: bool,
        unpack: Callable[[Tensor], Tensor] = unpack_nibbles,
    ) -> Self:
        """The inverse of `stored`."""
        bits = BITS[kind]
        codes = tensors["codes"]
        groups = tensors["groups"].long()
        if bits < 8:
            codes = unpack(codes)[..., : len(groups)]
        if 4 < bits < 8:
            codes = with_high_bits(codes, tensors["high_bits"], bits)
        fields = {name: tensors[name] for name in (*_GROUP_FIELDS, "input_scales") if name in tensors}
        if "sub_scales" in fields:
            step = fields["sub_scales"].shape[-1] // tensors["scales"].shape[-1]
            fields |= {name: fields[name].repeat_interleave(step, -1) for name in ("scales", "mins") if name in fields}
        return cls(kind, codes, groups=groups, transposed=transposed, **fields)

    # The names in release 0.1.0.
    floats = dequantize
    joined = concat


def as_weight(value: Tensor | QuantizedWeight) -> Tensor:
    """A weight in floats, whether or not it was quantized."""
    if isinstance(value, QuantizedWeight):
        return value.weight()
    return value
