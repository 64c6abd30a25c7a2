"""Parses the formats of formats.py from a stream of text.

The parser is a generator that yields whenever it needs more text. So it reads like a parser of whole answers, and its
result cannot depend on where the pieces end.
"""

import json
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import regex

from autodeploy.config.guided_decoding import ReasoningState
from autodeploy.serve.parsing.deltas import AnswerParser
from autodeploy.serve.parsing.formats import ARGUMENTS, CALL_ID, PYTHON_TAG, ReasoningFormat, ToolCallFormat
from autodeploy.serve.parsing.tools import NAME, Tool, listed_strings

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]  # Run it with `yield from`, which gives its result.
Sink = Callable[[str], None]

_SPACE = " \t\r\n"
# A pattern must not end in something optional, or it could match before all of it has come.
_OBJECT_HEAD = rf'\s*\{{\s*"name"\s*:\s*"({NAME})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)'
_OBJECT_TAIL = r'\s*(?:,\s*"id"\s*:\s*"[^"]*"\s*)?\}'
_OTHER_HEAD = r'\s*(?=\{\s*"(?:name|arguments|parameters|type)")'
_NAMED_HEAD = rf"\s*({NAME})\s*(?:{regex.escape(CALL_ID)}\w*)?{regex.escape(ARGUMENTS)}\s*(?=\{{)"


@dataclass(frozen=True)
class ParserConfig:
    """What a `StreamParser` looks for in an answer."""

    reasoning: ReasoningFormat | None
    call_format: ToolCallFormat
    tools: dict[str, Tool]  # Those that may be called.
    has_response_format: bool  # Then the content follows that format, so no call can be inside it.


