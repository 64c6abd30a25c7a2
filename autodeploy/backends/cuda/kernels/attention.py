"""The Triton kernel for paged attention, over any mix of prompts and decodes.

A tile's rows are the (token, query head) pairs of one sequence that share a KV head, so grouped heads read their keys
once. The kernel is launched with low tiles for decodes, and again with high ones if the step may hold prompts.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.kernels.attention_tiling import HeadShape, Tiling, plain_tilings, tuned_tilings
from autodeploy.backends.cuda.kernels.attention_work import LOWEST, build_work_list, merge_splits, read_item
from autodeploy.backends.pytorch import once_a_step
from autodeploy.ops.attention import LatentCache
from autodeploy.ops.state import Batch, PagedCache

_LOG2_E = tl.constexpr(math.log2(math.e))  # The softmax is taken in powers of two, which are one instruction.
_NO_WINDOW = 2**30


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """A division would take more instructions than all the rest."""
    root = tl.rsqrt(1 + tl.exp2(x * (2 * _LOG2_E)))
    return 1 - 2 * root * root


@triton.jit
def _first_visible(positions: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    return positions // WINDOW * WINDOW if CHUNKED else tl.maximum(0, positions - WINDOW + 1)


@triton.jit
def _load_rows(starts: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tensor:
    """[row, BLOCK_DIM], with zeros from DIM on. With None for `exists`, all rows do."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    inside = dims < DIM
    if exists is not None:
        inside &= exists[:, None]
    return tl.load(starts[:, None] + dims, inside, 0)


