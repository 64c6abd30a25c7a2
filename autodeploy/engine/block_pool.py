"""Which blocks of the KV cache are in use, and which hold a prefix that a later request may want."""

from collections import OrderedDict
from collections.abc import Sequence


class BlockPool:
    """Untouched blocks are handed out last but one, lowest first, so that memory is committed only as it is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._owners: list[int] = []  # How many sequences hold each block that was ever handed out.
        self._blank: list[int] = []  # Free, with nothing worth keeping.
        self._idle: OrderedDict[int, None] = OrderedDict()  # Free, but holding a prefix. Least recently used first.
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._owners) + len(self._blank) + len(self._idle)

    def get_cached_block(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def allocate(self, shared: list[int], count: int) -> list[int] | None:
        """The shared blocks and `count` new ones, or None if there are too few."""
        if count + sum(block_id in self._idle for block_id in shared) > self.num_free:
            return None
        for block_id in shared:
            self._idle.pop(block_id, None)
        block_table = shared + [self._new_block() for _ in range(count)]
        for block_id in block_table:
            self._owners[block_id] += 1
        return block_table

    def _new_block(self) -> int:
        if self._blank:
            return self._blank.pop()
        if len(self._owners) < self.num_blocks:
            self._owners.append(0)
            return len(self._owners) - 1
        block_id, _ = self._idle.popitem(last=False)
        del self._block_of[self._key_of.pop(block_id)]
        return block_id

    def cache_full_block(self, block_id: int, key: bytes) -> None:
        """Offers a full block to other sequences. `key` covers all that shaped its content."""
        if key not in self._block_of:
            self._block_of[key], self._key_of[block_id] = block_id, key

    def release(self, block_table: Sequence[int]) -> None:
        for block_id in reversed(block_table):  # A prefix is evicted from its end.
            assert self._owners[block_id] > 0
            self._owners[block_id] -= 1
            if self._owners[block_id]:
                continue
            if block_id in self._key_of:
                self._idle[block_id] = None
            else:
                self._blank.append(block_id)
