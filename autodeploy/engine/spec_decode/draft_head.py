"""Proposes draft tokens with a draft head: an MTP layer or an EAGLE-3 head, which reads the target's hidden states.

The head's position i takes the target's state at i and the token at i + 1, and predicts the token after that. Its KV
cache has a block for each of the target's, under the same id. So it needs no scheduler, and prefix caching, chunked
prefill and preemption carry over. In return it must see every chunk that the target computes.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from autodeploy.core.step_input import StepInput, future_token_id
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.sampling_state import settings_table
from autodeploy.engine.sequence import Chunk
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.engine.spec_decode.acceptance import Acceptance
from autodeploy.engine.spec_decode.runner import DraftRunner, longest_draft_sequence
from autodeploy.utils.lazy_torch import torch

if TYPE_CHECKING:
    from torch import Tensor


class _Computed(NamedTuple):
    """Positions of a sequence that the target has computed, and the head has not."""

    sequence: SequenceState
    start: int
    stop: int
    first_row: int  # Among the hidden states that were recorded.
    block_table: array[int]  # The sequence itself has none once it has ended.

    @property
    def known_stop(self) -> int:
        """The end of the positions whose next token is known. That leaves out rejected draft tokens."""
        return min(self.stop, len(self.sequence.token_ids) - 1)


@dataclass(slots=True)
class _Draft:
    """What is kept for a sequence between steps."""

    bias: Tensor | None  # Over the head's logits.
    acceptance: Acceptance = field(default_factory=Acceptance)
    proposed: list[int] = field(default_factory=list)
    start: int = 0  # The position of the first proposed token.


def spare_blocks_per_sequence(max_draft_len: int, block_size: int) -> int:
    """Returns how many blocks a draft may reach beyond its sequence's own. The head's cache has those at its end."""
    return -(-(max_draft_len - 1) // block_size)


class DraftHeadProposer:
    """Proposes the tokens that a draft head generates. From the second on, it reads its own hidden state.

    Args:
        target: The model that verifies. Its `draft_model` is the head.
        max_draft_len: The most draft tokens for one sequence.
    """

    def __init__(self, target: LoadedModel, max_draft_len: int) -> None:
        head = target.draft_model
        assert head
        assert target.draft_head
        self._target_program = target.program
        self._program = head.program
        self._runner = DraftRunner(head)
        self._block_size = head.config.cache.block_size
        self._position_axes = head.position_axes
        self._max_seq_len = longest_draft_sequence(head)
        self._vocab_size = head.vocab_size
        self._input_width = target.draft_head.input_width
        self._first_spare_block = target.num_pages
        self._spare_blocks = spare_blocks_per_sequence(max_draft_len, self._block_size)
        self._token_ids = target.draft_head.token_ids
        # The last entry is for the -1 of a row that is not finite.
        self._token_table = self._program.upload(torch.cat([self._token_ids, torch.tensor([-1])]).int())
        self._drafts: dict[SequenceState, _Draft] = {}
        self._computed: dict[SequenceState, _Computed] = {}
        self._hidden_states: list[Tensor] = []

    def record(self, chunks: list[Chunk[SequenceState]]) -> None:
        """Keeps the hidden states of the step that the target has just run. `propose` must precede the next step."""
        first_row = sum(map(len, self._hidden_states))
        row = first_row
        for chunk in chunks:
            sequence = chunk.sequence
            self._computed[sequence] = _Computed(sequence, chunk.start, chunk.stop, row, sequence.block_table)
            row += chunk.stop - chunk.start
        self._hidden_states.append(self._target_program.hidden_states[: row - first_row].clone())

    def acceptance_rates(self, sequence: SequenceState, max_tokens: int) -> list[float]:
        if sequence not in self._computed:  # It has sat out the last step.
            return []
        draft = self._drafts.get(sequence)
        if draft is None:
            bias = sequence.request.bias
            draft = _Draft(None if bias is None else self._program.upload(bias[self._token_ids]))
            self._drafts[sequence] = draft
        draft.acceptance.update(draft.proposed, sequence.token_ids[draft.start : draft.start + len(draft.proposed)])
        draft.proposed = []
        draft.start = len(sequence.token_ids)
        return [draft.acceptance.rate] * min(max_tokens, self._max_seq_len - draft.start)

    def propose(self, lengths: dict[SequenceState, int]) -> dict[SequenceState, list[int]]:
        """Runs the head over all that was recorded, which gives each draft's first token, and then a step a token."""
        if not self._computed:
            return {}
        # With the longest drafts first, those that go on are always the first rows of a step.
        computed = sorted(self._computed.values(), key=lambda each: -lengths.get(each.sequence, 0))
        hidden_states = self._hidden_states[0] if len(self._hidden_states) == 1 else torch.cat(self._hidden_states)
        self._keep_held(computed, hidden_states)
        step = self._catch_up_step(computed, hidden_states, lengths)
        if not step.token_ids:
            return {}
        logits = self._runner.forward(step)
        if not lengths:
            return {}

        sequences = [each.sequence for each in computed[: len(lengths)]]
        tokens = self._sample(logits, sequences, 0)
        downloads = [self._program.download(tokens)]
        for depth in range(1, lengths[sequences[0]]):  # The tokens of each step stay on the device for the next.
            growing = [sequence for sequence in sequences if lengths[sequence] > depth]
            step = self._deeper_step(growing, depth, step.logit_rows)
            tokens = self._sample(self._runner.forward(step, tokens), growing, depth)
            downloads.append(self._program.download(tokens))

        wait = self._program.fence()
        wait()
        for tokens in downloads:
            for sequence, token in zip(sequences, tokens.tolist(), strict=False):
                self._drafts[sequence].proposed.append(token)
        return {each: list(takewhile(lambda token: token >= 0, self._drafts[each].proposed)) for each in sequences}

    def _keep_held(self, computed: list[_Computed], hidden_states: Tensor) -> None:
        """Starts a new record, with the last state of each held sequence, whose next token is still to come."""
        self._computed = {}
        self._hidden_states = []
        for each in computed:
            sequence = each.sequence
            if sequence.is_held and sequence.block_table is each.block_table:
                start = each.known_stop
                row = each.first_row + start - each.start
                self._computed[sequence] = each._replace(
                    start=start, stop=start + 1, first_row=len(self._hidden_states)
                )
                self._hidden_states.append(hidden_states[row : row + 1].clone())

    def _catch_up_step(
        self, computed: list[_Computed], hidden_states: Tensor, lengths: dict[SequenceState, int]
    ) -> StepInput:
        """Returns the step in which the head reads the target's states."""
        step = StepInput(self._block_size)
        rows = array("i")
        for each in computed:
            stop = min(each.known_stop, self._max_seq_len)
            if stop <= each.start:
                continue
            next_tokens = each.sequence.token_ids[each.start + 1 : stop + 1]
            token_ids = [token if token < self._vocab_size else 0 for token in next_tokens]
            block_table = each.block_table[: self._count_blocks(stop)]
            step.add(token_ids, each.start, block_table, int(each.sequence in lengths), self._position_axes)
            rows.extend(range(each.first_row, each.first_row + stop - each.start))
        if rows:
            states = self._select(hidden_states, rows)
            step.hidden_states = torch.nn.functional.pad(states, (0, self._input_width - states.shape[1]))
        return step

    def _deeper_step(self, sequences: list[SequenceState], depth: int, last_rows: array[int]) -> StepInput:
        """Returns the step in which the head reads its own states, from these rows of its last step."""
        step = StepInput(self._block_size)
        for index, sequence in enumerate(sequences):
            position = len(sequence.token_ids) - 2 + depth
            first_spare = self._first_spare_block + index * self._spare_blocks
            blocks = sequence.block_table + array("i", range(first_spare, first_spare + self._spare_blocks))
            block_table = blocks[: self._count_blocks(position + 1)]
            step.add([future_token_id(index)], position, block_table, 1, self._position_axes)
        states = self._select(self._program.hidden_states, last_rows[: len(sequences)])
        step.hidden_states = torch.nn.functional.pad(states, (self._input_width - states.shape[1], 0))
        return step

    def _select(self, states: Tensor, rows: array[int]) -> Tensor:
        return states.index_select(0, self._program.upload_table(rows, 1)[:, 0])

    def _count_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)

    def _sample(self, logits: Tensor, sequences: list[SequenceState], depth: int) -> Tensor:
        """Returns a token of the target's vocabulary for each row."""
        logits = logits[:, : len(self._token_ids)]
        for row, sequence in enumerate(sequences):
            bias = self._drafts[sequence].bias
            if bias is not None:
                logits[row] += bias
        # With the random number that the target will use, similar distributions give the same token.
        settings = settings_table([sequence.sampling for sequence in sequences], [depth] * len(sequences))
        return self._token_table[self._program.sample(logits, settings)]

    def remove(self, sequence: SequenceState) -> None:
        """What was recorded stays for the next `propose`, because the sequence's blocks may be in the prefix cache."""
        self._drafts.pop(sequence, None)

    def close(self) -> None:
        self._hidden_states = []
        self._program.close()
