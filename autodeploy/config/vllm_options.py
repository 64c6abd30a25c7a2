"""vLLM's keywords and flags, in one table. docs/migrating/from-vllm.md explains them.

Each is another name for an option here, is ignored as a hint, or is refused with advice.
"""

import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import TypeAdapter

from autodeploy.errors import OptionError

logger = logging.getLogger(__name__)

_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
_DRAFT_METHODS = {"ngram": "NGram", "suffix": "Suffix", "draft_model": "DraftTarget", "eagle3": "Eagle3", "mtp": "MTP"}
_DRAFT_KEYS = {
    "model": "speculative_model",
    "num_speculative_tokens": "max_draft_len",
    "prompt_lookup_max": "max_matching_ngram_size",
    "disable_by_batch_size": "max_concurrency",
}
# With these, vLLM only checks what the checkpoint says of itself.
_CHECKPOINT_FORMATS = ("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "modelopt", "gguf", "mxfp4")


def _unchanged(value: Any) -> Any:
    return value


def _count(value: Any) -> Any:
    """Converts a text such as "4096", "32k" (32,000) or "32K" (32,768) to an integer."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([kmgt])", value.strip(), re.IGNORECASE)
    if not match:
        return int(value)
    number, suffix = match.groups()
    base = 1024 if suffix.isupper() else 1000
    return round(float(number) * base ** _POWERS[suffix.lower()])


def _length(value: Any) -> Any:
    if value in (-1, "-1", "auto"):  # As much as fits, which is the default here.
        return None
    return _count(value)


def _object(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        value = json.loads(value)
    if not isinstance(value, Mapping):
        raise ValueError("it must be a dict, or a JSON object")
    return dict(value)


def _opposite(value: Any) -> bool:
    return not TypeAdapter(bool).validate_python(value)


def _adapters(modules: list[str]) -> list[tuple[str, str]]:
    """Returns the name and the path of each adapter, which is NAME=PATH or a JSON object."""
    adapters = []
    for module in modules:
        name, _, path = module.partition("=")
        if module.startswith("{"):
            fields = _object(module)
            name = fields.get("name", "")
            path = fields.get("path", "")
        if not name or not path:
            raise ValueError("each adapter needs a name and a path, as in NAME=PATH")
        adapters.append((str(name), str(path)))
    return adapters


def _image_limit(value: Any) -> int | None:
    """Returns the limit on images. Those on video and audio hold anyway, as neither is taken."""
    limit = _object(value).get("image")
    if limit is not None and not (isinstance(limit, int) and limit >= 0):
        raise ValueError('it must be like {"image": 4}')
    return limit


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One of vLLM's names.

    Attributes:
        form: What follows its flag: nothing, one value, or several.
        short: Its flag with one dash, if it has one.
    """

    form: Literal["switch", "value", "values"] = "value"
    short: str | None = None


@dataclass(frozen=True)
class Option(Entry):
    """Stands for an option of `LLM`.

    Attributes:
        target: That option. A nested one is written `a.b`.
        convert: Turns vLLM's value, which may still be a flag's text, into ours. None leaves the option unset.
    """

    target: str
    convert: Callable[[Any], Any] = _unchanged


@dataclass(frozen=True)
class Setting(Entry):
    """Stands for a flag of `autodeploy serve`. The attributes are those of `Option`."""

    target: str
    convert: Callable[[Any], Any] = _unchanged


@dataclass(frozen=True)
class Hint(Entry):
    """Tunes vLLM's own engine or its logs, or turns on what is always on here. It cannot change a result.

    Attributes:
        refused: A value that would change one, as text.
        advice: What to do instead of giving that value, as a sentence.
    """

    refused: str | None = None
    advice: str = ""


@dataclass(frozen=True)
class Refused(Entry):
    """Asks for what is missing here.

    Attributes:
        advice: What to do instead, as a sentence.
        neutral: The values that ask for nothing, as text. False, 0 and empty always do.
    """

    advice: str
    neutral: tuple[str, ...] = ()


def _each(names: str, entry: Entry) -> dict[str, Entry]:
    return dict.fromkeys(names.split(), entry)


TABLE: dict[str, Entry] = {
    "max_model_len": Option("max_seq_len", _length),
    "max_num_seqs": Option("max_batch_size", _count),
    "max_num_batched_tokens": Option("max_num_tokens", _count),
    "kv_cache_memory_bytes": Option("kv_cache_config.max_gpu_total_bytes", _count),
    "block_size": Option("kv_cache_config.tokens_per_block", _count),
    "enable_prefix_caching": Option("kv_cache_config.enable_block_reuse", form="switch"),
    "async_scheduling": Option("disable_overlap_scheduler", _opposite, form="switch"),
    "hf_overrides": Option("model_kwargs", _object),
    "max_loras": Option("lora_config.max_loras", _count),
    "max_cpu_loras": Option("lora_config.max_cpu_loras", _count),
    "max_lora_rank": Option("lora_config.max_lora_rank", _count),
    "max_cudagraph_capture_size": Option("cuda_graph_config.max_batch_size", _count),
    "device_memory_utilization": Option("gpu_memory_utilization", float),
    # These have the same name here. The table gives them their flags.
    "gpu_memory_utilization": Option("gpu_memory_utilization", float),
    "tensor_parallel_size": Option("tensor_parallel_size", _count, short="-tp"),
    "data_parallel_size": Option("data_parallel_size", _count, short="-dp"),
    "pipeline_parallel_size": Option("pipeline_parallel_size", _count, short="-pp"),
    "speculative_config": Option("speculative_config", _object, short="-sc"),
    "kv_events_config": Option("kv_events_config", _object),
    "override_generation_config": Option("override_generation_config", _object),
    "enable_chunked_prefill": Option("enable_chunked_prefill", form="switch"),
    "skip_tokenizer_init": Option("skip_tokenizer_init", form="switch"),
    "trust_remote_code": Option("trust_remote_code", form="switch"),
    **{name: Option(name) for name in ("generation_config", "seed", "load_format", "scheduling_policy")},
    **{name: Option(name) for name in ("tokenizer_mode", "tokenizer_revision", "stream_interval")},
    # The server's.
    "tool_call_parser": Setting("tool_parser"),
    "lora_modules": Setting("lora", _adapters, form="values"),
    "trust_request_chat_template": Setting("allow_request_chat_template", form="switch"),
    "allowed_local_media_path": Setting("allowed_image_folder"),
    "limit_mm_per_prompt": Setting("max_images", _image_limit),
    "shutdown_timeout": Setting("drain_seconds"),
    **_each(
        """
        enforce_eager enable_auto_tool_choice enable_prompt_tokens_details enable_prompt_token_ids
        enable_expert_parallel disable_custom_all_reduce disable_log_stats enable_sleep_mode
        disable_log_requests enable_log_requests disable_uvicorn_access_log disable_fastapi_docs use_tqdm_on_load
        """,
        Hint(form="switch"),
    ),
    **_each(
        """
        swap_space attention_backend compilation_config optimization_level performance_mode
        model_impl max_logprobs uvicorn_log_level max_log_len api_server_count
        mm_processor_cache_gb max_seq_len_to_capture prefix_caching_hash_algo safetensors_load_strategy
        long_prefill_token_threshold
        """,
        Hint(),
    ),
    "exclude_tools_when_tool_choice_none": Hint(
        "False", "The model is never shown the tools under tool_choice='none'.", form="switch"
    ),
    "distributed_executor_backend": Hint(
        "external_launcher",
        "Under a launcher, only rank 0 returns from LLM(...). For an LLM in each rank, set AUTODEPLOY_LAUNCHER=none.",
    ),
    "quantization": Refused(
        "A quantized checkpoint is recognized without it. To quantize at load, set quantize to int8 or int4.",
        _CHECKPOINT_FORMATS,
    ),
    **_each("task runner convert", Refused("The checkpoint decides what a model does.", ("auto", "generate"))),
    "num_gpu_blocks_override": Refused("Set kv_cache_config.max_tokens."),
    "cpu_offload_gb": Refused("Weights stay on their device. Use quantize, or more GPUs."),
    "download_dir": Refused("Set the variable HF_HUB_CACHE."),
    "hf_token": Refused("Set the variable HF_TOKEN."),
    "rope_scaling": Refused("Give it in hf_overrides, as rope_parameters."),
    "config_format": Refused("Use a checkpoint in Hugging Face's format.", ("auto", "hf")),
    "chat_template_content_format": Refused("The form of content is found from the template.", ("auto",)),
    "logprobs_mode": Refused("Give it in each request.", ("raw_logprobs",)),
    **_each("mm_processor_kwargs logits_processors", Refused("Give it in each request.")),
    "return_tokens_as_token_ids": Refused("Give it in each request.", form="switch"),
    "pooler_config": Refused("Give pooling and normalize in each request."),
    "structured_outputs_config": Refused("Structured output needs no option, and runs on llguidance."),
    "kv_transfer_config": Refused("Prefill and decode run in one engine."),
    **_each("ssl_keyfile ssl_certfile ssl_ca_certs root_path uds", Refused("Put a proxy in front of the server.")),
    **_each("tool_parser_plugin reasoning_parser_plugin", Refused("The format is found from the model's own files.")),
}


def converted(entry: Option | Setting, label: str, value: Any) -> Any:
    """Returns our value for vLLM's. An error calls the keyword or the flag by its `label`."""
    try:
        return entry.convert(value)
    except (TypeError, ValueError) as error:
        raise OptionError(f"{label} cannot be {value!r:.80}: {str(error).splitlines()[0]}.") from None


def check_neutral(entry: Refused, label: str, value: Any) -> None:
    """Raises `OptionError` if the value asks for something. The message leaves it out, since it may be a secret."""
    if value and str(value) not in ("0", *entry.neutral):
        raise OptionError(f"vLLM's {label} is not supported. {entry.advice}")


def _check_hint(entry: Hint, name: str, value: Any) -> None:
    if str(value) == entry.refused:
        raise OptionError(f"vLLM's {name}={value!r} is not supported. {entry.advice}")


def normalize_aliases(source: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the options of one source our names, and logs the hints that it drops.

    Raises:
        OptionError: One of vLLM's is refused, has a bad value, or differs from the same option under our name.
    """
    options = {name: value for name, value in source.items() if not _is_foreign(name)}
    hints = []
    for name, value in source.items():
        if value is None or not _is_foreign(name):
            continue
        match TABLE[name]:
            case Option(target) as entry:
                _assign(options, target, converted(entry, name, value), name)
            case Setting():
                raise OptionError(f"{name} is no option of LLM. Give it to the server, as --{name.replace('_', '-')}.")
            case Refused() as entry:
                check_neutral(entry, name, value)
                hints.append(name)
            case Hint() as entry:
                _check_hint(entry, name, value)
                hints.append(name)
    _log_hints(hints)
    if isinstance(options.get("speculative_config"), Mapping):
        options["speculative_config"] = _speculative_config(options["speculative_config"])
    return options


def _log_hints(names: list[str]) -> None:
    if names:
        logger.info("Ignored, as hints for vLLM's own engine: %s", ", ".join(names))


def _is_foreign(name: str) -> bool:
    """Whether this is a name that vLLM has and `LLM` lacks."""
    entry = TABLE.get(name)
    is_shared = isinstance(entry, Option) and entry.target == name
    return entry is not None and not is_shared


def _assign(options: dict[str, Any], target: str, value: Any, given_name: str) -> None:
    """Sets an option. A nested one is set in a copy of the caller's dict or config object."""
    owner_name, _, name = target.rpartition(".")
    owner = options
    if owner_name:
        nested: Any = options.get(owner_name) or {}
        if hasattr(nested, "model_dump"):
            nested = nested.model_dump(exclude_unset=True)
        if not isinstance(nested, Mapping):
            return  # `LlmArgs` rejects it.
        owner = dict(nested)
        options[owner_name] = owner
    if owner.get(name) not in (None, value):
        raise OptionError(f"{given_name} and {target} mean the same, and differ. Give one of them.")
    owner[name] = value


def _speculative_config(given: Mapping[str, Any]) -> dict[str, Any]:
    """Converts vLLM's form of `speculative_config`. Ours is returned as it is."""
    config = dict(given)
    method = config.pop("method", "draft_model" if "model" in config else None)
    if method is not None:
        method = "mtp" if str(method).endswith("_mtp") else str(method)  # vLLM also has a name for each model's.
        if method not in _DRAFT_METHODS:
            raise OptionError(f"speculative_config has the method {method!r}. Use one of {', '.join(_DRAFT_METHODS)}.")
        _assign(config, "decoding_type", _DRAFT_METHODS[method], "method")
    for name, target in _DRAFT_KEYS.items():
        if name in config:
            _assign(config, target, config.pop(name), name)
    _log_hints([name for name in ("prompt_lookup_min", "draft_tensor_parallel_size") if config.pop(name, None)])
    return config
