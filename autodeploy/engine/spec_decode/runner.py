"""Runs the steps of speculative decoding, in which a sequence has a few tokens, and measures what they cost."""

from __future__ import annotations

import time
from array import array
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from autodeploy.core.step_costs import StepCosts
from autodeploy.core.step_input import StepInput
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.utils.lazy_torch import torch

if TYPE_CHECKING:
    from torch import Tensor

_TIMED_ROWS = 8
_NUM_TIMINGS = 6
_ENOUGH_SECONDS = 0.2  # Steps that take so long together are not disturbed much, and start-up is waiting.
# The bounds keep a disturbed measurement from turning drafts on or off for good.
_MIN_ROW_COST = 0.01
_MAX_ROW_COST = 0.3
_MAX_DRAFT_TOKEN_COST = 0.65  # Its row and its step of the draft model together.
_ROWS_FOR_RECURRENT_DRAFT_TOKEN = 1.5  # An accepted one is computed again, unless its whole draft is accepted.


class DraftRunner:
    """Runs a program on steps in which a sequence has a few tokens.

    A CUDA graph takes only sequences of one token, so on a GPU a short step is passed as one sequence for each token.
    That cannot be done with a recurrent state, whose steps replay the graphs for prompts.
    """

    def __init__(self, loaded_model: LoadedModel) -> None:
        self.program = loaded_model.program
        splits_steps = loaded_model.config.backend == "cuda" and not loaded_model.is_recurrent
        self._max_decodes = loaded_model.budget.sequences if splits_steps else 0

    def forward(self, step: StepInput, sampled: Tensor | None = None) -> Tensor:
        """Returns the same logits as `Program.forward`."""
        num_tokens = len(step.token_ids)
        num_sequences = len(step.context_lengths)
        has_images = step.embeddings is not None or bool(step.horizons)
        if has_images or num_tokens <= num_sequences or num_tokens > self._max_decodes:
            return self.program.forward(step, sampled)
        logits = self.program.forward(_as_decodes(step), sampled)
        if len(step.logit_rows) == num_tokens:
            return logits
        return logits[self.program.upload(torch.tensor(step.logit_rows, dtype=torch.long))]


def _as_decodes(step: StepInput) -> StepInput:
    """Returns the step with each token as a sequence of its own.

    A layer writes the whole step's keys before it attends, so each token still sees those before it.
    """
    lengths = array("i")
    state_slots = array("i")
    block_table_starts = array("i")
    for index, (start, stop) in enumerate(pairwise(step.query_starts)):
        count = stop - start
        length = step.context_lengths[index]
        lengths.extend(range(length - count + 1, length + 1))
        state_slots.extend([step.state_slots[index]] * count)
        block_table_starts.extend([step.block_table_starts[index]] * count)
    return replace(
        step,
        query_starts=array("i", range(len(lengths) + 1)),
        context_lengths=lengths,
        state_slots=state_slots,
        block_table_starts=block_table_starts,
        logit_rows=array("i", range(len(lengths))),
    )


def longest_draft_sequence(draft: LoadedModel) -> int:
    """Returns the length up to which a draft model or a draft head proposes tokens."""
    config = draft.config
    # Its sequences hold whole blocks, even if it mixes windowed and full layers.
    length = min(config.max_seq_len, draft.num_blocks * config.cache.block_size)
    if draft.long_context_rope:  # Beyond this, its frequencies change, and its keys would have to be computed again.
        return min(length, draft.long_context_rope.original_length)
    return length


def measure_costs(target: LoadedModel, draft: LoadedModel | None) -> StepCosts:
    """Times a few steps, to learn what a draft token costs.

    The costs depend on the device, the precision and the kind of model. No answer depends on them.

    Args:
        target: The model that verifies.
        draft: The model that proposes, if there is one.
    """
    num_rows = max(2, min(_TIMED_ROWS, target.budget.logit_rows, target.config.max_seq_len))
    one_row_times = []
    many_row_times = []
    draft_times = []
    for _ in range(_NUM_TIMINGS):  # In turns, so that a disturbance does not hit one case alone.
        one_row_times.append(_time_step(target, 1))
        many_row_times.append(_time_step(target, num_rows))
        if draft:
            draft_times.append(_time_step(draft, 1))
        if sum(one_row_times) > _ENOUGH_SECONDS:
            break
    unit = min(one_row_times)
    row_cost = (min(many_row_times) / unit - 1) / (num_rows - 1)
    if target.is_recurrent:
        row_cost *= _ROWS_FOR_RECURRENT_DRAFT_TOKEN
    row_cost = min(max(row_cost, _MIN_ROW_COST), _MAX_ROW_COST)
    draft_step_cost = min(draft_times, default=0.0) / unit
    return StepCosts(row_cost, min(draft_step_cost, _MAX_DRAFT_TOKEN_COST - row_cost))


def _time_step(loaded_model: LoadedModel, num_rows: int) -> float:
    """Returns the seconds of a step with so many arbitrary tokens."""
    step = StepInput(loaded_model.config.cache.block_size)
    token_ids = [(7 + 101 * position) % loaded_model.vocab_size for position in range(num_rows)]
    step.add(token_ids, 0, [0], num_rows, loaded_model.position_axes)
    start_time = time.perf_counter()
    DraftRunner(loaded_model).forward(step)
    wait = loaded_model.program.fence()
    wait()
    return time.perf_counter() - start_time
