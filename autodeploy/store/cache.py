"""The folders under `cache_dir`. None of its faults stops a start."""

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autodeploy.errors import CheckpointError, describe
from autodeploy.store.folder import Folder, remove, remove_drafts, writing

logger = logging.getLogger(__name__)

KEY_LENGTH = 32


@dataclass
class Entry:
    path: Path
    size: int
    last_used: float
    manifest: dict[str, Any]  # Empty if it is damaged.


class CompileCache:
    def __init__(self, cache_dir: str | None, max_bytes: float = float("inf")) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        self.path = Path(os.path.expanduser(cache_dir or f"{home}/autodeploy")).absolute() / "deployments"
        self.max_bytes = max_bytes

    def open(self, key: str) -> Folder | None:
        """Raises if the entry is damaged."""
        if not os.path.exists(path := self.path / key):
            return None
        with suppress(OSError):
            os.utime(path)
        return Folder(path)

    def add(self, key: str, manifest: dict[str, Any], write: Callable[[Path], None], size: int) -> None:
        """`size` is about what it will take."""
        try:
            if size > self.max_bytes:
                raise ValueError("it is larger than cache_max_gb")
            self._shrink(self.max_bytes - size)
            with writing(self.path / key, manifest) as draft:
                write(draft)
            self._shrink(self.max_bytes)
        except Exception as error:
            logger.warning(
                "The deployment is not cached in %r, so the next start is as slow (%s). Set cache_dir to a folder with"
                " room, or cache_max_gb=0 to do without.",
                *(str(self.path.parent), describe(error)),
            )

    def discard(self, key: str) -> bool:
        with suppress(OSError):
            remove(self.path / key)
        return not os.path.exists(self.path / key)

    def entries(self) -> list[Entry]:
        """The least recently used first. Whatever else lies in the folder is left alone."""
        entries = []
        for path in self.path.glob("*"):
            if re.fullmatch(f"[0-9a-f]{{{KEY_LENGTH}}}", path.name):
                with suppress(OSError):  # Another process may remove it meanwhile.
                    size = sum(file.stat().st_size for file in path.iterdir())
                    entries.append(entry := Entry(path, size, path.stat().st_mtime, {}))
                    with suppress(CheckpointError):
                        entry.manifest = Folder(path).manifest
        return sorted(entries, key=lambda entry: entry.last_used)

    def clear(self) -> None:
        remove_drafts(self.path)
        for entry in self.entries():
            remove(entry.path)

    def _shrink(self, max_bytes: float) -> None:
        entries = self.entries()
        while sum(entry.size for entry in entries) > max_bytes:
            remove(entries.pop(0).path)
