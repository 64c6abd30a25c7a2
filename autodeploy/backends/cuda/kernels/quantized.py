"""Quantized matrices on the device, with Triton kernels for their lookups and for the plainest matmul.

These decode a tile of codes in float32, and multiply as for any weight. `weight_only` and `scaled` have the tuned ones.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.kernels import dense
from autodeploy.backends.cuda.kernels.dense import activated
from autodeploy.quantization.quantized_weight import BITS, BLOCK, Kind, QuantizedWeight

_FEW_ROWS = 256  # With more, a product is bound by arithmetic, so the matrix is decoded once and goes to cuBLAS.
_DEQUANTIZED_AT_ONCE = 2**25  # Weights. It bounds the temporary memory of that.
_BLOCK = tl.constexpr(BLOCK)
FP8_BLOCK = 128  # The rows and columns that share a scale in DeepSeek's format.


@dataclass
class GpuQuantizedWeight:
    """`Coded.in_blocks()`, in the order of bits that kernels want. The matrices of experts are the rows of one.

    FP8 codes lie in order, as cuBLAS takes them. Integer codes lie in runs of four 32-bit words: code `n` in half `h`
    of word `w` is for column `8 n + 2 w + h` of the run. One shift and one mask thus give two neighbours, in the
    register where a tensor core wants them. They are raised so that none is negative.

    Other code reads a matrix through `unpack`.
    """

    kind: Kind
    shape: torch.Size
    group_size: int
    codes: Tensor  # [row, byte]
    scales: Tensor  # [group, row]
    zeros: Tensor | None
    order: Tensor | None  # The input that each column is for. Padding has the count of inputs.
    block_scales: Tensor | None = None  # [block of rows, group], if FP8 scales are those of whole blocks.

    @classmethod
    def pack(cls, matrix: QuantizedWeight, device: torch.device) -> Self:
        def by_group(values: Tensor | None) -> Any:
            return None if values is None else values.flatten(0, -2).T.contiguous().to(device, copy=True)

        blocks, order = matrix.in_blocks()
        codes = _packed_codes(blocks.codes.flatten(0, -2), matrix.kind, device)
        order = None if order is None else order.where(order >= 0, matrix.shape[-1]).to(device, torch.int32)
        size = blocks.shape[-1] // blocks.scales.shape[-1]
        scales = blocks.scales.float() if matrix.kind == "fp8" else blocks.scales  # cuBLAS takes no other type.
        shared = _block_scales(scales) if matrix.kind == "fp8" and size == FP8_BLOCK else None
        shared = None if shared is None else shared.to(device, copy=True)
        return cls(matrix.kind, matrix.shape, size, codes, by_group(scales), by_group(blocks.zeros), order, shared)

    def unpack(self) -> QuantizedWeight:
        """The matrix as the ops' definitions take it, on the same device. No Triton kernel has a part in this."""

        def by_row(values: Tensor | None) -> Any:
            return None if values is None else values.T.unflatten(0, self.shape[:-1])

        codes = self.codes
        inputs = self.shape[-1]
        if self.kind == "int4":
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
        if self.kind != "fp8":
            bits = BITS[self.kind]
            codes = codes.view(len(codes), -1, 8, 16 // bits).mT.flatten(1) - 2 ** (bits - 1)
        columns = torch.arange(inputs, device=codes.device) if self.order is None else self.order.argsort()[:inputs]
        codes = codes.view(torch.int8).index_select(1, columns).view(self.shape)
        return QuantizedWeight(self.kind, codes, by_row(self.scales), columns // self.group_size, by_row(self.zeros))

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in vars(self).values() if torch.is_tensor(x))

    @property
    def depth(self) -> int:
        """The width of an input that `ordered` gives."""
        return self.shape[-1] if self.order is None else len(self.order)

    def reorder_inputs(self, x: Tensor) -> Tensor:
        """Each of a row's inputs in the order of the columns."""
        if self.order is None:
            return x
        return dense.gather(x.reshape(-1, self.shape[-1]), None, self.order).view(len(x), -1)

    def kernel_arguments(self) -> dict[str, Any]:
        """What a kernel hands on to `decoded`."""
        sizes = {"ROWS": len(self.codes), "GROUPS": len(self.scales), "GROUP_SIZE": self.group_size}
        return {"weight": self.codes, "scales": self.scales, "zeros": self.zeros, "KIND": self.kind} | sizes


def _packed_codes(codes: Tensor, kind: Kind, device: torch.device) -> Tensor:
    """The device moves the bits, a piece at a time."""
    if kind == "fp8":
        return codes.view(torch.uint8).contiguous().to(device, copy=True)
    out = torch.empty(len(codes), codes.shape[1] * BITS[kind] // 8, dtype=torch.uint8, device=device)
    step = max(1, _DEQUANTIZED_AT_ONCE // codes.shape[1])
    for target, piece in zip(out.split(step), codes.split(step), strict=True):
        runs = piece.to(device).view(torch.uint8).unflatten(1, (-1, 16 // BITS[kind], 8))
        raised = runs.mT.flatten(1) + 2 ** (BITS[kind] - 1)
        target.copy_(raised if kind == "int8" else raised[:, ::2] | raised[:, 1::2] << 4)
    return out


def _block_scales(scales: Tensor) -> Tensor | None:
    if scales.ndim > 2 or len(scales) % FP8_BLOCK:
        return None
    firsts = scales[::FP8_BLOCK].contiguous()
    return firsts if firsts.repeat_interleave(FP8_BLOCK, 0).equal(scales) else None


@triton.jit
def code_pairs(
    rows: tl.tensor, is_row: tl.tensor, start: tl.tensor, weight: tl.tensor,
    KIND: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[row, two columns] from the column `start` on. The lowest bits of each half of a word are an integer code."""
    PER_HALF: tl.constexpr = 4 if KIND == "int4" else 2
    WORDS: tl.constexpr = COLUMNS // (2 * PER_HALF)
    places = tl.multiple_of(start // (2 * PER_HALF), 4) + tl.arange(0, BLOCK_DEPTH // (2 * PER_HALF))[None, :]
    inside = is_row[:, None] & (places < WORDS)
    words = tl.load(weight.to(tl.pointer_type(tl.uint32)) + rows.to(tl.int64)[:, None] * WORDS + places, inside, 0)
    # With this axis made by the reshape, Triton would move the decoded tile through shared memory.
    runs = tl.reshape(words, [BLOCK_ROWS, BLOCK_DEPTH // (8 * PER_HALF), 4])[:, :, None, :]
    shifts = tl.arange(0, PER_HALF)[None, None, :, None] * (16 // PER_HALF)
    return tl.reshape(runs >> shifts, [BLOCK_ROWS, BLOCK_DEPTH // 2])


@triton.jit
def fp8_bits(
    rows: tl.tensor, is_row: tl.tensor, start: tl.tensor, weight: tl.tensor,
    COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[row, column] from the column `start` on."""
    places = start + tl.arange(0, BLOCK_DEPTH)[None, :]
    return tl.load(weight + rows.to(tl.int64)[:, None] * COLUMNS + places, is_row[:, None] & (places < COLUMNS), 0)


@triton.jit
def halves(words: tl.tensor) -> tl.tensor:
    """This costs no instruction, since two 16-bit values share a register anyway."""
    return tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16))


@triton.jit
def decoded(
    rows: tl.tensor, is_row: tl.tensor, start: tl.tensor, weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[row, column] in float32, from the column `start` on. What lies outside the matrix is 0."""
    COLUMNS: tl.constexpr = GROUPS * GROUP_SIZE
    if KIND != "fp8":
        bits = halves(code_pairs(rows, is_row, start, weight, KIND, COLUMNS, BLOCK_ROWS, BLOCK_DEPTH))
        MIDDLE: tl.constexpr = 8 if KIND == "int4" else 128
        values = (bits & (2 * MIDDLE - 1)).to(tl.float32) - MIDDLE
    else:  # Ampere has no FP8. Moved into a float16, whose exponent has a bias larger by 8, the bits give 1/256 of it.
        wide = fp8_bits(rows, is_row, start, weight, COLUMNS, BLOCK_DEPTH).to(tl.uint16)
        values = ((wide & 128) << 8 | (wide & 127) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256

    groups = (start + tl.arange(0, BLOCK_DEPTH // _BLOCK) * _BLOCK)[None, :] // GROUP_SIZE
    offsets = groups.to(tl.int64) * ROWS + rows[:, None]
    inside = is_row[:, None] & (groups < GROUPS)
    blocks = tl.reshape(values, [BLOCK_ROWS, BLOCK_DEPTH // _BLOCK, _BLOCK])
    if zeros is not None:
        blocks -= tl.load(zeros + offsets, inside, 0).to(tl.float32)[:, :, None]
    blocks *= tl.load(scales + offsets, inside, 0).to(tl.float32)[:, :, None]
    return tl.reshape(blocks, [BLOCK_ROWS, BLOCK_DEPTH])


@triton.jit(do_not_specialize=["count", "first"])
def _dequantize_kernel(
    out: tl.tensor, count: tl.tensor, first: tl.tensor, ids: tl.tensor, ids_stride: tl.tensor, order: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """`count` rows: those of `ids` less `first`, or else those from `first` on. `order` puts the columns back."""
    targets = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    start = tl.program_id(1) * BLOCK_DEPTH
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


def _decode(
    out: Tensor, matrix: GpuQuantizedWeight, first: int, ids: Tensor | None = None, order: Tensor | None = None
) -> Tensor:
    _dequantize_kernel[triton.cdiv(len(out), 16), triton.cdiv(matrix.depth, 256)](
        *(out, len(out), first, *dense.strided(ids), order),
        **matrix.kernel_arguments(),
        WIDTH=out.shape[1],
        BLOCK_ROWS=16,
        BLOCK_DEPTH=256,
    )
    return out


def embedding(table: GpuQuantizedWeight, ids: Tensor, first: int | None = None, *, dtype: torch.dtype) -> Tensor:
    return _decode(ids.new_empty(len(ids), table.shape[1], dtype=dtype), table, first or 0, ids, table.order)


@triton.jit(do_not_specialize=["count"])
def _quantized_matmul_kernel(
    out: tl.tensor, count: tl.tensor, x: tl.tensor, x_stride: tl.tensor, bias: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    DEPTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of tokens and of outputs."""
    WIDTH: tl.constexpr = ROWS // 2 if GATED else ROWS
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    outputs = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    depths = tl.arange(0, BLOCK_DEPTH)[None, :]
    exists = outputs < WIDTH
    sums = tl.zeros([BLOCK_TOKENS, BLOCK_WIDTH], tl.float32)
    ups = tl.zeros([BLOCK_TOKENS, BLOCK_WIDTH], tl.float32)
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


def linear(x: Tensor, weight: GpuQuantizedWeight, bias: Tensor | None, activation: str | None, gated: bool) -> Tensor:
    x, count, height = weight.reorder_inputs(x), len(x), weight.shape[0]
    if count > _FEW_ROWS:
        return dense.activate(linear_by_cublas(x, weight, bias), activation, gated)
    # Few tokens wait for memory, and want many programs with deep loads.
    tokens, columns, depth_bytes = (16, 32, 512) if count <= 16 else (64, 64, 256)
    out = x.new_empty(count, height // 2 if gated else height)
    _quantized_matmul_kernel[triton.cdiv(count, tokens), triton.cdiv(height, columns)](
        *(out, count, *dense.strided(x), bias),
        **weight.kernel_arguments(),
        DEPTH=weight.depth,
        ACTIVATION=activation,
        GATED=gated,
        BLOCK_TOKENS=tokens,
        BLOCK_WIDTH=columns // 2 if gated else columns,
        BLOCK_DEPTH=depth_bytes // x.itemsize,
        num_stages=3,
    )
    return out


def linear_by_cublas(x: Tensor, weight: GpuQuantizedWeight, bias: Tensor | None) -> Tensor:
    """Decodes the matrix piece by piece. `x` is `ordered`."""
    height = weight.shape[0]
    step = max(1, _DEQUANTIZED_AT_ONCE // weight.depth // 128) * 128
    out = x.new_empty(len(x), height)
    floats = x.new_empty(min(step, height), weight.depth)
    for first in range(0, height, step):
        part = _decode(floats[: height - first], weight, first).T
        target = out[:, first : first + step]
        if bias is None:
            torch.mm(x, part, out=target)
        else:
            torch.addmm(bias[first : first + step].to(x.dtype), x, part, out=target)
    return out
