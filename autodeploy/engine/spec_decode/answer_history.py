"""The latest answers of an engine, for suffix drafts. Its memory is fixed, and a lookup takes constant time."""

from array import array
from itertools import repeat

_NGRAM_SIZES = (8, 3)  # The longest first.
_MAX_ANSWER_TOKENS = 8192  # Indexing more would stall the other requests.
_SLOTS_PER_TOKEN = 4
_BOUNDARY = -1  # Stands before and after each answer.


class AnswerHistory:
    """A ring buffer of answers, with a hash table from their n-grams to the positions that follow them.

    The table is never cleaned. Each hit is checked against the ring, for its tokens and for its owner.
    An owner is the hash of a cache salt, and sees only its own answers.

    Args:
        capacity: The number of tokens in the ring.
    """

    def __init__(self, capacity: int = 1 << 18) -> None:
        self._tokens = array("i", [_BOUNDARY]) * capacity
        self._owners = array("q", [0]) * capacity
        self._positions = array("i", [0]) * (_SLOTS_PER_TOKEN * capacity)
        self._end = 0  # Where the next answer goes.

    def add(self, owner: int, token_ids: list[int], num_prompt_tokens: int) -> None:
        """Stores the answer in `token_ids`. The prompt's last tokens lead to it, and are never proposed."""
        num_leading = min(num_prompt_tokens, max(_NGRAM_SIZES))
        max_tokens = min(_MAX_ANSWER_TOKENS, len(self._tokens) - 2)
        text = token_ids[num_prompt_tokens - num_leading :][:max_tokens]
        if len(text) <= num_leading:
            return
        entry = array("i", [_BOUNDARY, *text, _BOUNDARY])
        if self._end + len(entry) > len(self._tokens):
            self._end = 0
        start = self._end
        self._end += len(entry)
        self._tokens[start : self._end] = entry
        self._owners[start : self._end] = array("q", [owner]) * len(entry)
        answer_start = start + 1 + num_leading
        self._owners[start:answer_start] = array("q", [0]) * (1 + num_leading)

        for size in _NGRAM_SIZES:
            shifted = [text[offset:-1] for offset in range(size)]
            keys = zip(repeat(owner), *shifted, strict=False)
            for position, key in enumerate(keys, start + 1 + size):
                if position >= answer_start:
                    self._positions[hash(key) % len(self._positions)] = position

    def find(self, owner: int, tail: list[int]) -> tuple[int, int]:
        """Looks for a place in an answer that follows the same tokens as end `tail`.

        Returns:
            Its position, and how many tokens match. That number is 0 if there is no such place.
        """
        for size in _NGRAM_SIZES:
            position = self._positions[hash((owner, *tail[-size:])) % len(self._positions)]
            if self._owners[position] != owner or self._tokens[position] == _BOUNDARY:
                continue
            max_length = min(len(tail), position)
            length = 0
            while length < max_length and self._tokens[position - 1 - length] == tail[-1 - length]:
                length += 1
            if length >= size:
                return position, length
        return 0, 0

    def read(self, owner: int, position: int, max_tokens: int) -> list[int]:
        """Returns the tokens from a position on, up to their answer's end. None are left once they are overwritten."""
        if self._owners[position] != owner:
            return []
        tokens = self._tokens[position : position + max_tokens].tolist()
        if _BOUNDARY in tokens:
            return tokens[: tokens.index(_BOUNDARY)]
        return tokens
