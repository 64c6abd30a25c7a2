"""Spreads requests over the replicas of a model, by their load and by the prefixes that they have cached."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from autodeploy.core.outputs import EngineOutput
from autodeploy.engine.request import Request
from autodeploy.engine.sequence import Sequence
from autodeploy.executor.base import GenerationExecutor

_LIKELY_ANSWER = 256  # Tokens. Few answers run to a limit that is higher.


class DataParallelRouter:
    """Work is counted in tokens. A request goes where that in hand, plus its own, is least."""

    def __init__(self, replicas: list[GenerationExecutor], block_size: int, num_blocks: int) -> None:
        """`num_blocks` is what the prefix cache of a replica holds. The first replica is that of this process."""
        self._replicas = replicas
        self._block_size = block_size
        self._num_blocks = num_blocks
        self._loads = [0] * len(replicas)
        self._blocks: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in replicas]  # Least recently used first.
        self._homes: dict[int, int] = {}
        self._last = -1
        self._lock = threading.RLock()

    @property
    def failure(self) -> BaseException | None:
        return next(filter(None, (replica.failure for replica in self._replicas)), None)

    def submit(self, requests: list[Request]) -> None:
        shares: list[list[Request]] = [[] for _ in self._replicas]
        for request in requests:
            shares[self._route(request)].append(request)
        for replica, share in zip(self._replicas, shares, strict=True):
            if share:
                replica.submit(share)

    def _route(self, request: Request) -> int:
        size = self._block_size
        prompt = request.prompt
        count = len(self._replicas)
        sequence = Sequence(
            prompt,
            request.max_length,
            0,
            request.salt,
            request.mm_inputs.extra_hash_keys() if request.mm_inputs else {},
        )
        keys = [
            sequence.block_hash(block_id, size) for block_id in range(min(self._num_blocks, (len(prompt) - 1) // size))
        ]
        answers = request.params.num_sequences * min(request.max_length - len(prompt), _LIKELY_ANSWER)

        def work(replica: int) -> int:
            return len(prompt) + answers - size * len(list(takewhile(self._blocks[replica].__contains__, keys)))

        with self._lock:
            # Equals take turns, so that all caches fill. A function cannot leave this process.
            choice = [0] if request.params.logits_processor else [(self._last + 1 + i) % count for i in range(count)]
            home = self._last = min(choice, key=lambda replica: self._loads[replica] + work(replica))
            self._loads[home] += (added := work(home))
            self._homes[request.id], block_table = home, self._blocks[home]
            for key in reversed(keys):  # As in the block pool, a prefix is evicted from its end.
                block_table[key] = block_table.pop(key, None)
            while len(block_table) > self._num_blocks:
                block_table.popitem(last=False)
        request.send = self._sender(request.id, added, request.send)
        return home

    def _sender(
        self, request_id: int, work: int, send: Callable[[EngineOutput], None]
    ) -> Callable[[EngineOutput], None]:
        def forward(update: EngineOutput) -> None:
            if update.finished:
                with self._lock:
                    self._loads[self._homes.pop(request_id)] -= work
            send(update)

        return forward

    def abort(self, request_id: int) -> None:
        if (home := self._homes.get(request_id)) is not None:
            self._replicas[home].abort(request_id)

    def drain_stats(self, timeout: float | None) -> list[dict[str, Any]]:
        for patience in (0, timeout):
            records = [
                record | {"replica": number}
                for number, replica in enumerate(self._replicas)
                for record in replica.drain_stats(patience)
            ]
            if records:
                break
        return records

    def shutdown(self) -> None:
        for replica in reversed(self._replicas):
            replica.shutdown()
