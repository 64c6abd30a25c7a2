"""A sequence as the scheduler sees it, and the part of it that one step computes. Both are plain integers."""

import hashlib
import sys
from array import array
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from autodeploy.core.long_context_rope import LongContextRope
from autodeploy.core.step_input import StateRoute


@dataclass(eq=False, slots=True)
class Sequence:
    """A list of tokens, with how far it is computed and which blocks of the KV cache hold it."""

    token_ids: list[int]  # The prompt, then what was generated. Others follow this list, so it is never replaced.
    max_length: int
    logits_from: int  # Logits are still wanted for this position and all later ones.
    # Everything that shapes the keys and values, besides the tokens and the extra hash keys.
    salt: bytes = b""
    # What shapes the keys and values from a position on, such as an image.
    extra_hash_keys: dict[int, bytes] = field(default_factory=dict)
    # So many tokens after a block shape it too. A draft head pairs each position with the next token.
    lookahead: int = 0
    # Positions with bidirectional attention. The tokens of a span see one another, so they must share a step.
    spans: list[range] = field(default_factory=list)
    draft_token_ids: list[int] = field(default_factory=list)  # Proposed next tokens, which the next step verifies.
    num_pending_tokens: int = 0  # Those that a step in flight is sampling.
    is_held: bool = False  # Whether it sits out steps, because the bitmask for its pending token is late.
    num_computed_tokens: int = 0  # Those whose keys and values are written, or will be by a step in flight.
    num_cached_tokens: int | None = None  # Those that the prefix cache held at its first admission.
    num_hashed_blocks: int = 0  # Leading blocks that came from the prefix cache, or were offered to it.
    # Leading blocks that have left the sliding window. Their entries in `block_table` only keep the place.
    num_dropped_blocks: int = 0
    priority: int = 0  # For `PriorityScheduler`. Lower values go first.
    arrival: int = 0  # The scheduler numbers the sequences as they are added.
    num_overtakers: int = 0  # Sequences that were admitted before it when it was its turn.
    state_slot: int = 0  # For its recurrent state. No other running sequence writes this slot.
    state_route: StateRoute | None = None  # With a `StateCache`: that of its latest chunk.
    awaited_state: bytes = b""  # The hash of a state that another sequence was about to cache when this one came up.
    # Every step copies the block table, which an array makes quick.
    block_table: "array[int]" = field(default_factory=lambda: array("i"))
    # With `WindowedPages`: the pages of all groups of layers, and the blocks that have them in the windowed groups.
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    windowed_blocks: range = range(0)
    block_hashes: list[bytes] = field(default_factory=list)  # Of its full blocks, as far as they were needed.
    rope_length: int = (
        0  # Past the original length of a `LongContextRope`: the length whose frequencies it starts with.
    )
    max_valid_tokens: int = sys.maxsize  # With more tokens than this, its keys and values must be computed again.

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + self.num_pending_tokens

    @property
    def num_hashable_tokens(self) -> int:
        """The blocks that end within so many tokens can be hashed."""
        return len(self.token_ids) - self.lookahead

    def follow_rope(self, rope: LongContextRope) -> None:
        """Chooses the frequencies for its prompt. Call it before any block is hashed."""
        if len(self.token_ids) > rope.original_length:
            self.rope_length = len(self.token_ids) if rope.is_dynamic else rope.original_length + 1
        elif not rope.is_dynamic:
            self.max_valid_tokens = rope.original_length

    def update_rope(self) -> None:
        """Takes LongRoPE's long frequencies if it has outgrown the short ones. It must then start from position 0."""
        if self.num_tokens > self.max_valid_tokens:
            self.rope_length = self.max_valid_tokens + 1
            self.max_valid_tokens = sys.maxsize
            self.block_hashes = []

    def can_start(self, position: int) -> bool:
        """Whether the inputs of its tokens from this position on are ready. An image must be encoded first."""
        return True

    def span_across(self, position: int) -> range | None:
        """Returns the span that a cut before this position would split."""
        for span in self.spans:
            if span.start < position < span.stop:
                return span
        return None

    def chunk_limit(self, max_tokens: int, max_logit_rows: int) -> int:
        """Returns the position up to which the next chunk may go. It can lie beyond the sequence's end.

        A chunk finishes a span that it begins, even if that exceeds the limits. It also ends with a span that it
        starts with, so that a prompt stays apart from its answer when both are computed again after a preemption.
        """
        start = self.num_computed_tokens
        limit = min(start + max_tokens, max(start, self.logits_from) + max_logit_rows)
        if self.spans:
            span = self.span_across(start + 1) or self.span_across(limit)
            if span:
                return span.stop
        return limit

    def accept_draft_token(self) -> None:
        """Appends the first draft token, which a step has sampled. A `commit_tokens` must still end that step."""
        self.token_ids.append(self.draft_token_ids.pop(0))

    def commit_tokens(self, token_ids: list[int]) -> None:
        """Appends the last tokens that a step has sampled, and rolls back the draft tokens that it has rejected."""
        self.token_ids += token_ids
        self.num_pending_tokens -= 1
        if self.draft_token_ids:
            self.logits_from = self.num_tokens - 1
            self.num_computed_tokens = min(self.num_computed_tokens, self.logits_from)
            self.draft_token_ids = []

    def hold(self) -> None:
        """Leaves its next token pending beyond this step, and rolls back the draft tokens that are left."""
        self.is_held = True
        self.draft_token_ids = []
        self.num_computed_tokens = len(self.token_ids)
        self.logits_from = len(self.token_ids)

    def drop_held_token(self) -> None:
        """Gives up the pending token of a held sequence, so that its logits are computed again."""
        self.is_held = False
        self.num_pending_tokens -= 1
        self.logits_from -= 1

    def block_hash(self, index: int, block_size: int) -> bytes:
        """Returns a digest of the salt, and of all tokens and extra hash keys up to the end of its `index`-th block."""
        hashes = self.block_hashes
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else self._root_hash()
            start = len(hashes) * block_size
            stop = start + block_size
            content = parent + array("i", self.token_ids[start : stop + self.lookahead]).tobytes()
            for position, key in self.extra_hash_keys.items():
                if start <= position < stop:
                    content += b"%d:%s" % (position, key)
            hashes.append(hashlib.blake2b(content, digest_size=16).digest())
        return hashes[index]

    def _root_hash(self) -> bytes:
        frequencies = self.rope_length.to_bytes(8)
        return hashlib.blake2b(self.salt, digest_size=16, salt=frequencies, person=b"salt").digest()


S = TypeVar("S", bound=Sequence)


@dataclass(slots=True)
class Chunk(Generic[S]):
    """The positions `start` to `stop` of a sequence, which one step computes."""

    sequence: S
    start: int
    stop: int
    num_logits: int  # The last so many positions get logits.
    num_sampled: int  # The last so many of those give new tokens: none, or one and one more for each draft token.
