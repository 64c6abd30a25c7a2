"""The text of one answer on its way to the caller, and the search for stop strings in it."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from autodeploy.engine.detokenizer import Detokenizer
from autodeploy.engine.request import Request


class _StopMatch(NamedTuple):
    """Where a stop string lies in the unsent text. Of several matches, the one that ends first sorts first."""

    end: int
    start: int
    first_token: int  # Among the unsent tokens.
    stop_string: str


class TextBuffer:
    """Holds the tokens and the text that were not sent yet, and holds back what may become a stop string.

    A stop string is matched as text, across the borders of tokens. It is also matched as tokens, because special
    tokens may have no text.

    Args:
        request: Has the decoder and the stop strings.
        token_ids: The sequence's own list of tokens, which goes on growing.
    """

    def __init__(self, request: Request, token_ids: list[int]) -> None:
        self._request = request
        self._token_ids = token_ids
        self._detokenizer = Detokenizer(request.decoder, request.prompt) if request.decoder else None
        self._text = ""
        self._token_starts: list[int] = []  # Where the text of each unsent token starts in `_text`.

    def append(self, token: int) -> None:
        self._token_starts.append(len(self._text))
        if self._detokenizer:
            self._text += self._detokenizer.add(token)

    def append_without_text(self) -> None:
        """Appends a token of which the caller gets only the id."""
        self._token_starts.append(len(self._text))

    def flush_detokenizer(self) -> None:
        """Adds the bytes of an incomplete character, at the end of the answer."""
        if self._detokenizer:
            self._text += self._detokenizer.flush()

    def cut_at_stop_string(self) -> str | None:
        """If the last token has completed a stop string, ends the text there and returns that string."""
        matches = self._find_stop_strings()
        if not matches:
            return None
        match = min(matches)
        if self._request.params.include_stop_str_in_output:
            self._text = self._text[: match.end]
        else:
            self._text = self._text[: match.start]
            del self._token_starts[match.first_token :]
        return match.stop_string

    def take(self, is_finished: bool) -> tuple[str, int]:
        """Removes what the caller may see now, and returns its text and its number of tokens."""
        text = self._text
        starts = self._token_starts
        if is_finished or not self._request.stop_words:
            self._text = ""
            self._token_starts = []
            return text, len(starts)
        num_characters, num_tokens = self._count_settled()
        self._text = text[num_characters:]
        self._token_starts = [start - num_characters for start in starts[num_tokens:]]
        return text[:num_characters], num_tokens

    def _find_stop_strings(self) -> list[_StopMatch]:
        text = self._text
        starts = self._token_starts
        matches = []
        for stop_string, stop_tokens in self._request.stop_words.items():
            # An earlier match would have been found at an earlier token.
            start = text.find(stop_string, max(0, starts[-1] - len(stop_string) + 1))
            if start >= 0:
                matches.append(_StopMatch(start + len(stop_string), start, bisect_left(starts, start), stop_string))
            elif self._has_textless_token(stop_tokens):
                count = len(stop_tokens)
                if count <= len(starts) and self._token_ids[-count:] == stop_tokens:
                    matches.append(_StopMatch(len(text), starts[-count], -count, stop_string))
        return matches

    def _has_textless_token(self, stop_tokens: list[int]) -> bool:
        """Whether a stop string must be matched as tokens. With `ignore_eos`, special tokens end nothing."""
        decoder = self._request.decoder
        if decoder is None or self._request.params.ignore_eos:
            return False
        return not decoder.skipped.isdisjoint(stop_tokens)

    def _count_settled(self) -> tuple[int, int]:
        """Returns how many unsent characters and tokens can no longer turn out to be part of a stop string."""
        text = self._text
        starts = self._token_starts
        num_characters = len(text)
        num_tokens = len(starts)
        for stop_string, stop_tokens in self._request.stop_words.items():
            num_characters = min(num_characters, len(text) - _partial_match_length(text, stop_string))
            if self._has_textless_token(stop_tokens):
                num_held = _partial_match_length(self._token_ids, stop_tokens)
                num_tokens = min(num_tokens, max(0, len(starts) - num_held))
        if num_tokens < len(starts):
            num_characters = min(num_characters, starts[num_tokens])
        return num_characters, min(num_tokens, bisect_left(starts, num_characters))


def _partial_match_length(items: Sequence[Any], pattern: Sequence[Any]) -> int:
    """Returns the length of the longest end of `items` that starts `pattern` without completing it."""
    for length in range(min(len(pattern) - 1, len(items)), 0, -1):
        if items[-length:] == pattern[:length]:
            return length
    return 0
