"""Rotary position embedding (RoPE), and causal attention over a paged KV cache."""

import torch
from torch import Tensor

from autodeploy.ops.state import Batch, PagedCache

_QUERIES_AT_ONCE = 64  # It bounds the memory of the scores.


class LatentCache(PagedCache):
    """The KV cache of multi-head latent attention (MLA), where each value is the front of its key.

    `values` is a view of `keys`. As int8, the front has the value's scale, and only the rest has the key's, because
    that rest can be far larger.
    """


def rope(x: Tensor, cos: Tensor, sin: Tensor, head_dim: int, interleaved: bool) -> Tensor:
    """Rotates the leading `cos.shape[1]` values of each head.

    With `interleaved`, neighbours form a pair (GPT-J style). Otherwise a pair has one value from each half (NeoX).
    """
    heads = x.unflatten(1, (-1, head_dim))
    rotary = heads[..., : cos.shape[1]]
    rest = heads[..., cos.shape[1] :]
    if interleaved:
        partners = torch.stack([-rotary[..., 1::2], rotary[..., ::2]], dim=-1).flatten(-2)
    else:
        first, second = rotary.chunk(2, dim=-1)
        partners = torch.cat([-second, first], dim=-1)
    rotated = rotary * cos[:, None] + partners * sin[:, None]
    return torch.cat([rotated.to(x.dtype), rest], dim=-1).flatten(1)


def _shared_dim(cache: PagedCache) -> int:
    """How many leading entries of each key are also its value."""
    return cache.values.shape[3] if isinstance(cache, LatentCache) else 0


def _parts(cache: PagedCache) -> list[tuple[Tensor, Tensor | None]]:
    """The part that only the keys hold, and the values, each with its scales."""
    shared = _shared_dim(cache)
    values = cache.values
    if shared:
        values = cache.keys[..., :shared]
    return [(cache.keys[..., shared:], cache.key_scales), (values, cache.value_scales)]


