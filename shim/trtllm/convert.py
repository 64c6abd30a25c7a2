"""From TensorRT-LLM's objects to ours."""

import dataclasses
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch
from pydantic import BaseModel

from autodeploy import GuidedDecodingParams, KvCacheConfig, OptionError, SamplingParams
from autodeploy.shim.trtllm import upstream

_DRAFTING = ("medusa_choices", "lookahead_decoding_config", "eagle_config")
_PROMPT_NOTES = ("chat_template_applied", "mm_item_order")  # The text says as much.
# They steer queues, routing or tracing, and cannot change an answer.
_REQUEST_HINTS = ("conversation_params", "priority", "scheduling_params", "trace_headers")
_REQUEST_OPTIONS = ("streaming", "use_tqdm", "lora_request", "cache_salt", "return_errors")


def options(theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Their commands pass None, and one rank, for what the user has not stated."""
    ours = {
        name: value if name == "speculative_config" else _plain(value)
        for name, value in theirs.items()
        if value is not None
    }
    if ours.get("tensor_parallel_size") == 1:
        del ours["tensor_parallel_size"]
    if isinstance(ours.get("tokenizer"), upstream.load().tokenizer_class):
        ours["tokenizer"] = ours["tokenizer"].tokenizer
    if not any(getattr(ours.get("decoding_config"), name, True) for name in _DRAFTING):  # The bench always sends one.
        del ours["decoding_config"]
    if isinstance(cache := ours.get("kv_cache_config"), Mapping):  # The bench lists every field.
        defaults = upstream.defaults_of(upstream.load().cache_config_class)
        idle = {name for name in defaults if cache.get(name) == defaults[name]} - KvCacheConfig.model_fields.keys()
        ours["kv_cache_config"] = {name: value for name, value in cache.items() if name not in idle}
    return ours


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return {name: getattr(value, name) for name in value.model_fields_set} or None
    return value.name if isinstance(value, Enum) else value


def request_options(theirs: Mapping[str, Any]) -> dict[str, Any]:
    """`_postproc_params` is for workers that format answers. With none, their server does that itself."""
    passed_over = (*_REQUEST_HINTS, *_REQUEST_OPTIONS, "_postproc_params")
    for name, value in theirs.items():
        if name not in passed_over and (any(value) if isinstance(value, list) else value):
            raise OptionError(f"{name} is not supported; leave it unset.")
    return {name: theirs[name] for name in _REQUEST_OPTIONS if name in theirs}


def prompt(theirs: Any) -> Any:
    if isinstance(theirs, Mapping) and "input_ids" in theirs:  # A chat template's result, under transformers 5.
        return theirs["input_ids"]
    if isinstance(theirs, Mapping):
        return {key: value for key, value in theirs.items() if key not in _PROMPT_NOTES}
    return theirs


def sampling_params(theirs: Any, num_logits: int) -> Any:
    """A copy, since the bench changes one object for each request."""
    if isinstance(theirs, list | tuple):
        return [sampling_params(item, num_logits) for item in theirs]
    if isinstance(theirs, SamplingParams) or not dataclasses.is_dataclass(theirs):
        return theirs
    fields = _fields_for(SamplingParams, theirs)
    if getattr(theirs, "_return_log_probs", False) and fields["logprobs"] is None:
        fields["logprobs"] = 0
    if (guide := fields["guided_decoding"]) is not None:
        fields["guided_decoding"] = GuidedDecodingParams(**_fields_for(GuidedDecodingParams, guide))
    bias = fields["embedding_bias"]
    if isinstance(bias, torch.Tensor) and bias.ndim == 1 and not bias[num_logits:].any():
        # Their server takes the size from the tokenizer, which leaves out added tokens and padding.
        fields["embedding_bias"] = torch.cat([bias, bias.new_zeros(num_logits)])[:num_logits]
    return SamplingParams(**fields)


def _fields_for(ours: Any, theirs: Any) -> dict[str, Any]:
    """A field that a later release adds is refused once it is used."""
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
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
