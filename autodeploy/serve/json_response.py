"""Encodes JSON replies, the large ones without stalling the event loop."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

# All ASCII, since some clients split a stream's lines at U+2028, and a lone surrogate has no UTF-8.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

PART_LENGTH = 2**16  # Characters of a large reply that are sent at once.
_DEPTH = 5  # From a reply, that reaches the logprobs of one token, or a row of numbers.
_SLICE = 2048  # Items of a flat list that are encoded at once.


@dataclass(frozen=True)
class Encoded:
    """A value as JSON text, in parts. A large reply may hold it many times, and neither encodes nor copies it again."""

    parts: list[str]

    @classmethod
    def of(cls, value: Any) -> Self:
        """Encodes a value, which may hold others of this class. Call it in a thread.

        The encoder holds the GIL throughout a call, so this calls it for one small piece at a time.
        """
        return cls(list(_merged(_pieces(value, _DEPTH))))

    @property
    def text(self) -> str:
        return "".join(self.parts)

    def extended(self, items: list[Any]) -> "Encoded":
        """Returns this list, which must not be empty, with more items at its end."""
        if not items:
            return self
        first, *rest = Encoded.of(items).parts
        return Encoded([*self.parts[:-1], self.parts[-1].removesuffix("]"), "," + first.removeprefix("["), *rest])


def _pieces(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, Encoded):
        yield from value.parts
    elif not (depth and value and isinstance(value, dict | list)):
        yield to_json(value)
    elif isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield ("," if number else "{") + to_json(str(key)) + ":"
            yield from _pieces(item, depth - 1)
        yield "}"
    else:
        for number, pieces in enumerate(_item_pieces(value, depth - 1)):
            yield "," if number else "["
            yield from pieces
        yield "]"


def _item_pieces(items: list[Any], depth: int) -> Iterator[Iterable[str]]:
    """Yields the pieces of each item of a list, or of each slice of a flat list."""
    if isinstance(items[0], Encoded) or isinstance(items[-1], dict | list | Encoded):
        for item in items:
            yield _pieces(item, depth)
    else:
        for start in range(0, len(items), _SLICE):
            yield [to_json(items[start : start + _SLICE])[1:-1]]


def _merged(pieces: Iterable[str]) -> Iterator[str]:
    """Joins short pieces into parts. A long piece stays the same object."""
    waiting: list[str] = []
    length = 0
    for piece in pieces:
        if waiting and max(length, len(piece)) >= PART_LENGTH:
            yield "".join(waiting)
            waiting = []
            length = 0
        waiting.append(piece)
        length += len(piece)
    yield "".join(waiting)


class JsonResponse(Response):
    """A reply in compact, ASCII-only JSON."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


class LargeJsonResponse(Response):
    """A JSON reply that is meant to be constructed in a thread. Other requests run between its parts."""

    media_type = "application/json"

    def __init__(self, content: Any) -> None:
        self.parts = Encoded.of(content).parts
        super().__init__(headers={"Content-Length": str(sum(map(len, self.parts)))})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for part in self.parts[:-1]:
            await send({"type": "http.response.body", "body": part.encode(), "more_body": True})
            await asyncio.sleep(0)  # `send` waits only for a client that is behind.
        await send({"type": "http.response.body", "body": self.parts[-1].encode()})


async def json_response(content: Any, may_be_large: bool) -> Response:
    """Returns a JSON reply, which is encoded in a thread if it may be large. Only then may it hold an `Encoded`."""
    if may_be_large:
        return await asyncio.to_thread(LargeJsonResponse, content)
    return JsonResponse(content)
