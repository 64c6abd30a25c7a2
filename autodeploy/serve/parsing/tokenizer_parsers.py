"""Parsers for a format that the tokenizer declares: a response template or, in older transformers, a schema."""

import json
from typing import Any

from autodeploy.serve.parsing.deltas import AnswerParser
from autodeploy.serve.parsing.reader import Pattern
from autodeploy.serve.parsing.response_template import REASONING_FIELDS, ResponseTemplate
from autodeploy.serve.parsing.tools import ToolPolicy
from autodeploy.serve.parsing.value_types import ValueSet

_TAIL = 64  # Characters, more than a closing marker has.


class _TokenizerParser(AnswerParser):
    """What the two parsers share: turning transformers' parsed values into tool calls."""

    def __init__(self, policy: ToolPolicy, hidden: "Pattern | None", has_short_ids: bool) -> None:
        super().__init__(hidden, has_short_ids)
        self._tools = policy.allowed
        self._is_single = policy.is_single
        self._text = ""  # The answer so far.

    def _as_calls(self, value: Any) -> list[tuple[str, str]]:
        """Returns each call's name and JSON arguments. Raises ValueError unless all are calls of allowed tools."""
        if not isinstance(value, list):
            value = [value]
        return [self._as_call(call) for call in value]

    def _as_call(self, call: Any) -> tuple[str, str]:
        if isinstance(call, dict):
            match call.get("function", call):
                case {"name": str(name), **rest} if name in self._tools:
                    arguments = rest.get("arguments", rest.get("parameters", {}))
                    if isinstance(arguments, str):
                        arguments = json.loads(arguments or "{}")
                    if isinstance(arguments, dict):
                        schemas = self._tools[name].schemas
                        typed = {key: self._typed(value, schemas.values(key)) for key, value in arguments.items()}
                        return name, json.dumps(typed, allow_nan=False)
        raise ValueError("not a call")

    def _typed(self, value: Any, allowed: ValueSet) -> Any:
        """Returns an argument in the type that its schema asks for."""
        return allowed.retyped(value)

    def _add_calls(self, calls: list[tuple[str, str]]) -> None:
        for name, arguments in calls:
            if self._is_single and self._num_calls:
                return
            self._add_call(name, arguments)


