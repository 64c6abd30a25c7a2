"""Decides which tokens each step computes. It plans with integers, and knows no model.

There are no prefill and decode phases: a sequence has tokens, some are computed, and a step computes more of them.
"""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from autodeploy.engine.block_pool import BlockPool


@dataclass(eq=False, slots=True)
class Sequence:
    token_ids: list[int]  # The prompt, then what was generated.
    max_length: int
    logits_from: int  # Logits are still wanted for this position and all later ones.
    salt: bytes = b""  # All that shapes the keys and values, besides the tokens and the marks.
    extra_hash_keys: dict[int, bytes] = field(
        default_factory=dict
    )  # What shapes them from a position on, such as an image.
    spans: list[range] = field(default_factory=list)  # The tokens of each see one another, so they share a step.
    draft: list[int] = field(default_factory=list)  # Guesses at the next tokens, checked in the step that follows.
    num_pending: int = 0  # Tokens that a step in flight is sampling.
    num_computed: int = 0  # Tokens whose keys and values are written, or will be by a step in flight.
    num_cached: int | None = None  # Tokens that the prefix cache held at first admission.
    num_published: int = 0  # Blocks.
    num_dropped: int = (
        0  # Leading blocks that have left the window. Their entries in `block_table` only keep the place.
    )
    state_slot: int = 0  # Its own while it runs.
    block_table: "array[int]" = field(
        default_factory=lambda: array("i")
    )  # Every step copies them, which an array makes quick.
    keys: list[bytes] = field(default_factory=list)  # Of its full blocks, as far as they were needed.

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + self.num_pending

    def can_start(self, position: int) -> bool:
        """Whether all is at hand that its tokens from here on need."""
        return True

    def span_across(self, position: int) -> range | None:
        return next((span for span in self.spans if span.start < position < span.stop), None)

    def block_hash(self, block_id: int, block_size: int) -> bytes:
        """A digest of the salt and of all tokens and marks up to the end of the block."""
        keys = self.keys
        while len(keys) <= block_id:
            start = len(keys) * block_size
            stop = (len(keys) + 1) * block_size
            tokens = array("i", self.token_ids[start:stop])
            marks = b"".join(b"%d:%s" % (at, mark) for at, mark in self.extra_hash_keys.items() if start <= at < stop)
            before = keys[-1] if keys else hashlib.blake2b(self.salt, digest_size=16, person=b"salt").digest()
            keys.append(hashlib.blake2b(before + tokens.tobytes() + marks, digest_size=16).digest())
        return keys[block_id]


S = TypeVar("S", bound=Sequence)


@dataclass(slots=True)
class Chunk(Generic[S]):
    """Positions start..stop of a sequence. The last `num_logits` of them get logits."""

    sequence: S
    start: int
    stop: int
    num_logits: int
    num_sampled: int  # The last of those rows give new tokens: one, and one more for each token of the draft.


@dataclass(frozen=True)
class Budget:
    """For one step. A span that is begun is finished, which may take up to its length in further tokens and rows."""

    tokens: int
    sequences: int
    logit_rows: int


