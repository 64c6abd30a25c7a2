"""Reads a text file as people save it."""

import io
import json
import re
import sys
from pathlib import Path

from autodeploy.errors import OptionError


def read_text(name: str) -> str:
    """Reads a file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ends.

    Args:
        name: The file's path, or - for standard input.

    Returns:
        The text, in which every line end is a line feed.

    Raises:
        OptionError: If the file is in none of those encodings. The message names the line.
        OSError: If it cannot be opened.
    """
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    try:
        # No one codec reads both UTF-8 and the UTF-16 that PowerShell writes, so `json` names it, as for `json.loads`.
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)
        line = len(re.split(r"\r\n|\r|\n", before))
        raise OptionError(
            f"{name!r}, line {line}: this is not {error.encoding} text. Save the file as UTF-8."
        ) from None
