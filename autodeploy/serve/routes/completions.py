"""/v1/completions."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Response

from autodeploy import CompletionOutput, RequestOutput, SamplingParams
from autodeploy.serve.body import BodyRoute
from autodeploy.serve.conversation import LONG_TEXT
from autodeploy.serve.errors import ApiError
from autodeploy.serve.generation import Generation
from autodeploy.serve.json_response import Encoded, json_response
from autodeploy.serve.limits import MAX_CONTEXT_LOGITS
from autodeploy.serve.logprobs import CompletionLogprobs, prompt_logprobs, prompt_steps
from autodeploy.serve.protocol import CompletionRequest
from autodeploy.serve.sampling import sampling_params
from autodeploy.serve.service import CurrentService, Service
from autodeploy.serve.streaming import EventStream, envelope, sse_chunks

_MANY_VALUES = 2000  # The event loop formats fewer than this itself.

router = APIRouter(route_class=BodyRoute)


@router.post("/v1/completions")
async def completions(request: CompletionRequest, service: CurrentService) -> Response:
    """Completes one prompt or several, as a stream of server-sent events or as one JSON body."""
    prompts = request.prompts()
    generation = service.admit(len(prompts) * request.num_sequences(service.settings.max_n), request.model)
    is_slow = sum(map(len, prompts)) >= LONG_TEXT
    await service.run_in_thread(lambda: _submit(service, request, generation), is_slow, request.has_constraint)

    head = envelope("cmpl", "text_completion", generation.model_name)
    choices = _Choices(service, request, generation)
    if request.stream:
        return EventStream(sse_chunks(head, choices.streamed(), generation, request.stream_options))
    outputs = [output async for new_outputs in generation for output in new_outputs]
    outputs.sort(key=lambda output: output.index)
    is_large = choices.are_large(outputs)
    body = head | {"choices": await choices.format(outputs, is_large), "usage": generation.usage()}
    return await json_response(body, is_large)


def _submit(service: Service, request: CompletionRequest, generation: Generation) -> None:
    """Checks the size of the reply, and submits each prompt. It runs in a thread."""
    prompts = request.prompts()
    if request.echo:
        service.vocabulary  # noqa: B018  Without a tokenizer, this raises.
    generation.discards_output = request.max_new_tokens == 0
    if generation.discards_output and request.min_tokens:
        raise ApiError(400, f"min_tokens={request.min_tokens} exceeds max_tokens=0.", "min_tokens")
    prompt_tops = [request.prompt_logprobs, request.logprobs if request.echo else None]
    params = sampling_params(
        service,
        request,
        prompts,
        max_tokens=1 if generation.discards_output else request.max_new_tokens,
        logprobs=request.logprobs,
        prompt_logprobs=max((top for top in prompt_tops if top is not None), default=None),
        detokenize=request.detokenize,
        return_context_logits=request.return_context_logits,
        guided_decoding=request.guided_decoding(),
    )
    if request.return_context_logits:
        _check_context_logits(service, request, params)
    for prompt in prompts:
        generation.submit(prompt, params, request.stream, request.cache_salt)


def _check_context_logits(service: Service, request: CompletionRequest, params: SamplingParams) -> None:
    max_tokens = MAX_CONTEXT_LOGITS // (service.llm.num_logits * request.n)
    if request.stream or sum(service.count_tokens(prompt, params) for prompt in request.prompts()) > max_tokens:
        message = f"return_context_logits cannot stream, and takes at most {max_tokens} prompt tokens with this model."
        raise ApiError(400, f"{message} Use echo with logprobs instead.", "return_context_logits")


@dataclass
class _PromptParts:
    """What each answer to one prompt repeats. It is encoded once for all of them.

    Attributes:
        text: What `echo` puts before the answer.
        token_ids: What `echo` puts before the answer's token ids, if anything.
        logprobs: What `echo` puts at the start of each column of `logprobs`.
        fields: The fields of a choice that are only about the prompt.
    """

    text: str = ""
    token_ids: Encoded | None = None
    logprobs: dict[str, Encoded] = field(default_factory=dict)
    fields: dict[str, Encoded] = field(default_factory=dict)


_NO_PARTS = _PromptParts()


class _Choices:
    """Formats a completion's outputs as choices. An answer's first choice has what the request asks of the prompt."""

    def __init__(self, service: Service, request: CompletionRequest, generation: Generation) -> None:
        self.request = request
        self.generation = generation
        self.service = service
        self._gives_ids = request.return_token_ids or not request.detokenize or service.llm.tokenizer is None
        self._has_prompt_parts = (
            request.echo
            or request.return_token_ids
            or request.return_context_logits
            or request.prompt_logprobs is not None
        )
        self._begun: set[int] = set()  # The answers that have had their first choice.
        self._prompt_parts: dict[int, _PromptParts] = {}
        self._logprobs: dict[int, CompletionLogprobs] = {}

    async def streamed(self) -> AsyncIterator[list[Any]]:
        """Yields the choices of each step."""
        async for new_outputs in self.generation:
            yield await self.format(new_outputs, self.are_large(new_outputs))

    def are_large(self, new_outputs: list[CompletionOutput]) -> bool:
        """Whether formatting these outputs could hold up the event loop."""
        if self._has_prompt_parts and any(new.index not in self._begun for new in new_outputs):
            return True
        values_per_token = 1 + (self.request.logprobs or 0)
        return values_per_token * sum(new.length for new in new_outputs) >= _MANY_VALUES

    async def format(self, new_outputs: list[CompletionOutput], are_large: bool) -> list[Any]:
        """Returns a choice for each output. Large ones are made in a thread, and come `Encoded`."""
        if are_large:
            return await asyncio.to_thread(lambda: [Encoded.of(self._choice(new)) for new in new_outputs])
        return [self._choice(new) for new in new_outputs]

    def _choice(self, new: CompletionOutput) -> dict[str, Any]:
        index = new.index
        if self.generation.discards_output:
            new = CompletionOutput(index, finish_reason="length")
        prompt = _NO_PARTS
        if index not in self._begun:
            prompt = self._begin(index)
        text = prompt.text + new.text
        choice: dict[str, Any] = {"index": index, "text": text, "logprobs": None, "finish_reason": new.finish_reason}
        if not self.request.stream:  # vLLM's clients read these keys whether or not they have asked for them.
            choice |= dict.fromkeys(("token_ids", "prompt_token_ids", "prompt_logprobs"))
        if new.finish_reason:
            choice["stop_reason"] = new.stop_reason
        logprobs = self._logprobs.get(index)
        if logprobs:
            logprobs.add(new.text, new.token_ids, new.logprobs)
            columns = logprobs.take()
            choice["logprobs"] = {name: _joined(prompt.logprobs.get(name), items) for name, items in columns.items()}
        if self._gives_ids:
            choice["token_ids"] = _joined(prompt.token_ids, new.token_ids)
        choice |= prompt.fields
        return choice

    def _begin(self, index: int) -> _PromptParts:
        """Starts an answer, and returns the parts of its prompt."""
        self._begun.add(index)
        number = index // self.request.n
        if number not in self._prompt_parts:
            self._prompt_parts[number] = self._encode_prompt(self.generation.results[number])
        prompt = self._prompt_parts[number]
        if self.request.logprobs is not None:
            self._logprobs[index] = CompletionLogprobs(self.service.vocabulary, self.request.return_tokens_as_token_ids)
            self._logprobs[index].after_prompt(prompt.text)
        return prompt

    def _encode_prompt(self, result: RequestOutput) -> _PromptParts:
        request = self.request
        parts = _PromptParts()
        if request.echo:
            parts.text = self._prompt_text(result)
        if request.return_token_ids:
            parts.fields["prompt_token_ids"] = Encoded.of(result.prompt_token_ids)
        elif request.echo and self._gives_ids:
            parts.token_ids = Encoded.of(result.prompt_token_ids)
        if request.echo and request.logprobs is not None:
            logprobs = CompletionLogprobs(self.service.vocabulary, request.return_tokens_as_token_ids)
            logprobs.add(parts.text, result.prompt_token_ids, prompt_steps(result, request.logprobs))
            parts.logprobs = {name: Encoded.of(items) for name, items in logprobs.take().items()}
        if request.prompt_logprobs is not None:
            scores = prompt_logprobs(self.service.vocabulary, result, request.prompt_logprobs)
            parts.fields["prompt_logprobs"] = Encoded.of(scores)
        if request.return_context_logits and result.context_logits is not None:
            parts.fields["context_logits"] = Encoded.of([row.tolist() for row in result.context_logits.nan_to_num()])
        return parts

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


def _joined(start: Encoded | None, items: list[Any]) -> Encoded | list[Any]:
    if start is None:
        return items
    return start.extended(items)
