"""What the replies of chat and completions share: the envelope around their choices, and server-sent events."""

import time
import uuid
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from autodeploy.serve.errors import as_api_error
from autodeploy.serve.json_response import to_json
from autodeploy.serve.protocol import StreamOptions
from autodeploy.serve.service import Generation

_DONE = "data: [DONE]\n\n"


class EventStream(Response):
    """Sends each string as it comes. The status waits for the first, so an early error still gets its own."""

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
        except Exception as error:
            last = f"data: {to_json(as_api_error(error).body())}\n\n{_DONE}"
        await send({"type": "http.response.body", "body": last.encode()})


def envelope(id_prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


async def chunks(
    head: dict[str, Any],
    steps: AsyncIterable[list[dict[str, Any]]],
    generation: Generation,
    options: StreamOptions | None,
) -> AsyncIterator[str]:
    """An event for each choice. Those of one step are one string, and so one write."""
    start = f'data: {to_json(head)[:-1]},"choices":['
    has_usage = options is not None and options.include_usage
    always_has_usage = options is not None and has_usage and options.continuous_usage_stats
    end = '],"usage":null}\n\n' if has_usage else "]}\n\n"

    def end_with_usage() -> str:
        return f'],"usage":{to_json(generation.usage())}}}\n\n'

    async for choices in steps:
        if choices:
            end = end_with_usage() if always_has_usage else end
            yield "".join([start + to_json(choice) + end for choice in choices])
    yield start + end_with_usage() + _DONE if has_usage else _DONE
