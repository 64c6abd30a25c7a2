"""The Triton kernels for sparse attention: the indexer that selects keys, and attention over a selection."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.kernels.attention_tiling import HeadShape
from autodeploy.backends.cuda.kernels.attention_work import LOWEST
from autodeploy.backends.cuda.kernels.dense import strided
from autodeploy.backends.pytorch import once_a_step
from autodeploy.ops.attention import LatentCache
from autodeploy.ops.state import Batch, PagedCache

_MAX_SCORES = 2**26  # The indexer takes as many tokens at once as so many scores allow.
_HEADS_AT_ONCE = 16  # The fewest rows of a dot.


class _Tokens(NamedTuple):
    """For each token of a step: its index in its sequence, and where that sequence's blocks start in the table."""

    positions: Tensor
    table_starts: Tensor


def _locate_tokens(batch: Batch) -> _Tokens:
    tokens = torch.arange(len(batch.token_ids), dtype=torch.int32, device=batch.token_ids.device)
    ends = batch.query_starts[1:]
    sequences = torch.searchsorted(ends, tokens, right=True)
    return _Tokens((batch.context_lengths - ends)[sequences] + tokens, batch.block_table_starts[sequences])


@triton.jit
def _load_tile(starts: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr) -> tl.tensor:
    """Loads a [row, BLOCK_DIM] tile, with zeros from DIM on and in the rows that do not exist."""
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    return tl.load(starts[:, None] + dims, exists[:, None] & (dims < DIM), 0)


