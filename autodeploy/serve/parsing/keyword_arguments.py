"""Reads arguments that are written as a list such as `city="Oslo", days=2`, and streams them as JSON."""

import json
from typing import Any

import regex

from autodeploy.serve.parsing import layout
from autodeploy.serve.parsing.call_patterns import KEYWORD, CallPatterns
from autodeploy.serve.parsing.description import KeywordParameters
from autodeploy.serve.parsing.json_arguments import read_object, read_string
from autodeploy.serve.parsing.reader import SPACE, Found, Reader, Reading, Sink, literal
from autodeploy.serve.parsing.tools import Tool
from autodeploy.serve.parsing.value_types import ValueSet, parse_json, parse_literal

_TEXT = regex.compile(r"\S")
_ESCAPED = regex.compile(r"""(?:[^\\\n]|\\[nrt\\"']|\\u[0-9a-fA-F]{4})*""")


class KeywordArguments:
    """The arguments of one call, from after its head.

    Some templates do not escape their strings. A quote then ends a string only where another parameter or the end of
    the call follows. The grammar of a strict tool leaves no such doubt.

    Args:
        reader: The answer.
        syntax: How the arguments are written.
        patterns: The patterns for the whole call.
        tool: The tool that is called.
        add_arguments: Takes each piece of the JSON.
    """

    def __init__(
        self, reader: Reader, syntax: KeywordParameters, patterns: CallPatterns, tool: Tool, add_arguments: Sink
    ) -> None:
        self._reader = reader
        self._syntax = syntax
        self._patterns = patterns
        self._tool = tool
        self._add_arguments = add_arguments
        self._names: set[str] = set()  # Of the parameters so far.
        self._closer = "".join(layout.pieces(patterns.format.tail)[:1])
        self._separator = syntax.separator.strip()
        key = KEYWORD + layout.pattern(syntax.assign)
        self._first_key = regex.compile(key)
        self._next_key = regex.compile(rf"{layout.pattern(syntax.separator)}\s*{key}")
        self._last = regex.compile(rf"(?:{layout.pattern(syntax.separator)}\s*)?(?={regex.escape(self._closer)})")

    def read(self) -> Reading[None]:
        """Parses up to the call's tail. A call that is cut short stays open."""
        reader = self._reader
        self._add_arguments("{")
        key = yield from reader.take(self._first_key)
        while key:
            if self._names:
                self._add_arguments(", ")
            self._names.add(key["key"])
            self._add_arguments(f"{json.dumps(key['key'], ensure_ascii=False)}: ")
            is_whole = yield from self._value(self._tool.schemas.values(key["key"]))
            if not is_whole:
                return
            key = yield from reader.take(self._next_key)
        closing = yield from reader.take(self._last)
        if not closing:
            closing = yield from reader.peek(self._patterns.markers)
        more_text = yield from reader.peek(_TEXT)
        if closing or (reader.is_complete and not more_text):
            self._add_arguments("}")

    def _value(self, allowed: ValueSet) -> Reading[bool]:
        """Parses one value, and returns whether all of it came."""
        reader = self._reader
        marker = self._syntax.quote_marker
        first = yield from reader.run(SPACE)
        if first in ("[", "{"):
            yield from read_object(reader, self._patterns.markers, self._add_arguments, marker)
            return True
        quote = yield from reader.take(literal(marker, '"', "'"))
        if not quote:
            text, is_whole = yield from self._bare_text()
            if is_whole:
                self._add_arguments(json.dumps(_bare_value(text, allowed), ensure_ascii=False))
            return is_whole
        text, is_whole = yield from self._string(quote[0])
        if is_whole:
            self._add_arguments(json.dumps(allowed.retyped(text), ensure_ascii=False))
        else:
            self._add_arguments(json.dumps(text)[:-1])  # A string that is cut short has no closing quote.
        return is_whole

    def _bare_text(self) -> Reading[tuple[str, bool]]:
        """Consumes a value that has no quotes. Returns it, and whether all of it came."""
        reader = self._reader
        start = reader.position
        opener = "(" if self._closer == ")" else ""
        depth = 0  # Of the value's own parentheses.
        signs = literal(opener, self._separator, self._closer, *self._patterns.closers)
        while True:
            found = yield from reader.until(signs)
            if not found:
                return reader.slice(start, reader.position).strip(), reader.is_complete
            if found.marker == opener or (depth and found.marker in (self._separator, self._closer)):
                depth += {opener: 1, self._closer: -1}.get(found.marker, 0)
                reader.position = found.end
                continue
            reader.position = found.start
            is_end = found.marker != self._separator
            is_end = is_end or bool((yield from reader.peek(self._next_key)) or (yield from reader.peek(self._last)))
            if is_end:
                return reader.slice(start, found.start).strip(), True
            reader.position = found.end

    def _string(self, quote: str) -> Reading[tuple[str, bool]]:
        """Consumes a string from after its opening quote. Returns it, and whether all of it came."""
        reader = self._reader
        start = reader.position
        if quote == self._syntax.quote_marker:
            closing = yield from reader.until(literal(quote))
        elif self._syntax.has_escapes or self._syntax.quote_marker or self._tool.is_strict:
            pieces: list[str] = []
            is_closed = yield from read_string(reader, quote, pieces.append)
            return _decoded("".join(pieces)), is_closed
        else:
            closing = yield from self._closing_quote(quote)
        if not closing:
            return reader.slice(start, reader.position), False
        reader.position = closing.end
        text = reader.slice(start, closing.start)
        if quote != self._syntax.quote_marker and _is_escaped(text, quote):  # The model escapes, unlike its template.
            text = _decoded(regex.sub(r"""\\.|["]""", _as_json_escape, text))
        return text, True

    def _closing_quote(self, quote: str) -> Reading[Found | None]:
        """Finds the quote that ends a string without escapes."""
        reader = self._reader
        last: Found | None = None  # The last quote that the start of the call's tail follows.
        last_with_end: Found | None = None  # The last one that all of the tail and the end follow.
        while True:
            found = yield from reader.until(literal(quote))
            if not found:
                return last_with_end or last
            reader.position = found.end
            key = yield from reader.peek(self._next_key)
            if key and self._may_follow(key["key"]):
                return found
            is_last = yield from reader.peek(self._last)
            if is_last:
                last = found
                ends_call = yield from reader.peek(self._patterns.after_arguments)
                if ends_call:
                    return found
                has_end = yield from reader.peek(self._patterns.tail_and_end)
                if has_end:
                    last_with_end = found

    def _may_follow(self, name: str) -> bool:
        schemas = self._tool.schemas
        return name not in self._names and (name in schemas.properties or schemas.is_open)


def _bare_value(text: str, allowed: ValueSet) -> Any:
    """Returns the value of a text without quotes. A tuple is a list."""
    if text.startswith("(") and text.endswith(")"):
        items = parse_literal(f"[{text[1:-1]}]")
        if isinstance(items, list) and items in allowed:
            return items
    return allowed.read_unquoted(text)


def _is_escaped(text: str, quote: str) -> bool:
    """Whether a string has only common escapes, and nothing that would need one."""
    return bool(_ESCAPED.fullmatch(text)) and quote not in regex.sub(r"\\.", "", text)


def _as_json_escape(found: "regex.Match[str]") -> str:
    return {'"': '\\"', "\\'": "'"}.get(found[0], found[0])


def _decoded(escaped: str) -> str:
    """Returns the string that has this JSON between its quotes. Half of a surrogate pair stays an escape."""
    text = parse_json(f'"{escaped}"')
    return text if isinstance(text, str) else escaped
