"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import glob
import json
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RevisionNotFoundError,
)
from tqdm import tqdm

from autodeploy.errors import CheckpointError, OptionError, describe

logger = logging.getLogger(__name__)

_CONFIG = "config.json"
_ATTRIBUTES = ".gitattributes"  # Every repository has it.
_TEMPLATES = "*.jinja"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.codes", _TEMPLATES]
_INDEX_SUFFIX = ".index.json"
# In transformers' order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# After these errors, what is cached is all that there is: the Hub is out of reach, or the cache is read-only.
_CANNOT_DOWNLOAD = (LocalEntryNotFoundError, OfflineModeIsEnabled, GatedRepoError, PermissionError)

WeightFiles = dict[Path, set[str] | None]  # Each file with the keys that the index puts in it, or None with no index.


class _NoBar(tqdm):  # type: ignore[type-arg]
    """A hidden progress bar, for the small files, which are checked at every start."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object. Raises `CheckpointError` if the file is missing or holds anything else."""
    return _read_json(path, dict, "object")


def read_json_list(path: Path) -> list[Any]:
    """Reads a JSON array. Raises `CheckpointError` if the file is missing or holds anything else."""
    return _read_json(path, list, "array")


def _read_json(path: Path, expected: type, json_name: str) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"{str(path)!r} is missing, so this is no complete Hugging Face checkpoint.") from None
    except (OSError, ValueError) as error:
        raise damaged(path, error) from None
    if not isinstance(content, expected):
        raise damaged(path, ValueError(f"it holds no JSON {json_name}"))
    return content


def damaged(path: Path, error: Exception) -> CheckpointError:
    """Returns the error for a damaged file, with `error` as the reason."""
    return CheckpointError(f"{str(path)!r} is damaged ({describe(error)}). Delete it, and download or save it again.")


def fetch(name: str, revision: str | None, weights: bool, code: bool) -> Path:
    """Returns a checkpoint's local folder, after downloading what is missing from the Hub.

    Args:
        name: A folder or a Hub name.
        revision: A branch, tag or commit on the Hub.
        weights: Whether to download the weights, in one format. The small files are always downloaded.
        code: Whether to download the checkpoint's Python files.

    Raises:
        CheckpointError: The checkpoint cannot be found or downloaded.
        OptionError: A revision is given for a folder.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise OptionError(f"The revision {revision!r} applies to Hub names, and {name!r} is a folder.")
        return folder.absolute()
    if folder.exists():
        raise CheckpointError(f"{name!r} is a file. Pass the folder that holds config.json and the weights.")
    patterns = list(_SMALL_FILES)
    if code:
        patterns.append("*.py")
    # A pattern also matches in subfolders. Only templates are wanted from there, for additional_chat_templates.
    ignored = [f"*/{pattern}" for pattern in patterns if pattern != _TEMPLATES]
    sufficient = (_CONFIG, "tokenizer_config.json", "tokenizer.json")
    folder = _download(name, revision, patterns, sufficient, ignore_patterns=ignored, tqdm_class=_NoBar)
    if weights:
        fetch_weights(name, folder)
    return folder


def needs_download(name: str, revision: str | None) -> bool:
    """Returns whether a checkpoint is neither local nor cached with its weights. The Hub is not asked."""
    if Path(name).expanduser().exists():
        return False
    try:
        folder = _cached_snapshot(name, revision, [_CONFIG])
    except HFValidationError:  # `fetch` reports that.
        return False
    return folder is None or not has_weights(folder)


def fetch_weights(name: str, folder: Path) -> None:
    """Downloads the weights of the checkpoint `name` into its `folder`, in the first format that the Hub has."""
    if _is_local(name):
        return
    for file in _weight_file_names(folder):
        if has_weights(folder):
            return
        patterns = [glob.escape(str(path.relative_to(folder))) for path in _files_of(folder, file)]
        # With the config, something always matches, so huggingface_hub does not warn of a format that is absent.
        _download(name, folder.name, [_CONFIG, glob.escape(file), *patterns])  # The folder's name is the commit.


def list_files(name: str, folder: Path) -> list[str]:
    """Returns the names of a checkpoint's files. Those that are only on the Hub are included if it can be asked."""
    paths = [*folder.glob("*"), *folder.glob("*/*.gguf")]  # With no small files, there is no folder.
    local_files = [str(path.relative_to(folder)) for path in paths]
    if _is_local(name):
        return local_files
    try:
        return HfApi().list_repo_files(name, revision=folder.name)
    except Exception:  # Which HTTP library's errors come through differs by release.
        return local_files


def find_revision(name: str, revision: str | None) -> Path:
    """Returns the folder for the files of a repository, without downloading them. `fetch` describes the arguments."""
    if _is_local(name):
        return fetch(name, revision, weights=False, code=False)
    try:
        return _download(name, revision, [_ATTRIBUTES], tqdm_class=_NoBar)
    except CheckpointError:
        with suppress(LocalEntryNotFoundError, HFValidationError):  # Another program caches only the model's file.
            return Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
        raise


def fetch_named(name: str, folder: Path, files: Sequence[Path]) -> None:
    """Downloads these files of the repository `name`, whose paths are inside its `folder`."""
    if files and not _is_local(name):
        _download(name, folder.name, [glob.escape(str(file.relative_to(folder))) for file in files])


