"""Layouts: the fixed texts of a format, with slots such as `$name` for what differs from call to call.

A layout is compared and matched piece by piece, without regard to whitespace. A piece is a marker such as
`<tool_call>`, a slot, a word or a sign.
"""

import regex

from autodeploy.serve.parsing.tools import NAME_PATTERN

NAME = "$name"  # Of the function.
KEY = "$key"  # The name of a parameter.
ARGUMENTS = "$arguments"
ID = "$id"  # Of the call.
INDEX = "$index"  # The call's number.

MARKER = regex.compile(r'<\|[^<>\s]*>|<[^<>="$\n]+>|\[/?[A-Z_]+\]')
SLOT = regex.compile(r"(\$(?:name|key|arguments|id|index)\b)")
NAME_GROUP = rf"(?P<name>{NAME_PATTERN})"

_PIECE = regex.compile(rf"{MARKER.pattern}|\$?\w+|`+|\S")
_SLOT_PATTERNS = {
    NAME: NAME_GROUP,
    KEY: r"(?P<key>[^<>\s][^<>\n]*?)",  # If it could start with a space, a run of spaces would take cubic time.
    ID: r"[\w-]+",
    INDEX: r"(?P<index>\d+)",
}


def pieces(text: str) -> list[str]:
    return _PIECE.findall(text)


def markers(text: str) -> list[str]:
    return MARKER.findall(text)


def is_marker(text: str) -> bool:
    return bool(MARKER.fullmatch(text))


def fixed_start(layout: str) -> str:
    """Returns what stands before a layout's first slot."""
    return SLOT.split(layout)[0].strip()


def filled_id(layout: str, name: str, index: str) -> str:
    return layout.replace(INDEX, index).replace(NAME, name)


def pattern(layout: str) -> str:
    """Returns a regex that matches a layout with any whitespace between its pieces, and none around it."""
    parts = pieces(layout)
    result = r"\s*".join(_SLOT_PATTERNS.get(part) or regex.escape(part) for part in parts)
    if parts and parts[-1] in _SLOT_PATTERNS:  # Only the next character shows that all of it has come.
        result += r"(?=[^\w.:/-])"
    return result


def split_start(text: str, other: str) -> tuple[str, str]:
    """Splits a text after the pieces with which the other text starts too."""
    position = 0
    for found, piece in zip(_PIECE.finditer(text), pieces(other), strict=False):
        if found[0] != piece:
            break
        position = found.end()
    return text[:position], text[position:]


def split_end(text: str, other: str) -> tuple[str, str]:
    """Splits a text before the pieces with which the other text ends too."""
    position = len(text)
    for found, piece in zip(reversed(list(_PIECE.finditer(text))), reversed(pieces(other)), strict=False):
        if found[0] != piece:
            break
        position = found.start()
    return text[:position], text[position:]
