"""The pages of the windowed layers, in a model that also has full ones."""

from array import array

from autodeploy.engine.block_pool import BlockPool
from autodeploy.engine.sequence import Sequence


class WindowedPages:
    """Gives a sequence pages for its windowed `LayerGroups`, only from its window to the end of its next chunk.

    The pool's ids are pages then. A sequence's `block_table` has those of the full layers, and its `pages` those of all
    groups, as [block][group]. The windowed ones outside `windowed_blocks` only keep the place.

    Args:
        pool: The pages of the KV cache.
        block_size: Tokens in a block.
        num_groups: The groups of layers, with that of the full ones.
        window: No windowed layer attends to more tokens than this.
    """

    def __init__(self, pool: BlockPool, block_size: int, num_groups: int, window: int) -> None:
        self._pool = pool
        self._block_size = block_size
        self._num_groups = num_groups
        self._suffixes = [bytes([group]) for group in range(1, num_groups)]  # They make a block's hash a page's.
        self.window = window

    def count_usable_blocks(self, sequence: Sequence, num_blocks: int) -> int:
        """Returns how many of a sequence's first `num_blocks` it can skip: the window before them must be cached."""
        index = num_blocks
        while index > self._first_visible_block(num_blocks * self._block_size):
            index -= 1
            if None in self._look_up(sequence, index):
                num_blocks = index
                while span := sequence.span_across(num_blocks * self._block_size):
                    num_blocks = span.start // self._block_size
                index = num_blocks
        return num_blocks

    def cached_pages(self, sequence: Sequence, num_blocks: int) -> list[int]:
        """Returns the windowed pages that a sequence reads if it skips so many blocks, which must be usable."""
        blocks = range(self._first_visible_block(num_blocks * self._block_size), num_blocks)
        return [page for index in blocks for page in self._look_up(sequence, index) if page is not None]

    def count_pages(self, num_blocks: int) -> int:
        """Returns the windowed pages of so many blocks."""
        return max(0, num_blocks) * len(self._suffixes)

    def start(self, sequence: Sequence, pages: list[int]) -> None:
        """Gives a sequence that has just been admitted its cached pages, followed by new ones."""
        first = self._first_visible_block(sequence.num_computed_tokens)
        sequence.windowed_blocks = range(first, first)
        self.extend(sequence, pages)

    def extend(self, sequence: Sequence, pages: list[int]) -> None:
        """Gives a sequence the windowed pages of its next blocks. Its `block_table` must have those blocks."""
        num_groups = self._num_groups
        for page in sequence.block_table[len(sequence.pages) // num_groups :]:
            sequence.pages.extend([page] * num_groups)
        index = sequence.windowed_blocks.stop
        for first in range(0, len(pages), num_groups - 1):
            sequence.pages[self._entries_of(index)] = array("i", pages[first : first + num_groups - 1])
            index += 1
        sequence.windowed_blocks = range(sequence.windowed_blocks.start, index)

    def cache_full_block(self, sequence: Sequence, index: int) -> None:
        """Offers the windowed pages of a block to the prefix cache."""
        block_hash = sequence.block_hash(index, self._block_size)
        for page, suffix in zip(sequence.pages[self._entries_of(index)], self._suffixes, strict=True):
            self._pool.cache_full_block(page, block_hash + suffix)

    def drop_behind_window(self, sequence: Sequence, max_blocks: int) -> None:
        """Frees the pages that a sequence will not read again, among those of its first `max_blocks`."""
        stop = min(self._first_visible_block(sequence.num_computed_tokens), max_blocks)
        blocks = sequence.windowed_blocks
        if stop > blocks.start:
            self._release(sequence, range(blocks.start, stop))
            sequence.windowed_blocks = range(stop, blocks.stop)

    def remove(self, sequence: Sequence) -> None:
        """Frees all windowed pages of a sequence."""
        self._release(sequence, sequence.windowed_blocks)
        sequence.windowed_blocks = range(0)
        sequence.pages = array("i")

    def _release(self, sequence: Sequence, blocks: range) -> None:
        self._pool.release([page for index in blocks for page in sequence.pages[self._entries_of(index)]])

    def _look_up(self, sequence: Sequence, index: int) -> list[int | None]:
        block_hash = sequence.block_hash(index, self._block_size)
        return [self._pool.get_cached_block(block_hash + suffix) for suffix in self._suffixes]

    def _entries_of(self, index: int) -> slice:
        return slice(index * self._num_groups + 1, (index + 1) * self._num_groups)

    def _first_visible_block(self, position: int) -> int:
        return max(0, position - self.window + 1) // self._block_size
