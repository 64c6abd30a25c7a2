"""Reads a text file as people save it."""

import codecs
import io
import json
import sys
from collections.abc import Generator
from pathlib import Path
from typing import IO

from autodeploy.errors import OptionError

# A file is decoded ahead of its lines. So bad bytes become a character that no good ones give, to be found in its line.
_UNDECODABLE = "\udfff"
codecs.register_error("autodeploy.mark", lambda error: (_UNDECODABLE, error.end))  # type: ignore[attr-defined]


def read_text(name: str) -> str:
    """Returns the whole text of a file, or for - of standard input, as `read_pieces` reads it.

    Raises:
        OptionError: If it is no such text.
        OSError: If it cannot be opened.
    """
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    return "".join(read_pieces(name, io.BytesIO(data)))


def read_pieces(name: str, file: IO[bytes], max_length: int = -1) -> Generator[str, None, None]:
    """Reads a file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ends.

    Args:
        name: The file's path, for errors.
        file: The file, which is read from its start and left open.
        max_length: If it is given, a longer line comes in pieces of so many characters.

    Yields:
        Each line. Every line end is a line feed.

    Raises:
        OptionError: If the file is in none of those encodings. The message names the line.
    """
    file.seek(0)
    # No one codec reads both UTF-8 and the UTF-16 that PowerShell writes, so `json` names it, as for `json.loads`.
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors="autodeploy.mark")
    number = 1
    try:
        while piece := text.readline(max_length):
            if _UNDECODABLE in piece:
                found = encoding.removesuffix("-sig")
                raise OptionError(f"{name!r}, line {number}: this is not {found} text. Save the file as UTF-8.")
            yield piece
            number += piece.endswith("\n")
    finally:
        if not file.closed:
            text.detach()
