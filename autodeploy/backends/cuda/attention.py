"""The Triton kernel for paged attention, over any mix of prefills and decodes.

A tile's rows are the (token, query head) pairs of one sequence that share a KV head, so grouped heads read their keys
once. The grid depends on the numbers of tokens and sequences alone, never on their lengths, so it fits a CUDA graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.dense import tanh
from autodeploy.ops.state import Batch, PagedCache

_MAX_SPLITS = 32


@triton.jit
def _find_sequence(
    query_starts: tl.tensor, num_sequences: tl.tensor, tile: tl.tensor, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr
) -> tl.tensor:
    """Sequence s owns the tiles from query_starts[s] * GROUP // BLOCK_ROWS + s on. That leaves it enough of them."""
    low, high = tile * 0, tile * 0 + num_sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(query_starts + middle) * GROUP // BLOCK_ROWS + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit(do_not_specialize=["num_sequences"])
def _attention_kernel(
    out: tl.tensor, log_totals: tl.tensor, query: tl.tensor, query_stride: tl.tensor,
    keys: tl.tensor, values: tl.tensor, sinks: tl.tensor,
    query_starts: tl.tensor, context_lengths: tl.tensor, page_starts: tl.tensor, pages: tl.tensor,
    num_sequences: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, ONLY_DECODES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_KEY_DIM: tl.constexpr, BLOCK_VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile, KV head and split of the context. `out` is [token, head, split, value_dim]."""
    tile, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if ONLY_DECODES:
        sequence, first_token, count, first_row = tile, tile, 1, 0
    else:
        sequence = _find_sequence(query_starts, num_sequences, tile, GROUP, BLOCK_ROWS)
        first_token = tl.load(query_starts + sequence)
        count = tl.load(query_starts + sequence + 1) - first_token
        first_row = (tile - sequence - first_token * GROUP // BLOCK_ROWS) * BLOCK_ROWS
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
    sources = query + (tokens * query_stride + heads * KEY_DIM)[:, None] + key_dims[None, :]
    queries = tl.load(sources, is_row[:, None] & (key_dims < KEY_DIM)[None, :], 0)

    # The positions that any row sees, and this program's share of them.
    start, stop = length * 0, tl.minimum(length, length - count + (first_row + BLOCK_ROWS - 1) // GROUP + 1)
    if WINDOW > 0:  # Pages before the window may have gone to other sequences.
        start = tl.maximum(0, length - count + first_row // GROUP - WINDOW + 1)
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
        scores = tl.dot(queries, block_keys, input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * tanh(scores / SOFTCAP)
        distance = positions[:, None] - seen[None, :]
        visible = exists[None, :] & (distance >= 0)
        if WINDOW > 0:
            visible &= distance < WINDOW
        scores = tl.where(visible, scores, -float("inf"))
        new_peaks = tl.maximum(peaks, tl.max(scores, 1))
        shift = tl.where(new_peaks == -float("inf"), 0, new_peaks)  # A row may have seen nothing yet.
        weights, kept = tl.exp(scores - shift[:, None]), tl.exp(peaks - shift)
        inside = exists[:, None] & (value_dims < VALUE_DIM)[None, :]
        block_values = tl.load(values + places[:, None] * VALUE_DIM + value_dims[None, :], inside, 0).to(queries.dtype)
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


def paged_attention(
    query: Tensor,
    cache: PagedCache,
    batch: Batch,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    *,
    multiprocessors: int,
) -> Tensor:
    (_, kv_heads, page_size, key_dim), value_dim = cache.keys.shape, cache.values.shape[3]
    tokens, sequences, heads = len(query), len(batch.context_lengths), query.shape[1] // key_dim
    group, only_decodes = heads // kv_heads, tokens == sequences
    key_block, value_block = (max(16, triton.next_power_of_2(dim)) for dim in (key_dim, value_dim))
    # Blocks shrink as heads widen, to stay within the 99 KiB of shared memory that every GPU since Ampere has.
    head_bytes = max(key_block, value_block) * max(query.itemsize, cache.keys.itemsize)
    key_count = max(16, min(64, 16384 // head_bytes))
    if only_decodes:  # Few decodes would leave most of the GPU idle, so their contexts are split.
        rows, tiles = max(16, triton.next_power_of_2(group)), sequences
        splits = min(_MAX_SPLITS, triton.next_power_of_2(triton.cdiv(multiprocessors, sequences * kv_heads)))
    else:
        rows, tiles, splits = key_count, tokens * group // key_count + sequences, 1
    out = partials = query.new_empty(tokens, heads * value_dim)
    log_totals = None
    if splits > 1:
        partials = query.new_empty(tokens * heads * splits, value_dim, dtype=torch.float32)
        log_totals = query.new_empty(tokens * heads * splits, dtype=torch.float32)
    _attention_kernel[tiles, kv_heads, splits](
        *(partials, log_totals, query, query.stride(0), cache.keys, cache.values, sinks),
        *(batch.query_starts, batch.context_lengths, batch.page_starts, batch.pages, sequences, float(scale)),
        KV_HEADS=kv_heads,
        GROUP=group,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        PAGE_SIZE=page_size,
        WINDOW=min(window or 0, 2**30),
        SOFTCAP=float(softcap or 0),
        ONLY_DECODES=only_decodes,
        BLOCK_ROWS=rows,
        BLOCK_KEYS=key_count,
        BLOCK_KEY_DIM=key_block,
        BLOCK_VALUE_DIM=value_block,
        num_stages=2,
    )
    if splits > 1:
        _merge_kernel[(tokens * heads,)](out, partials, log_totals, splits, _MAX_SPLITS, value_dim, value_block)
    return out
