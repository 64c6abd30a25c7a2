"""The input of one forward pass, as plain data."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch


def _ints() -> "array[int]":
    return array("i")


@dataclass
class StepInput:
    """Pieces of several sequences, packed into one row of tokens."""

    block_size: int
    # One entry per token. The id -1 - i stands for the i-th token that the step before sampled.
    token_ids: "array[int]" = field(default_factory=_ints)
    positions: "array[int]" = field(default_factory=_ints)  # [token][axis], where a model has several axes.
    slots: "array[int]" = field(default_factory=_ints)  # block * block_size + offset: where its key and value go.
    adapter_slots: "array[int]" = field(default_factory=_ints)  # 0 is the model without an adapter.
    # The last position that it sees, which may lie ahead of it inside an image. Empty where all tokens are causal.
    horizons: "array[int]" = field(default_factory=_ints)
    # One entry per sequence. Its tokens are query_starts[i]:query_starts[i + 1], and they end its context.
    query_starts: "array[int]" = field(default_factory=lambda: array("i", [0]))
    context_lengths: "array[int]" = field(default_factory=_ints)
    state_slots: "array[int]" = field(default_factory=_ints)  # Its recurrent state, which position 0 starts afresh.
    block_table_starts: "array[int]" = field(default_factory=_ints)  # Where its blocks begin in `block_table`.
    block_table: "array[int]" = field(default_factory=_ints)
    logit_rows: "array[int]" = field(default_factory=_ints)  # The tokens whose logits are wanted.
    wants_hidden: bool = False  # Those rows are to hold what goes into the output head, in place of logits.
    # Rows of `embeddings` take the place of these tokens' own embeddings.
    embedding_rows: "array[int]" = field(default_factory=_ints)
    embeddings: torch.Tensor | None = None
    # In transformers mode: further arguments of the module, such as pixels, by the sequence's index in this step.
    module_inputs: dict[int, dict[str, torch.Tensor]] = field(default_factory=dict)

    def add(
        self,
        token_ids: Sequence[int],
        start: int,
        block_table: Sequence[int],
        num_logits: int,
        axes: int = 1,
        state_slot: int = 0,
        adapter_slot: int = 0,
    ) -> None:
        """Appends a sequence's tokens from position `start` on, and asks for the logits of the last `num_logits`."""
        size = self.block_size
        positions = range(start, start + len(token_ids))
        self.token_ids.extend(token_ids)
        self.positions.extend(positions if axes == 1 else [position for position in positions for _ in range(axes)])
        for block_id in range(start // size, -(-positions.stop // size)):
            shift = (block_table[block_id] - block_id) * size
            self.slots.extend(
                range(shift + max(start, block_id * size), shift + min(positions.stop, (block_id + 1) * size))
            )
        self.adapter_slots.extend(array("i", [adapter_slot]) * len(positions))
        if self.horizons:
            self.horizons.extend(positions)
        self.query_starts.append(len(self.token_ids))
        self.context_lengths.append(positions.stop)
        self.state_slots.append(state_slot)
        self.block_table_starts.append(len(self.block_table))
        self.block_table.extend(block_table)
        self.logit_rows.extend(range(len(self.token_ids) - num_logits, len(self.token_ids)))

    def add_decodes(
        self,
        token_ids: list[int],
        positions: list[int],
        block_table: "Sequence[array[int]]",
        axes: int,
        state_slots: list[int],
        adapter_slots: list[int],
    ) -> None:
        """As `add` for many sequences, each with one token whose logits are wanted."""
        size = self.block_size
        first = len(self.token_ids)
        self.token_ids.fromlist(token_ids)
        self.positions.fromlist(positions if axes == 1 else [position for position in positions for _ in range(axes)])
        self.slots.fromlist(
            [own[at // size] * size + at % size for own, at in zip(block_table, positions, strict=True)]
        )
        self.adapter_slots.fromlist(adapter_slots)
        if self.horizons:
            self.horizons.fromlist(positions)
        rows = list(range(first, len(self.token_ids) + 1))
        self.query_starts.fromlist(rows[1:])
        self.context_lengths.fromlist([position + 1 for position in positions])
        self.state_slots.fromlist(state_slots)
        self.block_table_starts.fromlist(list(accumulate(map(len, block_table[:-1]), initial=len(self.block_table))))
        self.block_table.frombytes(b"".join(block_table))
        self.logit_rows.fromlist(rows[:-1])

    def set_positions(self, positions: Sequence[int]) -> None:
        """Gives the tokens that were added last other positions, [token][axis]. Their slots stay."""
        self.positions[-len(positions) :] = array("i", positions)

    def make_bidirectional(self) -> None:
        """Lets the tokens that were added last see one another."""
        self.set_horizon(range(*self.query_starts[-2:]), self.context_lengths[-1] - 1)

    def set_horizon(self, rows: range, horizon: int) -> None:
        """Lets these of the step's tokens see their sequence up to the position `horizon`."""
        if not self.horizons:
            for (start, stop), length in zip(pairwise(self.query_starts), self.context_lengths, strict=True):
                self.horizons.extend(range(length - (stop - start), length))
        self.horizons[rows.start : rows.stop] = array("i", [horizon] * len(rows))
