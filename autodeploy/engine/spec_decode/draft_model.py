"""Proposes draft tokens with a smaller model, which has a scheduler and a KV cache of its own."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from autodeploy.core.step_input import StepInput, future_token_ids
from autodeploy.engine.block_pool import BlockPool
from autodeploy.engine.input_builder import add_state_routes
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.sampling_state import settings_table
from autodeploy.engine.scheduler import Scheduler
from autodeploy.engine.sequence import Chunk, Sequence
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.engine.spec_decode.acceptance import Acceptance
from autodeploy.engine.spec_decode.runner import DraftRunner, longest_draft_sequence
from autodeploy.engine.state_cache import StateCache

if TYPE_CHECKING:
    from torch import Tensor


class DraftSequence(Sequence):
    """The draft model's copy of a sequence.

    What it proposes counts as its pending tokens, so draft tokens never enter the prefix cache.
    """

    def __init__(self, target: SequenceState, bias: Tensor | None) -> None:
        super().__init__([], max_length=0, logits_from=0, salt=target.request.salt)
        self.target = target
        self.bias = bias
        self.acceptance = Acceptance()
        self.proposed: list[int] = []

    def catch_up(self, vocab_size: int) -> None:
        """Appends the target's new tokens, and keeps what was computed for those that it had proposed."""
        new_tokens = self.target.token_ids[len(self.token_ids) :]
        num_valid = len(self.token_ids) + self.acceptance.update(self.proposed, new_tokens)
        self.token_ids += [token if token < vocab_size else 0 for token in new_tokens]
        self.proposed = []
        self.num_pending_tokens = 0
        self.logits_from = len(self.token_ids) - 1
        self.num_computed_tokens = min(self.num_computed_tokens, num_valid, self.logits_from)


class _DraftStep(NamedTuple):
    """The tokens that one step of the draft model has sampled, and the sequence of each."""

    sequences: list[DraftSequence]
    tokens: Tensor


