"""Rotary position embedding, and causal attention over a paged cache."""

import torch
from torch import Tensor

from autodeploy.ops.state import Batch, PagedCache

_QUERIES_AT_ONCE = 64  # It bounds the memory of the scores.


class LatentCache(PagedCache):
    """Each value is the front of its key, and `values` is a view of `keys`.

    As int8, the front has the value's scale, and only the rest has the key's. That rest can be far larger.
    """


def rope(x: Tensor, cos: Tensor, sin: Tensor, head_dim: int, interleaved: bool) -> Tensor:
    """Turns the leading `cos.shape[1]` values of each head, in pairs of neighbours or of one from each half."""
    heads = x.unflatten(1, (-1, head_dim))
    turning = heads[..., : cos.shape[1]]
    rest = heads[..., cos.shape[1] :]
    if interleaved:
        partners = torch.stack([-turning[..., 1::2], turning[..., ::2]], dim=-1).flatten(-2)
    else:
        first, second = turning.chunk(2, dim=-1)
        partners = torch.cat([-second, first], dim=-1)
    turned = turning * cos[:, None] + partners * sin[:, None]
    return torch.cat([turned.to(x.dtype), rest], dim=-1).flatten(1)


def _shared_dim(cache: PagedCache) -> int:
    return cache.values.shape[3] if isinstance(cache, LatentCache) else 0


def _parts(cache: PagedCache) -> list[tuple[Tensor, Tensor | None]]:
    """What only the keys hold, and the values, each with its scales."""
    shared = _shared_dim(cache)
    values = cache.keys[..., :shared] if shared else cache.values
    return [(cache.keys[..., shared:], cache.key_scales), (values, cache.value_scales)]


def _read(stored: Tensor, scales: Tensor | None, block_table: Tensor, offsets: Tensor) -> Tensor:
    rows = stored[block_table, :, offsets].float()
    return rows if scales is None else rows * scales[block_table, :, offsets, None]


def write_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: PagedCache,
    batch: Batch,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Stores the step's keys and values, and returns the queries. With `cos` and `sin`, turns queries and keys."""
    _, heads, block_size, head_dim = cache.keys.shape
    if cos is not None and sin is not None:
        query, key = (rope(x, cos, sin, head_dim, interleaved) for x in (query, key))
    block_table = batch.slots // block_size
    offsets = batch.slots % block_size
    key = key.unflatten(1, (heads, -1))
    value = value.unflatten(1, (heads, -1))
    for x, (stored, scales) in zip((key[..., _shared_dim(cache) :], value), _parts(cache), strict=True):
        if scales is not None:  # A head's largest value gets the code 127 or -127.
            largest = x.float().abs().amax(-1, keepdim=True)
            scales[block_table, :, offsets] = largest[..., 0] / 127
            x = (x * (largest.new_tensor(127) / largest.clamp(min=1e-30))).round()
        stored[block_table, :, offsets] = x.to(stored.dtype)
    return query


def first_visible(positions: Tensor, window: int | None, chunked: bool) -> Tensor:
    if window is None:
        return torch.zeros_like(positions)
    return positions // window * window if chunked else positions - window + 1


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
) -> Tensor:
    """Each token attends to itself and to what precedes it in its sequence: `window` tokens in all, at the most.

    When `chunked`, windows start at multiples of their size. Where the step has horizons, a token also sees ahead up to
    its own. Consecutive query heads share a KV head. A head's sink is one more score, which has no value. Its slope,
    times the distance, is taken off each score (ALiBi).
    """
    _, heads, block_size, head_dim = cache.keys.shape
    starts = batch.query_starts.tolist()
    outputs = []
    for index, (length, first_block) in enumerate(
        zip(batch.context_lengths.tolist(), batch.block_table_starts.tolist(), strict=True)
    ):
        tokens = slice(starts[index], starts[index + 1])
        if tokens.start == tokens.stop:
            continue
        own = query[tokens].float().unflatten(1, (heads, -1, head_dim))
        # Blocks before the window may have gone to other sequences.
        seen = torch.arange(max(0, length - len(own) - (window or length) + 1), length, device=query.device)
        block_table = batch.block_table[first_block + seen // block_size]
        offsets = seen % block_size
        keys, values = (_read(stored, scales, block_table, offsets) for stored, scales in _parts(cache))
        if isinstance(cache, LatentCache):
            keys = torch.cat([values, keys], dim=-1)
        last = batch.horizons[tokens] if len(batch.horizons) else seen[-len(own) :]
        for queries, positions, horizons in zip(
            *(x.split(_QUERIES_AT_ONCE) for x in (own, seen[-len(own) :], last)), strict=True
        ):
            scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * scale
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            if slopes is not None:
                scores = scores - slopes.view(heads, -1, 1, 1) * (positions[:, None] - seen)
            hidden = (seen > horizons[:, None]) | (seen < first_visible(positions, window, chunked)[:, None])
            scores = scores.masked_fill(hidden, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks.float().view(heads, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
            outputs.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(seen)], values).flatten(1))
    return torch.cat(outputs).to(query.dtype)
