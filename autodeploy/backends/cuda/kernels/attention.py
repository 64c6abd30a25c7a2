"""The Triton kernel for paged attention, over any mix of prompts and decodes.

A tile's rows are the (token, query head) pairs of one sequence that share a KV head, so grouped heads read their keys
once. The kernel is launched with tiles of few rows for decodes, and again with tiles of many rows if the step may hold
prompts.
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
from autodeploy.backends.cuda.kernels.dense import strided
from autodeploy.backends.cuda.kernels.sparse_attention import select_keys, sparse_attention
from autodeploy.backends.pytorch import once_a_step
from autodeploy.ops.attention import LatentCache
from autodeploy.ops.state import Batch, PagedCache

_LOG2_E = tl.constexpr(math.log2(math.e))  # The softmax is taken in powers of two, which are one instruction.
_NO_WINDOW = 2**30


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Computes tanh with no division, which would take more instructions than all the rest."""
    root = tl.rsqrt(1 + tl.exp2(x * (2 * _LOG2_E)))
    return 1 - 2 * root * root


@triton.jit
def _first_visible(positions: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    """The first position that a query at each of `positions` sees, in a sliding window or in chunked attention."""
    return positions // WINDOW * WINDOW if CHUNKED else tl.maximum(0, positions - WINDOW + 1)


@triton.jit
def _load_rows(starts: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tensor:
    """Loads a [row, BLOCK_DIM] tile, with zeros from DIM on. If `exists` is None, all rows exist."""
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
    """Reads the ids of the KV blocks that hold the key tile at `position`.

    The result has one scalar for each run of RUN keys. A run lies within one block.
    """
    block_ids = ()  # type: tl.tuple
    for offset in tl.static_range(0, BLOCK_KEYS, RUN):
        block_ids += (
            tl.load(block_table + (position + offset).to(tl.uint32) // KV_BLOCK_SIZE, position + offset < stop, 0),
        )
    return block_ids


@triton.jit
def _find_cache_rows(
    block_ids: tl.tuple, position: tl.tensor, kv_head: tl.tensor,
    STORED_HEADS: tl.constexpr, KV_BLOCK_SIZE: tl.constexpr, BLOCK_KEYS: tl.constexpr, RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The row of the KV cache for each key of the key tile at `position`."""
    lanes = tl.arange(0, BLOCK_KEYS)
    cache_rows = tl.zeros([BLOCK_KEYS], tl.int64)
    for run in tl.static_range(BLOCK_KEYS // RUN):
        first = (block_ids[run].to(tl.int64) * STORED_HEADS + kv_head) * KV_BLOCK_SIZE
        first += (position + run * RUN).to(tl.uint32) % KV_BLOCK_SIZE
        cache_rows = tl.where(lanes // RUN == run, first, cache_rows)
    return cache_rows + lanes % RUN


@triton.jit(do_not_specialize=["has_horizons"])
def _attention_kernel(
    out: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, query: tl.tensor, query_stride: tl.tensor,
    keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    sinks: tl.tensor, sinks_stride: tl.tensor, biases: tl.tensor, biases_stride: tl.tensor,
    slopes: tl.tensor, items: tl.tensor, block_table: tl.tensor,
    horizons: tl.tensor, has_horizons: tl.tensor, scale: tl.tensor,
    STORED_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    FRONT_DIM: tl.constexpr, KV_BLOCK_SIZE: tl.constexpr, RUN: tl.constexpr,
    WINDOW: tl.constexpr, CHUNKED: tl.constexpr, SOFTCAP: tl.constexpr, NUM_BIASES: tl.constexpr,
    ONE_LOOP: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    BLOCK_FRONT_DIM: tl.constexpr, BLOCK_TAIL_DIM: tl.constexpr, BLOCK_VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Flash attention over the paged KV cache, with one program for each work item and KV head.

    A program holds one tile of query rows, and loops over tiles of BLOCK_KEYS keys with an online softmax. A key is
    loaded in two parts, its front and its tail (see `HeadShape`). If `values` is None, the values are the fronts of the
    keys, as in multi-head latent attention (MLA).
    """
    kv_head = tl.program_id(0) % KV_HEADS
    query_length, first_token, context_length, table_start, first_row, split, splits, slot = read_item(
        items, tl.program_id(0) // KV_HEADS
    )
    if query_length == 0:
        return
    block_table += table_start

    rows = tl.minimum(first_row + tl.arange(0, BLOCK_ROWS), query_length * GROUP - 1)  # Spare rows repeat the last one.
    tokens = (first_token + rows // GROUP).to(tl.int64)
    heads = kv_head * GROUP + rows % GROUP
    positions = context_length - query_length + rows // GROUP
    sources = query + tokens * query_stride + heads * KEY_DIM
    queries = _load_rows(sources, None, FRONT_DIM, BLOCK_FRONT_DIM)
    if BLOCK_TAIL_DIM > 0:
        query_tails = _load_rows(sources + FRONT_DIM, None, KEY_DIM - FRONT_DIM, BLOCK_TAIL_DIM)
    if slopes is not None:
        head_slopes = tl.load(slopes + heads).to(tl.float32)

    # Some row sees the positions from `start` to `stop`. Blocks before them may have gone to other sequences.
    last_visible = positions
    if has_horizons != 0:
        last_visible = tl.minimum(tl.load(horizons + tokens), context_length - 1)
    start = 0
    stop = tl.max(last_visible) + 1
    latest_start = 0
    if WINDOW > 0:
        first_visible = _first_visible(positions, WINDOW, CHUNKED)
        start = tl.min(first_visible)
        latest_start = tl.max(first_visible)
    # This program's share of their key tiles. Every row sees all keys of an inner tile, which thus needs no mask.
    num_key_tiles = tl.cdiv(stop, BLOCK_KEYS) - start // BLOCK_KEYS
    first_tile = start // BLOCK_KEYS + num_key_tiles * split // splits
    end_tile = start // BLOCK_KEYS + num_key_tiles * (split + 1) // splits
    first_inner = tl.maximum(first_tile, (latest_start + BLOCK_KEYS - 1) // BLOCK_KEYS)
    end_inner = tl.maximum(first_inner, tl.minimum(end_tile, (tl.min(last_visible) + 1) // BLOCK_KEYS))

    max_scores = tl.full([BLOCK_ROWS], LOWEST, tl.float32)
    totals = tl.zeros([BLOCK_ROWS], tl.float32)
    if sinks is not None:  # A sink is a score with no value. The first split counts it.
        sink_scores = tl.load(sinks + tokens * sinks_stride + heads).to(tl.float32) * _LOG2_E
        max_scores = tl.where(split == 0, tl.maximum(sink_scores, max_scores), max_scores)
        totals = tl.where(split == 0, totals + 1, totals)
    sums = tl.zeros([BLOCK_ROWS, BLOCK_VALUE_DIM], tl.float32)
    # The first loop takes the inner key tiles, and the second all that are left.
    num_inner = 0 if ONE_LOOP else end_inner - first_inner
    for masked in tl.static_range(1 if ONE_LOOP else 0, 2):
        key_tile = tl.where(first_tile == first_inner, first_tile + num_inner, first_tile) if masked else first_inner
        block_ids = _look_up_blocks(block_table, key_tile * BLOCK_KEYS, stop, KV_BLOCK_SIZE, BLOCK_KEYS, RUN)
        for _ in range(end_tile - first_tile - num_inner if masked else num_inner):
            cache_rows = _find_cache_rows(
                block_ids, key_tile * BLOCK_KEYS, kv_head, STORED_HEADS, KV_BLOCK_SIZE, BLOCK_KEYS, RUN
            )
            key_positions = key_tile * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
            is_edge = (key_tile < first_inner) | (key_tile >= end_inner)
            exists = (key_positions >= start) & (key_positions < stop) if masked else None
            # Block ids are read one key tile ahead. Else the copies of keys would wait for them, and not be pipelined.
            key_tile += 1
            if masked:
                key_tile = tl.where(key_tile == first_inner, key_tile + num_inner, key_tile)
            block_ids = _look_up_blocks(block_table, key_tile * BLOCK_KEYS, stop, KV_BLOCK_SIZE, BLOCK_KEYS, RUN)

            fronts = _load_rows(keys + cache_rows * KEY_DIM, exists, FRONT_DIM, BLOCK_FRONT_DIM).to(queries.dtype)
            if BLOCK_TAIL_DIM > 0:
                tails = _load_rows(keys + cache_rows * KEY_DIM + FRONT_DIM, exists, KEY_DIM - FRONT_DIM, BLOCK_TAIL_DIM)
                tails = tl.trans(tails.to(queries.dtype))
            key_scale = 1.0
            value_scale = 1.0
            if key_scales is not None:
                key_scale = tl.load(key_scales + cache_rows, exists, 0 if masked else None)[None, :]
                value_scale = tl.load(value_scales + cache_rows, exists, 0 if masked else None)[None, :]

            # The true scores are `scores * factor`. The factor is fused with subtracting the maximum.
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
                scores = scores * factor - head_slopes[:, None] * (positions[:, None] - key_positions[None, :])
                factor = 1.0
            if biases is not None:
                scores *= factor
                factor = 1.0
                if tl.min(positions) - tl.max(key_positions) < NUM_BIASES:
                    distances = positions[:, None] - key_positions[None, :]
                    own_biases = (biases + tokens * biases_stride + heads * NUM_BIASES)[:, None] + distances
                    scores += tl.load(own_biases, (distances >= 0) & (distances < NUM_BIASES), 0).to(tl.float32)
            factor *= _LOG2_E
            if masked:
                scores = scores * factor
                factor = 1.0
                # Triton gives each warp whole rows of a dot that feeds a dot, so 8 warps would compute 64 rows twice.
                # It does not look through this branch, which thus lets them divide the keys.
                if is_edge if ONE_LOOP else True:
                    visible = key_positions[None, :] <= last_visible[:, None]
                    if WINDOW > 0:
                        visible &= key_positions[None, :] >= first_visible[:, None]
                    scores = tl.where(visible, scores, -float("inf"))
            new_max_scores = tl.maximum(max_scores, tl.max(scores, 1) * factor)
            weights = tl.exp2(scores * factor - new_max_scores[:, None])
            rescale = tl.exp2(max_scores - new_max_scores)
            max_scores = new_max_scores
            totals = totals * rescale + tl.sum(weights, 1)

            if values is None:
                tile_values = fronts
            else:
                tile_values = _load_rows(values + cache_rows * VALUE_DIM, exists, VALUE_DIM, BLOCK_VALUE_DIM)
            if key_scales is not None:  # As the largest value, which unlike the scale does not underflow in float16.
                weights *= value_scale * 127
            weights = weights.to(queries.dtype)
            tile_values = tile_values.to(queries.dtype)
            sums = tl.dot(weights, tile_values, sums * rescale[:, None], input_precision="ieee")

    totals = tl.where(totals == 0, 1, totals)  # A row may see nothing of a split.
    sums *= (1 / (totals if key_scales is None else totals * 127))[:, None]
    # The rows are computed again, since keeping them through the loop would spill registers.
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    dims = tl.arange(0, BLOCK_VALUE_DIM)[None, :]
    heads = kv_head * GROUP + rows % GROUP
    is_row = rows < query_length * GROUP
    inside = is_row[:, None] & (dims < VALUE_DIM)
    if splits == 1:
        targets = (first_token + rows // GROUP) * (KV_HEADS * GROUP) + heads
        tl.store(out + targets.to(tl.int64)[:, None] * VALUE_DIM + dims, sums, inside)
    else:
        targets = (slot + rows // GROUP * splits + split) * (KV_HEADS * GROUP) + heads
        tl.store(partials + targets[:, None] * VALUE_DIM + dims, sums, inside)
        tl.store(log_totals + targets, max_scores + tl.log2(totals), is_row)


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
    biases: Tensor | None = None,
    selected: Tensor | None = None,
    always_causal: bool = False,
    *,
    gpu: Gpu,
    tilings: Callable[[HeadShape, Gpu], tuple[Tiling, Tiling]],
) -> Tensor:
    """Launches attention for a step: once for each tiling, and then once to merge the contexts that were split.

    `tilings` chooses the tile sizes. The other arguments are those of the op.
    """
    if selected is not None:
        return sparse_attention(query, cache, batch, scale, sinks=sinks, selected=selected)
    _, kv_heads, block_size, key_dim = cache.keys.shape
    value_dim = cache.values.shape[3]
    num_tokens = len(query)
    group = query.shape[1] // key_dim // kv_heads
    is_latent = isinstance(cache, LatentCache)
    heads = HeadShape(group, key_dim, value_dim, is_latent, query.dtype, cache.keys.dtype)
    if sinks is not None:
        sinks = sinks.expand(num_tokens, -1)
    window_size = min(window or _NO_WINDOW, _NO_WINDOW)
    work = once_a_step(build_work_list, batch, num_tokens, tilings(heads, gpu), kv_heads, group, window_size)

    out = query.new_empty(num_tokens, kv_heads * group * value_dim)
    partials = query.new_empty(work.slots, kv_heads * group, value_dim, dtype=torch.float32)
    log_totals = query.new_empty(work.slots, kv_heads * group, dtype=torch.float32)
    values = None if is_latent else cache.values
    # Horizons are a run-time flag, and not a variant of the kernel that the first image would have to compile.
    # Without them, the kernel gets another int32 tensor, which it does not read.
    has_horizons = len(batch.horizons) > 0 and not always_causal
    horizons = batch.horizons if has_horizons else batch.slots
    for tiling, items in work.items.items():
        _attention_kernel[(len(items) * kv_heads,)](
            out, partials, log_totals, query, query.stride(0), cache.keys, values,
            cache.key_scales, cache.value_scales, *strided(sinks, biases), slopes, items, batch.block_table,
            horizons, int(has_horizons), float(scale),
            STORED_HEADS=cache.stored_heads,
            KV_HEADS=kv_heads,
            GROUP=group,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            FRONT_DIM=heads.front_dim,
            KV_BLOCK_SIZE=block_size,
            RUN=math.gcd(block_size, tiling.keys),
            WINDOW=window_size if window else 0,
            CHUNKED=chunked,
            SOFTCAP=float(softcap or 0),
            NUM_BIASES=0 if biases is None else biases.shape[1] // (kv_heads * group),
            ONE_LOOP=tiling.one_loop or scale <= 0,  # Inner tiles take the maximum before they scale.
            BLOCK_ROWS=tiling.rows,
            BLOCK_KEYS=tiling.keys,
            BLOCK_FRONT_DIM=heads.padded_front_dim,
            BLOCK_TAIL_DIM=heads.padded_tail_dim,
            BLOCK_VALUE_DIM=heads.padded_value_dim,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            enable_fp_fusion=True,
        )  # fmt: skip
    merge_splits(out, partials, log_totals, work, gpu.multiprocessors)
    return out


def candidates(gpu: Gpu, max_seq_len: int = 0) -> dict[str, list[Callable[..., Any]]]:
    """The launchers of attention and of its indexer, the tuned one first. Only the indexer needs `max_seq_len`."""
    tuned = partial(paged_attention, gpu=gpu, tilings=tuned_tilings)
    plain = partial(paged_attention, gpu=gpu, tilings=plain_tilings)
    return {
        "paged_attention": [tuned, plain],
        "paged_compressed_attention": [sparse_attention],
        "select_keys": [partial(select_keys, gpu=gpu, max_seq_len=max_seq_len)],
    }
