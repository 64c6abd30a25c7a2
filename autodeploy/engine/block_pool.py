"""Which blocks of the KV cache are in use, and which hold a prefix that a later request may want."""

from collections import OrderedDict
from collections.abc import Callable, Sequence


class BlockPool:
    """The allocator of the KV cache's blocks, and the index of the prefix cache.

    It hands out blank blocks first, then blocks that were never used, and last it evicts cached ones. Unused blocks go
    lowest first, so that memory is committed only as it is needed.

    Attributes:
        on_evicted: Is called with the hash of each block that leaves the prefix cache.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.on_evicted: Callable[[bytes], None] = lambda block_hash: None
        self._ref_counts: list[int] = []  # How many sequences hold each block that was ever handed out.
        self._blank: list[int] = []  # Free, with nothing worth keeping.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Free, but cached. Least recently used first.
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._ref_counts) + len(self._blank) + len(self._evictable)

    def get_cached_block(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def allocate(self, cached_blocks: list[int], num_new: int) -> list[int] | None:
        """Takes a reference to some cached blocks and to `num_new` new ones.

        Returns:
            The ids of the cached blocks and then of the new ones. None if too few are free, and then nothing changes.
        """
        num_revived = sum(block_id in self._evictable for block_id in cached_blocks)
        if num_new + num_revived > self.num_free:
            return None
        for block_id in cached_blocks:
            self._evictable.pop(block_id, None)
        block_ids = cached_blocks + [self._new_block() for _ in range(num_new)]
        for block_id in block_ids:
            self._ref_counts[block_id] += 1
        return block_ids

    def _new_block(self) -> int:
        if self._blank:
            return self._blank.pop()
        if len(self._ref_counts) < self.num_blocks:
            self._ref_counts.append(0)
            return len(self._ref_counts) - 1
        block_id, _ = self._evictable.popitem(last=False)
        block_hash = self._hash_by_block.pop(block_id)
        del self._block_by_hash[block_hash]
        self.on_evicted(block_hash)
        return block_id

    def cache_full_block(self, block_id: int, block_hash: bytes) -> None:
        """Offers a full block to other sequences. The hash covers everything that shaped its content."""
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block_id
            self._hash_by_block[block_id] = block_hash

    def evict(self, block_hash: bytes) -> None:
        """Takes a block out of the prefix cache, if it is there. Once nobody holds it, it is blank."""
        block_id = self._block_by_hash.pop(block_hash, None)
        if block_id is None:
            return
        del self._hash_by_block[block_id]
        self.on_evicted(block_hash)
        if block_id in self._evictable:
            del self._evictable[block_id]
            self._blank.append(block_id)

    def evict_all(self) -> None:
        """Empties the prefix cache."""
        for block_hash in list(self._block_by_hash):
            self.evict(block_hash)

    def release(self, block_ids: Sequence[int]) -> None:
        """Drops one sequence's references. A cached block keeps its content until it is evicted."""
        for block_id in reversed(block_ids):  # A prefix is evicted from its end.
            assert self._ref_counts[block_id] > 0
            self._ref_counts[block_id] -= 1
            if self._ref_counts[block_id]:
                continue
            if block_id in self._hash_by_block:
                self._evictable[block_id] = None
            else:
                self._blank.append(block_id)
