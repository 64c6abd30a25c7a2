"""Reads arguments that are written as `<parameter=NAME>` tags, and streams them as JSON."""

import json

import regex

from autodeploy.serve.parsing.reader import Found, Reader, Reading, Sink, literal
from autodeploy.serve.parsing.tools import NAME, Tool

FUNCTION_BEGIN = "<function="
_PARAMETER_BEGIN = "<parameter="
_PARAMETER_END = "</parameter>"
_CALL_BEGINS = (FUNCTION_BEGIN, "<tool_call>")
_CALL_ENDS = ("</function>", "</tool_call>")

FUNCTION = regex.compile(rf"{FUNCTION_BEGIN}({NAME})>")
AFTER_FUNCTION = literal(_PARAMETER_BEGIN, *_CALL_ENDS)
_PARAMETER = regex.compile(rf"{_PARAMETER_BEGIN}([^>\n]+)>")
_PARAMETER_AND_NEXT = regex.compile(rf"{_PARAMETER.pattern}(?s:(.))")
_NEXT_CALL = regex.compile(rf"(?:<tool_call>\s*)?{FUNCTION.pattern}\s*(?P<next>{AFTER_FUNCTION.pattern})")
_FUNCTION_END = literal("</function>")
_TAGS = literal(_PARAMETER_BEGIN, _PARAMETER_END, *_CALL_BEGINS, *_CALL_ENDS)
_LINE_BREAK = literal("\n")
_TEXT = regex.compile(r"\S")


class XmlArguments:
    """The arguments of one call, from after its `<function=NAME>`.

    Values are not escaped, so a tag in one may be its text, or show that the model left out a `</parameter>`. What
    follows the tag decides. The grammar of a strict tool leaves no such doubt.

    Args:
        reader: The answer.
        tool: The tool that is called.
        add_arguments: Takes each piece of the JSON.
        add_content: Takes any stray text between two parameters.
    """

    def __init__(self, reader: Reader, tool: Tool, add_arguments: Sink, add_content: Sink) -> None:
        self._reader = reader
        self._tool = tool
        self._add_arguments = add_arguments
        self._add_content = add_content
        self._names: set[str] = set()  # Of the parameters so far.

    def read(self) -> Reading[None]:
        """Parses up to the end of the function's tag. A call that is cut short stays open."""
        reader = self._reader
        self._add_arguments("{")
        while True:
            parameter = yield from reader.take(_PARAMETER)
            if not parameter:
                break
            is_whole = yield from self._parameter(parameter[1])
            if not is_whole:
                return
        closing = yield from reader.take(_FUNCTION_END)
        if not closing:  # Any other text ends the call too.
            closing = yield from reader.peek(_TEXT)
        if closing or reader.is_complete:
            self._add_arguments("}")

    def _parameter(self, name: str) -> Reading[bool]:
        """Parses the value of one parameter, and returns whether all of it came."""
        reader = self._reader
        if self._names:
            self._add_arguments(", ")
        self._names.add(name)
        self._add_arguments(f"{json.dumps(name, ensure_ascii=False)}: ")
        line_break = yield from reader.look(_LINE_BREAK)
        if line_break:
            reader.position += 1
        start = reader.position
        end = yield from self._value_end(has_own_lines=bool(line_break))
        if end is None and not reader.is_complete:
            text = reader.slice(start, reader.position).removesuffix("\n")
            self._add_arguments(json.dumps(text)[:-1])  # A string that is cut short has no closing quote.
            return False
        if end is None:
            end = reader.position
        text = reader.slice(start, end).removesuffix("\n")
        value = self._tool.schemas.values(name).read(text)
        self._add_arguments(json.dumps(value, ensure_ascii=False))
        return True

    def _value_end(self, has_own_lines: bool) -> Reading[int | None]:
        """Consumes a value and its closing tag. Returns where the value ends, or None if no tag ends it."""
        reader = self._reader
        closing: Found | None = None  # The first `</parameter>` that text follows.
        call_end: Found | None = None  # The first tag that would end the call.
        while True:
            tag = yield from reader.until(_TAGS)
            if not tag:
                break
            reader.position = tag.start
            if tag.marker in _CALL_BEGINS and not self._tool.is_strict:
                next_call = yield from reader.look(_NEXT_CALL)
                if next_call and (closing or call_end):
                    break
                if next_call and next_call["next"] == _PARAMETER_BEGIN:
                    return tag.start
            elif tag.marker == _PARAMETER_BEGIN and not self._tool.is_strict:
                is_next = yield from self._opens_parameter(has_own_lines)
                if is_next and closing:
                    self._add_content(reader.slice(closing.end, tag.start).strip())
                    return closing.start
                if is_next:
                    return tag.start
            reader.position = tag.end
            if tag.marker == _PARAMETER_END:
                next_tag = yield from reader.peek(AFTER_FUNCTION)
                if next_tag:
                    return tag.start
                closing = closing or tag
            elif tag.marker in _CALL_ENDS:
                call_end = call_end or tag
        if closing:
            reader.position = closing.end
            return closing.start
        if call_end:
            reader.position = call_end.start
            return call_end.start
        return None

    def _opens_parameter(self, has_own_lines: bool) -> Reading[bool]:
        """Returns whether the tag at the position opens another parameter that the call may still have."""
        reader = self._reader
        found = yield from reader.look(_PARAMETER_AND_NEXT)
        if not found or found[1] in self._names:
            return False
        schemas = self._tool.schemas
        if found[1] not in schemas.properties and not schemas.is_open:
            return False
        return not has_own_lines or "\n" in (reader.slice(reader.position - 1, reader.position), found[2])
