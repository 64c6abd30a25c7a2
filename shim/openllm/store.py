"""The local model store.

The files stay in the Hugging Face cache. For each complete import, a small file under `cache_dir` records the folder.
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from autodeploy.config.llm_args import LlmArgs
from autodeploy.errors import CheckpointError, describe
from autodeploy.factories import lora
from autodeploy.factories.model_source import stamp
from autodeploy.store import gguf_files, hub
from autodeploy.store.cache import CompileCache
from autodeploy.store.folder import is_stored


class Tag(NamedTuple):
    """The name and version of a model. It prints as "name:version"."""

    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name}:{self.version}"


class StoredModel(NamedTuple):
    """An imported model: its tag and its local folder."""

    tag: Tag
    path: str


class Store:
    """The local files of one model and its adapters. It stays with the first commit that it sees."""

    def __init__(self, args: LlmArgs, version: str | None) -> None:
        if gguf_files.is_gguf(args.model):
            raise CheckpointError(
                f"OpenLLM's store holds folders. Load the GGUF file {args.model!r} with autodeploy.LLM."
            )
        self._args = args
        self._version = version
        self._records = CompileCache(args.cache_dir).path.with_name("imported")
        self._local = _as_folder(args.model)
        self._commit: str | None = None
        self._adapter_folders: dict[str, Path] = {}
        self._adapter_hashes: dict[str, tuple[object, str]] = {}  # With the stamps of the files that were hashed.
        if self._local:
            self.name = self._local.name
        else:
            self.name = re.sub(r"[^a-zA-Z0-9]+", "-", args.model)

    @cached_property
    def tag(self) -> Tag:
        """The model's name and version. Finding them downloads no weights."""
        return Tag(f"pt-{self.name.lower()}", self._resolve_version())

    def _resolve_version(self) -> str:
        if self._local:
            return self._version or _content_hash(self._local)
        return self.folder(weights=False).name  # A snapshot's folder is named after its commit.

    def folder(self, weights: bool = True, refresh: bool = False) -> Path:
        """Returns the model's folder. The Hub is contacted only if the model was not imported, or with `refresh`."""
        if self._local:
            return self._local
        revision = self._commit or self._version
        folder = None
        if not refresh:
            folder = self._lookup(self._key(revision), hub.weight_files)
        if folder is None:
            folder = self._fetch(revision, weights)
        self._commit = folder.name
        return folder

    def adapter_folder(self, name: str, refresh: bool = False) -> Path:
        """Returns the local folder of the adapter with this path or Hub name."""
        folder = _as_folder(name) or self._adapter_folders.get(name)
        if folder is None and not refresh:
            folder = self._lookup(name, _check_adapter)
        if folder is None:
            folder = hub.fetch_files(name, lora.CONFIG, lora.WEIGHT_FILES)
        self._adapter_folders[name] = folder
        return folder

    def adapter_hash(self, name: str) -> str:
        """Hashes an adapter's files as they are now, since the engine reads them again when they change."""
        folder = self._adapter_folders.get(name) or self.adapter_folder(name)
        stamps = {}
        for file in (lora.CONFIG, *lora.WEIGHT_FILES):
            file_stamp = stamp(folder / file)
            if file_stamp:
                stamps[file] = file_stamp
        if name in self._adapter_hashes:
            old_stamps, old_hash = self._adapter_hashes[name]
            if not stamps or stamps == old_stamps:  # The engine keeps an adapter whose files have gone.
                return old_hash
        new_hash = _hash(folder, map(Path, stamps))
        self._adapter_hashes[name] = (stamps, new_hash)
        return new_hash

    def add(self, adapters: list[str], refresh: bool) -> StoredModel:
        """Imports the model and these adapters. With `refresh`, also those that were imported before."""
        folder = self.folder(refresh=refresh)
        if not is_stored(str(folder)):
            hub.weight_files(folder)  # Raises if they are incomplete.
        if not self._local:
            for revision in (self._version, self._commit):
                self._record(self._key(revision), folder)
        for name in adapters:
            if not _as_folder(name):
                self._record(name, self.adapter_folder(name, refresh))
        return StoredModel(self.tag, str(folder))

    def _fetch(self, revision: str | None, weights: bool) -> Path:
        if not weights:
            return hub.fetch(self._args.model, revision, weights=False, code=self._args.trust_remote_code)
        factory = self._args.model_copy(update={"revision": revision}).create_factory()
        factory.prefetch_checkpoint()
        _ = factory.pooling  # Reading it fetches the inner folders of sentence-transformers.
        return Path(factory.model)

    def _key(self, revision: str | None) -> str:
        key = f"{self._args.model}@{revision or 'main'}"
        if self._args.trust_remote_code:
            key += "+code"
        return key

    def _record_file(self, key: str) -> Path:
        return self._records / quote(key, safe="")

    def _lookup(self, key: str, check: Callable[[Path], object]) -> Path | None:
        """Returns the folder that is recorded under `key`, or None if there is none or `check` raises for it."""
        with suppress(OSError, ValueError):  # There is no record, or the Hub's cache has been cleared since.
            folder = Path(self._record_file(key).read_text())
            check(folder)
            if folder.is_absolute():
                return folder
        return None

    def _record(self, key: str, folder: Path) -> None:
        if self._lookup(key, Path.stat) == folder:  # A store that is complete may be read-only.
            return
        try:
            self._records.mkdir(parents=True, exist_ok=True)
            self._record_file(key).write_text(str(folder))
        except OSError as error:
            raise CheckpointError(
                f"The import cannot be recorded in {str(self._records)!r} ({describe(error)}). Set cache_dir to a"
                " folder that can be written."
            ) from None


def _as_folder(name: str) -> Path | None:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder.resolve()
    return None


def _check_adapter(folder: Path) -> None:
    if not any((folder / name).exists() for name in lora.WEIGHT_FILES):
        raise FileNotFoundError(folder)


def _content_hash(folder: Path) -> str:
    """Hashes the names and bytes of all files that are not hidden, so that a copy has the same hash."""
    names = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return _hash(folder, [name for name in names if not _is_hidden(name)])


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _hash(folder: Path, names: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for name in names:
        with (folder / name).open("rb") as file:
            digest.update(bytes(name) + b"\0" + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]
