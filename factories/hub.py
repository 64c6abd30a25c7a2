"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import HFValidationError, RevisionNotFoundError
from tqdm import tqdm

from autodeploy.errors import CheckpointError, OptionError, describe

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja"]
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # In order of preference. Either may be sharded.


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
    folder = _download(name, revision, patterns, tqdm_class=_NoBar)
    if not weights:
        return folder
    formats = [_files_of(folder, file) for file in _WEIGHT_FILES]
    if any(all(path.exists() for path in files) for files in formats):
        return folder
    for files in formats:
        _download(name, folder.name, [path.name for path in files])  # The folder's name is the commit.
        if any(path.exists() for path in files):
            break
    return folder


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
        folder = _download(name, None, [config, file], tqdm_class=_NoBar)
        if (folder / file).exists():
            break
    return folder


def fetch_inside(name: str, folder: Path, inner: str) -> Path:
    """Returns the subfolder `inner` of the checkpoint `name` in `folder`, with its config and any weights."""
    if not isinstance(inner, str) or inner != Path(inner).name or inner in ("", ".."):
        raise CheckpointError(f"{name!r} refers to {inner!r}, which is no folder inside it.")
    if not Path(name).expanduser().is_dir():
        _download(name, folder.name, [f"{inner}/{file}" for file in ("config.json", *_WEIGHT_FILES)], tqdm_class=_NoBar)
    return folder / inner


def _download(name: str, revision: str | None, patterns: list[str], **options: Any) -> Path:
    ignored = [] if "/" in patterns[0] else ["*/*"]  # Subfolders are left out, unless the patterns name one.
    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored, **options)
        )
    except HFValidationError:
        raise CheckpointError(f"{name!r} is neither an existing folder nor a Hub name like 'owner/model'.") from None
    except RevisionNotFoundError:
        raise CheckpointError(f"{name!r} has no revision {revision!r} on the Hub.") from None
    except Exception as error:  # Which HTTP library's errors come through differs by release.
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


def _files_of(folder: Path, file: str) -> list[Path]:
    """Returns the weight file of this name, or the shards that its index lists."""
    index = folder / f"{file}.index.json"
    if (folder / file).exists() or not index.exists():
        return [folder / file]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_file_name, shards.values())):
        raise damaged(index, ValueError("its weight_map does not name files in the same folder"))
    return [folder / shard for shard in sorted(set(shards.values()))]


def _is_file_name(value: Any) -> bool:
    return isinstance(value, str) and value == Path(value).name


def weight_files(folder: Path) -> list[Path]:
    """Returns the weight files of the first format that is complete in a folder.

    An index may be there without its shards, since it is downloaded with the small files.

    Raises:
        CheckpointError: No format is complete.
    """
    missing_shards = []
    for file in _WEIGHT_FILES:
        files = _files_of(folder, file)
        if all(path.exists() for path in files):
            return files
        missing_shards += [path for path in files if path.name != file and not path.exists()]
    if missing_shards:
        shard = str(missing_shards[0])
        raise CheckpointError(f"The shard {shard!r} is missing. Download or copy the checkpoint again.")
    raise CheckpointError(
        f"{str(folder)!r} has no {' or '.join(_WEIGHT_FILES)}. For random weights, pass skip_loading_weights=True."
    )
