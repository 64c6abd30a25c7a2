"""Proposes that a text goes on as it did when it last ended in the same tokens (prompt lookup)."""

from itertools import count

from autodeploy.config.speculative import SpeculativeConfig
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.engine.spec_decode.match_rates import LONG_MATCH, MatchRates


class NGramIndex:
    """An index of the n-grams in one growing list of tokens, kept at a fixed cost for each token.

    It learns from every token whether its prediction was right, also where that was not worth a draft.

    Args:
        tokens: The sequence's own list of tokens.
        max_size: The longest n-gram that is looked up.
        uses_oldest: Whether an n-gram that occurs several times is continued as the first time, or as the last.
    """

    def __init__(self, tokens: list[int], max_size: int, uses_oldest: bool) -> None:
        self._tokens = tokens
        self._max_size = max_size
        self._uses_oldest = uses_oldest
        self._next_positions: dict[int, int] = {}  # From the hash of an n-gram to the position after it.
        self._rates = MatchRates()
        self._source = 0  # The position that the next token is predicted to repeat.
        self._match_length = 0  # How many tokens before that position agree with the end of the text.
        self._num_seen = len(tokens)
        for size in range(1, max_size + 1):
            shifted = [tokens[offset:-1] for offset in range(size)]
            ngrams = zip(*shifted, strict=False)
            entries = list(zip(map(hash, ngrams), count(size)))
            if uses_oldest:  # The last entry for a hash is the one that stays.
                entries.reverse()
            self._next_positions.update(entries)
        self._find_match()

    def catch_up(self) -> None:
        """Indexes the tokens that were appended since the last call."""
        tokens = self._tokens
        for position in range(self._num_seen, len(tokens)):
            if self._match_length:
                is_right = tokens[self._source] == tokens[position]
                self._rates.learn(self._match_length, is_right)
                self._source += 1
                self._match_length = self._match_length + 1 if is_right else 0
            for ngram_hash in self._hashes_before(position):
                if not (self._uses_oldest and ngram_hash in self._next_positions):
                    self._next_positions[ngram_hash] = position
            self._num_seen = position + 1
            if self._match_length < self._max_size:
                self._find_match()

    def acceptance_rates(self, max_tokens: int) -> list[float]:
        """Returns the estimate for each of so many draft tokens. Without a match there are none."""
        return self._rates.along(self._match_length, max_tokens)

    def draft_tokens(self, length: int) -> list[int]:
        """Returns the tokens after the match. A match that runs into the end of the text is a loop, and repeats."""
        period = self._num_seen - self._source
        return [self._tokens[self._source + depth % period] for depth in range(length)]

    def _hashes_before(self, stop: int) -> list[int]:
        """Returns the hashes of the n-grams that end before this position, longest first."""
        return [hash(tuple(self._tokens[start:stop])) for start in range(max(0, stop - self._max_size), stop)]

    def _find_match(self) -> None:
        """Looks up the longest known n-gram that the text ends in, and measures how far back the two agree."""
        tokens = self._tokens
        stop = self._num_seen
        source = 0
        for ngram_hash in self._hashes_before(stop):
            if ngram_hash in self._next_positions:
                source = self._next_positions[ngram_hash]
                break
        max_length = min(source, max(self._max_size, LONG_MATCH))
        length = 0
        while length < max_length and tokens[source - 1 - length] == tokens[stop - 1 - length]:
            length += 1
        self._source = source
        self._match_length = length


class NGramProposer:
    """Proposes draft tokens from a sequence's own earlier text.

    Each sequence has an index of its own, so no request's timing tells of another's text.
    """

    def __init__(self, config: SpeculativeConfig) -> None:
        self._config = config
        self._indexes: dict[SequenceState, NGramIndex] = {}

    def acceptance_rates(self, sequence: SequenceState, max_tokens: int) -> list[float]:
        index = self._indexes.get(sequence)
        if index is None:
            index = NGramIndex(sequence.token_ids, self._config.max_matching_ngram_size, self._config.is_use_oldest)
            self._indexes[sequence] = index
        index.catch_up()
        return index.acceptance_rates(max_tokens)

    def propose(self, lengths: dict[SequenceState, int]) -> dict[SequenceState, list[int]]:
        return {sequence: self._indexes[sequence].draft_tokens(length) for sequence, length in lengths.items()}

    def remove(self, sequence: SequenceState) -> None:
        self._indexes.pop(sequence, None)

    def close(self) -> None:
        self._indexes.clear()
