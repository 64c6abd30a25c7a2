"""Makes Ctrl-C end a command at any point, with no traceback.

It raises `KeyboardInterrupt` as usual, so that the command cleans up. But libraries swallow that, wrap it in errors of
their own, or abort on it while they are imported. Where that happens, the process exits at once.
"""

import atexit
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

STATUS = 130
_CLEANUP_SECONDS = 5


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Handles Ctrl-C for the rest of the process's life.

    After Ctrl-C, whatever ends the block comes out as `KeyboardInterrupt`. A second Ctrl-C exits without any clean-up.
    """
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # A shell's background job ignores it.
        yield
        return
    atexit.register(_skip_teardown)  # The first to be registered runs last.
    signal.signal(signal.SIGINT, _unwind)
    try:
        yield
    finally:
        was_interrupted = was_received()
        signal.signal(signal.SIGINT, _exit_now)  # Exit handlers are still to run.
        if was_interrupted:
            raise KeyboardInterrupt


@contextmanager
def catchable() -> Iterator[None]:
    """Makes Ctrl-C an ordinary `KeyboardInterrupt` inside the block, for a caller that catches it and goes on."""
    is_ours = signal.getsignal(signal.SIGINT) is _unwind
    if is_ours:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, _unwind)


def was_received() -> bool:
    """Whether Ctrl-C has been pressed, and the process is on its way out."""
    return signal.getsignal(signal.SIGALRM) is _exit_now


def _unwind(number: int, frame: FrameType | None) -> NoReturn:
    """Handles the first Ctrl-C: exits at once inside an import, and otherwise raises, with a deadline for clean-up."""
    while frame:
        if frame.f_globals.get("__name__") == "importlib._bootstrap":
            _exit_now()
        frame = frame.f_back
    for ending in (signal.SIGINT, signal.SIGALRM):
        signal.signal(ending, _exit_now)
    signal.alarm(_CLEANUP_SECONDS)
    sys.unraisablehook = _exit_now  # It has struck a finalizer, which cannot pass it on.
    logging.disable()  # What fails from here on fails because of it.
    raise KeyboardInterrupt


def _skip_teardown() -> None:
    """Python takes seconds to free PyTorch's objects, and meanwhile the alarm would have no handler."""
    if was_received():
        with suppress(OSError):
            sys.stdout.flush()
        _exit_now()


def _exit_now(*_: object) -> NoReturn:
    """Exits with no clean-up. Results are flushed as they are written, and ranks end with this process."""
    os._exit(STATUS)
