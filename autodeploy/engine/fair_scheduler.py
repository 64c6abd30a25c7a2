"""The scheduler that shares each step between the oldest prompt and shorter ones."""

from autodeploy.engine.scheduler import Scheduler, Step
from autodeploy.engine.sequence import S


class FairScheduler(Scheduler[S]):
    """Lets short prompts overtake, on up to half of the tokens and rows that a step's decodes leave.

    The other half goes to the oldest prompt, which therefore takes at most twice as many steps as it would alone. A
    prompt is short if it has at most half as many tokens left to compute as the oldest. So prompts of a similar length
    keep their order, and each finishes as early as it can.

    An image brings hundreds of tokens. While sequences decode, a prompt with images runs in small chunks, so that it
    holds them up no more than its encoding has.
    """

    image_tokens_beside_decodes: int | None = None  # The size of those chunks. None does not limit it.
    is_encoding = False  # Whether the vision encoder is inside a tile, and so takes no other yet.
    _debt = 0  # Tokens by which a span has taken the short prompts past their share. Later shares pay it back.
    _is_oldest_images_turn = False

    def _schedule_prompts(self, step: Step[S], prefills: list[S]) -> None:
        num_decodes = self.budget.tokens - step.tokens_left
        short_stalled = self._schedule_short_prompts(step, prefills)
        image_tokens = self.image_tokens_beside_decodes
        if image_tokens and num_decodes and self.enable_chunked_prefill and self._is_turn_of_images(prefills):
            step.tokens_left = min(step.tokens_left, max(image_tokens, num_decodes))
        super()._schedule_prompts(step, prefills)
        if (
            short_stalled and not self.is_encoding
        ):  # The vision encoder works for the oldest and for the shortest in turn.
            self._is_oldest_images_turn = not self._is_oldest_images_turn
            if not (self._is_oldest_images_turn and self.stalled):
                self.stalled = short_stalled

    def _is_turn_of_images(self, prefills: list[S]) -> bool:
        """Whether the prompt that gets the rest of this step has images."""
        oldest = prefills[0] if prefills else self._next_ready()
        return bool(oldest and oldest.extra_hash_keys)

    def _schedule_short_prompts(self, step: Step[S], prefills: list[S]) -> tuple[S, int] | None:
        """Gives the short prompts their share, shortest first. Returns the first that waits for an image."""
        max_tokens = step.tokens_left // 2 - self._debt
        max_rows = step.rows_left // 2
        stalled = None
        may_admit = True
        for sequence in self._short_prompts(prefills):
            if max_tokens <= 0 or max_rows <= 0:
                break
            if sequence not in self.running:
                if not may_admit or (self.states and self._waits_for_state(sequence, self.states)):
                    continue
                cached_blocks = self._cached_blocks(sequence)
                start = len(cached_blocks) * self.block_size
                if not sequence.can_start(start):
                    stalled = stalled or (sequence, start)
                    continue
                if not self._may_overtake(sequence, start, prefills, max_tokens, max_rows):
                    continue
                may_admit = self._admit_ahead(sequence, cached_blocks, max_tokens, prefills)
                if not may_admit:  # There is no room for a longer one either.
                    continue
            chunk = self._next_chunk(sequence, max_tokens, max_rows)
            step.add(chunk)
            max_tokens -= chunk.stop - chunk.start
            max_rows -= chunk.num_logits
        self._debt = max(0, -max_tokens)
        return stalled

    def _short_prompts(self, prefills: list[S]) -> list[S]:
        """Returns the prompts that are short beside the oldest running one or the first waiting one, shortest first."""
        max_length = 0
        short = []
        if prefills:
            max_length = self._length_of(prefills[0]) // 2
            short = [sequence for sequence in prefills if self._length_of(sequence) <= max_length]
        first = next(iter(self.waiting), None)
        if first and self.num_free_places:
            if self.waiting.oldest.num_overtakers < self.budget.sequences:
                max_length = max(max_length, self._length_of(first) // 2)
            short += self.waiting.shortest(self.budget.sequences, max_length)
        return sorted(short, key=self._length_of)

    def _length_of(self, sequence: S) -> int:
        """Returns how many tokens a sequence has left to compute. For a waiting one, that is as of its arrival."""
        if sequence in self.waiting:
            return self.waiting.length_of(sequence)
        return sequence.num_tokens - sequence.num_computed_tokens

    def _may_overtake(self, sequence: S, start: int, prefills: list[S], max_tokens: int, max_rows: int) -> bool:
        """Whether a short prompt may start now, at this position."""
        index = start // self.block_size
        if self.enable_block_reuse and index < sequence.logits_from // self.block_size:
            next_hash = sequence.block_hash(index, self.block_size)
            for other in prefills:
                will_fill_it = other.num_hashed_blocks <= index < other.num_hashable_tokens // self.block_size
                if will_fill_it and other.block_hash(index, self.block_size) == next_hash:
                    return False
        num_tokens = sequence.num_tokens - start
        num_rows = sequence.num_tokens - sequence.logits_from
        if num_tokens <= max_tokens and num_rows <= max_rows:
            return True
        # A prompt that is begun runs before all that wait. So it must be short beside a running one, or a stream of
        # such prompts could keep the first waiting one out for ever.
        return bool(prefills) and num_tokens <= self._length_of(prefills[0]) // 2

    def _admit_ahead(self, sequence: S, cached_blocks: list[int], max_tokens: int, prefills: list[S]) -> bool:
        """Admits a sequence out of turn, if there is room.

        While no older prompt runs, it is the turn of the oldest waiting sequence. That one keeps the last slot, and
        since it may be waiting for blocks, at most one batch overtakes it.
        """
        oldest = self.waiting.oldest
        takes_its_turn = not prefills or oldest.arrival < prefills[0].arrival
        if takes_its_turn and (self.num_free_places < 2 or oldest.num_overtakers >= self.budget.sequences):
            return False
        if not self._admit(sequence, cached_blocks, max_tokens):
            return False
        if prefills:
            prefills.append(sequence)
        if takes_its_turn:
            oldest.num_overtakers += 1
        return True
