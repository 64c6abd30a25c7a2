"""/v1/chat/completions. `start_chat` and `Chat` know nothing of HTTP, and serve the Responses API too."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from autodeploy import CompletionOutput
from autodeploy.config.guided_decoding import GrammarError
from autodeploy.inputs.processor import Prompt
from autodeploy.serve.chat_protocol import ChatRequest
from autodeploy.serve.conversation import chat_prompt, is_slow, with_special_tokens
from autodeploy.serve.errors import ApiError
from autodeploy.serve.generation import Generation
from autodeploy.serve.json_response import json_response
from autodeploy.serve.logprobs import chat_logprobs
from autodeploy.serve.parsing import AnswerFormat, AnswerPlan, ToolCallDelta
from autodeploy.serve.service import CurrentService, Service
from autodeploy.serve.streaming import EventStream, envelope, sse_chunks

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat_completions(request: ChatRequest, service: CurrentService) -> Response:
    """Answers a chat, as a stream of server-sent events or as one JSON body."""
    chat = await start_chat(service, request)
    generation = chat.generation
    if request.stream:
        head = envelope("chatcmpl", "chat.completion.chunk", generation.model_name)
        return EventStream(sse_chunks(head, _streamed_choices(chat), generation, request.stream_options))
    choices = await _whole_choices(chat)
    head = envelope("chatcmpl", "chat.completion", generation.model_name)
    body = head | {"choices": choices, "usage": generation.usage()}
    return await json_response(body, may_be_large=request.logprobs)


async def start_chat(service: Service, request: ChatRequest) -> "Chat":
    """Admits a chat request and submits it to the LLM.

    The work stops when the calling task ends, as it does when the client disconnects.

    Args:
        service: The server's shared state.
        request: The parsed body.

    Returns:
        The running chat, from which the answers are read.

    Raises:
        ApiError: If the server cannot take the request.
        RequestError: If the LLM or the tool parser rejects it.
    """
    if service.answer_format is None:
        raise ApiError(400, "A chat needs a tokenizer. Start the server without skip_tokenizer_init.")
    generation = service.admit(request.num_sequences(service.settings.max_n), request.model)

    if request.prompt_token_ids is None:
        prompt = await chat_prompt(service, request, shows_tools=_tool_choice(request) != "none")
    else:  # The messages go along, so that images in them are rejected.
        prompt = {"prompt_token_ids": request.prompt_token_ids, "messages": request.message_dicts()}

    takes_long = is_slow(request)
    make_plan = partial(_plan_answer, service.answer_format, request)
    if request.tools or request.response_format:  # Their schemas may be large.
        answer_plan = await service.run_in_thread(make_plan, takes_long)
    else:
        answer_plan = make_plan()

    submit = partial(_submit, service, request, generation, prompt, answer_plan)
    return await service.run_in_thread(submit, takes_long, has_grammar=answer_plan.guided_decoding is not None)


def _tool_choice(request: ChatRequest) -> str | dict[str, Any]:
    if request.tool_choice:
        return request.tool_choice
    return "auto" if request.tools else "none"


def _plan_answer(answer_format: AnswerFormat, request: ChatRequest) -> AnswerPlan:
    prefill = ""
    if request.messages and request.continue_final_message:
        prefill = request.messages[-1].text()
    return answer_format.plan(
        tools=request.tool_dicts(),
        tool_choice=_tool_choice(request),
        parallel_tool_calls=request.parallel_tool_calls,
        guided=request.guided_decoding(),
        prefill=prefill,
    )


def _submit(
    service: Service, request: ChatRequest, generation: Generation, prompt: dict[str, Any], answer_plan: AnswerPlan
) -> "Chat":
    """Submits the prompt under the strictest of the plan's grammars that compiles. It runs in a thread."""
    params = request.sampling_params(
        service.llm.num_logits,
        max_tokens=request.max_completion_tokens or request.max_tokens,
        logprobs=request.top_logprobs if request.logprobs else None,
        guided_decoding=answer_plan.guided_decoding,
        skip_special_tokens=request.skip_special_tokens and answer_plan.skip_special_tokens,
    )
    inputs: Prompt = prompt
    if request.add_special_tokens and request.prompt_token_ids is None:
        inputs = with_special_tokens(service, prompt)
    looser_grammars = list(answer_plan.looser_guides)
    while True:
        try:
            generation.submit(inputs, params, request.stream, request.cache_salt)
        except GrammarError:
            if not looser_grammars:
                raise
            params = replace(params, guided_decoding=looser_grammars.pop(0))
        else:
            return Chat(service, request, generation, answer_plan)


@dataclass(slots=True)
class ChatDelta:
    """What is new in one answer. Without `stream`, that is all of it."""

    index: int
    content: str
    reasoning: str
    tool_calls: list[ToolCallDelta]
    logprobs: list[dict[str, Any]] | None
    finish_reason: str | None  # "stop", "length" or "tool_calls"
    stop_reason: str | int | None


