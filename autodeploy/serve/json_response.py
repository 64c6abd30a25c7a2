"""JSON as it is sent."""

import asyncio
import json
from typing import Any

from starlette.responses import Response

# All ASCII, since some clients split a stream's lines at U+2028, and a lone surrogate has no UTF-8.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


class LargeJsonResponse(JsonResponse):
    """Make it in a thread. The encoder holds the GIL throughout a call, so it is called for one piece at a time."""

    def render(self, content: Any) -> bytes:
        return _in_pieces(content, depth=5).encode()  # That reaches the logprobs of one token, or a row of numbers.


def _in_pieces(value: Any, depth: int) -> str:
    if depth and isinstance(value, dict):
        return "{" + ",".join(f"{to_json(key)}:{_in_pieces(item, depth - 1)}" for key, item in value.items()) + "}"
    if depth and isinstance(value, list) and value and isinstance(value[-1], dict | list):
        return "[" + ",".join(_in_pieces(item, depth - 1) for item in value) + "]"
    return to_json(value)


async def json_response(content: Any, may_be_large: bool) -> Response:
    return await asyncio.to_thread(LargeJsonResponse, content) if may_be_large else JsonResponse(content)
