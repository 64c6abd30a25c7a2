"""Learns how often a text goes on as an earlier passage did, by the length of their match."""

# How often a match of 1, 2, ... tokens is taken to go on, until a text has shown otherwise. The last is for all longer.
_INITIAL_RATES = (0.1, 0.2, 0.35, 0.5, 0.6, 0.7, 0.75, 0.85)
_LEARNING_RATE = 0.1
LONG_MATCH = len(_INITIAL_RATES)  # Matches of at least so many tokens share one rate.


class MatchRates:
    """The acceptance rates of one sequence, for one source of matches."""

    def __init__(self) -> None:
        self._rates = list(_INITIAL_RATES)

    def learn(self, match_length: int, is_right: bool) -> None:
        """Records whether a match of this length has predicted the next token."""
        bucket = min(match_length, LONG_MATCH) - 1
        self._rates[bucket] += _LEARNING_RATE * (is_right - self._rates[bucket])

    def along(self, match_length: int, num_tokens: int) -> list[float]:
        """Returns the rate of each of so many draft tokens, given that those before it have lengthened the match."""
        if not match_length:
            return []
        rates = self._rates[match_length - 1 :] + self._rates[-1:] * num_tokens
        return rates[:num_tokens]
