"""Finds the GGUF file that a model's name stands for: a path, or REPO:QUANT on the Hugging Face Hub."""

import re
from pathlib import Path

from autodeploy.errors import CheckpointError, OptionError

_MAGIC = b"GGUF"
_SUFFIX = ".gguf"
_PART = re.compile(r"-(?P<index>\d{5})-of-(?P<count>\d{5})(?=\.gguf$)", re.IGNORECASE)
_REPO_AND_QUANT = re.compile(r"(?P<repo>[^:]+):(?P<quant>[\w.-][\w./-]*)")


def is_gguf(name: str) -> bool:
    """Returns whether a model's name is that of a GGUF file. The Hub is not asked."""
    path = Path(name).expanduser()
    if path.is_dir():
        return False
    if path.suffix.lower() == _SUFFIX:
        return True
    if path.is_file():  # Some programs keep their files under a hash.
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    return bool(_REPO_AND_QUANT.fullmatch(name))


def fetch(name: str, revision: str | None, download: bool = True) -> list[Path]:
    """Returns a model's GGUF file, or all parts of a split one in their order.

    Args:
        name: A name for which `is_gguf` holds. Any part stands for a split file.
        revision: A branch, tag or commit on the Hub.
        download: Whether to download the files that are missing.

    Raises:
        CheckpointError: A file cannot be found or downloaded, or the name fits several.
        OptionError: A revision is given for a path.
    """
    path = Path(name).expanduser()
    match = _REPO_AND_QUANT.fullmatch(name)
    if match and not path.exists():
        path = _fetch_from_repo(match["repo"], match["quant"], revision, download)
    elif revision is not None:
        raise OptionError(f"The revision {revision!r} applies to Hub names, and {name!r} is a file.")
    if not path.is_file():
        raise CheckpointError(f"There is no file {str(path)!r}. A GGUF file on the Hub is named 'owner/repo:Q4_K_M'.")
    parts = parts_of(path.absolute())
    for part in parts:
        if not part.is_file():
            raise CheckpointError(f"The part {str(part)!r} is missing. Download or copy all parts of the file.")
    return parts


def _fetch_from_repo(repo: str, quant: str, revision: str | None, download: bool) -> Path:
    from autodeploy.store import hub  # It is slow to import, and a start from a local file's snapshot does not need it.

    folder = hub.find_revision(repo, revision)
    path = folder / _choose(repo, quant, hub.list_files(repo, folder))
    if download:
        hub.fetch_named(repo, folder, [part for part in parts_of(path) if not part.exists()])
    return path


def _choose(repo: str, quant: str, files: list[str]) -> str:
    """Returns the file that has this name, or else the only one whose name ends in this quantization."""
    models = model_files(files)
    for file in models:
        if quant in (file, _PART.sub("", file)):
            return file
    ending = re.compile(rf"(^|[-_./]){re.escape(quant)}(\.gguf)?$", re.IGNORECASE)
    fitting = [file for file in models if ending.search(file) or ending.search(_PART.sub("", file))]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        raise CheckpointError(
            f"{repo!r} has several files in {quant}: {', '.join(fitting)}. Name one, as in '{repo}:{fitting[0]}'."
        )
    choices = f"It has {', '.join(models)}." if models else "No GGUF file of it is on the Hub or in the cache."
    raise CheckpointError(f"{repo!r} has no GGUF file in {quant}. {choices}")


def model_files(files: list[str]) -> list[str]:
    """Returns the GGUF files among these, each split one as its first part. Vision encoders are left out."""
    found = [file for file in files if file.lower().endswith(_SUFFIX) and "mmproj" not in file.lower()]
    return sorted({str(parts_of(Path(file))[0]) for file in found})


def parts_of(path: Path) -> list[Path]:
    """Returns all parts of the split file that this one belongs to, or else only itself."""
    match = _PART.search(path.name)
    if not match or not int(match["count"]):
        return [path]
    indices = range(1, int(match["count"]) + 1)
    return [path.with_name(_PART.sub(f"-{index:05}-of-{match['count']}", path.name)) for index in indices]


def commit_of(path: Path) -> str | None:
    """Returns the commit of a file in the Hub's cache, or None for any other file."""
    for folder in path.parents:
        if folder.parent.name == "snapshots":
            return folder.name
    return None
