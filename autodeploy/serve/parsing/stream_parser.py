"""Parses content and tool calls from a stream of text, as the description of a format says."""

import json
from dataclasses import dataclass

import regex

from autodeploy.serve.parsing import layout
from autodeploy.serve.parsing.call_patterns import CallPatterns, call_patterns, header_fields
from autodeploy.serve.parsing.deltas import AnswerParser
from autodeploy.serve.parsing.description import (
    JsonCall,
    KeywordParameters,
    MessageFormat,
    ReasoningFormat,
    ToolCallFormat,
    XmlParameters,
)
from autodeploy.serve.parsing.json_arguments import read_object
from autodeploy.serve.parsing.keyword_arguments import KeywordArguments
from autodeploy.serve.parsing.layout import ARGUMENTS, NAME
from autodeploy.serve.parsing.reader import SPACE, Match, Pattern, Reader, Reading, Sink, literal
from autodeploy.serve.parsing.tools import Tool
from autodeploy.serve.parsing.value_types import parse_json
from autodeploy.serve.parsing.xml_arguments import XmlArguments, xml_patterns

_OBJECT_TAIL = regex.compile(r'(?:,\s*"\w+"\s*:\s*"[^"]*"\s*)*\}')


@dataclass(frozen=True)
class ParserConfig:
    """What a `StreamParser` looks for in an answer."""

    spellings: tuple[ToolCallFormat, ...]  # The format of calls, and then its variants.
    tools: dict[str, Tool]  # Those that may be called.
    is_single: bool = False  # Then any call but the first stays text.
    has_response_format: bool = False  # Then the content follows that format, so no call can be inside it.
    messages: MessageFormat | None = None
    reasoning: ReasoningFormat | None = None  # For an answer that has more than one message with reasoning.

    @property
    def patterns(self) -> list[CallPatterns]:
        header_end = self.messages.header_end if self.messages else ""
        return [call_patterns(call_format, header_end) for call_format in self.spellings]

    @property
    def call_openings(self) -> list[str]:
        """The texts with which a call may start in the middle of an answer."""
        return [text for patterns in self.patterns for text in patterns.openings] if self.tools else []


