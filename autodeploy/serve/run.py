"""Runs a server: binds its port, loads the model, serves, and drains the open requests at the end."""

import asyncio
import errno
import gc
import logging
import math
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from autodeploy.errors import OptionError, describe
from autodeploy.serve import probes
from autodeploy.serve.http_protocol import HttpProtocol
from autodeploy.serve.settings import ServerSettings
from autodeploy.utils.heap import trim_heap, use_one_arena
from autodeploy.utils.log_fields import log_fields

if TYPE_CHECKING:
    from fastapi import FastAPI

    from autodeploy import LLM

logger = logging.getLogger(__name__)

_ERROR_GRACE_SECONDS = 1  # For errors to reach the clients. A launcher's job ends 3 s after it has lost a rank.
_KEEP_ALIVE_SECONDS = 75  # Longer than clients and proxies keep an idle connection, so none sends on one that closes.
_TICKS_PER_TRIM = 20  # uvicorn has ten ticks a second.


def serve(make_llm: Callable[[], "LLM"], settings: ServerSettings) -> int:
    """Serves until a signal comes or the engine fails.

    Under a launcher, only rank 0 may call this, since each caller takes the port.

    Args:
        make_llm: Loads the model. It is called once the port is bound, so a port that is taken shows at once.
        settings: The server's own options.

    Returns:
        The exit status: 1 if the engine has failed, and otherwise 0.
    """
    use_one_arena()
    with ExitStack() as stack:
        sockets = [stack.enter_context(bound) for bound in bind(settings.host, settings.port)]
        status = start_probes(settings, stack)
        logger.info("Loading the model.")
        llm = stack.enter_context(make_llm())
        server = Server(llm, settings)
        status.state = server.state
        return run_to_end(server, sockets)


def start_probes(settings: ServerSettings, stack: ExitStack) -> probes.Probes:
    """Answers probes until the stack is closed, if the settings have a port for them."""
    status = probes.Probes()
    if settings.probe_port is not None:
        sockets = bind(settings.host, settings.probe_port, "--probe_port")
        stack.enter_context(status.serving(sockets))
        logger.info("/live and /ready are on port %d.", sockets[0].getsockname()[1])
    return status


def run_to_end(server: "DrainingServer", sockets: list[socket.socket]) -> int:
    """Runs a server on its bound sockets. Returns the exit status."""
    gc.collect()
    gc.freeze()  # A full collection would walk all that has been loaded, while every stream waits.
    try:
        server.run(sockets)
    finally:
        gc.unfreeze()  # Else Triton reports its objects as leaks when the process ends.
    if server.failure:
        logger.error("The server ends, because its engine has stopped (%s).", describe(server.failure))
        return 1
    return 0


def bind(host: str, port: int, flag: str = "--port") -> list[socket.socket]:
    """Binds a port on each address of a host. Connections are refused until the server listens.

    Args:
        host: A name or an address.
        port: The port, or 0 for a free one.
        flag: What an error calls the port.

    Returns:
        The bound sockets, which all have the same port.

    Raises:
        OptionError: If the port cannot be bound.
    """
    sockets: list[socket.socket] = []
    problem: Exception | None = None
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        for family, kind, protocol, _, address in dict.fromkeys(found):
            if sockets:
                port = sockets[0].getsockname()[1]
            try:
                new = socket.socket(family, kind, protocol)
                _bind_or_close(new, (address[0], port, *address[2:]))
                sockets.append(new)
            except OSError as error:
                if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):  # As ::1 is, without IPv6.
                    raise
                problem = error
        if sockets:
            return sockets
    except (OSError, UnicodeError) as error:
        problem = error
    for bound in sockets:
        bound.close()
    raise OptionError(f"Cannot listen on {host!r}, port {port} ({problem}). Choose another --host or {flag}.")


