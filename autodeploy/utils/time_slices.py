"""Runs a long call in slices of time, on the thread of its caller.

A second thread would bring a second team of OpenMP threads, which would compete with the first for the cores.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Generic, TypeVar

_Result = TypeVar("_Result")

_pause_if_late: ContextVar[Callable[[], None]] = ContextVar("pause_if_late", default=lambda: None)


def pause_point() -> None:
    """Marks a place at which a `SlicedCall` may pause. Outside of one it does nothing."""
    _pause_if_late.get()()


class SlicedCall(Generic[_Result]):
    """A call that pauses at a `pause_point` when its time is up. Only the thread that has made it may run it.

    Dropping it ends the call at the point where it has paused.
    """

    def __init__(self, function: Callable[[], _Result]) -> None:
        from greenlet import greenlet

        def run(deadline: float) -> _Result:
            def pause_if_late() -> None:
                nonlocal deadline
                if time.perf_counter() >= deadline:
                    deadline = caller.switch(None)

            _pause_if_late.set(pause_if_late)  # A greenlet has a context of its own.
            return function()

        caller = greenlet.getcurrent()
        self._greenlet = greenlet(run)

    def run_for(self, seconds: float) -> _Result | None:
        """Continues the call. Returns its result or raises its error, and returns None if it has paused again."""
        return self._greenlet.switch(time.perf_counter() + seconds)
