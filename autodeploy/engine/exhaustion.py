"""Turns a failed allocation into an error that names the setting to lower."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from autodeploy.errors import NotEnoughMemoryError


def is_out_of_memory(error: BaseException | None) -> bool:
    """PyTorch, the CUDA driver, cuBLAS and the system each raise an error of their own for it."""
    return error is not None and bool(
        isinstance(error, MemoryError)
        or re.search("out of memory|ALLOC_FAILED|allocate memory", str(error))
        or is_out_of_memory(error.__cause__)
    )


@contextmanager
def out_of_memory(doing: str, settings: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the tensors.
        raise NotEnoughMemoryError(f"Memory ran out while {doing}. Lower {settings}.") from None
