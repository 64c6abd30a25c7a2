"""/v1/messages and /v1/messages/count_tokens."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Header, Response

from autodeploy import ADInputProcessor, SamplingParams
from autodeploy.serve.anthropic.output import MessageBuilder, event
from autodeploy.serve.anthropic.request import CountTokensRequest, MessageRequest
from autodeploy.serve.body import BodyRoute
from autodeploy.serve.chat_protocol import ChatRequest
from autodeploy.serve.conversation import chat_prompt, is_slow
from autodeploy.serve.errors import ANTHROPIC_PATH, as_api_error
from autodeploy.serve.json_response import JsonResponse
from autodeploy.serve.routes.chat import Chat, start_chat
from autodeploy.serve.service import CurrentService, Service
from autodeploy.serve.streaming import EventStream

router = APIRouter(prefix=ANTHROPIC_PATH, route_class=BodyRoute)

_MANY_TURNS = 1000  # Translating more is slow work.
_EAGER_BETA = "fine-grained-tool-streaming"


@router.post("")
async def create_message(
    request: MessageRequest, service: CurrentService, anthropic_beta: Annotated[str, Header()] = ""
) -> Response:
    """Answers a conversation in Anthropic's shapes, as a stream of server-sent events or as one JSON body."""
    request.max_tokens = service.capped(request.max_tokens)  # The reason for a stop is told by it.
    chat = await start_chat(service, await _as_chat(service, request))
    chat.generation.discards_output = request.max_tokens == 0
    builder = MessageBuilder(request, chat.generation, _eager_tools(request, anthropic_beta))
    if request.stream:
        return EventStream(_events(chat, builder))
    async for deltas in chat:
        for delta in deltas:
            builder.add(delta)
    return JsonResponse(builder.message)


@router.post("/count_tokens")
async def count_message_tokens(request: CountTokensRequest, service: CurrentService) -> Response:
    """Returns the number of tokens that the conversation's prompt has."""
    service.admit(1, request.model)
    chat = await _as_chat(service, request)
    prompt = await chat_prompt(service, chat, chat.shows_tools)
    count = await service.run_in_thread(partial(service.count_tokens, prompt, SamplingParams()), is_slow(chat))
    return JsonResponse({"input_tokens": count})


async def _as_chat(service: Service, request: CountTokensRequest) -> ChatRequest:
    def translate() -> ChatRequest:
        return request.as_chat(_later_system_role(service, request))

    return await service.run_in_thread(translate, len(request.messages) >= _MANY_TURNS)


def _later_system_role(service: Service, request: CountTokensRequest) -> str:
    """Returns the role under which the chat template shows a system message in its place.

    Agents add such a message at each turn. Moved to the start, it would end the cached prefix there each time.
    """
    processor = service.llm.input_processor
    if isinstance(processor, ADInputProcessor) and any(turn.role == "system" for turn in request.messages):
        template = processor.chat_template(service.settings.chat_template, request.tools or None)
        if template.moves_system_messages:
            return "user"
    return "system"


def _eager_tools(request: MessageRequest, betas: str) -> set[str]:
    """Returns the names of the tools whose input streams unchecked. A tool's own choice wins over the header's."""
    choices = (True, None) if _EAGER_BETA in betas else (True,)
    return {tool.name for tool in request.tools if tool.eager_input_streaming in choices}


async def _events(chat: Chat, builder: MessageBuilder) -> AsyncIterator[str]:
    has_sent = False
    try:
        async for deltas in chat:
            for delta in deltas:
                builder.add(delta)
            if deltas:
                has_sent = True
                yield builder.take_events()
    except Exception as error:
        if not has_sent:  # The error can still have an HTTP status of its own.
            raise
        yield event(as_api_error(error).anthropic_body())
