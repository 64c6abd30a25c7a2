"""How long each draft should be, from the chances of its guesses and the load. It plans with plain numbers."""

from typing import TypeVar

from autodeploy.core.step_costs import StepCosts

K = TypeVar("K")


def choose_lengths(chances: dict[K, list[float]], costs: StepCosts, room: int) -> dict[K, int]:
    """Deepens the drafts while that raises the step's expected tokens per unit of time, to `room` guesses in all.

    Each decoding sequence lists how likely each of its guesses is to be right, if those before it are. The more
    sequences share a step, the more tokens it gives for its time already, and the surer a guess must be.
    """
    lengths: dict[K, int] = {}
    tokens = float(len(chances))
    time = costs.step_time(len(chances))
    reached = dict.fromkeys(chances, 1.0)  # The chance that the whole draft so far is right.
    for depth in range(max(map(len, chances.values()), default=0)):
        least = tokens / time * costs.row * (1 + costs.draft_step)
        deeper = {key: chance * chances[key][depth] for key, chance in reached.items() if depth < len(chances[key])}
        best = sorted(deeper, key=deeper.__getitem__, reverse=True)[:room]
        reached = {key: deeper[key] for key in best if deeper[key] > least}
        gain = sum(reached.values())
        delay = costs.row * len(reached) + costs.draft_step * costs.step_time(len(reached))
        if not reached or gain * time <= tokens * delay:
            break
        tokens = tokens + gain
        time = time + delay
        room = room - len(reached)
        lengths |= dict.fromkeys(reached, depth + 1)
    return lengths
