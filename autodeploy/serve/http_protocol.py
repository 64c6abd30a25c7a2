"""uvicorn's HTTP protocol, changed so that it notices each client that hangs up."""

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

_MAX_EARLY_BYTES = 2**20


class HttpProtocol(H11Protocol):
    """Keeps reading from a connection while its request is being answered.

    uvicorn stops reading when bytes follow a request, such as a line end after the body or a pipelined request. It then
    does not see the connection close, and the request runs on for nobody.
    """

    def data_received(self, data: bytes) -> None:
        if self._is_answering() and len(self.conn.trailing_data[0]) > _MAX_EARLY_BYTES:
            self.cycle.keep_alive = False  # A client that pipelines sends again what a closed connection has left.
            return
        super().data_received(data)

    def handle_events(self) -> None:
        if self._is_answering():
            return  # The bytes stay in h11's buffer until the response is complete.
        if self.conn.their_state is h11.IDLE:
            self._skip_empty_lines()
        super().handle_events()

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
