"""Runs the steps of speculation, in which a sequence has a few tokens, and measures what they cost."""

import time
from array import array
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from autodeploy.core.step_costs import StepCosts
from autodeploy.core.step_input import StepInput
from autodeploy.engine.loaded_model import LoadedModel

_TIMED_ROWS = 8
_TIMINGS = 6
# The bounds keep a disturbed measurement from turning drafts on or off for good.
_LEAST_ROW_COST = 0.01
_MOST_ROW_COST = 0.3
_MOST_COST = 0.65


class DraftRunner:
    """A CUDA graph takes only sequences of one token, so on a GPU a short step is dressed up as such."""

    def __init__(self, loaded_model: LoadedModel) -> None:
        self.program = loaded_model.program
        self._most_decodes = loaded_model.budget.sequences if loaded_model.report.backend == "cuda" else 0

    def forward(self, step: StepInput, sampled: Tensor | None = None) -> Tensor:
        count = len(step.token_ids)
        has_images = step.embeddings is not None or step.horizons
        if has_images or not len(step.context_lengths) < count <= self._most_decodes:
            return self.program.forward(step, sampled)
        logits = self.program.forward(_as_decodes(step), sampled)
        if len(step.logit_rows) == count:
            return logits
        return logits[self.program.upload(torch.tensor(step.logit_rows, dtype=torch.long))]


def _as_decodes(step: StepInput) -> StepInput:
    """A layer writes the whole step's keys before it attends, so each token still sees those before it."""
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


def measure_costs(target: LoadedModel, draft: LoadedModel | None) -> StepCosts:
    """They depend on the device, the precision and the kind of model. No answer depends on them."""
    rows = max(2, min(_TIMED_ROWS, target.budget.logit_rows, target.report.max_seq_len))
    cases = [(target, 1), (target, rows), *([(draft, 1)] if draft else [])]
    timings = [[_seconds(*case) for case in cases] for _ in range(_TIMINGS)]
    one, several, *guess = map(min, zip(*timings, strict=True))
    row = min(max((several / one - 1) / (rows - 1), _LEAST_ROW_COST), _MOST_ROW_COST)
    return StepCosts(row, min(sum(guess) / one, _MOST_COST - row))


def _seconds(loaded_model: LoadedModel, rows: int) -> float:
    step = StepInput(loaded_model.config.cache.block_size)
    token_ids = [(7 + 101 * place) % loaded_model.vocab_size for place in range(rows)]
    step.add(token_ids, 0, [0], rows, loaded_model.position_axes)
    began = time.perf_counter()
    DraftRunner(loaded_model).forward(step)
    loaded_model.program.fence()()
    return time.perf_counter() - began
