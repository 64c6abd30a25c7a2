"""Quantized weights on the device, with Triton kernels for their embedding lookups and for the fallback matmul.

These kernels dequantize a tile to float32, and multiply as for any weight. The tuned matmuls are in `weight_only.py`
and `fp8_matmul.py`.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from autodeploy.backends.cuda.kernels import dense
from autodeploy.backends.cuda.kernels.dense import apply_activation
from autodeploy.backends.cuda.kernels.dequantize import HIGH_BITS_COLUMNS, dequantize_tile
from autodeploy.quantization.high_bits import pack_high_bits, with_high_bits
from autodeploy.quantization.kinds import BITS, ENCODINGS, Kind
from autodeploy.quantization.quantized_weight import QuantizedWeight

_FEW_ROWS = 256  # With more, a matmul is compute-bound, so the weight is dequantized once and goes to cuBLAS.
_DEQUANTIZED_AT_ONCE = 2**25  # Weights. It bounds the temporary memory of dequantizing and of packing.
FP8_BLOCK = 128  # The rows and columns that share a scale in DeepSeek's format.


@dataclass
class GpuQuantizedWeight:
    """A quantized matrix on the device, in the layout that the kernels read.

    It holds `QuantizedWeight.in_blocks()` with its bits reordered. The matrices of experts are the rows of one matrix.

    FP8 codes lie in order, as cuBLAS takes them. Integer codes lie in runs of four 32-bit words: code `n` in half `h`
    of word `w` is for column `8 n + 2 w + h` of the run. One shift and one mask thus give two neighbours, in the
    register where a tensor core wants them. An offset is added to them so that none is negative.

    Codes of 5 and 6 bits have their low four bits there, and the others at the row's end. In a word of those, field `p`
    of half `h` is for column `2 p + h` of the word's columns.

    Code other than the kernels reads the matrix through `unpack`.
    """

    kind: Kind
    shape: torch.Size
    group_size: int  # The columns under one float scale.
    codes: Tensor  # [row, byte]
    scales: Tensor  # [group, row]. Any mins follow as further groups.
    zeros: Tensor | None
    order: Tensor | None  # The input feature of each column. A column of padding has the number of features.
    block_scales: Tensor | None = None  # [block of rows, group], if FP8 scales are those of whole blocks.
    input_scales: Tensor | None = None  # In the order of the input features.
    sub_scales: Tensor | None = None  # [sub-group, row]. Any sub-mins follow likewise.

    @classmethod
    def pack(cls, matrix: QuantizedWeight, device: torch.device) -> Self:
        """Copies a quantized matrix to the device, in this layout."""

        def upload_by_group(*tables: Tensor | None) -> Tensor:
            return torch.cat([x.flatten(0, -2).T for x in tables if x is not None]).contiguous().to(device)

        grouped, order = matrix.in_blocks()
        step = grouped.shared_groups
        group_size = grouped.shape[-1] // grouped.scales.shape[-1] * step
        codes = _pack_codes(grouped.codes.flatten(0, -2), matrix.kind, device)
        if order is not None:
            order = order.where(order >= 0, matrix.shape[-1]).to(device, torch.int32)

        scales = grouped.scales[..., ::step]
        block_scales = None
        if matrix.kind == "fp8":
            scales = scales.float()  # cuBLAS takes no other type.
            if group_size == FP8_BLOCK:
                block_scales = _block_scales(scales)
        if block_scales is not None:
            block_scales = block_scales.to(device, copy=True)
        scales = upload_by_group(scales, None if grouped.mins is None else grouped.mins[..., ::step])
        zeros = None if grouped.zeros is None else upload_by_group(grouped.zeros)
        input_scales = None if matrix.input_scales is None else matrix.input_scales.to(device, copy=True)
        sub_scales = None if grouped.sub_scales is None else upload_by_group(grouped.sub_scales, grouped.sub_mins)
        return cls(
            matrix.kind, matrix.shape, group_size, codes, scales, zeros, order, block_scales, input_scales, sub_scales
        )

    def unpack(self) -> QuantizedWeight:
        """The matrix as the ops' definitions take it, on the same device. This uses no Triton kernel."""
        in_features = self.shape[-1]
        if self.order is None:
            columns = torch.arange(in_features, device=self.codes.device)
        else:
            columns = self.order.argsort()[:in_features]
        codes = _unpack_codes(self.codes, self.kind, self.groups * self.group_size)
        codes = codes.index_select(1, columns).view(self.shape)

        def by_row(table: Tensor, *names: str) -> dict[str, Any]:
            return dict(zip(names, table.T.unflatten(0, self.shape[:-1]).chunk(len(names), -1), strict=True))

        encoding = ENCODINGS[self.kind]
        size = self.group_size
        fields = by_row(self.scales, "scales", *["mins"] * encoding.has_mins)
        if self.sub_scales is not None:
            size = encoding.sub_group
            fields = {name: x.repeat_interleave(self.group_size // size, -1) for name, x in fields.items()}
            fields |= by_row(self.sub_scales, "sub_scales", *["sub_mins"] * encoding.has_mins)
        if self.zeros is not None:
            fields |= by_row(self.zeros, "zeros")
        return QuantizedWeight(self.kind, codes, groups=columns // size, input_scales=self.input_scales, **fields)

    @property
    def groups(self) -> int:
        return len(self.scales) // (2 if ENCODINGS[self.kind].has_mins else 1)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in vars(self).values() if torch.is_tensor(x))

    @property
    def depth(self) -> int:
        """The number of columns of an input after `reorder_inputs`."""
        if self.order is None:
            return self.shape[-1]
        return len(self.order)

    def reorder_inputs(self, x: Tensor) -> Tensor:
        """Scales the input features of `x`, and puts them in the order of the columns, which act-order GPTQ changes."""
        if self.input_scales is not None:
            x = torch.mul(x, self.input_scales, out=x.new_empty(x.shape))
        if self.order is None:
            return x
        return dense.gather(x.reshape(-1, self.shape[-1]), None, self.order).view(len(x), -1)

    def kernel_arguments(self) -> dict[str, Any]:
        """The keyword arguments through which a kernel gets the matrix, and which it hands on to `dequantize_tile`."""
        return {
            "weight": self.codes,
            "scales": self.scales,
            "zeros": self.zeros,
            "sub_scales": self.sub_scales,
            "KIND": self.kind,
            "ROWS": len(self.codes),
            "GROUPS": self.groups,
            "GROUP_SIZE": self.group_size,
        }


def _pack_codes(codes: Tensor, kind: Kind, device: torch.device) -> Tensor:
    """Copies int8 codes to the device and reorders their bits there, some rows at a time."""
    if kind == "fp8":
        return codes.view(torch.uint8).contiguous().to(device, copy=True)
    bits = BITS[kind]
    low_bits = bits // 4 * 4
    columns = codes.shape[1]
    padding = -columns % HIGH_BITS_COLUMNS
    low_bytes = columns * low_bits // 8
    out = torch.empty(len(codes), low_bytes + (columns + padding) * (bits % 4) // 8, dtype=torch.uint8, device=device)
    rows_at_once = max(1, _DEQUANTIZED_AT_ONCE // columns)
    for target, rows in zip(out.split(rows_at_once), codes.split(rows_at_once), strict=True):
        rows = rows.to(device)
        runs = rows.view(torch.uint8).unflatten(1, (-1, 16 // low_bits, 8))
        unsigned = runs.mT.flatten(1) + 2 ** (bits - 1)
        if bits == 8:
            target.copy_(unsigned)
        else:
            target[:, :low_bytes] = unsigned[:, ::2] & 15 | unsigned[:, 1::2] << 4
        if bits % 4:
            words = functional.pad(rows, (0, padding)).unflatten(1, (-1, 16 // (bits % 4), 2))
            target[:, low_bytes:] = pack_high_bits(words.mT.flatten(1), bits)
    return out


def _unpack_codes(packed: Tensor, kind: Kind, columns: int) -> Tensor:
    """The inverse of `_pack_codes`."""
    if kind == "fp8":
        return packed.view(torch.int8)
    bits = BITS[kind]
    low_bits = bits // 4 * 4
    low, high = packed.tensor_split([columns * low_bits // 8], 1)
    if bits < 8:
        low = torch.stack([low & 15, low >> 4], -1).flatten(1)
    low = low.unflatten(1, (-1, 8, 16 // low_bits)).mT.flatten(1)
    if bits == low_bits:
        return (low - 2 ** (bits - 1)).view(torch.int8)
    halves = with_high_bits(low.new_zeros(len(low), high.shape[1] * 8 // (bits % 4), dtype=torch.int8), high, bits)
    return halves.unflatten(1, (-1, 2, 16 // (bits % 4))).mT.flatten(1)[:, :columns] + low.view(torch.int8)


def _block_scales(scales: Tensor) -> Tensor | None:
    """The scales as [block of rows, group], or None unless each FP8_BLOCK rows share theirs."""
    if scales.ndim > 2 or len(scales) % FP8_BLOCK:
        return None
    firsts = scales[::FP8_BLOCK].contiguous()
    if firsts.repeat_interleave(FP8_BLOCK, 0).equal(scales):
        return firsts
    return None


@triton.jit(do_not_specialize=["count", "first"])
def _dequantize_kernel(
    out: tl.tensor, count: tl.tensor, first: tl.tensor, ids: tl.tensor, ids_stride: tl.tensor, order: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, sub_scales: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantizes `count` rows: the rows `ids - first`, or without `ids` the rows from `first` on.

    With `order`, it puts the columns back in the order of the input features.
    """
    targets = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    start = tl.program_id(1) * BLOCK_DEPTH
    rows = targets + first
    if ids is not None:
        rows = tl.load(ids + targets * ids_stride, targets < count, 0) - first
    is_row = (targets < count) & (rows >= 0) & (rows < ROWS)
    tile = dequantize_tile(
        rows, is_row, start, weight, scales, zeros, sub_scales,
        KIND, ROWS, GROUPS, GROUP_SIZE, BLOCK_ROWS, BLOCK_DEPTH,
    )  # fmt: skip
    columns = start + tl.arange(0, BLOCK_DEPTH)
    if order is not None:
        columns = tl.load(order + columns, columns < GROUPS * GROUP_SIZE, WIDTH)
    tl.store(
        out + targets[:, None] * WIDTH + columns[None, :], tile, (targets < count)[:, None] & (columns < WIDTH)[None, :]
    )


def _dequantize(
    out: Tensor, matrix: GpuQuantizedWeight, first: int, ids: Tensor | None = None, order: Tensor | None = None
) -> Tensor:
    _dequantize_kernel[triton.cdiv(len(out), 16), triton.cdiv(matrix.depth, 256)](
        out, len(out), first, *dense.strided(ids), order,
        **matrix.kernel_arguments(),
        WIDTH=out.shape[1],
        BLOCK_ROWS=16,
        BLOCK_DEPTH=256,
    )  # fmt: skip
    return out


def embedding(table: GpuQuantizedWeight, ids: Tensor, first: int | None = None, *, dtype: torch.dtype) -> Tensor:
    """Looks up and dequantizes rows of an embedding table. `first` is the token id of its first row on this rank."""
    out = ids.new_empty(len(ids), table.shape[1], dtype=dtype)
    return _dequantize(out, table, first or 0, ids, table.order)


@triton.jit(do_not_specialize=["count"])
def _quantized_matmul_kernel(
    out: tl.tensor, count: tl.tensor, x: tl.tensor, x_stride: tl.tensor, bias: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, sub_scales: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    DEPTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The fallback matmul, with one program for each tile of tokens and of outputs."""
    WIDTH: tl.constexpr = ROWS // 2 if GATED else ROWS
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    outputs = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    depths = tl.arange(0, BLOCK_DEPTH)[None, :]
    exists = outputs < WIDTH
    sums = tl.zeros([BLOCK_TOKENS, BLOCK_WIDTH], tl.float32)
    ups = tl.zeros([BLOCK_TOKENS, BLOCK_WIDTH], tl.float32)
    for start in range(0, DEPTH, BLOCK_DEPTH):
        inputs = tl.load(x + tokens * x_stride + start + depths, (tokens < count) & (depths < DEPTH - start), 0)
        tile = dequantize_tile(
            outputs, exists, start, weight, scales, zeros, sub_scales,
            KIND, ROWS, GROUPS, GROUP_SIZE, BLOCK_WIDTH, BLOCK_DEPTH,
        )  # fmt: skip
        sums = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), sums, input_precision="ieee")
        if GATED:
            tile = dequantize_tile(
                WIDTH + outputs, exists, start, weight, scales, zeros, sub_scales,
                KIND, ROWS, GROUPS, GROUP_SIZE, BLOCK_WIDTH, BLOCK_DEPTH,
            )  # fmt: skip
            ups = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), ups, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + outputs, exists, 0).to(tl.float32)[None, :]
        if GATED:
            ups += tl.load(bias + WIDTH + outputs, exists, 0).to(tl.float32)[None, :]
    sums = apply_activation(sums, ACTIVATION)
    if GATED:
        sums *= ups
    tl.store(out + tokens * WIDTH + outputs[None, :], sums, (tokens < count) & exists[None, :])


def linear(x: Tensor, weight: GpuQuantizedWeight, bias: Tensor | None, activation: str | None, gated: bool) -> Tensor:
    """The fallback matmul with a quantized weight. It also takes float32 activations."""
    x = weight.reorder_inputs(x)
    count = len(x)
    height = weight.shape[0]
    if count > _FEW_ROWS:
        return dense.activate(linear_by_cublas(x, weight, bias), activation, gated)
    if count <= 16:  # Few tokens are memory-bound, and want many programs with deep loads.
        tile_tokens = 16
        tile_rows = 32
        depth_bytes = 512
    else:
        tile_tokens = 64
        tile_rows = 64
        depth_bytes = 256
    out = x.new_empty(count, dense.output_width(height, gated))
    _quantized_matmul_kernel[triton.cdiv(count, tile_tokens), triton.cdiv(height, tile_rows)](
        out, count, *dense.strided(x), bias,
        **weight.kernel_arguments(),
        DEPTH=weight.depth,
        ACTIVATION=activation,
        GATED=gated,
        BLOCK_TOKENS=tile_tokens,
        BLOCK_WIDTH=dense.output_width(tile_rows, gated),
        BLOCK_DEPTH=depth_bytes // x.itemsize,
        num_stages=3,
    )  # fmt: skip
    return out


def linear_by_cublas(x: Tensor, weight: GpuQuantizedWeight, bias: Tensor | None) -> Tensor:
    """Dequantizes the weight some rows at a time, and multiplies with cuBLAS. `x` has passed `reorder_inputs`."""
    height = weight.shape[0]
    rows_at_once = max(1, _DEQUANTIZED_AT_ONCE // weight.depth // 128) * 128
    out = x.new_empty(len(x), height)
    buffer = x.new_empty(min(rows_at_once, height), weight.depth)
    for first in range(0, height, rows_at_once):
        dequantized = _dequantize(buffer[: height - first], weight, first).T
        target = out[:, first : first + rows_at_once]
        if bias is None:
            torch.mm(x, dequantized, out=target)
        else:
            torch.addmm(bias[first : first + rows_at_once].to(x.dtype), x, dequantized, out=target)
    return out
