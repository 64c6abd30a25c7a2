"""From a model and a request's tools to the guide that it runs under and the parser of its answers."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autodeploy import GuidedDecodingParams
from autodeploy.config.guided_decoding import PROMPT_END_TOKENS, ReasoningState, as_format, reasoning_state
from autodeploy.errors import InvalidRequestError
from autodeploy.serve.parsing import structural_tags
from autodeploy.serve.parsing.deltas import AnswerParser, any_of
from autodeploy.serve.parsing.formats import LLAMA3, PLAIN, PYTHON_TAG, find_reasoning_format, find_tool_call_format
from autodeploy.serve.parsing.stream_parser import ParserConfig, StreamParser
from autodeploy.serve.parsing.tokenizer_parsers import ResponseSchemaParser, ResponseTemplateParser, declared_reasoning
from autodeploy.serve.parsing.tools import Tool, read_choice, read_tools

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AnswerPlan:
    guided_decoding: GuidedDecodingParams | None
    skip_special_tokens: bool
    parser: Callable[[list[int]], AnswerParser]  # From the prompt's token ids, a new one for each answer.
    looser_guides: Sequence[GuidedDecodingParams] = ()  # To try in turn, if the guide does not compile.


class AnswerFormat:
    """How one model answers. A form that is named wins over the tokenizer's own, and that over the chat template's."""

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | dict[str, str] | None = None,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        templates = chat_template or getattr(tokenizer, "chat_template", None) or ""
        template = "".join(templates.values()) if isinstance(templates, dict) else templates
        self._tokenizer = tokenizer
        self._form = find_tool_call_format(template, tool_parser)
        self._reasoning = find_reasoning_format(template, reasoning_parser)
        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        self._added = {token.content for token in added}
        self._special = {token.content for token in added if token.special}
        self._special.update(getattr(tokenizer, "all_special_tokens", ()))
        self._any_special, self._any_added = any_of(self._special), any_of(self._added)
        self._has_template = self._has_schema = self._has_warned = False
        if hasattr(tokenizer, "get_response_parser") and tokenizer.response_template:
            self._reasoning = self._reasoning or declared_reasoning(tokenizer.response_template)
            self._has_template = not (tool_parser or (self._form and reasoning_parser))
        elif getattr(tokenizer, "response_schema", None):
            self._has_schema = not self._form  # It cannot stream.

    def plan(
        self,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        guided: GuidedDecodingParams | None = None,
        prefill: str = "",
    ) -> AnswerPlan:
        """As in OpenAI's chat API, where `guided` is response_format. The answer continues `prefill`."""
        offered = read_tools(tools)
        allowed, is_required = read_choice(tool_choice, offered)
        is_single = parallel_tool_calls is False or isinstance(tool_choice, dict)
        is_own_tag = guided is not None and guided.structural_tag is not None
        content = as_format(guided) if guided else None
        is_strict = any(tool.is_strict for tool in allowed.values())
        is_declared = self._has_template or self._has_schema
        has_begun = self._reasoning is not None and self._reasoning.has_begun_in(prefill)
        body: structural_tags.Format | None = content
        looser: list[structural_tags.Format] = []
        if is_own_tag:
            if is_required or is_strict or (allowed and is_single):
                raise InvalidRequestError(
                    "A structural tag is the whole grammar of an answer. It cannot go with a required or named"
                    " tool_choice, strict tools or parallel_tool_calls=false."
                )
        elif allowed and is_declared and not self._form and not is_required:
            if is_strict or content:
                raise InvalidRequestError(
                    "This model's own form of tool calls can be read but not enforced. So tool_choice='auto' cannot go"
                    " with strict tools or response_format. Remove those, or set tool_choice to 'required'."
                )
        elif is_required or (allowed and (is_strict or is_single or content)):
            body, *looser = (self._with_calls(each, is_required, is_single, content) for each in _ever_looser(allowed))
        elif offered and not allowed and not content and self._form and self._form.begin in self._added:
            body = {"type": "any_text", "excludes": [self._form.begin]}
        if allowed and not (is_required or self._form or is_declared or self._has_warned):
            self._has_warned = True
            logger.warning("This model's form of tool calls is not known, so calls may come as text. See tool_parser.")
        if body and (self._reasoning or body is not content):
            guided = self._guide(body, has_begun)
        if is_declared and not body:
            return AnswerPlan(guided, False, lambda prompt: self._declared_parser(prompt, allowed, is_single))
        expected = ParserConfig(self._reasoning, self._form or PLAIN, allowed, bool(content))
        looser_guides = [self._guide(each, has_begun) for each in looser if each != body]
        return replace(self._plan_by_form(guided, expected, has_begun), looser_guides=looser_guides)

    def _with_calls(
        self, tools: list[Tool], is_required: bool, is_single: bool, content: structural_tags.Format | None
    ) -> structural_tags.Format:
        form = self._form or PLAIN
        is_single = is_single or form.is_single
        if not is_required and form.body != "xml":  # Nothing was promised of their arguments, so no schema may fail.
            tools = [tool if tool.is_strict else replace(tool, parameters={}) for tool in tools]
        write = structural_tags.calls if is_required or content else structural_tags.text_or_calls
        options = [write(form, tools, is_single), *([content] if content and not is_required else [])]
        if form is LLAMA3 and PYTHON_TAG in self._added:
            options.append(structural_tags.sequence(PYTHON_TAG, structural_tags.calls(form, tools, is_single)))
        return structural_tags.either(*options)

    def _guide(self, body: structural_tags.Format, has_begun: bool) -> GuidedDecodingParams:
        if form := self._reasoning:
            reasoning = {"type": "reasoning", "begin": form.begin, "end": form.end, "has_begun": has_begun}
            body = structural_tags.sequence(reasoning, body)
        try:
            tag = json.dumps({"type": "structural_tag", "format": body}, ensure_ascii=False, separators=(",", ":"))
        except RecursionError:
            raise InvalidRequestError("A schema is nested too deeply.") from None
        return GuidedDecodingParams(structural_tag=tag)

    def _plan_by_form(self, guided: GuidedDecodingParams | None, expected: ParserConfig, has_begun: bool) -> AnswerPlan:
        reasoning = expected.reasoning
        markers = (expected.form.markers if expected.tools else []) + (
            [reasoning.begin, reasoning.end] if reasoning else []
        )
        needs_special = any(token in marker for token in self._special for marker in markers)
        # Under the caller's guide, what looks like a special token is text that the guide asks for.
        hidden = self._any_special if needs_special and not expected.has_response_format else None

        def parser(prompt: list[int]) -> AnswerParser:
            state: ReasoningState = "over"
            if reasoning:
                end = self._tokenizer.decode(prompt[-PROMPT_END_TOKENS:], skip_special_tokens=False)
                state = "begun" if has_begun else reasoning_state(end, reasoning.begin, reasoning.end)
            return StreamParser(expected, state, hidden) if reasoning or expected.tools else AnswerParser()

        return AnswerPlan(guided, not needs_special, parser)

    def _declared_parser(self, prompt: list[int], tools: dict[str, Tool], is_single: bool) -> AnswerParser:
        options = (tools, is_single, self._any_special, (self._form or PLAIN).has_short_ids)
        if self._has_template:
            return ResponseTemplateParser(self._tokenizer, prompt, *options)
        return ResponseSchemaParser(self._tokenizer, self._any_added, *options)


def _ever_looser(allowed: dict[str, Tool]) -> list[list[Tool]]:
    """The tools as they are, and then with less and less to enforce in those that are not strict."""
    steps = [list(allowed.values())]
    for loosen in (Tool.without_ranges, Tool.with_names_only):
        if (looser := list(map(loosen, steps[-1]))) != steps[-1]:
            steps.append(looser)
    return steps
