"""Learns how often the target model accepts what a model proposes for one sequence."""

from collections.abc import Sequence

_INITIAL_RATE = 0.75
_LEARNING_RATE = 0.08
# Without drafts there is nothing to learn from, so the estimate drifts back up until a draft is tried again.
_RECOVERY_RATE = 0.01


class Acceptance:
    """A moving estimate of how likely a draft token is to be accepted if those before it are."""

    def __init__(self) -> None:
        self.rate = _INITIAL_RATE

    def update(self, proposed: Sequence[int], new_tokens: Sequence[int]) -> int:
        """Learns from a draft, which may be empty, and from what the target went on with. Returns how many agree."""
        if not proposed:
            self.rate += _RECOVERY_RATE * (_INITIAL_RATE - self.rate)
        num_accepted = 0
        for draft_token, token in zip(proposed, new_tokens, strict=False):
            is_accepted = draft_token == token
            self.rate += _LEARNING_RATE * (is_accepted - self.rate)
            if not is_accepted:
                break
            num_accepted += 1
        return num_accepted
