"""Parses content, and tool calls in the formats of formats.py, from a stream of text."""

import json
from dataclasses import dataclass

import regex

from autodeploy.serve.parsing.deltas import AnswerParser
from autodeploy.serve.parsing.formats import ARGUMENTS, CALL_ID, PYTHON_TAG, ToolCallFormat
from autodeploy.serve.parsing.json_arguments import read_object
from autodeploy.serve.parsing.reader import SPACE, Pattern, Reader, Reading, literal
from autodeploy.serve.parsing.tools import NAME, Tool
from autodeploy.serve.parsing.value_types import parse_json
from autodeploy.serve.parsing.xml_arguments import AFTER_FUNCTION, FUNCTION, FUNCTION_BEGIN, XmlArguments

_OBJECT_HEAD = regex.compile(rf'\{{\s*"name"\s*:\s*"({NAME})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)')
_OBJECT_TAIL = regex.compile(r'(?:,\s*"id"\s*:\s*"[^"]*"\s*)?\}')
_OTHER_HEAD = regex.compile(r"""(?=\{\s*["'](?:name|arguments|parameters|type)["'])""")
_NAMED_HEAD = regex.compile(rf"({NAME})\s*(?:{regex.escape(CALL_ID)}\w*)?{regex.escape(ARGUMENTS)}\s*(?=\{{)")
_PYTHON_TAG = literal(PYTHON_TAG)
_SEPARATOR = literal(";", ",")
_ARRAY_BEGIN = literal("[")
_ARRAY_END = literal("]")


@dataclass(frozen=True)
class ParserConfig:
    """What a `StreamParser` looks for in an answer."""

    call_format: ToolCallFormat
    tools: dict[str, Tool]  # Those that may be called.
    is_single: bool = False  # Then any call but the first stays text.
    has_response_format: bool = False  # Then the content follows that format, so no call can be inside it.


def call_openings(call_format: ToolCallFormat) -> list[str]:
    """Returns the texts with which a call may start in the middle of an answer, also if its marker is left out."""
    if call_format.body == "xml":
        return [call_format.begin, FUNCTION_BEGIN]
    if call_format.end:
        return [call_format.begin, '{"name"']
    return [call_format.begin]


