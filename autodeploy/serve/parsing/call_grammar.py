"""Builds, from the description of a format, the structural tag that enforces its calls."""

from collections.abc import Sequence
from typing import Any

import regex

from autodeploy.serve.parsing import layout
from autodeploy.serve.parsing.description import (
    JsonArguments,
    JsonCall,
    KeywordParameters,
    MessageFormat,
    ReasoningFormat,
    ToolCallFormat,
)
from autodeploy.serve.parsing.layout import ARGUMENTS, ID, INDEX, NAME
from autodeploy.serve.parsing.parameter_grammar import keyword_parameters, xml_parameters
from autodeploy.serve.parsing.structural_tags import (
    Budget,
    Format,
    any_text,
    either,
    json_value,
    matching,
    optional,
    sequence,
    several,
    tag,
)
from autodeploy.serve.parsing.tools import Tool

_GAP = matching(r"( |\n {0,8})?")
_SLOT_PATTERNS = {ID: "[a-zA-Z0-9]{9}", INDEX: "[0-9]{1,4}"}
_INDENT = regex.compile(r"[ \t]{2,}")  # A template that writes this has only forgotten to trim its own lines.


class CallGrammar:
    """The calls that a request allows, in all spellings of a format.

    Args:
        spellings: The format and its variants.
        messages: How the model divides an answer, if it does.
        tools: The tools that may be called.
        is_single: Whether an answer may have one call at most.

    Raises:
        GrammarError: If the schemas are too large.
        InvalidRequestError: If the format cannot enforce a keyword of a strict tool.
    """

    def __init__(
        self, spellings: Sequence[ToolCallFormat], messages: MessageFormat | None, tools: list[Tool], is_single: bool
    ) -> None:
        self._spellings = spellings
        self._messages = messages
        self._tools = tools
        self._is_single = is_single
        self._budget = Budget()

    def calls(self) -> Format:
        """Matches one call or more, and nothing else."""
        return either(*map(self._only_calls, self._spellings))

    def text_or_calls(self) -> Format:
        """Matches free text in which any call that is begun is a valid one."""
        triggers = openings(self._spellings)
        if self._messages:
            content = content_message(self._messages, triggers)
            preamble = sequence(self._messages.content_begin, _until(self._messages.end, triggers))
            calls = sequence(optional(preamble, self._messages.restart), self.calls())
            return either(content, calls) if self._messages.end else either(content, self.calls())

        if not self._spellings[0].opening:  # Calls can only open the answer, so no text may start as one does.
            first_sign = regex.escape(str(self._spellings[0])[0])
            text = sequence(matching(rf"[^{first_sign}\s]"), any_text(triggers))
            return sequence(optional(matching(r"\s+")), optional(either(self.calls(), text)))
        tags = [tag(call_format.opening, self._after_opening(call_format)) for call_format in self._spellings]
        return {"type": "triggered_tags", "triggers": triggers, "tags": tags, "stop_after_first": self._is_single}

    def _only_calls(self, call_format: ToolCallFormat) -> Format:
        calls = self._section(call_format, call_format.begin)
        # A model may end each call alike, and decide only then that it was the last.
        if self._messages and self._messages.end:
            return sequence(calls, optional(self._messages.end))
        if call_format.separator.isspace() and not call_format.end and not self._is_single:
            return sequence(calls, optional(_trimmed(call_format.separator)))
        return calls

    def _after_opening(self, call_format: ToolCallFormat) -> Format:
        """Matches the calls that one marker opens, from after that marker."""
        if call_format.begin:
            return self._section(call_format, call_format.begin.removeprefix(call_format.opening))
        return self._any_call(call_format, call_format.head.removeprefix(call_format.opening))

    def _section(self, call_format: ToolCallFormat, begin: str) -> Format:
        if begin and isinstance(call_format.body, JsonCall):
            # Each call allows a gap before and after itself.
            before, bracket, _ = begin.rstrip().rpartition("[") if begin.rstrip().endswith("[") else (begin, "", "")
            gap = [_GAP] if bracket and call_format.opening else []
            return sequence(before.rstrip(), *gap, bracket, self._repeated(call_format), call_format.end.lstrip())
        return sequence(*_fixed(begin), self._repeated(call_format), *_fixed(call_format.end))

    def _repeated(self, call_format: ToolCallFormat) -> Format:
        call = self._any_call(call_format, call_format.head)
        if self._is_single:
            return call
        separator = _trimmed(call_format.separator)
        if isinstance(call_format.body, JsonCall) and _has_gaps(call_format):
            separator = separator.strip() or separator
        return several(call, separator)

    def _any_call(self, call_format: ToolCallFormat, head: str) -> Format:
        return either(*(self._call(call_format, head, tool) for tool in self._tools))

    def _call(self, call_format: ToolCallFormat, head: str, tool: Tool) -> Format:
        tail = call_format.tail
        match call_format.body:
            case JsonCall() as body:
                arguments = self._budget.spend(json_value(_call_schema(body, tool), tool.is_strict))
                if _has_gaps(call_format):
                    arguments = sequence(_GAP, arguments, _GAP)
                    head = head.rstrip()
                    tail = tail.lstrip()
            case JsonArguments():
                arguments = self._budget.spend(json_value(_arguments_schema(tool), tool.is_strict))
            case KeywordParameters() as body:
                arguments = keyword_parameters(body, tool, self._budget)
            case body:
                arguments = xml_parameters(body, tool, self._budget)
        return sequence(*_fixed(head, tool.name), arguments, *_fixed(tail, tool.name))


