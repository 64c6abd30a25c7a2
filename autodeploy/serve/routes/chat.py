"""/v1/chat/completions. `start_chat` and `Chat` know nothing of HTTP, and serve the Responses API too."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from fastapi import APIRouter, Response
from pydantic_core import from_json

from autodeploy import CompletionOutput
from autodeploy.config.guided_decoding import GrammarError
from autodeploy.inputs.processor import Prompt
from autodeploy.serve.body import BodyRoute
from autodeploy.serve.chat_protocol import ChatRequest
from autodeploy.serve.conversation import chat_prompt, is_slow, with_special_tokens
from autodeploy.serve.custom_tools import CustomCallDelta, CustomCallReader
from autodeploy.serve.errors import ApiError
from autodeploy.serve.generation import Generation
from autodeploy.serve.json_response import Encoded, json_response
from autodeploy.serve.logprobs import chat_logprobs, prompt_logprobs
from autodeploy.serve.parsing import AnswerFormat, AnswerPlan, ToolCallDelta
from autodeploy.serve.sampling import sampling_params
from autodeploy.serve.service import CurrentService, Service
from autodeploy.serve.streaming import EventStream, envelope, sse_chunks

_MANY_VALUES = 2000  # The event loop formats fewer than this itself.
_NOT_ASKED_FOR = {"prompt_token_ids": None, "prompt_logprobs": None}  # vLLM's clients read these keys anyway.

router = APIRouter(route_class=BodyRoute)


@router.post("/v1/chat/completions")
async def chat_completions(request: ChatRequest, service: CurrentService) -> Response:
    """Answers a chat, as a stream of server-sent events or as one JSON body."""
    chat = await start_chat(service, request)
    generation = chat.generation
    result = generation.results[0]
    of_prompt: dict[str, Any] = {}
    if request.return_token_ids:
        of_prompt["prompt_token_ids"] = result.prompt_token_ids
    if request.stream:
        head = envelope("chatcmpl", "chat.completion.chunk", generation.model_name)
        return EventStream(sse_chunks(head, _streamed_choices(chat), generation, request.stream_options, of_prompt))
    choices = await _whole_choices(chat)
    if request.prompt_logprobs is not None:
        top = request.prompt_logprobs
        of_prompt["prompt_logprobs"] = await asyncio.to_thread(prompt_logprobs, service.vocabulary, result, top)
    head = envelope("chatcmpl", "chat.completion", generation.model_name)
    usage = generation.usage()
    may_be_large = bool(of_prompt) or _is_much(request, usage["completion_tokens"])
    return await json_response(head | {"choices": choices, "usage": usage} | _NOT_ASKED_FOR | of_prompt, may_be_large)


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
        prompt = await chat_prompt(service, request, request.shows_tools)
    else:  # The messages go along, so that images in them are rejected.
        prompt = {"prompt_token_ids": request.prompt_token_ids, "messages": request.message_dicts()}

    takes_long = is_slow(request)
    make_plan = partial(_plan_answer, service.answer_format, request)
    if request.tools or request.has_constraint:  # Their schemas may be large.
        answer_plan = await service.run_in_thread(make_plan, takes_long)
    else:
        answer_plan = make_plan()

    submit = partial(_submit, service, request, generation, prompt, answer_plan)
    return await service.run_in_thread(submit, takes_long, has_grammar=answer_plan.guided_decoding is not None)


def _plan_answer(answer_format: AnswerFormat, request: ChatRequest) -> AnswerPlan:
    prefill = ""
    if request.messages and request.continue_final_message:
        prefill = request.messages[-1].text()
    return answer_format.plan(
        tools=request.tool_dicts(),
        tool_choice=request.choice_for_parser(),
        parallel_tool_calls=request.parallel_tool_calls,
        guided=request.guided_decoding(),
        prefill=prefill,
    )


def _submit(
    service: Service, request: ChatRequest, generation: Generation, prompt: dict[str, Any], answer_plan: AnswerPlan
) -> "Chat":
    """Submits the prompt under the strictest of the plan's grammars that compiles. It runs in a thread."""
    inputs: Prompt = prompt
    if request.add_special_tokens and request.prompt_token_ids is None:
        inputs = with_special_tokens(service, prompt)
    params = sampling_params(
        service,
        request,
        [inputs],
        max_tokens=request.max_new_tokens,
        logprobs=request.top_logprobs if request.logprobs else None,
        guided_decoding=answer_plan.guided_decoding,
        skip_special_tokens=request.skip_special_tokens and answer_plan.skip_special_tokens,
        reasoning_markers=None if service.settings.stop_in_reasoning else answer_plan.reasoning_markers,
    )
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
    token_ids: list[int] = field(default_factory=list)


