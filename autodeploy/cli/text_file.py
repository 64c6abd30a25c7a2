"""Reads a text file as people save it."""

import io
import json
import sys
from pathlib import Path

from autodeploy.errors import OptionError


def read_text(name: str) -> str:
    """UTF-8, UTF-16 or UTF-32, with any line ends. The name - is standard input."""
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    try:
        return io.StringIO(data.decode(json.detect_encoding(data)), newline=None).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise OptionError(
            f"{name!r}, line {line}: this is not {error.encoding} text. Save the file as UTF-8."
        ) from None
