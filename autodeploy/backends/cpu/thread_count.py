"""Uses fewer threads while other work takes some of the cores. No result depends on their number.

A thread that has lost its core stops all others at the next barrier, so fewer threads are then faster.
"""

import math

WINDOW_SECONDS = 0.1  # Of time in the kernels, between two decisions.
_TOLERATED_LOSS = 0.25  # Of one core.
_FIRST_PATIENCE = 1.0  # Seconds in the kernels, after which all threads are tried again. It doubles while that fails.
_MAX_PATIENCE = 8.0


class ThreadCount:
    """Decides how many threads the next steps get.

    Args:
        most: The number of threads on a quiet machine.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._count = most
        self._patience = _FIRST_PATIENCE
        self._seconds_to_retry = 0.0

    def update(self, wall_seconds: float, cpu_seconds: float, wait_seconds: float) -> int:
        """Returns the new number of threads.

        Args:
            wall_seconds: The time in the kernels since the last call.
            cpu_seconds: The CPU time that all threads have had in it.
            wait_seconds: The part of that which they have spent in long waits for one another.
        """
        lost_cores = self._count - cpu_seconds / wall_seconds
        fewer = max(1, self._count - math.ceil(lost_cores - _TOLERATED_LOSS))
        working_cores = (cpu_seconds - wait_seconds) / wall_seconds
        if fewer < self._count and working_cores < 0.9 * fewer:
            if self._count == self._most:
                self._seconds_to_retry = self._patience
                self._patience = min(2 * self._patience, _MAX_PATIENCE)
            self._count = fewer
        elif self._count == self._most:
            self._patience = _FIRST_PATIENCE
        else:
            self._seconds_to_retry -= wall_seconds
            if self._seconds_to_retry <= 0:
                self._count = self._most
        return self._count
