"""The input of one forward pass, as plain data."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


def future_token_id(row: int) -> int:
    """Returns the id that stands for a token which is sampled but still on the device, by its row in that tensor.

    Such ids are negative. They let the host prepare work that uses a token before it knows the token.
    """
    return -1 - row


def future_token_ids(num_rows: int) -> range:
    """Returns `future_token_id` for each of the first `num_rows` rows."""
    return range(-1, -1 - num_rows, -1)


def resolve_future_tokens(token_ids: Iterable[int], sampled: Sequence[int]) -> list[int]:
    """Returns the ids with each future token id replaced by its token in `sampled`."""
    return [token if token >= 0 else sampled[-1 - token] for token in token_ids]


def _repeat_for_axes(positions: Sequence[int], axes: int) -> list[int]:
    return [position for position in positions for _ in range(axes)]


def _ints() -> array[int]:
    return array("i")


class StateRoute(NamedTuple):
    """The slots that a sequence's recurrent state passes through in one step, on the way to its own state slot.

    No other sequence of the step may write `source`, or use `middle`.
    """

    source: int  # Holds the state before the step.
    middle: int  # Gets the state before the tail. Without a tail, it must be the sequence's own slot.
    tail_length: int  # So many of its last tokens, but never all. A GPU scans them one by one.


ROUTE_WIDTH = len(StateRoute._fields)


@dataclass
class StepInput:
    """Chunks of several sequences, packed into one row of tokens."""

    block_size: int
    # One entry per token. A negative id is the `future_token_id` of a token that the step before sampled.
    token_ids: array[int] = field(default_factory=_ints)
    positions: array[int] = field(default_factory=_ints)  # [token][axis], where a model has several axes.
    # Which text of a pair a token belongs to, as in BERT. It may end early or be empty, and the rest are then 0.
    token_types: array[int] = field(default_factory=_ints)
    slots: array[int] = field(default_factory=_ints)  # block * block_size + offset: where its key and value go.
    adapter_slots: array[int] = field(default_factory=_ints)  # 0 is the model without an adapter.
    # A token's horizon is the last position that it attends to: its own if it is causal, and the end of its span if
    # that is bidirectional, as in some images. This is empty if all tokens are causal.
    horizons: array[int] = field(default_factory=_ints)
    # One entry per sequence. Its tokens are query_starts[i]:query_starts[i + 1], and they end its context.
    query_starts: array[int] = field(default_factory=lambda: array("i", [0]))
    context_lengths: array[int] = field(default_factory=_ints)
    state_slots: array[int] = field(default_factory=_ints)  # Its recurrent state, which position 0 starts afresh.
    # [sequence][field of `StateRoute`]. It may be empty if every state stays in its slot.
    state_routes: array[int] = field(default_factory=_ints)
    block_table_starts: array[int] = field(default_factory=_ints)  # Where its blocks begin in `block_table`.
    block_table: array[int] = field(default_factory=_ints)
    # With `LayerGroups`: [entry of `block_table`][group]. These pages take the place of the blocks and of `slots`.
    pages: array[int] = field(default_factory=_ints)
    logit_rows: array[int] = field(default_factory=_ints)  # The tokens whose logits are wanted.
    wants_hidden: bool = False  # Those rows are to hold what goes into the output head, in place of logits.
    # Rows of `embeddings` take the place of these tokens' own embeddings.
    embedding_rows: array[int] = field(default_factory=_ints)
    embeddings: Tensor | None = None
    hidden_states: Tensor | None = None  # A row for each token, for a plan that takes them, as a draft head does.
    # In transformers mode: further arguments of the module, such as pixels, by the sequence's index in this step.
    module_inputs: dict[int, dict[str, Tensor]] = field(default_factory=dict)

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
        """Appends a chunk of one sequence.

        Args:
            token_ids: The chunk's tokens.
            start: The position of the first of them in the sequence.
            block_table: The sequence's blocks in the KV cache.
            num_logits: The last so many tokens get logits.
            axes: Position ids for each token.
            state_slot: Where the sequence's recurrent state is.
            adapter_slot: Where its LoRA adapter is, or 0.
        """
        block_size = self.block_size
        stop = start + len(token_ids)
        positions = range(start, stop)
        self.token_ids.extend(token_ids)
        self.positions.extend(positions if axes == 1 else _repeat_for_axes(positions, axes))
        for index in range(start // block_size, -(-stop // block_size)):
            first = max(start, index * block_size)
            end = min(stop, (index + 1) * block_size)
            shift = (block_table[index] - index) * block_size  # From a position to its slot.
            self.slots.extend(range(first + shift, end + shift))
        self.adapter_slots.extend(array("i", [adapter_slot]) * len(positions))
        if self.horizons:
            self.horizons.extend(positions)
        self.query_starts.append(len(self.token_ids))
        self.context_lengths.append(stop)
        self.state_slots.append(state_slot)
        self.block_table_starts.append(len(self.block_table))
        self.block_table.extend(block_table)
        self.logit_rows.extend(range(len(self.token_ids) - num_logits, len(self.token_ids)))

    def add_decodes(
        self,
        token_ids: list[int],
        positions: list[int],
        block_tables: Sequence[array[int]],
        axes: int,
        state_slots: list[int],
        adapter_slots: list[int],
    ) -> None:
        """Appends many sequences at once, each with one token whose logits are wanted.

        The arguments are those of `add`, with an entry for each sequence.
        """
        size = self.block_size
        first = len(self.token_ids)
        self.token_ids.fromlist(token_ids)
        self.positions.fromlist(positions if axes == 1 else _repeat_for_axes(positions, axes))
        pairs = zip(block_tables, positions, strict=True)
        self.slots.fromlist([table[position // size] * size + position % size for table, position in pairs])
        self.adapter_slots.fromlist(adapter_slots)
        if self.horizons:
            self.horizons.fromlist(positions)
        rows = array("i", list(range(first, len(self.token_ids) + 1)))
        self.query_starts += rows[1:]
        self.context_lengths.fromlist([position + 1 for position in positions])
        self.state_slots.fromlist(state_slots)
        table_starts = accumulate(map(len, block_tables[:-1]), initial=len(self.block_table))
        self.block_table_starts.fromlist(list(table_starts))
        self.block_table.frombytes(b"".join(block_tables))
        self.logit_rows += rows[:-1]

    @property
    def used_state_slots(self) -> array[int]:
        """All the slots that it reads or writes, with repetitions."""
        return self.state_slots + self.state_routes[0::ROUTE_WIDTH] + self.state_routes[1::ROUTE_WIDTH]

    def fill_state_routes(self) -> None:
        """Gives the last sequences, which have no route yet, one that stays in their own slot."""
        for slot in self.state_slots[len(self.state_routes) // ROUTE_WIDTH :]:
            self.state_routes.extend((slot, slot, 0))

    def set_positions(self, positions: Sequence[int]) -> None:
        """Gives the tokens that were added last other positions, [token][axis]. Their slots stay."""
        self.positions[-len(positions) :] = array("i", positions)

    def set_token_types(self, token_types: Sequence[int]) -> None:
        """Gives the tokens that were added last their types."""
        num_skipped = len(self.token_ids) - len(token_types) - len(self.token_types)
        self.token_types.extend([0] * num_skipped)
        self.token_types.extend(token_types)

    def make_bidirectional(self) -> None:
        """Lets the tokens that were added last attend to one another."""
        rows = range(self.query_starts[-2], self.query_starts[-1])
        self.set_horizon(rows, self.context_lengths[-1] - 1)

    def set_horizon(self, rows: range, horizon: int) -> None:
        """Lets these of the step's tokens attend to their sequence up to the position `horizon`."""
        if not self.horizons:  # So far all were causal.
            for (start, stop), length in zip(pairwise(self.query_starts), self.context_lengths, strict=True):
                self.horizons.extend(range(length - (stop - start), length))
        self.horizons[rows.start : rows.stop] = array("i", [horizon] * len(rows))
