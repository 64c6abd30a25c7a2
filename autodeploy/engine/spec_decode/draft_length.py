"""How long each draft should be, from its acceptance rates and the load. It plans with plain numbers."""

from typing import TypeVar

from autodeploy.core.step_costs import StepCosts

K = TypeVar("K")


def choose_lengths(rates: dict[K, list[float]], costs: StepCosts, max_draft_tokens: int) -> dict[K, int]:
    """Deepens the drafts, a token at a time, while that raises the step's expected tokens per unit of time.

    The more sequences share a step, the more tokens it gives for its time already, and the surer a draft token must be.

    Args:
        rates: For each decoding sequence, how likely each draft token is to be accepted if those before it are.
        costs: What a further row and a step of the draft model cost.
        max_draft_tokens: The limit for all drafts together.

    Returns:
        The length of each draft. Sequences that get none are left out.
    """
    lengths: dict[K, int] = {}
    expected_tokens = float(len(rates))
    step_time = costs.step_time(len(rates))
    # For each draft that may still grow: the probability that all of it so far is accepted.
    growing = dict.fromkeys(rates, 1.0)
    for depth in range(max(map(len, rates.values()), default=0)):
        break_even = expected_tokens / step_time * costs.row * (1 + costs.draft_step)
        deeper = {key: so_far * rates[key][depth] for key, so_far in growing.items() if depth < len(rates[key])}
        likeliest = sorted(deeper, key=deeper.__getitem__, reverse=True)[:max_draft_tokens]
        growing = {key: deeper[key] for key in likeliest if deeper[key] > break_even}
        extra_tokens = sum(growing.values())
        extra_time = costs.row * len(growing) + costs.draft_step * costs.step_time(len(growing))
        if not growing or extra_tokens * step_time <= expected_tokens * extra_time:
            break
        expected_tokens += extra_tokens
        step_time += extra_time
        max_draft_tokens -= len(growing)
        lengths |= dict.fromkeys(growing, depth + 1)
    return lengths