class StreamParser(AnswerParser):
    """Splits an answer into reasoning, content and tool calls.

    Args:
        config: The formats and tools to look for.
        state: Where the prompt has left the reasoning.
        hidden: As for `AnswerParser`.
    """

    def __init__(self, config: ParserConfig, state: ReasoningState, hidden: "regex.Pattern[str] | None") -> None:
        super().__init__(hidden, config.call_format.has_short_ids)
        self._config = config
        self._format = config.call_format
        self._tools = config.tools
        self._text = ""  # The answer so far.
        self._position = 0  # The text before this is parsed.
        self._is_last = False
        self._reading = self._answer(state)

    def _read(self, text: str, is_last: bool) -> None:
        self._text += text
        self._is_last = is_last
        next(self._reading, None)

    def _answer(self, state: ReasoningState) -> Reading[None]:
        if self._config.reasoning and state != "over":
            yield from self._reasoning(self._config.reasoning, state)
        if self._tools:
            yield from self._content_and_calls()
        while True:
            self._add_content(self._advance(len(self._text)))
            yield

    def _reasoning(self, markers: ReasoningFormat, state: ReasoningState) -> Reading[None]:
        if state == "ahead":
            opening = yield from self._take_marker(markers.begin)
            if not opening:
                return
        yield from self._skip("" if state == "begun" else _SPACE)
        has_ended = yield from self._until(markers.end, self._add_reasoning)
        if has_ended:
            self._position = self._text.index(markers.end, self._position) + len(markers.end)
            yield from self._skip("\n")

    def _content_and_calls(self) -> Reading[None]:
        """Parses for as long as another call may come."""
        begin = self._format.begin
        while True:
            has_calls = yield from self._calls()
            if has_calls:
                yield from self._skip(_SPACE)
                continue
            if not begin or self._config.has_response_format:
                return
            false_start = yield from self._take_marker(begin)
            if false_start:
                self._add_content(false_start[0])
            has_marker = yield from self._until(begin, self._add_content)
            if not has_marker:
                return

    def _calls(self) -> Reading[bool]:
        """Parses the calls that one marker opens, and returns whether there were any. If not, it consumes nothing."""
        start = self._position
        num_calls_before = self._num_calls
        if self._format.begin:
            opening = yield from self._take_marker(self._format.begin)
            if opening:
                yield from self._call_body()
        else:
            if num_calls_before:
                yield from self._take(r"\s*[;,]")
            else:
                yield from self._take_marker(PYTHON_TAG)
            yield from self._object_call()
        if self._num_calls == num_calls_before:
            self._position = start
            return False
        end = "]" if self._format.body == "array" else self._format.end
        if end:
            yield from self._take_marker(end)
        return True

    def _call_body(self) -> Reading[None]:
        match self._format.body:
            case "xml":
                yield from self._xml_call()
            case "named":
                yield from self._streamed_call(_NAMED_HEAD)
            case "object":
                yield from self._object_call()
            case "array":
                separator = yield from self._take(r"\s*\[")
                while separator:
                    is_call = yield from self._object_call()
                    if not is_call:
                        break
                    separator = yield from self._take(r"\s*,")

    def _streamed_call(self, head_pattern: str) -> Reading[bool]:
        """Parses a call whose name comes first, and streams its arguments.

        A call counts from the moment that its arguments open, so one that is cut short keeps what it has.
        """
        head = yield from self._peek(head_pattern)
        if not head or head[1] not in self._tools:
            return False
        self._position = head.end()
        self._add_call(head[1])
        yield from self._object(self._add_arguments)
        return True

    def _object_call(self) -> Reading[bool]:
        """Parses a call that is one JSON object, and returns whether there was one."""
        is_call = yield from self._streamed_call(_OBJECT_HEAD)
        if is_call:
            yield from self._take(_OBJECT_TAIL)
            return True
        # With its keys in another order, a call is known only at its end.
        start = self._position
        head = yield from self._take(_OTHER_HEAD)
        if head:
            yield from self._object(lambda text: None)
            if self._add_whole_call(self._text[start : self._position]):
                return True
        self._position = start
        return False

    def _add_whole_call(self, text: str) -> bool:
        """Adds the call that a complete JSON object stands for, and returns whether it is one."""
        match _parse_json(text):
            case {"name": str(name), **rest} if name in self._tools:
                arguments = rest.get("arguments", rest.get("parameters"))
                if not rest:
                    arguments = {}
                elif isinstance(arguments, str):
                    arguments = _parse_json(arguments)
                if isinstance(arguments, dict):
                    self._add_call(name, json.dumps(arguments, ensure_ascii=False))
                    return True
        return False

    def _xml_call(self) -> Reading[None]:
        """Parses a call in XML tags, and streams its arguments as JSON."""
        head = yield from self._take(rf"\s*<function=({NAME})>")
        if not head or head[1] not in self._tools:
            return
        tool = self._tools[head[1]]
        self._add_call(tool.name, "{")
        separator = ""
        while True:
            parameter = yield from self._take(r"\s*<parameter=([^>\n]+)>")
            if not parameter:
                break
            self._add_arguments(f"{separator}{json.dumps(parameter[1], ensure_ascii=False)}: ")
            is_whole = yield from self._xml_value(tool.alternatives(parameter[1]))
            if not is_whole:
                return
            separator = ", "
        closing = yield from self._take(r"\s*</function>")
        if not closing:  # Any other text ends the call too.
            closing = yield from self._peek(r"\s*\S")
        if closing:
            self._add_arguments("}")

    def _xml_value(self, schemas: list[dict[str, Any]]) -> Reading[bool]:
        """Parses the value of one parameter, and returns whether its closing tag came."""
        yield from self._take("\n")
        pieces: list[str] = []
        is_whole = yield from self._until("</parameter>", pieces.append)
        if is_whole:
            pieces.append(self._advance(self._text.index("</parameter>", self._position)))
            self._position += len("</parameter>")
        text = "".join(pieces).removesuffix("\n")
        if is_whole:
            self._add_arguments(json.dumps(_typed_value(text, schemas), ensure_ascii=False))
        else:
            self._add_arguments(json.dumps(text)[:-1])  # A string that is cut short has no closing quote.
        return is_whole

    def _advance(self, to: int) -> str:
        """Consumes the text up to a position, and returns it."""
        consumed = self._text[self._position : to]
        self._position = to
        return consumed

    def _peek(self, pattern: str) -> Reading["regex.Match[str] | None"]:
        """Waits until it is certain whether the pattern matches at the current position."""
        compiled = regex.compile(pattern)
        while True:
            found = compiled.match(self._text, self._position, partial=not self._is_last)
            if not found or not found.partial:
                return found
            yield

    def _take(self, pattern: str) -> Reading["regex.Match[str] | None"]:
        """Does what `_peek` does, and consumes the match."""
        found = yield from self._peek(pattern)
        if found:
            self._position = found.end()
        return found

    def _take_marker(self, marker: str) -> Reading["regex.Match[str] | None"]:
        return self._take(rf"\s*{regex.escape(marker)}")

    def _skip(self, characters: str) -> Reading[None]:
        """Consumes these characters, and waits for the first other one."""
        while True:
            rest = self._text[self._position :].lstrip(characters)
            self._position = len(self._text) - len(rest)
            if rest or self._is_last:
                return
            yield

    def _until(self, marker: str, sink: Sink) -> Reading[bool]:
        """Passes on the text before the marker, but for the space at its end. Returns whether the marker came."""
        while True:
            found = self._text.find(marker, self._position)
            if found >= 0:
                sink(self._advance_without_space(found))
                return True
            if self._is_last:
                sink(self._advance(len(self._text)))
                return False
            # Hold back an end that may be the start of the marker.
            rest = self._text[self._position :]
            num_held = next(size for size in range(len(marker) - 1, -1, -1) if rest.endswith(marker[:size]))
            sink(self._advance_without_space(len(self._text) - num_held))
            yield

    def _advance_without_space(self, to: int) -> str:
        """Does what `_advance` does, but leaves the whitespace before that position."""
        consumed = self._text[self._position : to].rstrip()
        self._position += len(consumed)
        return consumed

    def _object(self, sink: Sink) -> Reading[None]:
        """Passes on a JSON object as it comes. If its brackets do not close, the next marker ends it."""
        depth = 0
        is_quoted = False
        is_escaped = False
        while True:
            for position in range(self._position, len(self._text)):
                character = self._text[position]
                if is_escaped:
                    is_escaped = False
                elif character == '"':
                    is_quoted = not is_quoted
                elif is_quoted:
                    is_escaped = character == "\\"
                elif character == "<":
                    sink(self._advance(position))
                    return
                elif character == "{":
                    depth += 1
                elif character == "}":
                    depth -= 1
                if depth == 0:
                    sink(self._advance(position + 1))
                    return
            sink(self._advance(len(self._text)))
            if self._is_last:
                return
            yield


_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_JSON_TYPES: dict[type, set[str]] = {
    str: set(),
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    type(None): {"null"},
    list: {"array"},
    dict: {"object"},
}


def _typed_value(text: str, schemas: list[dict[str, Any]]) -> Any:
    """Returns the value that the text of an XML parameter stands for. Only the schema tells "12" from 12."""
    value = _parse_json(_PYTHON_LITERALS.get(text, text), default=text)
    allowed_types = set()
    for schema in schemas:
        if listed_strings(schema):
            allowed_types.add("string")
        else:
            allowed_types.add(str(schema.get("type")))
    if "string" in allowed_types and _JSON_TYPES[type(value)].isdisjoint(allowed_types):
        return text
    return value


def _parse_json(text: str, default: Any = None) -> Any:
    """Returns the value of a JSON text, or `default` if it is not valid."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # Python reads more than can be sent on.
        return value
    return default
