"""Decides which slots hold the recurrent states: of running sequences, of cached prefixes, and to roll back to.

A state cannot be cut back as a KV cache can. So a sequence can start only at a block border whose state was kept, and
after a rejected draft it returns to its state before that draft and computes the accepted tokens again. Nothing is
copied: a step reads one slot and writes others, as each sequence's `StateRoute` says.
"""

from dataclasses import dataclass, field
from typing import Generic, NamedTuple

from autodeploy.core.step_input import StateRoute
from autodeploy.engine.block_pool import BlockPool
from autodeploy.engine.sequence import Chunk, S

_RESERVED_SLOTS = 2  # A sequence needs so many to start: its own, and the one that it starts from.
MIN_EXTRA_STATES = _RESERVED_SLOTS + 2  # Beyond a slot for each sequence.
# The next turn of a chat often lacks the last few tokens of this one, such as the opening of a reasoning block.
_MARGIN_TOKENS = 8
# A prompt's state is also cached this many blocks before its end, 4 times as many, and so on. So another question
# about the same document computes at most a few times what differs.
_NEAREST_INTERVAL_BLOCKS = 16
_MIN_SHARED_BLOCKS = 2  # Where two prompts part after fewer blocks, that is not worth a state.
_MAX_SKIPPED_BORDERS = 2  # Drafts may jump over so many borders in a row, at which no state is cached then.


class _Rollback(NamedTuple):
    """A state from before some draft tokens."""

    slot: int
    position: int


@dataclass(slots=True)
class _Progress:
    """What is known of a running sequence's states."""

    position: int  # The tokens that its state has taken in.
    source: int | None  # A cached state that its next chunk starts from. Its own slot holds nothing then.
    borders: list[int]  # Those in its prompt at which its state is yet to be cached, ascending.
    answer_start: int  # From here on, its state at the latest border is cached.
    draft_limit: int  # The next border at which a chunk must end.
    answer_hashes: list[bytes] = field(default_factory=list)  # Of the states that are cached in its answer.
    rollback: _Rollback | None = None
    has_rolled_back: bool = False  # Since its last chunk.


