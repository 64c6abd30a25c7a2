"""Makes the system refuse writes, as it does on a full disk."""

import resource
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def room_for(num_bytes):
    """No file of this process can grow beyond that size. Python ignores the signal, so a write fails with an error."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, limits[1]))
    try:
        with patch("sys.dont_write_bytecode", True):  # An import would leave a truncated file.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
