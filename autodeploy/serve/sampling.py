"""Translates a chat or a completion request into `SamplingParams`, and limits what its fields ask for together."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy

from autodeploy import SamplingParams
from autodeploy.config.sampling_params import FEW_LOGPROBS, MAX_LOGPROBS, as_list
from autodeploy.inputs.processor import Prompt
from autodeploy.serve.errors import ApiError
from autodeploy.serve.limits import MAX_STOP_SIZE
from autodeploy.serve.protocol import GenerationRequest
from autodeploy.serve.service import Service

_WHOLE_PROMPT = 2**31 - 1  # The engine lowers `prompt_ignore_length` to the prompt's length.


def sampling_params(
    service: Service, request: GenerationRequest, prompts: Sequence[Prompt], **changes: Any
) -> SamplingParams:
    """Returns the parameters for all prompts of a request. It may tokenize them, so call it in a thread.

    Args:
        service: Has the model and the server's settings.
        request: The parsed body.
        prompts: The prompts that will be submitted.
        **changes: Fields of `SamplingParams` that the route works out itself.

    Raises:
        ApiError: If the request is over a limit.
        OptionError: If a field is out of its range.
    """
    fields = request.sampling_fields()
    fields["embedding_bias"] = _bias(request, service.llm.num_logits)
    fields["bad"] = request.bad_words or None
    fields["return_perf_metrics"] = True
    if request.prompt_ignore_length is None and not service.settings.penalize_prompt:
        fields["prompt_ignore_length"] = _WHOLE_PROMPT  # OpenAI's penalties count only what was generated.
    if service.llm.args.scheduling_policy == "priority":  # Otherwise it is a hint.
        fields["priority"] = (request.model_extra or {}).get("priority")
    _check_stops(request, len(prompts))
    fields |= changes
    for name, default in service.llm.sampling_defaults.items():
        is_given = fields[name] is not None if name == "max_tokens" else name in request.model_fields_set
        if not is_given:
            fields[name] = default
    if fields["max_tokens"] is not None:
        fields["max_tokens"] = service.capped(fields["max_tokens"])
    params = SamplingParams(**fields)
    if params.logprobs is None and params.prompt_logprobs is None:
        return params
    service.vocabulary  # noqa: B018  Without a tokenizer, this raises.
    return _within_logprob_limits(service, prompts, params)


def _bias(request: GenerationRequest, num_logits: int) -> numpy.ndarray | None:
    """Returns what `logit_bias` and `allowed_token_ids` add to each logit, if the request has either."""
    logit_bias = request.logit_bias
    allowed = request.allowed_token_ids
    if not logit_bias and not allowed:
        return None
    for name, tokens in (("logit_bias", logit_bias), ("allowed_token_ids", allowed)):
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < num_logits:
                message = f"{name} has the token id {token}, outside the vocabulary (0 to {num_logits - 1})."
                raise ApiError(400, message, name)
    bias = numpy.full(num_logits, -numpy.inf if allowed else 0, numpy.float32)
    bias[allowed] = 0
    bias[list(logit_bias)] += list(logit_bias.values())
    return bias


def _check_stops(request: GenerationRequest, num_prompts: int) -> None:
    size = len(request.stop_token_ids) + sum(map(len, as_list(request.stop) + request.bad_words))
    if size * num_prompts > MAX_STOP_SIZE:
        raise ApiError(
            400,
            f"{num_prompts:,} prompts times {size:,} stop_token_ids and characters of stop and bad_words is more than"
            f" {MAX_STOP_SIZE:,}. Use fewer stops, or send several requests.",
        )


def _within_logprob_limits(service: Service, prompts: Sequence[Prompt], params: SamplingParams) -> SamplingParams:
    """Rejects a request that could give too many logprobs. One without `max_tokens` gets as many as fit."""
    max_seq_len = service.llm.report.max_seq_len
    limit = service.settings.max_reply_logprobs
    num_answers = len(prompts) * params.num_sequences
    per_prompt_token = _entries(params.prompt_logprobs)
    per_new_token = _entries(params.logprobs)
    most = max(params.logprobs or 0, params.prompt_logprobs or 0)
    if most <= FEW_LOGPROBS and num_answers * max_seq_len * (most + 1) <= limit:
        return params  # Any prompts fit, so they need not be tokenized twice.

    prompt_lengths = [min(service.count_tokens(prompt, params), max_seq_len) for prompt in prompts]
    num_prompt_tokens = params.num_sequences * sum(prompt_lengths)
    num_new_tokens = params.num_sequences * sum(
        min(params.max_tokens or max_seq_len, max_seq_len - length) for length in prompt_lengths
    )
    field = "prompt_logprobs" if params.logprobs is None else "logprobs"
    _check_many_logprobs(field, [(params.prompt_logprobs, num_prompt_tokens), (params.logprobs, num_new_tokens)])
    room = limit - num_prompt_tokens * per_prompt_token
    if num_new_tokens * per_new_token <= room:
        return params
    if params.max_tokens is None and room > 0:
        max_tokens = room // (num_answers * per_new_token)
        if max_tokens >= (params.min_tokens or 1):
            return replace(params, max_tokens=max_tokens)
    raise ApiError(
        400,
        f"The reply could have over {limit:,} logprobs. Ask for fewer, lower max_tokens or n, send several requests,"
        " or raise --max_reply_logprobs.",
        field,
    )


def _entries(top: int | None) -> int:
    """Returns how many logprobs one position may have: the likeliest tokens, and its own."""
    if top is None:
        return 0
    return top + 1


def _check_many_logprobs(field: str, tops_and_lengths: list[tuple[int | None, int]]) -> None:
    """Applies the engine's limit on the logprobs of one prompt to all prompts of a request together."""
    total = sum(top * length for top, length in tops_and_lengths if top and top > FEW_LOGPROBS)
    if total > MAX_LOGPROBS:
        raise ApiError(
            400,
            f"More than {FEW_LOGPROBS} logprobs for each token could give over {MAX_LOGPROBS:,} entries here. Ask for"
            " fewer, lower max_tokens, or send several requests.",
            field,
        )
