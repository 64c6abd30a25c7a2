"""Finds a model's formats by rendering its chat template. The template's own text is never searched."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from autodeploy.serve.parsing.formats import (
    HERMES,
    LLAMA3,
    MISTRAL,
    MISTRAL_NAMED,
    MISTRAL_THINK,
    PLAIN,
    QWEN_XML,
    THINK,
    ReasoningFormat,
    ToolCallFormat,
)
from autodeploy.serve.parsing.stream_parser import ParserConfig, StreamParser
from autodeploy.serve.parsing.tools import Tool
from autodeploy.serve.parsing.value_types import parse_json

_QUESTION = "probe question"
_THOUGHT = "probe thought"
_ANSWER = "probe answer"
_VALUE = "probe value"
_ARGUMENTS = {"text": _VALUE, "count": 12}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "A text."},
        "count": {"type": "integer", "description": "A number."},
    },
    "required": ["text", "count"],
}
_TOOL = Tool("probe_tool", _PARAMETERS, is_strict=True)  # The parser guesses at nothing in a strict tool's tags.
_TOOLS = [{"type": "function", "function": {"name": _TOOL.name, "description": "A tool.", "parameters": _PARAMETERS}}]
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

    def tool_call_format(self) -> ToolCallFormat | None:
        """Returns the format under which the template's own call reads back as that call, if there is one."""
        if not self._written_call:
            return self._instructed_format()
        for call_format in (HERMES, QWEN_XML, MISTRAL, MISTRAL_NAMED, LLAMA3, PLAIN):
            if not call_format.begin and f'"{call_format.arguments_key}"' not in self._written_call:
                continue
            parsed = StreamParser(ParserConfig(call_format, {_TOOL.name: _TOOL})).feed(self._written_call, True)
            if [parse_json(call.arguments) for call in parsed.tool_calls] == [_ARGUMENTS]:
                return call_format
        return None

    def pads_values(self) -> bool:
        """Whether the template may put whitespace around a string argument."""
        before, _, after = self._written_call.partition(_VALUE)
        return not (before[-1:].strip() and after[:1].strip())

    def reasoning_format(self) -> ReasoningFormat | None:
        """Returns the reasoning markers that the template writes, or by which it drops an earlier turn's reasoning."""
        for text in self._chats_with_reasoning():
            for markers in (THINK, MISTRAL_THINK):
                if markers.begin in text or markers.end in text:
                    return markers
        for markers in (THINK, MISTRAL_THINK):
            earlier = _assistant(f"{markers.begin}{_THOUGHT}{markers.end}{_ANSWER}")
            text = self._render([_USER, earlier, _USER, _assistant("Yes.")])
            if _ANSWER in text and _THOUGHT not in text:
                return markers
        return None

    @cached_property
    def _written_call(self) -> str:
        """An answer with one call, as the template writes it. It is empty if the template does not show calls."""
        prompt_end = self._tool_prompt.rpartition(_QUESTION)[2]
        for arguments in (_ARGUMENTS, json.dumps(_ARGUMENTS)):
            call = {"id": "probe1234", "type": "function", "function": {"name": _TOOL.name, "arguments": arguments}}
            for content in ("", None):
                text = self._render([_USER, _assistant(content, tool_calls=[call])], tools=_TOOLS)
                if _VALUE in text:
                    return text.rpartition(_QUESTION)[2].removeprefix(prompt_end)
        return ""

    @cached_property
    def _tool_prompt(self) -> str:
        return self._render([_USER], tools=_TOOLS, add_generation_prompt=True)

    def _instructed_format(self) -> ToolCallFormat | None:
        """Returns the format that the prompt asks for. Some templates do that, but cannot write a call themselves."""
        example = self._tool_prompt.partition(HERMES.begin)[2]
        if "<function=" in example and "<parameter=" in example:
            return QWEN_XML
        if '"arguments"' in example:
            return HERMES
        return None

    def _chats_with_reasoning(self) -> Iterator[str]:
        """Yields prompts with reasoning turned on and off, and answers that have it under each name in use."""
        yield self._tool_prompt
        yield self._render([_USER], add_generation_prompt=True)
        for is_on in (True, False):
            yield self._render([_USER], add_generation_prompt=True, enable_thinking=is_on, thinking=is_on)
        for key in ("reasoning_content", "reasoning", "thinking"):
            yield self._render([_USER, _assistant(_ANSWER, **{key: _THOUGHT})])
        parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _ANSWER}]
        yield self._render([_USER, _assistant(parts)])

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


def _assistant(content: Any, **fields: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": content, **fields}


def _as_parts(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(message["content"], str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}
