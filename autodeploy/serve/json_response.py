"""Encodes JSON replies, the large ones without stalling the event loop."""

import asyncio
import json
from typing import Any

from starlette.responses import Response

# All ASCII, since some clients split a stream's lines at U+2028, and a lone surrogate has no UTF-8.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class JsonResponse(Response):
    """A reply in compact, ASCII-only JSON."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


class LargeJsonResponse(JsonResponse):
    """A JSON reply that is meant to be constructed in a thread.

    The encoder holds the GIL throughout a call, so this calls it for one small piece at a time.
    """

    def render(self, content: Any) -> bytes:
        return _in_pieces(content, depth=5).encode()  # That reaches the logprobs of one token, or a row of numbers.


def _in_pieces(value: Any, depth: int) -> str:
    if depth and isinstance(value, dict):
        return "{" + ",".join(f"{to_json(key)}:{_in_pieces(item, depth - 1)}" for key, item in value.items()) + "}"
    if depth and isinstance(value, list) and value and isinstance(value[-1], dict | list):
        return "[" + ",".join(_in_pieces(item, depth - 1) for item in value) + "]"
    return to_json(value)


async def json_response(content: Any, may_be_large: bool) -> Response:
    """Returns a JSON reply, which is encoded in a thread if it may be large."""
    if may_be_large:
        return await asyncio.to_thread(LargeJsonResponse, content)
    return JsonResponse(content)
