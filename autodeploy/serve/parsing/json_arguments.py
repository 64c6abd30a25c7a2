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
_CLOSER = literal("}", "]", "</")
_PYTHON_LITERAL = literal(*PYTHON_LITERALS)


def read_object(reader: Reader, markers: Pattern, sink: Sink) -> Reading[None]:
    """Passes on the JSON object that starts at the reader's position.

    Args:
        reader: The answer.
        markers: Matches the markers around calls. Brackets that are still open at one of them are closed.
        sink: Takes each piece of the JSON.
    """
    closers: list[str] = []
    while True:
        character = yield from reader.run(_PLAIN, sink)
        if not character:
            if reader.is_complete:
                sink("".join(reversed(closers)))
            return
        if character in "<[":
            marker = yield from reader.look(markers)
            if marker:
                sink("".join(reversed(closers)))
            if marker or character == "<":
                return
        if character in "\"'":
            is_closed = yield from _string(reader, character, sink)
            if not is_closed:
                return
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


def _count_bracket(bracket: str, closers: list[str]) -> None:
    """Updates the stack of awaited brackets. Even in a broken object, a brace closes the last open one."""
    if bracket in _CLOSERS:
        closers.append(_CLOSERS[bracket])
        return
    while bracket == "}" and closers[-1] == "]":
        closers.pop()
    if closers[-1] == bracket:
        closers.pop()


def _word(reader: Reader, sink: Sink) -> Reading[None]:
    word = yield from reader.take(_PYTHON_LITERAL)
    if word:
        sink(PYTHON_LITERALS[word[0]])
    else:
        sink(reader.advance(reader.position + 1))


def _string(reader: Reader, quote: str, sink: Sink) -> Reading[bool]:
    """Passes on a string in double quotes and with JSON's escapes, and returns whether it was closed."""
    reader.position += 1
    sink('"')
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
            sink('"')
            return True
        sink(json.dumps(character)[1:-1])
