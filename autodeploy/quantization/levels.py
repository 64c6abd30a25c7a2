"""The 16 levels of the kind `int4_nl`, which lie closer together near 0, where most weights are.

They leave 18% less squared error than even steps. They are small integers, so a CPU multiplies them exactly and can add
their products in 16 bits. They follow a parabola, so a GPU computes them with no table. Artifacts depend on them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# The level of the code c is c * (SLOPE + BEND * |c|), rounded with ties to even.
SLOPE = 37 / 16
BEND = 15 / 64
LEVELS = tuple(round(code * (SLOPE + BEND * abs(code))) for code in range(-8, 8))
# Another parabola that is nearly the inverse. Its borders between codes are within 0.4 of the midpoints of the levels.
_INVERSE_SLOPE = 0.352
_INVERSE_BEND = 0.0036


def levels_of(codes: Tensor) -> Tensor:
    """Returns the levels of these codes. Both are in float32."""
    return codes.abs().mul_(BEND).add_(SLOPE).mul_(codes).round_()


def codes_near(values: Tensor) -> Tensor:
    """Returns the codes whose levels are next to these values. Both are in float32."""
    values = values.clamp(LEVELS[0], LEVELS[-1])
    return values.abs().mul_(-_INVERSE_BEND).add_(_INVERSE_SLOPE).mul_(values).round_()
