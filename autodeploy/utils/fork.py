"""Detects that an object is used in a fork of the process that made it."""

import os


class OwningProcess:
    """The process in which an LLM's threads run. A fork has none of them, and may have copied a lock as held."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_current(self) -> bool:
        return os.getpid() == self._pid

    def check(self) -> None:
        """Raises `RuntimeError` in a fork. Call it before taking a lock, or waiting for a thread."""
        if os.getpid() != self._pid:
            raise RuntimeError("An LLM does not survive a fork. Make it in the process that uses it.")
