"""Guesses that a text goes on as it did when it last ended in the same tokens."""

from itertools import count

from autodeploy.config.speculative import SpeculativeConfig
from autodeploy.engine.sequence import SequenceState

# How often a match of 1, 2, ... tokens is taken to go on, until a text has shown otherwise. The last is for all longer.
_FIRST_CHANCES = (0.1, 0.2, 0.35, 0.5, 0.6, 0.7, 0.75, 0.85)
_LEARNING_RATE = 0.1


class NGramIndex:
    """Follows one growing list of tokens, at a fixed cost for each.

    It learns from every token whether its guess was right, also where that guess was not worth a draft.
    """

    def __init__(self, tokens: list[int], max_size: int, uses_oldest: bool) -> None:
        self._tokens = tokens
        self._max_size = max_size
        self._uses_oldest = uses_oldest
        self._workers: dict[int, int] = {}  # From the hash of an n-gram to the position after it.
        self._chances = list(_FIRST_CHANCES)
        self._source = 0  # The position that the next token is guessed to repeat.
        self._matched = 0  # How many tokens before it agree with the end of the text.
        self._num_seen = len(tokens)
        for size in range(1, max_size + 1):
            ngrams = zip(*(tokens[offset:-1] for offset in range(size)), strict=False)
            entries = list(zip(map(hash, ngrams), count(size)))
            self._workers.update(reversed(entries) if uses_oldest else entries)
        self._look_up()

    def catch_up(self) -> None:
        tokens = self._tokens
        for position in range(self._num_seen, len(tokens)):
            if self._matched:
                is_right = tokens[self._source] == tokens[position]
                kind = self._kind(self._matched)
                self._chances[kind] += _LEARNING_RATE * (is_right - self._chances[kind])
                self._source, self._matched = self._source + 1, self._matched + 1 if is_right else 0
            for key in self._keys(position):
                if not (self._uses_oldest and key in self._workers):
                    self._workers[key] = position
            self._num_seen = position + 1
            if self._matched < self._max_size:
                self._look_up()

    def chances(self, most: int) -> list[float]:
        return [self._chances[self._kind(self._matched + depth)] for depth in range(most if self._matched else 0)]

    def guesses(self, length: int) -> list[int]:
        """A match that runs into the end of the text is a loop, and goes round again."""
        period = self._num_seen - self._source
        return [self._tokens[self._source + depth % period] for depth in range(length)]

    @staticmethod
    def _kind(matched: int) -> int:
        return min(matched, len(_FIRST_CHANCES)) - 1

    def _keys(self, stop: int) -> list[int]:
        """Of the n-grams that end before this position, longest first."""
        return [hash(tuple(self._tokens[start:stop])) for start in range(max(0, stop - self._max_size), stop)]

    def _look_up(self) -> None:
        tokens = self._tokens
        stop = self._num_seen
        source = self._source = next(filter(None, map(self._workers.get, self._keys(stop))), 0)
        most = min(source, max(self._max_size, len(_FIRST_CHANCES)))
        self._matched = next((n for n in range(most) if tokens[source - 1 - n] != tokens[stop - 1 - n]), most)


class NGramProposer:
    """Each sequence has an index of its own, so no request's timing tells of another's text."""

    def __init__(self, config: SpeculativeConfig) -> None:
        self._options = config.max_matching_ngram_size, config.is_use_oldest
        self._indexes: dict[SequenceState, NGramIndex] = {}

    def chances(self, sequence: SequenceState, most: int) -> list[float]:
        if not (index := self._indexes.get(sequence)):
            index = self._indexes[sequence] = NGramIndex(sequence.token_ids, *self._options)
        index.catch_up()
        return index.chances(most)

    def propose(self, lengths: dict[SequenceState, int]) -> dict[SequenceState, list[int]]:
        return {sequence: self._indexes[sequence].guesses(length) for sequence, length in lengths.items()}

    def remove(self, sequence: SequenceState) -> None:
        self._indexes.pop(sequence, None)

    def close(self) -> None:
        self._indexes.clear()
