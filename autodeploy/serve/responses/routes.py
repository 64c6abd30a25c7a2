"""/v1/responses."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from pydantic import TypeAdapter

from autodeploy.serve.errors import ApiError, as_api_error
from autodeploy.serve.json_response import JsonResponse, to_json
from autodeploy.serve.responses.items import Item
from autodeploy.serve.responses.output import ResponseBuilder
from autodeploy.serve.responses.request import ResponseRequest
from autodeploy.serve.responses.store import ResponseStore, StoredResponse
from autodeploy.serve.routes.chat import Chat, start_chat
from autodeploy.serve.service import CurrentService, Service
from autodeploy.serve.streaming import EventStream

router = APIRouter(prefix="/v1/responses")

_ITEMS = TypeAdapter(list[Item])


async def _store_of(request: Request) -> ResponseStore:
    if not hasattr(request.app.state, "responses"):
        request.app.state.responses = ResponseStore()
    return request.app.state.responses


CurrentStore = Annotated[ResponseStore, Depends(_store_of)]


@router.post("")
async def create_response(request: ResponseRequest, service: CurrentService, store: CurrentStore) -> Response:
    """Generates a response, as a stream of server-sent events or as one JSON body."""
    earlier = _earlier_items(request, store, service.settings.max_body_bytes)
    chat = await start_chat(service, request.as_chat(earlier))
    builder = ResponseBuilder({"model": chat.generation.model_name, **request.echo()}, wants_events=request.stream)

    def save() -> None:
        if request.store:
            items = [item.model_dump() for item in earlier + request.items()] + builder.items
            store.put(builder.response["id"], StoredResponse(to_json(builder.response), to_json(items)))

    events = _build_response(service, chat, builder, on_finished=save)
    if request.stream:
        return EventStream(events)
    async for _ in events:
        pass
    return JsonResponse(builder.response)


async def _build_response(
    service: Service, chat: Chat, builder: ResponseBuilder, on_finished: Callable[[], None]
) -> AsyncIterator[str]:
    """Feeds the chat's deltas to the builder, and yields its events. `on_finished` runs before the last of them."""
    has_started = False
    try:
        async for deltas in chat:
            for delta in deltas:
                builder.add(delta)
            events = builder.take_events()
            if events:
                has_started = True
                yield events
        num_reasoning_tokens = await _count_tokens(service, builder.reasoning())
        builder.finish(chat.generation.usage(), num_reasoning_tokens)
        on_finished()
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


@router.get("/{response_id}")
async def get_response(response_id: str, store: CurrentStore, stream: bool = False) -> Response:
    """Returns a stored response."""
    if stream:
        raise ApiError(400, "stream is not supported for a stored response; leave it out.", "stream")
    return Response(store.get(response_id).response, media_type="application/json")


@router.delete("/{response_id}")
async def delete_response(response_id: str, store: CurrentStore) -> Response:
    """Deletes a stored response."""
    store.delete(response_id)
    return JsonResponse({"id": response_id, "object": "response", "deleted": True})


def _earlier_items(request: ResponseRequest, store: ResponseStore, max_bytes: int) -> list[Item]:
    """Returns the conversation that `previous_response_id` continues."""
    if request.previous_response_id is None:
        return []
    items = store.get(request.previous_response_id, "previous_response_id").items
    if len(items) > max_bytes:  # Else a chain could grow without end, by items that the template leaves out.
        raise ApiError(
            413,
            f"The conversation so far is larger than {max_bytes:,} bytes. Start a new one, or raise --max_body_bytes.",
            "previous_response_id",
        )
    return _ITEMS.validate_python(json.loads(items))
