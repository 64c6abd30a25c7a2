"""Turns a failed allocation into an error that names the setting to lower."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from autodeploy.errors import NotEnoughMemoryError, is_out_of_memory


@contextmanager
def out_of_memory(doing: str, settings: str) -> Iterator[None]:
    """Turns a failed allocation inside the block into a `NotEnoughMemoryError`.

    Args:
        doing: Completes the sentence "Memory ran out while ...".
        settings: The options that the user should lower.
    """
    try:
        yield
    except (RuntimeError, OSError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the tensors.
        raise NotEnoughMemoryError(f"Memory ran out while {doing}. Lower {settings}.") from None
