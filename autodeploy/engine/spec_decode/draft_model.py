"""Guesses with a smaller model, which has a scheduler and blocks of its own."""

from itertools import takewhile

from torch import Tensor

from autodeploy.core.step_input import StepInput
from autodeploy.engine.block_pool import BlockPool
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.sampling.sampler import settings_table
from autodeploy.engine.scheduler import Chunk, Scheduler, Sequence
from autodeploy.engine.sequence import SequenceState
from autodeploy.engine.spec_decode.runner import DraftRunner

_FIRST_CHANCE = 0.75
_LEARNING_RATE = 0.08
_RECOVERY_RATE = 0.01  # Without drafts there is nothing to learn from, so hope returns until one is tried again.


class DraftSequence(Sequence):
    """A sequence as the draft model has it. Guesses are its pending tokens, so they never enter the prefix cache."""

    def __init__(self, sequence: SequenceState, bias: Tensor | None) -> None:
        super().__init__([], 0, 0, sequence.request.salt)
        self.sequence = sequence
        self.bias = bias
        self.chance = _FIRST_CHANCE
        self.guesses: list[int] = []

    def follow(self, vocab_size: int) -> None:
        """Takes the sequence's new tokens, and keeps what was computed for those that it had guessed."""
        new = self.sequence.token_ids[len(self.token_ids) :]
        valid = len(self.token_ids)
        for guess, token in zip(self.guesses, new, strict=False):
            self.chance += _LEARNING_RATE * ((guess == token) - self.chance)
            if guess != token:
                break
            valid += 1
        if not self.guesses:
            self.chance += _RECOVERY_RATE * (_FIRST_CHANCE - self.chance)
        self.token_ids += [token if token < vocab_size else 0 for token in new]
        self.guesses, self.num_pending, self.logits_from = [], 0, len(self.token_ids) - 1
        self.num_computed = min(self.num_computed, valid, self.logits_from)


class DraftModelProposer:
    """It knows of no image, adapter, penalty or grammar. That costs acceptance, and never changes an answer."""

    def __init__(self, loaded_model: LoadedModel, target_logits: int, max_draft_len: int) -> None:
        cache = loaded_model.config.cache
        window = loaded_model.window
        self._runner = DraftRunner(loaded_model)
        self._position_axes = loaded_model.position_axes
        self._max_seq_len = loaded_model.config.max_seq_len
        self._vocab_size = loaded_model.vocab_size
        self._num_logits = min(loaded_model.num_logits, target_logits)
        self._scheduler = Scheduler[DraftSequence](
            BlockPool(loaded_model.num_blocks),
            cache.block_size,
            loaded_model.budget,
            reuse=cache.enable_block_reuse,
            window=window and window + max_draft_len,  # Taking guesses back moves the window back too.
        )
        self._draft_sequences: dict[SequenceState, DraftSequence] = {}

    def chances(self, sequence: SequenceState, most: int) -> list[float]:
        if not (draft_sequence := self._draft_sequences.get(sequence)):
            if (bias := sequence.request.bias) is not None:
                bias = self._runner.program.upload(bias[: self._num_logits])
            draft_sequence = self._draft_sequences[sequence] = DraftSequence(sequence, bias)
        draft_sequence.follow(self._vocab_size)
        return [draft_sequence.chance] * min(most, self._max_seq_len - len(draft_sequence.token_ids))

    def propose(self, lengths: dict[SequenceState, int]) -> dict[SequenceState, list[int]]:
        """A step for each depth. A shadow that spends some of them on its prompt gets a shorter draft, or none."""
        scheduler = self._scheduler
        program = self._runner.program
        for draft_sequence in scheduler.running:
            draft_sequence.max_length = (
                draft_sequence.num_tokens
            )  # The scheduler passes over a sequence of full length.
        for sequence, length in lengths.items():
            draft_sequence = self._draft_sequences[sequence]
            draft_sequence.max_length = draft_sequence.num_tokens + length
            if draft_sequence not in scheduler.running:
                scheduler.add(draft_sequence)
        steps: list[tuple[list[DraftSequence], Tensor]] = []
        drawn = list[DraftSequence]()
        tokens = None
        for _ in range(max(lengths.values())):  # The tokens of each step stay on the device for the next.
            if not (chunks := self._schedule()):
                break
            drawn, tokens = self._step(chunks, drawn, tokens)
            if tokens is not None:
                steps.append((drawn, program.download(tokens)))
        for draft_sequence in list(scheduler.waiting):
            scheduler.remove(draft_sequence)
        program.fence()()
        for drawn, tokens in steps:
            for draft_sequence, token in zip(drawn, tokens.tolist(), strict=True):
                draft_sequence.guesses.append(token)
        # A row that is not finite gives -1.
        return {key: list(takewhile(lambda token: token >= 0, self._draft_sequences[key].guesses)) for key in lengths}

    def _schedule(self) -> list[Chunk[DraftSequence]]:
        """A shadow that has lost its blocks guesses no further, unless it has yet to begin."""
        chunks = self._scheduler.schedule()
        for draft_sequence in list(self._scheduler.waiting):
            if draft_sequence.num_pending or draft_sequence.num_tokens == draft_sequence.max_length:
                self._scheduler.remove(draft_sequence)
        return chunks

    def _step(
        self, chunks: list[Chunk[DraftSequence]], drawn: list[DraftSequence], tokens: Tensor | None
    ) -> tuple[list[DraftSequence], Tensor | None]:
        """From the shadows that drew a token in the step before, and those tokens, to the same of this step."""
        step = StepInput(self._scheduler.block_size)
        pending = {draft_sequence: -1 - row for row, draft_sequence in enumerate(drawn)}
        for chunk in chunks:
            draft_sequence = chunk.sequence
            token_ids = draft_sequence.token_ids[chunk.start : chunk.stop] or [pending[draft_sequence]]
            step.add(
                token_ids,
                chunk.start,
                draft_sequence.block_table,
                chunk.num_logits,
                self._position_axes,
                draft_sequence.state_slot,
            )
        logits = self._runner.forward(step, tokens)[:, : self._num_logits]
        if not (drawn := [chunk.sequence for chunk in chunks if chunk.num_sampled]):
            return [], None
        for row, draft_sequence in enumerate(drawn):
            if draft_sequence.bias is not None:
                logits[row] += draft_sequence.bias
        # With the random number that the target will use, like distributions give the same token.
        aheads = [draft_sequence.num_pending - 1 for draft_sequence in drawn]
        settings = settings_table([draft_sequence.sequence for draft_sequence in drawn], aheads)
        return drawn, self._runner.program.sample(logits, settings)

    def remove(self, sequence: SequenceState) -> None:
        if draft_sequence := self._draft_sequences.pop(sequence, None):
            self._scheduler.remove(draft_sequence)

    def close(self) -> None:
        self._runner.program.close()
