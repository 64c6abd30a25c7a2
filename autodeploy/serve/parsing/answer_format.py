"""Chooses, for a model and a request's tools, the grammar of the answer and the parser that reads it."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from autodeploy import GuidedDecodingParams
from autodeploy.config.guided_decoding import (
    PROMPT_END_TOKENS,
    GrammarError,
    ReasoningState,
    as_format,
    reasoning_state,
)
from autodeploy.errors import InvalidRequestError
from autodeploy.serve.parsing import call_grammar, structural_tags
from autodeploy.serve.parsing.deltas import AnswerParser
from autodeploy.serve.parsing.description import KeywordParameters, MessageFormat, XmlParameters
from autodeploy.serve.parsing.model_formats import ModelFormats
from autodeploy.serve.parsing.reasoning_parser import ReasoningParser
from autodeploy.serve.parsing.stream_parser import ParserConfig, StreamParser
from autodeploy.serve.parsing.structural_tags import Format
from autodeploy.serve.parsing.tokenizer_parsers import ResponseSchemaParser, ResponseTemplateParser
from autodeploy.serve.parsing.tools import Tool, ToolPolicy, read_tool_policy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AnswerPlan:
    """How the answers of one request are constrained and parsed.

    Attributes:
        guided_decoding: The constraint for `SamplingParams`, or None if the model may write anything.
        skip_special_tokens: For `SamplingParams`. It is False if the parser needs to see special tokens.
        parser: Makes the parser of one answer from the prompt's token ids.
        looser_guides: Weaker constraints to try in turn, if `guided_decoding` does not compile.
        reasoning_markers: For `SamplingParams`, so that stop strings apply only after the reasoning.
    """

    guided_decoding: GuidedDecodingParams | None
    skip_special_tokens: bool
    parser: Callable[[list[int]], AnswerParser]
    looser_guides: Sequence[GuidedDecodingParams] = ()
    reasoning_markers: tuple[str, str] | None = None


class AnswerFormat:
    """How one model writes tool calls and reasoning.

    Args:
        tokenizer: The model's tokenizer.
        chat_template: The template in use, or a dict of several. The default is the tokenizer's.
        tool_parser: The name of a tool-call format, or None to detect it.
        reasoning_parser: The name of a reasoning format, or None to detect it.

    Attributes:
        call_writer: Writes a chat's earlier calls, if the chat template cannot. Otherwise None.

    Raises:
        OptionError: If a name is unknown, or stands for a format that the template or the tokenizer lacks.
    """

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | dict[str, str] | None = None,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._model = ModelFormats(tokenizer, chat_template, tool_parser, reasoning_parser)
        self.call_writer = self._model.call_writer
        self._has_warned = False

    def plan(
        self,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        guided: GuidedDecodingParams | None = None,
        prefill: str = "",
    ) -> AnswerPlan:
        """Chooses the constraint and the parser for one request.

        Args:
            tools: As in OpenAI's chat API.
            tool_choice: As in OpenAI's chat API.
            parallel_tool_calls: As in OpenAI's chat API.
            guided: The constraint that the request's `response_format` stands for.
            prefill: The start of the answer, if the model is to continue one.

        Returns:
            The settings for `SamplingParams`, and a function that makes parsers.

        Raises:
            InvalidRequestError: If the tools are not valid, or what is asked cannot be enforced for this model.
        """
        policy = read_tool_policy(tools, tool_choice, parallel_tool_calls)
        content = as_format(guided) if guided else None
        starts_in_reasoning = self._model.reasoning is not None and self._model.reasoning.has_begun_in(prefill)

        messages = self._model.messages
        if messages and prefill and not starts_in_reasoning:  # The prompt has the header already.
            messages = replace(messages, content_begin="", header_end="")
        if content and messages:
            content = structural_tags.sequence(messages.content_begin, content)

        if guided is not None and guided.structural_tag is not None:
            _check_fits_structural_tag(policy)
            tool_grammars = []
        else:
            tool_grammars = self._tool_grammars(policy, content, messages)
        self._warn_if_format_is_unknown(policy)

        if tool_grammars:
            guided = self._constraint(tool_grammars[0], policy, starts_in_reasoning)
        elif content and (self._model.reasoning or messages):
            guided = self._constraint(content, policy, starts_in_reasoning)
        elif not content and self._model.uses_tokenizer_parser:
            parser = partial(self._tokenizer_parser, policy, starts_in_reasoning)
            content_begin = self._model.response_template.content_begin if self._model.response_template else ""
            markers = self._reasoning_markers(starts_in_reasoning, content_begin)
            return AnswerPlan(guided, skip_special_tokens=False, parser=parser, reasoning_markers=markers)

        looser = [grammar for grammar in tool_grammars[1:] if grammar != tool_grammars[0]]
        config = ParserConfig(
            self._model.spellings, policy.allowed, policy.is_single, bool(content), messages, self._model.reasoning
        )
        needs_special_tokens = self._has_special_markers(config)
        return AnswerPlan(
            guided_decoding=guided,
            skip_special_tokens=not needs_special_tokens,
            parser=partial(self._stream_parser, config, starts_in_reasoning, needs_special_tokens),
            looser_guides=[self._constraint(grammar, policy, starts_in_reasoning) for grammar in looser],
            reasoning_markers=self._reasoning_markers(starts_in_reasoning),
        )

    def _reasoning_markers(self, has_begun: bool, content_begin: str = "") -> tuple[str, str] | None:
        """Returns the texts before the reasoning and before the content, as `SamplingParams` takes them."""
        if not self._model.reasoning:
            return None
        begin = "" if has_begun else self._model.reasoning.begin.lstrip()
        if self._model.messages and self._model.messages.restart:
            content_begin = self._model.messages.content_begin
        return begin, content_begin or self._model.reasoning.end

    def _tool_grammars(
        self, policy: ToolPolicy, content: Format | None, messages: MessageFormat | None
    ) -> list[Format]:
        """Returns the grammar that enforces the policy and then its looser variants, or none if it needs no grammar."""
        if not policy.allowed:
            if policy.has_tools and not content:
                return self._grammars_without_calls(messages)
            return []
        if not policy.is_required:
            if self._model.uses_tokenizer_parser and not self._model.known_call_format:
                _check_needs_no_grammar(policy, content)
                return []
            if not (policy.is_strict or policy.is_single or policy.is_restricted or content):
                return []
        *stricter, loosest = _loosening_steps(policy.allowed)
        grammars = []
        for tools in stricter:
            with suppress(GrammarError):
                grammars.append(self._grammar_with_calls(tools, policy, content, messages))
        return [*grammars, self._grammar_with_calls(loosest, policy, content, messages)]

    def _grammars_without_calls(self, messages: MessageFormat | None) -> list[Format]:
        """For tool_choice='none', forbids the header of a call, or its opening marker if that is a token."""
        openings = call_grammar.openings(self._model.spellings)
        if messages:
            return [call_grammar.content_message(messages, openings)]
        if self._model.call_format.opening in self._model.added_tokens:
            return [structural_tags.any_text(openings)]
        return []

    def _grammar_with_calls(
        self, tools: list[Tool], policy: ToolPolicy, content: Format | None, messages: MessageFormat | None
    ) -> Format:
        if not policy.is_required and not isinstance(self._model.call_format.body, XmlParameters | KeywordParameters):
            # Nothing was promised of the arguments of a tool that is not strict, so its schema must not fail a request.
            tools = [tool if tool.is_strict else replace(tool, parameters={}) for tool in tools]
        is_single = policy.is_single or self._model.call_format.is_single
        grammar = call_grammar.CallGrammar(self._model.spellings, messages, tools, is_single)
        if policy.is_required:
            return grammar.calls()
        if content:
            return structural_tags.either(grammar.calls(), content)
        return grammar.text_or_calls()

    def _constraint(self, grammar: Format, policy: ToolPolicy, starts_in_reasoning: bool) -> GuidedDecodingParams:
        """Makes a structural tag of a grammar. If the model reasons, the grammar applies after the reasoning."""
        if self._model.reasoning:
            # A call in the reasoning would escape its schema.
            excludes = call_grammar.openings(self._model.spellings) if policy.is_strict else []
            reasoning = call_grammar.reasoning(
                self._model.reasoning, self._model.messages, starts_in_reasoning, excludes
            )
            grammar = structural_tags.sequence(reasoning, grammar)
        try:
            tag = json.dumps({"type": "structural_tag", "format": grammar}, ensure_ascii=False, separators=(",", ":"))
        except RecursionError:
            raise InvalidRequestError("A schema is nested too deeply.") from None
        return GuidedDecodingParams(structural_tag=tag)

    def _warn_if_format_is_unknown(self, policy: ToolPolicy) -> None:
        if self._model.known_call_format or self._model.uses_tokenizer_parser or self._has_warned:
            return
        if policy.allowed and not policy.is_required:
            self._has_warned = True
            logger.warning("This model's tool-call format is not known, so calls may come as text. See tool_parser.")

    def _has_special_markers(self, config: ParserConfig) -> bool:
        """Whether a marker that the parser looks for holds a special token."""
        markers = []
        if config.tools:
            markers += [str(spelling) + spelling.separator for spelling in self._model.spellings]
        if self._model.reasoning:
            markers.append(str(self._model.reasoning))
        if self._model.messages:
            markers.append(str(self._model.messages))
        return any(token in marker for token in self._model.special_tokens for marker in markers)

    def _stream_parser(
        self, config: ParserConfig, starts_in_reasoning: bool, sees_special_tokens: bool, prompt: list[int]
    ) -> AnswerParser:
        hidden = None
        # Under a response_format, what looks like a special token is text that the format asks for.
        if sees_special_tokens and not config.has_response_format:
            hidden = self._model.special_pattern
        make_parser: Callable[[], AnswerParser] = partial(AnswerParser, hidden)
        if config.tools or config.messages:
            make_parser = partial(StreamParser, config, hidden)
        state = self._reasoning_state(starts_in_reasoning, prompt)
        if not self._model.reasoning or state == "over":
            return make_parser()
        return ReasoningParser(self._model.reasoning, state, make_parser, config.call_openings, hidden)

    def _tokenizer_parser(self, policy: ToolPolicy, starts_in_reasoning: bool, prompt: list[int]) -> AnswerParser:
        hidden = self._model.special_pattern
        has_short_ids = self._model.call_format.has_short_ids
        template = self._model.response_template
        if not template:
            return ResponseSchemaParser(self._tokenizer, self._model.schema_markers, policy, hidden, has_short_ids)
        prefix = self._tokenizer.decode(prompt, skip_special_tokens=False)
        state = self._reasoning_state(starts_in_reasoning, prompt)
        if self._model.reasoning and state in ("open", "begun"):
            prefix += self._model.reasoning.end  # transformers sees only what follows the reasoning.
        make_parser = partial(ResponseTemplateParser, template, prefix, policy, hidden, has_short_ids)
        if not self._model.reasoning or state == "over":
            return make_parser()
        openings = template.call_tokens if policy.allowed else []
        return ReasoningParser(self._model.reasoning, state, make_parser, openings, hidden)

    def _reasoning_state(self, starts_in_reasoning: bool, prompt: list[int]) -> ReasoningState:
        if not self._model.reasoning:
            return "over"
        if starts_in_reasoning:
            return "begun"
        prompt_end = self._tokenizer.decode(prompt[-PROMPT_END_TOKENS:], skip_special_tokens=False)
        return reasoning_state(prompt_end, self._model.reasoning.begin, self._model.reasoning.end)


def _check_fits_structural_tag(policy: ToolPolicy) -> None:
    if policy.is_required or policy.is_strict or (policy.allowed and policy.is_single):
        raise InvalidRequestError(
            "A structural tag is the whole grammar of an answer. It cannot go with a required or named"
            " tool_choice, strict tools or parallel_tool_calls=false."
        )


def _check_needs_no_grammar(policy: ToolPolicy, content: Format | None) -> None:
    if policy.is_strict or content:
        raise InvalidRequestError(
            "This model's own tool-call format can be read but not enforced. So tool_choice='auto' cannot go"
            " with strict tools or response_format. Remove those, or set tool_choice to 'required'."
        )


def _loosening_steps(allowed: dict[str, Tool]) -> list[list[Tool]]:
    """Returns the tools as they are, and then with less and less to enforce in those that are not strict."""
    steps = [list(allowed.values())]
    for loosen in (Tool.without_ranges, Tool.with_names_only):
        looser = [loosen(tool) for tool in steps[-1]]
        if looser != steps[-1]:
            steps.append(looser)
    return steps
