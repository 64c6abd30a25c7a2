"""A stored folder: its manifest lists its files with their checksums, and it appears whole or not at all."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from autodeploy import __version__
from autodeploy.errors import CheckpointError, OptionError, describe
from autodeploy.store import staging
from autodeploy.store.schemas import FileSummary, FormatHeader, Manifest

FORMAT = 3
MANIFEST = "autodeploy.json"
MODEL_FILE = "blueprint.json"


def is_stored(path: str | Path) -> bool:
    """Whether this is a stored folder. One that has lost its manifest counts, so that the loss is reported as that."""
    folder = os.path.expanduser(path)
    return any(os.path.isfile(os.path.join(folder, name)) for name in (MANIFEST, MODEL_FILE))


class Folder:
    """An artifact or a cache entry, opened for reading. Opening it reads only the manifest.

    Args:
        path: The folder.

    Raises:
        CheckpointError: The manifest is damaged, or has a newer format.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.reading(MANIFEST):
            self.manifest: dict[str, Any] = json.loads((path / MANIFEST).read_bytes())
            version = FormatHeader.model_validate(self.manifest).format
            if version > FORMAT:
                raise CheckpointError(
                    f"The artifact {str(path)!r} has format {version}, and this release reads up to {FORMAT}. Upgrade"
                    " autodeploy, or build the artifact again with this release."
                )
            self.files = Manifest.model_validate(self.manifest).files
            if any(name != Path(name).name for name in self.files):
                raise ValueError("it lists a file outside the folder")

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Turns any error inside the block into a `CheckpointError` that names this file as damaged."""
        try:
            yield
        except (CheckpointError, MemoryError):
            raise
        except Exception as error:
            cause = _describe_damage(error)
            raise CheckpointError(
                f"The artifact {str(self.path)!r} is damaged in {name} ({cause}). Copy or build it again."
            ) from None

    def checked(self, name: str) -> Path:
        """Returns the path of a file, after comparing all of it with the manifest."""
        with self.reading(name):
            if _summarize(self.path / name) != self.files[name]:
                raise ValueError("its size or checksum is not the manifest's")
        return self.path / name

    def json(self, name: str) -> Any:
        """Returns the content of a JSON file, after comparing it with the manifest."""
        with self.reading(name):
            return json.loads(self.checked(name).read_bytes())


def _describe_damage(error: Exception) -> str:
    """Returns one line. For JSON that breaks its schema, it names the first key that is wrong."""
    if not isinstance(error, ValidationError):
        return describe(error)
    first = error.errors()[0]
    key = ".".join(map(str, first["loc"])) or "its content"
    return f"{key}: {first['msg']}"


def _summarize(path: Path) -> FileSummary:
    checksum = 0
    buffer = memoryview(bytearray(1 << 20))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            checksum = zlib.crc32(buffer[:count], checksum)
        return FileSummary(bytes=file.tell(), crc32=checksum)


def check_replaceable(path: Path) -> None:
    """Checks that saving to `path` would destroy nothing but an earlier artifact.

    Raises:
        OptionError: The path holds other files, or cannot be renamed.
    """
    if not os.path.lexists(path):
        return
    if os.path.ismount(path) or path.resolve() == Path.cwd():
        raise OptionError(f"{str(path)!r} is a mount point or the current folder, which stay put. Name a folder in it.")
    if _holds_other_files(path):
        raise OptionError(
            f"{str(path)!r} holds something other than an artifact, which saving would replace. Name a new or empty"
            " folder, or remove it first."
        )


def check_writable(path: Path) -> None:
    """Checks that a stored folder can be made at `path`, by making an empty one in the nearest folder above it.

    Raises:
        CheckpointError: It cannot.
    """
    parent = next(folder for folder in path.absolute().parents if os.path.exists(folder))
    try:
        with staging.staging_folder(parent):
            pass
    except OSError as error:
        raise CheckpointError(
            f"Cannot write the artifact {str(path)!r} in {str(parent)!r} ({error.strerror}). Name a writable folder on"
            " a disk with room."
        ) from None


def _holds_other_files(path: Path) -> bool:
    try:
        names = {entry.name for entry in path.iterdir()}
        if not names:
            return False
        return not names <= {MANIFEST, *Folder(path).files}
    except OSError:  # It is no folder, or has no manifest that can be read.
        return True


@contextmanager
def writing(path: Path, manifest: dict[str, Any]) -> Iterator[Path]:
    """Writes a stored folder, which takes the place of `path` once it is complete and on the disk.

    Args:
        path: Where the folder is to appear. An earlier stored folder there is replaced.
        manifest: What the manifest says about the model. The format and the list of files are added.

    Yields:
        An empty folder beside `path`, for the caller to fill.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    staging.remove_abandoned(path.parent)
    with staging.staging_folder(path.parent) as folder:
        yield folder
        _write_manifest(folder, manifest)
        for file in folder.iterdir():
            file.chmod(folder.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read.
            staging.sync(file)
        staging.sync(folder)
        _publish(folder, path)
        staging.sync(path.parent)


def _write_manifest(folder: Path, description: dict[str, Any]) -> None:
    files = {file.name: _summarize(file) for file in sorted(folder.iterdir())}
    manifest = Manifest(format=FORMAT, written_by=f"autodeploy {__version__}", files=files, **description)
    content = manifest.model_dump(exclude_unset=True)
    (folder / MANIFEST).write_text(json.dumps(content, indent=2) + "\n")


def _publish(folder: Path, path: Path) -> None:
    """Renames the staging folder to `path`, in place of an earlier stored folder if there is one."""
    try:
        folder.rename(path)
    except OSError:
        if not is_stored(path):
            raise
        check_replaceable(path)
        if not staging.exchange(folder, path):
            staging.remove(path)
            folder.rename(path)
