"""Spreads requests over the replicas of a model, by their load and by the prefixes that they have cached."""

import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

from cachetools import LRUCache

from autodeploy.core.outputs import EngineOutput
from autodeploy.engine.commands import Command, ResetPrefixCache
from autodeploy.engine.request import Request
from autodeploy.engine.sequence import Sequence
from autodeploy.executor.base import GenerationExecutor

_LIKELY_OUTPUT_TOKENS = 256  # Few outputs run to a limit that is higher.


class DataParallelRouter:
    """The `GenerationExecutor` that sends each request to the replica with the lowest cost.

    The cost is the number of tokens that the replica is already working on, plus those of this request that are not in
    its prefix cache. The router does not ask the replicas: it remembers the blocks of the prompts that it sent to each.

    Args:
        replicas: The first is the one in this process.
        block_size: The tokens in a block of the KV cache.
        num_blocks: The blocks that a replica's prefix cache holds.
    """

    def __init__(self, replicas: list[GenerationExecutor], block_size: int, num_blocks: int) -> None:
        self._replicas = replicas
        self._block_size = block_size
        self._num_blocks = num_blocks
        self._loads = [0] * len(replicas)  # In tokens.
        self._cached_blocks: list[LRUCache[bytes, None]] = [LRUCache(num_blocks) for _ in replicas]
        self._replica_of: dict[int, int] = {}  # By request id.
        self._last_replica = -1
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
        block_hashes = self._block_hashes(request)
        num_output_tokens = min(request.max_length - len(request.prompt), _LIKELY_OUTPUT_TOKENS)
        num_tokens = len(request.prompt) + request.params.num_sequences * num_output_tokens
        with self._lock:
            new_tokens = {
                replica: num_tokens - self._count_cached_tokens(replica, block_hashes)
                for replica in self._candidates(request)
            }
            chosen = min(new_tokens, key=lambda replica: self._loads[replica] + new_tokens[replica])
            self._last_replica = chosen
            self._loads[chosen] += new_tokens[chosen]
            self._replica_of[request.id] = chosen
            for block_hash in reversed(block_hashes):  # As in the block pool, a prefix is evicted from its end.
                self._cached_blocks[chosen][block_hash] = None
        request.send = partial(self._send_output, request.id, new_tokens[chosen], request.send)
        return chosen

    def _block_hashes(self, request: Request) -> list[bytes]:
        """Returns the hashes of the prompt's blocks that a prefix cache could supply."""
        extra_hash_keys = request.mm_inputs.extra_hash_keys() if request.mm_inputs else {}
        sequence = Sequence(request.prompt, request.max_length, 0, request.salt, extra_hash_keys)
        num_blocks = min(self._num_blocks, (len(request.prompt) - 1) // self._block_size)
        return [sequence.block_hash(index, self._block_size) for index in range(num_blocks)]

    def _candidates(self, request: Request) -> list[int]:
        """Returns the replicas that can take the request. Their order rotates, so equals take turns and all fill."""
        if request.params.logits_processor:  # A function cannot leave this process.
            return [0]
        count = len(self._replicas)
        return [(self._last_replica + 1 + offset) % count for offset in range(count)]

    def _count_cached_tokens(self, replica: int, block_hashes: list[bytes]) -> int:
        cached = self._cached_blocks[replica]
        for index, block_hash in enumerate(block_hashes):
            if block_hash not in cached:
                return index * self._block_size
        return len(block_hashes) * self._block_size

    def _send_output(
        self, request_id: int, load: int, send: Callable[[EngineOutput], None], output: EngineOutput
    ) -> None:
        if output.finished:
            with self._lock:
                replica = self._replica_of.pop(request_id)
                self._loads[replica] -= load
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
                self._cached_blocks = [LRUCache(self._num_blocks) for _ in self._replicas]
        return waits.close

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
