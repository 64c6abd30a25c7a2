"""The n-grams of a list of tokens, for `no_repeat_ngram_size`."""

from array import array
from collections.abc import Collection
from hashlib import blake2b


class NGrams:
    """A set of n-grams, by all but their last token. It keeps a digest of those, so a long n-gram takes no more memory.

    Args:
        size: The tokens in an n-gram.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._last_tokens: dict[bytes, set[int]] = {}

    def add(self, token_ids: list[int], first_position: int) -> None:
        """Adds the n-grams of `token_ids` whose last token is at `first_position` or later."""
        prefix_length = self.size - 1
        tokens = memoryview(array("i", token_ids[max(0, first_position - prefix_length) :]))
        for position in range(prefix_length, len(tokens)):
            key = blake2b(tokens[position - prefix_length : position], digest_size=16).digest()
            self._last_tokens.setdefault(key, set()).add(tokens[position])

    def key_at_end(self, token_ids: list[int]) -> bytes:
        """Returns the key of the n-grams that one more token could complete."""
        prefix = token_ids[max(0, len(token_ids) - self.size + 1) :]
        return blake2b(array("i", prefix), digest_size=16).digest()

    def last_tokens(self, key: bytes) -> Collection[int]:
        return self._last_tokens.get(key, ())
