"""The front's executor: it sends each request to a replica, and to another if that one is lost."""

import asyncio
import contextvars
import logging
import random
import threading
import time
from collections.abc import AsyncGenerator, Callable, Collection, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any, Protocol, TypeVar, cast

from autodeploy.core.counters import Counters
from autodeploy.core.outputs import EngineOutput
from autodeploy.engine.request import Request
from autodeploy.errors import OptionError, RequestError, as_request_error, describe
from autodeploy.executor.base import SHUT_DOWN, OpenRequests
from autodeploy.executor.remote import to_remote
from autodeploy.replicas.counters import ReplicaCounters
from autodeploy.replicas.errors import ReplicaLostError
from autodeploy.replicas.messages import AdapterPath, ModelDescription
from autodeploy.replicas.replay import Replay
from autodeploy.replicas.ticket import Ledger, Ticket

logger = logging.getLogger(__name__)

T = TypeVar("T")

# The seconds before each attempt. They outlast the three health checks after which Serve drops a replica that Ray has
# killed for memory. They are few, because a request that itself makes replicas die must not take all of them.
_PAUSES = (0, 0, 2, 8)
MAX_ATTEMPTS = len(_PAUSES)


class Replicas(Protocol):
    """The way to the replicas. A call raises `ReplicaLostError` if the one that has taken it is lost."""

    def generate(self, ticket: Ticket, *arguments: Any) -> AsyncGenerator[list[EngineOutput], None]:
        """Calls `Replica.generate` on the replica that the ticket chooses."""

    async def describe(self, counters: ReplicaCounters) -> ModelDescription:
        """Returns the description of any replica. From then on, `counters` gets the reports of all."""

    async def check_adapter(self, path: str) -> Exception | None:
        """Calls `Replica.check_adapter` on any replica."""

    async def drain_stats(self) -> list[dict[str, Any]]:
        """Returns the records of all replicas that answer."""


class FailoverExecutor:
    """The `GenerationExecutor` over replicas that come and go. Their calls run on an event loop of its own.

    Making one waits for the first replica.

    Attributes:
        description: What that replica has said of the model.
        failure: Always None, since lost replicas are replaced.
    """

    failure: BaseException | None = None

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._requests = OpenRequests()
        self._tasks: dict[int, asyncio.Task[None]] = {}  # By request id.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="autodeploy-front", daemon=True)
        self._thread.start()
        self._counters = ReplicaCounters()
        self.description = self._call(partial(replicas.describe, self._counters))
        self._ledger = Ledger(self.description.limits)

    def submit(self, requests: list[Request]) -> None:
        tickets = [self._ledger.ticket_for(request) for request in requests]
        self._requests.add(requests)
        for request, ticket in zip(requests, tickets, strict=True):
            if request.params.seed is None:  # Each attempt must draw the same numbers.
                request.params.seed = random.SystemRandom().getrandbits(63)
            # Serve keeps the id of an HTTP request in the context, and its router confuses calls that share one.
            self._loop.call_soon_threadsafe(self._start, request, ticket, context=contextvars.Context())

    def _start(self, request: Request, ticket: Ticket) -> None:
        replay = Replay()
        task = self._loop.create_task(self._run(request, ticket, replay))
        task.add_done_callback(partial(self._end, request, replay))
        self._tasks[request.id] = task

    async def _run(self, request: Request, ticket: Ticket, replay: Replay) -> None:
        """Sends the request's outputs to its caller, and returns after the final one."""
        arguments = (self.description.identity, to_remote(request, None), cast(AdapterPath | None, request.adapter))
        first_time: float | None = None

        async def attempt() -> None:
            nonlocal first_time
            replay.restart()
            async with aclosing(self._replicas.generate(ticket, *arguments)) as batches:
                async for batch in batches:
                    first_time = first_time or time.monotonic()
                    for output in filter(None, map(replay.take_new, batch)):
                        if output.finished:
                            del self._tasks[request.id]
                            _add_time_outside(output.metrics, request, first_time)
                        request.send(output)

        await _with_failover(attempt, is_wanted=lambda: request.id in self._tasks)

    def _end(self, request: Request, replay: Replay, task: asyncio.Task[None]) -> None:
        """Gives a request its final output, unless a replica has."""
        error = None if task.cancelled() else task.exception()
        if self._tasks.pop(request.id, None) is None:
            return
        if task.cancelled():
            request.send(replay.cancelled(request.params.n))
        else:
            error = error or RequestError("The replica's stream has ended without the request's final output.")
            request.send(EngineOutput(finished=True, error=as_request_error(error, "The request")))

    def abort(self, request_id: int) -> None:
        def cancel() -> None:
            if request_id in self._tasks:
                self._tasks[request_id].cancel()

        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(cancel)

    def check_adapter(self, path: str) -> None:
        """Has a replica read an adapter, and raises what that has raised."""
        error = self._call(partial(self._replicas.check_adapter, path))
        if error:
            raise error

    def run_when_idle(self, commands: Collection[Any]) -> Callable[[], None]:
        raise OptionError("Replicas on Ray Serve cannot sleep or take new weights. Deploy the new model instead.")

    def counters(self) -> Counters:
        return self._counters.read(self.description.limits.config.cache.block_size, len(self._ledger.unaccepted))

    def drain_stats(self, timeout: float | None) -> list[dict[str, Any]]:
        return self._call(self._replicas.drain_stats)

    def _call(self, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        submit = partial(asyncio.run_coroutine_threadsafe, _with_failover(function), self._loop)
        return contextvars.Context().run(submit).result()

    def shutdown(self) -> None:
        """Fails the open requests, and aborts their work. The replicas stay."""
        self._requests.stop(SHUT_DOWN)
        asyncio.run_coroutine_threadsafe(self._cancel_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._requests.fail_all()

    async def _cancel_all(self) -> None:
        self._tasks.clear()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


async def _with_failover(
    function: Callable[[], Coroutine[Any, Any, T]], is_wanted: Callable[[], bool] = lambda: True
) -> T:
    """Calls a function again each time that it loses its replica, while its result is still wanted."""
    task = asyncio.current_task()
    assert task
    for pause in _PAUSES:
        await asyncio.sleep(pause)
        try:
            return await function()
        except (ReplicaLostError, asyncio.CancelledError) as error:  # Serve raises the second if Ray cancels a call.
            if task.cancelling() or not is_wanted():
                raise
            logger.info("A request has lost its replica (%s).", describe(error))
    raise RequestError(f"{MAX_ATTEMPTS} replicas in a row were lost while they ran this request. Ray's log says why.")


def _add_time_outside(metrics: dict[str, float], request: Request, first_time: float) -> None:
    """Adds to a replica's latencies the time that the request has spent in Ray's queue, and on lost replicas."""
    if not metrics:
        return
    outside = time.monotonic() - request.arrival_time - metrics["e2e"]
    for name in metrics.keys() & {"e2e", "request_queue_time", "ttft"}:
        metrics[name] += outside
    if request.streaming and "ttft" in metrics:
        metrics["ttft"] = first_time - request.arrival_time
