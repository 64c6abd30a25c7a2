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
    """For the small files, which are checked at every start."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def read_json(path: Path) -> dict[str, Any]:
    return _read_json(path, dict, "object")


def read_json_list(path: Path) -> list[Any]:
    return _read_json(path, list, "array")


def _read_json(path: Path, kind: type, name: str) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"{str(path)!r} is missing, so this is no complete Hugging Face checkpoint.") from None
    except (OSError, ValueError) as error:
        raise damaged(path, error) from None
    if not isinstance(content, kind):
        raise damaged(path, ValueError(f"it holds no JSON {name}"))
    return content


def damaged(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(f"{str(path)!r} is damaged ({describe(error)}). Delete it, and download or save it again.")


def fetch(name: str, revision: str | None, weights: bool, code: bool) -> Path:
    """The checkpoint's folder. From the Hub come the small files and, if asked for, one format of weights."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise OptionError(f"The revision {revision!r} applies to Hub names, and {name!r} is a folder.")
        return folder.absolute()
    if folder.exists():
        raise CheckpointError(f"{name!r} is a file. Pass the folder that holds config.json and the weights.")
    folder = _download(name, revision, _SMALL_FILES + (["*.py"] if code else []), tqdm_class=_NoBar)
    formats = [_files_of(folder, file) for file in _WEIGHT_FILES] if weights else []
    if any(all(path.exists() for path in files) for files in formats):
        return folder
    for files in formats:
        _download(name, folder.name, [path.name for path in files])  # The folder's name is the commit.
        if any(path.exists() for path in files):
            break
    return folder


def fetch_files(name: str, config: str, formats: Sequence[str]) -> Path:
    """The folder of something small, such as an adapter. From the Hub comes the first of the formats that it has."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if folder.exists():
        raise CheckpointError(f"{name!r} is a file. Pass the folder that holds {config}.")
    for file in formats:
        if ((folder := _download(name, None, [config, file], tqdm_class=_NoBar)) / file).exists():
            break
    return folder


def fetch_inside(name: str, folder: Path, inner: str) -> Path:
    """A folder inside that of the checkpoint `name`, with its config and any weights."""
    if not isinstance(inner, str) or inner != Path(inner).name or inner in ("", ".."):
        raise CheckpointError(f"{name!r} refers to {inner!r}, which is no folder inside it.")
    if not Path(name).expanduser().is_dir():
        _download(name, folder.name, [f"{inner}/{file}" for file in ("config.json", *_WEIGHT_FILES)], tqdm_class=_NoBar)
    return folder / inner


def _download(name: str, revision: str | None, patterns: list[str], **options: Any) -> Path:
    try:
        ignored = [] if "/" in patterns[0] else ["*/*"]
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored, **options)
        )
    except HFValidationError:
        raise CheckpointError(f"{name!r} is neither an existing folder nor a Hub name like 'owner/model'.") from None
    except RevisionNotFoundError:
        raise CheckpointError(f"{name!r} has no revision {revision!r} on the Hub.") from None
    except Exception as error:  # Which HTTP library's errors come through differs by release.
        what = f"{name!r}" + (f" at revision {revision!r}" if revision else "")
        if constants.HF_HUB_OFFLINE:
            raise CheckpointError(
                f"{what} is not in the cache, and HF_HUB_OFFLINE is set. Run once without it."
            ) from None
        raise CheckpointError(
            f"{what} is no folder, and the Hub did not give it. Check the spelling and the connection; for a gated or"
            f" private model, get access and set HF_TOKEN. ({describe(error)})"
        ) from None


def _files_of(folder: Path, file: str) -> list[Path]:
    """The file, or the shards that its index names."""
    index = folder / f"{file}.index.json"
    if (folder / file).exists() or not index.exists():
        return [folder / file]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and s == Path(s).name for s in shards.values()):
        raise damaged(index, ValueError("its weight_map does not name files in the same folder"))
    return [folder / shard for shard in sorted(set(shards.values()))]


def weight_files(folder: Path) -> list[Path]:
    """The first format that is complete. An index may be there without its shards, since it is a small file."""
    shards = []
    for file in _WEIGHT_FILES:
        files = _files_of(folder, file)
        if all(path.exists() for path in files):
            return files
        shards += [path for path in files if path.name != file and not path.exists()]
    if shards:
        raise CheckpointError(f"The shard {str(shards[0])!r} is missing. Download or copy the checkpoint again.")
    raise CheckpointError(
        f"{str(folder)!r} has no {' or '.join(_WEIGHT_FILES)}. For random weights, pass skip_loading_weights=True."
    )
