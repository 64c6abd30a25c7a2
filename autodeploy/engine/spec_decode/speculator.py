"""Gives the decoding sequences their drafts, before each step."""

import time
from typing import Protocol

from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.scheduler import Scheduler
from autodeploy.engine.sequence import SequenceState
from autodeploy.engine.spec_decode.draft_length import choose_lengths
from autodeploy.engine.spec_decode.draft_model import DraftModelProposer
from autodeploy.engine.spec_decode.ngram import NGramProposer


class Proposer(Protocol):
    def chances(self, sequence: SequenceState, most: int) -> list[float]:
        """For up to `most` guesses that it could make now: how likely each is to be right, if those before it are."""

    def propose(self, lengths: dict[SequenceState, int]) -> dict[SequenceState, list[int]]:
        """Drafts of at most these lengths, which `chances` has just offered."""

    def remove(self, sequence: SequenceState) -> None: ...
    def close(self) -> None: ...


class Speculator:
    def __init__(self, loaded_model: LoadedModel) -> None:
        assert loaded_model.config.speculative_config
        assert loaded_model.draft_costs
        config = loaded_model.config.speculative_config
        draft = loaded_model.draft_model
        self._config = config
        self._costs = loaded_model.draft_costs
        self.proposer: Proposer = (
            DraftModelProposer(draft, loaded_model.num_logits, config.max_draft_len) if draft else NGramProposer(config)
        )

    def draft(self, scheduler: Scheduler[SequenceState]) -> float:
        """Returns the seconds it took. Drafts get the budget that is left once each running sequence has a token."""
        config = self._config
        running = scheduler.running
        began = time.monotonic()
        for sequence in running:
            sequence.draft = []
        if config.max_concurrency and len(running) > config.max_concurrency:
            return 0.0
        chances = {
            c: self.proposer.chances(c, min(config.max_draft_len, c.max_length - c.num_tokens - 1))
            for c in running
            if c.num_generated and c.num_computed == c.num_tokens - 1
        }
        if lengths := choose_lengths(chances, self._costs, scheduler.budget.logit_rows - len(running)):
            for sequence, draft in self.proposer.propose(lengths).items():
                sequence.draft = draft
        return time.monotonic() - began
