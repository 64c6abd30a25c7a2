"""Reads the forms of forms.py from a stream.

The reader is a generator that yields whenever it needs more text. So it reads like a parser of whole answers, and
cannot depend on where the pieces end.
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
Reading = Generator[None, None, _Result]
Sink = Callable[[str], None]

_SPACE = " \t\r\n"
# A pattern must not end in something optional, or it could match before all of it has come.
_OBJECT_HEAD = rf'\s*\{{\s*"name"\s*:\s*"({NAME})"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)'
_OBJECT_TAIL = r'\s*(?:,\s*"id"\s*:\s*"[^"]*"\s*)?\}'
_OTHER_HEAD = r'\s*(?=\{\s*"(?:name|arguments|parameters|type)")'
_NAMED_HEAD = rf"\s*({NAME})\s*(?:{regex.escape(CALL_ID)}\w*)?{regex.escape(ARGUMENTS)}\s*(?=\{{)"


@dataclass(frozen=True)
class ParserConfig:
    reasoning: ReasoningFormat | None
    form: ToolCallFormat
    tools: dict[str, Tool]
    has_response_format: bool  # The content follows the caller's guide, so no call can be inside it.


class StreamParser(AnswerParser):
    def __init__(self, expected: ParserConfig, state: ReasoningState, hidden: "regex.Pattern[str] | None") -> None:
        super().__init__(hidden, expected.form.has_short_ids)
        self._expected = expected
        self._form = expected.form
        self._tools = expected.tools
        self._text = ""
        self._at = 0
        self._is_last = False
        self._reading = self._answer(state)

    def _read(self, text: str, is_last: bool) -> None:
        self._text = self._text + text
        self._is_last = is_last
        next(self._reading, None)

    def _answer(self, state: ReasoningState) -> Reading[None]:
        if self._expected.reasoning and state != "over":
            yield from self._reasoning(self._expected.reasoning, state)
        while self._tools:
            if (yield from self._calls()):
                yield from self._skip(_SPACE)
                continue
            if not self._form.begin or self._expected.has_response_format:
                break
            if false_start := (yield from self._take(rf"\s*{regex.escape(self._form.begin)}")):
                self._add_content(false_start[0])
            if not (yield from self._until(self._form.begin, self._add_content)):
                break
        while True:
            self._add_content(self._advance(len(self._text)))
            yield

    def _reasoning(self, form: ReasoningFormat, state: ReasoningState) -> Reading[None]:
        if state != "ahead" or (yield from self._take(rf"\s*{regex.escape(form.begin)}")):
            yield from self._skip("" if state == "begun" else _SPACE)
            if (yield from self._until(form.end, self._add_reasoning)):
                self._at = self._text.index(form.end, self._at) + len(form.end)
                yield from self._skip("\n")

    def _calls(self) -> Reading[bool]:
        """Reads the calls that one marker opens. If there is none, it reads nothing."""
        form = self._form
        start = self._at
        count = self._num_calls
        if not form.begin:
            yield from self._take(r"\s*[;,]" if count else rf"\s*{regex.escape(PYTHON_TAG)}")
            yield from self._object_call()
        elif (yield from self._take(rf"\s*{regex.escape(form.begin)}")):
            if form.body == "xml":
                yield from self._xml_call()
            elif form.body == "named":
                yield from self._streamed_call(_NAMED_HEAD)
            elif form.body == "object":
                yield from self._object_call()
            else:
                separator = r"\s*\["
                while (yield from self._take(separator)) and (yield from self._object_call()):
                    separator = r"\s*,"
        if self._num_calls == count:
            self._at = start
        elif end := "]" if form.body == "array" else form.end:
            yield from self._take(rf"\s*{regex.escape(end)}")
        return self._num_calls > count

    def _streamed_call(self, head: str) -> Reading[bool]:
        """A call counts from the moment that its arguments open, so one that is cut short keeps what it has."""
        if not (found := (yield from self._peek(head))) or found[1] not in self._tools:
            return False
        self._at = found.end()
        self._add_call(found[1])
        yield from self._object(self._add_arguments)
        return True

    def _object_call(self) -> Reading[bool]:
        if (yield from self._streamed_call(_OBJECT_HEAD)):
            yield from self._take(_OBJECT_TAIL)
            return True
        start = self._at
        if (yield from self._take(_OTHER_HEAD)):  # With its keys in another order, it is known only at its end.
            yield from self._object(lambda text: None)
            match _loaded(self._text[start : self._at]):
                case {"name": str(name), **rest} if name in self._tools:
                    arguments = rest.get("arguments", rest.get("parameters", None if rest else {}))
                    if isinstance(arguments := _loaded(arguments) if isinstance(arguments, str) else arguments, dict):
                        self._add_call(name, json.dumps(arguments, ensure_ascii=False))
                        return True
        self._at = start
        return False

    def _xml_call(self) -> Reading[None]:
        if not (head := (yield from self._take(rf"\s*<function=({NAME})>"))) or head[1] not in self._tools:
            return
        self._add_call(head[1], "{")
        separator = ""
        while key := (yield from self._take(r"\s*<parameter=([^>\n]+)>")):
            self._add_arguments(f"{separator}{json.dumps(key[1], ensure_ascii=False)}: ")
            if not (yield from self._xml_value(self._tools[head[1]].alternatives(key[1]))):
                return
            separator = ", "
        if (yield from self._take(r"\s*</function>")) or (yield from self._peek(r"\s*\S")):
            self._add_arguments("}")

    def _xml_value(self, schemas: list[dict[str, Any]]) -> Reading[bool]:
        """Only the schema tells the string 12 from the number."""
        yield from self._take("\n")
        pieces: list[str] = []
        if is_whole := (yield from self._until("</parameter>", pieces.append)):
            pieces.append(self._advance(self._text.index("</parameter>", self._at)))
            self._at += len("</parameter>")
        text = "".join(pieces).removesuffix("\n")
        value = _loaded({"True": "true", "False": "false", "None": "null"}.get(text, text), otherwise=text)
        kinds = {"string" if listed_strings(schema) else str(schema.get("type")) for schema in schemas}
        if "string" in kinds and _JSON_KINDS[type(value)].isdisjoint(kinds - {"string"}):
            value = text
        self._add_arguments(json.dumps(value, ensure_ascii=False) if is_whole else json.dumps(text)[:-1])
        return is_whole

    def _advance(self, to: int) -> str:
        passed = self._text[self._at : to]
        self._at = to
        return passed

    def _peek(self, pattern: str) -> Reading["regex.Match[str] | None"]:
        compiled = regex.compile(pattern)
        while (found := compiled.match(self._text, self._at, partial=not self._is_last)) and found.partial:
            yield
        return found

    def _take(self, pattern: str) -> Reading["regex.Match[str] | None"]:
        if found := (yield from self._peek(pattern)):
            self._at = found.end()
        return found

    def _skip(self, characters: str) -> Reading[None]:
        while True:
            self._at = len(self._text) - len(self._text[self._at :].lstrip(characters))
            if self._at < len(self._text) or self._is_last:
                return
            yield

    def _until(self, marker: str, sink: Sink) -> Reading[bool]:
        """Passes on the text before the marker, but for the space at its end. Returns whether the marker came."""
        while (found := self._text.find(marker, self._at)) < 0:
            if self._is_last:
                sink(self._advance(len(self._text)))
                return False
            rest = self._text[self._at :]
            begun = next(size for size in range(len(marker) - 1, -1, -1) if rest.endswith(marker[:size]))
            sink(self._advance(self._at + len(rest[: len(rest) - begun].rstrip())))
            yield
        sink(self._advance(self._at + len(self._text[self._at : found].rstrip())))
        return True

    def _object(self, sink: Sink) -> Reading[None]:
        """Passes on a JSON object as it comes. If its brackets do not close, the next marker ends it."""
        depth = 0
        is_quoted = False
        is_escaped = False
        while True:
            for at in range(self._at, len(self._text)):
                character = self._text[at]
                if is_quoted:
                    is_quoted = is_escaped or character != '"'
                    is_escaped = not is_escaped and character == "\\"
                    continue
                is_quoted = character == '"'
                depth = depth + (character == "{") - (character == "}")
                if character == "<" or not depth:
                    return sink(self._advance(at + (character != "<")))
            sink(self._advance(len(self._text)))
            if self._is_last:
                return None
            yield


_JSON_KINDS: dict[type, set[str]] = {
    str: set(),
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    type(None): {"null"},
    list: {"array"},
    dict: {"object"},
}


def _loaded(text: str, otherwise: Any = None) -> Any:
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # Python reads more than can be sent on.
        return value
    return otherwise
