"""The local store. The files lie in the Hub's cache, and a note under `cache_dir` says where they are complete."""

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
from autodeploy.factories import hub, lora
from autodeploy.factories.model_source import stamp
from autodeploy.store.cache import CompileCache
from autodeploy.store.folder import is_stored


class Tag(NamedTuple):
    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name}:{self.version}"


class StoredModel(NamedTuple):
    tag: Tag
    path: str


class Store:
    """One model and its adapters. It keeps to the commit that it first sees."""

    def __init__(self, args: LlmArgs, version: str | None) -> None:
        self._args = args
        self._version = version
        self._notes = CompileCache(args.cache_dir).path.with_name("imported")
        self._local = _as_folder(args.model)
        self._commit: str | None = None
        self._adapter_folders: dict[str, Path] = {}
        self._adapter_hashes: dict[str, tuple[object, str]] = {}  # With the stamps of the files that were hashed.
        self.name = self._local.name if self._local else re.sub(r"[^a-zA-Z0-9]+", "-", args.model)

    @cached_property
    def tag(self) -> Tag:
        """It downloads no weights."""
        version = (self._version or _content_hash(self._local)) if self._local else self.folder(weights=False).name
        return Tag(f"pt-{self.name.lower()}", version)

    def folder(self, weights: bool = True, refresh: bool = False) -> Path:
        """The Hub is asked only for a model that was not imported, or with `refresh`."""
        if self._local:
            return self._local
        revision = self._commit or self._version
        noted = None if refresh else self._recall(self._key(revision), hub.weight_files)
        folder = noted or self._fetch(revision, weights)
        self._commit = folder.name
        return folder

    def adapter_folder(self, name: str, refresh: bool = False) -> Path:
        known = _as_folder(name) or self._adapter_folders.get(name)
        known = known or (None if refresh else self._recall(name, _check_adapter))
        self._adapter_folders[name] = known or hub.fetch_files(name, lora.CONFIG, lora.WEIGHT_FILES)
        return self._adapter_folders[name]

    def adapter_hash(self, name: str) -> str:
        """Of its files as they are now, since the engine reads them again when they change."""
        folder = self._adapter_folders.get(name) or self.adapter_folder(name)
        stamps = {file: found for file in (lora.CONFIG, *lora.WEIGHT_FILES) if (found := stamp(folder / file))}
        known = self._adapter_hashes.get(name)
        if not known or (stamps and stamps != known[0]):  # The engine keeps an adapter whose files have gone.
            self._adapter_hashes[name] = stamps, _hash(folder, map(Path, stamps))
        return self._adapter_hashes[name][1]

    def add(self, adapters: list[str], refresh: bool) -> StoredModel:
        folder = self.folder(refresh=refresh)
        if not is_stored(str(folder)):
            hub.weight_files(folder)  # Raises if they are incomplete.
        if not self._local:
            for revision in (self._version, self._commit):
                self._note(self._key(revision), folder)
        for name in adapters:
            if not _as_folder(name):
                self._note(name, self.adapter_folder(name, refresh))
        return StoredModel(self.tag, str(folder))

    def _fetch(self, revision: str | None, weights: bool) -> Path:
        if not weights:
            return hub.fetch(self._args.model, revision, weights=False, code=self._args.trust_remote_code)
        factory = self._args.model_copy(update={"revision": revision}).create_factory()
        factory.prefetch_checkpoint()
        _ = factory.pooling  # Reading it fetches the inner folders of sentence-transformers.
        return Path(factory.model)

    def _key(self, revision: str | None) -> str:
        return f"{self._args.model}@{revision or 'main'}{'+code' * self._args.trust_remote_code}"

    def _recall(self, key: str, check: Callable[[Path], object]) -> Path | None:
        with suppress(OSError, ValueError):  # There is no note, or the Hub's cache has been cleared since.
            check(folder := Path((self._notes / quote(key, safe="")).read_text()))
            return folder if folder.is_absolute() else None
        return None

    def _note(self, key: str, folder: Path) -> None:
        if self._recall(key, Path.stat) == folder:  # A store that is complete may be read-only.
            return
        try:
            self._notes.mkdir(parents=True, exist_ok=True)
            (self._notes / quote(key, safe="")).write_text(str(folder))
        except OSError as error:
            raise CheckpointError(
                f"The import cannot be noted in {str(self._notes)!r} ({describe(error)}). Set cache_dir to a folder"
                " that can be written."
            ) from None


def _as_folder(name: str) -> Path | None:
    return folder.resolve() if (folder := Path(name).expanduser()).is_dir() else None


def _check_adapter(folder: Path) -> None:
    if not any((folder / name).exists() for name in lora.WEIGHT_FILES):
        raise FileNotFoundError(folder)


def _content_hash(folder: Path) -> str:
    """Of the names and bytes of all files that are not hidden, so a copy has the same."""
    names = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return _hash(folder, (name for name in names if not any(part.startswith(".") for part in name.parts)))


def _hash(folder: Path, names: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for name in names:
        with (folder / name).open("rb") as file:
            digest.update(bytes(name) + b"\0" + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]