def fetch_files(name: str, config: str, formats: Sequence[str]) -> Path:
    """Returns the local folder of something small, such as a LoRA adapter, after downloading it if necessary.

    Args:
        name: A folder or a Hub name.
        config: The name of its config file.
        formats: The names that its weight file may have. The first that the Hub has is downloaded.

    Raises:
        CheckpointError: It cannot be found or downloaded.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise CheckpointError(f"{name!r} is a file. Pass the folder that holds {config}.")
    for file in formats:
        folder = _download(name, None, [config, file], [config], tqdm_class=_NoBar)
        if (folder / file).exists():
            break
    return folder


def fetch_inside(name: str, folder: Path, inner: str) -> Path:
    """Returns the subfolder `inner` of the checkpoint `name` in `folder`, with its config and any weights."""
    if not isinstance(inner, str) or inner != Path(inner).name or inner in ("", ".."):
        raise CheckpointError(f"{name!r} refers to {inner!r}, which is no folder inside it.")
    if not _is_local(name):
        patterns = [f"{inner}/{file}" for file in (_CONFIG, *_WEIGHT_FILES)]
        _download(name, folder.name, patterns, [f"{inner}/{_CONFIG}"], tqdm_class=_NoBar)
    return folder / inner


def _is_local(name: str) -> bool:
    return Path(name).expanduser().is_dir()


def _download(
    name: str, revision: str | None, patterns: list[str], sufficient: Sequence[str] = (), **options: Any
) -> Path:
    """Downloads the files that match `patterns`, and returns their snapshot's folder.

    transformers caches only the files that it reads. So when nothing can be downloaded, a cached snapshot is used as
    it is, if it has any one of the files in `sufficient`.
    """
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, **options))
    except HFValidationError:
        raise CheckpointError(f"{name!r} is neither an existing folder nor a Hub name like 'owner/model'.") from None
    except RevisionNotFoundError:
        raise CheckpointError(f"{name!r} has no revision {revision!r} on the Hub.") from None
    except Exception as error:  # Which HTTP library's errors come through differs by release.
        folder = _cached_snapshot(name, revision, sufficient)
        if folder and isinstance(error, _CANNOT_DOWNLOAD):
            level = logging.INFO if constants.HF_HUB_OFFLINE else logging.WARNING
            logger.log(level, "Only the cached files of %r are used (%s).", name, describe(error))
            return folder
        what = repr(name)
        if revision:
            what += f" at revision {revision!r}"
        if constants.HF_HUB_OFFLINE:
            raise CheckpointError(
                f"{what} is not in the cache, and HF_HUB_OFFLINE is set. Run once without it."
            ) from None
        raise CheckpointError(
            f"{what} is no folder, and the Hub did not give it. Check the spelling and the connection; for a gated or"
            f" private model, get access and set HF_TOKEN. ({describe(error)})"
        ) from None


def _cached_snapshot(name: str, revision: str | None, files: Iterable[str]) -> Path | None:
    """Returns the folder of a revision in the cache, if it has one of these files."""
    for file in files:
        path = try_to_load_from_cache(name, file, revision=revision)
        if isinstance(path, str):
            return Path(path.removesuffix(file))
    return None


def _weight_file_names(folder: Path) -> Sequence[str]:
    """Returns the names that the weight file or its index may have. A config can name one of its own."""
    config = folder / _CONFIG
    if not config.exists():
        return _WEIGHT_FILES
    name = read_json(config).get("transformers_weights")
    if name is None:
        return _WEIGHT_FILES
    if not _is_inside(name):
        raise damaged(config, ValueError("its transformers_weights names no file inside the folder"))
    return [name]


def _files_of(folder: Path, name: str) -> WeightFiles:
    """Returns the weight file of this name, or its shards if it is an index that exists."""
    path = folder / name
    if not name.endswith(_INDEX_SUFFIX) or not path.exists():
        return {path: None}
    weight_map = read_json(path).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(x, str) for x in weight_map.values()):
        raise damaged(path, ValueError("its weight_map does not name files"))
    keys_by_shard: dict[str, set[str]] = {}
    for key, shard in weight_map.items():
        keys_by_shard.setdefault(shard, set()).add(key)
    if not all(map(_is_inside, keys_by_shard)):
        raise damaged(path, ValueError("its weight_map names a file outside the folder"))
    return {folder / shard: keys_by_shard[shard] for shard in sorted(keys_by_shard)}


def _is_inside(name: Any) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts


def has_weights(folder: Path) -> bool:
    """Returns whether a folder has all the weight files of some format."""
    return any(all(map(Path.exists, _files_of(folder, name))) for name in _weight_file_names(folder))


def weight_files(folder: Path) -> WeightFiles:
    """Returns the weight files of the first format that is complete in a folder.

    An index may be there without its shards, since it is downloaded with the small files.

    Raises:
        CheckpointError: No format is complete.
    """
    names = _weight_file_names(folder)
    missing_shards = []
    for name in names:
        files = _files_of(folder, name)
        if all(path.exists() for path in files):
            return files
        missing_shards += [path for path, keys in files.items() if keys and not path.exists()]
    if missing_shards:
        shard = str(missing_shards[0])
        raise CheckpointError(f"The shard {shard!r} is missing. Download or copy the checkpoint again.")
    wanted = " or ".join(dict.fromkeys(name.removesuffix(_INDEX_SUFFIX) for name in names))
    raise CheckpointError(f"{str(folder)!r} has no {wanted}. Download or copy the checkpoint again.")


def nested_weight_files(folder: Path) -> list[Path]:
    """Returns the weight files that lie in subfolders, where a listing of the folder misses them."""
    try:
        return [path for path in weight_files(folder) if path.parent != folder]
    except CheckpointError:  # Whoever reads the weights reports that.
        return []
