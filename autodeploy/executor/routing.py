"""The cost rule by which a request is given to a replica. The local router and the one for Ray Serve share it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from cachetools import LRUCache

from autodeploy.engine.request import Request
from autodeploy.engine.sequence import Sequence

ReplicaId = TypeVar("ReplicaId", bound=Hashable)

_LIKELY_OUTPUT_TOKENS = 256  # Few outputs run to a limit that is higher.


@dataclass(frozen=True)
class Demand:
    """What a request asks of a replica."""

    num_tokens: int  # Of the prompt and the likely output.
    block_hashes: list[bytes]  # Of the prompt's blocks that a prefix cache could supply.

    @classmethod
    def of(cls, request: Request, block_size: int, num_blocks: int) -> Self:
        """Measures a request, for prefix caches that hold `num_blocks` blocks of `block_size` tokens."""
        prompt = request.prompt
        num_output_tokens = min(request.max_length - len(prompt), _LIKELY_OUTPUT_TOKENS)
        extra_hash_keys = request.mm_inputs.extra_hash_keys() if request.mm_inputs else {}
        sequence = Sequence(prompt, request.max_length, 0, request.salt, extra_hash_keys)
        num_prompt_blocks = min(num_blocks, (len(prompt) - 1) // block_size)
        block_hashes = [sequence.block_hash(index, block_size) for index in range(num_prompt_blocks)]
        return cls(len(prompt) + request.params.num_sequences * num_output_tokens, block_hashes)


class ReplicaCosts(Generic[ReplicaId]):
    """The load and the cached prefixes of each replica, as far as they follow from the requests that it was given.

    A request's cost on a replica is the number of tokens that the replica is already working on, plus those of the
    request that are not in its prefix cache. The caller must hold a lock if several threads use this.

    Args:
        block_size: The tokens in a block of the KV cache.
        num_blocks: The blocks that a replica's prefix cache holds.
    """

    def __init__(self, block_size: int, num_blocks: int) -> None:
        self._block_size = block_size
        self._loads = Counter[ReplicaId]()  # In tokens.
        self._cached_blocks: dict[ReplicaId, LRUCache[bytes, None]] = defaultdict(lambda: LRUCache(num_blocks))
        self._last_chosen: ReplicaId | None = None

    def cheapest(self, replicas: list[ReplicaId], demand: Demand) -> ReplicaId:
        """Returns the replica with the lowest cost. Equals take turns, so that all caches fill."""
        if self._last_chosen in replicas:
            first = replicas.index(self._last_chosen) + 1
            replicas = replicas[first:] + replicas[:first]
        return min(replicas, key=lambda replica: self._loads[replica] + self._new_tokens(replica, demand))

    def add(self, replica: ReplicaId, demand: Demand) -> int:
        """Records that a replica has got a request. Returns the load to `release` when the request ends."""
        load = self._new_tokens(replica, demand)
        self._loads[replica] += load
        self._last_chosen = replica
        cached = self._cached_blocks[replica]
        for block_hash in reversed(demand.block_hashes):  # As in the block pool, a prefix is evicted from its end.
            cached[block_hash] = None
        return load

    def release(self, replica: ReplicaId, load: int) -> None:
        self._loads[replica] -= load
        if not self._loads[replica]:
            del self._loads[replica]

    def keep_prefixes_of(self, replicas: Iterable[ReplicaId]) -> None:
        """Forgets what all other replicas have cached."""
        for replica in self._cached_blocks.keys() - replicas:
            del self._cached_blocks[replica]

    def _new_tokens(self, replica: ReplicaId, demand: Demand) -> int:
        cached = self._cached_blocks[replica]
        num_cached = 0
        for block_hash in demand.block_hashes:
            if block_hash not in cached:
                break
            num_cached += 1
        return demand.num_tokens - num_cached * self._block_size
