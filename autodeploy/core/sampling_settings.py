"""What the sampling kernels take for each row of logits."""

from typing import NamedTuple

FEW_TOP = 20  # The logprobs of so many of the likeliest tokens cost little more than those of one.


class Settings(NamedTuple):
    """One row of the `settings` tensor. The defaults are greedy."""

    temperature: float = 0.0
    top_k: float = 0  # 0 keeps all.
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # The random draw, in [0, 1).
