"""Converts the arguments of `from_pretrained` that choose how the model is loaded to options of the engine."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from autodeploy.errors import OptionError

logger = logging.getLogger(__name__)

DEFAULT_ADAPTER = "default"

_HINTS = ("bettertransformer", "low_cpu_mem_usage", "serialisation")
_TOKENIZER_PREFIX = "_tokenizer_"
# OpenLLM's options, each with the value that describes this engine too. Any other value is passed on to `LlmArgs`.
_NEUTRAL = {"runtime": "transformers", "backend": "pt", "implementation": "pt", "device_map": "auto"}
# Options that are rejected, each with what to use instead.
_REPLACEMENTS = {"model": "model_id", "revision": "model_version", "device_map": "device or world_size"}


def engine_options(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the remaining keywords of `from_pretrained` to keywords of `LlmArgs`."""
    options = dict[str, Any]()
    tokenizer_kwargs = dict[str, Any]()
    for name, value in attrs.items():
        if name.startswith(_TOKENIZER_PREFIX):
            tokenizer_kwargs[name.removeprefix(_TOKENIZER_PREFIX)] = value
        elif value is None or (name in _NEUTRAL and value == _NEUTRAL[name]):
            continue
        elif name in _HINTS:
            logger.info("%s cannot change an output, and is ignored.", name)
        elif name in _REPLACEMENTS:
            raise OptionError(f"{name}={value!r} is not supported. Use {_REPLACEMENTS[name]}.")
        else:
            options[name] = value
    if "torch_dtype" in options:
        if "dtype" in options:
            raise OptionError("torch_dtype and dtype mean the same. Give one of them.")
        options["dtype"] = options.pop("torch_dtype")
    if tokenizer_kwargs:
        options["tokenizer_kwargs"] = options.get("tokenizer_kwargs", {}) | tokenizer_kwargs
    return options


def quantization(quantize: str | None, config: Any) -> str | None:
    """Returns the `quantize` option for the arguments `quantize` and `quantization_config`.

    Of a `BitsAndBytesConfig` only the bit width can be used, since the engine quantizes in its own way.
    """
    if config is None:
        return quantize
    if quantize:
        raise OptionError("quantize and quantization_config exclude each other. Give one of them.")
    from transformers import BitsAndBytesConfig

    fields = {}
    if isinstance(config, Mapping):
        fields = dict(config)
    elif hasattr(config, "to_dict"):
        fields = config.to_dict()
    widths = []
    for bits in (8, 4):
        if fields.pop(f"load_in_{bits}bit", False):
            widths.append(f"int{bits}")
    if len(widths) != 1:
        raise OptionError(
            "quantization_config must be a BitsAndBytesConfig with one of load_in_8bit and load_in_4bit. For a GPTQ"
            ' checkpoint pass quantize="gptq".'
        )
    defaults = BitsAndBytesConfig().to_dict()
    changed = [name for name, value in fields.items() if not name.startswith("_") and value != defaults.get(name)]
    if changed:
        raise OptionError(
            f"quantization_config sets {', '.join(changed)}, which only bitsandbytes can obey. Pass"
            f" quantize={widths[0]!r} instead."
        )
    return widths[0]


def named_adapters(adapter_id: Any, adapter_name: str | None, adapter_map: Any) -> dict[str, str]:
    """Returns the path or Hub name of each adapter that `from_pretrained` is given, by its name."""
    if adapter_map and adapter_id:
        raise OptionError("adapter_map and adapter_id exclude each other. Put all adapters in adapter_map.")
    if adapter_name and not adapter_id:
        raise OptionError("adapter_name names the adapter of adapter_id. Give that too, or use set_adapter.")
    if not isinstance(adapter_map, Mapping | None):
        raise OptionError("adapter_map must be a dict from each adapter's path or Hub name to its name.")
    given = list((adapter_map or {}).items())
    if adapter_id:
        given.append((adapter_id, adapter_name))
    paths: dict[str, str] = {}
    for path, name in given:
        if not (isinstance(path, str | os.PathLike) and isinstance(name, str | None)):
            raise OptionError(f"An adapter needs a path or Hub name and then a name, not {path!r} and {name!r}.")
        name = name or DEFAULT_ADAPTER
        if name in paths:
            raise OptionError(f"Two adapters of adapter_map are named {name!r}. Give each a name of its own.")
        paths[name] = os.fspath(path)
    return paths