class StreamParser(AnswerParser):
    """Splits an answer, after its reasoning, into content and tool calls.

    Args:
        config: The format and the tools to look for.
        hidden: As for `AnswerParser`.
    """

    def __init__(self, config: ParserConfig, hidden: "Pattern | None" = None) -> None:
        super().__init__(hidden, config.call_format.has_short_ids)
        self._config = config
        self._format = config.call_format
        self._tools = config.tools
        self._begin = literal(self._format.begin)
        self._end = literal(self._format.end)
        self._markers = literal(self._format.begin, self._format.end)
        self._reader = Reader()
        self._tried = 0  # No whole object is read again from before here, which keeps the cost linear.
        self._reading = self._answer()

    def _read(self, text: str, is_last: bool) -> None:
        self._reader.add(text, is_last, self._is_complete)
        next(self._reading, None)

    def _answer(self) -> Reading[None]:
        yield from self._content_and_calls()
        while True:
            self._add_content(self._reader.rest())
            yield

    def _content_and_calls(self) -> Reading[None]:
        """Parses for as long as another call may come."""
        reader = self._reader
        openings = literal(*call_openings(self._format))
        while not (self._config.is_single and self._num_calls):
            has_calls = yield from self._marked_calls()
            if has_calls:
                yield from reader.run(SPACE)
                continue
            if not self._format.begin or self._config.has_response_format:
                return
            start = reader.position
            false_start = yield from reader.take(openings)
            if false_start:
                self._add_content(reader.slice(start, reader.position))
            opening = yield from reader.until(openings, self._add_content)
            if not opening:
                return

    def _marked_calls(self) -> Reading[bool]:
        """Parses the calls that one marker opens, and returns whether there were any. If not, it consumes nothing."""
        reader = self._reader
        start = reader.position
        num_calls_before = self._num_calls
        if self._format.begin:
            marker = yield from reader.take(self._begin)
            if marker:
                yield from self._call_body()
            elif not self._config.has_response_format:
                yield from self._call_without_marker()
        else:
            yield from reader.take(_SEPARATOR if num_calls_before else _PYTHON_TAG)
            yield from self._object_call()
        if self._num_calls == num_calls_before:
            reader.position = start
            return False
        if self._format.body == "array":
            yield from reader.take(_ARRAY_END)
        elif self._format.end:
            yield from reader.take(self._end)
        return True

    def _call_body(self) -> Reading[None]:
        match self._format.body:
            case "xml":
                head = yield from self._reader.take(FUNCTION)
                if head and head[1] in self._tools:
                    yield from self._xml_call(head[1])
            case "named":
                yield from self._streamed_call(_NAMED_HEAD)
            case "object":
                yield from self._object_call()
            case "array":
                separator = yield from self._reader.take(_ARRAY_BEGIN)
                while separator:
                    is_call = yield from self._object_call()
                    if not is_call:
                        break
                    separator = yield from self._reader.take(_SEPARATOR)

    def _call_without_marker(self) -> Reading[None]:
        """Parses a call that lacks its opening marker, if the tags after its name or its closing marker prove it."""
        reader = self._reader
        if self._format.body == "xml":
            head = yield from reader.take(FUNCTION)
            if head and self._needs_no_grammar(head[1]):
                next_tag = yield from reader.peek(AFTER_FUNCTION)
                if next_tag:
                    yield from self._xml_call(head[1])
        elif self._format.end:
            head = yield from reader.peek(_OBJECT_HEAD)
            if head and self._needs_no_grammar(head[1]):
                text = yield from self._whole_object()
                marker = yield from reader.peek(self._end)
                if marker:
                    self._add_whole_call(text)

    def _needs_no_grammar(self, name: str) -> bool:
        """Whether a tool may be called without the marker, at which a grammar would start to enforce its schema."""
        return name in self._tools and not self._tools[name].is_strict

    def _xml_call(self, name: str) -> Reading[None]:
        self._add_call(name)
        yield from XmlArguments(self._reader, self._tools[name], self._add_arguments, self._add_content).read()

    def _streamed_call(self, head_pattern: Pattern) -> Reading[bool]:
        """Parses a call whose name comes first, and streams its arguments.

        A call counts from the moment that its arguments open, so one that is cut short keeps what it has.
        """
        start = self._reader.position
        head = yield from self._reader.take(head_pattern)
        if not head or head[1] not in self._tools:
            self._reader.position = start
            return False
        self._add_call(head[1])
        yield from read_object(self._reader, self._markers, self._add_arguments)
        return True

    def _object_call(self) -> Reading[bool]:
        """Parses a call that is one JSON object, and returns whether there was one."""
        is_call = yield from self._streamed_call(_OBJECT_HEAD)
        if is_call:
            yield from self._reader.take(_OBJECT_TAIL)
            return True
        # With its keys in another order, a call is known only at its end.
        start = self._reader.position
        text = yield from self._whole_object()
        if self._add_whole_call(text):
            return True
        self._reader.position = start
        return False

    def _whole_object(self) -> Reading[str]:
        """Consumes an object that may be a call, and returns its JSON. That is empty if there is no such object."""
        reader = self._reader
        pieces: list[str] = []
        head = yield from reader.take(_OTHER_HEAD)
        if head and reader.position >= self._tried:
            yield from read_object(reader, self._markers, pieces.append)
            self._tried = reader.position
        return "".join(pieces)

    def _add_whole_call(self, text: str) -> bool:
        """Adds the call that a complete JSON object stands for, and returns whether it is one."""
        match parse_json(text):
            case {"name": str(name), **rest} if name in self._tools:
                arguments = rest.get("arguments", rest.get("parameters", False))
                if not rest or arguments in (None, ""):
                    arguments = {}
                elif isinstance(arguments, str):
                    arguments = parse_json(arguments)
                if isinstance(arguments, dict):
                    self._add_call(name, json.dumps(arguments, ensure_ascii=False))
                    return True
        return False
