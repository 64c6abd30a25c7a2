"""A request's bad words and banned tokens, arranged so that a step need not look through them."""

from array import array
from dataclasses import dataclass


@dataclass
class BadWords:
    """The tokens that an answer may not contain, alone or in a row. Requests share it, so it is never changed."""

    token_ids: "array[int]"  # These are banned everywhere.
    runs: list[list[int]]  # Each has several tokens, and the last is banned after the others.

    def __post_init__(self) -> None:
        self._banned_after: dict[tuple[int, ...], array[int]] = {}
        self._prefix_lengths: dict[int, set[int]] = {}  # By the last token of the prefix.
        for run in self.runs:
            prefix = tuple(run[:-1])
            self._banned_after.setdefault(prefix, array("i")).append(run[-1])
            self._prefix_lengths.setdefault(prefix[-1], set()).add(len(prefix))

    def add_to(self, banned: "array[int]", token_ids: list[int]) -> None:
        """Appends the tokens that may not follow `token_ids` to `banned`."""
        banned += self.token_ids
        for length in self._prefix_lengths.get(token_ids[-1], ()):
            tokens = self._banned_after.get(tuple(token_ids[-length:]))
            if tokens:
                banned += tokens