class StreamParser(AnswerParser):
    """Splits an answer, after its reasoning, into content and tool calls.

    Args:
        config: The format and the tools to look for.
        hidden: As for `AnswerParser`.
    """

    def __init__(self, config: ParserConfig, hidden: "Pattern | None" = None) -> None:
        super().__init__(hidden, config.spellings[0].has_short_ids)
        self._config = config
        self._spellings = config.patterns
        self._tools = config.tools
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

    @property
    def _may_call(self) -> bool:
        return bool(self._tools) and not (self._config.is_single and self._num_calls)

    def _content_and_calls(self) -> Reading[None]:
        """Parses for as long as another call or message may come."""
        reader = self._reader
        messages = self._config.messages
        openings = self._config.call_openings
        message_end = messages.end if messages else ""
        any_opening = literal(*openings)
        text_end = literal(*openings, message_end)
        spellings = self._spellings
        while self._may_call or messages:
            if messages:
                yield from reader.take(literal(messages.restart))
            has_calls = yield from self._any_calls(spellings)
            if has_calls:
                yield from reader.run(SPACE)
                yield from reader.take(literal(message_end))
                continue
            sink: Sink = self._add_content
            if messages:
                sink = yield from self._header(messages)
            if not (openings or messages) or (self._config.has_response_format and sink == self._add_content):
                return
            start = reader.position
            false_start = yield from reader.take(any_opening)
            if false_start:
                sink(reader.slice(start, reader.position))
            found = yield from reader.until(text_end, sink)
            if not found:
                return
            spellings = self._spellings
            if found.marker == message_end:
                reader.position = found.end
            else:  # In the middle of a text, only a marker opens a call.
                spellings = [patterns for patterns in spellings if patterns.openings]

    def _header(self, messages: MessageFormat) -> Reading[Sink]:
        """Consumes the header of a message that is no call, and returns what takes the message's text."""
        reader = self._reader
        if self._config.reasoning:
            header = yield from reader.take(literal(self._config.reasoning.begin.lstrip()))
            if header:
                return self._add_reasoning
        header = yield from reader.take(literal(messages.content_begin.lstrip()))
        if header or not messages.header_end:
            return self._add_content
        refused_call = yield from reader.peek(self._spellings[0].head)
        if refused_call:
            return self._add_content
        fields = header_fields(messages.header_end)
        header = yield from reader.take(regex.compile(fields + regex.escape(messages.header_end)))
        if not header and reader.is_last and not reader.is_complete:  # The answer may be cut short in a header.
            starts = [layout.pieces(text)[0] for text in (messages.content_begin, str(self._spellings[0].format))]
            markers = literal(*filter(layout.is_marker, starts), *(f"{start}=" for start in starts))
            yield from reader.take(regex.compile(rf"(?:{markers.pattern}){fields}\Z"))
        return self._add_content

    def _any_calls(self, spellings: list[CallPatterns]) -> Reading[bool]:
        """Parses calls in the first spelling that fits, and returns whether any does. If not, it consumes nothing."""
        if not self._may_call:
            return False
        start = self._reader.position
        for patterns in spellings:
            if self._num_calls:
                yield from self._reader.take(patterns.separator)
            has_calls = yield from self._section(patterns)
            if has_calls:
                return True
            self._reader.position = start
        return False

    def _section(self, patterns: CallPatterns) -> Reading[bool]:
        """Parses the calls from one `begin` to its `end`, and returns whether there were any."""
        reader = self._reader
        is_call = yield from self._call(patterns, patterns.first_head)
        if not is_call and not self._config.has_response_format:
            is_call = yield from self._call_without_marker(patterns)
        if not is_call:
            return False
        while is_call:
            yield from self._take_any_of(patterns.tail)
            if not self._may_call:
                break
            start = reader.position
            yield from reader.take(patterns.separator)
            is_call = yield from self._call(patterns, patterns.head)
            if not is_call:
                reader.position = start
        yield from self._take_any_of(patterns.end)
        return True

    def _take_any_of(self, pieces: list[Pattern]) -> Reading[None]:
        for piece in pieces:
            yield from self._reader.take(piece)

    def _call(self, patterns: CallPatterns, head_pattern: Pattern) -> Reading[bool]:
        """Parses the head and the body of a call, and returns whether there was one. If not, it consumes nothing."""
        start = self._reader.position
        head = yield from self._reader.take(head_pattern)
        is_call = False
        if head and isinstance(patterns.format.body, JsonCall):
            is_call = yield from self._object_call(patterns, patterns.format.body)
        elif head and head["name"] in self._tools:
            is_call = True
            yield from self._named_call(patterns, head)
        if not is_call:
            self._reader.position = start
        return is_call

    def _call_without_marker(self, patterns: CallPatterns) -> Reading[bool]:
        """Parses a call that lacks its opening marker, if the tags after its name or its closing marker prove it."""
        reader = self._reader
        body = patterns.format.body
        head = yield from reader.take(patterns.unmarked_head)
        if head and isinstance(body, JsonCall):
            head = yield from reader.peek(patterns.object_head)
        if not head or not self._needs_no_grammar(head["name"]):
            return False
        if isinstance(body, JsonCall):
            text = yield from self._whole_object(patterns)
            closer = yield from reader.peek(literal(*patterns.closers))
            return bool(closer) and self._add_whole_call(text, body)
        if isinstance(body, XmlParameters):
            next_tag = yield from reader.peek(xml_patterns(patterns).next_tag)
            if not next_tag:
                return False
        yield from self._named_call(patterns, head)
        return True

    def _needs_no_grammar(self, name: str) -> bool:
        """Whether a tool may be called without the marker, at which a grammar would start to enforce its schema."""
        return name in self._tools and not self._tools[name].is_strict

    def _named_call(self, patterns: CallPatterns, head: Match) -> Reading[None]:
        """Streams the arguments of a call whose name is known.

        A call counts from the moment that its arguments open, so one that is cut short keeps what it has.
        """
        tool = self._tools[head["name"]]
        id_layout = patterns.format.id_layout
        call_id = id_layout and layout.filled_id(id_layout, tool.name, head["index"])
        self._add_call(tool.name, call_id=call_id)
        match patterns.format.body:
            case XmlParameters():
                tags = xml_patterns(patterns)
                yield from XmlArguments(self._reader, tags, tool, self._add_arguments, self._add_content).read()
            case KeywordParameters() as body:
                yield from KeywordArguments(self._reader, body, patterns, tool, self._add_arguments).read()
            case _:
                yield from read_object(self._reader, patterns.markers, self._add_arguments)

    def _object_call(self, patterns: CallPatterns, body: JsonCall) -> Reading[bool]:
        """Parses a call that is one JSON object, and returns whether there was one."""
        start = self._reader.position
        head = yield from self._reader.take(patterns.object_head)
        if head and head["name"] in self._tools:
            self._add_call(head["name"])
            yield from read_object(self._reader, patterns.markers, self._add_arguments)
            yield from self._reader.take(_OBJECT_TAIL)
            return True
        # With its keys in another order, a call is known only at its end.
        self._reader.position = start
        text = yield from self._whole_object(patterns)
        return self._add_whole_call(text, body)

    def _whole_object(self, patterns: CallPatterns) -> Reading[str]:
        """Consumes an object that may be a call, and returns its JSON. That is empty if there is no such object."""
        reader = self._reader
        pieces: list[str] = []
        head = yield from reader.take(patterns.any_object)
        if head and reader.position >= self._tried:
            yield from read_object(reader, patterns.markers, pieces.append)
            self._tried = reader.position
        return "".join(pieces)

    def _add_whole_call(self, text: str, body: JsonCall) -> bool:
        """Adds the call that a complete JSON object stands for, and returns whether it is one."""
        fields = parse_json(text)
        if not isinstance(fields, dict):
            return False
        name = fields.pop(body.key_of(NAME), None)
        if not isinstance(name, str) or name not in self._tools:
            return False
        keys = (body.key_of(ARGUMENTS), "arguments", "parameters")
        arguments = next((fields[key] for key in keys if key in fields), False)
        if not fields or arguments in (None, ""):
            arguments = {}
        elif isinstance(arguments, str):
            arguments = parse_json(arguments)
        if not isinstance(arguments, dict):
            return False
        self._add_call(name, json.dumps(arguments, ensure_ascii=False))
        return True
