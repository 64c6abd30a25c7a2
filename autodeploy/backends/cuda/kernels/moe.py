"""Triton kernels for a mixture of experts (MoE). The routing stays on the device, so a step fits a CUDA graph.

A pair is a token and one of the experts chosen for it. Pairs are numbered token by token, and COUNT is the number that
each token has (top-k). The rows of a tile are pairs that have the same expert.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.kernels import weight_only
from autodeploy.backends.cuda.kernels.dense import activate, apply_activation, output_width
from autodeploy.backends.cuda.kernels.dequantize import dequantize_tile
from autodeploy.backends.cuda.kernels.quantized import GpuQuantizedWeight
from autodeploy.backends.cuda.kernels.weight_only import apply_epilogue, matmul_tile, tile_rows

_FEW_PAIRS = 16  # They fit one tile, so they need no sorting.
# The results of `_sort_pairs`. An entry ends with its tensor of ids, so none outlives a step.
_SORTS = WeakIdKeyDictionary()
# In place of `GpuQuantizedWeight.kernel_arguments`, for a weight in floats.
_NOT_QUANTIZED = dict.fromkeys(("scales", "zeros", "sub_scales", "KIND", "ROWS", "GROUPS", "GROUP_SIZE"))


@triton.jit
def _mark_best(choice_scores: tl.tensor, is_free: tl.tensor, numbers: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Marks the free entry with the largest score: the lowest number among equals, and NaN before all others."""
    choice_scores = tl.where(
        is_free, tl.where(choice_scores == choice_scores, choice_scores, float("inf")), -float("inf")
    )
    is_best = is_free & (choice_scores == tl.max(choice_scores, axis, keep_dims=True))
    return numbers == tl.min(tl.where(is_best, numbers, 2**30), axis, keep_dims=True)


