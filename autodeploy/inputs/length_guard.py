"""Keeps a text that is far beyond a limit of tokens from being tokenized whole, which takes much time and memory."""

from collections.abc import Callable, Sized

WHOLE_CHARACTERS = 250_000  # A text up to this length is never cut.
_SPARE_TOKENS = 1024  # Next to a cut, the tokens may differ from those of the whole text.


def part_beyond(limit: int, text: str, encode: Callable[[str], Sized], from_end: bool = False) -> str | None:
    """Finds a part of a huge text that is over a limit of tokens by itself.

    The tokens are counted, not estimated, since a normalizer may drop any number of characters.

    Args:
        limit: The number of tokens that are needed.
        text: The whole text.
        encode: Tokenizes a text.
        from_end: Whether to take the end of the text, and not its start.

    Returns:
        A part that has well over `limit` tokens, or None if the text must be tokenized whole.
    """
    size = max(WHOLE_CHARACTERS, 6 * limit)
    while size < len(text):
        part = text[-size:] if from_end else text[:size]
        if len(encode(part)) > limit + _SPARE_TOKENS:
            return part
        size *= 3
    return None
