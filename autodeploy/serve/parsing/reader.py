"""A cursor in a text that is still being written.

The parsers are generators that yield whenever they need more text. So they read like parsers of whole answers, and
their results cannot depend on where the pieces end.
"""

import io
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import regex

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]  # Run it with `yield from`, which gives its result.
Sink = Callable[[str], object]
Pattern: TypeAlias = "regex.Pattern[str]"
Match: TypeAlias = "regex.Match[str]"

SPACE = regex.compile(r"[\s\x1c-\x1f]*")  # All that `str.strip` removes.
_WINDOW = 512  # No pattern sees more characters at once, so a step costs the same however long the answer is.


@dataclass(frozen=True)
class Found:
    """A marker, and where it stands in the text."""

    marker: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.marker)


def discard(text: str) -> None:
    """A sink that keeps nothing."""


class Reader:
    """The text of an answer so far, and the position up to which it is parsed.

    A pattern for `look`, `peek` or `take` must not end in something optional, or it could match before all of it has
    come.
    """

    def __init__(self) -> None:
        self.position = 0
        self.is_last = False  # No more text will come.
        self.is_complete = False  # The model ended the text itself.
        self._text = io.StringIO(newline="")  # Unlike a string, it is not copied when it grows.
        self._length = 0

    def add(self, text: str, is_last: bool, is_complete: bool) -> None:
        """Appends a piece. The arguments are those of `AnswerParser.feed`."""
        self._text.seek(self._length)
        self._text.write(text)
        self._length += len(text)
        self.is_last = is_last
        self.is_complete = is_complete

    def slice(self, start: int, end: int) -> str:
        self._text.seek(start)
        return self._text.read(end - start)

    def advance(self, to: int) -> str:
        """Consumes the text up to a position, and returns it."""
        consumed = self.slice(self.position, to)
        self.position = to
        return consumed

    def rest(self) -> str:
        """Consumes all the text that has come, and returns it."""
        return self.advance(self._length)

    def run(self, characters: Pattern, sink: Sink = discard) -> Reading[str]:
        """Passes on what a pattern of the form `[...]*` matches. Returns the next character, or "" at the end."""
        while True:
            window = self._window(self.position)
            found = characters.match(window)
            assert found
            sink(found[0])
            self.position += found.end()
            if found.end() < len(window):
                return window[found.end()]
            if not window:
                if self.is_last:
                    return ""
                yield

    def look(self, pattern: Pattern) -> Reading["Match | None"]:
        """Waits until it is certain whether the pattern matches at the position."""
        while True:
            window = self._window(self.position)
            found = pattern.match(window, partial=len(window) < _WINDOW and not self.is_last)
            if not found or not found.partial:
                return found
            yield

    def take(self, pattern: Pattern) -> Reading["Match | None"]:
        """Consumes whitespace and then a match of the pattern. Without a match, it consumes nothing."""
        start = self.position
        yield from self.run(SPACE)
        found = yield from self.look(pattern)
        if found:
            self.position += found.end()
        else:
            self.position = start
        return found

    def peek(self, pattern: Pattern) -> Reading["Match | None"]:
        """Does what `take` does, but consumes nothing."""
        start = self.position
        found = yield from self.take(pattern)
        self.position = start
        return found

    def until(self, markers: Pattern, sink: Sink = discard) -> Reading[Found | None]:
        """Passes on the text before the next of some short markers, but for the whitespace before that marker.

        Returns:
            The marker, or None if the answer ends without one.
        """
        scanned = self.position
        while True:
            window = self._window(scanned)
            is_all = len(window) < _WINDOW
            found = markers.search(window, partial=not (is_all and self.is_last))
            before = window
            if found:
                before = window[: found.start()]
            if before.strip():
                sink(self.advance(scanned + len(before.rstrip())))
            scanned += len(before)
            if found and not found.partial:
                return Found(found[0], scanned)
            if is_all:
                if self.is_last:
                    sink(self.rest())
                    return None
                yield

    def _window(self, start: int) -> str:
        return self.slice(start, start + _WINDOW)


def literal(*texts: str) -> Pattern:
    """Returns a pattern that matches any of the texts, preferring the longest. Empty ones are left out."""
    escaped = [regex.escape(text) for text in sorted(texts, key=len, reverse=True) if text]
    return regex.compile("|".join(escaped) or "(?!)")