def read_cache(cache: PagedCache, block_ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values at these places, as float32 [position, head, dim]."""
    parts = []
    for stored, scales in _parts(cache):
        rows = stored[block_ids, :, offsets].float()
        if scales is not None:
            rows = rows * scales[block_ids, :, offsets, None]
        parts.append(rows)
    keys, values = parts
    if isinstance(cache, LatentCache):
        keys = torch.cat([values, keys], dim=-1)
    return keys, values


def write_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    cache: PagedCache,
    batch: Batch,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Stores the step's keys and values in the KV cache, and returns the queries.

    With `cos` and `sin`, it first applies `rope` to the queries and the keys. An indexer's cache has no values.
    """
    _, heads, block_size, head_dim = cache.keys.shape
    if cos is not None and sin is not None:
        query = rope(query, cos, sin, head_dim, interleaved)
        key = rope(key, cos, sin, head_dim, interleaved)
    block_ids = batch.slots // block_size
    offsets = batch.slots % block_size
    key = key.unflatten(1, (heads, -1))
    written = [key[..., _shared_dim(cache) :]]
    if value is not None:
        written.append(value.unflatten(1, (heads, -1)))
    for x, (stored, scales) in zip(written, _parts(cache), strict=False):
        if scales is not None:  # A head's largest value gets the code 127 or -127.
            largest = x.float().abs().amax(-1, keepdim=True)
            scales[block_ids, :, offsets] = largest[..., 0] / 127
            x = (x * (largest.new_tensor(127) / largest.clamp(min=1e-30))).round()
        stored[block_ids, :, offsets] = x.to(stored.dtype)
    return query


def first_visible(positions: Tensor, window: int | None, chunked: bool) -> Tensor:
    """The earliest position that each token attends to. It may be negative."""
    if window is None:
        return torch.zeros_like(positions)
    if chunked:
        return positions // window * window
    return positions - window + 1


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
) -> Tensor:
    """Causal attention of each token over its sequence's keys and values in the KV cache.

    Args:
        query: [tokens, heads * head_dim]. Consecutive query heads share a KV head.
        cache: The layer's KV cache, which already holds this step's tokens.
        batch: The layout of the step. Where it has horizons, a token also sees ahead, up to its own horizon.
        scale: Multiplies the scores.
        window: The sliding window: a token sees at most so many tokens, itself included.
        softcap: Bounds each score, as softcap * tanh(score / softcap).
        sinks: For each head, one more score, which has no value. It may have a row for each token.
        chunked: Windows start at multiples of their size.
        slopes: For each head, a factor of the distance that is taken off each score (ALiBi).
        biases: [tokens, heads * distances]. Each is added to the score of the key that lies so far back. Keys that are
            further back get none.
        selected: For each token, the only positions that it attends to, as `select_keys` gives them. Of the other
            options, it goes with `sinks` alone.
        always_causal: Ignores the horizons.

    Returns:
        [tokens, heads * value_dim], in the type of `query`.
    """
    _, heads, block_size, head_dim = cache.keys.shape
    starts = batch.query_starts.tolist()
    outputs = []
    sequences = zip(batch.context_lengths.tolist(), batch.block_table_starts.tolist(), strict=True)
    for index, (length, first_block) in enumerate(sequences):
        tokens = slice(starts[index], starts[index + 1])
        if tokens.start == tokens.stop:
            continue
        all_queries = query[tokens].float().unflatten(1, (heads, -1, head_dim))
        # Blocks before the window may have gone to other sequences.
        first_key = max(0, length - len(all_queries) - (window or length) + 1)
        key_positions = torch.arange(first_key, length, device=query.device)
        block_ids = batch.block_table[first_block + key_positions // block_size]
        keys, values = read_cache(cache, block_ids, key_positions % block_size)
        query_positions = key_positions[-len(all_queries) :]
        last_visible = batch.horizons[tokens] if len(batch.horizons) and not always_causal else query_positions
        all_rows = torch.arange(tokens.start, tokens.stop, device=query.device)
        chunks = [x.split(_QUERIES_AT_ONCE) for x in (all_queries, query_positions, last_visible, all_rows)]
        for queries, positions, last, rows in zip(*chunks, strict=True):
            scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            if slopes is not None:
                scores = scores - slopes.view(heads, -1, 1, 1) * (positions[:, None] - key_positions)
            if biases is not None:
                by_head = biases[rows].float().view(len(rows), *scores.shape[:2], -1).movedim(0, 2)
                scores = scores + bias_by_distance(by_head, positions[:, None] - key_positions)
            first = first_visible(positions, window, chunked)
            masked = (key_positions > last[:, None]) | (key_positions < first[:, None])
            if selected is not None:
                is_left_out = masked.new_ones(len(rows), length + 1).scatter(1, selected[rows].long() + 1, False)
                masked = masked | is_left_out[:, 1 + first_key :]
            own_sinks = None if sinks is None else sinks.expand(len(query), -1)[rows]
            weights = softmax_with_sinks(scores.masked_fill(masked, -torch.inf), own_sinks)
            outputs.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1))
    return torch.cat(outputs).to(query.dtype)


def bias_by_distance(biases: Tensor, distances: Tensor) -> Tensor:
    """Turns biases of [..., query, distance] into [..., query, key], for the distances of [query, key]."""
    index = distances.clamp(0, biases.shape[-1] - 1)
    return biases.gather(-1, index.expand(*biases.shape[:-1], -1)).where(index == distances, 0)


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """The attention weights for scores of [KV head, group, query, key]. Sinks of [query, head] take their share."""
    if sinks is None:
        return scores.softmax(-1)
    sink_scores = sinks.float().T.reshape(*scores.shape[:3], 1)
    return torch.cat([scores, sink_scores], dim=-1).softmax(-1)[..., :-1]
