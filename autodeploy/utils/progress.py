"""Shows the stage of start-up that is running, on the last line of a terminal."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tqdm import tqdm

_REFRESH_SECONDS = 0.5
_FORMAT = "{desc} [{elapsed}]"
_FORMAT_WITH_COUNT = "{desc} [{elapsed}, {n_fmt}B read]"

_is_shown = False
_bars: list["tqdm[NoReturn]"] = []  # That of the running stage is last.


class _ClearingStream:
    """Standard error for a log's handler. It lifts the progress line out of the way of each message."""

    def write(self, text: str) -> None:
        tqdm.write(text, sys.stderr, end="")


def show_on_terminal() -> None:
    """Shows the stages from now on, if standard error is a terminal."""
    global _is_shown
    _is_shown = sys.stderr.isatty()
    for handler in logging.getLogger().handlers:
        if _is_shown and isinstance(handler, logging.StreamHandler) and handler.stream is sys.stderr:
            handler.setStream(_ClearingStream())


@contextmanager
def stage(description: str) -> Iterator[None]:
    """Shows the description and the time so far, until the block ends."""
    if not _is_shown:
        yield
        return
    has_ended = threading.Event()
    with tqdm(desc=description, bar_format=_FORMAT, unit_scale=True, leave=False, file=sys.stderr) as bar:

        def refresh() -> None:
            while not has_ended.wait(_REFRESH_SECONDS):
                bar.refresh()

        refresher = threading.Thread(target=refresh, name="progress", daemon=True)
        refresher.start()
        _bars.append(bar)
        try:
            yield
        finally:
            _bars.remove(bar)
            has_ended.set()
            refresher.join()


def count_read_bytes(count: int) -> None:
    """Adds to the bytes of weights that the running stage has read."""
    for bar in _bars[-1:]:
        bar.bar_format = _FORMAT_WITH_COUNT
        bar.update(count)
