"""Passes HTTP requests to a model's server, and its responses back.

Each request has its own connection, so closing that aborts the request. The work for a streamed token is one parse of
a chunk's header, which is why this uses h11 and not a client library.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from pathlib import Path

import h11
from starlette.types import Scope, Send

from autodeploy.serve.errors import ApiError
from autodeploy.serve.gateway.pool import Model
from autodeploy.serve.json_response import to_json
from autodeploy.serve.request_record import CLIENT_HEADER, GATEWAY, ID_HEADER, current_request

Headers = list[tuple[bytes, bytes]]

_READ_BYTES = 2**18
_WRITE_BYTES = 2**20
# These describe one connection, or are set anew by whoever sends the message on.
_REQUEST_HOP = {b"host", b"connection", b"content-length", b"transfer-encoding", b"expect", b"upgrade", b"te"}
_REQUEST_HOP |= {b"sec-fetch-site", ID_HEADER.encode(), CLIENT_HEADER.encode()}  # The gateway has checked the first.
_RESPONSE_HOP = {b"connection", b"transfer-encoding", b"date", ID_HEADER.encode()}
_BROKEN = (ConnectionError, FileNotFoundError, h11.RemoteProtocolError)


async def relay(model: Model, scope: Scope, body: bytes, send: Send) -> None:
    """Answers a request with the response of a loaded model.

    Raises:
        ApiError: If the model's process dies before it responds. After that, a stream ends with an error event.
    """
    target = scope["raw_path"]
    if scope["query_string"]:
        target += b"?" + scope["query_string"]
    headers = _without(scope["headers"], _REQUEST_HOP)
    record = current_request.get()
    assert record
    record.is_relayed = True
    headers += [(ID_HEADER.encode(), record.id.encode()), (CLIENT_HEADER.encode(), record.client.encode())]
    response = None
    last = b""
    try:
        async with aclosing(_exchange(model.socket_path, scope["method"], target, headers, body)) as parts:
            async for part in parts:
                if isinstance(part, bytes):
                    await send({"type": "http.response.body", "body": part, "more_body": True})
                else:
                    response = part
                    headers = _without(part.headers, _RESPONSE_HOP)
                    await send({"type": "http.response.start", "status": part.status_code, "headers": headers})
    except _BROKEN:
        error = ApiError(503, f"The model {model.name!r} has crashed. The log has the cause. Send the request again.")
        record.is_relayed = False
        record.status = error.status
        if response is None:
            raise error from None
        if not dict(response.headers).get(b"content-type", b"").startswith(b"text/event-stream"):
            return  # The connection closes, so the client cannot take the body for whole.
        last = f"event: error\ndata: {to_json(error.body_for(scope['path']))}\n\n".encode()
    await send({"type": "http.response.body", "body": last})


async def fetch(model: Model, path: str) -> bytes | None:
    """Returns what a loaded model answers to a GET, or None if it fails. That does not count as a use of the model."""
    headers = [(CLIENT_HEADER.encode(), GATEWAY.encode())]
    if model.spec.settings.api_key:
        headers.append((b"authorization", f"Bearer {model.spec.settings.api_key}".encode()))
    try:
        response, *parts = [part async for part in _exchange(model.socket_path, "GET", path.encode(), headers, b"")]
    except _BROKEN:
        return None
    if isinstance(response, h11.Response) and response.status_code == 200:
        return b"".join(part for part in parts if isinstance(part, bytes))
    return None


def _without(headers: Iterable[tuple[bytes, bytes]], names: set[bytes]) -> Headers:
    return [(name, value) for name, value in headers if name not in names]


async def _exchange(
    socket_path: Path, method: str, target: bytes, headers: Headers, body: bytes
) -> AsyncGenerator[h11.Response | bytes, None]:
    """Sends a request. Yields the head of the response, and then as much of its body as has arrived, each time."""
    framing = [(b"host", b"localhost"), (b"connection", b"close"), (b"content-length", b"%d" % len(body))]
    connection = h11.Connection(h11.CLIENT)
    reader, writer = await asyncio.open_unix_connection(socket_path, limit=_READ_BYTES)
    try:
        writer.write(connection.send(h11.Request(method=method, target=target, headers=framing + headers)) or b"")
        for start in range(0, len(body), _WRITE_BYTES):
            await writer.drain()
            writer.write(body[start : start + _WRITE_BYTES])
        while connection.their_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            connection.receive_data(await reader.read(_READ_BYTES))
            chunks = []
            while not isinstance(event := connection.next_event(), type | h11.EndOfMessage):  # NEED_DATA is a type.
                if isinstance(event, h11.Response):
                    yield event
                elif isinstance(event, h11.Data):
                    chunks.append(event.data)
            if chunks:
                yield b"".join(chunks)
    finally:
        writer.transport.abort()
