"""uvicorn's HTTP protocol, changed so that it notices each client that hangs up or sends too slowly."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from autodeploy.serve.middleware import IS_LATE

_MAX_EARLY_BYTES = 2**20
_TIMED_OUT = b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class HttpProtocol(H11Protocol):
    """Keeps reading from a connection while its request is being answered.

    uvicorn stops reading when bytes follow a request, such as a line end after the body or a pipelined request. It then
    does not see the connection close, and the request runs on for nobody.

    Args:
        read_seconds: How long a request may take to arrive, from its first byte or from the start of the connection.
    """

    def __init__(self, *args: Any, read_seconds: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._read_seconds = read_seconds
        self._read_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_read_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_read_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_answering() and len(self.conn.trailing_data[0]) > _MAX_EARLY_BYTES:
            self.cycle.keep_alive = False  # A client that pipelines sends again what a closed connection has left.
            return
        if not self._is_answering():
            self._start_read_timer()
        super().data_received(data)

    def handle_events(self) -> None:
        if self._is_answering():
            return  # The bytes stay in h11's buffer until the response is complete.
        if self.conn.their_state is h11.IDLE:
            self._skip_empty_lines()
        super().handle_events()
        if self._is_answering():
            self._stop_read_timer()
        elif self.conn.their_state is h11.SEND_BODY or self.conn.trailing_data[0]:  # As after a pipelined request.
            self._start_read_timer()
        elif self.cycle and self.cycle.response_complete:  # Only a line end has come, or the body of a refused request.
            self._stop_read_timer()
            self._unset_keepalive_if_required()
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def _start_read_timer(self) -> None:
        if self._read_seconds is not None and self._read_timer is None:
            self._read_timer = self.loop.call_later(self._read_seconds, self._time_out)

    def _stop_read_timer(self) -> None:
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None

    def _time_out(self) -> None:
        if self.conn.our_state is h11.SEND_RESPONSE:  # The application waits for the body, and logs what it answers.
            self.cycle.scope["state"][IS_LATE] = True
            self.cycle.keep_alive = False
            self.cycle.message_event.set()
            return
        if self.conn.our_state is h11.IDLE:
            self.transport.write(_TIMED_OUT)
        self.transport.close()

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.more_body and not self.cycle.response_complete

    def _skip_empty_lines(self) -> None:
        """Drops the line ends before a request. HTTP allows them, but h11 takes them for a bad request."""
        unread, _ = self.conn.trailing_data
        request = unread.lstrip(b"\r\n")
        if request != unread:
            self.conn = h11.Connection(h11.SERVER)
            if request:  # No bytes would mean the end of the connection.
                self.conn.receive_data(request)
