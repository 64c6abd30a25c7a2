"""A tokenizer's response template, which declares to transformers how the model's answers are parsed."""

from collections.abc import Collection
from typing import Any

import regex

from autodeploy.serve.parsing.description import ReasoningFormat
from autodeploy.serve.parsing.reader import Pattern, literal
from autodeploy.serve.parsing.value_types import PYTHON_LITERALS, ValueSet

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_WORD_OUTSIDE_TAGS = regex.compile(r"<[^<>]*>(*SKIP)(*FAIL)|\w")


class ResponseTemplate:
    """What the server needs to know of a response template.

    Args:
        tokenizer: The tokenizer that has it.
        added_tokens: The texts of the tokenizer's added tokens.
        reasoning: The reasoning markers, if they are known from elsewhere.
        pads_values: Whether the model may put whitespace around an argument that has no quotes.

    Attributes:
        reasoning: The markers by which the server splits off the reasoning itself, if there are any.
        has_reasoning: Whether the template declares reasoning.
        content_begin: The marker that opens the content, or "" if there is none.
        call_opening: Matches what opens a call.
        call_tokens: The added tokens with which a call may start.
    """

    def __init__(
        self, tokenizer: Any, added_tokens: Collection[str], reasoning: ReasoningFormat | None, pads_values: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._added_tokens = sorted(added_tokens)
        # Every field is optional, because an answer may be cut short.
        fields = {name: field | {"optional": True} for name, field in tokenizer.response_template["fields"].items()}
        self._fields = fields

        names = [name for name in REASONING_FIELDS if name in fields]
        self.has_reasoning = bool(names)
        self.reasoning = reasoning
        for name in names:
            self.reasoning = self.reasoning or _markers(fields[name])
            if self.reasoning and "open" not in fields[name]:
                del fields[name]  # Its pattern may look ahead for the end, which holds back the whole answer.
        self.content_begin = _fixed_text(fields.get("content", {}), "open")

        calls = fields.get("tool_calls", {})
        self.call_opening = _pattern(calls, "open")
        self.call_tokens = [token for token in self._added_tokens if _can_start(self.call_opening, token)]
        # transformers would guess at the type of a value in tags, so it is made to leave the text to `typed`.
        self._value_parser = _guessing_value_parser(calls)
        if self._value_parser:
            as_text = {"name": "text", "args": {"strip": pads_values}}
            calls["content_args"] = calls.get("content_args", {}) | {"value_parser": as_text}

    def typed(self, value: Any, allowed: ValueSet) -> Any:
        """Returns the argument that a value from transformers' parser stands for, given what its schema allows."""
        match self._value_parser:
            case {"args": {"string_delims": _} as options}:
                from transformers.utils.chat_parsing.content_parsers import parse_content

                if isinstance(value, str):
                    value = parse_content(PYTHON_LITERALS.get(value, value), "json", options)
            case dict() if isinstance(value, str):
                return allowed.read(value)
        return allowed.retyped(value)

    def parser(self, prefix: str) -> Any:
        """Returns transformers' streaming parser for an answer to the prompt with this text."""
        template = self._tokenizer.response_template | {"fields": self._fields}
        return self._tokenizer.get_response_parser(template, prefix=prefix)

    def closing_token(self, field: str, text: str) -> str:
        """Returns the added token that completes a field's closing marker at the end of the text, or else ""."""
        closing = _pattern(self._fields.get(field, {}), "close")
        begun = closing.search(text, partial=True)
        if not begun or not begun.partial or not begun[0].strip():
            return ""
        return next((token for token in self._added_tokens if closing.fullmatch(begun[0] + token)), "")

    def check_all_is_read(self, call_body: str) -> None:
        """Raises ValueError if a call has text outside its arguments' tags, which transformers would drop."""
        tag_pattern = self._fields["tool_calls"].get("content_args", {}).get("tag_pattern")
        if tag_pattern and _WORD_OUTSIDE_TAGS.search(regex.sub(tag_pattern, "", call_body, flags=regex.DOTALL)):
            raise ValueError("an argument is malformed")


def _markers(field: dict[str, Any]) -> ReasoningFormat | None:
    begin = _fixed_text(field, "open")
    end = _fixed_text(field, "close")
    if begin and end:
        return ReasoningFormat(begin, end)
    return None


def _fixed_text(field: dict[str, Any], side: str) -> str:
    """Returns the text that opens or closes a field, or "" if that is not one fixed text, give or take whitespace."""
    if isinstance(field.get(side), str):
        return field[side]
    pattern = field.get(f"{side}_pattern", "")
    text = regex.sub(r"\\[sn][*?]|\\(\W)", r"\1", pattern)
    if text and regex.fullmatch(pattern, text):
        return text
    return ""


def _pattern(field: dict[str, Any], side: str) -> Pattern:
    """Returns a pattern for whatever opens or closes a field."""
    if f"{side}_pattern" in field:
        return regex.compile(field[f"{side}_pattern"], regex.DOTALL)
    markers = field.get(side, ())
    if isinstance(markers, str):
        return literal(markers)
    return literal(*markers)


def _can_start(pattern: Pattern, token: str) -> bool:
    found = pattern.match(token, partial=True)
    return bool(found and found[0].strip())


def _guessing_value_parser(field: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the parser of a field's separate values, if that takes any text."""
    options = field.get("content_args", {})
    if field.get("content") not in ("xml-inline", "kv-lines") or "value_parser_by" in options:
        return None
    parser: dict[str, Any] = {"name": "text"} | (options.get("value_parser") or {})
    if parser["name"] == "text" or parser.get("args", {}).get("allow_non_json"):
        return parser
    return None
