"""Runs the engine on a thread of its own, and carries requests to it from any other."""

from __future__ import annotations

import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from autodeploy.core.counters import Counters
from autodeploy.engine.commands import Command, WakeUpError
from autodeploy.engine.core import Engine
from autodeploy.engine.request import Request
from autodeploy.engine.stats import memory_usage
from autodeploy.errors import RankError, describe
from autodeploy.executor.base import SHUT_DOWN, OpenRequests
from autodeploy.utils.lazy_torch import set_up_thread

logger = logging.getLogger(__name__)

# Work for the engine's thread, which runs it between two steps.
EngineCall = Callable[[Engine], None]
ENGINE_THREAD = "autodeploy-engine"


class _Deferred(NamedTuple):
    """A call that waits until the engine has no work, or that waits behind such a call."""

    call: EngineCall
    needs_idle: bool = False


class LocalExecutor:
    """A `GenerationExecutor` whose engine runs in this process.

    Only the engine's thread holds the engine, so the model is freed when that thread ends.

    Attributes:
        on_failure: Is called on the engine's thread with the error that has stopped it, before the requests fail.
    """

    def __init__(self, engine: Engine) -> None:
        self.on_failure: Callable[[BaseException], None] = lambda error: None
        self._requests = OpenRequests()
        self._calls: SimpleQueue[EngineCall | None] = SimpleQueue()  # None ends the thread.
        self._deferred = deque[_Deferred]()  # Only the engine's thread uses it.
        self._unfinished = set[Future[None]]()  # The results of `start_commands`.
        self._is_running_commands = False
        self._stats = engine.stats.records
        self._recorder = weakref.ref(engine.stats)
        self._progressed = threading.Condition()  # Notified when there may be a new record, or no open request.
        self._num_steps = 0
        self._thread = threading.Thread(target=self._serve, args=(engine,), name=ENGINE_THREAD, daemon=True)
        self._thread.start()

    @property
    def failure(self) -> BaseException | None:
        return self._requests.failure

    def submit(self, requests: list[Request]) -> None:
        """Passes the requests to the engine together, so that they can share their first step."""
        self._requests.add(requests)
        self._calls.put(partial(self._in_turn, lambda engine: engine.add_all(requests)))

    def abort(self, request_id: int) -> None:
        def abort(engine: Engine) -> None:
            engine.abort(request_id)
            if self._deferred:  # It may be among those.
                self._deferred.append(_Deferred(lambda engine: engine.abort(request_id)))

        self._calls.put(abort)

    def _in_turn(self, call: EngineCall, engine: Engine) -> None:
        if self._deferred:
            self._deferred.append(_Deferred(call))
        else:
            call(engine)

    def run_when_idle(self, commands: Collection[Command]) -> Callable[[], None]:
        return self.start_commands(commands).result

    def start_commands(self, commands: Collection[Command]) -> Future[None]:
        """As `run_when_idle`, for a caller that cannot wait."""
        done = Future[None]()
        self._unfinished.add(done)
        self._requests.add([])  # It raises once the executor has stopped.
        deferred = _Deferred(partial(self._run_commands, commands, done), needs_idle=True)
        self._calls.put(lambda _: self._deferred.append(deferred))
        return done

    def _run_commands(self, commands: Collection[Command], done: Future[None], engine: Engine) -> None:
        self._is_running_commands = True
        try:
            for command in commands:
                command.run(engine)
            done.set_result(None)
        except WakeUpError as error:
            done.set_exception(error.with_traceback(None))
        self._is_running_commands = False
        self._unfinished.remove(done)

    def progress(self) -> int | None:
        """Returns the number of steps so far, or None while no step is due."""
        return self._num_steps if self._requests and not self._is_running_commands else None

    def fail(self, error: Exception) -> None:
        """Stops the engine with this error, even while it is idle."""

        def raise_error(engine: Engine) -> None:
            raise type(error)(*error.args)

        self._calls.put(raise_error)

    def counters(self) -> Counters | None:
        recorder = self._recorder()
        if recorder is None:
            return None
        counters = recorder.counters()
        # The scheduler has not seen the requests that have come during this step, or that wait for a LoRA slot.
        return replace(counters, num_waiting=max(counters.num_waiting, len(self._requests) - counters.num_running))

    def drain_stats(self, timeout: float | None) -> list[dict[str, Any]]:
        if timeout is not None:
            timeout = min(timeout, threading.TIMEOUT_MAX)
        with self._progressed:
            self._progressed.wait_for(lambda: self._stats or not self._requests, timeout)
            records = [self._stats.popleft() for _ in range(len(self._stats))]
        memory = memory_usage()
        return [record.as_dict() | memory for record in records]

    def shutdown(self) -> None:
        self._requests.stop(SHUT_DOWN)
        self._calls.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self, engine: Engine) -> None:
        """The engine's thread: runs until a shutdown or a failure, and then ends the requests that are left."""
        try:
            self._run_busy_loop(engine)
        except RankError as error:  # The job has logged it.
            self._requests.stop(str(error), error.with_traceback(None))
        except BaseException as error:
            logger.exception("The engine failed.")
            self._requests.stop(f"The engine failed ({describe(error)}).", error)
        if self.failure:
            self.on_failure(self.failure)
        self._requests.fail_all()
        self._deferred.clear()
        for done in list(self._unfinished):
            done.set_exception(self._requests.stop_error())
        self._notify_progress()
        engine.close()

    def _run_busy_loop(self, engine: Engine) -> None:
        """Takes a step whenever the engine has work and no call is waiting. With neither, it sleeps."""
        config = engine.config
        if not engine.program.gives_arrays:  # Such a program does this once it needs PyTorch.
            set_up_thread(config.num_threads if config.device == "cpu" else None)
        while True:
            if self._deferred and not (self._deferred[0].needs_idle and engine.has_work):
                self._deferred.popleft().call(engine)
            elif engine.has_work and self._calls.empty():
                engine.step()
                self._num_steps += 1
            else:
                call = self._calls.get()
                if call is None:
                    return
                call(engine)
                del call  # It may hold requests, which must be freed when they end.
            self._notify_progress()

    def _notify_progress(self) -> None:
        with self._progressed:
            self._progressed.notify_all()
