"""Triton kernels for a mixture of experts. Which experts are used stays on the device, so a step fits a CUDA graph.

A pair is one of a token's ids, numbered token by token. A tile's rows are pairs that have the same expert.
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
from autodeploy.backends.cuda.kernels.dense import activate, activated
from autodeploy.backends.cuda.kernels.quantized import GpuQuantizedWeight, decoded
from autodeploy.backends.cuda.kernels.weight_only import finished, products, tile_rows

_FEW_PAIRS = 16  # They fit one tile, so they need no sorting.
_SORTS = WeakIdKeyDictionary()  # An entry ends with its tensor of ids, so none outlives a step.
_IN_FLOATS = dict.fromkeys(
    ("scales", "zeros", "KIND", "ROWS", "GROUPS", "GROUP_SIZE")
)  # As `GpuQuantizedWeight.arguments`.


@triton.jit
def _best(merits: tl.tensor, is_free: tl.tensor, numbers: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Marks the free entry with the largest merit: the lowest number among equals, and NaN before all others."""
    merits = tl.where(is_free, tl.where(merits == merits, merits, float("inf")), -float("inf"))
    is_best = is_free & (merits == tl.max(merits, axis, keep_dims=True))
    return numbers == tl.min(tl.where(is_best, numbers, 2**30), axis, keep_dims=True)