@triton.jit
def _cache_rows(
    block_table: tl.tensor, positions: tl.tensor, exists: tl.tensor, kv_head: tl.tensor,
    STORED_HEADS: tl.constexpr, KV_BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    block_ids = tl.load(block_table + positions // KV_BLOCK_SIZE, exists, 0).to(tl.int64)
    return (block_ids * STORED_HEADS + kv_head) * KV_BLOCK_SIZE + positions % KV_BLOCK_SIZE


@triton.jit(do_not_specialize=["first_token"])
def _index_scores_kernel(
    ranks: tl.tensor, query: tl.tensor, query_stride: tl.tensor, weights: tl.tensor, weights_stride: tl.tensor,
    keys: tl.tensor, key_scales: tl.tensor, positions: tl.tensor, table_starts: tl.tensor, block_table: tl.tensor,
    first_token: tl.tensor,
    MAX_CANDIDATES: tl.constexpr, COUNT: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    KV_BLOCK_SIZE: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Scores the candidates of one token, as integers in the order of the scores. Several programs share a token."""
    token = first_token + tl.program_id(0).to(tl.int64)
    num_candidates = tl.minimum((tl.load(positions + token) + 1) // GROUP, MAX_CANDIDATES)
    if num_candidates <= COUNT:
        return
    block_table += tl.load(table_starts + token)
    ranks += tl.program_id(0).to(tl.int64) * MAX_CANDIDATES
    heads = tl.arange(0, BLOCK_HEADS)
    queries = _load_tile(query + token * query_stride + heads * DIM, heads < HEADS, DIM, BLOCK_DIM)
    for first in range(tl.program_id(1) * BLOCK_KEYS, num_candidates, tl.num_programs(1) * BLOCK_KEYS):
        candidates = first + tl.arange(0, BLOCK_KEYS)
        exists = candidates < num_candidates
        rows = _cache_rows(block_table, (candidates + 1) * GROUP - 1, exists, 0, 1, KV_BLOCK_SIZE)
        tile = _load_tile(keys + rows * DIM, exists, DIM, BLOCK_DIM).to(queries.dtype)
        products = tl.maximum(tl.dot(queries, tl.trans(tile), input_precision="ieee"), 0)
        if weights is not None:
            products *= tl.load(weights + token * weights_stride + heads, heads < HEADS, 0).to(tl.float32)[:, None]
        scores = tl.sum(products, 0)
        if key_scales is not None:
            scores *= tl.load(key_scales + rows, exists, 0)
        magnitudes = tl.abs(scores).to(tl.int32, bitcast=True)
        tl.store(ranks + candidates, tl.where(scores < 0, -magnitudes, magnitudes), exists)


@triton.jit(do_not_specialize=["first_token"])
def _select_kernel(
    out: tl.tensor, ranks: tl.tensor, positions: tl.tensor, first_token: tl.tensor,
    MAX_CANDIDATES: tl.constexpr, COUNT: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the selection of one token. It finds the lowest selected score by a radix select, four bits at a time."""
    token = first_token + tl.program_id(0).to(tl.int64)
    out += token * WIDTH
    ranks += tl.program_id(0).to(tl.int64) * MAX_CANDIDATES
    position = tl.load(positions + token)
    num_candidates = tl.minimum((position + 1) // GROUP, MAX_CANDIDATES)
    lanes = tl.arange(0, BLOCK)
    written = tl.zeros([], tl.int32)
    rest = tl.zeros([], tl.int32)  # The positions from here on are all selected.
    if num_candidates > COUNT:
        digits = tl.arange(0, 16)
        lowest = tl.full([], -(2**31), tl.int64)
        num_above = tl.zeros([], tl.int32)
        for shift in range(28, -1, -4):
            bounds = (lowest + (digits.to(tl.int64) << shift)).to(tl.int32)
            reaching = tl.zeros([16], tl.int32)
            for first in range(0, num_candidates, BLOCK):
                exists = first + lanes < num_candidates
                own = tl.load(ranks + first + lanes, exists, 0)
                reaching += tl.sum(((own[None, :] >= bounds[:, None]) & exists[None, :]).to(tl.int32), 1)
            digit = tl.max(tl.where(reaching >= COUNT, digits, 0))
            num_above = tl.maximum(num_above, tl.max(tl.where(reaching < COUNT, reaching, 0)))
            lowest += digit.to(tl.int64) << shift
        ties_left = COUNT - num_above
        for first in range(0, num_candidates, BLOCK):
            exists = first + lanes < num_candidates
            own = tl.load(ranks + first + lanes, exists, 0)
            ties = (exists & (own == lowest)).to(tl.int32)
            is_taken = (exists & (own > lowest)) | ((ties != 0) & (tl.cumsum(ties) <= ties_left))
            places = written + (tl.cumsum(is_taken.to(tl.int32)) - 1) * GROUP
            for member in range(GROUP):
                tl.store(out + places + member, ((first + lanes) * GROUP + member).to(tl.float32), is_taken)
            written += tl.sum(is_taken.to(tl.int32)) * GROUP
            ties_left -= tl.sum(ties)
        rest = num_candidates * GROUP
    for first in range(written, WIDTH, BLOCK):
        following = rest + first - written + lanes
        tl.store(
            out + first + lanes, tl.where(following <= position, following, -1).to(tl.float32), first + lanes < WIDTH
        )


def select_keys(
    query: Tensor,
    weights: Tensor | None,
    cache: PagedCache,
    batch: Batch,
    count: int,
    group: int,
    *,
    gpu: Gpu,
    max_seq_len: int,
) -> Tensor:
    """Launches the indexer, for contexts of up to `max_seq_len`. The other arguments are those of the op."""
    _, _, block_size, dim = cache.keys.shape
    heads = query.shape[1] // dim
    tokens = once_a_step(_locate_tokens, batch)
    width = (count + 1) * group - 1
    out = query.new_empty(len(query), width, dtype=torch.float32)
    max_candidates = triton.cdiv(max_seq_len, group)
    sizes = {"MAX_CANDIDATES": max_candidates, "COUNT": count, "GROUP": group}
    ranks = query.new_empty(min(len(query), max(1, _MAX_SCORES // max_candidates)), max_candidates, dtype=torch.int32)
    keys_at_once = 128 // query.itemsize
    for first in range(0, len(query), len(ranks)):
        num_tokens = min(len(ranks), len(query) - first)
        splits = min(triton.cdiv(4 * gpu.multiprocessors, num_tokens), triton.cdiv(max_candidates, 4 * keys_at_once))
        _index_scores_kernel[num_tokens, splits](
            ranks, *strided(query, weights), cache.keys, cache.key_scales, *tokens, batch.block_table, first,
            **sizes,
            HEADS=heads,
            DIM=dim,
            KV_BLOCK_SIZE=block_size,
            BLOCK_HEADS=max(_HEADS_AT_ONCE, triton.next_power_of_2(heads)),
            BLOCK_DIM=max(16, triton.next_power_of_2(dim)),
            BLOCK_KEYS=keys_at_once,
            num_stages=2,
        )  # fmt: skip
        _select_kernel[(num_tokens,)](
            out, ranks, tokens.positions, first, **sizes, WIDTH=width, BLOCK=1024, num_warps=8
        )
    return out


@triton.jit
def _sparse_attention_kernel(
    out: tl.tensor, query: tl.tensor, query_stride: tl.tensor, selected: tl.tensor, selected_stride: tl.tensor,
    sinks: tl.tensor, sinks_stride: tl.tensor,
    keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor,
    positions: tl.tensor, table_starts: tl.tensor, block_table: tl.tensor, scale: tl.tensor,
    WIDTH: tl.constexpr, RECENT: tl.constexpr, COMPRESSION: tl.constexpr,
    STORED_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    FRONT_DIM: tl.constexpr, KV_BLOCK_SIZE: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    BLOCK_FRONT_DIM: tl.constexpr, BLOCK_TAIL_DIM: tl.constexpr, BLOCK_VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Flash attention over the selected keys, with one program for each token, KV head and tile of its query heads.

    A key is loaded as its front and its tail (see `HeadShape`). If `values` is None, the values are the fronts. With a
    RECENT above 0, it is `paged_compressed_attention`, whose groups have COMPRESSION tokens.
    """
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    members = tl.program_id(2) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    is_head = members < GROUP
    heads = kv_head * GROUP + members
    block_table += tl.load(table_starts + token)
    position = tl.load(positions + token)
    sources = query + token * query_stride + heads * KEY_DIM
    queries = _load_tile(sources, is_head, FRONT_DIM, BLOCK_FRONT_DIM)
    if BLOCK_TAIL_DIM > 0:
        query_tails = _load_tile(sources + FRONT_DIM, is_head, KEY_DIM - FRONT_DIM, BLOCK_TAIL_DIM)

    max_scores = tl.full([BLOCK_HEADS], LOWEST, tl.float32)
    totals = tl.zeros([BLOCK_HEADS], tl.float32)
    if sinks is not None:
        max_scores = tl.maximum(max_scores, tl.load(sinks + token * sinks_stride + heads, is_head, 0).to(tl.float32))
        totals += 1
    sums = tl.zeros([BLOCK_HEADS, BLOCK_VALUE_DIM], tl.float32)
    num_selected = position + 1 if selected is None else tl.minimum(position + 1, WIDTH)
    for first in range(-RECENT, num_selected // COMPRESSION, BLOCK_KEYS):  # The window comes before entry 0.
        entries = first + tl.arange(0, BLOCK_KEYS)
        key_positions = (entries + 1) * COMPRESSION - 1
        if selected is not None:
            is_entry = (entries >= 0) & (key_positions < WIDTH)
            key_positions = tl.load(selected + token * selected_stride + key_positions, is_entry, -1).to(tl.int32)
        key_heads = kv_head
        if RECENT > 0:
            key_positions = tl.where(entries < 0, position + 1 + entries, key_positions)
            key_heads = (entries >= 0).to(tl.int32)
        exists = (key_positions >= 0) & (key_positions <= position)
        rows = _cache_rows(block_table, tl.maximum(key_positions, 0), exists, key_heads, STORED_HEADS, KV_BLOCK_SIZE)
        key_scale = 1.0
        value_scale = 1.0
        if key_scales is not None:
            key_scale = tl.load(key_scales + rows, exists, 0)[None, :]
            value_scale = tl.load(value_scales + rows, exists, 0)[None, :]

        fronts = _load_tile(keys + rows * KEY_DIM, exists, FRONT_DIM, BLOCK_FRONT_DIM).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(fronts), input_precision="ieee")
        scores *= value_scale if values is None else key_scale
        if BLOCK_TAIL_DIM > 0:
            tails = _load_tile(keys + rows * KEY_DIM + FRONT_DIM, exists, KEY_DIM - FRONT_DIM, BLOCK_TAIL_DIM)
            scores += tl.dot(query_tails, tl.trans(tails.to(queries.dtype)), input_precision="ieee") * key_scale
        scores = tl.where(exists[None, :], scores * scale, -float("inf"))
        new_max_scores = tl.maximum(max_scores, tl.max(scores, 1))
        weights = tl.exp(scores - new_max_scores[:, None])
        rescale = tl.exp(max_scores - new_max_scores)
        max_scores = new_max_scores
        totals = totals * rescale + tl.sum(weights, 1)

        if values is None:
            tile_values = fronts
        else:
            tile_values = _load_tile(values + rows * VALUE_DIM, exists, VALUE_DIM, BLOCK_VALUE_DIM).to(queries.dtype)
        if key_scales is not None:  # As the largest value, which unlike the scale does not underflow in float16.
            weights *= value_scale * 127
        sums = tl.dot(weights.to(queries.dtype), tile_values, sums * rescale[:, None], input_precision="ieee")

    sums *= (1 / (totals if key_scales is None else totals * 127))[:, None]
    dims = tl.arange(0, BLOCK_VALUE_DIM)[None, :]
    targets = (token * tl.num_programs(1) * GROUP + heads)[:, None] * VALUE_DIM + dims
    tl.store(out + targets, sums, is_head[:, None] & (dims < VALUE_DIM))


def sparse_attention(
    query: Tensor,
    cache: PagedCache,
    batch: Batch,
    scale: float,
    recent: int = 0,
    group: int = 1,
    sinks: Tensor | None = None,
    selected: Tensor | None = None,
) -> Tensor:
    """Launches `paged_compressed_attention`, or without `recent` a `paged_attention` over a selection."""
    _, kv_heads, block_size, key_dim = cache.keys.shape
    num_sets = 1 if recent else kv_heads  # Of query heads that read the same keys.
    shape = (query.shape[1] // key_dim // num_sets, key_dim, cache.values.shape[3])
    heads = HeadShape(*shape, isinstance(cache, LatentCache), query.dtype, cache.keys.dtype)
    if sinks is not None:
        sinks = sinks.expand(len(query), -1)
    out = query.new_empty(len(query), num_sets * heads.group * heads.value_dim)
    values = None if heads.is_latent else cache.values
    _sparse_attention_kernel[len(query), num_sets, triton.cdiv(heads.group, _HEADS_AT_ONCE)](
        out, *strided(query, selected, sinks), cache.keys, values, cache.key_scales, cache.value_scales,
        *once_a_step(_locate_tokens, batch), batch.block_table, float(scale),
        WIDTH=0 if selected is None else selected.shape[1],
        RECENT=recent,
        COMPRESSION=group,
        STORED_HEADS=cache.stored_heads,
        KV_HEADS=kv_heads,
        GROUP=heads.group,
        KEY_DIM=heads.key_dim,
        VALUE_DIM=heads.value_dim,
        FRONT_DIM=heads.front_dim,
        KV_BLOCK_SIZE=block_size,
        BLOCK_HEADS=_HEADS_AT_ONCE,
        BLOCK_KEYS=64 // query.itemsize,
        BLOCK_FRONT_DIM=heads.padded_front_dim,
        BLOCK_TAIL_DIM=heads.padded_tail_dim,
        BLOCK_VALUE_DIM=heads.padded_value_dim,
        num_warps=8,
        num_stages=1,
    )  # fmt: skip
    return out
