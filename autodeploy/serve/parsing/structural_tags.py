"""Builds the parts of a structural tag. The engine compiles the tag into a grammar."""

import json
from typing import Any

from autodeploy.config.guided_decoding import GrammarError

Format = dict[str, Any]  # One node of a structural tag, which its specification calls a format.

_MAX_CHARACTERS = 1_000_000  # Far more than the engine compiles, so nothing is lost by giving up there.


class Budget:
    """Bounds the size of a tag while it is built. A tool's definitions may be repeated for each parameter."""

    def __init__(self) -> None:
        self._left = _MAX_CHARACTERS

    def spend(self, part: Format) -> Format:
        self._left -= len(json.dumps(part, ensure_ascii=False))
        if self._left < 0:
            raise GrammarError("The tools' schemas are too large to be enforced. Send fewer tools, or smaller ones.")
        return part


def sequence(*parts: Format | str) -> Format:
    """Matches the parts one after another. A string stands for itself."""
    elements = []
    for part in parts:
        if not isinstance(part, str):
            elements.append(part)
            continue
        # The lexer never steps back, so whitespace that several options start with must be a lexeme of its own.
        text = part.lstrip()
        elements += [_constant(piece) for piece in (part.removesuffix(text), text) if piece]
    if len(elements) == 1:
        return elements[0]
    return {"type": "sequence", "elements": elements or [_constant("")]}


def either(*parts: Format) -> Format:
    """Matches any one of the parts."""
    if len(parts) == 1:
        return parts[0]
    return {"type": "or", "elements": list(parts)}


def optional(*parts: Format | str) -> Format:
    return either(sequence(*parts), sequence())


def several(part: Format, separator: str, at_least_one: bool = True) -> Format:
    """Matches a part any number of times, with a separator between them."""
    return {
        "type": "tags_with_separator",
        "tags": [tag("", part)],
        "separator": separator,
        "at_least_one": at_least_one,
    }


def tag(begin: str, content: Format, end: str = "") -> Format:
    """Matches content between two strings. Free text as the content ends at the second."""
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def any_text(excludes: list[str]) -> Format:
    return {"type": "any_text", "excludes": excludes}


def matching(pattern: str) -> Format:
    return {"type": "regex", "pattern": pattern}


def json_value(schema: dict[str, Any], is_strict: bool) -> Format:
    return {"type": "json_schema", "json_schema": schema | {"x-guidance": {"lenient": not is_strict}}}


def _constant(text: str) -> Format:
    return {"type": "const_string", "value": text}
