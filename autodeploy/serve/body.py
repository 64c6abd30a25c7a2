"""Parses the JSON body of a request, a large one without stalling the event loop or the engine."""

import json
from array import array
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from autodeploy.serve.errors import ApiError
from autodeploy.serve.limits import MAX_DEPTH
from autodeploy.serve.settings import ServerSettings

Model = TypeVar("Model", bound=BaseModel)

SMALL_BODY = 2**15  # Bytes. The event loop parses these itself.
_SLICE = 2**16  # Characters that one call scans, during which no other thread runs.
_MAX_DIGITS = 400  # Any float fits. The time to parse an integer grows with the square of its length.
_BRACKETS_TO_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # 1 and -1, as signed bytes.
_NO_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[{]}")


class BodyRoute(APIRoute):
    """A route whose body, its parameter `request`, is checked against the limits before it is parsed.

    FastAPI would parse and validate a body of any size on the event loop. Here it gets the finished model.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if self.body_field is None:
            return handle
        model = get_type_hints(self.endpoint)["request"]

        async def parse_and_handle(http_request: Request) -> Response:
            service = http_request.app.state.service
            request = _ParsedRequest(http_request.scope, http_request.receive)
            data = await request.body()
            parse = partial(parse_body, data, model, service.settings)
            if len(data) <= SMALL_BODY:
                request.parsed = parse()
            else:
                request.parsed = await service.parse_in_thread(parse, len(data))
            service.check_model_name(getattr(request.parsed, "model", None))
            return await handle(request)

        return parse_and_handle


class _ParsedRequest(Request):
    parsed: BaseModel

    async def json(self) -> BaseModel:
        return self.parsed


def parse_body(data: bytes, model: type[Model], settings: ServerSettings) -> Model:
    """Parses and validates a body.

    Args:
        data: The body.
        model: What it must fit.
        settings: They say how many JSON values it may have, and whether unsupported fields are ignored.

    Raises:
        ApiError: If it is no JSON, or is over a limit.
        ValidationError: If it does not fit the model.
    """
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        _check_structure(text, settings.max_body_values)
        value = _DECODER.decode(text)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    return model.model_validate(value, context=settings)


def _check_structure(text: str, max_values: int) -> None:
    """Counts the keys and values of a JSON text and measures its depth, without making an object of any."""
    num_values = 1
    depth = 0
    for part in _outside_strings(text):
        # A key or a value comes after each of these, except in an empty array or object.
        num_values += sum(map(part.count, b",:[{"))
        if num_values > max_values:
            raise ApiError(
                400,
                f"The body has more than {max_values:,} JSON values. Send fewer messages, prompts or token ids, or"
                " raise --max_body_values.",
            )
        steps = array("b", part.translate(_BRACKETS_TO_STEPS, _NO_BRACKETS))
        if max(accumulate(steps, initial=depth)) > MAX_DEPTH:
            raise ApiError(400, f"The body is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        depth += sum(steps)


def _outside_strings(text: str) -> Iterator[bytes]:
    """Yields a JSON text without its strings, a slice at a time."""
    num_quotes = 0
    open_escape = ""
    for start in range(0, len(text), _SLICE):
        part = open_escape + text[start : start + _SLICE]
        part = part.replace("\\\\", "").replace('\\"', "")
        open_escape = "\\" if part.endswith("\\") else ""
        between_quotes = part.split('"')
        yield "".join(between_quotes[num_quotes % 2 :: 2]).encode("ascii", "ignore")
        num_quotes += len(between_quotes) - 1


def _parse_int(digits: str) -> int:
    if len(digits) > _MAX_DIGITS:
        raise ApiError(400, f"The body has an integer of more than {_MAX_DIGITS} digits. Send it as a string.")
    return int(digits)


# The decoder is written in C. Only while it calls a Python function can another thread take the GIL.
_DECODER = json.JSONDecoder(
    parse_int=_parse_int, parse_float=lambda digits: float(digits), object_hook=lambda fields: fields
)
