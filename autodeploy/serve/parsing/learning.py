"""Derives the description of a tool-call format from the texts that a chat template writes for made-up calls.

What is the same around two calls of one turn belongs to each call, and the rest to the turn. In the same way, what is
the same around two arguments belongs to each parameter.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import regex

from autodeploy.serve.parsing import layout
from autodeploy.serve.parsing.description import (
    CDATA,
    Body,
    JsonArguments,
    JsonCall,
    KeywordParameters,
    ToolCallFormat,
    XmlParameters,
)
from autodeploy.serve.parsing.layout import ARGUMENTS, ID, INDEX, KEY, NAME, split_end, split_start
from autodeploy.serve.parsing.value_types import parse_json, parse_literal

FUNCTIONS = ("probe_first", "probe_second")
IDS = ("probe1234", "probe5678")
KEYS = ("probe_z", "probe_a")  # Not in order, which shows whether a template sorts them.
TEXTS = ("probe value", "probe words")

# Returns the text of a turn with a call for each dict of arguments, or "" if the template cannot write that.
WriteCalls = Callable[..., str]

_STRINGS = dict(zip(KEYS, TEXTS, strict=True))
_NUMBERS = dict(zip(KEYS, (731, 846), strict=True))
_FLAT_OBJECT = regex.compile(r"\{[^{}]*\}")
_NAMING_ID = f"functions.{NAME}:{INDEX}"  # What Kimi's API has defined for a template that writes no name but the id.


class _UnknownFormatError(Exception):
    """The texts fit none of the kinds of format."""


def learn_call_format(write: WriteCalls, turn_end: str) -> ToolCallFormat | None:
    """Returns the format in which a template writes calls, or None if it cannot be described.

    Args:
        write: Renders calls of `FUNCTIONS` with `IDS`, from the place at which the model would start to write.
        turn_end: What the template writes after the content of a plain answer.
    """
    two_calls = write(_STRINGS, _STRINGS)
    is_single = two_calls.count(TEXTS[0]) != 2
    text = write(_STRINGS) if is_single else two_calls
    try:
        body, text = _json_body(_with_slots(text)) or _parameters_body(write, _with_slots(text))
    except _UnknownFormatError:
        return None
    text = regex.sub(r"\b[012]\b", INDEX, text)
    id_layout = ""
    if NAME not in text + str(body):
        id_layout = _NAMING_ID
        text = text.replace(ID, id_layout)
    if NAME not in text + str(body):
        return None
    call_format = _divided(text.split(ARGUMENTS), turn_end)
    return replace(call_format, body=body, is_single=is_single, id_layout=id_layout)


def _with_slots(text: str) -> str:
    for function, call_id in zip(FUNCTIONS, IDS, strict=True):
        text = text.replace(function, NAME).replace(call_id, ID)
    return text


def _divided(around_bodies: list[str], turn_end: str) -> ToolCallFormat:
    """Divides the texts before, between and after the bodies of calls into the parts of a format."""
    before, *between, after = around_bodies
    after, shared_end = split_end(after, turn_end)
    if turn_end.strip() and not shared_end:  # The template may start another turn.
        after, shared_end, _ = after.partition(turn_end.strip())
    if between:
        begin, head = split_end(before, between[0])
        middle = split_end(between[0], head)[0]
        tail, separator = split_start(middle, after)
        end = split_start(after, tail)[1]
    else:
        head = before.lstrip()
        begin = before.removesuffix(head)
        tail, separator, end = after, "", ""

    if not begin.strip():
        if head.startswith("[") and tail.rstrip().endswith("]") and not layout.MARKER.match(head):
            # It is a list, though the template writes only one call in it.
            return ToolCallFormat("[", head[1:], tail=tail.rstrip()[:-1], separator=", ", end="]")
        if regex.match(r"\w", head) and begin == " ":  # The head continues the prompt's last line.
            head = begin + head
            separator = separator.removesuffix(begin)
        begin = ""
        if turn_end.strip() and not shared_end:  # A turn with calls has an end token of its own.
            if between:
                end = _without_last_marker(end)
            else:
                tail = _without_last_marker(tail)
    return ToolCallFormat(begin.lstrip(), head, tail=tail.rstrip(), separator=separator, end=end.rstrip())


def _without_last_marker(text: str) -> str:
    return regex.sub(rf"(?:{layout.MARKER.pattern})\s*\Z", "", text)


def _json_body(text: str) -> tuple[Body, str] | None:
    """If the arguments are JSON, returns the body, and the text with the slot `ARGUMENTS` in place of each body."""
    text = _FLAT_OBJECT.sub(lambda found: ARGUMENTS if parse_literal(found[0]) == _STRINGS else found[0], text)
    if ARGUMENTS not in text:
        return None
    for found in _FLAT_OBJECT.finditer(text):
        fields = parse_json(found[0].replace(ARGUMENTS, json.dumps(ARGUMENTS)))
        if isinstance(fields, dict) and ARGUMENTS in fields.values() and NAME in fields.values():
            slots = tuple((key, INDEX if str(value).isdigit() else str(value)) for key, value in fields.items())
            return JsonCall(slots), _FLAT_OBJECT.sub(lambda call: ARGUMENTS if ARGUMENTS in call[0] else call[0], text)
    return JsonArguments(), text


def _parameters_body(write: WriteCalls, text: str) -> tuple[Body, str]:
    """Does the same for arguments that are written one by one."""
    string_begin, string_end, separator = _parameter_layout(write, _STRINGS)
    other_begin = _parameter_layout(write, _NUMBERS)[0]
    escaped = write({KEYS[0]: "<\\\n"})
    habits: dict[str, Any] = {
        "has_python_literals": "True" in write({KEYS[0]: True}),
        "is_sorted": text.find(KEYS[1]) < text.find(KEYS[0]),
    }
    body: Body
    if string_begin.startswith(KEY):
        assign = other_begin.removeprefix(KEY).removesuffix(string_end)
        if not (assign.strip() and separator.strip()):
            raise _UnknownFormatError
        body = KeywordParameters(assign, separator, string_end or '"', "\\\\" in escaped, **habits)
    elif string_end.strip() and not separator.strip():
        body = XmlParameters(string_begin, other_begin, string_end, separator, CDATA[0] in escaped, **habits)
    else:
        raise _UnknownFormatError

    parameters = [string_begin.replace(KEY, key) + value + string_end for key, value in _STRINGS.items()]
    written = separator.join(sorted(parameters) if body.is_sorted else parameters)
    if written not in text:
        raise _UnknownFormatError
    return body, regex.sub(rf"\s*{regex.escape(written)}", ARGUMENTS, text)


def _parameter_layout(write: WriteCalls, arguments: dict[str, Any]) -> tuple[str, str, str]:
    """Returns what stands before and after each of two values, and between the two parameters."""
    texts = regex.split("|".join([*arguments, *map(str, arguments.values())]), write(arguments))
    if len(texts) != 5:
        raise _UnknownFormatError
    before, after_key, between, _, after = texts
    between, before_key = split_end(between, before)
    end, separator = split_start(between, after)
    return before_key + KEY + after_key, end, separator
