"""The middleware that every HTTP request passes through."""

import asyncio
import hashlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from autodeploy.serve.errors import ApiError, as_api_error
from autodeploy.serve.settings import ServerSettings

IS_LATE = "is_late"  # `HttpProtocol` sets this key of a request's state once `read_seconds` have passed.

_OPEN_PATHS = re.compile(r"/|/health|/health_generate|/page/[\w.-]+")  # They need no key.
_UPDATE_PATH = "/update_weights"
_PATHS_WITHOUT_JSON = (_UPDATE_PATH, "/sleep", "/wake_up", "/reset_prefix_cache")


class GuardMiddleware:
    """Checks who may ask and how much they may send, and cancels a request whose client disconnects.

    It is plain ASGI middleware and does not wrap `send`, so it costs a streamed token nothing.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self.app = app
        self.settings = settings
        self._key_digest = None
        if settings.api_key is not None:
            self._key_digest = _digest(settings.api_key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        try:
            if self._key_digest is None:
                self._reject_other_sites(scope, headers)
            elif not self._needs_no_key(scope["path"]):
                _check_key(headers, self._key_digest)
            body = await self._read_body(scope, headers, receive)
        except ApiError as error:
            await error.response(scope["path"])(scope, receive, send)
            return
        if body is None:
            return
        # What a request has started ends with its task: see `Service.admit`.
        route = asyncio.create_task(self._run_route(scope, body, send))
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            route.cancel()
        if route.done():
            route.result()  # Raises what the task has raised.

    def _needs_no_key(self, path: str) -> bool:
        return bool(_OPEN_PATHS.fullmatch(path)) or (self.settings.public_metrics and path == "/prometheus/metrics")

    def _reject_other_sites(self, scope: Scope, headers: Headers) -> None:
        """Protects a server without an API key from web pages.

        A page can make a browser send requests here. By pointing its own name at 127.0.0.1 (DNS rebinding), it can
        also read the answers.
        """
        name = re.sub(r":\d*$", "", headers.get("host", "localhost")).strip("[]").rstrip(".").lower()
        is_known = name in ("localhost", self.settings.host.lower()) or name.endswith(".localhost") or _address(name)
        if not is_known and _is_loopback(self.settings.host):
            raise ApiError(
                403,
                f"This server is for localhost, but the request is for the host {name[:80]!r}. Use localhost in the"
                " URL, or start the server with --api-key.",
            )
        is_from_other_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_from_other_site and scope["path"] != "/" and headers.get("origin") not in self.settings.allowed_origins:
            raise ApiError(403, "Pages of other sites may not use this server, unless --allowed_origins names them.")

    async def _read_body(self, scope: Scope, headers: Headers, receive: Receive) -> bytes | None:
        """Returns the whole body, or None if the client has disconnected."""
        if scope["method"] == "POST":
            _check_media_type(scope["path"], headers)
        limit = self.settings.max_body_bytes
        fix = "raise --max_body_bytes"
        if scope["path"] == _UPDATE_PATH:
            fix = "start the server with --allow_weight_updates"
            if self.settings.allow_weight_updates:
                limit = self.settings.max_update_bytes
                fix = "raise --max_update_bytes"
        body = bytearray()
        declared = int(headers.get("content-length", 0))
        while max(declared, len(body)) <= limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            if scope.get("state", {}).get(IS_LATE):
                raise ApiError(
                    408, f"The request has not arrived within --read_seconds {self.settings.read_seconds:g}."
                )
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= limit:
                return bytes(body)
        raise ApiError(413, f"The body is larger than {limit:,} bytes. Send less, or {fix}.")

    async def _run_route(self, scope: Scope, body: bytes, send: Send) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        try:
            await self.app(scope, inbox.get, send)
        except Exception as error:
            await as_api_error(error).response(scope["path"])(scope, inbox.get, send)


def _check_media_type(path: str, headers: Headers) -> None:
    """Rejects what a browser posts to another site without a CORS preflight, which would fail here.

    That is a form, plain text, or a body of no type. A browser always names the page's origin when it posts.
    """
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type == "application/json":
        return
    if path not in _PATHS_WITHOUT_JSON:
        raise ApiError(415, "Send the body as JSON, with the header Content-Type: application/json.")
    if media_type != "application/octet-stream" and (media_type or "origin" in headers):
        raise ApiError(415, "Send the header Content-Type: application/octet-stream.")


def _digest(key: bytes) -> bytes:
    """Hashes a key. Digests are equally long, so the time of a comparison does not even tell the key's length."""
    return hashlib.sha256(key).digest()


def _check_key(headers: Headers, expected: bytes) -> None:
    """Accepts the key in OpenAI's header or in Anthropic's. Some clients fill both, one with a placeholder."""
    keys = headers.getlist("x-api-key")[:1]
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(token)
    if not any(hmac.compare_digest(_digest(key.strip().encode("latin-1")), expected) for key in keys):
        raise ApiError(
            401, "The API key is missing or wrong. Send it in the header Authorization: Bearer KEY, or x-api-key: KEY."
        )


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    address = _address(host)
    if address:
        return address.is_loopback
    return host.lower() == "localhost"
