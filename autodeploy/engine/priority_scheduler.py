"""The scheduler that serves requests by their `priority`, of which lower values go first."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count
from operator import attrgetter
from typing import Any

from autodeploy.engine.scheduler import Scheduler, Step
from autodeploy.engine.sequence import Chunk, S
from autodeploy.engine.waiting_queue import WaitingQueue

_priority_of = attrgetter("priority")


class _PriorityQueue(WaitingQueue[S]):
    """A waiting queue whose order is that of priority. The front of it is the front of a sequence's own priority."""

    def __init__(self) -> None:
        super().__init__()
        self._order: list[tuple[int, int, S]] = []  # Sorted. The second number is the place within a priority.
        self._places: dict[S, int] = {}
        self._counter = count(1)

    def __iter__(self) -> Iterator[S]:
        return (sequence for _, _, sequence in self._order)

    def add(self, sequence: S, length: int, at_front: bool) -> None:
        super().add(sequence, length, at_front)
        place = -next(self._counter) if at_front else next(self._counter)
        self._places[sequence] = place
        insort(self._order, (sequence.priority, place, sequence))

    def discard(self, sequence: S) -> None:
        super().discard(sequence)
        if sequence in self._places:
            del self._order[bisect_left(self._order, (sequence.priority, self._places.pop(sequence)))]


class PriorityScheduler(Scheduler[S]):
    """Admits sequences and computes their prompts by priority, and first come, first served within one.

    When blocks run out, the least urgent sequence is preempted. None is preempted only to admit another.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.waiting = _PriorityQueue[S]()

    def schedule(self) -> list[Chunk[S]]:
        self.running = dict.fromkeys(sorted(self.running, key=_priority_of))  # The last one is the next victim.
        return super().schedule()

    def _schedule_prompts(self, step: Step[S], prefills: list[S]) -> None:
        later = sorted(prefills, key=_priority_of)
        while step.has_room and (sequence := self._next_ready()):
            self._continue_prompts(step, [prefill for prefill in later if prefill.priority <= sequence.priority])
            later = [prefill for prefill in later if prefill.priority > sequence.priority]
            if not (step.has_room and self._admit(sequence, self._cached_blocks(sequence), step.tokens_left)):
                break
            step.add(self._next_chunk(sequence, step.tokens_left, step.rows_left))
        self._continue_prompts(step, later)
