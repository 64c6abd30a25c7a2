"""How the layers of a model with both windowed and full attention share one KV cache."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy
from numpy.typing import NDArray

from autodeploy.core.step_input import StepInput

_MAX_GROUPS = 8  # Each has a block table, which costs the host time in every step.
MAX_UNUSED_SHARE = 0.15  # Of the cache, where the layers do not fill all groups, or differ in size.


@dataclass(frozen=True)
class LayerGroups:
    """A division of the layers into groups of one size. Group 0 has the full layers, and the others the windowed ones.

    A *page* holds a block's tokens for the layers of one group, and any page can serve any group. So the pages behind a
    window are free for every layer of every sequence. A cache of N blocks has N pages for each group.

    Attributes:
        of_layers: The group of each layer's cache.
        window: The longest window.
        step_tokens: No chunk is longer than this.
    """

    of_layers: list[int]
    window: int
    step_tokens: int

    @classmethod
    def choose(cls, windows: Sequence[int | None], step_tokens: int) -> Self | None:
        """Returns the groups for layers with these windows, or None if they are not mixed or do not divide well."""
        lengths = [window for window in windows if window]
        num_full = len(windows) - len(lengths)
        if not (num_full and lengths):
            return None

        def num_places(size: int) -> int:
            return size * (1 + -(-len(lengths) // size))

        smallest = max(num_full, -(-len(lengths) // (_MAX_GROUPS - 1)))
        size = min(range(smallest, smallest + 3), key=num_places)
        if len(windows) < (1 - MAX_UNUSED_SHARE) * num_places(size):
            return None
        windowed_groups = (1 + index // size for index in range(len(lengths)))
        return cls([next(windowed_groups) if window else 0 for window in windows], max(lengths), step_tokens)

    @property
    def count(self) -> int:
        return 1 + max(self.of_layers)

    @property
    def size(self) -> int:
        """The layers that a page has room for."""
        return max(map(self.of_layers.count, range(self.count)))

    def most_blocks(self, num_blocks: int, block_size: int) -> int:
        """Returns the blocks of the longest sequence that fits a cache of `num_blocks`."""
        # Both ends may lie within a block, and one block more may wait to be offered to the prefix cache.
        windowed_blocks = (self.window + self.step_tokens) // block_size + 3
        return max(num_blocks, num_blocks * self.count - windowed_blocks * (self.count - 1))

    def spread(self, step: StepInput) -> StepInput:
        """Returns a step as the kernels read it: its `slots`, `block_table_starts` and `block_table` group by group.

        The entries of its block table that `step.pages` does not cover are whole blocks, with a page in each group.
        """
        groups = numpy.arange(self.count, dtype=numpy.int32)[:, None]
        tables = _view(step.block_table) * self.count + groups
        pages = _view(step.pages).reshape(-1, self.count)
        tables[:, : len(pages)] = pages.T

        query_starts = _view(step.query_starts)
        table_starts = _view(step.block_table_starts)
        # Counted as if the block table were one sequence, a token's position lies so far after its row.
        shifts = table_starts * step.block_size + _view(step.context_lengths) - query_starts[1:]
        positions = shifts.repeat(query_starts[1:] - query_starts[:-1]) + numpy.arange(len(step.token_ids))
        entries, offsets = numpy.divmod(positions, step.block_size)
        return replace(
            step,
            slots=_flatten(tables[:, entries] * step.block_size + offsets),
            block_table_starts=_flatten(table_starts + groups * len(step.block_table)),
            block_table=_flatten(tables),
        )


def _view(values: "array[int]") -> NDArray[numpy.int32]:
    return numpy.frombuffer(values, numpy.int32)


def _flatten(values: NDArray[numpy.integer]) -> "array[int]":
    return array("i", values.astype(numpy.int32, copy=False).tobytes())
