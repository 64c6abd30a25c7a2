"""Converts TensorRT-LLM's options, prompts and sampling parameters to this engine's."""

import dataclasses
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from pydantic import BaseModel

from autodeploy import GuidedDecodingParams, KvCacheConfig, OptionError, SamplingParams
from autodeploy.shim.trtllm import upstream

_SPECULATIVE_FIELDS = ("medusa_choices", "lookahead_decoding_config", "eagle_config")
_PROMPT_NOTES = ("chat_template_applied", "mm_item_order")  # They add nothing to the prompt's text.
# These steer queues, routing or tracing, and cannot change an output.
_REQUEST_HINTS = ("conversation_params", "priority", "scheduling_params", "trace_headers")
_REQUEST_OPTIONS = ("streaming", "use_tqdm", "lora_request", "cache_salt", "return_errors")


def options(theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the keywords of TensorRT-LLM's `LLM` to those of `LlmArgs`.

    Its commands pass None, and one rank, for what the user has not set. Those are dropped.
    """
    ours = {}
    for name, value in theirs.items():
        if value is None:
            continue
        ours[name] = value if name == "speculative_config" else _to_plain_data(value)
    if ours.get("tensor_parallel_size") == 1:
        del ours["tensor_parallel_size"]
    if isinstance(ours.get("tokenizer"), upstream.load().tokenizer_class):
        ours["tokenizer"] = ours["tokenizer"].tokenizer
    if _is_empty_decoding_config(ours.get("decoding_config")):  # trtllm-bench always sends one.
        del ours["decoding_config"]
    if isinstance(ours.get("kv_cache_config"), Mapping):  # trtllm-bench lists every field.
        ours["kv_cache_config"] = _without_foreign_defaults(ours["kv_cache_config"])
    return ours


def _to_plain_data(value: Any) -> Any:
    """Converts a pydantic model to a dict of the fields that were set, or None, and an enum to its name."""
    if isinstance(value, BaseModel):
        return {name: getattr(value, name) for name in value.model_fields_set} or None
    if isinstance(value, Enum):
        return value.name
    return value


def _is_empty_decoding_config(config: Any) -> bool:
    return all(hasattr(config, name) and not getattr(config, name) for name in _SPECULATIVE_FIELDS)


def _without_foreign_defaults(cache: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the KV cache options that only TensorRT-LLM has, where they are at its defaults."""
    defaults = upstream.defaults_of(upstream.load().cache_config_class)
    at_default = {name for name in defaults if cache.get(name) == defaults[name]}
    dropped = at_default - KvCacheConfig.model_fields.keys()
    return {name: value for name, value in cache.items() if name not in dropped}


def request_options(theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Selects the keywords of `generate` that this engine takes.

    Raises:
        OptionError: Another keyword is set, and is no hint.
    """
    # `_postproc_params` is for workers that format responses. With none, TensorRT-LLM's server does that itself.
    allowed = (*_REQUEST_HINTS, *_REQUEST_OPTIONS, "_postproc_params")
    for name, value in theirs.items():
        if name not in allowed and _is_set(value):
            raise OptionError(f"{name} is not supported; leave it unset.")
    return {name: theirs[name] for name in _REQUEST_OPTIONS if name in theirs}


def _is_set(value: Any) -> bool:
    if isinstance(value, list):  # It has an entry for each prompt.
        return any(value)
    return bool(value)


def prompt(theirs: Any) -> Any:
    """Converts a prompt. Text and token ids are returned as they are."""
    if isinstance(theirs, Mapping) and "input_ids" in theirs:  # A chat template's result, under transformers 5.
        return theirs["input_ids"]
    if isinstance(theirs, Mapping):
        return {key: value for key, value in theirs.items() if key not in _PROMPT_NOTES}
    return theirs


def sampling_params(theirs: Any, num_logits: int) -> Any:
    """Converts sampling parameters, or a list of them.

    The result is a copy, since trtllm-bench changes one object for each request.

    Args:
        theirs: TensorRT-LLM's `SamplingParams`. This engine's own, and None, are returned as they are.
        num_logits: The size of the model's vocabulary, to which `embedding_bias` is padded or truncated.
    """
    if isinstance(theirs, list | tuple):
        return [sampling_params(item, num_logits) for item in theirs]
    if isinstance(theirs, SamplingParams) or not dataclasses.is_dataclass(theirs):
        return theirs
    fields = _fields_for(SamplingParams, theirs)
    if getattr(theirs, "_return_log_probs", False) and fields["logprobs"] is None:
        fields["logprobs"] = 0
    constraint = fields["guided_decoding"]
    if constraint is not None:
        fields["guided_decoding"] = GuidedDecodingParams(**_fields_for(GuidedDecodingParams, constraint))
    bias = fields["embedding_bias"]
    if isinstance(bias, torch.Tensor) and bias.ndim == 1 and not bias[num_logits:].any():
        # TensorRT-LLM's server takes the size from the tokenizer, which leaves out added tokens and padding.
        fields["embedding_bias"] = torch.cat([bias, bias.new_zeros(num_logits)])[:num_logits]
    return SamplingParams(**fields)


def _fields_for(ours: Any, theirs: Any) -> dict[str, Any]:
    """Returns the fields of the dataclass object `theirs` that the dataclass `ours` has too.

    Any other field, as one that a later release adds, is rejected unless it is at its default.
    """
    known = {field.name for field in dataclasses.fields(ours)}
    values = {}
    for field in dataclasses.fields(theirs):
        value = getattr(theirs, field.name)
        if field.name in known:
            values[field.name] = value.value if isinstance(value, Enum) else value
        elif not field.name.startswith("_") and value is not None and value != _default(field):
            raise OptionError(f"{ours.__name__}.{field.name} is not supported; leave it unset.")
    return values


def _default(field: "dataclasses.Field[Any]") -> Any:
    if field.default_factory is dataclasses.MISSING:
        return field.default
    return field.default_factory()