@triton.jit
def _route_kernel(
    out: tl.tensor, logits: tl.tensor, logits_stride: tl.tensor, bias: tl.tensor, scale: tl.tensor, eps: tl.tensor,
    COUNT: tl.constexpr, SOFTMAX: tl.constexpr, NORMALISED: tl.constexpr,
    GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, KEPT_GROUPS: tl.constexpr, GROUP_BEST: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Chooses experts, with one program for each token. It holds the scores as [group, member of the group]."""
    token = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, BLOCK_GROUPS)[:, None]
    members = tl.arange(0, BLOCK_SIZE)[None, :]
    exists = (groups < GROUPS) & (members < GROUP_SIZE)
    experts = tl.where(exists, groups * GROUP_SIZE + members, -1)
    scores = tl.load(logits + token * logits_stride + experts, exists, -float("inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    choice_scores = scores
    if bias is not None:
        choice_scores += tl.load(bias + experts, exists, 0)
    if KEPT_GROUPS < GROUPS:
        is_free = exists
        for _ in range(GROUP_BEST):
            is_free &= ~_mark_best(choice_scores, is_free, experts, 1)
        sums = tl.sum(tl.where(exists & ~is_free, choice_scores, 0), 1, keep_dims=True)
        is_dropped = groups < GROUPS
        for _ in range(KEPT_GROUPS):
            is_dropped &= ~_mark_best(sums, is_dropped, groups, 0)
        choice_scores = tl.where(is_dropped, -float("inf"), choice_scores)

    ranks = tl.arange(0, BLOCK_COUNT)
    is_free = exists
    weights = tl.zeros([BLOCK_COUNT], tl.float32)
    ids = tl.zeros([BLOCK_COUNT], tl.int32)
    for rank in range(COUNT):
        is_chosen = _mark_best(choice_scores, is_free, experts, None)
        weights = tl.where(ranks == rank, tl.sum(tl.where(is_chosen, scores, 0)), weights)
        ids = tl.where(ranks == rank, tl.sum(tl.where(is_chosen, experts, 0)), ids)
        is_free &= ~is_chosen
    if NORMALISED:
        weights /= tl.sum(weights) + eps
    tl.store(out + token * 2 * COUNT + ranks, weights * scale, ranks < COUNT)
    tl.store(out + token * 2 * COUNT + COUNT + ranks, ids.to(tl.float32), ranks < COUNT)


def route(
    logits: Tensor,
    count: int,
    scoring: str,
    normalised: bool,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    group_best: int = 1,
    eps: float = 1e-20,
) -> Tensor:
    """Chooses `count` experts for each token. A row of the result has their weights and then their ids, in float32."""
    out = logits.new_empty(len(logits), 2 * count, dtype=torch.float32)
    group_size = logits.shape[1] // groups
    _route_kernel[(len(logits),)](
        out, logits, logits.stride(0), bias, float(scale), float(eps),
        COUNT=count,
        SOFTMAX=scoring == "softmax",
        NORMALISED=normalised,
        GROUPS=groups,
        GROUP_SIZE=group_size,
        KEPT_GROUPS=kept_groups,
        GROUP_BEST=group_best,
        BLOCK_GROUPS=triton.next_power_of_2(groups),
        BLOCK_SIZE=triton.next_power_of_2(group_size),
        BLOCK_COUNT=triton.next_power_of_2(count),
        num_warps=1,
    )  # fmt: skip
    return out


@triton.jit
def _experts_of(
    pairs: tl.tensor, num_pairs: tl.tensor, ids: tl.tensor, ids_stride: tl.tensor,
    COUNT: tl.constexpr, EXPERTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The expert of each pair. An id that is no expert's gives EXPERTS, and a pair past the last gives EXPERTS + 1."""
    found = tl.load(ids + (pairs // COUNT).to(tl.int64) * ids_stride + pairs % COUNT, pairs < num_pairs, 0)
    experts = tl.where((found >= 0) & (found < EXPERTS), found, EXPERTS).to(tl.int32)
    return tl.where(pairs < num_pairs, experts, EXPERTS + 1)


@triton.jit(do_not_specialize=["num_pairs"])
def _sort_kernel(
    order: tl.tensor, sizes: tl.tensor, num_pairs: tl.tensor, ids: tl.tensor, ids_stride: tl.tensor,
    COUNT: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sorts the pairs by expert, with one program for each expert and one for the ids that are no expert's.

    A program lists its pairs in `order` after those of all lower experts, and writes their number to `sizes`.
    """
    expert = tl.program_id(0)
    lower = tl.zeros([BLOCK], tl.int32)
    for first in range(0, num_pairs, BLOCK):
        experts = _experts_of(first + tl.arange(0, BLOCK), num_pairs, ids, ids_stride, COUNT, EXPERTS)
        lower += (experts < expert).to(tl.int32)
    start = tl.sum(lower)
    stop = start
    for first in range(0, num_pairs, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        is_own = _experts_of(pairs, num_pairs, ids, ids_stride, COUNT, EXPERTS) == expert
        tl.store(order + stop + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, is_own)
        stop += tl.sum(is_own.to(tl.int32))
    tl.store(sizes + expert, stop - start)


@triton.jit
def _sorted_tile(
    tile: tl.tensor, order: tl.tensor, sizes: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The expert of a tile, its pairs and which of them exist. Each expert in turn takes as many tiles as it fills."""
    experts = tl.arange(0, BLOCK_EXPERTS)
    counts = tl.load(sizes + experts, experts <= EXPERTS, 0)
    tiles = tl.cdiv(counts, BLOCK_ROWS)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    rows = (tile - tl.sum(tl.where(is_before, tiles, 0))) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_row = rows < tl.load(sizes + expert, expert <= EXPERTS, 0)
    return expert, tl.load(order + tl.sum(tl.where(is_before, counts, 0)) + rows, is_row, 0), is_row


@triton.jit
def _own_tile(
    order: tl.tensor, sizes: tl.tensor, num_pairs: tl.tensor, ids: tl.tensor, ids_stride: tl.tensor,
    COUNT: tl.constexpr, EXPERTS: tl.constexpr, BAND: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """This program's expert, its pairs, which of them exist, and whether it has no work.

    BAND tiles run side by side, to share weights in the L2 cache.
    """
    tile = tl.program_id(1) * BAND + tl.program_id(0) % BAND
    if order is None:  # Each pair has a tile, and an expert's first pair does the work for all of them.
        pairs = tl.arange(0, BLOCK_PAIRS)
        expert = _experts_of(tile, num_pairs, ids, ids_stride, COUNT, EXPERTS)
        is_pair = _experts_of(pairs, num_pairs, ids, ids_stride, COUNT, EXPERTS) == expert
        is_idle = tl.min(tl.where(is_pair, pairs, BLOCK_PAIRS)) < tile
    else:
        expert, pairs, is_pair = _sorted_tile(tile, order, sizes, EXPERTS, BLOCK_EXPERTS, BLOCK_PAIRS)
        is_idle = expert > EXPERTS
    return expert, pairs, is_pair, is_idle


@triton.jit
def _inputs_of(
    pairs: tl.tensor, x: tl.tensor, x_stride: tl.tensor,
    COUNT: tl.constexpr, DEPTH: tl.constexpr, OWN_INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The address of each pair's input. With OWN_INPUTS, a token's row has a separate input for each of its pairs."""
    sources = x + (pairs // COUNT).to(tl.int64) * x_stride
    if OWN_INPUTS:
        sources += pairs % COUNT * DEPTH
    return sources


@triton.jit
def _load_weights(
    rows: tl.tensor, is_row: tl.tensor, start: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, sub_scales: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    DEPTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads a tile of weights as [input, row], from the input feature `start` on."""
    if KIND is None:
        depths = tl.arange(0, BLOCK_DEPTH)[:, None]
        tile = tl.load(weight + rows[None, :] * DEPTH + depths + start, (depths < DEPTH - start) & is_row[None, :], 0)
    else:
        tile = dequantize_tile(
            rows, is_row, start, weight, scales, zeros, sub_scales,
            KIND, ROWS, GROUPS, GROUP_SIZE, BLOCK_ROWS, BLOCK_DEPTH,
        )  # fmt: skip
        tile = tl.trans(tile)
    return tile


@triton.jit(do_not_specialize=["num_pairs"])
def _experts_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor, bias: tl.tensor,
    order: tl.tensor, sizes: tl.tensor, num_pairs: tl.tensor, ids: tl.tensor, ids_stride: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, sub_scales: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    COUNT: tl.constexpr, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, OWN_INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, BAND: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The grouped matmul of the experts, with one program for each tile of pairs and of output columns."""
    columns = tl.program_id(0) // BAND * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    expert, pairs, is_row, is_idle = _own_tile(
        order, sizes, num_pairs, ids, ids_stride, COUNT, EXPERTS, BAND, BLOCK_EXPERTS, BLOCK_ROWS
    )
    if is_idle:
        return
    is_column = (columns < WIDTH)[None, :]
    targets = out + pairs.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    sums = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    ups = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    if expert == EXPERTS:
        tl.store(targets, sums, is_row[:, None] & is_column)
        return

    depths = tl.arange(0, BLOCK_DEPTH)
    sources = _inputs_of(pairs, x, x_stride, COUNT, DEPTH, OWN_INPUTS)[:, None] + depths[None, :]
    outputs = expert.to(tl.int64) * (2 * WIDTH if GATED else WIDTH) + columns
    for start in range(0, DEPTH, BLOCK_DEPTH):
        inputs = tl.load(sources + start, is_row[:, None] & (depths < DEPTH - start)[None, :], 0)
        tile = _load_weights(
            outputs, columns < WIDTH, start, weight, scales, zeros, sub_scales, KIND, ROWS, GROUPS, GROUP_SIZE,
            DEPTH, BLOCK_WIDTH, BLOCK_DEPTH,
        )  # fmt: skip
        sums = tl.dot(inputs, tile.to(inputs.dtype), sums, input_precision="ieee")
        if GATED:
            tile = _load_weights(
                WIDTH + outputs, columns < WIDTH, start, weight, scales, zeros, sub_scales,
                KIND, ROWS, GROUPS, GROUP_SIZE, DEPTH, BLOCK_WIDTH, BLOCK_DEPTH,
            )  # fmt: skip
            ups = tl.dot(inputs, tile.to(inputs.dtype), ups, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + outputs[None, :], is_column, 0).to(tl.float32)
        if GATED:
            ups += tl.load(bias + WIDTH + outputs[None, :], is_column, 0).to(tl.float32)
    sums = apply_activation(sums, ACTIVATION)
    if GATED:
        sums *= ups
    tl.store(targets, sums, is_row[:, None] & is_column)


@triton.jit(do_not_specialize=["num_pairs"])
def _weight_only_experts_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor, bias: tl.tensor,
    order: tl.tensor, sizes: tl.tensor, num_pairs: tl.tensor, ids: tl.tensor, ids_stride: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, sub_scales: tl.tensor, lanes: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, HAS_FP8: tl.constexpr,
    COUNT: tl.constexpr, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, OWN_INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, BAND: tl.constexpr, STEPS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The same grouped matmul as `_experts_kernel`, with the main loop of the tuned matmul for quantized weights."""
    BLOCK_WIDTH: tl.constexpr = BLOCK_ROWS // 2 if GATED else BLOCK_ROWS
    expert, pairs, is_pair, is_idle = _own_tile(
        order, sizes, num_pairs, ids, ids_stride, COUNT, EXPERTS, BAND, BLOCK_EXPERTS, BLOCK_TOKENS
    )
    if is_idle:
        return
    output_tile = tl.program_id(0) // BAND
    columns = output_tile * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    targets = out + pairs.to(tl.int64)[:, None] * WIDTH + columns
    inside = is_pair[:, None] & (columns < WIDTH)
    if expert == EXPERTS:
        tl.store(targets, tl.zeros([BLOCK_TOKENS, BLOCK_WIDTH], tl.float32), inside)
        return

    rows, is_row = tile_rows(output_tile, WIDTH, GATED, BLOCK_ROWS)
    rows += expert * (ROWS // EXPERTS)
    sums = matmul_tile(
        _inputs_of(pairs, x, x_stride, COUNT, DEPTH, OWN_INPUTS), is_pair, rows, is_row, 0,
        weight, scales, zeros, sub_scales, lanes,
        KIND, ROWS, GROUPS, GROUP_SIZE, HAS_FP8, DEPTH, STEPS, BLOCK_TOKENS, BLOCK_ROWS,
    )  # fmt: skip
    tl.store(targets, apply_epilogue(sums, rows, is_row, bias, ACTIVATION, GATED, BLOCK_TOKENS, BLOCK_ROWS), inside)


def _sort_pairs(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Returns the pairs sorted by expert, and how many each expert has.

    The matmuls of a layer get the same tensor of ids, and share one sort.
    """
    sorts = _SORTS.setdefault(ids, {})
    if experts not in sorts:
        order = ids.new_empty(ids.numel(), dtype=torch.int32)
        sizes = ids.new_empty(experts + 1, dtype=torch.int32)
        _sort_kernel[(experts + 1,)](order, sizes, len(order), ids, ids.stride(0), ids.shape[1], experts, BLOCK=1024)
        sorts[experts] = order, sizes
    return sorts[experts]


@dataclass
class _Tiling:
    """A kernel for the grouped matmul, with its tile sizes and its keyword arguments."""

    kernel: Any
    pairs: int  # Of a tile.
    rows: int  # Of the matrix, for one program.
    options: dict[str, Any]


def _general_tiling(
    x: Tensor, weight: Tensor | GpuQuantizedWeight, pairs: int, gated: bool, is_plain: bool = False
) -> _Tiling:
    """A tiling for any weight. `is_plain` asks for the fallback, which has the smallest tiles.

    Few pairs for each expert are memory-bound, and want many programs with deep loads. Many pairs want large tiles.
    """
    if isinstance(weight, GpuQuantizedWeight):
        itemsize = x.itemsize
        matrix = weight.kernel_arguments() | {"DEPTH": weight.depth}
    else:
        itemsize = max(x.itemsize, weight.itemsize)
        matrix = {"weight": weight, "DEPTH": weight.shape[2], **_NOT_QUANTIZED}

    pairs_per_expert = pairs / weight.shape[0]
    rows = 256 // itemsize
    depth_bytes = 128
    warps = 4
    stages = 3
    if is_plain or pairs_per_expert <= 16:
        tile = 16
        rows = 64
        depth_bytes = 256
        stages = 2 if is_plain else 4
    elif pairs_per_expert <= 128 or itemsize > 2:
        tile = 64
    else:
        tile = 128
        warps = 8
    options = {
        "BLOCK_ROWS": tile,
        "BLOCK_WIDTH": output_width(rows, gated),
        "BLOCK_DEPTH": depth_bytes // itemsize,
        "num_warps": warps,
        "num_stages": stages,
    }
    return _Tiling(_experts_kernel, tile, rows, matrix | options)


def _tuned_tiling(gpu: Gpu, x: Tensor, weight: Tensor | GpuQuantizedWeight, pairs: int, gated: bool) -> _Tiling:
    """The fastest tiling. Quantized weights with 16-bit activations get the weight-only kernel."""
    if not isinstance(weight, GpuQuantizedWeight) or x.dtype == torch.float32:
        return _general_tiling(x, weight, pairs, gated)
    experts, height, _ = weight.shape
    # A tile has room for twice the mean, since an expert's second tile dequantizes the same weights again.
    tile = weight_only.tile_tokens(gpu, triton.cdiv(2 * pairs, experts))
    fills_device = min(pairs, experts) * height // 128 >= 2 * gpu.multiprocessors
    rows = 128 if fills_device or tile > 16 else 64
    options = weight_only.launch_options(gpu, weight, tile) | {"BLOCK_ROWS": rows}
    return _Tiling(_weight_only_experts_kernel, tile, rows, options)


def expert_linear(
    x: Tensor,
    weight: Tensor | GpuQuantizedWeight,
    bias: Tensor | None = None,
    ids: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
    choose: Callable[[Tensor, Tensor | GpuQuantizedWeight, int, bool], _Tiling] = _general_tiling,
) -> Tensor:
    """Multiplies each token by the matrices of the experts in its row of `ids`, or by all matrices if that is None."""
    experts, height, depth = weight.shape
    own_inputs = x.shape[1] > depth
    if isinstance(weight, GpuQuantizedWeight):
        x = weight.reorder_inputs(x)
        if ids is None:
            ids = torch.arange(experts, device=x.device).expand(len(x), -1)
    elif ids is None:
        sums = _batched_matmul(x, weight, bias)
        return activate(sums.flatten(0, 1), activation, gated).view(len(x), -1)
    if ids.stride(1) != 1:
        ids = ids.contiguous()

    count = ids.shape[1]
    pairs = ids.numel()
    width = output_width(height, gated)
    max_pairs = triton.next_power_of_2(len(x)) * count  # So the warm-up's powers of two reach every variant.
    tiling = choose(x, weight, max_pairs, gated)
    order = None
    sizes = None
    tiles = pairs
    band = 1
    if max_pairs > _FEW_PAIRS:
        order, sizes = _sort_pairs(ids, experts)
        tiles = min(pairs, pairs // tiling.pairs + experts + 1)
        if tiling.pairs != 16:
            band = 8

    out = x.new_empty(len(x), count * width)
    tiling.kernel[band * triton.cdiv(height, tiling.rows), triton.cdiv(tiles, band)](
        out, x, x.stride(0), bias, order, sizes, pairs, ids, ids.stride(0),
        **tiling.options,
        COUNT=count,
        EXPERTS=experts,
        WIDTH=width,
        OWN_INPUTS=own_inputs,
        ACTIVATION=activation,
        GATED=gated,
        BAND=band,
        BLOCK_EXPERTS=triton.next_power_of_2(experts + 1),
    )  # fmt: skip
    return out


def _batched_matmul(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiplies by every matrix, giving [token, matrix, output]. cuBLAS takes the strides, so nothing is copied."""
    count, height, depth = weight.shape
    inputs = x.unflatten(1, (-1, depth)).expand(-1, count, -1)
    out = x.new_empty(len(x), count, height)
    torch.bmm(inputs.transpose(0, 1), weight.to(x.dtype).mT, out=out.transpose(0, 1))
    if bias is not None:
        out.add_(bias)
    return out


@triton.jit
def _mix_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor, weights: tl.tensor, weights_stride: tl.tensor,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros([BLOCK], tl.float32)
    for part in tl.range(COUNT, loop_unroll_factor=8):
        value = tl.load(x + token * x_stride + part * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
        sums += value * tl.load(weights + token * weights_stride + part).to(tl.float32)
    tl.store(out + token * WIDTH + columns, sums, columns < WIDTH)


def mix(x: Tensor, weights: Tensor) -> Tensor:
    """Adds up the outputs of each token's experts, which lie side by side in `x`, times their routing weights."""
    count = weights.shape[1]
    width = x.shape[1] // weights.shape[1]
    out = x.new_empty(len(x), width)
    _mix_kernel[len(x), triton.cdiv(width, 1024)](out, x, x.stride(0), weights, weights.stride(0), count, width, 1024)
    return out


def candidates(gpu: Gpu) -> dict[str, list[Callable[..., Any]]]:
    """The launchers of the MoE ops, the tuned one first."""
    tuned = partial(expert_linear, choose=partial(_tuned_tiling, gpu))
    plain = partial(expert_linear, choose=partial(_general_tiling, is_plain=True))
    return {"route": [route], "expert_linear": [tuned, plain], "mix": [mix]}
