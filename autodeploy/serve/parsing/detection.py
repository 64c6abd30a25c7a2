"""Finds a model's formats by rendering its chat template. The template's own text is never searched."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import regex

from autodeploy.serve.parsing import layout
from autodeploy.serve.parsing.description import MessageFormat, ReasoningFormat, ToolCallFormat, XmlParameters
from autodeploy.serve.parsing.formats import CALL_FORMATS, MISTRAL, REASONING_FORMATS
from autodeploy.serve.parsing.layout import split_start
from autodeploy.serve.parsing.learning import FUNCTIONS, IDS, KEYS, TEXTS, learn_call_format
from autodeploy.serve.parsing.response_template import REASONING_FIELDS
from autodeploy.serve.parsing.stream_parser import ParserConfig, StreamParser
from autodeploy.serve.parsing.tools import Tool
from autodeploy.serve.parsing.value_types import parse_json

_QUESTION = "probe question"
_THOUGHT = "probe thought"
_ANSWER = "probe answer"
_ARGUMENTS = {KEYS[0]: TEXTS[0], KEYS[1]: [12, "a"]}  # A format counts only if a call with these reads back.
_PARAMETERS = {
    "type": "object",
    "properties": {
        KEYS[0]: {"type": "string", "description": "A text."},
        KEYS[1]: {"type": "array", "description": "A list."},
    },
    "required": list(KEYS),
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in FUNCTIONS
]
_USER = {"role": "user", "content": _QUESTION}


class TemplateProbe:
    """What a chat template writes for a few made-up chats.

    Args:
        tokenizer: The model's tokenizer, which renders templates.
        template: The chat template, or a dict of named ones.
    """

    def __init__(self, tokenizer: Any, template: str | dict[str, str]) -> None:
        self._tokenizer = tokenizer
        self._templates = template if isinstance(template, dict) else {"default": template}

    @property
    def writes_calls(self) -> bool:
        return self._call_style is not None

    @property
    def ignores_calls(self) -> bool:
        """Whether the template shows nothing of a call, not even its function's name."""
        return not self.writes_calls and FUNCTIONS[0] not in self._after_question([_calling([_ARGUMENTS], "", False)])

    @cached_property
    def call_format(self) -> ToolCallFormat | None:
        """The format in which the template writes calls, if its own call reads back under that."""
        if not self.writes_calls:
            return None
        call_format = learn_call_format(self._written_calls, self._around_answer[1])
        if not call_format or not self._can_find(call_format):
            return None
        tool = Tool(FUNCTIONS[0], _PARAMETERS, is_strict=False)
        parser = StreamParser(ParserConfig((call_format,), {tool.name: tool}, messages=self.message_format))
        text = self._written_calls(_ARGUMENTS)
        if call_format.id_layout:
            text = text.replace(IDS[0], layout.filled_id(call_format.id_layout, tool.name, "0"))
        parsed = parser.feed(text, True)
        if [parse_json(call.arguments) for call in parsed.tool_calls] != [_ARGUMENTS]:
            return None
        return replace(call_format, has_short_ids=call_format.opening == MISTRAL.opening)

    def asked_call_format(self, added_tokens: Collection[str]) -> ToolCallFormat | None:
        """For a template that cannot write calls, returns the named format that it seems to expect.

        That is the one whose markers the prompt mentions, or else the one whose opening marker is an added token.
        """
        prompt = self._render([_USER], tools=_TOOLS, add_generation_prompt=True)
        if self.writes_calls:
            return None
        candidates = [call_format for call_format in CALL_FORMATS if _is_mentioned(call_format, prompt)]
        candidates.sort(key=lambda call_format: not isinstance(call_format.body, XmlParameters))
        if FUNCTIONS[0] in prompt:
            candidates += [call_format for call_format in CALL_FORMATS if call_format.opening in added_tokens]
        return candidates[0] if candidates else None

    def pads_values(self) -> bool:
        """Whether the template may put whitespace around a string argument."""
        before, _, after = self._written_calls(_ARGUMENTS).partition(TEXTS[0])
        return not (before[-1:].strip() and after[:1].strip())

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        """The markers that the template writes around reasoning, or known ones that it puts in a prompt or drops."""
        return self._written_reasoning_format() or self._known_reasoning_format()

    @cached_property
    def message_format(self) -> MessageFormat | None:
        """How an answer is divided into messages, if the template writes a header before its content."""
        before, after = self._around_answer
        content_begin = self._without_reasoning(split_start(before, self._prompt)[1]).strip("\n")
        restart = split_start(self._prompt, self._after_question([]))[1].strip()
        opens_turn = restart or len(layout.markers(self._prompt)) > 1  # Else the header is that of any turn.
        if not (opens_turn and layout.markers(content_begin) and self._continues_prompt(before)):
            return None
        reasoning = self.reasoning_format
        if reasoning and restart and restart in self._around_thought[1].partition(_ANSWER)[0]:
            last = layout.pieces(content_begin)[-1]
            return MessageFormat(content_begin, reasoning.end, restart, last if reasoning.begin.endswith(last) else "")
        closers = layout.markers(after)[:-1]  # The last one ends the turn.
        return MessageFormat(content_begin, closers[0] if closers else "")

    def _can_find(self, call_format: ToolCallFormat) -> bool:
        """Whether the start of a call can be told from that of content."""
        return bool(call_format.opening or self.message_format or str(call_format).startswith(("{", "[")))

    def _written_reasoning_format(self) -> ReasoningFormat | None:
        before, after = self._around_thought
        end = "".join(layout.pieces(after)[:1])
        shared = split_start(self._prompt, self._around_answer[0])[0]
        begin = split_start(before, shared)[1].lstrip("\n")
        if not begin.strip():  # The template writes the markers even where there is no reasoning.
            begin = "".join(layout.pieces(before)[-1:])
        if not (layout.markers(begin) and layout.is_marker(end)):
            return None
        if layout.is_marker(begin.strip()):
            begin = begin.strip()
        found = ReasoningFormat(begin, end)
        unused_prompt = split_start(self._prompt, before)[1]
        return None if _without_markers(unused_prompt, found).strip() else found

    def _known_reasoning_format(self) -> ReasoningFormat | None:
        for text in self._prompts_and_answer():
            for markers in REASONING_FORMATS:
                if markers.begin in text or markers.end in text:
                    return markers
        for markers in REASONING_FORMATS:
            earlier = _assistant(f"{markers.begin}{_THOUGHT}{markers.end}{_ANSWER}")
            text = self._render([_USER, earlier, _USER, _assistant("Yes.")])
            if _ANSWER in text and _THOUGHT not in text:
                return markers
        return None

    def _prompts_and_answer(self) -> Iterator[str]:
        """Yields prompts with tools and with reasoning turned on and off, and a chat with an answer."""
        yield self._render([_USER], tools=_TOOLS, add_generation_prompt=True)
        yield self._render([_USER], add_generation_prompt=True)
        for is_on in (True, False):
            yield self._render([_USER], add_generation_prompt=True, enable_thinking=is_on, thinking=is_on)
        yield self._render([_USER, _assistant(_ANSWER, **dict.fromkeys(REASONING_FIELDS, _THOUGHT))])

    @cached_property
    def _prompt(self) -> str:
        return self._after_question([], add_generation_prompt=True)

    @cached_property
    def _around_answer(self) -> tuple[str, str]:
        """What stands between the question and the content of a plain answer, and after that content."""
        before, found, after = self._after_question([_assistant(_ANSWER)]).partition(_ANSWER)
        return (before, after) if found else ("", "")

    @cached_property
    def _around_thought(self) -> tuple[str, str]:
        """What stands between the question and an answer's reasoning, and after that. Some show it only with a call."""
        answers = [_assistant(_ANSWER, **{key: _THOUGHT}) for key in REASONING_FIELDS]
        answers += [answer | {"tool_calls": [_call(0, _ARGUMENTS)]} for answer in answers]
        answers.append(_assistant([{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _ANSWER}]))
        for answer in answers:
            before, found, after = self._after_question([answer]).partition(_THOUGHT)
            if found and _ANSWER not in before:
                return before, after
        return "", ""

    @cached_property
    def _call_style(self) -> tuple[str | None, bool] | None:
        """The content of a turn with calls, and whether its arguments must be text. None if calls are not written."""
        for as_text in (False, True):
            for content in ("", None):
                if TEXTS[0] in self._after_question([_calling([_ARGUMENTS], content, as_text)]):
                    return content, as_text
        return None

    def _written_calls(self, *calls: dict[str, Any]) -> str:
        """Returns a turn with calls, without what the prompt has of it and without empty reasoning or content."""
        if not self._call_style:
            return ""
        text = self._after_question([_calling(calls, *self._call_style)])
        turn_begin = self._around_answer[0] or self._prompt
        empty = []
        if self.reasoning_format:
            empty += [self.reasoning_format.begin, self.reasoning_format.end]
        if self.message_format:
            turn_begin = split_start(turn_begin, self._prompt)[0]
            empty += [self.message_format.content_begin, self.message_format.end, self.message_format.restart]
        either = "|".join(regex.escape(part.strip()) for part in empty if part)
        return regex.sub(rf"\A(?:\s*(?:{either or '(?!)'}))*", "", split_start(text, turn_begin)[1])

    def _continues_prompt(self, text: str) -> bool:
        return not self._without_reasoning(split_start(self._prompt, text)[1]).strip()

    def _without_reasoning(self, text: str) -> str:
        return _without_markers(text, self.reasoning_format) if self.reasoning_format else text

    def _after_question(self, turns: list[dict[str, Any]], **options: Any) -> str:
        text = self._render([_USER, *turns], tools=_TOOLS, **options) or self._render([_USER, *turns], **options)
        return text.rpartition(_QUESTION)[2]

    def _render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        """Returns the text of a chat, or "" if the template takes it neither as plain texts nor as lists of parts."""
        template = self._templates.get("default")
        if "tools" in options:
            template = self._templates.get("tool_use", template)
        if not template:
            return ""
        for chat in (messages, list(map(_as_parts, messages))):
            with suppress(Exception):  # A template is a program, so any error may come.
                text = self._tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False, **options)
                if _QUESTION in text:
                    return text
        return ""


def _is_mentioned(call_format: ToolCallFormat, prompt: str) -> bool:
    example = prompt.partition(call_format.opening)[2]
    if isinstance(call_format.body, XmlParameters):
        return layout.fixed_start(call_format.body.string_begin) in example
    return "json" in example.lower() or '"arguments"' in example


def _without_markers(text: str, markers: ReasoningFormat) -> str:
    return text.replace(markers.begin.strip(), "").replace(markers.end, "")


def _assistant(content: Any, **fields: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": content, **fields}


def _call(number: int, arguments: Any) -> dict[str, Any]:
    return {"id": IDS[number], "type": "function", "function": {"name": FUNCTIONS[number], "arguments": arguments}}


def _calling(calls: Collection[dict[str, Any]], content: str | None, as_text: bool) -> dict[str, Any]:
    written = [json.dumps(arguments) if as_text else arguments for arguments in calls]
    return _assistant(content, tool_calls=[_call(number, arguments) for number, arguments in enumerate(written)])


def _as_parts(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message["content"], str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}
