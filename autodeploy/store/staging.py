"""Makes a folder appear or vanish in one step, by way of a hidden staging folder beside it."""

import ctypes
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = ".autodeploy-draft-"
# Arguments of Linux's renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """Yields a new, empty folder in `parent`, and removes whatever has its name afterwards.

    The folder is locked meanwhile, which tells other processes that its writer is alive.
    """
    while True:
        folder = parent / _new_name()
        folder.mkdir()
        with suppress(FileNotFoundError), _opened(folder) as handle:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(handle, fcntl.LOCK_EX)
            if folder.exists():  # Another process may have removed it before it was locked.
                lock = os.dup(handle)
                break
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lock)


def remove_abandoned(parent: Path) -> None:
    """Removes the staging folders that killed writers have left in `parent`."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), _opened(folder) as handle:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)


def remove(path: Path) -> None:
    """Removes a folder. It is renamed first, so that no reader finds half of it."""
    with suppress(FileNotFoundError):
        hidden = path.rename(path.with_name(_new_name()))
        shutil.rmtree(hidden, ignore_errors=True)


def sync(path: Path) -> None:
    """Waits until a file, or the list of a folder's files, is on the disk."""
    with _opened(path) as handle:
        os.fsync(handle)


def exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, and returns whether the system could."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None:
        return False
    status: int = rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return status == 0


def _new_name() -> str:
    return f"{_PREFIX}{uuid.uuid4().hex}"


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    handle = os.open(path, os.O_RDONLY)
    try:
        yield handle
    finally:
        os.close(handle)
