"""Gives the decoding sequences their drafts, before each step."""

import time
from typing import Protocol

from autodeploy.engine.loaded_model import Deployment
from autodeploy.engine.scheduler import Scheduler
from autodeploy.engine.sequence import Completion
from autodeploy.engine.spec_decode.draft_length import choose_lengths
from autodeploy.engine.spec_decode.draft_model import ModelDrafter
from autodeploy.engine.spec_decode.ngram import NGramDrafter


class Drafter(Protocol):
    def chances(self, completion: Completion, most: int) -> list[float]:
        """For up to `most` guesses that it could make now: how likely each is to be right, if those before it are."""

    def propose(self, lengths: dict[Completion, int]) -> dict[Completion, list[int]]:
        """Drafts of at most these lengths, which `chances` has just offered."""

    def remove(self, completion: Completion) -> None: ...
    def close(self) -> None: ...


class Speculator:
    def __init__(self, deployment: Deployment) -> None:
        assert deployment.args.speculative_config
        assert deployment.draft_costs
        config, draft = deployment.args.speculative_config, deployment.draft_model
        self._config, self._costs = config, deployment.draft_costs
        self.drafter: Drafter = (
            ModelDrafter(draft, deployment.num_logits, config.max_draft_len) if draft else NGramDrafter(config)
        )

    def draft(self, scheduler: Scheduler[Completion]) -> float:
        """Returns the seconds it took. Drafts get the budget that is left once each running sequence has a token."""
        config, running, began = self._config, scheduler.running, time.monotonic()
        for completion in running:
            completion.draft = []
        if config.max_concurrency and len(running) > config.max_concurrency:
            return 0.0
        chances = {
            c: self.drafter.chances(c, min(config.max_draft_len, c.max_length - c.num_tokens - 1))
            for c in running
            if c.num_generated and c.num_computed == c.num_tokens - 1
        }
        if lengths := choose_lengths(chances, self._costs, scheduler.budget.logit_rows - len(running)):
            for completion, draft in self.drafter.propose(lengths).items():
                completion.draft = draft
        return time.monotonic() - began
