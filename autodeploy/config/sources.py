"""Reads options from YAML files, and merges the options of files, environment variables and keywords."""

import io
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic_settings import InitSettingsSource

from autodeploy.config import trtllm_options, vllm_options
from autodeploy.errors import OptionError
from autodeploy.utils import dtypes

logger = logging.getLogger(__name__)

_DTYPE_ALIASES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}


def normalize_dtype(value: Any) -> str:
    """Returns the standard name of a `torch.dtype` or of an alias, such as "bfloat16" for "bf16"."""
    name = dtypes.dtype_name(value)
    return _DTYPE_ALIASES.get(name, name)


def path_text(value: Any) -> Any:
    """Converts a path object to a string. Any other value is returned as it is, for pydantic to check."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def path_list(paths: Any) -> list[Any]:
    """Converts None, one path or several paths to a list of strings."""
    if isinstance(paths, list | tuple):
        return [path_text(path) for path in paths]
    if paths:
        return [path_text(paths)]
    return []


def absolute_if_local(name: str | None) -> str | None:
    """Makes a local path absolute, since another rank may work in another folder. A Hub name is left as it is."""
    if name and os.path.exists(name):
        return os.path.abspath(name)
    return name


def read_yaml(path: str | Path, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> dict[str, Any]:
    """Reads the options in a YAML file.

    Args:
        path: The file. It may be in UTF-8, UTF-16 or UTF-32, with or without a BOM, and have any line endings.
        loader: PyYAML's safe loader, or a stricter one.

    Raises:
        OptionError: The file cannot be read or parsed, or does not hold a mapping.
    """
    try:
        data = Path(path).read_bytes()
        # Given bytes, PyYAML would read neither UTF-32 nor UTF-16 without a BOM.
        text = data.decode(json.detect_encoding(data))
        stream = io.StringIO(text)
        stream.name = str(path)  # For PyYAML's messages.
        options = yaml.load(stream, loader) or {}
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)
        raise _error_after(path, before, f"this is not {error.encoding} text. Save the file as UTF-8") from None
    except yaml.reader.ReaderError as error:
        reason = f"YAML does not allow the character U+{error.character:04X}. Remove it"
        raise _error_after(path, text[: error.position], reason) from None
    except (OSError, ValueError, yaml.YAMLError) as error:  # A date such as 2024-13-01 raises ValueError.
        raise OptionError(f"Cannot read the options in {str(path)!r}: {' '.join(str(error).split())}") from None
    if not isinstance(options, dict) or not all(isinstance(key, str) for key in options):
        raise OptionError(f"{str(path)!r} must hold 'option: value' lines.")
    return options


def _error_after(path: str | Path, before: str, reason: str) -> OptionError:
    """Returns an error that names the line of the file on which the text `before` ends."""
    line = len(re.split(r"\r\n|\r|\n", before))
    return OptionError(f"{str(path)!r}, line {line}: {reason}.")


def merged(base: Mapping[str, Any], update: Mapping[str, Any]) -> dict[str, Any]:
    """Merges two sets of options into a new one. Nested mappings are merged by key.

    Args:
        base: The options with the lower priority.
        update: The options with the higher priority.
    """
    result = dict(base)
    for key, value in update.items():
        if isinstance(value, Mapping) and isinstance(result.get(key), Mapping):
            result[key] = merged(result[key], value)
        else:
            result[key] = value
    return result


def normalize_aliases(source: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each option its standard name, so that the options of different sources can be merged.

    Args:
        source: The options of one source: a file, the environment or the keywords.

    Raises:
        OptionError: An option is set to different values under two of its names.
    """
    options = trtllm_options.normalize_aliases(vllm_options.normalize_aliases(source))
    if not isinstance(options.get("model_kwargs"), Mapping):
        return options
    model_kwargs = dict(options["model_kwargs"])
    options["model_kwargs"] = model_kwargs
    for key in model_kwargs.keys() & {"dtype", "torch_dtype"}:
        name = normalize_dtype(model_kwargs.pop(key))
        is_known = name == "auto" or name in _DTYPE_ALIASES.values()
        explicit_dtype = normalize_dtype(options.get("dtype", "auto"))
        if not is_known or explicit_dtype not in ("auto", name):
            raise OptionError(f"model_kwargs sets {key} to {name!r}, which is unknown or differs from dtype.")
        options["dtype"] = name
    return options


class YamlFiles(InitSettingsSource):
    """The pydantic-settings source for the YAML files that `yaml_default` and `yaml_extra` name."""

    def __call__(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        explicit = self.current_state  # The keywords and environment variables.
        for path in path_list(explicit.get("yaml_default")) + path_list(explicit.get("yaml_extra")):
            of_file = {name.replace("-", "_"): value for name, value in read_yaml(path).items()}  # vLLM has dashes.
            options = merged(options, normalize_aliases(of_file))
            for name in ("yaml_default", "yaml_extra"):
                if name in options:
                    raise OptionError(f"{str(path)!r} sets {name}, but one file cannot include another. List both.")
        for name in _overridden(options, explicit):
            logger.info("The file's %s is overridden by a flag, keyword or variable.", name)
        return options


def _overridden(base: Mapping[str, Any], update: Mapping[str, Any]) -> Iterator[str]:
    """Yields the dotted name of each option of `base` that `update` changes."""
    for key, value in update.items():
        if isinstance(value, Mapping) and isinstance(base.get(key), Mapping):
            for name in _overridden(base[key], value):
                yield f"{key}.{name}"
        elif key in base and str(base[key]) != str(value):  # A variable's value is still text.
            yield key
