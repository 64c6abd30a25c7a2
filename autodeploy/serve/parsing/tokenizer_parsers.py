"""Reads an answer by what its tokenizer declares: a response template or, in older transformers, a response schema."""

import json
from typing import Any

import regex

from autodeploy.serve.parsing.deltas import AnswerParser
from autodeploy.serve.parsing.formats import ReasoningFormat
from autodeploy.serve.parsing.tools import Tool

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def declared_reasoning(template: dict[str, Any]) -> ReasoningFormat | None:
    for name in _REASONING_FIELDS:
        match template["fields"].get(name):
            case {"open": str(begin), "close": str(end)}:
                return ReasoningFormat(begin, end)
    return None


class _TokenizerParser(AnswerParser):
    def __init__(
        self, tools: dict[str, Tool], is_single: bool, hidden: "regex.Pattern[str] | None", has_short_ids: bool
    ) -> None:
        super().__init__(hidden, has_short_ids)
        self._tools = tools
        self._is_single = is_single
        self._text = ""

    def _as_calls(self, value: Any) -> list[tuple[str, str]]:
        """Raises ValueError unless all are calls of the request's tools."""
        calls = []
        for call in value if isinstance(value, list) else [value]:
            match call.get("function", call) if isinstance(call, dict) else None:
                case {"name": str(name), **rest} if name in self._tools:
                    arguments = rest.get("arguments", rest.get("parameters", {}))
                    calls.append((name, arguments if isinstance(arguments, str) else json.dumps(arguments)))
                case _:
                    raise ValueError("not a call")
        return calls

    def _add_calls(self, calls: list[tuple[str, str]]) -> None:
        for name, arguments in calls:
            if not (self._is_single and self._num_calls):
                self._add_call(name, arguments)


class ResponseTemplateParser(_TokenizerParser):
    """From the first call that cannot be read, the rest of the answer is content."""

    def __init__(self, tokenizer: Any, prompt: list[int], tools: dict[str, Tool], *options: Any) -> None:
        super().__init__(tools, *options)
        template = tokenizer.response_template
        fields = {
            name: field | {"optional": True} for name, field in template["fields"].items()
        }  # It may be cut short.
        calls = fields.get("tool_calls", {})
        opens = [calls["open"]] if isinstance(calls.get("open"), str) else calls.get("open", ())
        self._opening = regex.compile(calls.get("open_pattern") or "|".join(map(regex.escape, opens)), regex.DOTALL)
        self._parser = tokenizer.get_response_parser(
            template | {"fields": fields},
            prefix=tokenizer.decode(prompt, skip_special_tokens=False),
            tools=[{"name": tool.name, "parameters": tool.parameters} for tool in tools.values()],
        )
        self._call_start: int | None = None  # Of the call that is being read.
        self._searched = 0
        self._space = ""
        self._last_kind = ""

    def _read(self, text: str, is_last: bool) -> None:
        # An error takes with it all events of the same feed, so each feed is one character.
        for at, character in enumerate([*text, *[""] * is_last]):
            if not self._parser:
                return self._add_content(text[at:])
            self._text += character
            try:
                for event in self._parser.feed(character) if character else self._parser.finalize()[1]:
                    self._take(event)
            except Exception:  # The template chooses the parsers that run.
                self._parser = None
                self._add_content(self._space + ("" if self._call_start is None else self._text[self._call_start :]))
                self._space = ""
        if is_last and self._last_kind == "content":
            self._add_content(self._space)
        return None

    def _take(self, event: dict[str, Any]) -> None:
        match event["field"], event["type"]:
            case "tool_calls", "region_open":
                starts = [found.start() for found in self._opening.finditer(self._text, self._searched)]
                self._call_start = starts[-1] if starts else self._searched
            case "tool_calls", "region_close":
                self._add_calls(self._as_calls(event["value"]))
                self._searched = len(self._text) - 1
                self._call_start = None
                self._space = ""
                self._last_kind = "call"
            case field, "region_chunk" if field != "tool_calls":
                self._add_text("reasoning" if field in _REASONING_FIELDS else "content", event["text"])

    def _add_text(self, kind: str, text: str) -> None:
        """Space between two parts of an answer belongs to neither."""
        text = self._space + text if kind == (self._last_kind or "content") else text.lstrip()
        self._space = text[len(text.rstrip()) :]
        if text.strip():
            self._last_kind = kind
            (self._add_content if kind == "content" else self._add_reasoning)(text.rstrip())


class ResponseSchemaParser(_TokenizerParser):
    """A schema reads whole answers only. So text is streamed up to the first marker, and the rest comes at the end."""

    def __init__(self, tokenizer: Any, markers: "regex.Pattern[str] | None", *options: Any) -> None:
        super().__init__(*options)
        self._tokenizer = tokenizer
        self._markers = markers
        self._num_sent = 0

    def _read(self, text: str, is_last: bool) -> None:
        self._text += text
        if not self._tools:  # A call may have no marker.
            found = self._markers and self._markers.search(self._text, self._num_sent, partial=not is_last)
            end = found.start() if found else len(self._text)
            self._add_content(self._text[self._num_sent : end])
            self._num_sent = end
        if is_last and self._num_sent < len(self._text):
            self._finish(self._text[: self._num_sent])

    def _finish(self, sent: str) -> None:
        try:
            message = self._tokenizer.parse_response(self._text)
            content = message.get("content") or ""
            calls = self._as_calls(message.get("tool_calls") or [])
            reasoning = next(filter(None, map(message.get, _REASONING_FIELDS)), "")
            rest = content.lstrip().removeprefix(sent.strip()) if sent else content
        except Exception:  # The schema chooses the parsers that run.
            rest = ""
            reasoning = ""
            calls = []
        self._add_content(rest if rest or reasoning or calls else self._text[len(sent) :])
        self._add_reasoning(reasoning)
        self._add_calls(calls)
