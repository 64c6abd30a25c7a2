"""Reads a text file as people save it."""

import io
import json
import sys
from pathlib import Path

from autodeploy.errors import OptionError


def read_text(name: str) -> str:
    """UTF-8, UTF-16 or UTF-32, with any line ends. The name - is standard input."""
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    encoding = json.detect_encoding(data)
    try:
        return _with_plain_line_ends(data.decode(encoding))
    except UnicodeDecodeError as error:
        before = data[: len(data) - len(error.object) + error.start].decode(encoding)  # The error may leave out a BOM.
        line = _with_plain_line_ends(before).count("\n") + 1
        raise OptionError(
            f"{name!r}, line {line}: this is not {error.encoding} text. Save the file as UTF-8."
        ) from None


def _with_plain_line_ends(text: str) -> str:
    return io.StringIO(text, newline=None).read()
