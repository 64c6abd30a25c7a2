"""The job of a batch: what decides its results, so that a run can tell whether an unfinished output is its own."""

import argparse
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import autodeploy
from autodeploy.cli import options
from autodeploy.cli.batch.output import Job
from autodeploy.cli.batch.task import Task
from autodeploy.config.llm_args import LlmArgs
from autodeploy.store import gguf_files

# These cannot change a result, so a run that was short of memory, say, may go on with other values.
_WITHOUT_EFFECT = {"max_batch_size", "num_threads", "rank_timeout", "devices", "cache_dir", "cache_max_gb"}
_YAML_FILES = {"yaml_default", "yaml_extra"}  # What they set is among the options.
_MODEL_SUFFIXES = {".safetensors", ".bin", ".pt", ".jinja", ".model"}


def describe(args: argparse.Namespace, input_digest: str, task: Task) -> Job:
    """Returns what decides the results of a command, as far as that is known before the model loads.

    Args:
        args: The command line.
        input_digest: The `digest` of its rows.
        task: What it does with them.
    """
    engine = LlmArgs(**options.engine_options(args)).to_data()  # With what YAML files and variables set.
    sources = [engine.pop("model"), engine.pop("tokenizer"), *task.adapters]
    engine = {name: value for name, value in engine.items() if name not in _WITHOUT_EFFECT | _YAML_FILES}
    return {
        "input": input_digest,
        "model": digest(map(_identify, sources)),
        "options": digest([args.command, task.prompt_column, task.settings, engine]),
    }


def with_revision(job: Job, llm: "autodeploy.LLM") -> Job:
    """Adds the commit that a name on the Hub has stood for in this run."""
    return job | {"model's revision": str(llm.factory.source_revision)}


def _identify(name: str | None) -> Any:
    """Returns a Hub name as it is, and for a path the size and age of the files that make the model."""
    if not name:
        return None
    path = Path(name).expanduser()
    if not path.exists():
        return name
    files = filter(_makes_model, path.iterdir()) if path.is_dir() else gguf_files.parts_of(path)
    stamps = {}
    for file in filter(Path.is_file, files):
        status = file.stat()
        stamps[file.name] = (status.st_size, status.st_mtime_ns)
    return sorted(stamps.items())


def _makes_model(file: Path) -> bool:
    return file.suffix in _MODEL_SUFFIXES or file.name.endswith(("config.json", "tokenizer.json"))


def digest(values: Iterable[Any]) -> str:
    """Hashes JSON values, one at a time."""
    state = hashlib.sha256()
    for value in values:
        state.update(json.dumps(value, default=str).encode() + b"\n")
    return state.hexdigest()
