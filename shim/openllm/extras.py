"""The packages that only some of this interface needs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(package: str, extra: str) -> Iterator[None]:
    """Put around the import of `package`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        message = f"This needs {package}, which is not installed. Install autodeploy with its extra [{extra}]."
        raise ModuleNotFoundError(message, name=package) from None
