"""Runs the engine on a thread of its own, and carries requests to it from any other."""

import logging
import os
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Protocol

import torch

from autodeploy.core.outputs import EngineOutput
from autodeploy.engine.core import Engine
from autodeploy.engine.request import Request
from autodeploy.engine.stats import memory_usage
from autodeploy.errors import RankError, RequestError, describe

logger = logging.getLogger(__name__)

Order = Callable[[Engine], None]


class GenerationExecutor(Protocol):
    """What `TorchLLM` hands its requests to. Each request that is taken gets a final update, whatever happens."""

    @property
    def failure(self) -> BaseException | None:
        """What has ended it, unless that was `shutdown`."""

    def submit(self, requests: list[Request]) -> None: ...
    def abort(self, request_id: int) -> None: ...
    def drain_stats(self, timeout: float | None) -> list[dict[str, Any]]: ...
    def shutdown(self) -> None: ...


class LocalExecutor:
    def __init__(self, engine: Engine) -> None:
        self._stats = engine.stats
        self._pid = os.getpid()
        self._orders: SimpleQueue[Order | None] = SimpleQueue()
        self._open: dict[int, Callable[[EngineOutput], None]] = {}  # Each of these is owed a final update.
        self._lock = threading.RLock()  # Re-entrant, since the garbage collector may call `shutdown` at any point.
        self._stopped: str | None = None  # Why no more requests are taken.
        self.failure: BaseException | None = None
        self._num_steps = 0
        self.on_failure: Callable[[BaseException], None] = lambda error: None
        self._thread = threading.Thread(target=self._serve, args=(engine,), name="autodeploy-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: list[Request]) -> None:
        """The requests reach the engine together, so they can share their first step."""
        if os.getpid() != self._pid:
            raise RuntimeError("An LLM does not survive a fork. Make it in the process that uses it.")
        with self._lock:
            if self._stopped:
                kind = RankError if isinstance(self.failure, RankError) else RuntimeError
                raise kind(f"{self._stopped} Make a new LLM.")
            for request in requests:
                self._open[request.id], request.send = request.send, self._sender(request.id)

            def add_all(engine: Engine) -> None:
                for request in requests:
                    engine.add(request)

            self._orders.put(add_all)

    def _sender(self, request_id: int) -> Callable[[EngineOutput], None]:
        return lambda update: (self._open.pop if update.finished else self._open.__getitem__)(request_id)(update)

    def abort(self, request_id: int) -> None:
        self._orders.put(lambda engine: engine.abort(request_id))

    def progress(self) -> int | None:
        """The steps so far, or None while it has no work."""
        return self._num_steps if self._open else None

    def fail(self, error: Exception) -> None:
        """Stops the engine, even while it is idle."""

        def stop(engine: Engine) -> None:
            raise type(error)(*error.args)

        self._orders.put(stop)

    def drain_stats(self, timeout: float | None) -> list[dict[str, Any]]:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self._open and not self._stats and time.monotonic() < deadline:
            time.sleep(0.005)
        memory = memory_usage()
        with self._lock:
            return [self._stats.popleft().as_dict() | memory for _ in range(len(self._stats))]

    def shutdown(self) -> None:
        self._stopped = self._stopped or "The LLM was shut down."
        self._orders.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self, engine: Engine) -> None:
        try:
            if engine.config.device == "cpu" and torch.get_num_threads() != engine.config.num_threads:
                torch.set_num_threads(engine.config.num_threads)
            with torch.no_grad():
                while self._take_orders(engine):
                    engine.step()
                    self._num_steps += 1
        except RankError as error:  # The job has logged it.
            self.failure = error.with_traceback(None)
            self._stopped = str(error)
        except BaseException as error:
            logger.exception("The engine failed.")
            self.failure = error
            self._stopped = f"The engine failed ({describe(error)})."
        if self.failure:
            self.on_failure(self.failure)
        with self._lock:
            for request_id in list(self._open):
                failure = RequestError(self._stopped)
                failure.__cause__ = self.failure
                self._open.pop(request_id)(EngineOutput(finished=True, error=failure))
        engine.close()

    def _take_orders(self, engine: Engine) -> bool:
        """Sleeps until there is work. False means that it is time to stop."""
        while not (engine.has_work and self._orders.empty()):
            if (order := self._orders.get()) is None:
                return False
            order(engine)
        return True
