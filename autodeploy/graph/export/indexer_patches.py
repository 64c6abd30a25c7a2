"""Replacements for the functions that the sparse attentions of transformers share by name and signature.

A trace has one sequence with no padding, so their masks say nothing. Where keys are compressed in groups, every token
gets the key of the group that it would complete, and the indexer reads those of the tokens that do complete one.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autodeploy.errors import DeploymentError
from autodeploy.graph.export.markers import marker
from autodeploy.graph.export.recurrent_patches import delayed, depthwise_conv
from autodeploy.graph.state_functions import swapped
from autodeploy.ops.indexer import best_positions, selection_width

_select = marker(  # Scores are [batch, query, key]. Unlike the model's indices, the result is in floats.
    "select_keys(Tensor scores, int count, int group)",
    lambda scores, count, group: (*scores.shape[:2], selection_width(count, group)),
)
_selection_mask = marker("selection_mask(Tensor indices)", lambda indices: (*indices.shape[:2], indices.shape[1]))
_UNKNOWN = "its indexer selects keys in a way that paged attention lacks"


def _keys(keys: Tensor, *_: Any, **__: Any) -> Tensor:
    return keys


def _groups(states: Tensor, attention_mask: Tensor, group_size: int, **_: Any) -> tuple[Tensor, None]:
    return torch.stack([delayed(states, distance) for distance in reversed(range(group_size))], dim=2), None


def _compress(
    kv: Tensor, gate: Tensor, position_bias: Tensor, attention_mask: Tensor, overlap_groups: int = 0, **_: Any
) -> tuple[Tensor, Tensor, None, None]:
    """Averages each column over a group, weighted by the softmax of its gates: a quotient of two convolutions.

    With an overlap, the first half of the columns is taken from the group before, and is averaged with the second.
    """
    group = len(position_bias)
    weights = gate.exp()
    taps = position_bias.exp()
    if overlap_groups:
        earlier, own = taps.chunk(2, dim=1)
        taps = torch.cat([functional.pad(earlier, (0, 0, 0, group)), functional.pad(own, (0, 0, group, 0))], dim=1)
    sums, totals = (
        depthwise_conv(x, taps).unflatten(2, (1 + overlap_groups, -1)).sum(2) for x in (kv * weights, weights)
    )
    first_positions = torch.arange(kv.shape[1]).unsqueeze(0) - (group - 1)
    return sums / totals, first_positions, None, None


def _select_tokens(scores: Tensor, attention_mask: Tensor, budget: int, **_: Any) -> Tensor:
    return _select(scores, budget, 1)


def _select_groups(scores: Tensor, attention_mask: Tensor, budget: int, group_size: int = 1, **options: Any) -> Tensor:
    if not options.get("include_tail", True) or options.get("return_groups"):
        raise DeploymentError(_UNKNOWN)
    return _select(scores, budget // group_size, group_size)


def _select_entries(scores: Tensor, attention_mask: Tensor, budget: int, group_size: int, **_: Any) -> Tensor:
    return _select(scores, budget, group_size)


def _entry_mask(topk_indices: Tensor, kv_length: int) -> Tensor:
    return _selection_mask(_mask(None, topk_indices)) > 0


def _mask(config: Any, topk_indices: Tensor, **_: Any) -> Tensor:
    """Passes the selection on in place of a mask."""
    if not topk_indices.is_floating_point():
        raise DeploymentError(_UNKNOWN)
    return topk_indices


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "prepare_indexer_keys": _keys,
    "prepare_compression_groups": _groups,
    "compress_kv": _compress,
    "build_selection_mask": _entry_mask,
    "build_attention_mask_from_topk": _mask,
}


@contextmanager
def with_indexer_markers(model: nn.Module) -> Iterator[None]:
    """Makes a model call the replacements on this thread.

    Raises:
        DeploymentError: One of its functions selects other keys than the marker stands for.
    """
    files = {type(module).__module__ for module in model.modules()} & sys.modules.keys()
    replacements = {}
    for file in files:
        members = vars(sys.modules[file])
        for name in members.keys() & _REPLACEMENTS:
            replacements[file, name] = _REPLACEMENTS[name]
        for name in members.keys() & {"select_indexer_tokens", "select_compression_indices"}:
            replacements[file, name] = _identify_selection(members[name], has_groups=name != "select_indexer_tokens")
    with swapped(replacements):
        yield


def _identify_selection(function: Callable[..., Tensor], has_groups: bool) -> Callable[..., Tensor]:
    """Returns the replacement that selects as a function does at a small budget. The probe reaches no real one."""
    length = 60
    budget = 12
    group = 3 if has_groups else 1
    positions = torch.arange(length)
    scores = torch.randn(length, length // group, generator=torch.Generator().manual_seed(0))
    token_counts = torch.arange(length + 1).unsqueeze(0)
    options = {"group_size": group} if has_groups else {}
    found = function(scores.unsqueeze(0), token_counts, budget, **options)[0].long().sort().values
    if found.equal(best_positions(scores, positions, budget // group, group).sort().values):
        return _select_groups if has_groups else _select_tokens
    last_of_each_group = best_positions(scores, positions, budget, group)[:, group - 1 :: group]
    if found.equal((last_of_each_group // group).sort().values):
        return _select_entries
    raise DeploymentError(_UNKNOWN)
