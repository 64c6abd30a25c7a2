"""The ops that need all ranks. Every rank runs the same ones, in the same order, on the same number of rows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

COLLECTIVES = ("all_reduce", "all_gather")


class Communicator(ABC):
    """One rank's way to the others that share a model. A plan's collectives are the methods of the same names."""

    name: str  # Of what carries the tensors.

    @abstractmethod
    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's `x`, which may be overwritten."""

    @abstractmethod
    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Every rank's `x`, side by side. `widths` has the columns of each."""

    def absent(self) -> list[int]:
        """The ranks that the others are waiting for, as far as that is known."""
        return []

    def abort(self) -> None:  # noqa: B027
        """From any thread: ends all waiting, if that can be done. Results are worthless from here on."""

    def close(self) -> None:  # noqa: B027
        """After the last collective."""