class Chat:
    """A running chat request. Iterating parses the new text of each step into a `ChatDelta` for each answer."""

    def __init__(self, service: Service, request: ChatRequest, generation: Generation, answer_plan: AnswerPlan) -> None:
        self.request = request
        self.generation = generation
        self._service = service
        prompt_token_ids = generation.results[0].prompt_token_ids
        self._parsers = [answer_plan.parser(prompt_token_ids) for _ in range(request.n)]
        # For each answer, the pieces of the arguments of each of its calls.
        self._arguments: list[dict[int, list[str]]] = [{} for _ in range(request.n)]
        custom_tools = request.custom_tool_names()
        self._custom_calls = [CustomCallReader(custom_tools) for _ in range(request.n) if custom_tools]

    async def __aiter__(self) -> AsyncIterator[list[ChatDelta]]:
        async for new_outputs in self.generation:
            if _is_much(self.request, sum(output.length for output in new_outputs)):
                yield await asyncio.to_thread(self._deltas, new_outputs)
            else:
                yield self._deltas(new_outputs)

    def _deltas(self, new_outputs: list[CompletionOutput]) -> list[ChatDelta]:
        return [self._delta(output) for output in new_outputs]

    def _delta(self, output: CompletionOutput) -> ChatDelta:
        index = output.index
        is_last = output.finish_reason is not None
        is_complete = output.finish_reason == "stop" and output.stop_reason is None
        parsed = self._parsers[index].feed(output.text, is_last, is_complete=is_complete)
        arguments = self._arguments[index]
        for call in parsed.tool_calls:
            arguments.setdefault(call.index, []).append(call.arguments)
        calls = parsed.tool_calls
        if self._custom_calls:
            calls = self._custom_calls[index].read(parsed, is_last)
        logprobs = None
        if self.request.logprobs:
            vocabulary = self._service.vocabulary
            as_ids = self.request.return_tokens_as_token_ids
            logprobs = chat_logprobs(vocabulary, output.token_ids, output.logprobs, self.request.top_logprobs, as_ids)
        reason: str | None = output.finish_reason
        if reason == "stop" and arguments and all(_is_json("".join(pieces)) for pieces in arguments.values()):
            reason = "tool_calls"
        return ChatDelta(
            index, parsed.content, parsed.reasoning, calls, logprobs, reason, output.stop_reason, output.token_ids
        )


def _is_much(request: ChatRequest, num_tokens: int) -> bool:
    """Whether parsing and formatting so many tokens could hold up the event loop."""
    return num_tokens * (1 + request.top_logprobs) >= _MANY_VALUES


def _is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True


async def _whole_choices(chat: Chat) -> list[dict[str, Any]]:
    """Returns the `choices` of a reply that is not streamed."""
    role, echo = _role_and_echo(chat.request)
    choices = []
    async for deltas in chat:
        for delta in deltas:
            message = _message(delta, role, echo, chat.request.include_reasoning)
            choices.append(_choice(chat.request, delta, "message", message))
    return choices


async def _streamed_choices(chat: Chat) -> AsyncIterator[list[Any]]:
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
            if delta.reasoning and chat.request.include_reasoning:
                fields["reasoning_content"] = delta.reasoning
            if delta.tool_calls:
                fields["tool_calls"] = [{"index": call.index, **_tool_call(call)} for call in delta.tool_calls]
            has_ids = chat.request.return_token_ids and delta.token_ids
            if fields or has_ids or delta.logprobs or delta.finish_reason:
                choices.append(_choice(chat.request, delta, "delta", fields))
        if _is_much(chat.request, sum(len(delta.token_ids) for delta in deltas)):  # The reader is far behind.
            yield await asyncio.to_thread(list, map(Encoded.of, choices))
        else:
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


def _choice(request: ChatRequest, delta: ChatDelta, key: str, fields: dict[str, Any]) -> dict[str, Any]:
    choice = {"index": delta.index, key: fields, "logprobs": None, "finish_reason": delta.finish_reason}
    if delta.logprobs is not None:
        choice["logprobs"] = {"content": delta.logprobs}
    if delta.finish_reason:
        choice["stop_reason"] = delta.stop_reason
    if request.return_token_ids:
        choice["token_ids"] = delta.token_ids
    elif not request.stream:
        choice["token_ids"] = None
    return choice


def _tool_call(call: ToolCallDelta) -> dict[str, Any]:
    kind = "function"
    details = {"arguments": call.arguments}
    if isinstance(call, CustomCallDelta):
        kind = "custom"
        details = {"input": call.arguments}
    if not call.id:
        return {kind: details}
    return {"id": call.id, "type": kind, kind: {"name": call.name, **details}}


def _message(delta: ChatDelta, role: str, echo: str, includes_reasoning: bool) -> dict[str, Any]:
    calls: dict[int, ToolCallDelta] = {}
    for call in delta.tool_calls:
        if call.index in calls:
            calls[call.index].arguments += call.arguments
        else:
            calls[call.index] = call
    message: dict[str, Any] = {"role": role, "content": echo + delta.content}
    if delta.reasoning and includes_reasoning:
        message["reasoning_content"] = delta.reasoning
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls.values()]
        if not message["content"]:
            message["content"] = None
    return message