@triton.jit
def _route_kernel(
    out: tl.tensor, logits: tl.tensor, logits_stride: tl.tensor, bias: tl.tensor, scale: tl.tensor, eps: tl.tensor,
    COUNT: tl.constexpr, SOFTMAX: tl.constexpr, NORMALISED: tl.constexpr,
    GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, KEPT_GROUPS: tl.constexpr, GROUP_BEST: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each token. It holds the scores as [group, member]."""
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
    merits = scores
    if bias is not None:
        merits += tl.load(bias + experts, exists, 0)
    if KEPT_GROUPS < GROUPS:
        is_free = exists
        for _ in range(GROUP_BEST):
            is_free &= ~_best(merits, is_free, experts, 1)
        sums = tl.sum(tl.where(exists & ~is_free, merits, 0), 1, keep_dims=True)
        is_dropped = groups < GROUPS
        for _ in range(KEPT_GROUPS):
            is_dropped &= ~_best(sums, is_dropped, groups, 0)
        merits = tl.where(is_dropped, -float("inf"), merits)

    ranks = tl.arange(0, BLOCK_COUNT)
    is_free = exists
    weights = tl.zeros([BLOCK_COUNT], tl.float32)
    ids = tl.zeros([BLOCK_COUNT], tl.int32)
    for rank in range(COUNT):
        is_chosen = _best(merits, is_free, experts, None)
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
    out = logits.new_empty(len(logits), 2 * count, dtype=torch.float32)
    group_size = logits.shape[1] // groups
    _route_kernel[(len(logits),)](
        *(out, logits, logits.stride(0), bias, float(scale), float(eps)),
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
    )
    return out


@triton.jit
def _experts_of(
    pairs: tl.tensor, num_pairs: tl.tensor, ids: tl.tensor, ids_stride: tl.tensor,
    COUNT: tl.constexpr, EXPERTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """An id that is no expert's becomes EXPERTS, and a pair past the last gets one more."""
    found = tl.load(ids + (pairs // COUNT).to(tl.int64) * ids_stride + pairs % COUNT, pairs < num_pairs, 0)
    experts = tl.where((found >= 0) & (found < EXPERTS), found, EXPERTS).to(tl.int32)
    return tl.where(pairs < num_pairs, experts, EXPERTS + 1)


@triton.jit(do_not_specialize=["num_pairs"])
def _sort_kernel(
    order: tl.tensor, sizes: tl.tensor, num_pairs: tl.tensor, ids: tl.tensor, ids_stride: tl.tensor,
    COUNT: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each expert, and one for no expert. It lists its pairs after those of all lower experts."""
    expert = tl.program_id(0)
    lower = tl.zeros([BLOCK], tl.int32)
    for block in range(0, num_pairs, BLOCK):
        experts = _experts_of(block + tl.arange(0, BLOCK), num_pairs, ids, ids_stride, COUNT, EXPERTS)
        lower += (experts < expert).to(tl.int32)
    start = tl.sum(lower)
    stop = start
    for block in range(0, num_pairs, BLOCK):
        pairs = block + tl.arange(0, BLOCK)
        is_own = _experts_of(pairs, num_pairs, ids, ids_stride, COUNT, EXPERTS) == expert
        tl.store(order + stop + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, is_own)
        stop += tl.sum(is_own.to(tl.int32))
    tl.store(sizes + expert, stop - start)


@triton.jit
def _sorted_tile(
    tile: tl.tensor, order: tl.tensor, sizes: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Its expert, its pairs and which of them exist. Each expert in turn takes as many tiles as its pairs fill."""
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
    """As `_sorted_tile`, and whether it has no work. BAND tiles run side by side, to share weights in the L2 cache."""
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
    sources = x + (pairs // COUNT).to(tl.int64) * x_stride
    if OWN_INPUTS:
        sources += pairs % COUNT * DEPTH
    return sources


@triton.jit
def _weights(
    rows: tl.tensor, is_row: tl.tensor, start: tl.tensor, weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    DEPTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[input, row], from the input `start` on."""
    if KIND is None:
        depths = tl.arange(0, BLOCK_DEPTH)[:, None]
        tile = tl.load(weight + rows[None, :] * DEPTH + depths + start, (depths < DEPTH - start) & is_row[None, :], 0)
    else:
        tile = tl.trans(
            decoded(rows, is_row, start, weight, scales, zeros, KIND, ROWS, GROUPS, GROUP_SIZE, BLOCK_ROWS, BLOCK_DEPTH)
        )
    return tile


@triton.jit(do_not_specialize=["num_pairs"])
def _experts_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor, bias: tl.tensor,
    order: tl.tensor, sizes: tl.tensor, num_pairs: tl.tensor, ids: tl.tensor, ids_stride: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    COUNT: tl.constexpr, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, OWN_INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, BAND: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile and block of columns."""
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
        block = _weights(
            outputs, columns < WIDTH, start, weight, scales, zeros, KIND, ROWS, GROUPS, GROUP_SIZE,
            DEPTH, BLOCK_WIDTH, BLOCK_DEPTH,
        )  # fmt: skip
        sums = tl.dot(inputs, block.to(inputs.dtype), sums, input_precision="ieee")
        if GATED:
            block = _weights(
                WIDTH + outputs, columns < WIDTH, start, weight, scales, zeros, KIND, ROWS, GROUPS, GROUP_SIZE,
                DEPTH, BLOCK_WIDTH, BLOCK_DEPTH,
            )  # fmt: skip
            ups = tl.dot(inputs, block.to(inputs.dtype), ups, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + outputs[None, :], is_column, 0).to(tl.float32)
        if GATED:
            ups += tl.load(bias + WIDTH + outputs[None, :], is_column, 0).to(tl.float32)
    sums = activated(sums, ACTIVATION)
    if GATED:
        sums *= ups
    tl.store(targets, sums, is_row[:, None] & is_column)


@triton.jit(do_not_specialize=["num_pairs"])
def _weight_only_experts_kernel(
    out: tl.tensor, x: tl.tensor, x_stride: tl.tensor, bias: tl.tensor,
    order: tl.tensor, sizes: tl.tensor, num_pairs: tl.tensor, ids: tl.tensor, ids_stride: tl.tensor,
    weight: tl.tensor, scales: tl.tensor, zeros: tl.tensor, lanes: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, HAS_FP8: tl.constexpr,
    COUNT: tl.constexpr, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, OWN_INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, BAND: tl.constexpr, STEPS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """As `_experts_kernel`, with the loop of the tuned matmul for quantized weights."""
    BLOCK_WIDTH: tl.constexpr = BLOCK_ROWS // 2 if GATED else BLOCK_ROWS
    expert, pairs, is_pair, is_idle = _own_tile(
        order, sizes, num_pairs, ids, ids_stride, COUNT, EXPERTS, BAND, BLOCK_EXPERTS, BLOCK_TOKENS
    )
    if is_idle:
        return
    block = tl.program_id(0) // BAND
    columns = block * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    targets = out + pairs.to(tl.int64)[:, None] * WIDTH + columns
    inside = is_pair[:, None] & (columns < WIDTH)
    if expert == EXPERTS:
        tl.store(targets, tl.zeros([BLOCK_TOKENS, BLOCK_WIDTH], tl.float32), inside)
        return

    rows, is_row = tile_rows(block, WIDTH, GATED, BLOCK_ROWS)
    rows += expert * (ROWS // EXPERTS)
    sums = products(
        _inputs_of(pairs, x, x_stride, COUNT, DEPTH, OWN_INPUTS), is_pair, rows, is_row, 0,
        weight, scales, zeros, lanes, KIND, ROWS, GROUPS, GROUP_SIZE, HAS_FP8, DEPTH, STEPS, BLOCK_TOKENS, BLOCK_ROWS,
    )  # fmt: skip
    tl.store(targets, finished(sums, rows, is_row, bias, ACTIVATION, GATED, BLOCK_TOKENS, BLOCK_ROWS), inside)


def _sorted(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The pairs by expert, and how many each has. A layer's matmuls get the same tensor of ids, and share the sort."""
    if experts not in (known := _SORTS.setdefault(ids, {})):
        order, sizes = (ids.new_empty(size, dtype=torch.int32) for size in (ids.numel(), experts + 1))
        _sort_kernel[(experts + 1,)](order, sizes, len(order), ids, ids.stride(0), ids.shape[1], experts, BLOCK=1024)
        known[experts] = order, sizes
    return known[experts]


@dataclass
class _Tiling:
    kernel: Any
    pairs: int  # Of a tile.
    rows: int  # Of the matrix, for one program.
    options: dict[str, Any]


def _general_tiling(
    x: Tensor, weight: Tensor | GpuQuantizedWeight, pairs: int, gated: bool, is_plain: bool = False
) -> _Tiling:
    """Few pairs for each expert wait for memory, and want many programs with deep loads. Many want large tiles."""
    if isinstance(weight, GpuQuantizedWeight):
        itemsize = x.itemsize
        matrix = weight.kernel_arguments() | {"DEPTH": weight.depth}
    else:
        itemsize = max(x.itemsize, weight.itemsize)
        matrix = {"weight": weight, "DEPTH": weight.shape[2], **_IN_FLOATS}
    each = pairs / weight.shape[0]
    tile = 16 if is_plain or each <= 16 else 64 if each <= 128 or itemsize > 2 else 128
    rows, depth_bytes = (64, 256) if tile == 16 else (256 // itemsize, 128)
    options = {
        "BLOCK_ROWS": tile,
        "BLOCK_WIDTH": rows // 2 if gated else rows,
        "BLOCK_DEPTH": depth_bytes // itemsize,
        "num_warps": 8 if tile == 128 else 4,
        "num_stages": 2 if is_plain else 4 if tile == 16 else 3,
    }
    return _Tiling(_experts_kernel, tile, rows, matrix | options)


def _tuned_tiling(gpu: Gpu, x: Tensor, weight: Tensor | GpuQuantizedWeight, pairs: int, gated: bool) -> _Tiling:
    if not isinstance(weight, GpuQuantizedWeight) or x.dtype == torch.float32:
        return _general_tiling(x, weight, pairs, gated)
    experts, height, _ = weight.shape
    # A tile has room for twice the mean, since an expert's second tile decodes the same weights again.
    tile = weight_only.tile_tokens(gpu, triton.cdiv(2 * pairs, experts))
    fills_device = min(pairs, experts) * height // 128 >= 2 * gpu.multiprocessors
    rows = 128 if fills_device or tile > 16 else 64
    options = weight_only.options(gpu, weight, tile) | {"BLOCK_ROWS": rows}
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
    experts, height, depth = weight.shape
    own_inputs = x.shape[1] > depth
    if isinstance(weight, GpuQuantizedWeight):
        x = weight.reorder_inputs(x)
        ids = torch.arange(experts, device=x.device).expand(len(x), -1) if ids is None else ids
    elif ids is None:
        return activate(_all_products(x, weight, bias).flatten(0, 1), activation, gated).view(len(x), -1)
    ids = ids if ids.stride(1) == 1 else ids.contiguous()
    count = ids.shape[1]
    pairs = ids.numel()
    width = height // 2 if gated else height
    most_pairs = triton.next_power_of_2(len(x)) * count  # So the warm-up's powers of two reach every variant.
    tiling = choose(x, weight, most_pairs, gated)
    order = None
    sizes = None
    tiles = pairs
    band = 1
    if most_pairs > _FEW_PAIRS:
        order, sizes = _sorted(ids, experts)
        tiles = min(pairs, pairs // tiling.pairs + experts + 1)
        band = 1 if tiling.pairs == 16 else 8
    out = x.new_empty(len(x), count * width)
    tiling.kernel[band * triton.cdiv(height, tiling.rows), triton.cdiv(tiles, band)](
        *(out, x, x.stride(0), bias, order, sizes, pairs, ids, ids.stride(0)),
        **tiling.options,
        COUNT=count,
        EXPERTS=experts,
        WIDTH=width,
        OWN_INPUTS=own_inputs,
        ACTIVATION=activation,
        GATED=gated,
        BAND=band,
        BLOCK_EXPERTS=triton.next_power_of_2(experts + 1),
    )
    return out


def _all_products(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[token, matrix, outputs]. cuBLAS takes the strides as they are, so nothing is copied."""
    count, height, depth = weight.shape
    inputs = x.unflatten(1, (-1, depth)).expand(-1, count, -1)
    out = x.new_empty(len(x), count, height)
    torch.bmm(inputs.transpose(0, 1), weight.to(x.dtype).mT, out=out.transpose(0, 1))
    return out if bias is None else out.add_(bias)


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
    count = weights.shape[1]
    width = x.shape[1] // weights.shape[1]
    out = x.new_empty(len(x), width)
    _mix_kernel[len(x), triton.cdiv(width, 1024)](out, x, x.stride(0), weights, weights.stride(0), count, width, 1024)
    return out


def candidates(gpu: Gpu) -> dict[str, list[Callable[..., Any]]]:
    tuned = partial(expert_linear, choose=partial(_tuned_tiling, gpu))
    plain = partial(expert_linear, choose=partial(_general_tiling, is_plain=True))
    return {"route": [route], "expert_linear": [tuned, plain], "mix": [mix]}
