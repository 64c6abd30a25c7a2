"""What a step of speculative decoding costs, as measured at start-up."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepCosts:
    """The costs of draft tokens, in units of the time that the model takes for a step of one token."""

    row: float  # Each further token in a step.
    draft_step: float = 0.0  # A step of the draft model for one token.

    def step_time(self, rows: int) -> float:
        """Returns the time of a step with so many tokens."""
        return 1 + self.row * (rows - 1)