@triton.jit
def _look_up_blocks(
    block_table: tl.tensor, position: tl.tensor, stop: tl.tensor,
    KV_BLOCK_SIZE: tl.constexpr, BLOCK_KEYS: tl.constexpr, RUN: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A scalar for each run of keys in the block at `position`. A run lies within one block."""
    found = ()  # type: tl.tuple
    for offset in tl.static_range(0, BLOCK_KEYS, RUN):
        found += (
            tl.load(block_table + (position + offset).to(tl.uint32) // KV_BLOCK_SIZE, position + offset < stop, 0),
        )
    return found


@triton.jit
def _find_places(
    found: tl.tuple, position: tl.tensor, kv_head: tl.tensor,
    KV_HEADS: tl.constexpr, KV_BLOCK_SIZE: tl.constexpr, BLOCK_KEYS: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The row of the cache for each key of the block."""
    lanes = tl.arange(0, BLOCK_KEYS)
    places = tl.zeros([BLOCK_KEYS], tl.int64)
    for run in tl.static_range(BLOCK_KEYS // RUN):
        first = (found[run].to(tl.int64) * KV_HEADS + kv_head) * KV_BLOCK_SIZE
        first += (position + run * RUN).to(tl.uint32) % KV_BLOCK_SIZE
        places = tl.where(lanes // RUN == run, first, places)
    return places + lanes % RUN


@triton.jit(do_not_specialize=["has_horizons"])
def _attention_kernel(
    out: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, query: tl.tensor, query_stride: tl.tensor,
    keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    sinks: tl.tensor, slopes: tl.tensor, items: tl.tensor, block_table: tl.tensor,
    horizons: tl.tensor, has_horizons: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    FRONT_DIM: tl.constexpr, KV_BLOCK_SIZE: tl.constexpr, RUN: tl.constexpr,
    WINDOW: tl.constexpr, CHUNKED: tl.constexpr, SOFTCAP: tl.constexpr, ONE_LOOP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    BLOCK_FRONT_DIM: tl.constexpr, BLOCK_TAIL_DIM: tl.constexpr, BLOCK_VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each item of work and KV head. With None for `values`, they are the fronts of the keys."""
    kv_head = tl.program_id(0) % KV_HEADS
    count, first_token, length, table_start, first_row, split, splits, slot = read_item(
        items, tl.program_id(0) // KV_HEADS
    )
    if count == 0:
        return
    block_table += table_start

    rows = tl.minimum(first_row + tl.arange(0, BLOCK_ROWS), count * GROUP - 1)  # Spare rows repeat the last one.
    tokens = (first_token + rows // GROUP).to(tl.int64)
    heads = kv_head * GROUP + rows % GROUP
    positions = length - count + rows // GROUP
    sources = query + tokens * query_stride + heads * KEY_DIM
    queries = _load_rows(sources, None, FRONT_DIM, BLOCK_FRONT_DIM)
    if BLOCK_TAIL_DIM > 0:
        query_tails = _load_rows(sources + FRONT_DIM, None, KEY_DIM - FRONT_DIM, BLOCK_TAIL_DIM)
    if slopes is not None:
        own_slopes = tl.load(slopes + heads).to(tl.float32)

    # Some row sees the positions from `start` to `stop`. Blocks before them may have gone to other sequences.
    last_visible = positions
    if has_horizons != 0:
        last_visible = tl.minimum(tl.load(horizons + tokens), length - 1)
    start = 0
    stop = tl.max(last_visible) + 1
    latest_start = 0
    if WINDOW > 0:
        first_visible = _first_visible(positions, WINDOW, CHUNKED)
        start = tl.min(first_visible)
        latest_start = tl.max(first_visible)
    # This program's share of their blocks. Every row sees all of an inner one, which thus needs no mask.
    blocks = tl.cdiv(stop, BLOCK_KEYS) - start // BLOCK_KEYS
    first_block = start // BLOCK_KEYS + blocks * split // splits
    end_block = start // BLOCK_KEYS + blocks * (split + 1) // splits
    first_inner = tl.maximum(first_block, (latest_start + BLOCK_KEYS - 1) // BLOCK_KEYS)
    end_inner = tl.maximum(first_inner, tl.minimum(end_block, (tl.min(last_visible) + 1) // BLOCK_KEYS))

    peaks = tl.full([BLOCK_ROWS], LOWEST, tl.float32)
    totals = tl.zeros([BLOCK_ROWS], tl.float32)
    if sinks is not None:  # A sink is a score with no value. The first split counts it.
        peaks = tl.where(split == 0, tl.maximum(tl.load(sinks + heads).to(tl.float32) * _LOG2_E, peaks), peaks)
        totals = tl.where(split == 0, totals + 1, totals)
    sums = tl.zeros([BLOCK_ROWS, BLOCK_VALUE_DIM], tl.float32)
    # The first loop takes the inner blocks, and the second all that are left.
    taken = 0 if ONE_LOOP else end_inner - first_inner
    for masked in tl.static_range(1 if ONE_LOOP else 0, 2):
        block = tl.where(first_block == first_inner, first_block + taken, first_block) if masked else first_inner
        found = _look_up_blocks(block_table, block * BLOCK_KEYS, stop, KV_BLOCK_SIZE, BLOCK_KEYS, RUN)
        for _ in range(end_block - first_block - taken if masked else taken):
            places = _find_places(found, block * BLOCK_KEYS, kv_head, KV_HEADS, KV_BLOCK_SIZE, BLOCK_KEYS, RUN)
            seen = block * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
            is_edge = (block < first_inner) | (block >= end_inner)
            exists = (seen >= start) & (seen < stop) if masked else None
            # Blocks are looked up a block ahead. Else the copies of keys would wait for them, and lose their stages.
            block += 1
            if masked:
                block = tl.where(block == first_inner, block + taken, block)
            found = _look_up_blocks(block_table, block * BLOCK_KEYS, stop, KV_BLOCK_SIZE, BLOCK_KEYS, RUN)

            fronts = _load_rows(keys + places * KEY_DIM, exists, FRONT_DIM, BLOCK_FRONT_DIM).to(queries.dtype)
            if BLOCK_TAIL_DIM > 0:
                tails = _load_rows(keys + places * KEY_DIM + FRONT_DIM, exists, KEY_DIM - FRONT_DIM, BLOCK_TAIL_DIM)
                tails = tl.trans(tails.to(queries.dtype))
            key_scale = 1.0
            value_scale = 1.0
            if key_scales is not None:
                key_scale = tl.load(key_scales + places, exists, 0 if masked else None)[None, :]
                value_scale = tl.load(value_scales + places, exists, 0 if masked else None)[None, :]

            # The true scores are `scores * factor`. That product can wait to be fused with the peak's subtraction.
            scores = tl.dot(queries, tl.trans(fronts), input_precision="ieee")
            if values is None:
                tail_scores = tl.dot(query_tails, tails, input_precision="ieee")
                scores = scores * (value_scale * scale) + tail_scores * (key_scale * scale)
                factor = 1.0
            else:
                if BLOCK_TAIL_DIM > 0:
                    scores = tl.dot(query_tails, tails, scores, input_precision="ieee")
                scores = scores * key_scale
                factor = scale
            if SOFTCAP > 0:
                scores = _tanh(scores * (factor / SOFTCAP))
                factor = SOFTCAP
            if slopes is not None:
                scores = scores * factor - own_slopes[:, None] * (positions[:, None] - seen[None, :])
                factor = 1.0
            factor *= _LOG2_E
            if masked:
                scores = scores * factor
                factor = 1.0
                # Triton gives each warp whole rows of a dot that feeds a dot, so 8 warps would compute 64 rows twice.
                # It does not look through this branch, which thus lets them divide the keys.
                if is_edge if ONE_LOOP else True:
                    visible = seen[None, :] <= last_visible[:, None]
                    if WINDOW > 0:
                        visible &= seen[None, :] >= first_visible[:, None]
                    scores = tl.where(visible, scores, -float("inf"))
            new_peaks = tl.maximum(peaks, tl.max(scores, 1) * factor)
            weights = tl.exp2(scores * factor - new_peaks[:, None])
            kept = tl.exp2(peaks - new_peaks)
            peaks = new_peaks
            totals = totals * kept + tl.sum(weights, 1)

            if values is None:
                block_values = fronts
            else:
                block_values = _load_rows(values + places * VALUE_DIM, exists, VALUE_DIM, BLOCK_VALUE_DIM)
            if key_scales is not None:  # As the largest value, which unlike the scale does not underflow in float16.
                weights *= value_scale * 127
            weights = weights.to(queries.dtype)
            block_values = block_values.to(queries.dtype)
            sums = tl.dot(weights, block_values, sums * kept[:, None], input_precision="ieee")

    totals = tl.where(totals == 0, 1, totals)  # A row may see nothing of a split.
    sums *= (1 / (totals if key_scales is None else totals * 127))[:, None]
    # The rows are worked out anew, since keeping them through the loop would spill registers.
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    dims = tl.arange(0, BLOCK_VALUE_DIM)[None, :]
    heads = kv_head * GROUP + rows % GROUP
    is_row = rows < count * GROUP
    inside = is_row[:, None] & (dims < VALUE_DIM)
    if splits == 1:
        targets = (first_token + rows // GROUP) * (KV_HEADS * GROUP) + heads
        tl.store(out + targets.to(tl.int64)[:, None] * VALUE_DIM + dims, sums, inside)
    else:
        targets = (slot + rows // GROUP * splits + split) * (KV_HEADS * GROUP) + heads
        tl.store(partials + targets[:, None] * VALUE_DIM + dims, sums, inside)
        tl.store(log_totals + targets, peaks + tl.log2(totals), is_row)


def paged_attention(
    query: Tensor,
    cache: PagedCache,
    batch: Batch,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    chunked: bool = False,
    slopes: Tensor | None = None,
    *,
    gpu: Gpu,
    tilings: Callable[[HeadShape, Gpu], tuple[Tiling, Tiling]],
) -> Tensor:
    (_, kv_heads, block_size, key_dim), value_dim = cache.keys.shape, cache.values.shape[3]
    tokens = len(query)
    group = query.shape[1] // key_dim // kv_heads
    is_latent = isinstance(cache, LatentCache)
    heads = HeadShape(group, key_dim, value_dim, is_latent, query.dtype, cache.keys.dtype)
    reach = min(window or _NO_WINDOW, _NO_WINDOW)
    work = once_a_step(build_work_list, batch, tokens, tilings(heads, gpu), kv_heads, group, reach)
    out = query.new_empty(tokens, kv_heads * group * value_dim)
    partials = query.new_empty(work.slots, kv_heads * group, value_dim, dtype=torch.float32)
    log_totals = query.new_empty(work.slots, kv_heads * group, dtype=torch.float32)
    has_horizons = len(batch.horizons) > 0  # Not a variant of the kernel, or the first image would compile it.
    for tiling, items in work.items.items():
        _attention_kernel[(len(items) * kv_heads,)](
            *(out, partials, log_totals, query, query.stride(0), cache.keys, None if is_latent else cache.values),
            *(cache.key_scales, cache.value_scales, sinks, slopes, items, batch.block_table),
            *(batch.horizons if has_horizons else batch.slots, int(has_horizons), float(scale)),
            KV_HEADS=kv_heads,
            GROUP=group,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            FRONT_DIM=heads.front_dim,
            KV_BLOCK_SIZE=block_size,
            RUN=math.gcd(block_size, tiling.keys),
            WINDOW=reach if window else 0,
            CHUNKED=chunked,
            SOFTCAP=float(softcap or 0),
            ONE_LOOP=tiling.one_loop or scale <= 0,  # Inner blocks find their peaks before they scale.
            BLOCK_ROWS=tiling.rows,
            BLOCK_KEYS=tiling.keys,
            BLOCK_FRONT_DIM=heads.front_block,
            BLOCK_TAIL_DIM=heads.tail_block,
            BLOCK_VALUE_DIM=heads.value_block,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            enable_fp_fusion=True,
        )
    merge_splits(out, partials, log_totals, work, gpu.multiprocessors)
    return out


def candidates(gpu: Gpu) -> dict[str, list[Callable[..., Any]]]:
    return {"paged_attention": [partial(paged_attention, gpu=gpu, tilings=x) for x in (tuned_tilings, plain_tilings)]}
