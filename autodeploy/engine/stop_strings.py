"""A request's stop strings, arranged so that a token costs little however many there are."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeVar

_Pattern = TypeVar("_Pattern", str, list[int])


@dataclass
class StopStrings:
    """The texts that end an answer. Requests share it, so it is never changed."""

    texts: list[str]
    tokens: dict[str, list[int]]  # The tokens of those texts that hold a special token, which may have no text.

    def __post_init__(self) -> None:
        self._sorted_texts = sorted(self.texts)
        self._sorted_tokens = sorted(self.tokens.values())
        self._max_characters = max(map(len, self.texts))
        self._max_tokens = max(map(len, self._sorted_tokens), default=1)
        by_last_character = defaultdict(list)
        for text in self.texts:
            by_last_character[text[-1]].append(text)
        self._by_last_character = {character: tuple(texts) for character, texts in by_last_character.items()}
        self._by_last_token: dict[int, list[str]] = {}
        for text, token_ids in self.tokens.items():
            self._by_last_token.setdefault(token_ids[-1], []).append(text)

    def ending_after(self, text: str, position: int) -> set[str]:
        """Returns the stop strings that occur in `text` with their last character at `position` or later."""
        found: set[str] = set()
        for end, character in enumerate(text[position:], position + 1):
            candidates = self._by_last_character.get(character)
            if candidates and text.endswith(candidates, 0, end):
                found.update(each for each in candidates if text.endswith(each, 0, end))
        return found

    def ending_with_token(self, token: int) -> list[str]:
        """Returns the keys of `tokens` whose last token is this one."""
        return self._by_last_token.get(token, [])

    def partial_text_match(self, text: str) -> int:
        """Returns the length of the longest end of `text` that starts a stop string without completing it."""
        return _partial_match_length(text[-self._max_characters :], self._sorted_texts)

    def partial_token_match(self, token_ids: list[int]) -> int:
        """Returns the length of the longest end of `token_ids` that starts one of `tokens` without completing it."""
        return _partial_match_length(token_ids[-self._max_tokens :], self._sorted_tokens)


def _partial_match_length(items: _Pattern, sorted_patterns: list[_Pattern]) -> int:
    for start in range(len(items)):
        end = items[start:]
        index = bisect_right(sorted_patterns, end)  # If any pattern goes on from `end`, this one does.
        if index < len(sorted_patterns) and sorted_patterns[index][: len(end)] == end:
            return len(end)
    return 0
