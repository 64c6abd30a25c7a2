"""The indexer of sparse attention, which selects the keys that each token attends to."""

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.ops.attention import read_cache
from autodeploy.ops.state import Batch, PagedCache

_QUERIES_AT_ONCE = 64  # It bounds the memory of the scores.


def selection_width(count: int, group: int) -> int:
    """The most positions that a token selects: those of `count` groups, and of one that is not yet complete."""
    return (count + 1) * group - 1


def index_scores(queries: Tensor, keys: Tensor, weights: Tensor | None) -> Tensor:
    """The weighted sum over the heads of relu(query @ key), for [query, head, dim] and [key, dim]."""
    products = torch.einsum("qhd,kd->qhk", queries, keys).relu()
    if weights is not None:
        products = products * weights.unsqueeze(2)
    return products.sum(1)


def best_positions(scores: Tensor, positions: Tensor, count: int, group: int) -> Tensor:
    """Selects as `select_keys` does, from scores of [query, group of keys], for queries at these positions."""
    num_complete = (positions.unsqueeze(1) + 1) // group
    candidates = torch.arange(scores.shape[1], device=scores.device)
    order = scores.masked_fill(candidates >= num_complete, -torch.inf).argsort(dim=1, descending=True, stable=True)
    best = order[:, :count]
    members = torch.arange(group, device=scores.device)
    absent = 2**30  # It sorts last.
    chosen = torch.where(best < num_complete, best * group, absent).unsqueeze(2) + members
    chosen = functional.pad(chosen.flatten(1), (0, (count - best.shape[1]) * group), value=absent)
    selected = torch.cat([chosen, num_complete * group + members[:-1]], dim=1).sort().values
    return torch.where(selected <= positions.unsqueeze(1), selected, -1)


def select_keys(
    query: Tensor, weights: Tensor | None, cache: PagedCache, batch: Batch, count: int, group: int
) -> Tensor:
    """Selects, for each token, the earlier positions with the highest `index_scores`. A tie goes to the earlier one.

    Args:
        query: [tokens, heads * dim].
        weights: [tokens, heads]. None is all ones.
        cache: The indexer's own keys, with one head and no values. It already holds this step's tokens.
        batch: The layout of the step.
        count: How many groups are selected.
        group: So many consecutive positions are selected together, by the key of the last of them. The positions
            after a token's last complete group are always selected.

    Returns:
        [tokens, `selection_width`], in float32: the positions in ascending order, and then -1.
    """
    _, _, block_size, dim = cache.keys.shape
    starts = batch.query_starts.tolist()
    outputs = []
    sequences = zip(batch.context_lengths.tolist(), batch.block_table_starts.tolist(), strict=True)
    for index, (length, first_block) in enumerate(sequences):
        key_positions = torch.arange(length, device=query.device)[group - 1 :: group]
        block_ids = batch.block_table[first_block + key_positions // block_size]
        keys, _ = read_cache(cache, block_ids, key_positions % block_size)
        stop = starts[index + 1]
        for first in range(starts[index], stop, _QUERIES_AT_ONCE):
            tokens = torch.arange(first, min(first + _QUERIES_AT_ONCE, stop), device=query.device)
            own_weights = None if weights is None else weights[tokens].float()
            scores = index_scores(query[tokens].float().unflatten(1, (-1, dim)), keys[:, 0], own_weights)
            outputs.append(best_positions(scores, tokens + length - stop, count, group))
    return torch.cat(outputs).float()
