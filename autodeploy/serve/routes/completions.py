"""/v1/completions."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Response

from autodeploy import CompletionOutput, RequestOutput, SamplingParams
from autodeploy.config.sampling_params import FEW_LOGPROBS, MAX_LOGPROBS
from autodeploy.serve.conversation import LONG_TEXT
from autodeploy.serve.errors import ApiError
from autodeploy.serve.json_response import json_response
from autodeploy.serve.logprobs import CompletionLogprobs
from autodeploy.serve.protocol import CompletionRequest
from autodeploy.serve.service import CurrentService, Generation, Service
from autodeploy.serve.streaming import EventStream, chunks, envelope

MAX_CONTEXT_LOGITS = 2**22  # Numbers in one reply. They make about 80 MB of JSON.

router = APIRouter()


@router.post("/v1/completions")
async def completions(request: CompletionRequest, service: CurrentService) -> Response:
    prompts = request.prompts()
    generation = service.admit(len(prompts) * request.num_sequences(service.settings.max_n), request.model)
    has_grammar = request.response_format is not None and request.response_format.type != "text"
    await service.run_in_thread(lambda: _submit(request, generation), sum(map(len, prompts)) >= LONG_TEXT, has_grammar)
    head = envelope("cmpl", "text_completion", generation.model_name)
    steps = _Choices(request, generation)
    if request.stream:
        return EventStream(chunks(head, steps, generation, request.stream_options))
    choices = sorted([choice async for step in steps for choice in step], key=lambda choice: choice["index"])
    return await json_response(head | {"choices": choices, "usage": generation.usage()}, steps.may_be_large)


def _submit(request: CompletionRequest, generation: Generation) -> None:
    llm = generation.service.llm
    prompts = request.prompts()
    if request.logprobs is not None or request.echo:
        generation.service.vocabulary  # noqa: B018  Without a tokenizer, this refuses.
    generation.discards_output = request.max_tokens == 0
    params = request.sampling_params(
        llm.num_logits,
        max_tokens=1 if generation.discards_output else request.max_tokens,
        logprobs=request.logprobs,
        prompt_logprobs=request.logprobs if request.echo else None,
        detokenize=request.detokenize,
        return_context_logits=request.return_context_logits,
        guided_decoding=request.guided_decoding(),
    )
    if request.return_context_logits:
        room = MAX_CONTEXT_LOGITS // (llm.num_logits * request.n)
        if request.stream or sum(len(generation.service.encode(prompt, params)[0]) for prompt in prompts) > room:
            message = f"return_context_logits cannot stream, and takes at most {room} prompt tokens with this model."
            raise ApiError(400, f"{message} Use echo with logprobs instead.", "return_context_logits")
    if prompts[1:] and (request.logprobs or 0) > FEW_LOGPROBS:
        _check_logprobs(generation.service, prompts, params)
    for prompt in prompts:
        generation.submit(prompt, params, request.stream, request.cache_salt)


def _check_logprobs(service: Service, prompts: list[Any], params: SamplingParams) -> None:
    """The engine's limit for one prompt holds for all of a request together."""
    longest = service.llm.report.max_seq_len
    count = 0
    for prompt in prompts:
        length = len(service.encode(prompt, params)[0])
        count += min(params.max_tokens or longest, max(0, longest - length)) + (length if params.prompt_logprobs else 0)
        if count * (params.logprobs or 0) * params.num_sequences > MAX_LOGPROBS:
            message = f"logprobs={params.logprobs} for these prompts could give over {MAX_LOGPROBS:,} entries."
            raise ApiError(400, f"{message} Ask for fewer, or send several requests.", "logprobs")


class _Choices:
    """Iterating gives the choices of each step. Without `stream`, each answer comes once, whole."""

    def __init__(self, request: CompletionRequest, generation: Generation) -> None:
        self.request = request
        self.generation = generation
        self.service = generation.service
        self._gives_ids = not request.detokenize or self.service.llm.tokenizer is None
        self.may_be_large = request.echo or request.logprobs is not None or request.return_context_logits
        self._begun: set[int] = set()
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
        if index not in self._begun:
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
        if logprobs := self._logprobs.get(index):
            logprobs.add(new.text, new.token_ids, new.logprobs)
            choice["logprobs"] = logprobs.take()
        if self._gives_ids:
            choice["token_ids"] = tokens
        if request.return_context_logits and result.context_logits is not None:
            choice["context_logits"] = result.context_logits.nan_to_num().tolist()
        return choice

    def _prompt_text(self, result: RequestOutput) -> str:
        request = self.request
        tokens = result.prompt_token_ids
        if not request.detokenize:
            return ""
        if result.prompt is not None and len(tokens) != request.truncate_prompt_tokens:
            return result.prompt
        return self.service.tokenizer.decode(
            tokens, skip_special_tokens=request.skip_special_tokens, clean_up_tokenization_spaces=False
        )
