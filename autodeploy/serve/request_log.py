"""The middleware that gives each request an id, and reports it when it has ended."""

import logging
from collections import Counter

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from autodeploy.serve.request_record import (
    CLIENT_HAS_LEFT,
    CLIENT_HEADER,
    GATEWAY,
    ID_HEADER,
    RequestRecord,
    current_request,
    request_id,
)
from autodeploy.serve.tracing import Tracing
from autodeploy.utils.log_fields import log_fields

logger = logging.getLogger(__name__)

_POLLED_PATHS = {"/health", "/health_generate", "/metrics", "/prometheus/metrics"}  # Their successes are noise.


class RequestLogMiddleware:
    """Logs one line for each request, counts the errors, and exports spans.

    Args:
        app: What answers the requests.
        error_counts: Where the errors are counted, by status.
        tracing: Where spans go, if anywhere.
    """

    def __init__(self, app: ASGIApp, error_counts: Counter[int], tracing: Tracing | None) -> None:
        self.app = app
        self._error_counts = error_counts
        self._tracing = tracing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope) if scope["type"] == "http" else Headers()
        client = scope["client"][0] if scope.get("client") else headers.get(CLIENT_HEADER, "unknown")
        if scope["type"] != "http" or client == GATEWAY:
            await self.app(scope, receive, send)
            return
        record = RequestRecord(request_id(headers.get(ID_HEADER)), client, scope["method"], scope["path"])
        status = CLIENT_HAS_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (ID_HEADER.encode(), record.id.encode())]
            elif not message.get("more_body") and record.status == CLIENT_HAS_LEFT:
                record.status = status
            await send(message)

        token = current_request.set(record)
        try:
            await self.app(scope, receive, send_with_id)
        finally:
            current_request.reset(token)
            if not record.is_relayed:
                self._report(record, headers)

    def _report(self, record: RequestRecord, headers: Headers) -> None:
        fields = record.fields()
        if record.status >= 400:
            self._error_counts[record.status] += 1
        elif record.path in _POLLED_PATHS:
            log_fields(logger, logging.DEBUG, "request", fields)
            return
        log_fields(logger, logging.WARNING if record.status >= 500 else logging.INFO, "request", fields)
        if self._tracing:
            self._tracing.export(fields, headers)
