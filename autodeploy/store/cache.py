"""The compile cache: the folders under `cache_dir`. No failure of the cache stops a start."""

import hashlib
import json
import logging
import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autodeploy.errors import CheckpointError, describe
from autodeploy.store import staging
from autodeploy.store.folder import Folder, writing

logger = logging.getLogger(__name__)

KEY_LENGTH = 32
LARGE_BYTES = 2**30  # An entry of this size takes seconds to write.

_being_written: dict[Path, threading.Thread] = {}  # Python waits for these threads at exit.
os.register_at_fork(after_in_child=_being_written.clear)


def wait_for_writers() -> None:
    """Waits until the entries that `add_soon` has begun are written."""
    for writer in list(_being_written.values()):
        writer.join()


def key_of(inputs: dict[str, Any]) -> str | None:
    """Returns the key for all that shapes an entry, or None if some of that is no plain data."""
    try:
        text = json.dumps(inputs, sort_keys=True)
    except TypeError:
        return None
    return hashlib.sha256(text.encode()).hexdigest()[:KEY_LENGTH]


@dataclass
class Entry:
    """One folder of the cache, as `autodeploy cache` lists it."""

    path: Path
    size: int  # In bytes.
    last_used: float
    manifest: dict[str, Any]  # Empty if the manifest is damaged.


class CompileCache:
    """Stored folders by key, of which the least recently used are evicted. Many processes may share it.

    Args:
        cache_dir: The option of that name. None stands for `autodeploy` in the user's cache folder.
        max_bytes: The most that all entries may take together.
    """

    def __init__(self, cache_dir: str | None, max_bytes: float = float("inf")) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        root = os.path.expanduser(cache_dir or f"{home}/autodeploy")
        self.path = Path(root).absolute() / "deployments"
        self.max_bytes = max_bytes

    def has(self, key: str) -> bool:
        """Returns whether there is an entry with this key, or this process is writing one."""
        return self.path / key in _being_written or os.path.exists(self.path / key)

    def open(self, key: str) -> Folder | None:
        """Returns the entry with this key, if there is one, and marks it as used.

        Raises:
            CheckpointError: Its manifest is damaged.
        """
        path = self.path / key
        writer = _being_written.get(path)
        if writer:
            writer.join()
        if not os.path.exists(path):
            return None
        with suppress(OSError):
            os.utime(path)
        return Folder(path)

    def add(self, key: str, manifest: dict[str, Any], write: Callable[[Path], None], size: int) -> None:
        """Adds an entry, and evicts others to make room. Any failure is only logged.

        Args:
            key: `KEY_LENGTH` hexadecimal digits.
            manifest: What the manifest says about the model.
            write: Writes the entry's files into the empty folder that it is given.
            size: About how many bytes they will take.
        """
        try:
            if size > self.max_bytes:
                raise ValueError("it is larger than cache_max_gb")
            self._evict_down_to(self.max_bytes - size)
            with writing(self.path / key, manifest) as folder:
                write(folder)
            self._evict_down_to(self.max_bytes)
        except Exception as error:
            logger.warning(
                "The compiled model is not cached in %r, so the next start is as slow (%s). Set cache_dir to a folder"
                " with room, or cache_max_gb=0 to do without.",
                str(self.path.parent),
                describe(error),
            )

    def add_soon(self, key: str, manifest: dict[str, Any], write: Callable[[Path], None], size: int) -> None:
        """As `add`, but a large entry is written on another thread, and so is any that comes after one."""
        if size < LARGE_BYTES and not _being_written:
            self.add(key, manifest, write, size)
            return
        path = self.path / key
        earlier_writers = list(_being_written.values())

        def add_in_turn() -> None:
            is_registered.wait()
            for earlier in earlier_writers:
                earlier.join()
            self.add(key, manifest, write, size)
            _being_written.pop(path, None)

        is_registered = threading.Event()
        writer = threading.Thread(target=add_in_turn, name="autodeploy-cache", daemon=False)
        writer.start()
        _being_written[path] = writer
        is_registered.set()

    def discard(self, key: str) -> bool:
        """Removes an entry, and returns whether it is gone."""
        with suppress(OSError):
            staging.remove(self.path / key)
        return not os.path.exists(self.path / key)

    def entries(self) -> list[Entry]:
        """Returns the entries, the least recently used first. Anything else in the folder is left alone."""
        entries = []
        for path in self.path.glob("*"):
            if re.fullmatch(f"[0-9a-f]{{{KEY_LENGTH}}}", path.name):
                with suppress(OSError):  # Another process may remove it meanwhile.
                    entries.append(_read_entry(path))
        return sorted(entries, key=lambda entry: entry.last_used)

    def clear(self) -> None:
        """Removes every entry, and what killed writers have left."""
        staging.remove_abandoned(self.path)
        for entry in self.entries():
            staging.remove(entry.path)

    def _evict_down_to(self, max_bytes: float) -> None:
        entries = self.entries()
        while sum(entry.size for entry in entries) > max_bytes:
            oldest = entries.pop(0)
            staging.remove(oldest.path)


def _read_entry(path: Path) -> Entry:
    size = sum(file.stat().st_size for file in path.iterdir())
    entry = Entry(path, size, path.stat().st_mtime, manifest={})
    with suppress(CheckpointError):
        entry.manifest = Folder(path).manifest
    return entry
