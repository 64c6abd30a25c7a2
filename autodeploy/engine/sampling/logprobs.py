"""The logprobs that a step's requests ask for: computed together on the device, and read together on the host."""

from __future__ import annotations

from array import array
from collections import defaultdict
from itertools import islice, repeat
from typing import TYPE_CHECKING

import numpy

from autodeploy.backends.program import Program
from autodeploy.core.outputs import TokenLogprobs, logprobs_from
from autodeploy.core.sampling_settings import FEW_TOP
from autodeploy.core.step_input import resolve_future_tokens

if TYPE_CHECKING:
    from torch import Tensor

# A request for the logprobs of one position. It is a plain tuple, because a step makes one for each row:
#   the row of logits,
#   the token to score, which may be a future token id of this step,
#   how many of the likeliest tokens to add,
#   the list that the result is appended to.
LogprobQuery = tuple[int, int, int, list[TokenLogprobs]]


class PendingLogprobs:
    """Logprobs that the device is computing from one tensor of logits. Making this does not wait for the device."""

    def __init__(self, program: Program, logits: Tensor, sampled: Tensor, queries: list[LogprobQuery]) -> None:
        rows, self._tokens, self._top_counts, self._receivers = zip(*queries, strict=True)
        self._max_top = max(self._top_counts)
        rows_and_tokens = array("i", [0, 0]) * len(rows)
        rows_and_tokens[::2] = array("i", rows)
        rows_and_tokens[1::2] = array("i", self._tokens)
        table = program.upload_indices(rows_and_tokens, 2)
        self._result = program.download(program.logit_kernels.score(logits, table, sampled, self._max_top))

    def deliver(self, sampled: list[int]) -> None:
        """Appends each query's result to its list. The device must have finished, and `sampled` are its tokens."""
        max_top = self._max_top
        # A row holds the token's logprob and rank, then the logprobs of the likeliest tokens, then their ids.
        result = self._result.numpy()
        top_values = result[:, 2 : 2 + max_top].ravel().tolist()
        top_ids = result[:, 2 + max_top :].astype(numpy.int32).tolist()
        top_logprobs = iter(logprobs_from(top_values, list(range(1, max_top + 1)) * len(top_ids)))
        rows = list(map(dict, map(zip, top_ids, repeat(top_logprobs))))  # Each takes its share of `top_logprobs`.
        if min(self._top_counts) < max_top:
            rows = [dict(islice(row.items(), count)) for row, count in zip(rows, self._top_counts, strict=True)]

        tokens = resolve_future_tokens(self._tokens, sampled)
        own_logprobs = logprobs_from(result[:, 0].tolist(), result[:, 1].astype(numpy.int32).tolist())
        for row, token, logprob, receiver in zip(rows, tokens, own_logprobs, self._receivers, strict=True):
            row.setdefault(token, logprob)
            receiver.append(row)


def compute_logprobs(
    program: Program, logits: Tensor, sampled: Tensor, queries: list[LogprobQuery]
) -> list[PendingLogprobs]:
    """Starts the device's work for these queries.

    A request for thousands of the likeliest tokens must not make the other rows pay for as many. So queries for few
    share one launch, and each larger count has its own.
    """
    few = [query for query in queries if query[2] <= FEW_TOP]
    groups: dict[int, list[LogprobQuery]] = defaultdict(list)
    if few:
        groups[FEW_TOP] = few
    if len(few) < len(queries):
        for query in queries:
            top_count = query[2]
            if top_count > FEW_TOP:
                groups[top_count].append(query)
    return [PendingLogprobs(program, logits, sampled, group) for group in groups.values()]
