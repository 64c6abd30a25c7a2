"""What all executors share: their interface, and the record of the requests that are owed a final output."""

import threading
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Protocol

from autodeploy.core.counters import Counters
from autodeploy.core.outputs import EngineOutput
from autodeploy.engine.commands import Command
from autodeploy.engine.request import Request
from autodeploy.errors import RankError, RequestError
from autodeploy.utils.fork import OwningProcess

SHUT_DOWN = "The LLM was shut down."


class GenerationExecutor(Protocol):
    """What `TorchLLM` hands its requests to. Each request that it takes gets a final output, whatever happens."""

    @property
    def failure(self) -> BaseException | None:
        """The error that has stopped it. None while it works, and after `shutdown`."""

    def submit(self, requests: list[Request]) -> None:
        """Takes requests, whose outputs go to their `send`. It raises `RuntimeError` once it has stopped."""

    def abort(self, request_id: int) -> None:
        """Ends a request with what it has generated. An id that is not open is ignored."""

    def run_when_idle(self, commands: Collection[Command]) -> Callable[[], None]:
        """Has each engine run these once its open requests have ended. Later requests wait until it has.

        Returns:
            A function that waits for all that, and raises what a command has raised.
        """

    def counters(self) -> Counters | None:
        """Returns the load and the running totals, without waiting for a step. A stopped executor may have none."""

    def drain_stats(self, timeout: float | None) -> list[dict[str, Any]]:
        """Returns the records of the steps since the last call. While requests are open, it waits so long for one."""

    def shutdown(self) -> None:
        """Fails the open requests, and frees the model."""


class OpenRequests:
    """The requests that an executor has taken and not yet ended, and the reason why it takes no more.

    Any thread may add requests or stop it. Outputs are sent by one thread at a time.
    """

    def __init__(self) -> None:
        self.process = OwningProcess()
        self._receivers: dict[int, Callable[[EngineOutput], None]] = {}
        self._lock = threading.RLock()  # Re-entrant, since the garbage collector may shut the LLM down at any point.
        self.stop_reason: str | None = None
        self.failure: BaseException | None = None

    def __len__(self) -> int:
        return len(self._receivers)

    def add(self, requests: list[Request]) -> None:
        """Takes requests. From now on their `send` goes through this object, which thus sees each of them end.

        Raises:
            RankError: If the loss of a rank has stopped the executor.
            RuntimeError: If anything else has, or if the process was forked.
        """
        self.process.check()
        with self._lock:
            if self.stop_reason is not None:
                raise self.stop_error()
            for request in requests:
                self._receivers[request.id] = request.send
                request.send = partial(self._send, request.id)

    def stop_error(self) -> RuntimeError:
        """Returns the error for whoever asks something of an executor that has stopped."""
        error_type = RankError if isinstance(self.failure, RankError) else RuntimeError
        return error_type(f"{self.stop_reason} Make a new LLM.")

    def _send(self, request_id: int, output: EngineOutput) -> None:
        receiver = self._receivers[request_id]
        if output.finished:
            del self._receivers[request_id]
        receiver(output)

    def stop(self, reason: str, failure: BaseException | None = None) -> None:
        """Rejects all later requests. A failure replaces an earlier reason, and a plain stop does not."""
        if failure:
            self.failure = failure
        if failure or self.stop_reason is None:
            self.stop_reason = reason

    def fail_all(self) -> None:
        """Ends every open request with an error that gives the reason for the stop."""
        with self._lock:
            for request_id in list(self._receivers):
                error = RequestError(self.stop_reason or "The request was interrupted.")
                error.__cause__ = self.failure
                self._send(request_id, EngineOutput(finished=True, error=error))
