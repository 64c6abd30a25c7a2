"""What the replies of chat and completions share: the envelope around their choices, and server-sent events."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from autodeploy.serve.errors import as_api_error
from autodeploy.serve.generation import Generation
from autodeploy.serve.json_response import PART_LENGTH, Encoded, to_json
from autodeploy.serve.protocol import StreamOptions

_DONE = "data: [DONE]\n\n"


class EventStream(Response):
    """A response of server-sent events, which sends each string as it comes.

    The status line waits for the first event, so an error before that still gets its own HTTP status. A later error is
    sent as the last event.
    """

    media_type = "text/event-stream"

    def __init__(self, events: AsyncIterator[str]) -> None:
        self.events = events
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        first = await anext(self.events)
        last = ""
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": first.encode(), "more_body": True})
        try:
            async for text in self.events:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                if len(text) >= PART_LENGTH:
                    await asyncio.sleep(0)  # `send` waits only for a client that is behind.
        except Exception as error:
            last = f"data: {to_json(as_api_error(error).body())}\n\n{_DONE}"
        await send({"type": "http.response.body", "body": last.encode()})


def envelope(id_prefix: str, kind: str, model: str) -> dict[str, Any]:
    """Returns the fields that a reply, or each of its chunks, has beside `choices` and `usage`."""
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


async def sse_chunks(
    head: dict[str, Any],
    steps: AsyncIterable[Sequence[dict[str, Any]] | Sequence[Encoded]],
    generation: Generation,
    options: StreamOptions | None,
    first_fields: dict[str, Any] | None = None,
) -> AsyncIterator[str]:
    """Formats a streamed reply as server-sent events, one for each choice.

    Args:
        head: The reply's `envelope`. It is encoded only once.
        steps: The choices of each engine step. Large ones come encoded.
        generation: Where the token counts come from.
        options: The request's `stream_options`.
        first_fields: Further fields of the first chunk.

    Yields:
        The events of one step as one string, which makes them one write. Encoded choices come in parts.
    """
    start = f'data: {to_json(head)[:-1]},"choices":['
    next_start = start
    if first_fields:
        next_start = f'data: {to_json(head | first_fields)[:-1]},"choices":['
    has_usage = options is not None and options.include_usage
    always_has_usage = options is not None and has_usage and options.continuous_usage_stats
    end = '],"usage":null}\n\n' if has_usage else "]}\n\n"

    def end_with_usage() -> str:
        return f'],"usage":{to_json(generation.usage())}}}\n\n'

    async for choices in steps:
        if not choices:
            continue
        if always_has_usage:
            end = end_with_usage()
        parts = []
        for choice in choices:
            if isinstance(choice, Encoded):
                parts += [next_start, *choice.parts, end]
            else:
                parts += [next_start, to_json(choice), end]
            next_start = start
        if isinstance(choices[0], Encoded):
            for part in parts:
                yield part
        else:
            yield "".join(parts)
    if has_usage:
        yield start + end_with_usage() + _DONE
    else:
        yield _DONE
