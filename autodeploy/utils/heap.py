"""Returns freed memory to the system. With another C library than glibc, these functions do nothing."""

import ctypes
import os
from contextlib import suppress

_M_ARENA_MAX = -8


def trim_heap() -> None:
    """Returns the pages that `free` has kept."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def use_one_arena() -> None:
    """Makes all new threads allocate from the main heap, unless `MALLOC_ARENA_MAX` says otherwise.

    Any other heap keeps up to 64 MiB of freed memory at its end, which `trim_heap` does not return.
    """
    if "MALLOC_ARENA_MAX" not in os.environ:
        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