def openings(spellings: Sequence[ToolCallFormat]) -> list[str]:
    """Returns the markers that open calls."""
    return list(dict.fromkeys(call_format.opening for call_format in spellings if call_format.opening))


def content_message(messages: MessageFormat, excludes: list[str]) -> Format:
    """Matches one message with any content."""
    if not messages.end:
        return sequence(messages.content_begin, any_text(excludes))
    return sequence(messages.content_begin, either(any_text([*excludes, messages.end]), _until(messages.end, excludes)))


def reasoning(markers: ReasoningFormat, messages: MessageFormat | None, has_begun: bool, excludes: list[str]) -> Format:
    """Matches what the prompt has left of an optional block of reasoning."""
    if messages and messages.restart:
        rest = sequence(_until(markers.end, excludes), messages.restart)
        return rest if has_begun else optional(markers.begin, rest)
    return {
        "type": "reasoning",
        "begin": markers.begin,
        "end": markers.end,
        "has_begun": has_begun,
        "excludes": excludes,
    }


def _until(end: str, excludes: list[str]) -> Format:
    return tag("", any_text(excludes), end)


def _has_gaps(call_format: ToolCallFormat) -> bool:
    """Whether fixed text surrounds a call's JSON object, which whitespace may then separate from it."""
    return bool(call_format.begin or call_format.head)


def _trimmed(text: str) -> str:
    return _INDENT.sub("", text)


def _fixed(text: str, name: str = "") -> list[Format | str]:
    """Returns the parts that match a layout."""
    parts: list[Format | str] = []
    for part in layout.SLOT.split(_trimmed(text).replace(NAME, name)):
        parts.append(matching(_SLOT_PATTERNS[part]) if part in _SLOT_PATTERNS else part)
    return parts


def _call_schema(body: JsonCall, tool: Tool) -> dict[str, Any]:
    # With an $id, references inside the arguments still start from the arguments.
    schemas = {NAME: {"const": tool.name}, ARGUMENTS: {"$id": "urn:arguments"} | _arguments_schema(tool)}
    for slot, pattern in _SLOT_PATTERNS.items():
        schemas[slot] = {"type": "string", "pattern": f"^{pattern}$"}
    properties = {key: schemas.get(value, {"const": value}) for key, value in body.fields}
    required = [key for key, value in body.fields if value not in _SLOT_PATTERNS]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    """Returns the tool's schema. If that only lists properties, it is closed to any others."""
    schema = {"type": "object"} | tool.parameters
    schema.pop("$schema", None)  # Older drafts would ignore the $id that `_call_schema` adds.
    if "properties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "additionalProperties"}:
        schema |= {"properties": tool.all_properties, "additionalProperties": False}
    return schema
