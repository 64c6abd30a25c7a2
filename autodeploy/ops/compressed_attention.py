"""Attention over the latest tokens, and over entries that each stand for a group of earlier ones."""

import torch
from torch import Tensor

from autodeploy.ops.attention import read_cache, softmax_with_sinks
from autodeploy.ops.state import Batch, PagedCache

_QUERIES_AT_ONCE = 64  # It bounds the memory of the scores.


def paged_compressed_attention(
    query: Tensor,
    cache: PagedCache,
    batch: Batch,
    scale: float,
    recent: int,
    group: int,
    sinks: Tensor | None = None,
    selected: Tensor | None = None,
) -> Tensor:
    """One softmax over a sliding window of tokens and over the compressed entries of the complete groups.

    Args:
        query: [tokens, heads * head_dim].
        cache: It has two heads, which all query heads read. The first holds the tokens' own keys and values. The
            second holds a group's entry at the position of its last token.
        batch: The layout of the step.
        scale: Multiplies the scores.
        recent: The size of the window, the token itself included.
        group: The number of tokens in a group.
        sinks: For each head, one more score, which has no value.
        selected: The result of `select_keys` for groups of this size. If given, a token reads only their entries.

    Returns:
        [tokens, heads * value_dim], in the type of `query`.
    """
    _, _, block_size, head_dim = cache.keys.shape
    starts = batch.query_starts.tolist()
    outputs = []
    sequences = zip(batch.context_lengths.tolist(), batch.block_table_starts.tolist(), strict=True)
    for index, (length, first_block) in enumerate(sequences):
        key_positions = torch.arange(length, device=query.device)
        block_ids = batch.block_table[first_block + key_positions // block_size]
        keys, values = (x.flatten(0, 1) for x in read_cache(cache, block_ids, key_positions % block_size))
        stop = starts[index + 1]
        for first in range(starts[index], stop, _QUERIES_AT_ONCE):
            rows = torch.arange(first, min(first + _QUERIES_AT_ONCE, stop), device=query.device)
            distances = (rows + length - stop).unsqueeze(1) - key_positions
            sees_token = (distances >= 0) & (distances < recent)
            sees_entry = (distances >= 0) & (key_positions % group == group - 1)
            if selected is not None:
                sees_entry &= sees_entry.new_zeros(len(rows), length + 1).scatter(1, selected[rows].long() + 1, True)[
                    :, 1:
                ]
            visible = torch.stack([sees_token, sees_entry], dim=2).flatten(1)
            scores = torch.einsum("qhd,kd->hqk", query[rows].float().unflatten(1, (-1, head_dim)), keys) * scale
            own_sinks = None if sinks is None else sinks.expand(len(query), -1)[rows]
            weights = softmax_with_sinks(scores.masked_fill(~visible, -torch.inf).unsqueeze(0), own_sinks)
            outputs.append(torch.einsum("hqk,kd->qhd", weights[0], values).flatten(1))
    return torch.cat(outputs).to(query.dtype)
