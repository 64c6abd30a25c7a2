"""Gives the decoding sequences their draft tokens, before each step."""

import time
from collections.abc import Collection
from typing import Protocol

from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.engine.spec_decode.draft_head import DraftHeadProposer
from autodeploy.engine.spec_decode.draft_length import choose_lengths
from autodeploy.engine.spec_decode.draft_model import DraftModelProposer
from autodeploy.engine.spec_decode.ngram import NGramProposer
from autodeploy.engine.spec_decode.suffix import SuffixProposer


class Proposer(Protocol):
    """A source of draft tokens."""

    def acceptance_rates(self, sequence: SequenceState, max_tokens: int) -> list[float]:
        """Returns, for up to `max_tokens` draft tokens, how likely each is to be accepted if those before it are."""

    def propose(self, lengths: dict[SequenceState, int]) -> dict[SequenceState, list[int]]:
        """Returns drafts of at most these lengths, which `acceptance_rates` has just offered."""

    def remove(self, sequence: SequenceState) -> None:
        """Drops what is kept for a sequence that has ended."""

    def close(self) -> None:
        """Frees its memory."""


class DraftPlanner:
    """Decides how many draft tokens each sequence is worth in the next step, and gets them from the proposer."""

    def __init__(self, loaded_model: LoadedModel) -> None:
        config = loaded_model.config.speculative_config
        assert config
        assert loaded_model.draft_costs
        self._config = config
        self._costs = loaded_model.draft_costs
        self._max_logit_rows = loaded_model.budget.logit_rows
        self.last_seconds = 0.0  # What the last `propose` took.
        self.proposer: Proposer
        self.head: DraftHeadProposer | None = None  # It must be shown each step of the target.
        if loaded_model.draft_head:
            self.head = DraftHeadProposer(loaded_model, config.max_draft_len)
            self.proposer = self.head
        elif loaded_model.draft_model:
            self.proposer = DraftModelProposer(loaded_model.draft_model, loaded_model.num_logits, config.max_draft_len)
        elif config.decoding_type == "Suffix":
            self.proposer = SuffixProposer()
        else:
            self.proposer = NGramProposer(config)

    def propose(self, running: Collection[SequenceState]) -> None:
        """Sets the `draft_token_ids` of the running sequences. Drafts get the rows that are left once each has one."""
        start_time = time.monotonic()
        for sequence in running:
            sequence.draft_token_ids = []
        max_concurrency = self._config.max_concurrency
        is_off = bool(max_concurrency and len(running) > max_concurrency)
        if is_off and not self.head:
            self.last_seconds = 0.0
            return
        lengths = {} if is_off else self._choose_lengths(running)
        if lengths or self.head:  # A head keeps its KV cache up to date even while it drafts nothing.
            for sequence, draft_token_ids in self.proposer.propose(lengths).items():
                sequence.draft_token_ids = draft_token_ids
        self.last_seconds = time.monotonic() - start_time

    def _choose_lengths(self, running: Collection[SequenceState]) -> dict[SequenceState, int]:
        rates = {}
        for sequence in running:
            num_tokens = sequence.num_tokens
            is_decoding = sequence.num_generated > 0 and sequence.num_computed_tokens == num_tokens - 1
            if is_decoding and not sequence.is_held:
                max_tokens = min(self._config.max_draft_len, sequence.max_length - num_tokens - 1)
                rates[sequence] = self.proposer.acceptance_rates(sequence, max_tokens)
        return choose_lengths(rates, self._costs, self._max_logit_rows - len(running))
