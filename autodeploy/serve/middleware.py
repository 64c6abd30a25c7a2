"""What every HTTP request passes through: who may ask, how much they may send, and the end of work on a hang-up."""

import asyncio
import hashlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from autodeploy.serve.errors import ApiError, as_api_error
from autodeploy.serve.settings import ServerSettings

_OPEN_PATHS = re.compile(r"/|/health|/health_generate|/page/[\w.-]+")  # They need no key.


class GuardMiddleware:
    """Plain ASGI middleware, which adds nothing to the way of a token."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self.app = app
        self.settings = settings
        self._key = None if settings.api_key is None else _digest(settings.api_key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            if self._key is None:
                self._keep_web_pages_out(scope, headers)
            elif not _OPEN_PATHS.fullmatch(scope["path"]):
                _check_key(headers, self._key)
            body = await self._read_body(scope, headers, receive)
        except ApiError as error:
            return await error.response()(scope, receive, send)
        if body is None:
            return None
        # What a request has started ends with its task: see `Service.admit`.
        work = asyncio.create_task(self._answer(scope, body, send))
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            work.cancel()
        return work.result() if work.done() else None

    def _keep_web_pages_out(self, scope: Scope, headers: Headers) -> None:
        """A page can make a browser send requests here, and by pointing its own name at 127.0.0.1 read the answers."""
        name = re.sub(r":\d*$", "", headers.get("host", "localhost")).strip("[]").rstrip(".").lower()
        is_known = name in ("localhost", self.settings.host.lower()) or name.endswith(".localhost") or _address(name)
        if not is_known and _is_loopback(self.settings.host):
            raise ApiError(
                403,
                f"This server is for localhost, but the request is for the host {name[:80]!r}. Use localhost in the"
                " URL, or start the server with --api-key.",
            )
        if headers.get("sec-fetch-site") in ("cross-site", "same-site") and scope["path"] != "/":
            raise ApiError(403, "Pages of other sites may not use this server, unless it is started with --api-key.")

    async def _read_body(self, scope: Scope, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client has hung up."""
        # A browser asks for leave before it posts JSON to another site, and gets none. It posts a form without asking.
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if scope["method"] == "POST" and media_type != "application/json":
            raise ApiError(415, "Send the body as JSON, with the header Content-Type: application/json.")
        limit = self.settings.max_body_bytes
        body = bytearray()
        declared = int(headers.get("content-length", 0))
        while max(declared, len(body)) <= limit:
            if (message := await receive())["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= limit:
                return bytes(body)
        raise ApiError(413, f"The body is larger than {limit:,} bytes. Send less, or raise --max_body_bytes.")

    async def _answer(self, scope: Scope, body: bytes, send: Send) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        try:
            await self.app(scope, inbox.get, send)
        except Exception as error:
            await as_api_error(error).response()(scope, inbox.get, send)


def _digest(key: bytes) -> bytes:
    """Digests are equally long, so the time of a comparison does not even tell the key's length."""
    return hashlib.sha256(key).digest()


def _check_key(headers: Headers, expected: bytes) -> None:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if not hmac.compare_digest(_digest(key.strip().encode("latin-1")), expected) or scheme.lower() != "bearer":
        raise ApiError(401, "The API key is missing or wrong. Send it in the header Authorization: Bearer KEY.")


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"
