"""Reads options from YAML files, and merges those of files, variables and keywords."""

import io
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic_settings import InitSettingsSource

from autodeploy.config import trtllm_options
from autodeploy.errors import OptionError

logger = logging.getLogger(__name__)

_DTYPE_ALIASES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}


def dtype_name(value: Any) -> str:
    name = str(value).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def read_yaml(path: str | Path) -> dict[str, Any]:
    try:
        data = Path(path).read_bytes()
        # PyYAML refuses a NUL and gives its place, so that stands for what does not decode.
        file = io.StringIO(data.decode(json.detect_encoding(data), "replace").replace("\ufffd", "\0"), newline=None)
        file.name = str(path)  # For its other messages.
        options = yaml.safe_load(file) or {}
    except yaml.reader.ReaderError as error:
        line = file.getvalue().count("\n", 0, error.position) + 1
        fix = "Save the file as UTF-8, without control characters"
        raise OptionError(f"{str(path)!r}, line {line}: this is not plain text. {fix}.") from None
    except (OSError, yaml.YAMLError) as error:
        raise OptionError(f"Cannot read the options in {str(path)!r}: {' '.join(str(error).split())}") from None
    if not isinstance(options, dict) or not all(isinstance(key, str) for key in options):
        raise OptionError(f"{str(path)!r} must hold 'option: value' lines.")
    return options


def merged(base: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    """`update` over `base`, with nested mappings merged by key."""
    result = dict(base)
    for key, value in update.items():
        nested = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if nested else value
    return result


def normalize_aliases(source: Mapping[str, Any]) -> dict[str, Any]:
    """One source of options, ready to be merged with others."""
    options = trtllm_options.normalize_aliases(source)
    if isinstance(options.get("model_kwargs"), Mapping):
        options["model_kwargs"] = model_kwargs = dict(options["model_kwargs"])
        for key in model_kwargs.keys() & {"dtype", "torch_dtype"}:
            name = dtype_name(model_kwargs.pop(key))
            stated = dtype_name(options.get("dtype", "auto"))
            if name not in ("auto", *_DTYPE_ALIASES.values()) or stated not in ("auto", name):
                raise OptionError(f"model_kwargs sets {key} to {name!r}, which is unknown or differs from dtype.")
            options["dtype"] = name
    return options


class YamlFiles(InitSettingsSource):
    """The files that keywords or the environment name."""

    def __call__(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        stated = self.current_state
        for path in path_list(stated.get("yaml_default")) + path_list(stated.get("yaml_extra")):
            options = merged(options, normalize_aliases(read_yaml(path)))
            if named := options.keys() & {"yaml_default", "yaml_extra"}:
                raise OptionError(f"{str(path)!r} sets {named.pop()}, but one file cannot include another. List both.")
        for name in _overridden(options, stated):
            logger.info("The file's %s is overridden by a flag, keyword or variable.", name)
        return options


def _overridden(base: Mapping[str, Any], update: Mapping[str, Any]) -> Iterator[str]:
    for key, value in update.items():
        if isinstance(value, Mapping) and isinstance(base.get(key), Mapping):
            yield from (f"{key}.{name}" for name in _overridden(base[key], value))
        elif key in base and str(base[key]) != str(value):  # A variable's value is still text.
            yield key


def path_list(paths: Any) -> list[Any]:
    if isinstance(paths, list | tuple):
        return [path_text(path) for path in paths]
    return [path_text(paths)] if paths else []
