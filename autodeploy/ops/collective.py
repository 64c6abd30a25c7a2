"""The collective ops: all-reduce and all-gather.

Every rank runs the same ones, in the same order, on the same number of rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

COLLECTIVES = ("all_reduce", "all_gather")


class Communicator(ABC):
    """One rank's connection to the others of its tensor-parallel group.

    A plan's collective ops are the methods of the same names.
    """

    name: str  # The name of the transport that carries the tensors.

    @abstractmethod
    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum of every rank's `x`, and may overwrite `x`."""

    @abstractmethod
    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Returns every rank's `x`, side by side. `widths` has the number of columns of each."""

    def absent(self) -> list[int]:
        """The ranks that the others are waiting for, as far as that is known."""
        return []

    def abort(self) -> None:  # noqa: B027
        """Ends all waiting, if that can be done. Any thread may call it. Later results are worthless."""

    def close(self) -> None:  # noqa: B027
        """Frees the transport, after the last collective."""
