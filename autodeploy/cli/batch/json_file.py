"""Reads rows from JSON Lines, or from one JSON array."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from autodeploy.cli.batch.rows import Row
from autodeploy.errors import OptionError

_ARRAY_START = re.compile(r'\[\s*["{\[\]]')  # An array that starts with a number is one prompt of token ids.
_SPACE = re.compile(r"[ \t\n]*")
# A data frame has NaN for a missing value. Repeated in the output, it would be no JSON.
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))
_MIN_READ = 2**16  # Characters.


def is_document(start: str) -> bool:
    """Returns whether a file that starts with this text is one JSON value, and not one on each line."""
    first_line, _, rest = start.partition("\n")
    if not rest.strip():
        return bool(_ARRAY_START.match(first_line))
    if first_line.strip() == "{":
        return True
    if not first_line.startswith("["):
        return False
    try:
        json.loads(first_line)
    except (ValueError, RecursionError):
        return True
    return False


def read_lines(lines: Iterable[str]) -> Iterator[Row]:
    """Yields the value of each line that is not blank."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = Row(number, _DECODER.decode(line.removeprefix("\ufeff").rstrip()))  # Joined files keep their marks.
        except (ValueError, RecursionError) as error:
            reason = str(error)
            if isinstance(error, json.JSONDecodeError):
                reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
            row = Row(number, line.rstrip(), f"{reason}. Each line must be one whole JSON value.")
        yield row


def read_document(name: str, start: str, pieces: Iterator[str]) -> Iterator[Row]:
    """Yields the items of a file that is one array, or else its one value.

    Args:
        name: The file's path, for errors.
        start: Its start, without leading white space.
        pieces: All its text.

    Raises:
        OptionError: If it is not valid JSON. Where the next item starts is then unknown.
    """
    text = _Scanner(name, pieces)
    if not _ARRAY_START.match(start):
        yield Row(1, text.value())
    else:
        text.expect("[")
        number = 0
        while text.peek() != "]":
            if number:
                text.expect(",")
            number += 1
            yield Row(number, text.value())
        text.expect("]")
    if text.peek():
        raise text.error("Extra data")


class _Scanner:
    """Reads a JSON text a value at a time, which `json` does only for a text that is all in memory."""

    def __init__(self, name: str, pieces: Iterator[str]) -> None:
        self._name = name
        self._pieces = pieces
        self._text = ""
        self._position = 0
        self._first_line = 1  # Of `_text`.

    def peek(self) -> str:
        """Skips white space, and returns the next character. At the end there is none."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space
            self._position = space.end()
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def expect(self, character: str) -> None:
        if self.peek() != character:
            raise self.error(f"Expecting {character!r}")
        self._position += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if self._read_more():  # The value may only have been cut off.
                    continue
                self._position = error.pos
                raise self.error(error.msg.removesuffix(" at")) from None
            except (ValueError, RecursionError) as error:
                raise self.error(str(error)) from None
            may_go_on = end + len("e+") >= len(self._text)  # As a number does.
            if not (may_go_on and self._read_more()):
                self._position = end
                return value

    def error(self, reason: str) -> OptionError:
        line = self._first_line + self._text.count("\n", 0, self._position)
        return OptionError(
            f"{self._name!r}, line {line}: {reason}. The file must be one JSON array, or have one JSON value on each"
            " line."
        )

    def _read_more(self) -> bool:
        """Drops what has been read, and at least doubles the rest. At the end of the file, it returns False."""
        wanted = max(_MIN_READ, len(self._text) - self._position)
        pieces = []
        while wanted > 0 and (piece := next(self._pieces, "")):
            pieces.append(piece)
            wanted -= len(piece)
        if not pieces:
            return False
        self._first_line += self._text.count("\n", 0, self._position)
        self._text = "".join([self._text[self._position :], *pieces])
        self._position = 0
        return True
