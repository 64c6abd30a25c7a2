"""Reads arguments that are written as tags, such as `<parameter=NAME>`, and streams them as JSON."""

import json
from functools import lru_cache

import regex

from autodeploy.serve.parsing import layout
from autodeploy.serve.parsing.call_patterns import CallPatterns
from autodeploy.serve.parsing.description import CDATA, XmlParameters
from autodeploy.serve.parsing.reader import Found, Match, Reader, Reading, Sink, literal
from autodeploy.serve.parsing.tools import Tool

_LINE_BREAK = literal("\n")
_TEXT = regex.compile(r"\S")


class XmlPatterns:
    """The tags of a format with `XmlParameters`, and patterns for them."""

    def __init__(self, call: CallPatterns) -> None:
        syntax = call.format.body
        assert isinstance(syntax, XmlParameters)
        self.syntax = syntax
        self.parameter_begin = layout.fixed_start(syntax.string_begin)
        self.parameter_end = syntax.end.strip()
        self.call_begins = [text for text in (*call.openings, layout.fixed_start(call.format.head)) if "<" in text[:1]]
        self.call_ends = call.closers
        self.message_ends = layout.markers(call.format.separator)
        own_tags = (self.parameter_begin, self.parameter_end)
        self.any_tag = literal(*own_tags, *self.call_begins, *self.call_ends, *self.message_ends)
        self.next_tag = literal(self.parameter_begin, *self.call_ends)

        parameter = layout.pattern(syntax.other_begin)
        if syntax.string_begin != syntax.other_begin:
            parameter = f"(?:(?P<string>{layout.pattern(syntax.string_begin)})|{parameter})"
        self.parameter = regex.compile(parameter)
        self.parameter_and_next = regex.compile(rf"{parameter}(?s:(?P<next>.))")
        heads = "|".join(head.pattern for head in (call.first_head, call.unmarked_head, call.head))
        self.next_call = regex.compile(rf"(?:{heads})\s*(?P<next>{self.next_tag.pattern})")


xml_patterns = lru_cache(maxsize=64)(XmlPatterns)


class XmlArguments:
    """The arguments of one call, from after its head.

    Values are not escaped, so a tag in one may be its text, or show that the model left out a `</parameter>`. What
    follows the tag decides. The grammar of a strict tool leaves no such doubt.

    Args:
        reader: The answer.
        tags: The format's tags.
        tool: The tool that is called.
        add_arguments: Takes each piece of the JSON.
        add_content: Takes any stray text between two parameters, after the last piece of the JSON.
    """

    def __init__(self, reader: Reader, tags: XmlPatterns, tool: Tool, add_arguments: Sink, add_content: Sink) -> None:
        self._reader = reader
        self._tags = tags
        self._tool = tool
        self._add_arguments = add_arguments
        self._add_content = add_content
        self._names: set[str] = set()  # Of the parameters so far.
        self._stray_texts: list[str] = []

    def read(self) -> Reading[None]:
        """Parses up to the call's tail. A call that is cut short stays open."""
        yield from self._parameters()
        self._add_content("".join(self._stray_texts))  # In a stream of blocks, no text can interrupt a call.

    def _parameters(self) -> Reading[None]:
        reader = self._reader
        self._add_arguments("{")
        while True:
            parameter = yield from reader.take(self._tags.parameter)
            if not parameter:
                break
            is_whole = yield from self._parameter(parameter)
            if not is_whole:
                return
        closing = yield from reader.peek(_TEXT)  # The tail ends the call, and so does any other text.
        if closing or reader.is_complete:
            self._add_arguments("}")

    def _parameter(self, tag: Match) -> Reading[bool]:
        """Parses the value of one parameter, and returns whether all of it came."""
        reader = self._reader
        syntax = self._tags.syntax
        name = tag["key"]
        if self._names:
            self._add_arguments(", ")
        self._names.add(name)
        self._add_arguments(f"{json.dumps(name, ensure_ascii=False)}: ")
        line_break = syntax.string_begin.endswith("\n") and (yield from reader.look(_LINE_BREAK))
        if line_break:
            reader.position += 1
        start = reader.position
        end = yield from self._value_end(has_own_lines=bool(line_break))
        text = reader.slice(start, reader.position if end is None else end)
        if syntax.end.startswith("\n"):
            text = text.removesuffix("\n")
        if end is None and not reader.is_complete:
            self._add_arguments(json.dumps(text)[:-1])  # A string that is cut short has no closing quote.
            return False
        allowed = self._tool.schemas.values(name)
        if syntax.has_cdata and text.startswith(CDATA[0]) and text.endswith(CDATA[1]):
            value = allowed.retyped(text[len(CDATA[0]) : -len(CDATA[1])])
        elif tag.groupdict().get("string"):
            value = allowed.retyped(text)
        else:
            value = allowed.read(text)
        self._add_arguments(json.dumps(value, ensure_ascii=False))
        return True

    def _value_end(self, has_own_lines: bool) -> Reading[int | None]:
        """Consumes a value and its closing tag. Returns where the value ends, or None if no tag ends it."""
        reader = self._reader
        tags = self._tags
        closing: Found | None = None  # The first `</parameter>` that text follows.
        call_end: Found | None = None  # The first tag that would end the call.
        while True:
            tag = yield from reader.until(tags.any_tag)
            if not tag:
                break
            reader.position = tag.start
            if tag.marker in tags.message_ends and not self._tool.is_strict:
                if closing or call_end:
                    break
                return tag.start
            if tag.marker in tags.call_begins and not self._tool.is_strict:
                next_call = yield from reader.look(tags.next_call)
                if next_call and (closing or call_end):
                    break
                if next_call and next_call["next"] == tags.parameter_begin:
                    return tag.start
            elif tag.marker == tags.parameter_begin and not self._tool.is_strict:
                is_next = yield from self._opens_parameter(has_own_lines)
                if is_next and closing:
                    self._stray_texts.append(reader.slice(closing.end, tag.start).strip())
                    return closing.start
                if is_next:
                    return tag.start
            reader.position = tag.end
            if tag.marker == tags.parameter_end:
                next_tag = yield from reader.peek(tags.next_tag)
                if next_tag:
                    return tag.start
                closing = closing or tag
            elif tag.marker in tags.call_ends:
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
        found = yield from reader.look(self._tags.parameter_and_next)
        if not found or found["key"] in self._names:
            return False
        schemas = self._tool.schemas
        if found["key"] not in schemas.properties and not schemas.is_open:
            return False
        return not has_own_lines or "\n" in (reader.slice(reader.position - 1, reader.position), found["next"])
