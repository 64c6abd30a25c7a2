"""Decides which tokens each step computes. It plans with integers, and knows no model.

There are no prefill and decode phases: a sequence has tokens, some are computed, and a step computes more of them.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, islice
from operator import attrgetter
from typing import Generic

from autodeploy.engine.block_pool import BlockPool
from autodeploy.engine.sequence import Chunk, S
from autodeploy.engine.state_cache import StateCache
from autodeploy.engine.waiting_queue import WaitingQueue
from autodeploy.engine.windowed_pages import WindowedPages


@dataclass(frozen=True)
class Budget:
    """The most that one step may hold.

    A bidirectional span that is begun is finished, which may take up to its length in further tokens and rows.
    """

    tokens: int
    sequences: int
    logit_rows: int


class Step(Generic[S]):
    """The chunks of prompts that a step has so far, and what is left of its budget."""

    def __init__(self, tokens_left: int, rows_left: int) -> None:
        self.chunks: dict[S, Chunk[S]] = {}
        self.tokens_left = tokens_left
        self.rows_left = rows_left

    @property
    def has_room(self) -> bool:
        return self.tokens_left > 0 and self.rows_left > 0

    def can_extend(self, sequence: S) -> bool:
        """Whether a prompt can have more tokens in this step. Where there are spans, a chunk must end as it does."""
        chunk = self.chunks.get(sequence)
        return self.has_room and (chunk is None or not (chunk.num_sampled or sequence.spans))

    def add(self, chunk: Chunk[S]) -> None:
        """Takes a chunk from the budget. If its sequence has one already, the two are joined."""
        self.tokens_left -= chunk.stop - chunk.start
        self.rows_left -= chunk.num_logits
        earlier = self.chunks.setdefault(chunk.sequence, chunk)
        if earlier is not chunk:
            earlier.stop = chunk.stop
            earlier.num_logits += chunk.num_logits
            earlier.num_sampled = chunk.num_sampled


class Scheduler(Generic[S]):
    """Schedules the decodes, and then the prompts first come, first served, under one budget for each step.

    When blocks run out, the youngest sequence is preempted: it gives up its blocks and is computed again later.

    Args:
        pool: The blocks of the KV cache.
        block_size: Tokens in a block.
        budget: The limits of one step.
        enable_block_reuse: Whether sequences share the blocks of a common prefix.
        enable_chunked_prefill: Whether a prompt that fits in one step may be split over several.
        window: If no layer attends to more than so many tokens, the blocks before them are freed.
        spare_ratio: The share of the blocks that is kept for the running sequences to grow into.
        states: The state slots of a recurrent model, if it reuses prefixes or verifies drafts.
        windowed: The pages of the windowed layers, if there are full layers too.
    """

    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        budget: Budget,
        enable_block_reuse: bool = True,
        enable_chunked_prefill: bool = True,
        window: int | None = None,
        spare_ratio: float = 0.0,
        states: StateCache[S] | None = None,
        windowed: WindowedPages | None = None,
    ) -> None:
        self.pool = pool
        self.block_size = block_size
        self.budget = budget
        self.enable_block_reuse = enable_block_reuse
        self.enable_chunked_prefill = enable_chunked_prefill
        self.window = window
        self.num_spare_blocks = round(spare_ratio * pool.num_blocks)
        self.states = states
        self.windowed = windowed
        self._free_state_slots = list(reversed(range(budget.sequences)))  # Without `states`. The last goes first.
        self._arrivals = count()
        self.waiting = WaitingQueue[S]()
        self.running: dict[S, None] = {}  # An ordered set, in the order of admission.
        # A sequence that the last `schedule` found waiting for an image, and the position it would start at.
        self.stalled: tuple[S, int] | None = None
        # Is called with a sequence and the index of its block that the prefix cache has been offered.
        self.on_cached: Callable[[S, int], None] = lambda sequence, index: None
        self.num_preempted = 0
        self.num_reused_blocks = 0
        self.num_missed_blocks = 0

    @property
    def num_free_places(self) -> int:
        """How many more sequences may run."""
        return self.budget.sequences - len(self.running)

    def add(self, sequence: S, at_front: bool = False) -> None:
        """Queues a sequence, which must fit in the cache at its full length."""
        assert len(sequence.token_ids) < sequence.max_length <= self.pool.num_blocks * self.block_size
        if sequence not in self.waiting:
            sequence.arrival = next(self._arrivals)
            self._queue(sequence, at_front)

    def _queue(self, sequence: S, at_front: bool) -> None:
        sequence.update_rope()
        num_cached_tokens = len(self._cached_blocks(sequence)) * self.block_size
        self.waiting.add(sequence, sequence.num_tokens - num_cached_tokens, at_front)

    def remove(self, sequence: S) -> None:
        """Takes a sequence out, and frees its blocks and its state slot. Doing so twice is harmless."""
        self.waiting.discard(sequence)
        if sequence in self.running:
            del self.running[sequence]
            if self.states:
                self.states.remove(sequence)
            else:
                self._free_state_slots.append(sequence.state_slot)
        self.pool.release(sequence.block_table[sequence.num_dropped_blocks :])
        if self.windowed:
            self.windowed.remove(sequence)
        sequence.block_table = array("i")
        sequence.num_computed_tokens = 0
        sequence.num_hashed_blocks = 0
        sequence.num_dropped_blocks = 0
        sequence.draft_token_ids = []

    def suspend(self, sequence: S) -> None:
        """Takes out a sequence that will be added again, no sooner than after the next step."""
        if sequence.is_held:
            sequence.drop_held_token()
        self.remove(sequence)

    def copy_block_hashes(self, source: S, sequence: S) -> None:
        """Gives a new sequence the hashes of its blocks from `source`, which starts with the same prompt."""
        num_blocks = sequence.num_hashable_tokens // self.block_size
        if self.enable_block_reuse and num_blocks and source.rope_length == sequence.rope_length:
            source.block_hash(num_blocks - 1, self.block_size)
            sequence.block_hashes = source.block_hashes[:num_blocks]

    def reset_prefix_cache(self) -> None:
        """Forgets all cached blocks and states. No sequence may be running."""
        assert not self.running
        self.pool.evict_all()
        if self.states:
            self.states.begin_step()  # It enters the states that the last step has written.
            self.states.pool.evict_all()

    def schedule(self) -> list[Chunk[S]]:
        """Returns the chunks of the next step: of the sequences that decode first, and then of prompts.

        The step before it may still be in flight.
        """
        num_preempted_before = self.num_preempted
        if not self.states:
            return self._choose_chunks(num_preempted_before)
        for sequence in self.states.begin_step():
            self._preempt(sequence)
        chunks = self._choose_chunks(num_preempted_before)
        self.states.route(chunks)
        return chunks

    def _choose_chunks(self, num_preempted_before: int) -> list[Chunk[S]]:
        chunks: list[Chunk[S]] = []
        prefills: list[S] = []  # The running sequences with several tokens to compute.
        tokens_left = self.budget.tokens
        rows_left = self.budget.logit_rows
        self.stalled = None

        for sequence in list(self.running):
            if sequence.is_held:
                continue
            if tokens_left <= 0 or rows_left <= 0:
                break
            chunk = self._try_plain_decode(sequence)
            if chunk is None:
                if not self._prepare_to_continue(sequence):
                    continue
                has_several = sequence.num_tokens > sequence.num_computed_tokens + 1
                if has_several and not (self.states and self.states.has_rolled_back(sequence)):
                    prefills.append(sequence)
                    continue
                chunk = self._next_chunk(sequence, tokens_left, rows_left)
            chunks.append(chunk)
            tokens_left -= chunk.stop - chunk.start
            rows_left -= chunk.num_logits

        if not (prefills or self.waiting):
            return chunks
        prefills.sort(key=attrgetter("arrival"))
        step = Step[S](tokens_left, rows_left)
        # After a preemption there is no room, and the victim may still be waiting for its token.
        if self.num_preempted > num_preempted_before:
            self._continue_prompts(step, prefills)
        else:
            self._schedule_prompts(step, prefills)
        chunks += step.chunks.values()
        return chunks

    def _schedule_prompts(self, step: Step[S], prefills: list[S]) -> None:
        """Gives the rest of a step to the running prompts, and then to waiting ones."""
        self._continue_prompts(step, prefills)
        while step.has_room:
            sequence = self._next_ready()
            if sequence is None or not self.num_free_places:
                break
            if not self._admit(sequence, self._cached_blocks(sequence), step.tokens_left):
                break
            step.add(self._next_chunk(sequence, step.tokens_left, step.rows_left))

    def _continue_prompts(self, step: Step[S], prefills: list[S]) -> None:
        for sequence in prefills:
            if self.states and sequence in step.chunks and self.states.has_reached_border(sequence):
                continue
            if step.can_extend(sequence):
                step.add(self._next_chunk(sequence, step.tokens_left, step.rows_left))

    def _try_plain_decode(self, sequence: S) -> Chunk[S] | None:
        """Schedules the common case quickly: one token that neither starts nor ends a block.

        It does what `_prepare_to_continue` and `_next_chunk` would, and returns None for any other case.
        """
        start = sequence.num_computed_tokens
        block_size = self.block_size
        stop = len(sequence.token_ids) + sequence.num_pending_tokens
        if stop != start + 1 or stop % block_size < 2 or stop == sequence.max_length or sequence.draft_token_ids:
            return None
        if stop > sequence.max_valid_tokens:
            return None
        if self.window and (stop - self.window) // block_size > sequence.num_dropped_blocks:
            return None
        if self.enable_block_reuse and sequence.num_hashed_blocks < start // block_size:
            return None
        sequence.num_pending_tokens += 1
        sequence.num_computed_tokens = stop
        sequence.logits_from = stop
        return Chunk(sequence, start, stop, 1, 1)

    def _prepare_to_continue(self, sequence: S) -> bool:
        """Finds blocks for a running sequence's next token. Returns whether the sequence can run in this step."""
        if sequence not in self.running:  # It has just been preempted.
            return False
        num_tokens = sequence.num_tokens
        if num_tokens == sequence.max_length:  # Its last token is in flight.
            return False
        if num_tokens > sequence.max_valid_tokens:
            self._preempt(sequence)
            return False
        if self.window:
            self._drop_blocks_before(sequence, sequence.num_computed_tokens - self.window + 1)
        num_missing = self._num_blocks_for(num_tokens) - len(sequence.block_table)
        if self.windowed:
            droppable_blocks = sequence.num_hashed_blocks if self.enable_block_reuse else len(sequence.block_table)
            self.windowed.drop_behind_window(sequence, droppable_blocks)
            num_reached = self._blocks_in_reach(sequence, sequence.num_computed_tokens)
            num_pages = self.windowed.count_pages(num_reached - sequence.windowed_blocks.stop)
            return self._allocate_or_preempt(sequence, max(0, num_missing), num_pages)
        return num_missing <= 0 or self._allocate_or_preempt(sequence, num_missing)

    def _blocks_in_reach(self, sequence: S, start: int) -> int:
        """Returns the blocks up to the end of the longest chunk that could begin at `start`, without a draft."""
        stop = start + self.budget.tokens
        if span := sequence.span_across(stop):
            stop = span.stop
        return self._num_blocks_for(min(stop, sequence.num_tokens))

    def _allocate(self, sequence: S, num_blocks: int, num_windowed_pages: int) -> bool:
        """Gives a running sequence more blocks and windowed pages, if all of them are free."""
        block_ids = self.pool.allocate([], num_blocks + num_windowed_pages)
        if block_ids is None:
            return False
        if self.windowed:
            sequence.block_table.fromlist(block_ids[:num_blocks])
            self.windowed.extend(sequence, block_ids[num_blocks:])
        else:
            sequence.block_table.fromlist(block_ids)
        return True

    def _allocate_or_preempt(self, sequence: S, num_blocks: int, num_windowed_pages: int = 0) -> bool:
        """Gives a sequence more blocks, at the cost of the youngest ones. Returns False if it is preempted itself."""
        while not self._allocate(sequence, num_blocks, num_windowed_pages):
            victim = next(reversed(self.running))
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: S) -> None:
        self.suspend(sequence)
        self._queue(sequence, at_front=True)
        self.num_preempted += 1

    def _drop_blocks_before(self, sequence: S, position: int) -> None:
        """Frees the blocks that end before this position."""
        num_blocks = position // self.block_size
        if self.enable_block_reuse:  # A block is offered to the prefix cache before it goes.
            num_blocks = min(num_blocks, sequence.num_hashed_blocks)
        if num_blocks > sequence.num_dropped_blocks:
            self.pool.release(sequence.block_table[sequence.num_dropped_blocks : num_blocks])
            sequence.num_dropped_blocks = num_blocks

    def _admit(self, sequence: S, cached_blocks: list[int], tokens_left: int) -> bool:
        """Starts a waiting sequence after its cached blocks, if there is a slot, and blocks for all of its tokens."""
        if not self.num_free_places:
            return False
        num_cached_tokens = len(cached_blocks) * self.block_size
        num_new_tokens = sequence.num_tokens - num_cached_tokens
        if not self.enable_chunked_prefill and tokens_left < num_new_tokens <= self.budget.tokens:
            return False
        num_new_blocks = self._num_blocks_for(sequence.num_tokens) - len(cached_blocks)
        cached_pages: list[int] = []
        num_new_pages = 0
        if self.windowed:  # As many as its prompt will need at once, so that it is not preempted for its next chunk.
            cached_pages = self.windowed.cached_pages(sequence, len(cached_blocks))
            num_reached = self._blocks_in_reach(sequence, max(num_cached_tokens, self.windowed.window - 1))
            num_new_pages = self.windowed.count_pages(num_reached - len(cached_blocks))
        if self._needs_spare_blocks(cached_pages + cached_blocks, num_new_blocks + num_new_pages):
            return False
        num_shared_tokens = len(self._matching_blocks(sequence)) * self.block_size if self.states else 0
        block_ids = self.pool.allocate(cached_pages + cached_blocks, num_new_blocks + num_new_pages)
        if block_ids is None:
            return False
        if not self.states:
            sequence.state_slot = self._free_state_slots.pop()
        elif not self.states.admit(sequence, num_cached_tokens, num_shared_tokens):
            self.pool.release(block_ids)
            return False

        first_new_page = len(block_ids) - num_new_pages
        sequence.block_table = array("i", block_ids[len(cached_pages) : first_new_page])
        sequence.num_computed_tokens = num_cached_tokens
        if self.windowed:
            self.windowed.start(sequence, cached_pages + block_ids[first_new_page:])
        sequence.num_hashed_blocks = len(cached_blocks)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = num_cached_tokens
        self.num_reused_blocks += len(cached_blocks)
        self.num_missed_blocks += num_new_blocks
        self.waiting.discard(sequence)
        self.running[sequence] = None
        return True

    def _next_ready(self) -> S | None:
        """Returns the first sequence that waits for no image and no state. At most one batch of others is overtaken."""
        for sequence in islice(self.waiting, self.budget.sequences + 1):
            if self.states and self._waits_for_state(sequence, self.states):
                continue
            if sequence.can_start(0):
                return sequence
            start = len(self._cached_blocks(sequence)) * self.block_size
            if sequence.can_start(start):  # The images that are missing lie in cached blocks.
                return sequence
            if self.stalled is None:
                self.stalled = (sequence, start)
        return None

    def _waits_for_state(self, sequence: S, states: StateCache[S]) -> bool:
        """Whether a running prompt is about to cache a state that would spare a waiting sequence some tokens."""
        if states.is_awaiting(sequence):
            return True
        return states.should_wait(sequence, len(self._cached_blocks(sequence)) * self.block_size)

    def _cached_blocks(self, sequence: S) -> list[int]:
        """Returns the blocks of the longest prefix that the sequence can take from the prefix cache."""
        block_ids = self._matching_blocks(sequence)
        while True:  # A state and a window must be cached at the same border.
            if self.states:
                del block_ids[self.states.count_usable_blocks(sequence, len(block_ids)) :]
            num_usable = self.windowed.count_usable_blocks(sequence, len(block_ids)) if self.windowed else None
            if num_usable is None or num_usable == len(block_ids):
                return block_ids
            del block_ids[num_usable:]

    def _matching_blocks(self, sequence: S) -> list[int]:
        """Returns the blocks of the longest prefix whose keys and values the sequence could take."""
        if not self.enable_block_reuse:
            return []
        block_ids = []
        # Logits are not cached, so the positions that need them are computed even if their block is there.
        for index in range(min(sequence.logits_from, sequence.num_hashable_tokens) // self.block_size):
            block_id = self.pool.get_cached_block(sequence.block_hash(index, self.block_size))
            if block_id is None:
                break
            block_ids.append(block_id)
        while span := sequence.span_across(len(block_ids) * self.block_size):  # It cannot start inside a span.
            del block_ids[span.start // self.block_size :]
        return block_ids

    def _needs_spare_blocks(self, cached_blocks: list[int], num_new_blocks: int) -> bool:
        """Whether a new sequence would take blocks that are kept for the running ones.

        While nothing runs no block is spare, or a long prompt would wait for ever.
        """
        if not (self.num_spare_blocks and self.running):
            return False
        held = self.pool.allocate(cached_blocks, 0) or []  # Cached blocks that nobody holds have counted as free.
        num_left = self.pool.num_free - num_new_blocks
        self.pool.release(held)
        return num_left < self.num_spare_blocks

    def _next_chunk(self, sequence: S, tokens_left: int, rows_left: int) -> Chunk[S]:
        """Schedules as many of a running sequence's tokens as fit, and counts them as computed."""
        start = sequence.num_computed_tokens
        num_tokens = sequence.num_tokens
        first_logit = max(start, sequence.logits_from)
        limit = sequence.chunk_limit(tokens_left, rows_left)
        stop = min(limit, num_tokens)
        if self.states and self.enable_chunked_prefill:
            stop = self.states.chunk_stop(sequence, stop)
        num_sampled = 0
        if stop < num_tokens:
            sequence.draft_token_ids = []
        else:
            if sequence.draft_token_ids:
                self._trim_draft(sequence, min(limit, sequence.max_length - 1, sequence.max_valid_tokens) - stop)
            stop += len(sequence.draft_token_ids)
            num_sampled = 1 + len(sequence.draft_token_ids)
            sequence.num_pending_tokens += 1
        sequence.num_computed_tokens = stop
        sequence.logits_from = max(sequence.logits_from, stop)
        if self.enable_block_reuse:
            self._cache_full_blocks(sequence, min(stop, sequence.num_hashable_tokens))
        return Chunk(sequence, start, stop, max(0, stop - first_logit), num_sampled)

    def _cache_full_blocks(self, sequence: S, num_tokens: int) -> None:
        """Offers the blocks that the first `num_tokens` fill to the prefix cache.

        A layer writes the whole step's keys before it attends, so a block can be shared in the step that fills it.
        """
        while sequence.num_hashed_blocks < num_tokens // self.block_size:
            index = sequence.num_hashed_blocks
            self.pool.cache_full_block(sequence.block_table[index], sequence.block_hash(index, self.block_size))
            if self.windowed:
                self.windowed.cache_full_block(sequence, index)
            self.on_cached(sequence, index)
            sequence.num_hashed_blocks += 1

    def _trim_draft(self, sequence: S, max_draft_tokens: int) -> None:
        """Cuts the draft to the budget and to the free blocks. A draft token is never worth a preemption."""
        assert not sequence.num_pending_tokens
        draft = sequence.draft_token_ids
        num_tokens = sequence.num_tokens
        del draft[max_draft_tokens:]
        num_missing = self._num_blocks_for(num_tokens + len(draft)) - len(sequence.block_table)
        if num_missing > 0:
            pages_per_block = self.windowed.count_pages(1) if self.windowed else 0
            num_blocks = min(num_missing, self.pool.num_free // (1 + pages_per_block))
            self._allocate(sequence, num_blocks, num_blocks * pages_per_block)
        del draft[len(sequence.block_table) * self.block_size - num_tokens :]
        if self.states:
            self.states.reserve_for_draft(sequence)

    def _num_blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)
