"""A folder whose manifest lists its files with their checksums, and which appears whole or not at all."""

import ctypes
import fcntl
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from autodeploy import __version__
from autodeploy.errors import CheckpointError, OptionError, describe

FORMAT = 1
MANIFEST = "autodeploy.json"
_DRAFT = ".autodeploy-draft-"


def is_stored(path: str | Path) -> bool:
    """Also without the manifest, so that its loss is reported as that."""
    return any(os.path.isfile(os.path.join(os.path.expanduser(path), name)) for name in (MANIFEST, "blueprint.json"))


class Folder:
    def __init__(self, path: Path) -> None:
        """Reads the manifest alone."""
        self.path = path
        with self.reading(MANIFEST):
            self.manifest: dict[str, Any] = json.loads((path / MANIFEST).read_bytes())
            if (version := self.manifest["format"]) > FORMAT:
                raise CheckpointError(
                    f"The artifact {str(path)!r} has format {version}, and this release reads up to {FORMAT}. Upgrade"
                    " autodeploy, or build the artifact again with this release."
                )
            self.files: dict[str, dict[str, int]] = dict(self.manifest["files"])
            if any(name != Path(name).name for name in self.files):
                raise ValueError("it lists a file outside the folder")

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Whatever goes wrong inside is damage to this file."""
        try:
            yield
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:
            raise CheckpointError(
                f"The artifact {str(self.path)!r} is damaged in {name} ({describe(error)}). Copy or build it again."
            ) from None

    def checked(self, name: str) -> Path:
        with self.reading(name):
            if _summary(self.path / name) != self.files[name]:
                raise ValueError("its size or checksum is not the manifest's")
        return self.path / name

    def json(self, name: str) -> Any:
        with self.reading(name):
            return json.loads(self.checked(name).read_bytes())


def _summary(path: Path) -> dict[str, int]:
    checksum = 0
    buffer = memoryview(bytearray(1 << 20))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            checksum = zlib.crc32(buffer[:count], checksum)
        return {"bytes": file.tell(), "crc32": checksum}


def check_replaceable(path: Path) -> None:
    """Only an earlier artifact may be written over, and none that holds other files too."""
    if not os.path.lexists(path):
        return
    if os.path.ismount(path) or path.resolve() == Path.cwd():
        raise OptionError(f"{str(path)!r} is a mount point or the current folder, which stay put. Name a folder in it.")
    try:
        others = {entry.name for entry in path.iterdir()}
        others -= {MANIFEST, *Folder(path).files} if others else set()
    except OSError:
        others = {path.name}
    if others:
        raise OptionError(
            f"{str(path)!r} holds something other than an artifact, which saving would replace. Name a new or empty"
            " folder, or remove it first."
        )


@contextmanager
def writing(path: Path, manifest: dict[str, Any]) -> Iterator[Path]:
    """Yields an empty folder beside `path`, which takes its place once it is complete and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_drafts(path.parent)
    with _draft(path.parent) as draft:
        yield draft
        files = {file.name: _summary(file) for file in sorted(draft.iterdir())}
        content = {"format": FORMAT, "written_by": f"autodeploy {__version__}", **manifest, "files": files}
        (draft / MANIFEST).write_text(json.dumps(content, indent=2) + "\n")
        for file in draft.iterdir():
            file.chmod(draft.stat().st_mode & 0o666)  # safetensors writes for its owner alone.
            _sync(file)
        _sync(draft)
        _publish(draft, path)
        _sync(path.parent)


@contextmanager
def _draft(parent: Path) -> Iterator[Path]:
    """Its lock tells other processes that the writer lives."""
    while True:
        (draft := parent / f"{_DRAFT}{uuid.uuid4().hex}").mkdir()
        with suppress(FileNotFoundError), _opened(draft) as handle:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(handle, fcntl.LOCK_EX)
            if draft.exists():  # Another process may have cleared it away before it was locked.
                handle = os.dup(handle)
                break
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        os.close(handle)


def remove_drafts(parent: Path) -> None:
    """Those that a killed writer has left."""
    for draft in parent.glob(f"{_DRAFT}*"):
        with suppress(OSError), _opened(draft) as handle:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(draft)


def remove(path: Path) -> None:
    """No reader finds half of it."""
    with suppress(FileNotFoundError):
        shutil.rmtree(path.rename(path.with_name(f"{_DRAFT}{uuid.uuid4().hex}")), ignore_errors=True)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    handle = os.open(path, os.O_RDONLY)
    try:
        yield handle
    finally:
        os.close(handle)


def _sync(path: Path) -> None:
    with _opened(path) as handle:
        os.fsync(handle)


def _publish(draft: Path, path: Path) -> None:
    try:
        draft.rename(path)
    except OSError:
        if not is_stored(path):
            raise
        check_replaceable(path)
        if not _exchange(draft, path):
            remove(path)
            draft.rename(path)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system can."""
    current_folder, exchange = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE.
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and not rename(current_folder, bytes(first), current_folder, bytes(second), exchange))