def _bind_or_close(new: socket.socket, address: tuple[object, ...]) -> None:
    try:
        try:
            new.bind(address)  # With SO_REUSEADDR, another server could bind it too while this one loads.
        except OSError:
            new.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # A former one's connections may linger.
            new.bind(address)
    except OSError:
        new.close()
        raise


class DrainingServer(uvicorn.Server):
    """uvicorn stops listening on a signal, and waits for the open requests. This class gives that wait a deadline.

    Args:
        app: What it serves.
        settings: The server's own options.
        name: What it announces.
    """

    def __init__(self, app: "FastAPI", settings: ServerSettings, name: str) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=partial(HttpProtocol, read_seconds=settings.read_seconds),  # type: ignore[arg-type]
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )
        self.app = app
        self.settings = settings
        self._name = name
        self._deadline = math.inf  # When the requests that are still open get an error.

    @property
    def failure(self) -> BaseException | None:
        """The error after which no request can be answered any more."""
        return None

    def state(self) -> str:
        """Returns what a probe is told. Any thread may call it."""
        if self.failure:
            return probes.FAILED
        if self.should_exit:
            return probes.DRAINING
        return probes.READY if self.started else probes.LOADING

    async def end_requests(self) -> None:
        """Ends every open request with an error."""
        raise NotImplementedError

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        for bound in sockets:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # For the next server: see `_bind_or_close`.
        await super().startup(sockets)
        self.announce(sockets[0])

    def announce(self, listening: socket.socket) -> None:
        """Tells that the server listens."""
        host = self.settings.host or "localhost"
        if ":" in host:  # IPv6
            host = f"[{host}]"
        print(f"Serving {self._name} at http://{host}:{listening.getsockname()[1]}", file=sys.stderr, flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts the drain. A second Ctrl-C ends it at once.

        A second SIGTERM does not, because a launcher may pass on a signal that all its processes have already got.
        """
        is_second_interrupt = self.should_exit and sig == signal.SIGINT
        self.drain(0 if is_second_interrupt else self.settings.drain_seconds)

    def drain(self, seconds: float) -> None:
        """Stops listening, and gives the open requests at most so long to finish. Any thread may call it."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        if self.failure:
            await asyncio.sleep(_ERROR_GRACE_SECONDS)  # Meanwhile, /health says why.
            return True
        if counter % _TICKS_PER_TRIM == 0:  # Else the process keeps what its largest body or grammar has needed.
            await asyncio.to_thread(trim_heap)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        while not (draining.done() or self.failure) and time.monotonic() < self._deadline:
            await asyncio.wait([draining], timeout=0.1)
        await self.end_requests()
        await asyncio.wait([draining], timeout=_ERROR_GRACE_SECONDS)
        for connection in list(self.server_state.connections):  # Their clients do not read, or are still sending.
            connection.transport.abort()
        await draining


class Server(DrainingServer):
    """The HTTP server around one LLM. It also stops when the engine fails."""

    def __init__(self, llm: "LLM", settings: ServerSettings) -> None:
        from autodeploy.serve.app import create_app  # That takes a while, and a taken port should show at once.

        app = create_app(llm, settings)
        self.llm = llm
        self.service = app.state.service
        super().__init__(app, settings, self.service.model_name)
        log_fields(logger, logging.INFO, "The model is loaded.", _summary(llm))

    @property
    def failure(self) -> BaseException | None:
        return self.llm.failure

    async def end_requests(self) -> None:
        self.service.stop()


def _summary(llm: "LLM") -> dict[str, object]:
    report = llm.report
    return {
        "device": ",".join(dict.fromkeys(rank.device for rank in report.ranks)) or report.backend,
        "kernels": report.kernels,
        "mode": report.mode,
        "weights": report.quantization or report.weight_dtype,
        "max_seq_len": report.max_seq_len,
        "max_batch_size": report.max_batch_size,
        "kv_cache_dtype": report.kv_cache_dtype,
        "kv_cache_tokens": report.kv_cache_tokens,
        "kv_cache_bytes": report.memory.get("kv_cache", 0),
    }
