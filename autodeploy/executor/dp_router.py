"""Spreads requests over the replicas of a model, by their load and by the prefixes that they have cached."""

import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

from autodeploy.core.counters import Counters
from autodeploy.core.outputs import EngineOutput
from autodeploy.engine.commands import Command, ResetPrefixCache
from autodeploy.engine.request import Request
from autodeploy.executor.base import GenerationExecutor
from autodeploy.executor.routing import Demand, ReplicaCosts


class DataParallelRouter:
    """The `GenerationExecutor` that sends each request to the replica with the lowest cost.

    It does not ask the replicas: `ReplicaCosts` remembers the blocks of the prompts that it sent to each.

    Args:
        replicas: The first is the one in this process.
        block_size: The tokens in a block of the KV cache.
        num_blocks: The blocks that a replica's prefix cache holds.
    """

    def __init__(self, replicas: list[GenerationExecutor], block_size: int, num_blocks: int) -> None:
        self._replicas = replicas
        self._block_size = block_size
        self._num_blocks = num_blocks
        self._costs = ReplicaCosts[int](block_size, num_blocks)
        self._replica_of: dict[int, int] = {}  # By request id.
        self._lock = threading.RLock()

    @property
    def failure(self) -> BaseException | None:
        for replica in self._replicas:
            if replica.failure:
                return replica.failure
        return None

    def submit(self, requests: list[Request]) -> None:
        batches: list[list[Request]] = [[] for _ in self._replicas]
        for request in requests:
            batches[self._route(request)].append(request)
        for replica, batch in zip(self._replicas, batches, strict=True):
            if batch:
                replica.submit(batch)

    def _route(self, request: Request) -> int:
        """Chooses the request's replica, and counts the request as that one's load until it has finished."""
        demand = Demand.of(request, self._block_size, self._num_blocks)
        candidates = list(range(len(self._replicas)))
        if request.params.logits_processor:  # A function cannot leave this process.
            candidates = [0]
        with self._lock:
            chosen = self._costs.cheapest(candidates, demand)
            load = self._costs.add(chosen, demand)
            self._replica_of[request.id] = chosen
        request.send = partial(self._send_output, request.id, load, request.send)
        return chosen

    def _send_output(
        self, request_id: int, load: int, send: Callable[[EngineOutput], None], output: EngineOutput
    ) -> None:
        if output.finished:
            with self._lock:
                self._costs.release(self._replica_of.pop(request_id), load)
        send(output)

    def abort(self, request_id: int) -> None:
        replica = self._replica_of.get(request_id)
        if replica is not None:
            self._replicas[replica].abort(request_id)

    def run_when_idle(self, commands: Collection[Command]) -> Callable[[], None]:
        waits = ExitStack()  # It calls them all, even if one raises.
        for replica in self._replicas:
            waits.callback(replica.run_when_idle(commands))
        if any(isinstance(command, ResetPrefixCache) for command in commands):
            with self._lock:
                self._costs.keep_prefixes_of([])
        return waits.close

    def counters(self) -> Counters | None:
        found = [counters for replica in self._replicas if (counters := replica.counters())]
        return sum(found[1:], found[0]) if found else None

    def drain_stats(self, timeout: float | None) -> list[dict[str, Any]]:
        records = self._collect_stats(0)
        if not records:  # Only then is it worth waiting for any replica.
            records = self._collect_stats(timeout)
        return records

    def _collect_stats(self, timeout: float | None) -> list[dict[str, Any]]:
        records = []
        for number, replica in enumerate(self._replicas):
            records += [record | {"replica": number} for record in replica.drain_stats(timeout)]
        return records

    def shutdown(self) -> None:
        for replica in reversed(self._replicas):
            replica.shutdown()