class Scheduler(Generic[S]):
    """First come, first served. When blocks run out, the youngest sequence gives up its own and is computed again."""

    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        budget: Budget,
        reuse: bool = True,
        chunked: bool = True,
        window: int | None = None,
        spare_ratio: float = 0.0,
    ) -> None:
        """With `window`, no layer looks at more than that many tokens, so the blocks before them are given back.

        `spare_ratio` of the blocks are kept for the running sequences to grow into.
        """
        self.pool = pool
        self.block_size = block_size
        self.budget = budget
        self.reuse = reuse
        self.chunked = chunked
        self.window = window
        self.num_spare = round(spare_ratio * pool.num_blocks)
        self._free_slots = list(reversed(range(budget.sequences)))  # The last to be freed is used first.
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.running: dict[S, None] = {}
        self.stalled: tuple[S, int] | None = None  # The oldest that the last step found unable to start, and where.
        self.num_preempted = self.num_reused_blocks = self.num_missed_blocks = 0

    def add(self, sequence: S) -> None:
        assert len(sequence.token_ids) < sequence.max_length <= self.pool.num_blocks * self.block_size
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        self.waiting.pop(sequence, None)
        if sequence in self.running:
            del self.running[sequence]
            self._free_slots.append(sequence.state_slot)
        self.pool.release(sequence.block_table[sequence.num_dropped :])
        sequence.block_table = array("i")
        sequence.num_computed = sequence.num_published = sequence.num_dropped = 0
        sequence.draft = []

    def schedule(self) -> list[Chunk[S]]:
        """The next step. The step before it may still be in flight."""
        chunks: list[Chunk[S]] = []
        tokens = self.budget.tokens
        rows = self.budget.logit_rows
        num_preempted = self.num_preempted
        running = iter(list(self.running))
        self.stalled = None
        while tokens > 0 and rows > 0:
            sequence = next(running, None)
            if sequence is None:
                # After a preemption there is no room, and the victim may still be waiting for its token.
                if num_preempted < self.num_preempted or (sequence := self._admit(tokens)) is None:
                    break
            elif chunk := self._plain_decode(sequence):
                chunks.append(chunk)
                tokens = tokens - 1
                rows = rows - 1
                continue
            elif sequence not in self.running or sequence.num_tokens == sequence.max_length or not self._grow(sequence):
                continue
            chunks.append(chunk := self._advance(sequence, tokens, rows))
            tokens = tokens - (chunk.stop - chunk.start)
            rows = rows - chunk.num_logits
        return chunks

    def _plain_decode(self, sequence: S) -> Chunk[S] | None:
        """The common case of `_grow` and `_advance`, done quickly: one token that neither starts nor ends a block."""
        start = sequence.num_computed
        size = self.block_size
        stop = len(sequence.token_ids) + sequence.num_pending
        if stop != start + 1 or stop % size < 2 or stop == sequence.max_length or sequence.draft:
            return None
        if self.window and (stop - self.window) // size > sequence.num_dropped:
            return None
        if self.reuse and sequence.num_published < start // size:
            return None
        sequence.num_pending += 1
        sequence.num_computed = sequence.logits_from = stop
        return Chunk(sequence, start, stop, 1, 1)

    def confirm(self, sequence: S) -> None:
        """A step sampled the first token of the draft, so its next row holds too. A `commit` must still follow."""
        sequence.token_ids.append(sequence.draft.pop(0))

    def commit(self, sequence: S, token_ids: list[int]) -> None:
        """Takes what a step sampled: the accepted part of the draft, and one token more. The rest is taken back."""
        sequence.token_ids += token_ids
        sequence.num_pending -= 1
        if sequence.draft:
            sequence.logits_from = sequence.num_tokens - 1
            sequence.num_computed = min(sequence.num_computed, sequence.logits_from)
            sequence.draft = []

    def _blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _grow(self, sequence: S) -> bool:
        """Finds room for the sequence's next token, unless that takes its own preemption."""
        if self.window:
            self._drop_blocks(sequence, (sequence.num_computed - self.window + 1) // self.block_size)
        while (missing := self._blocks_for(sequence.num_tokens) - len(sequence.block_table)) > 0:
            if (block_table := self.pool.allocate([], missing)) is not None:
                sequence.block_table.extend(block_table)
                break
            victim = next(reversed(self.running))
            self.remove(victim)
            self.waiting[victim] = None
            self.waiting.move_to_end(victim, last=False)
            self.num_preempted += 1
            if victim is sequence:
                return False
        return True

    def _drop_blocks(self, sequence: S, count: int) -> None:
        count = min(count, sequence.num_published) if self.reuse else count
        if count > sequence.num_dropped:
            self.pool.release(sequence.block_table[sequence.num_dropped : count])
            sequence.num_dropped = count

    def _first_able(self) -> S | None:
        """Sequences that wait for their images are overtaken, a batch of them at the most."""
        for sequence in islice(self.waiting, self.budget.sequences + 1):
            if sequence.can_start(0) or sequence.can_start(
                start := len(self._cached_blocks(sequence)) * self.block_size
            ):
                return sequence
            self.stalled = self.stalled or (sequence, start)
        return None

    def _cached_blocks(self, sequence: S) -> list[int]:
        # Logits are not cached, so the positions that need them are computed even if their block is there.
        reusable = sequence.logits_from // self.block_size if self.reuse else 0
        block_table = list[int]()
        while (
            len(block_table) < reusable
            and (block_id := self.pool.get_cached_block(sequence.block_hash(len(block_table), self.block_size)))
            is not None
        ):
            block_table.append(block_id)
        while span := sequence.span_across(len(block_table) * self.block_size):
            del block_table[span.start // self.block_size :]
        return block_table

    def _admit(self, tokens: int) -> S | None:
        """Starts the oldest waiting sequence, if all of its tokens have room."""
        sequence = self._first_able()
        if sequence is None or len(self.running) >= self.budget.sequences:
            return None
        shared = self._cached_blocks(sequence)
        num_cached = len(shared) * self.block_size
        if not self.chunked and tokens < sequence.num_tokens - num_cached <= self.budget.tokens:
            return None
        missing = self._blocks_for(sequence.num_tokens) - len(shared)
        if self._needs_spare_blocks(shared, missing) or (block_table := self.pool.allocate(shared, missing)) is None:
            return None
        sequence.block_table = array("i", block_table)
        sequence.num_computed = num_cached
        sequence.num_published = len(shared)
        if sequence.num_cached is None:
            sequence.num_cached = num_cached
        sequence.state_slot = self._free_slots.pop()
        self.num_reused_blocks += len(shared)
        self.num_missed_blocks += len(block_table) - len(shared)
        self.running[sequence] = self.waiting.pop(sequence)
        return sequence

    def _needs_spare_blocks(self, shared: list[int], missing: int) -> bool:
        """While nothing runs no block is spare, or a long prompt would wait for ever."""
        if not (self.num_spare and self.running):
            return False
        held = self.pool.allocate(shared, 0) or []  # Those that nobody holds have counted as free.
        left = self.pool.num_free - missing
        self.pool.release(held)
        return left < self.num_spare

    def _advance(self, sequence: S, tokens: int, rows: int) -> Chunk[S]:
        start = sequence.num_computed
        first_logit = max(start, sequence.logits_from)
        limit = min(start + tokens, first_logit + rows)
        # A chunk ends with a span that it starts with, so that a prompt stays apart from its answer when it is redone.
        if sequence.spans and (span := sequence.span_across(start + 1) or sequence.span_across(limit)):
            limit = span.stop
        stop = min(limit, sequence.num_tokens)
        num_sampled = 0
        if stop == sequence.num_tokens:
            if sequence.draft:
                self._fit_draft(sequence, min(limit, sequence.max_length - 1) - stop)
            stop = stop + len(sequence.draft)
            num_sampled = 1 + len(sequence.draft)
            sequence.num_pending += 1
        sequence.num_computed, sequence.logits_from = stop, max(sequence.logits_from, stop)
        # A layer writes the whole step's keys before it attends, so a block can be shared in the step that fills it.
        while self.reuse and (sequence.num_published + 1) * self.block_size <= min(stop, len(sequence.token_ids)):
            block_id = sequence.num_published
            self.pool.cache_full_block(sequence.block_table[block_id], sequence.block_hash(block_id, self.block_size))
            sequence.num_published += 1
        return Chunk(sequence, start, stop, max(0, stop - first_logit), num_sampled)

    def _fit_draft(self, sequence: S, room: int) -> None:
        """Cuts the draft to the budget and to the free blocks. A guess is never worth a preemption."""
        assert not sequence.num_pending
        del sequence.draft[room:]
        missing = self._blocks_for(sequence.num_tokens + len(sequence.draft)) - len(sequence.block_table)
        sequence.block_table.extend(self.pool.allocate([], max(0, min(missing, self.pool.num_free))) or [])
        del sequence.draft[len(sequence.block_table) * self.block_size - sequence.num_tokens :]
