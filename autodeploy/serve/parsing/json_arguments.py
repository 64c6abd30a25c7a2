"""Streams the JSON of a call's arguments, and mends those slips of a model that can mean only one thing.

Valid JSON passes unchanged. So does what is past mending, which the caller can tell because it is not valid.
"""

import json

import regex

from autodeploy.serve.parsing.reader import Pattern, Reader, Reading, Sink, literal
from autodeploy.serve.parsing.value_types import PYTHON_LITERALS

_CLOSERS = {"{": "}", "[": "]"}
_PLAIN = regex.compile(r"""[^"'{}\[\],<TFN]*""")
_PLAIN_IN_STRING = regex.compile(r"""[^"'\\\x00-\x1f]*""")
_ESCAPE = regex.compile(r"""\\(?:["'\\/bfnrt]|u[0-9a-fA-F]{4})""")
_BARE_KEY = regex.compile(r"""([^"'<{}\[\],:\n]+):""")
_CLOSER = literal("}", "]", "</")
_PYTHON_LITERAL = literal(*PYTHON_LITERALS)


def read_object(reader: Reader, markers: Pattern, sink: Sink, quote_marker: str = "") -> Reading[None]:
    """Passes on the JSON object or array that starts at the reader's position.

    Args:
        reader: The answer.
        markers: Matches the markers around calls. Brackets that are still open at one of them are closed.
        sink: Takes each piece of the JSON.
        quote_marker: A marker that may stand around a string in place of quotes. Keys then need no quotes.
    """
    closers: list[str] = []
    while True:
        character = yield from reader.run(_PLAIN, sink)
        if not character:
            if reader.is_complete:
                sink("".join(reversed(closers)))
            return
        if quote_marker and (yield from reader.take(literal(quote_marker))):
            is_closed = yield from _marked_string(reader, quote_marker, sink)
            if not is_closed:
                return
            continue
        if character in "<[":
            marker = yield from reader.look(markers)
            if marker:
                sink("".join(reversed(closers)))
            if marker or character == "<":
                return
        if character in "\"'":
            reader.position += 1
            sink('"')
            is_closed = yield from read_string(reader, character, sink)
            if not is_closed:
                return
            sink('"')
        elif character in "TFN":
            yield from _word(reader, sink)
        elif character == ",":
            reader.position += 1
            is_trailing = yield from reader.peek(_CLOSER)
            if not is_trailing:
                sink(",")
        else:
            sink(reader.advance(reader.position + 1))
            _count_bracket(character, closers)
            if not closers:
                return
        if quote_marker and character in "{," and closers[-1] == "}":
            key = yield from reader.take(_BARE_KEY)
            if key:
                sink(f"{json.dumps(key[1], ensure_ascii=False)}:")


def _count_bracket(bracket: str, closers: list[str]) -> None:
    """Updates the stack of awaited brackets. Even in a broken object, a brace closes the last open one."""
    if bracket in _CLOSERS:
        closers.append(_CLOSERS[bracket])
        return
    while bracket == "}" and closers[-1] == "]" and len(closers) > 1:
        closers.pop()
    if closers[-1] == bracket:
        closers.pop()


def _word(reader: Reader, sink: Sink) -> Reading[None]:
    word = yield from reader.take(_PYTHON_LITERAL)
    if word:
        sink(PYTHON_LITERALS[word[0]])
    else:
        sink(reader.advance(reader.position + 1))


def _marked_string(reader: Reader, marker: str, sink: Sink) -> Reading[bool]:
    """Passes on, as JSON, a string that has no escapes and ends at a marker. Returns whether it was closed."""
    start = reader.position
    closing = yield from reader.until(literal(marker))
    if not closing:
        sink(json.dumps(reader.slice(start, reader.position))[:-1])
        return False
    sink(json.dumps(reader.slice(start, closing.start), ensure_ascii=False))
    reader.position = closing.end
    return True


def read_string(reader: Reader, quote: str, sink: Sink) -> Reading[bool]:
    """Passes on the rest of a string with JSON's escapes and without its quote, and returns whether it was closed."""
    while True:
        character = yield from reader.run(_PLAIN_IN_STRING, sink)
        if not character:
            return False
        escape = yield from reader.look(_ESCAPE)
        if escape:
            reader.position += escape.end()
            sink(escape[0].replace("\\'", "'"))
            continue
        reader.position += 1
        if character == quote:
            return True
        sink(json.dumps(character)[1:-1])