class StateCache(Generic[S]):
    """The scheduler's allocator of state slots for a recurrent model, and the index of its cached states.

    A cached state has the hash of the KV block at whose end it was taken. Unlike that block, it can be shared only from
    the step after the one that writes it.

    Args:
        num_slots: The program's slots. Those that no running sequence needs hold cached states.
        block_size: Tokens in a block.
        enable_reuse: Whether states are cached for other sequences.
        pending_are_drafts: Whether pending tokens may be taken back, as those of a draft model are.
    """

    def __init__(self, num_slots: int, block_size: int, enable_reuse: bool, pending_are_drafts: bool = False) -> None:
        self.pool = BlockPool(num_slots)
        self._block_size = block_size
        self._enable_reuse = enable_reuse
        self._pending_are_drafts = pending_are_drafts
        self._running: dict[S, _Progress] = {}
        self._expected: set[bytes] = set()  # The hashes of all running sequences' `borders`.
        self._read_slots: list[int] = []  # The cached states that the last step started from.
        self._written_slots: dict[int, bytes] = {}  # Those that it wrote, with their hashes.

    def count_usable_blocks(self, sequence: S, num_blocks: int) -> int:
        """Returns how many of a sequence's first `num_blocks` it can skip: as far as the last with a cached state."""
        while num_blocks and self.pool.get_cached_block(sequence.block_hashes[num_blocks - 1]) is None:
            num_blocks -= 1
        return num_blocks

    def is_awaiting(self, sequence: S) -> bool:
        """Whether the state for which `should_wait` has last held a sequence back is still to come."""
        return sequence.awaited_state in self._expected

    def should_wait(self, sequence: S, start: int) -> bool:
        """Whether a running prompt is about to cache a state that lets this one begin later than at `start`."""
        if not self._expected:
            return False
        last = min(sequence.logits_from, len(sequence.token_ids))
        for index in reversed(range(start // self._block_size, last // self._block_size)):
            block_hash = sequence.block_hash(index, self._block_size)
            if block_hash in self._expected:
                sequence.awaited_state = block_hash
                return True
        return False

    def admit(self, sequence: S, start: int, num_shared_tokens: int) -> bool:
        """Gives a sequence its slot, if one is free.

        Args:
            sequence: The sequence.
            start: Where it begins. Unless that is 0, its state there must be cached.
            num_shared_tokens: How far the KV cache has its tokens. Since two prompts part there, a third may.
        """
        source = self.pool.get_cached_block(self._hash_at(sequence, start)) if start else None
        slots = self.pool.allocate([] if source is None else [source], 1)
        if slots is None:
            return False
        sequence.state_slot = slots[-1]
        length = len(sequence.token_ids)
        borders = self._choose_borders(sequence, start, num_shared_tokens) if self._enable_reuse else []
        self._expected.update(self._hash_at(sequence, border) for border in borders)
        draft_limit = (length // self._block_size + _MAX_SKIPPED_BORDERS) * self._block_size
        self._running[sequence] = _Progress(start, source, borders, length, draft_limit)
        return True

    def _choose_borders(self, sequence: S, start: int, num_shared_tokens: int) -> list[int]:
        """Returns the borders in a new sequence's prompt at which its state is worth caching."""
        size = self._block_size
        last = (len(sequence.token_ids) - _MARGIN_TOKENS) // size * size
        borders = {last}
        if start + _MIN_SHARED_BLOCKS * size <= num_shared_tokens < last:
            borders.add(num_shared_tokens)
        distance = _NEAREST_INTERVAL_BLOCKS * size
        while last - distance >= start + _NEAREST_INTERVAL_BLOCKS * size:
            borders.add(last - distance)
            distance *= 4
        usable = sorted(border for border in borders if border > start and not sequence.span_across(border))
        return [border for border in usable if self._is_new(self._hash_at(sequence, border))]

    def remove(self, sequence: S) -> None:
        """Frees the slots of a running sequence. The states that it has cached stay."""
        progress = self._running.pop(sequence)
        self._pass_borders(sequence, progress, len(sequence.token_ids))
        self.pool.release([sequence.state_slot])
        if progress.source is not None:
            self.pool.release([progress.source])
        if progress.rollback:
            self.pool.release([progress.rollback.slot])

    def begin_step(self) -> list[S]:
        """Caches the states that the last step has left at borders, and rolls back those of rejected drafts.

        Returns:
            The sequences that have no state to roll back to. They must be computed again.
        """
        self.pool.release(self._read_slots)
        self._read_slots = []
        for slot, block_hash in self._written_slots.items():
            self.pool.cache_full_block(slot, block_hash)
            self.pool.release([slot])
            self._expected.discard(block_hash)
        self._written_slots = {}

        lost = []
        for sequence, progress in self._running.items():
            if progress.rollback:
                self._settle_draft(sequence, progress, progress.rollback)
            if sequence.num_computed_tokens < progress.position:
                lost.append(sequence)
            elif self._enable_reuse:
                self._cache_at_border(sequence, progress)
        return lost

    def _settle_draft(self, sequence: S, progress: _Progress, rollback: _Rollback) -> None:
        """Keeps one of the states before and after a draft, once that is verified."""
        if sequence.num_computed_tokens == progress.position:
            if progress.position > len(sequence.token_ids):  # A draft model is still proposing.
                return
            self.pool.release([rollback.slot])
        else:
            self.pool.release([sequence.state_slot])
            sequence.state_slot = rollback.slot
            sequence.num_computed_tokens = min(sequence.num_computed_tokens, rollback.position)
            progress.position = rollback.position
            progress.has_rolled_back = True
        progress.rollback = None

    def _cache_at_border(self, sequence: S, progress: _Progress) -> None:
        """Leaves a sequence's slot to the cache if its state is at a wanted border, and gives it another."""
        position = progress.position
        offset = position % self._block_size
        if offset:
            if offset >= _MARGIN_TOKENS and len(progress.answer_hashes) > 1:
                self.pool.evict(progress.answer_hashes.pop(0))
            return
        is_in_answer = position >= progress.answer_start
        if progress.source is not None or not (is_in_answer or position in progress.borders):
            return
        if self._pending_are_drafts and position >= len(sequence.token_ids):
            return
        self._pass_borders(sequence, progress, position)
        if is_in_answer:
            progress.draft_limit = position + (_MAX_SKIPPED_BORDERS + 1) * self._block_size
        block_hash = self._hash_at(sequence, position)
        slot = self._take_extra_slot() if self._is_new(block_hash) else None
        if slot is None:
            return
        self.pool.cache_full_block(sequence.state_slot, block_hash)
        progress.source = sequence.state_slot
        sequence.state_slot = slot
        if is_in_answer:
            progress.answer_hashes.append(block_hash)

    def has_rolled_back(self, sequence: S) -> bool:
        """Whether the tokens that a sequence has to compute are only the accepted part of a draft, and one more."""
        return self._running[sequence].has_rolled_back

    def chunk_stop(self, sequence: S, stop: int) -> int:
        """Returns where a chunk that could go to `stop` should end, for it to cache one state, before a short tail."""
        passed = [border for border in self._running[sequence].borders if border < stop]
        if passed and (len(passed) > 1 or stop - passed[0] > self._block_size + _MARGIN_TOKENS):
            return passed[0]
        return stop

    def has_reached_border(self, sequence: S) -> bool:
        """Whether a sequence's chunk in the step that is being formed has reached a border to cache its state at."""
        borders = self._running[sequence].borders
        return bool(borders) and borders[0] <= sequence.num_computed_tokens

    def reserve_for_draft(self, sequence: S) -> None:
        """Finds a slot for the state before a sequence's draft. It cuts the draft, to nothing if no slot is free."""
        progress = self._running[sequence]
        num_tokens = sequence.num_tokens
        if self._enable_reuse and num_tokens <= progress.draft_limit:
            del sequence.draft_token_ids[progress.draft_limit - num_tokens :]
        slot = self._take_extra_slot() if sequence.draft_token_ids else None
        if slot is None:
            sequence.draft_token_ids = []
        else:
            progress.rollback = _Rollback(slot, num_tokens)

    def route(self, chunks: list[Chunk[S]]) -> None:
        """Sets the `state_route` of each sequence in a step that is complete."""
        for chunk in chunks:
            sequence = chunk.sequence
            progress = self._running[sequence]
            source = sequence.state_slot
            if progress.source is not None:
                source = progress.source
                self._read_slots.append(source)
                progress.source = None
            elif self._pending_are_drafts and chunk.start == len(sequence.token_ids) and self.pool.num_free:
                progress.rollback = _Rollback(source, chunk.start)
                sequence.state_slot = self._take_slot()
            middle, tail_length = self._choose_middle(chunk, progress)
            sequence.state_route = StateRoute(source, middle, tail_length)
            progress.position = chunk.stop
            progress.has_rolled_back = False

    def _choose_middle(self, chunk: Chunk[S], progress: _Progress) -> tuple[int, int]:
        """Returns the `middle` and the `tail_length` of a chunk's route."""
        sequence = chunk.sequence
        passed = self._pass_borders(sequence, progress, chunk.stop - 1) if progress.borders else []
        if progress.rollback and sequence.draft_token_ids:
            return progress.rollback.slot, len(sequence.draft_token_ids)
        slot = self._take_extra_slot() if passed else None
        if slot is None:
            return sequence.state_slot, 0
        self._written_slots[slot] = self._hash_at(sequence, passed[-1])
        self._expected.add(self._written_slots[slot])
        return slot, chunk.stop - passed[-1]

    def _pass_borders(self, sequence: S, progress: _Progress, position: int) -> list[int]:
        """Takes the borders up to this position off a sequence's list, and returns them."""
        passed = [border for border in progress.borders if border <= position]
        del progress.borders[: len(passed)]
        self._expected.difference_update(self._hash_at(sequence, border) for border in passed)
        return passed

    def _take_extra_slot(self) -> int | None:
        """Returns a slot that a sequence can do without, unless that could keep a waiting one out."""
        return self._take_slot() if self.pool.num_free > _RESERVED_SLOTS else None

    def _take_slot(self) -> int:
        slots = self.pool.allocate([], 1)
        assert slots
        return slots[0]

    def _is_new(self, block_hash: bytes) -> bool:
        return block_hash not in self._expected and self.pool.get_cached_block(block_hash) is None

    def _hash_at(self, sequence: S, border: int) -> bytes:
        return sequence.block_hash(border // self._block_size - 1, self._block_size)
