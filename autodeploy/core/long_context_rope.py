"""What the engine must know of a RoPE whose frequencies depend on the length of the sequence."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class LongContextRope:
    """LongRoPE or dynamic RoPE, as transformers generates with them.

    A forward pass takes its frequencies from its last position. That is the end of the prompt for the prompt's tokens,
    and its own position for a generated token. The program gets it as a second axis of the positions.

    Attributes:
        original_length: Up to so many tokens, the frequencies are fixed.
        is_dynamic: Whether they change with each further token, while the earlier keys stay. Otherwise they change only
            once, and the sequence is then computed again.
    """

    original_length: int
    is_dynamic: bool


def with_last_positions(positions: Iterable[int], rope_length: int) -> list[int]:
    """Returns both axes of these positions, in a sequence whose first forward pass has `rope_length` tokens."""
    return [axis for position in positions for axis in (position, max(position, rope_length - 1))]