class ResponseTemplateParser(_TokenizerParser):
    """Parses an answer with transformers' streaming parser for the tokenizer's response template.

    From the first call that cannot be parsed, the rest of the answer is content.

    Args:
        template: The response template.
        prefix: The text of the prompt.
        policy: The calls that the request allows.
        hidden: As for `AnswerParser`.
        has_short_ids: As for `AnswerParser`.
    """

    def __init__(
        self, template: ResponseTemplate, prefix: str, policy: ToolPolicy, hidden: "Pattern | None", has_short_ids: bool
    ) -> None:
        super().__init__(policy, hidden, has_short_ids)
        self._template = template
        self._parser = template.parser(prefix)
        self._field = "content"  # The field that is open.
        self._call_body: list[str] = []
        self._call_start: int | None = None  # Where in the text the open call starts.
        self._searched = 0  # No call that is still to be parsed starts before this.
        self._space = ""  # Trailing whitespace that is held back.
        self._last_kind = ""  # "content", "reasoning" or "call"

    def _read(self, text: str, is_last: bool) -> None:
        # An error takes with it all events of the same feed, so each feed is one character.
        for position, character in enumerate(text):
            if not self._parser:
                self._add_content(text[position:])
                return
            self._feed_parser(character)
        if is_last and self._parser:
            self._finish()

    def _typed(self, value: Any, allowed: ValueSet) -> Any:
        return self._template.typed(value, allowed)

    def _finish(self) -> None:
        # A field may close on the token that ends the answer, which is not part of the text.
        end_token = self._template.closing_token(self._field, self._text[-_TAIL:])
        self._feed_parser(end_token)
        if self._parser:
            self._feed_parser(None)
        if self._last_kind == "content":
            self._add_content(self._space)
        elif self._parser and self._is_complete and not self._last_kind:  # No field has taken the text.
            self._add_content(self._text)

    def _feed_parser(self, character: str | None) -> None:
        """Gives transformers' parser one character or token, or None at the end of the answer."""
        try:
            if character is None:
                events = self._parser.finalize()[1]
            else:
                self._text += character
                events = self._parser.feed(character)
            for event in events:
                self._handle_event(event)
        except Exception:  # The template chooses the parsers that run, so any error may come.
            self._give_up()

    def _give_up(self) -> None:
        """Drops transformers' parser, and passes on as content what it had held back."""
        self._parser = None
        held = self._space
        if self._call_start is not None:
            held += self._text[self._call_start :]
        self._add_content(held)
        self._space = ""

    def _handle_event(self, event: dict[str, Any]) -> None:
        if event["type"] == "region_open":
            self._field = event["field"]
        elif event["type"] == "region_close":
            self._field = "content"
        match event["field"], event["type"]:
            case "tool_calls", "region_open":
                starts = [found.start() for found in self._template.call_opening.finditer(self._text, self._searched)]
                self._call_start = starts[-1] if starts else self._searched
                self._call_body = []
            case "tool_calls", "region_chunk":
                self._call_body.append(event["text"])
            case "tool_calls", "region_close":
                self._template.check_all_is_read("".join(self._call_body))
                self._add_calls(self._as_calls(event["value"]))
                self._searched = len(self._text) - 1
                self._call_start = None
                self._space = ""
                self._last_kind = "call"
            case field, "region_chunk":
                kind = "reasoning" if field in REASONING_FIELDS else "content"
                self._add_text(kind, event["text"])

    def _add_text(self, kind: str, text: str) -> None:
        """Adds content or reasoning. Whitespace between two parts of an answer belongs to neither."""
        text = self._space + text
        if kind != (self._last_kind or "content"):
            text = text.lstrip()
        stripped = text.rstrip()
        self._space = text[len(stripped) :]
        if not stripped:
            return
        self._last_kind = kind
        if kind == "content":
            self._add_content(stripped)
        else:
            self._add_reasoning(stripped)


class ResponseSchemaParser(_TokenizerParser):
    """Parses an answer with the tokenizer's response schema.

    A schema can only parse a whole answer. So text streams up to the first marker, and the rest comes at the end.
    """

    def __init__(
        self,
        tokenizer: Any,
        markers: "Pattern | None",
        policy: ToolPolicy,
        hidden: "Pattern | None",
        has_short_ids: bool,
    ) -> None:
        super().__init__(policy, hidden, has_short_ids)
        self._tokenizer = tokenizer
        self._markers = markers
        self._num_sent = 0  # Characters.

    def _read(self, text: str, is_last: bool) -> None:
        self._text += text
        if not self._tools:  # With tools nothing can stream, because a call may have no marker.
            end = self._next_marker(is_last)
            self._add_content(self._text[self._num_sent : end])
            self._num_sent = end
        if is_last and self._num_sent < len(self._text):
            self._finish(self._text[: self._num_sent])

    def _next_marker(self, is_last: bool) -> int:
        """Returns where the next marker starts or may start, or else the end of the text."""
        if self._markers:
            found = self._markers.search(self._text, self._num_sent, partial=not is_last)
            if found:
                return found.start()
        return len(self._text)

    def _finish(self, sent: str) -> None:
        try:
            message = self._tokenizer.parse_response(self._text)
            content = message.get("content") or ""
            calls = self._as_calls(message.get("tool_calls") or [])
            reasoning = next((message[name] for name in REASONING_FIELDS if message.get(name)), "")
            if sent:
                content = content.lstrip().removeprefix(sent.strip())
        except Exception:  # The schema chooses the parsers that run, so any error may come.
            content = ""
            reasoning = ""
            calls = []
        if not (content or reasoning or calls):
            content = self._text[len(sent) :]
        self._add_content(content)
        self._add_reasoning(reasoning)
        self._add_calls(calls)
