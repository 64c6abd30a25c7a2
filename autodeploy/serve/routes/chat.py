"""/v1/chat/completions. `start_chat` and `Chat` know nothing of HTTP, and serve the Responses API too."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fastapi import APIRouter, Response

from autodeploy import CompletionOutput
from autodeploy.config.guided_decoding import GrammarError
from autodeploy.serve.conversation import chat_prompt, is_slow, with_special_tokens
from autodeploy.serve.errors import ApiError
from autodeploy.serve.json_response import json_response
from autodeploy.serve.logprobs import chat_logprobs
from autodeploy.serve.parsing import AnswerPlan, ToolCallDelta
from autodeploy.serve.protocol import ChatRequest
from autodeploy.serve.service import CurrentService, Generation, Service
from autodeploy.serve.streaming import EventStream, chunks, envelope

router = APIRouter()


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
    """A chat that has started. Iterating gives the deltas of each step."""

    def __init__(self, request: ChatRequest, generation: Generation, plan: AnswerPlan) -> None:
        self.request = request
        self.generation = generation
        self._parsers = [plan.parser(generation.results[0].prompt_token_ids) for _ in range(request.n)]
        self._last_arguments: dict[int, str] = {}  # Of each answer that has a call.

    async def __aiter__(self) -> AsyncIterator[list[ChatDelta]]:
        async for new_outputs in self.generation:
            is_much = self.request.logprobs and not self.request.stream
            yield await asyncio.to_thread(self._deltas, new_outputs) if is_much else self._deltas(new_outputs)

    def _deltas(self, new_outputs: list[CompletionOutput]) -> list[ChatDelta]:
        deltas = []
        for new in new_outputs:
            index = new.index
            logprobs = None
            parsed = self._parsers[index].feed(new.text, new.finish_reason is not None)
            for call in parsed.tool_calls:
                self._last_arguments[index] = ("" if call.id else self._last_arguments[index]) + call.arguments
            reason = self._finish_reason(new)
            if self.request.logprobs:
                vocabulary = self.generation.service.vocabulary
                logprobs = chat_logprobs(vocabulary, new.token_ids, new.logprobs, self.request.top_logprobs)
            deltas.append(
                ChatDelta(index, parsed.content, parsed.reasoning, parsed.tool_calls, logprobs, reason, new.stop_reason)
            )
        return deltas

    def _finish_reason(self, new: CompletionOutput) -> str | None:
        """A call that a stop of the request has cut short is not one to run."""
        if new.finish_reason != "stop" or new.index not in self._last_arguments:
            return new.finish_reason
        try:
            if new.stop_reason is not None:
                json.loads(self._last_arguments[new.index])
        except (ValueError, RecursionError):
            return "stop"
        return "tool_calls"


async def start_chat(service: Service, request: ChatRequest) -> Chat:
    """Raises for a bad request. The work stops when the calling task ends, as it does when a client hangs up."""
    if (answer_format := service.answer_format) is None:
        raise ApiError(400, "A chat needs a tokenizer. Start the server without skip_tokenizer_init.")
    generation = service.admit(request.num_sequences(service.settings.max_n), request.model)
    choice = request.tool_choice or ("auto" if request.tools else "none")
    if request.prompt_token_ids is None:
        prompt = await chat_prompt(service, request, shows_tools=choice != "none")
    else:  # The messages go along, so that images in them are refused.
        prompt = {"prompt_token_ids": request.prompt_token_ids, "messages": request.message_dicts()}

    def make_plan() -> AnswerPlan:
        prefill = request.messages[-1].text() if request.messages and request.continue_final_message else ""
        options = (choice, request.parallel_tool_calls, request.guided_decoding(), prefill)
        return answer_format.plan(request.tool_dicts(), *options)

    def start() -> Chat:
        params = request.sampling_params(
            service.llm.num_logits,
            max_tokens=request.max_completion_tokens or request.max_tokens,
            logprobs=request.top_logprobs if request.logprobs else None,
            guided_decoding=plan.guided_decoding,
            skip_special_tokens=request.skip_special_tokens and plan.skip_special_tokens,
        )
        is_framed = request.add_special_tokens and request.prompt_token_ids is None
        inputs = with_special_tokens(service, prompt) if is_framed else prompt
        for looser in plan.looser_guides:
            with suppress(GrammarError):
                generation.submit(inputs, params, request.stream, request.cache_salt)
                break
            params = replace(params, guided_decoding=looser)
        else:
            generation.submit(inputs, params, request.stream, request.cache_salt)
        return Chat(request, generation, plan)

    takes_long = is_slow(request)
    plan = (
        await service.run_in_thread(make_plan, takes_long) if request.tools or request.response_format else make_plan()
    )
    return await service.run_in_thread(start, takes_long, has_grammar=plan.guided_decoding is not None)


@router.post("/v1/chat/completions")
async def chat_completions(request: ChatRequest, service: CurrentService) -> Response:
    chat = await start_chat(service, request)
    if request.stream:
        head = envelope("chatcmpl", "chat.completion.chunk", chat.generation.model_name)
        return EventStream(chunks(head, _streamed_choices(chat), chat.generation, request.stream_options))
    role, echo = _opening(request)
    choices = [_choice(delta, "message", _message(delta, role, echo)) async for deltas in chat for delta in deltas]
    head = envelope("chatcmpl", "chat.completion", chat.generation.model_name)
    return await json_response(head | {"choices": choices, "usage": chat.generation.usage()}, request.logprobs)


def _opening(request: ChatRequest) -> tuple[str, str]:
    """Who speaks, and what `echo` repeats: the last message, if it is that speaker's."""
    if not request.messages:
        return "assistant", ""
    last = request.messages[-1]
    role = last.role if request.add_generation_prompt is False or request.continue_final_message else "assistant"
    return role, last.text() if request.echo and last.role == role else ""


async def _streamed_choices(chat: Chat) -> AsyncIterator[list[dict[str, Any]]]:
    role, echo = _opening(chat.request)
    choices = [
        {"index": index, "delta": {"role": role, "content": echo}, "logprobs": None, "finish_reason": None}
        for index in range(chat.request.n)
    ]
    async for deltas in chat:
        for delta in deltas:
            fields: dict[str, Any] = {"content": delta.content} if delta.content else {}
            if delta.reasoning:
                fields["reasoning_content"] = delta.reasoning
            if delta.tool_calls:
                fields["tool_calls"] = [{"index": call.index, **_call(call)} for call in delta.tool_calls]
            if fields or delta.logprobs or delta.finish_reason:
                choices.append(_choice(delta, "delta", fields))
        yield choices
        choices = []


def _choice(delta: ChatDelta, key: str, fields: dict[str, Any]) -> dict[str, Any]:
    logprobs = None if delta.logprobs is None else {"content": delta.logprobs}
    choice = {"index": delta.index, key: fields, "logprobs": logprobs, "finish_reason": delta.finish_reason}
    if delta.finish_reason:
        choice["stop_reason"] = delta.stop_reason
    return choice


def _call(call: ToolCallDelta) -> dict[str, Any]:
    if not call.id:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _message(delta: ChatDelta, role: str, echo: str) -> dict[str, Any]:
    calls: dict[int, dict[str, Any]] = {}
    for call in delta.tool_calls:
        if call.index in calls:
            calls[call.index]["function"]["arguments"] += call.arguments
        else:
            calls[call.index] = _call(call)
    message: dict[str, Any] = {"role": role, "content": echo + delta.content or (None if calls else "")}
    if delta.reasoning:
        message["reasoning_content"] = delta.reasoning
    if calls:
        message["tool_calls"] = list(calls.values())
    return message
