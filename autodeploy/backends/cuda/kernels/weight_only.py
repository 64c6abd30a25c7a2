"""The tuned weight-only quantized matmul (W4A16 and W8A16), which has 16-bit activations.

The weights are the dot's left operand, which tensor cores take from registers, so dequantized weights never pass
through shared memory. Two codes are dequantized at once, in the halves of one register. When few tokens would leave
multiprocessors idle, the input features are split (split-K), and a second kernel adds the splits' sums in a fixed
order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.kernels import dense, quantized
from autodeploy.backends.cuda.kernels.dense import apply_activation
from autodeploy.backends.cuda.kernels.dequantize import (
    e2m1_values,
    has_mins,
    is_e2m1,
    is_iq4,
    levels_of,
    load_code_pairs,
    load_fp8_bits,
    load_group_values,
    load_mins,
    load_scales,
    middle_of,
    split_unsigned,
    sub_group_of,
)
from autodeploy.backends.cuda.kernels.quantized import GpuQuantizedWeight
from autodeploy.quantization.kinds import BITS

_MAX_TILES = 8  # Each tile of tokens dequantizes the weight. Past so many, that is done once, in memory, for cuBLAS.
_MAX_SPLITS = 16
_BLOCK_ROWS = 128
_BLOCK_DEPTH = tl.constexpr(128)
_REGISTERS = 65536  # Of a multiprocessor.
_RESIDENT = {16: 3, 32: 2, 64: 2, 128: 1}  # By a tile's tokens, the programs that one multiprocessor should hold.


@triton.jit
def _fp8_values(bits: tl.tensor, dtype: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    """Converts the bits of FP8 codes to `dtype`, also on a GPU that has no FP8 instructions."""
    if not HAS_FP8:  # The bits keep their meaning in a wider type, but for the exponent's bias.
        SHIFT: tl.constexpr = 4 if dtype == tl.bfloat16 else 7
        wide = bits.to(tl.int8, bitcast=True).to(tl.uint16) << SHIFT & (0x8000 | 0x7F << SHIFT)
        values = wide.to(dtype, bitcast=True) * (2.0**120 if dtype == tl.bfloat16 else 2.0**8)
    elif dtype == tl.bfloat16:  # The direct conversion ends in F2F, which has an eighth of the usual rate.
        values = bits.to(tl.float8e4nv, bitcast=True).to(tl.float32).to(dtype)
    else:
        values = bits.to(tl.float8e4nv, bitcast=True).to(dtype)
    return values


@triton.jit
def matmul_tile(
    sources: tl.tensor, is_token: tl.tensor, rows: tl.tensor, is_row: tl.tensor, split: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, sub_scales: tl.tensor, lanes: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, HAS_FP8: tl.constexpr,
    DEPTH: tl.constexpr, STEPS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The main loop: multiplies a tile of weight rows by a tile of tokens, giving [row, token] in float32.

    It runs over the STEPS tiles of input features that belong to `split`. `sources` points at each token's inputs.
    """
    dtype: tl.constexpr = sources.dtype.element_ty
    # Read as a float, an integer code is a multiple of the type's smallest value. Times LIFT, it is code / SHRINK.
    LIFT: tl.constexpr = 2.0**127 if dtype == tl.bfloat16 else 2.0**15
    SHRINK: tl.constexpr = 1 if KIND == "fp8" or is_e2m1(KIND) else 64 if dtype == tl.bfloat16 else 512
    MIDDLE: tl.constexpr = middle_of(KIND)
    COLUMNS: tl.constexpr = GROUPS * GROUP_SIZE
    PARTS: tl.constexpr = _BLOCK_DEPTH // sub_group_of(KIND)
    SCALES_ROWS: tl.constexpr = GROUPS == 1 and sub_scales is None
    # With few tokens, a group has fewer sums than weights, and there are registers to keep them apart.
    SCALES_SUMS: tl.constexpr = (
        GROUPS > 1 and sub_scales is None and GROUP_SIZE % _BLOCK_DEPTH.value == 0 and BLOCK_TOKENS == 16
    )

    depths = tl.arange(0, _BLOCK_DEPTH)[:, None]
    sums = tl.zeros([BLOCK_ROWS, BLOCK_TOKENS], tl.float32)
    for step in range(STEPS):  # If the loop could be skipped, ptxas would wait for each wgmma before the next.
        start = (split * STEPS + step) * _BLOCK_DEPTH
        inputs = tl.load(sources[None, :] + start + depths, is_token[None, :] & (depths < DEPTH - start), 0)
        if KIND == "fp8":
            tile = _fp8_values(load_fp8_bits(rows, is_row, start, weight, COLUMNS, _BLOCK_DEPTH), dtype, HAS_FP8)
        else:
            pairs = load_code_pairs(rows, is_row, start, weight, lanes, KIND, COLUMNS, BLOCK_ROWS, _BLOCK_DEPTH)
            if is_e2m1(KIND):
                tile = e2m1_values(pairs, lanes, dtype)
            else:
                tile = split_unsigned(pairs, KIND).to(dtype, bitcast=True) * LIFT - MIDDLE / SHRINK
            if KIND == "int4_nl":
                tile = levels_of(tile, SHRINK)

        parts = tl.reshape(tile, [BLOCK_ROWS, PARTS, _BLOCK_DEPTH // PARTS])
        starts = start + tl.arange(0, PARTS) * (_BLOCK_DEPTH // PARTS)
        if zeros is not None:
            own_zeros = load_group_values(zeros, rows, is_row, starts, ROWS, GROUPS, GROUP_SIZE).to(tl.float32)
            parts -= (own_zeros * (1 / SHRINK)).to(dtype)[:, :, None]
        if SCALES_SUMS:
            first = start + tl.arange(0, 1)
            own_scales = load_scales(rows, is_row, first, scales, None, KIND, ROWS, GROUPS, GROUP_SIZE) * SHRINK
        elif not SCALES_ROWS:
            own_scales = load_scales(rows, is_row, starts, scales, sub_scales, KIND, ROWS, GROUPS, GROUP_SIZE)
            parts *= (own_scales * SHRINK).to(dtype)[:, :, None]
        if has_mins(KIND):  # The codes are centred, which keeps both terms small before they are rounded.
            own_mins = load_mins(rows, is_row, starts, scales, sub_scales, KIND, ROWS, GROUPS, GROUP_SIZE)
            parts += (own_scales * MIDDLE - own_mins).to(dtype)[:, :, None]
        tile = tl.reshape(parts, [BLOCK_ROWS, _BLOCK_DEPTH])
        if SCALES_SUMS:
            sums += tl.dot(tile, inputs) * own_scales
        else:
            sums = tl.dot(tile, inputs, sums)
    if SCALES_ROWS:
        sums *= tl.load(scales + rows, is_row, 0).to(tl.float32)[:, None] * SHRINK
    return sums


@triton.jit
def tile_rows(
    tile: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of the weight for a tile of outputs, and which of them exist.

    If GATED, the first half are rows of the gate projection, and the second half those of the up projection.
    """
    BLOCK_WIDTH: tl.constexpr = BLOCK_ROWS // 2 if GATED else BLOCK_ROWS
    offsets = tl.arange(0, BLOCK_ROWS)
    outputs = tile * BLOCK_WIDTH + offsets % BLOCK_WIDTH
    return outputs + offsets // BLOCK_WIDTH * WIDTH, outputs < WIDTH


@triton.jit
def apply_epilogue(
    sums: tl.tensor, rows: tl.tensor, is_row: tl.tensor, bias: tl.tensor,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Applies the bias, the activation and the gate to the result of `matmul_tile`, giving [token, output]."""
    if bias is not None:
        sums += tl.load(bias + rows, is_row, 0).to(tl.float32)[:, None]
    if GATED:
        gates, ups = tl.split(tl.permute(tl.reshape(sums, [2, BLOCK_ROWS // 2, BLOCK_TOKENS]), 2, 1, 0))
        outputs = apply_activation(gates, ACTIVATION) * ups
    else:
        outputs = apply_activation(tl.trans(sums), ACTIVATION)
    return outputs


@triton.jit(do_not_specialize=["count"])
def _weight_only_kernel(
    out: tl.tensor, count: tl.tensor, x: tl.tensor, x_stride: tl.tensor, bias: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, sub_scales: tl.tensor, lanes: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, HAS_FP8: tl.constexpr,
    DEPTH: tl.constexpr, STEPS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The matmul, with one program for each tile of tokens, tile of outputs and split.

    `out` is [split, token, output].
    """
    WIDTH: tl.constexpr = ROWS // 2 if GATED else ROWS
    BLOCK_WIDTH: tl.constexpr = BLOCK_ROWS // 2 if GATED else BLOCK_ROWS
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    split = tl.program_id(2)
    rows, is_row = tile_rows(tl.program_id(1), WIDTH, GATED, BLOCK_ROWS)
    sums = matmul_tile(
        x + tokens * x_stride, tokens < count, rows, is_row, split,
        weight, scales, zeros, sub_scales, lanes,
        KIND, ROWS, GROUPS, GROUP_SIZE, HAS_FP8, DEPTH, STEPS, BLOCK_TOKENS, BLOCK_ROWS,
    )  # fmt: skip
    outputs = apply_epilogue(sums, rows, is_row, bias, ACTIVATION, GATED, BLOCK_TOKENS, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    targets = out + (split * count + tokens[:, None]) * WIDTH + columns
    tl.store(targets, outputs, (tokens < count)[:, None] & (columns < WIDTH))


@triton.jit(do_not_specialize=["splits"])
def _add_splits_kernel(
    out: tl.tensor, parts: tl.tensor, splits: tl.tensor, bias: tl.tensor,
    ROWS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the sums of all splits and applies the epilogue, with one program for each token and tile of outputs."""
    WIDTH: tl.constexpr = ROWS // 2 if GATED else ROWS
    BLOCK_WIDTH: tl.constexpr = BLOCK_ROWS // 2 if GATED else BLOCK_ROWS
    token = tl.program_id(0).to(tl.int64)
    numbers = tl.arange(0, BLOCK_SPLITS)[None, :]
    rows, is_row = tile_rows(tl.program_id(1), WIDTH, GATED, BLOCK_ROWS)
    sources = parts + (numbers * tl.num_programs(0) + token) * ROWS + rows[:, None]
    sums = tl.sum(tl.load(sources, is_row[:, None] & (numbers < splits), 0), 1, keep_dims=True)
    outputs = apply_epilogue(sums, rows, is_row, bias, ACTIVATION, GATED, 1, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    tl.store(out + token * WIDTH + columns, outputs, columns < WIDTH)


def has_fp8(gpu: Gpu) -> bool:
    """Whether the GPU has FP8 instructions, as Ada and later ones do."""
    return gpu.capability >= (8, 9)


def tile_tokens(gpu: Gpu, count: int) -> int:
    """The tokens of a tile, in a matmul of `count` tokens.

    Without wgmma, a larger tile would have several warps dequantize the same weights.
    """
    largest = 128 if gpu.capability[0] == 9 else 32
    return min(max(16, triton.next_power_of_2(count)), largest)


def launch_options(gpu: Gpu, weight: GpuQuantizedWeight, tokens: int, splits: int = 1) -> dict[str, Any]:
    """The arguments that a kernel hands on to `matmul_tile`, and its launch options, for tiles of so many tokens."""
    warps = 4 if tokens <= 32 else 8
    stages = 3
    if tokens <= 32 and BITS[weight.kind] == 4:
        stages = 4
    resident = _RESIDENT[tokens]
    if is_iq4(weight.kind):  # Its lookups take more registers.
        resident = min(resident, 2)
    return weight.kernel_arguments() | {
        "lanes": 0x00010001,  # Were the mask a constant, LLVM would take each register apart and join it again.
        "HAS_FP8": has_fp8(gpu),
        "DEPTH": weight.depth,
        "STEPS": triton.cdiv(weight.depth, splits * _BLOCK_DEPTH.value),
        "BLOCK_TOKENS": tokens,
        "num_warps": warps,
        "maxnreg": min(255, _REGISTERS // (resident * warps * 32) // 8 * 8),
        "num_stages": stages,
    }


def count_splits(gpu: Gpu, count: int, height: int, depth: int) -> int:
    """The number of splits of the input features (split-K), in a matmul of `count` tokens.

    Like the tile size, it depends on `count` only through the next power of two.
    """
    tokens = tile_tokens(gpu, count)
    tiles = triton.cdiv(triton.next_power_of_2(count), tokens) * triton.cdiv(height, _BLOCK_ROWS)
    in_one_wave = _RESIDENT[tokens] * gpu.multiprocessors // tiles
    worthwhile = depth // max(256, 8 * tokens)  # A split's float32 sums take no more bytes than its int4 codes.
    splits = max(1, min(in_one_wave, worthwhile, _MAX_SPLITS))
    steps = triton.cdiv(depth, _BLOCK_DEPTH.value)
    return triton.cdiv(steps, triton.cdiv(steps, splits))  # No split is left without inputs.


def linear(
    gpu: Gpu, x: Tensor, weight: GpuQuantizedWeight, bias: Tensor | None, activation: str | None, gated: bool
) -> Tensor:
    """The tuned matmul with a quantized weight. Float32 activations go to the fallback matmul."""
    if x.dtype == torch.float32:
        return quantized.linear(x, weight, bias, activation, gated)
    x = weight.reorder_inputs(x)
    count = len(x)
    height = weight.shape[0]
    tokens = tile_tokens(gpu, count)
    if is_iq4(weight.kind):  # Beside the sums of a larger tile, its lookups would spill registers.
        tokens = min(tokens, 64)
    splits = count_splits(gpu, count, height, weight.depth)
    if count > _MAX_TILES * tokens:
        return dense.activate(quantized.linear_by_cublas(x, weight, bias), activation, gated)
    out = x.new_empty(count, dense.output_width(height, gated))
    launch = _weight_only_kernel[triton.cdiv(count, tokens), triton.cdiv(height, _BLOCK_ROWS), splits]
    shared = launch_options(gpu, weight, tokens, splits) | {"BLOCK_ROWS": _BLOCK_ROWS}
    if splits == 1:
        launch(out, count, *dense.strided(x), bias, ACTIVATION=activation, GATED=gated, **shared)
        return out
    parts = x.new_empty(splits, count, height, dtype=torch.float32)
    launch(parts, count, *dense.strided(x), None, ACTIVATION=None, GATED=False, **shared)
    _add_splits_kernel[count, triton.cdiv(height, 256)](
        out, parts, splits, bias, height, activation, gated, BLOCK_SPLITS=_MAX_SPLITS, BLOCK_ROWS=256
    )
    return out
