"""Tells whether files have changed, without reading them."""

import os
from pathlib import Path


def stamp(path: str | Path) -> list[int] | None:
    """Returns a value that changes whenever the file is written, or None if there is no such file.

    It changes even if a program sets the time of modification back.
    """
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
