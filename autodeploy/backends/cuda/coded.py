"""Quantized matrices on the device, and the Triton kernels for their products and lookups.

A kernel turns a tile of codes into the activations' type and multiplies as for any weight. Activations are not rounded.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda import dense
from autodeploy.backends.cuda.dense import activated
from autodeploy.coded import BLOCK, Coded, Kind

_FEW_ROWS = 256  # With more, a product is bound by arithmetic, so the matrix is decoded once and goes to cuBLAS.
_DECODED_AT_ONCE = 2**25  # Weights. It bounds the temporary memory of that.
_BLOCK = tl.constexpr(BLOCK)


@dataclass
class Packed:
    """`Coded.in_blocks()`, with int4 codes two to a byte. The matrices of experts are the rows of one.

    The order of the bits is the kernels' own affair. Other code reads a matrix through `unpacked`.
    """

    kind: Kind
    shape: torch.Size
    group_size: int
    codes: Tensor  # [row, byte]
    scales: Tensor  # [group, row]
    zeros: Tensor | None
    order: Tensor | None  # The input that each column is for. Padding has the count of inputs.

    @classmethod
    def of(cls, matrix: Coded, device: torch.device) -> Self:
        def by_group(values: Tensor | None) -> Any:
            return None if values is None else values.flatten(0, -2).T.contiguous().to(device, copy=True)

        blocks, order = matrix.in_blocks()
        codes = blocks.stored()["codes"].view(torch.uint8).flatten(0, -2).to(device, copy=True)
        order = None if order is None else order.where(order >= 0, matrix.shape[-1]).to(device, torch.int32)
        size = blocks.shape[-1] // blocks.scales.shape[-1]
        return cls(matrix.kind, matrix.shape, size, codes, by_group(blocks.scales), by_group(blocks.zeros), order)

    def unpacked(self) -> Coded:
        """The matrix as the ops' definitions take it, on the same device. No Triton kernel has a part in this."""

        def by_row(values: Tensor | None) -> Any:
            return None if values is None else values.T.unflatten(0, self.shape[:-1])

        codes, inputs = self.codes, self.shape[-1]
        if self.kind == "int4":
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1) - 8
        columns = torch.arange(inputs, device=codes.device) if self.order is None else self.order.argsort()[:inputs]
        codes = codes.view(torch.int8).index_select(1, columns).view(self.shape)
        return Coded(self.kind, codes, by_row(self.scales), columns // self.group_size, by_row(self.zeros))

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.codes, self.scales, self.zeros, self.order) if x is not None)

    @property
    def depth(self) -> int:
        """The width of an input that `ordered` gives."""
        return self.shape[-1] if self.order is None else len(self.order)

    def ordered(self, x: Tensor) -> Tensor:
        """Each of a row's inputs in the order of the columns."""
        if self.order is None:
            return x
        return dense.gather(x.reshape(-1, self.shape[-1]), None, self.order).view(len(x), -1)

    def arguments(self) -> dict[str, Any]:
        """What a kernel hands on to `decoded`."""
        sizes = {"ROWS": len(self.codes), "GROUPS": len(self.scales), "GROUP_SIZE": self.group_size}
        return {"weight": self.codes, "scales": self.scales, "zeros": self.zeros, "KIND": self.kind} | sizes


