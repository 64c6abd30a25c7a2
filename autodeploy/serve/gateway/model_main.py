"""The process of one model behind the gateway. Its only argument is the descriptor of its connection to the gateway."""

import logging
import os
import pickle
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from types import FrameType
from typing import TYPE_CHECKING

from autodeploy.errors import AutoDeployError, NotEnoughMemoryError, describe, is_out_of_memory
from autodeploy.serve.gateway.messages import Failed, Ready, Start
from autodeploy.serve.gateway.model_process import EXIT_SECONDS
from autodeploy.serve.gateway.shared_store import connect_store
from autodeploy.serve.run import Server, run_to_end
from autodeploy.utils.heap import use_one_arena

if TYPE_CHECKING:
    from autodeploy import LLM

logger = logging.getLogger("autodeploy.serve")


class _Link:
    """The connection to the gateway. When the gateway closes it or dies, this process ends."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self.server: Server | None = None
        with self._socket.makefile("rb") as stream:
            self.start: Start = pickle.load(stream)
        threading.Thread(target=self._end_when_closed, name="autodeploy-gateway", daemon=True).start()

    def answer(self, message: Ready | Failed) -> None:
        self._socket.sendall(pickle.dumps(message))
        self._socket.shutdown(socket.SHUT_WR)

    def _end_when_closed(self) -> None:
        with suppress(OSError):
            self._socket.recv(1)
        if self.server:
            self.server.drain(0)
            time.sleep(EXIT_SECONDS)
        os._exit(0)


class _ModelServer(Server):
    """The ordinary server, which answers to the gateway instead of a terminal."""

    def __init__(self, llm: "LLM", link: _Link) -> None:
        super().__init__(llm, replace(link.start.spec.settings, allowed_origins=(), read_seconds=None))
        self.app.state.responses = connect_store(link.start.store)
        self._link = link

    def announce(self, listening: socket.socket) -> None:
        ranks = self.llm.report.ranks
        num_threads = sum(rank.threads for rank in ranks if rank.device == "cpu")
        self._link.server = self
        self._link.answer(Ready([rank.pid for rank in ranks], num_threads))

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ignores the signal, as `main` does."""


def main() -> int:
    """Loads the model and serves it. Returns the exit status."""
    for number in (signal.SIGINT, signal.SIGTERM):  # A service manager signals all processes, but the gateway drains.
        signal.signal(number, lambda *_: None)
    use_one_arena()
    link = _Link(int(sys.argv[1]))
    try:
        llm = link.start.spec.make_llm()
        server = _ModelServer(llm, link)
    except Exception as error:
        link.answer(_failure_of(error))
        return 1
    with llm, socket.socket(socket.AF_UNIX) as listening:
        listening.bind(str(link.start.socket_path))
        return run_to_end(server, [listening])


def _failure_of(error: Exception) -> Failed:
    lacks_memory = isinstance(error, NotEnoughMemoryError) or is_out_of_memory(error)
    if isinstance(error, AutoDeployError):
        return Failed(str(error), lacks_memory)
    logger.error("Loading has failed.", exc_info=error)
    return Failed(f"{describe(error)}.", lacks_memory)


if __name__ == "__main__":
    sys.exit(main())
