"""The repetition, presence and frequency penalties, from token counts that stay on the device."""

from __future__ import annotations

from array import array
from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING

import numpy

from autodeploy.backends.program import Program, aligned
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.utils.lazy_torch import torch

if TYPE_CHECKING:
    from torch import Tensor

_COLUMNS = 9  # Of the table that `ops.logits.penalize` takes.


class TokenCounts:
    """How often each token has occurred in one sequence. A token in the ignored start of the prompt counts as 0."""

    def __init__(self, sequence: SequenceState) -> None:
        params = sequence.request.params
        penalties = params.repetition_penalty or 1, params.presence_penalty or 0, params.frequency_penalty or 0
        self.token_ids = sequence.token_ids
        self.penalties = array("i", array("f", penalties).tobytes())  # Their bits.
        self.num_ignored = max(0, min(params.prompt_ignore_length or 0, sequence.num_prompt_tokens))
        self.slot: int | None = None  # Its row of the table on the device, from its first sampled token on.
        self.num_counted = 0
        self.entries: dict[int, int] = {}  # Where each token is in `counts`, and in the slot.
        self.counts: list[int] = []

    def count_all(self, num_logits: int, changes: array[int]) -> None:
        """Counts the whole sequence anew, and appends (slot, entry, token, count) to `changes` for each token."""
        counts = dict.fromkeys(self.token_ids[: self.num_ignored], 0) | Counter(self.token_ids[self.num_ignored :])
        if max(counts) >= num_logits:  # A prompt may hold tokens that have no logit.
            counts = {token: count for token, count in counts.items() if token < num_logits}
        self.entries = dict(zip(counts, range(len(counts)), strict=True))
        self.counts = list(counts.values())
        self.num_counted = len(self.token_ids)
        columns = numpy.full(len(counts), self.slot), numpy.arange(len(counts)), list(counts), self.counts
        changes.frombytes(numpy.column_stack(columns).astype(numpy.int32).tobytes())


class Penalties:
    """Applies the penalties to a step's rows. A step sends only the entry that each row's last token has changed."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.token_counts: dict[SequenceState, TokenCounts] = {}
        self._free_slots: list[int] = []
        self._num_slots = 0

    @cached_property
    def _device_counts(self) -> Tensor:
        """[slot, entry, (token, count)], as `ops.logits.penalize` reads it. `_grow_table` replaces it."""
        return torch.empty(0, 0, 2, dtype=torch.int32, device=self._program.device)

    def add(self, sequence: SequenceState) -> None:
        self.token_counts[sequence] = TokenCounts(sequence)

    def remove(self, sequence: SequenceState) -> None:
        state = self.token_counts.pop(sequence, None)
        if state and state.slot is not None:
            self._free_slots.append(state.slot)

    def apply(self, logits: Tensor, sequences: list[SequenceState]) -> None:
        """Edits the rows of the sequences that have penalties, in place."""
        recounted = array("i")  # (slot, entry, token, count)
        table = array("i")  # As `ops.logits.penalize` takes it.
        for row, state in enumerate(map(self.token_counts.get, sequences)):
            if state is None:
                continue
            token_ids = state.token_ids
            state.num_counted += 1
            if state.num_counted == len(token_ids) and state.slot is not None:
                token = token_ids[-1]
                counts = state.counts
                entry = state.entries.setdefault(token, len(counts))
                if entry == len(counts):
                    counts.append(0)
                counts[entry] += 1
            else:
                if state.slot is None:
                    state.slot = self._allocate_slot()
                state.count_all(logits.shape[1], recounted)
                counts = state.counts
                if not counts:
                    continue
                token, entry = next(iter(state.entries.items()))  # Any, since all are sent.
            table.fromlist([row, state.slot, len(counts), entry, token, counts[entry]])
            table += state.penalties
        if table:
            self._launch(logits, table, recounted)

    def _launch(self, logits: Tensor, table: array[int], recounted: array[int]) -> None:
        program = self._program
        max_entries = max(table[2::_COLUMNS])
        self._grow_table(max_entries)
        if recounted:
            slots, entries, tokens_and_counts = program.upload_table(recounted, 4).split([1, 1, 2], 1)
            self._device_counts.index_put_((slots, entries), tokens_and_counts.unsqueeze(1))
        program.logit_kernels.penalize(logits, self._device_counts, program.upload_table(table, _COLUMNS), max_entries)

    def _allocate_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        self._num_slots += 1
        return self._num_slots - 1

    def _grow_table(self, min_entries: int) -> None:
        """Makes the table on the device hold every slot, with at least so many entries in each."""
        old = self._device_counts
        old_slots, old_entries, _ = old.shape
        if self._num_slots <= old_slots and min_entries <= old_entries:
            return
        num_slots = max(old_slots, aligned(self._num_slots))
        num_entries = old_entries
        if min_entries > old_entries:
            num_entries = aligned(min_entries + min_entries // 2, 256)
        self._device_counts = old.new_empty(num_slots, num_entries, 2)
        self._device_counts[:old_slots, :old_entries] = old
