"""Liveness and readiness, on a port of their own. It answers while the main port is closed, to load or to drain."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

# What the server is doing, as /live and /ready say it.
LOADING = "loading"
READY = "ready"
DRAINING = "draining"
FAILED = "failed"

_READ_SECONDS = 5


class Probes:
    """Holds `state`, a function that returns one of the states above. Any thread may call it."""

    def __init__(self) -> None:
        self.state: Callable[[], str] = lambda: LOADING

    @contextmanager
    def serving(self, sockets: list[socket.socket]) -> Iterator[None]:
        """Answers on these bound sockets from other threads, until the block ends. Then it closes them."""
        with ExitStack() as stack:
            for bound in sockets:
                server = stack.enter_context(_ProbeServer(bound, self))
                threading.Thread(target=server.serve_forever, args=(0.1,), name="probes", daemon=True).start()
                stack.callback(server.shutdown)
            yield


class _ProbeServer(ThreadingHTTPServer):
    def __init__(self, bound: socket.socket, probes: Probes) -> None:
        super().__init__(bound.getsockname(), _Handler, bind_and_activate=False)
        self.probes = probes
        self.socket.close()
        self.socket = bound
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        bound.listen()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignores a prober that has hung up."""


class _Handler(BaseHTTPRequestHandler):
    server: _ProbeServer
    timeout = _READ_SECONDS

    def do_GET(self) -> None:
        state = self.server.probes.state()
        passes = {"/live": state != FAILED, "/ready": state == READY}.get(self.path.partition("?")[0])
        if passes is None:
            self._answer(404, "This port has only /live and /ready.")
        else:
            self._answer(200 if passes else 503, state)

    def _answer(self, status: int, text: str) -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", "text/plain")
        self.send_header("Content-Length", str(len(text) + 1))
        self.end_headers()
        self.wfile.write(f"{text}\n".encode())

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing."""
