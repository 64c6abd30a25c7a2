"""/v1/responses."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from autodeploy.serve.body import BodyRoute
from autodeploy.serve.conversation import LONG_TEXT
from autodeploy.serve.errors import ApiError, as_api_error
from autodeploy.serve.json_response import Encoded, JsonResponse
from autodeploy.serve.responses.history import History, as_stored
from autodeploy.serve.responses.output import ResponseBuilder
from autodeploy.serve.responses.request import ResponseRequest, check_include
from autodeploy.serve.responses.store import ResponseStore
from autodeploy.serve.routes.chat import Chat, start_chat
from autodeploy.serve.service import CurrentService, Service
from autodeploy.serve.streaming import EventStream

router = APIRouter(route_class=BodyRoute)
stored_router = APIRouter(prefix="/v1/responses")  # Its routes need no model.

_MANY_ITEMS = 1000  # Translating more is slow work.


async def _store_of(request: Request) -> ResponseStore:
    if not hasattr(request.app.state, "responses"):
        request.app.state.responses = ResponseStore()
    return request.app.state.responses


CurrentStore = Annotated[ResponseStore, Depends(_store_of)]


@router.post("/v1/responses")
async def create_response(request: ResponseRequest, service: CurrentService, store: CurrentStore) -> Response:
    """Generates a response, as a stream of server-sent events or as one JSON body."""
    check_include(request.include)
    request = request.with_defaults(service.llm.sampling_defaults)
    history = History(request, store, service.settings.max_body_bytes)
    is_slow = history.num_stored_bytes >= LONG_TEXT or len(request.items()) >= _MANY_ITEMS
    conversation = await service.run_in_thread(history.items, is_slow)
    chat_request, echo = await service.run_in_thread(lambda: (request.as_chat(conversation), request.echo()), is_slow)
    chat = await start_chat(service, chat_request)
    builder = ResponseBuilder({"model": chat.generation.model_name, **echo}, wants_events=request.stream)

    async def save() -> None:
        if request.store:
            entry = await service.run_in_thread(lambda: as_stored(builder.response, conversation), is_slow)
            store.put(builder.response["id"], entry)

    events = _build_response(service, chat, builder, on_finished=save)
    if request.stream:
        return EventStream(events)
    async for _ in events:
        pass
    return Response(Encoded.of(builder.response).text, media_type="application/json")


async def _build_response(
    service: Service, chat: Chat, builder: ResponseBuilder, on_finished: Callable[[], Awaitable[None]]
) -> AsyncIterator[str]:
    """Feeds the chat's deltas to the builder, and yields its events. `on_finished` runs before the last of them."""
    has_started = False
    reasoning: list[str] = []
    try:
        async for deltas in chat:
            for delta in deltas:
                reasoning.append(delta.reasoning)
                if not chat.request.include_reasoning:
                    delta.reasoning = ""
                builder.add(delta)
            events = builder.take_events()
            if events:
                has_started = True
                yield events
        num_reasoning_tokens = await _count_tokens(service, "".join(reasoning))
        builder.finish(chat.generation.usage(), num_reasoning_tokens)
        await on_finished()
    except Exception as error:
        if not has_started:  # The error can still have an HTTP status of its own.
            raise
        builder.fail(as_api_error(error))
    yield builder.take_events()


async def _count_tokens(service: Service, text: str) -> int:
    if not text:
        return 0
    encode = service.tokenizer.encode
    tokens = await service.run_in_thread(lambda: encode(text, add_special_tokens=False, verbose=False), is_slow=False)
    return len(tokens)


@stored_router.get("/{response_id}")
async def get_response(
    response_id: str,
    store: CurrentStore,
    include: Annotated[list[str], Query(alias="include[]", default_factory=list)],
    stream: bool = False,
) -> Response:
    """Returns a stored response."""
    check_include(include)
    if stream:
        raise ApiError(400, "stream is not supported for a stored response; leave it out.", "stream")
    return Response(store.get(response_id).response, media_type="application/json")


@stored_router.delete("/{response_id}")
async def delete_response(response_id: str, store: CurrentStore) -> Response:
    """Deletes a stored response."""
    store.delete(response_id)
    return JsonResponse({"id": response_id, "object": "response", "deleted": True})


router.include_router(stored_router)
