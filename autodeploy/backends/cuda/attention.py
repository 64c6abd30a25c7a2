"""The Triton kernel for paged attention, over any mix of prefills and decodes.

A tile's rows are the (token, query head) pairs of one sequence that share a KV head, so grouped heads read their keys
once. The grid depends on the numbers of tokens and sequences alone, never on their lengths, so it fits a CUDA graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.dense import tanh
from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.tiles import count_tiles, find_tile
from autodeploy.ops.state import Batch, PagedCache

_MAX_SPLITS = 32
_LATENT_BYTES = 2 * (576 + 512)  # A key and a value of DeepSeek-V3. With 16 rows and 32 of them, a tile takes 87 KiB.


@triton.jit
def _first_visible(positions: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    return positions // WINDOW * WINDOW if CHUNKED else tl.maximum(0, positions - WINDOW + 1)


@triton.jit(do_not_specialize=["num_sequences"])
def _attention_kernel(
    out: tl.tensor, log_totals: tl.tensor, query: tl.tensor, query_stride: tl.tensor,
    keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    sinks: tl.tensor, slopes: tl.tensor, horizons: tl.tensor,
    query_starts: tl.tensor, context_lengths: tl.tensor, page_starts: tl.tensor, pages: tl.tensor,
    num_sequences: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr, WINDOW: tl.constexpr, CHUNKED: tl.constexpr, SOFTCAP: tl.constexpr,
    ONLY_DECODES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    BLOCK_KEY_DIM: tl.constexpr, BLOCK_TAIL_DIM: tl.constexpr, BLOCK_VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile, KV head and split of the context. `out` is [token, head, split, value_dim]."""
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    sequence, first_token, count, first_row = find_tile(
        tl.program_id(0), query_starts, num_sequences, GROUP, BLOCK_ROWS, ONLY_DECODES
    )
    if first_row >= count * GROUP:
        return
    length = tl.load(context_lengths + sequence)
    pages += tl.load(page_starts + sequence)

    rows = first_row + tl.arange(0, BLOCK_ROWS)
    tokens, heads, is_row = (
        (first_token + rows // GROUP).to(tl.int64),
        kv_head * GROUP + rows % GROUP,
        rows < count * GROUP,
    )
    positions = length - count + rows // GROUP
    key_dims, value_dims = tl.arange(0, BLOCK_KEY_DIM), tl.arange(0, BLOCK_VALUE_DIM)
    sources = query + (tokens * query_stride + heads * KEY_DIM)[:, None]
    queries = tl.load(sources + key_dims[None, :], is_row[:, None] & (key_dims < KEY_DIM)[None, :], 0)
    if BLOCK_TAIL_DIM > 0:
        tail_dims = BLOCK_KEY_DIM + tl.arange(0, BLOCK_TAIL_DIM)
        query_tails = tl.load(sources + tail_dims[None, :], is_row[:, None] & (tail_dims < KEY_DIM)[None, :], 0)
    if slopes is not None:
        own_slopes = tl.load(slopes + heads).to(tl.float32)

    # The positions that any row sees, and this program's share of them.
    start, stop = length * 0, length - count + (first_row + BLOCK_ROWS - 1) // GROUP + 1
    last_visible = positions
    if horizons is not None:
        last_visible = tl.load(horizons + tokens, is_row, 0)
        stop = tl.max(last_visible) + 1
    stop = tl.minimum(stop, length)
    if WINDOW > 0:  # Pages before the window may have gone to other sequences.
        start = _first_visible(length - count + first_row // GROUP, WINDOW, CHUNKED)
    share = tl.cdiv(stop - start, splits * BLOCK_KEYS) * BLOCK_KEYS
    start += split * share
    stop = tl.minimum(stop, start + share)

    peaks, totals = tl.full([BLOCK_ROWS], -float("inf"), tl.float32), tl.zeros([BLOCK_ROWS], tl.float32)
    if sinks is not None:  # A sink is a score with no value. The first split counts it.
        peaks = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32), peaks)
        totals = tl.where(split == 0, totals + 1, totals)
    sums = tl.zeros([BLOCK_ROWS, BLOCK_VALUE_DIM], tl.float32)
    for block in range(start, stop, BLOCK_KEYS):
        seen = block + tl.arange(0, BLOCK_KEYS)
        exists = seen < stop
        page = tl.load(pages + seen // PAGE_SIZE, exists, 0).to(tl.int64)
        places = (page * KV_HEADS + kv_head) * PAGE_SIZE + seen % PAGE_SIZE
        inside = exists[None, :] & (key_dims < KEY_DIM)[:, None]
        block_keys = tl.load(keys + places[None, :] * KEY_DIM + key_dims[:, None], inside, 0).to(queries.dtype)
        scores = tl.dot(queries, block_keys, input_precision="ieee")
        if BLOCK_TAIL_DIM > 0:
            inside = exists[None, :] & (tail_dims < KEY_DIM)[:, None]
            key_tails = tl.load(keys + places[None, :] * KEY_DIM + tail_dims[:, None], inside, 0).to(queries.dtype)
            scores = tl.dot(query_tails, key_tails, scores, input_precision="ieee")
        scores *= scale
        if key_scales is not None:
            scores *= tl.load(key_scales + places, exists, 0)[None, :]
        if SOFTCAP > 0:
            scores = SOFTCAP * tanh(scores / SOFTCAP)
        if slopes is not None:
            scores -= own_slopes[:, None] * (positions[:, None] - seen[None, :])
        visible = exists[None, :] & (seen[None, :] <= last_visible[:, None])
        if WINDOW > 0:
            visible &= seen[None, :] >= _first_visible(positions, WINDOW, CHUNKED)[:, None]
        scores = tl.where(visible, scores, -float("inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        shift = tl.where(new_peaks == -float("inf"), 0, new_peaks)  # A row may have seen nothing yet.
        weights, kept = tl.exp(scores - shift[:, None]), tl.exp(peaks - shift)
        inside = exists[:, None] & (value_dims < VALUE_DIM)[None, :]
        block_values = tl.load(values + places[:, None] * VALUE_DIM + value_dims[None, :], inside, 0)
        if value_scales is not None:  # On the weights, small scales would underflow in float16.
            block_values = block_values.to(tl.float32) * tl.load(value_scales + places, exists, 0)[:, None]
        block_values = block_values.to(queries.dtype)
        sums = tl.dot(weights.to(queries.dtype), block_values, sums * kept[:, None], input_precision="ieee")
        peaks, totals = new_peaks, totals * kept + tl.sum(weights, 1)

    totals = tl.where(totals == 0, 1, totals)
    outputs = (tokens * (KV_HEADS * GROUP) + heads) * splits + split
    inside = is_row[:, None] & (value_dims < VALUE_DIM)[None, :]
    tl.store(out + outputs[:, None] * VALUE_DIM + value_dims[None, :], sums / totals[:, None], inside)
    if log_totals is not None:
        tl.store(log_totals + outputs, peaks + tl.log(totals), is_row)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_kernel(
    out: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, num_splits: tl.tensor,
    MAX_SPLITS: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each token and head. It weighs each split's result by that split's share of the softmax."""
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_VALUE_DIM)
    splits, exists = row * num_splits + tl.arange(0, MAX_SPLITS), tl.arange(0, MAX_SPLITS) < num_splits
    logs = tl.load(log_totals + splits, exists, -float("inf"))
    weights = tl.exp(logs - tl.max(logs))
    inside = exists[:, None] & (dims < VALUE_DIM)[None, :]
    parts = tl.load(partials + splits[:, None] * VALUE_DIM + dims[None, :], inside, 0)
    tl.store(out + row * VALUE_DIM + dims, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), dims < VALUE_DIM)


def _block(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _key_blocks(key_dim: int) -> tuple[int, int]:
    """Blocks are powers of two. Where two of them pad a key less than one, it has a tail: 576 is 512 and 64."""
    whole = _block(key_dim)
    tail = _block(key_dim - whole // 2)
    return (whole // 2, tail) if tail < whole // 2 else (whole, 0)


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
    multiprocessors: int,
) -> Tensor:
    (_, kv_heads, page_size, key_dim), value_dim = cache.keys.shape, cache.values.shape[3]
    tokens, sequences, heads = len(query), len(batch.context_lengths), query.shape[1] // key_dim
    group, only_decodes = heads // kv_heads, tokens == sequences
    (key_block, tail_block), value_block = _key_blocks(key_dim), _block(value_dim)
    # Blocks shrink as heads widen, to stay within the 99 KiB of shared memory that every GPU since Ampere has.
    itemsize = max(query.itemsize, cache.keys.itemsize)
    most_rows = max(16, min(64, 16384 // (max(_block(key_dim), value_block) * itemsize)))
    is_huge = (key_block + tail_block + value_block) * itemsize > _LATENT_BYTES
    rows = min(most_rows, _block(group)) if only_decodes else most_rows
    tiles, splits = count_tiles(tokens, sequences, group, rows), 1
    if only_decodes:  # Few decodes would leave most of the GPU idle, so their contexts are split.
        splits = min(_MAX_SPLITS, triton.next_power_of_2(triton.cdiv(multiprocessors, tiles * kv_heads)))
    horizons = batch.horizons if len(batch.horizons) and not only_decodes else None
    out = partials = query.new_empty(tokens, heads * value_dim)
    log_totals = None
    if splits > 1:
        partials = query.new_empty(tokens * heads * splits, value_dim, dtype=torch.float32)
        log_totals = query.new_empty(tokens * heads * splits, dtype=torch.float32)
    _attention_kernel[tiles, kv_heads, splits](
        *(partials, log_totals, query, query.stride(0), cache.keys, cache.values),
        *(cache.key_scales, cache.value_scales, sinks, slopes, horizons),
        *(batch.query_starts, batch.context_lengths, batch.page_starts, batch.pages, sequences, float(scale)),
        KV_HEADS=kv_heads,
        GROUP=group,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        PAGE_SIZE=page_size,
        WINDOW=min(window or 0, 2**30),
        CHUNKED=chunked,
        SOFTCAP=float(softcap or 0),
        ONLY_DECODES=only_decodes,
        BLOCK_ROWS=rows,
        BLOCK_KEYS=16 if is_huge else max(32, most_rows),
        BLOCK_KEY_DIM=key_block,
        BLOCK_TAIL_DIM=tail_block,
        BLOCK_VALUE_DIM=value_block,
        num_warps=8 if is_huge else 4,
        num_stages=1 if is_huge else 2,
    )
    if splits > 1:
        _merge_kernel[(tokens * heads,)](out, partials, log_totals, splits, _MAX_SPLITS, value_dim, value_block)
    return out


def candidates(gpu: Gpu) -> dict[str, list[Callable[..., Any]]]:
    return {"paged_attention": [partial(paged_attention, multiprocessors=gpu.multiprocessors)]}
