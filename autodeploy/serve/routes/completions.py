"""/v1/completions."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Response

from autodeploy import CompletionOutput, RequestOutput, SamplingParams
from autodeploy.config.sampling_params import FEW_LOGPROBS, MAX_LOGPROBS
from autodeploy.serve.conversation import LONG_TEXT
from autodeploy.serve.errors import ApiError
from autodeploy.serve.generation import Generation
from autodeploy.serve.json_response import json_response
from autodeploy.serve.logprobs import CompletionLogprobs
from autodeploy.serve.protocol import CompletionRequest
from autodeploy.serve.service import CurrentService, Service
from autodeploy.serve.streaming import EventStream, envelope, sse_chunks

MAX_CONTEXT_LOGITS = 2**22  # Numbers in one reply. They make about 80 MB of JSON.

router = APIRouter()


@router.post("/v1/completions")
async def completions(request: CompletionRequest, service: CurrentService) -> Response:
    """Completes one prompt or several, as a stream of server-sent events or as one JSON body."""
    prompts = request.prompts()
    generation = service.admit(len(prompts) * request.num_sequences(service.settings.max_n), request.model)
    is_slow = sum(map(len, prompts)) >= LONG_TEXT
    has_grammar = request.response_format is not None and request.response_format.type != "text"
    await service.run_in_thread(lambda: _submit(service, request, generation), is_slow, has_grammar)

    head = envelope("cmpl", "text_completion", generation.model_name)
    steps = _Choices(service, request, generation)
    if request.stream:
        return EventStream(sse_chunks(head, steps, generation, request.stream_options))
    choices = [choice async for step in steps for choice in step]
    choices.sort(key=lambda choice: choice["index"])
    return await json_response(head | {"choices": choices, "usage": generation.usage()}, steps.may_be_large)


def _submit(service: Service, request: CompletionRequest, generation: Generation) -> None:
    """Checks the size of the reply, and submits each prompt. It runs in a thread."""
    prompts = request.prompts()
    if request.logprobs is not None or request.echo:
        service.vocabulary  # noqa: B018  Without a tokenizer, this raises.
    generation.discards_output = request.max_tokens == 0
    params = request.sampling_params(
        service.llm.num_logits,
        max_tokens=1 if generation.discards_output else request.max_tokens,
        logprobs=request.logprobs,
        prompt_logprobs=request.logprobs if request.echo else None,
        detokenize=request.detokenize,
        return_context_logits=request.return_context_logits,
        guided_decoding=request.guided_decoding(),
    )
    if request.return_context_logits:
        _check_context_logits(service, request, params)
    if len(prompts) > 1 and (request.logprobs or 0) > FEW_LOGPROBS:
        _check_logprobs(service, prompts, params)
    for prompt in prompts:
        generation.submit(prompt, params, request.stream, request.cache_salt)


def _count_tokens(service: Service, prompt: Any, params: SamplingParams) -> int:
    token_ids, _ = service.encode(prompt, params)
    return len(token_ids)


def _check_context_logits(service: Service, request: CompletionRequest, params: SamplingParams) -> None:
    max_tokens = MAX_CONTEXT_LOGITS // (service.llm.num_logits * request.n)
    if request.stream or sum(_count_tokens(service, prompt, params) for prompt in request.prompts()) > max_tokens:
        message = f"return_context_logits cannot stream, and takes at most {max_tokens} prompt tokens with this model."
        raise ApiError(400, f"{message} Use echo with logprobs instead.", "return_context_logits")


def _check_logprobs(service: Service, prompts: list[Any], params: SamplingParams) -> None:
    """Applies the engine's limit on the logprobs of one prompt to all prompts of a request together."""
    max_seq_len = service.llm.report.max_seq_len
    num_scored_tokens = 0
    for prompt in prompts:
        prompt_length = _count_tokens(service, prompt, params)
        room = max(0, max_seq_len - prompt_length)
        num_scored_tokens += min(params.max_tokens or max_seq_len, room)
        if params.prompt_logprobs:
            num_scored_tokens += prompt_length
        if num_scored_tokens * (params.logprobs or 0) * params.num_sequences > MAX_LOGPROBS:
            message = f"logprobs={params.logprobs} for these prompts could give over {MAX_LOGPROBS:,} entries."
            raise ApiError(400, f"{message} Ask for fewer, or send several requests.", "logprobs")


class _Choices:
    """Formats a completion's outputs. Iterating gives the choices of each step.

    Without `stream`, each answer comes once, whole.
    """

    def __init__(self, service: Service, request: CompletionRequest, generation: Generation) -> None:
        self.request = request
        self.generation = generation
        self.service = service
        self._gives_ids = not request.detokenize or self.service.llm.tokenizer is None
        self.may_be_large = request.echo or request.logprobs is not None or request.return_context_logits
        self._begun: set[int] = set()  # The answers that have had their first choice.
        self._logprobs: dict[int, CompletionLogprobs] = {}

    async def __aiter__(self) -> AsyncIterator[list[dict[str, Any]]]:
        async for new_outputs in self.generation:
            if self.may_be_large and any(new.index not in self._begun for new in new_outputs):
                yield await asyncio.to_thread(self._choices, new_outputs)
            else:
                yield self._choices(new_outputs)

    def _choices(self, new_outputs: list[CompletionOutput]) -> list[dict[str, Any]]:
        return [self._choice(new) for new in new_outputs]

    def _choice(self, new: CompletionOutput) -> dict[str, Any]:
        request = self.request
        index = new.index
        result = self.generation.results[index // request.n]
        if self.generation.discards_output:
            new = CompletionOutput(index, finish_reason="length")
        text = new.text
        tokens = new.token_ids
        if index not in self._begun:  # An answer's first choice also has the echo.
            self._begun.add(index)
            if request.logprobs is not None:
                self._logprobs[index] = CompletionLogprobs(self.service.vocabulary)
            if request.echo:
                echo = self._prompt_text(result)
                text = echo + text
                tokens = result.prompt_token_ids + tokens
                if request.logprobs is not None:
                    scores = result.outputs[index % request.n].prompt_logprobs
                    self._logprobs[index].add_prompt(echo, result.prompt_token_ids, scores)
        choice: dict[str, Any] = {"index": index, "text": text, "logprobs": None, "finish_reason": new.finish_reason}
        if new.finish_reason:
            choice["stop_reason"] = new.stop_reason
        logprobs = self._logprobs.get(index)
        if logprobs:
            logprobs.add(new.text, new.token_ids, new.logprobs)
            choice["logprobs"] = logprobs.take()
        if self._gives_ids:
            choice["token_ids"] = tokens
        if request.return_context_logits and result.context_logits is not None:
            choice["context_logits"] = result.context_logits.nan_to_num().tolist()
        return choice

    def _prompt_text(self, result: RequestOutput) -> str:
        """Returns what `echo` repeats: the prompt as it was sent, unless it was token ids or was truncated."""
        request = self.request
        tokens = result.prompt_token_ids
        if not request.detokenize:
            return ""
        if result.prompt is not None and len(tokens) != request.truncate_prompt_tokens:
            return result.prompt
        return self.service.tokenizer.decode(
            tokens, skip_special_tokens=request.skip_special_tokens, clean_up_tokenization_spaces=False
        )
