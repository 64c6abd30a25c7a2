"""Proposes what followed the longest suffix of a text: earlier in that text, or in an earlier answer."""

import sys

from autodeploy.engine.sequence_state import SequenceState
from autodeploy.engine.spec_decode.answer_history import AnswerHistory
from autodeploy.engine.spec_decode.match_rates import LONG_MATCH, MatchRates

_MIN_MATCH = 2  # One token predicts too little to pay for a row.
_MAX_MATCH = 32  # A longer match is not looked for.


def _as_text(token_ids: list[int]) -> str:
    """Returns one character for each token, so that `str.rfind` can search them."""
    return "".join([chr(token % sys.maxunicode) for token in token_ids])


class OwnMatch:
    """The longest earlier occurrence of a sequence's end, within that sequence.

    It needs no index. A search reads at most 4 bytes for each token, where attention reads kilobytes.

    Args:
        tokens: The sequence's own list of tokens.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._text = _as_text(tokens)
        self._rates = MatchRates()
        self._source = 0  # The position that the next token is predicted to repeat.
        self.length = 0  # How many tokens before that position agree with the end of the text.
        self._search()

    def catch_up(self) -> None:
        """Follows the tokens that were appended since the last call."""
        new_tokens = self._tokens[len(self._text) :]
        self._text += _as_text(new_tokens)
        for token in new_tokens:
            if not self.length:
                break
            is_right = self._tokens[self._source] == token
            self._rates.learn(self.length, is_right)
            self._source += 1
            self.length = self.length + 1 if is_right else 0
        if not self.length:  # A longest match that goes on is still the longest.
            self._search()

    def acceptance_rates(self, max_tokens: int) -> list[float]:
        return self._rates.along(self.length, max_tokens)

    def draft_tokens(self, length: int) -> list[int]:
        """Returns the tokens after the match. A match that runs into the end of the text is a loop, and repeats."""
        period = len(self._text) - self._source
        return [self._tokens[self._source + depth % period] for depth in range(length)]

    def _search(self) -> None:
        """Finds the latest of the longest matches. Each longer one lies no later, so the text is read once."""
        text = self._text
        source = len(text) - 1
        for length in range(_MIN_MATCH, min(_MAX_MATCH, len(text) - 1) + 1):
            start = text.rfind(text[-length:], 0, source)
            if start < 0:
                return
            source = start + length
            self._source = source
            self.length = length


class HistoryMatch:
    """An occurrence of a sequence's end in an earlier answer. Its methods are those of `OwnMatch`."""

    def __init__(self, tokens: list[int], history: AnswerHistory, owner: int) -> None:
        self._tokens = tokens
        self._history = history
        self._owner = owner
        self._num_seen = len(tokens)
        self._rates = MatchRates()
        self._source = 0
        self.length = 0

    def catch_up(self) -> None:
        for token in self._tokens[self._num_seen :]:
            if not self.length:
                break
            is_right = self.draft_tokens(1) == [token]
            self._rates.learn(self.length, is_right)
            self._source += 1
            self.length = self.length + 1 if is_right else 0
        self._num_seen = len(self._tokens)
        if self.length < LONG_MATCH:
            source, length = self._history.find(self._owner, self._tokens[-_MAX_MATCH:])
            if length > self.length:
                self._source = source
                self.length = length

    def acceptance_rates(self, max_tokens: int) -> list[float]:
        if not self.length:
            return []
        return self._rates.along(self.length, len(self.draft_tokens(max_tokens)))

    def draft_tokens(self, length: int) -> list[int]:
        return self._history.read(self._owner, self._source, length)


class SuffixProposer:
    """Proposes draft tokens from a sequence's own text, and from earlier answers with the same cache salt."""

    def __init__(self) -> None:
        self._history = AnswerHistory()
        self._matches: dict[SequenceState, tuple[OwnMatch, HistoryMatch]] = {}
        self._likelier: dict[SequenceState, OwnMatch | HistoryMatch] = {}

    def acceptance_rates(self, sequence: SequenceState, max_tokens: int) -> list[float]:
        if sequence not in self._matches:
            tokens = sequence.token_ids
            self._matches[sequence] = (OwnMatch(tokens), HistoryMatch(tokens, self._history, _owner(sequence)))
        own, earlier = self._matches[sequence]
        own.catch_up()
        earlier.catch_up()
        own_rates = own.acceptance_rates(max_tokens)
        earlier_rates = earlier.acceptance_rates(max_tokens)
        if earlier_rates[:1] > own_rates[:1]:
            self._likelier[sequence] = earlier
            return earlier_rates
        self._likelier[sequence] = own
        return own_rates

    def propose(self, lengths: dict[SequenceState, int]) -> dict[SequenceState, list[int]]:
        return {sequence: self._likelier[sequence].draft_tokens(length) for sequence, length in lengths.items()}

    def remove(self, sequence: SequenceState) -> None:
        self._matches.pop(sequence, None)
        self._likelier.pop(sequence, None)
        if sequence.finish_reason in ("stop", "length"):  # A step may cancel thousands, and nobody wanted those.
            self._history.add(_owner(sequence), sequence.token_ids, sequence.num_prompt_tokens)

    def close(self) -> None:
        self._matches.clear()
        self._likelier.clear()


def _owner(sequence: SequenceState) -> int:
    """Returns a hash of the sequence's cache salt that is never 0."""
    return hash(sequence.salt) | 1
