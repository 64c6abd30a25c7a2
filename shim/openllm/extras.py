"""Explains which extra to install when an optional package is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def requires_extra(package: str, extra: str) -> Iterator[None]:
    """Wraps the import of `package`, so that its absence gives an error that names the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        message = f"This needs {package}, which is not installed. Install autodeploy with its extra [{extra}]."
        raise ModuleNotFoundError(message, name=package) from None