@triton.jit
def decoded(
    rows: tl.tensor, is_row: tl.tensor, start: tl.tensor, weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[row, column] in float32, from the column `start` on. What lies outside the matrix is 0."""
    PER_BYTE: tl.constexpr = 2 if KIND == "int4" else 1
    BYTES: tl.constexpr = GROUPS * GROUP_SIZE // PER_BYTE
    rows, is_row = rows.to(tl.int64)[:, None], is_row[:, None]
    places = tl.multiple_of(start // PER_BYTE, 16) + tl.arange(0, BLOCK_DEPTH // PER_BYTE)[None, :]
    bits = tl.load(weight + rows * BYTES + places, is_row & (places < BYTES), 0)
    if KIND == "int4":
        values = tl.interleave(bits & 15, bits >> 4).to(tl.float32) - 8
    elif KIND == "int8":
        values = bits.to(tl.int8, bitcast=True).to(tl.float32)
    else:  # Ampere has no FP8. Moved into a float16, whose exponent has a bias larger by 8, the bits give 1/256 of it.
        wide = bits.to(tl.uint16)
        values = ((wide & 128) << 8 | (wide & 127) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256

    groups = (start + tl.arange(0, BLOCK_DEPTH // _BLOCK) * _BLOCK)[None, :] // GROUP_SIZE
    offsets, inside = groups.to(tl.int64) * ROWS + rows, is_row & (groups < GROUPS)
    blocks = tl.reshape(values, [BLOCK_ROWS, BLOCK_DEPTH // _BLOCK, _BLOCK])
    if zeros is not None:
        blocks -= tl.load(zeros + offsets, inside, 0).to(tl.float32)[:, :, None]
    blocks *= tl.load(scales + offsets, inside, 0).to(tl.float32)[:, :, None]
    return tl.reshape(blocks, [BLOCK_ROWS, BLOCK_DEPTH])


@triton.jit(do_not_specialize=["count", "first"])
def _decode_kernel(
    out: tl.tensor, count: tl.tensor, first: tl.tensor, ids: tl.tensor, ids_stride: tl.tensor, order: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """`count` rows: those of `ids` less `first`, or else those from `first` on. `order` puts the columns back."""
    targets, start = (
        tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS),
        tl.program_id(1) * BLOCK_DEPTH,
    )
    rows = targets + first
    if ids is not None:
        rows = tl.load(ids + targets * ids_stride, targets < count, 0) - first
    is_row = (targets < count) & (rows >= 0) & (rows < ROWS)
    tile = decoded(rows, is_row, start, weight, scales, zeros, KIND, ROWS, GROUPS, GROUP_SIZE, BLOCK_ROWS, BLOCK_DEPTH)
    columns = start + tl.arange(0, BLOCK_DEPTH)
    if order is not None:
        columns = tl.load(order + columns, columns < GROUPS * GROUP_SIZE, WIDTH)
    tl.store(
        out + targets[:, None] * WIDTH + columns[None, :], tile, (targets < count)[:, None] & (columns < WIDTH)[None, :]
    )


def _decode(out: Tensor, matrix: Packed, first: int, ids: Tensor | None = None, order: Tensor | None = None) -> Tensor:
    _decode_kernel[triton.cdiv(len(out), 16), triton.cdiv(matrix.depth, 256)](
        *(out, len(out), first, *dense.strided(ids), order),
        **matrix.arguments(),
        WIDTH=out.shape[1],
        BLOCK_ROWS=16,
        BLOCK_DEPTH=256,
    )
    return out


def embedding(table: Packed, ids: Tensor, first: int | None = None, *, dtype: torch.dtype) -> Tensor:
    return _decode(ids.new_empty(len(ids), table.shape[1], dtype=dtype), table, first or 0, ids, table.order)


@triton.jit(do_not_specialize=["count"])
def _coded_kernel(
    out: tl.tensor, count: tl.tensor, x: tl.tensor, x_stride: tl.tensor, bias: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    DEPTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of tokens and of outputs."""
    WIDTH: tl.constexpr = ROWS // 2 if GATED else ROWS
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    outputs, depths = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH), tl.arange(0, BLOCK_DEPTH)[None, :]
    exists = outputs < WIDTH
    sums, ups = tl.zeros([BLOCK_TOKENS, BLOCK_WIDTH], tl.float32), tl.zeros([BLOCK_TOKENS, BLOCK_WIDTH], tl.float32)
    for start in range(0, DEPTH, BLOCK_DEPTH):
        inputs = tl.load(x + tokens * x_stride + start + depths, (tokens < count) & (depths < DEPTH - start), 0)
        tile = decoded(
            outputs, exists, start, weight, scales, zeros, KIND, ROWS, GROUPS, GROUP_SIZE, BLOCK_WIDTH, BLOCK_DEPTH
        )
        sums = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), sums, input_precision="ieee")
        if GATED:
            tile = decoded(
                WIDTH + outputs,
                exists,
                start,
                weight,
                scales,
                zeros,
                KIND,
                ROWS,
                GROUPS,
                GROUP_SIZE,
                BLOCK_WIDTH,
                BLOCK_DEPTH,
            )
            ups = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), ups, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + outputs, exists, 0).to(tl.float32)[None, :]
        if GATED:
            ups += tl.load(bias + WIDTH + outputs, exists, 0).to(tl.float32)[None, :]
    sums = activated(sums, ACTIVATION)
    if GATED:
        sums *= ups
    tl.store(out + tokens * WIDTH + outputs[None, :], sums, (tokens < count) & exists[None, :])


def linear(x: Tensor, weight: Packed, bias: Tensor | None, activation: str | None, gated: bool) -> Tensor:
    x, count, height = weight.ordered(x), len(x), weight.shape[0]
    if count > _FEW_ROWS:
        return dense.activate(_by_cublas(x, weight, bias), activation, gated)
    # Few tokens wait for memory, and want many programs with deep loads.
    tokens, columns, depth_bytes = (16, 32, 512) if count <= 16 else (64, 64, 256)
    out = x.new_empty(count, height // 2 if gated else height)
    _coded_kernel[triton.cdiv(count, tokens), triton.cdiv(height, columns)](
        *(out, count, *dense.strided(x), bias),
        **weight.arguments(),
        DEPTH=weight.depth,
        ACTIVATION=activation,
        GATED=gated,
        BLOCK_TOKENS=tokens,
        BLOCK_WIDTH=columns // 2 if gated else columns,
        BLOCK_DEPTH=depth_bytes // x.itemsize,
        num_stages=3,
    )
    return out


def _by_cublas(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    height, step = weight.shape[0], max(1, _DECODED_AT_ONCE // weight.depth // 128) * 128
    out, floats = x.new_empty(len(x), height), x.new_empty(min(step, height), weight.depth)
    for first in range(0, height, step):
        part, target = _decode(floats[: height - first], weight, first).T, out[:, first : first + step]
        if bias is None:
            torch.mm(x, part, out=target)
        else:
            torch.addmm(bias[first : first + step].to(x.dtype), x, part, out=target)
    return out