class Chat:
    """A running chat request. Iterating parses the new text of each step into a `ChatDelta` for each answer."""

    def __init__(self, service: Service, request: ChatRequest, generation: Generation, answer_plan: AnswerPlan) -> None:
        self.request = request
        self.generation = generation
        self._service = service
        prompt_token_ids = generation.results[0].prompt_token_ids
        self._parsers = [answer_plan.parser(prompt_token_ids) for _ in range(request.n)]
        self._last_arguments: dict[int, str] = {}  # For each answer that has a call, the arguments of its last one.

    async def __aiter__(self) -> AsyncIterator[list[ChatDelta]]:
        may_be_large = self.request.logprobs and not self.request.stream
        async for new_outputs in self.generation:
            if may_be_large:
                yield await asyncio.to_thread(self._deltas, new_outputs)
            else:
                yield self._deltas(new_outputs)

    def _deltas(self, new_outputs: list[CompletionOutput]) -> list[ChatDelta]:
        deltas = []
        for output in new_outputs:
            index = output.index
            parsed = self._parsers[index].feed(output.text, output.finish_reason is not None)
            for call in parsed.tool_calls:
                if call.id:  # A new call begins.
                    self._last_arguments[index] = ""
                self._last_arguments[index] += call.arguments
            logprobs = None
            if self.request.logprobs:
                vocabulary = self._service.vocabulary
                logprobs = chat_logprobs(vocabulary, output.token_ids, output.logprobs, self.request.top_logprobs)
            reason = self._finish_reason(output)
            deltas.append(
                ChatDelta(
                    index, parsed.content, parsed.reasoning, parsed.tool_calls, logprobs, reason, output.stop_reason
                )
            )
        return deltas

    def _finish_reason(self, output: CompletionOutput) -> str | None:
        """Turns "stop" into "tool_calls" for an answer with a call, unless one of the request's stops cut it short."""
        if output.finish_reason != "stop" or output.index not in self._last_arguments:
            return output.finish_reason
        if output.stop_reason is not None:
            try:
                json.loads(self._last_arguments[output.index])
            except (ValueError, RecursionError):
                return "stop"
        return "tool_calls"


async def _whole_choices(chat: Chat) -> list[dict[str, Any]]:
    """Returns the `choices` of a reply that is not streamed."""
    role, echo = _role_and_echo(chat.request)
    choices = []
    async for deltas in chat:
        for delta in deltas:
            choices.append(_choice(delta, "message", _message(delta, role, echo)))
    return choices


async def _streamed_choices(chat: Chat) -> AsyncIterator[list[dict[str, Any]]]:
    """Yields the `choices` of each step. The first step also has a choice with the role of each answer."""
    role, echo = _role_and_echo(chat.request)
    choices = [
        {"index": index, "delta": {"role": role, "content": echo}, "logprobs": None, "finish_reason": None}
        for index in range(chat.request.n)
    ]
    async for deltas in chat:
        for delta in deltas:
            fields: dict[str, Any] = {}
            if delta.content:
                fields["content"] = delta.content
            if delta.reasoning:
                fields["reasoning_content"] = delta.reasoning
            if delta.tool_calls:
                fields["tool_calls"] = [{"index": call.index, **_tool_call(call)} for call in delta.tool_calls]
            if fields or delta.logprobs or delta.finish_reason:
                choices.append(_choice(delta, "delta", fields))
        yield choices
        choices = []


def _role_and_echo(request: ChatRequest) -> tuple[str, str]:
    """Returns the role of the answer, and what `echo` repeats: the last message, if it has that role."""
    role = "assistant"
    if not request.messages:
        return role, ""
    last = request.messages[-1]
    if request.add_generation_prompt is False or request.continue_final_message:
        role = last.role
    if request.echo and last.role == role:
        return role, last.text()
    return role, ""


def _choice(delta: ChatDelta, key: str, fields: dict[str, Any]) -> dict[str, Any]:
    choice = {"index": delta.index, key: fields, "logprobs": None, "finish_reason": delta.finish_reason}
    if delta.logprobs is not None:
        choice["logprobs"] = {"content": delta.logprobs}
    if delta.finish_reason:
        choice["stop_reason"] = delta.stop_reason
    return choice


def _tool_call(call: ToolCallDelta) -> dict[str, Any]:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _message(delta: ChatDelta, role: str, echo: str) -> dict[str, Any]:
    calls: dict[int, dict[str, Any]] = {}
    for call in delta.tool_calls:
        if call.index in calls:
            calls[call.index]["function"]["arguments"] += call.arguments
        else:
            calls[call.index] = _tool_call(call)
    message: dict[str, Any] = {"role": role, "content": echo + delta.content}
    if delta.reasoning:
        message["reasoning_content"] = delta.reasoning
    if calls:
        message["tool_calls"] = list(calls.values())
        if not message["content"]:
            message["content"] = None
    return message