class DraftModelProposer:
    """Proposes the tokens that a smaller model generates.

    That model knows of no image, adapter, penalty or grammar. This costs acceptance, and never changes an answer.

    Args:
        loaded_model: The draft model.
        num_target_logits: The target model's number of logits. No token beyond them is proposed.
        max_draft_len: The most draft tokens for one sequence.
    """

    def __init__(self, loaded_model: LoadedModel, num_target_logits: int, max_draft_len: int) -> None:
        config = loaded_model.config
        window = loaded_model.window
        if window:
            window += max_draft_len  # Rolling back draft tokens moves the window back too.
        self._program = loaded_model.program
        self._runner = DraftRunner(loaded_model)
        self._position_axes = loaded_model.position_axes
        self._max_seq_len = longest_draft_sequence(loaded_model)
        self._vocab_size = loaded_model.vocab_size
        self._num_logits = min(loaded_model.num_logits, num_target_logits)
        budget = loaded_model.budget
        states: StateCache[DraftSequence] | None = None
        if loaded_model.is_recurrent:  # A sequence has two states while it proposes.
            num_slots = config.num_state_slots
            budget = replace(budget, sequences=min(budget.sequences, num_slots // 2))
            states = StateCache(
                num_slots, config.cache.block_size, config.cache.enable_block_reuse, pending_are_drafts=True
            )
        self._scheduler = Scheduler[DraftSequence](
            BlockPool(loaded_model.num_blocks),
            config.cache.block_size,
            budget,
            enable_block_reuse=config.cache.enable_block_reuse,
            window=window,
            states=states,
        )
        self._drafts: dict[SequenceState, DraftSequence] = {}

    def acceptance_rates(self, sequence: SequenceState, max_tokens: int) -> list[float]:
        draft = self._drafts.get(sequence)
        if draft is None:
            bias = sequence.request.bias
            if bias is not None:
                bias = self._program.upload(bias[: self._num_logits])
            draft = DraftSequence(sequence, bias)
            self._drafts[sequence] = draft
        draft.catch_up(self._vocab_size)
        return [draft.acceptance.rate] * min(max_tokens, self._max_seq_len - len(draft.token_ids))

    def propose(self, lengths: dict[SequenceState, int]) -> dict[SequenceState, list[int]]:
        """Runs a step for each depth. A sequence that spends steps on its prompt gets a shorter draft, or none."""
        self._set_lengths(lengths)
        downloads: list[_DraftStep] = []
        previous: _DraftStep | None = None
        for _ in range(max(lengths.values())):  # The tokens of each step stay on the device for the next.
            chunks = self._schedule()
            if not chunks:
                break
            previous = self._sample(self._forward(chunks, previous), chunks)
            if previous:
                downloads.append(_DraftStep(previous.sequences, self._program.download(previous.tokens)))
        for draft in list(self._scheduler.waiting):
            self._scheduler.remove(draft)

        wait = self._program.fence()
        wait()
        for drafts, tokens in downloads:
            for draft, token in zip(drafts, tokens.tolist(), strict=True):
                draft.proposed.append(token)
        # A row that is not finite gives -1, which ends its draft.
        return {each: list(takewhile(lambda token: token >= 0, self._drafts[each].proposed)) for each in lengths}

    def _set_lengths(self, lengths: dict[SequenceState, int]) -> None:
        """Lets each draft grow by its length, and no other: the scheduler skips a sequence at its `max_length`."""
        scheduler = self._scheduler
        for draft in scheduler.running:
            draft.max_length = draft.num_tokens
        for sequence, length in lengths.items():
            draft = self._drafts[sequence]
            draft.max_length = draft.num_tokens + length
            if draft not in scheduler.running:
                scheduler.add(draft)

    def _schedule(self) -> list[Chunk[DraftSequence]]:
        """Returns the next step's chunks. A preempted sequence proposes no further, unless it has yet to begin."""
        chunks = self._scheduler.schedule()
        for draft in list(self._scheduler.waiting):
            if draft.num_pending_tokens or draft.num_tokens == draft.max_length:
                self._scheduler.remove(draft)
        return chunks

    def _forward(self, chunks: list[Chunk[DraftSequence]], previous: _DraftStep | None) -> Tensor:
        future_ids: dict[DraftSequence, int] = {}
        previous_tokens = None
        if previous:
            future_ids = dict(zip(previous.sequences, future_token_ids(len(previous.sequences)), strict=True))
            previous_tokens = previous.tokens
        step = StepInput(self._scheduler.block_size)
        for chunk in chunks:
            draft = chunk.sequence
            token_ids = draft.token_ids[chunk.start : chunk.stop]
            if not token_ids:  # Its only token comes from the previous step.
                token_ids = [future_ids[draft]]
            step.add(token_ids, chunk.start, draft.block_table, chunk.num_logits, self._position_axes, draft.state_slot)
        add_state_routes(step, chunks)
        return self._runner.forward(step, previous_tokens)[:, : self._num_logits]

    def _sample(self, logits: Tensor, chunks: list[Chunk[DraftSequence]]) -> _DraftStep | None:
        drafts = [chunk.sequence for chunk in chunks if chunk.num_sampled]
        if not drafts:
            return None
        for row, draft in enumerate(drafts):
            if draft.bias is not None:
                logits[row] += draft.bias
        # With the random number that the target will use, similar distributions give the same token.
        aheads = [draft.num_pending_tokens - 1 for draft in drafts]
        settings = settings_table([draft.target.sampling for draft in drafts], aheads)
        return _DraftStep(drafts, self._program.sample(logits, settings))

    def remove(self, sequence: SequenceState) -> None:
        draft = self._drafts.pop(sequence, None)
        if draft:
            self._scheduler.remove(draft)

    def close(self) -> None:
        self._program.close()
