"""The sequences that wait to be admitted, in their order and by the work that they need."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import Generic

from autodeploy.engine.sequence import S


class WaitingQueue(Generic[S]):
    """An ordered set of sequences, in which the shortest and the oldest are quick to find however many there are."""

    def __init__(self) -> None:
        self._lengths: OrderedDict[S, int] = OrderedDict()
        self._by_length: list[tuple[int, int, S]] = []  # Sorted. The second number is the sequence's `arrival`.
        self._by_arrival: list[tuple[int, S]] = []  # Sorted.

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[S]:
        return iter(self._lengths)

    def __contains__(self, sequence: S) -> bool:
        return sequence in self._lengths

    def add(self, sequence: S, length: int, at_front: bool) -> None:
        """Queues a sequence that has `length` tokens to compute."""
        self._lengths[sequence] = length
        self._lengths.move_to_end(sequence, last=not at_front)
        insort(self._by_length, (length, sequence.arrival, sequence))
        insort(self._by_arrival, (sequence.arrival, sequence))

    def discard(self, sequence: S) -> None:
        length = self._lengths.pop(sequence, None)
        if length is not None:
            del self._by_length[bisect_left(self._by_length, (length, sequence.arrival))]
            del self._by_arrival[bisect_left(self._by_arrival, (sequence.arrival,))]

    @property
    def oldest(self) -> S:
        """The sequence that arrived first. Others may stand before it, since a preempted one goes to the front."""
        return self._by_arrival[0][1]

    def length_of(self, sequence: S) -> int:
        return self._lengths[sequence]

    def shortest(self, count: int, max_length: int) -> list[S]:
        """Returns up to `count` of the sequences that have at most `max_length` tokens to compute, shortest first."""
        num_short = bisect_left(self._by_length, (max_length + 1,))
        return [sequence for _, _, sequence in islice(self._by_length, min(count, num_short))]
