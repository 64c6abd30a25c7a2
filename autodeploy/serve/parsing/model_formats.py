"""Settles, once at start-up, in which formats a model writes tool calls and reasoning."""

import logging
from typing import Any

from autodeploy.errors import OptionError
from autodeploy.serve.parsing.detection import TemplateProbe
from autodeploy.serve.parsing.formats import PLAIN, RESPONSE_TEMPLATE, named_call_format, named_reasoning_format
from autodeploy.serve.parsing.history import CallWriter
from autodeploy.serve.parsing.reader import Pattern, literal
from autodeploy.serve.parsing.response_template import ResponseTemplate
from autodeploy.serve.parsing.spellings import spellings, with_ordinary_tag

logger = logging.getLogger(__name__)


class ModelFormats:
    """The formats of one model. The arguments and the errors are those of `AnswerFormat`.

    A parser that is named wins over the format that the chat template writes, and that wins over a format that the
    tokenizer declares.

    Attributes:
        known_call_format: The format of calls, or None if none was found.
        call_format: That format, or else plain JSON.
        spellings: `call_format` and its variants.
        messages: How the model divides an answer, if it does.
        reasoning: The markers around its reasoning, if it has any.
        call_writer: Writes a chat's earlier calls, if the chat template cannot.
        response_template: The tokenizer's response template, if that is in use.
        schema_markers: Matches the added tokens, if the tokenizer's response schema is in use.
        uses_tokenizer_parser: Whether one of those two is.
    """

    def __init__(
        self,
        tokenizer: Any,
        chat_template: str | dict[str, str] | None,
        tool_parser: str | None,
        reasoning_parser: str | None,
    ) -> None:
        probe = TemplateProbe(tokenizer, chat_template or getattr(tokenizer, "chat_template", None) or "")

        added = getattr(tokenizer, "added_tokens_decoder", {}).values()
        self.added_tokens = {token.content for token in added}
        self.special_tokens = {token.content for token in added if token.special}
        self.special_tokens.update(getattr(tokenizer, "all_special_tokens", ()))
        self.special_pattern = literal(*self.special_tokens) if self.special_tokens else None

        wants_response_template = str(tool_parser).lower() == RESPONSE_TEMPLATE
        has_declaration = getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None)
        hints = () if has_declaration else self.added_tokens  # A declaration says more than a token does.
        self.known_call_format = probe.call_format or probe.asked_call_format(hints)
        if tool_parser is not None and not wants_response_template:
            self.known_call_format = named_call_format(tool_parser, probe.call_format)
        self.call_format = self.known_call_format or PLAIN
        self.messages = probe.message_format
        self.spellings = spellings(self.call_format, self.messages, self.added_tokens, probe.writes_calls)
        self.call_writer = None
        if self.known_call_format and probe.ignores_calls and CallWriter.can_write(self.call_format):
            self.call_writer = CallWriter(with_ordinary_tag(self.call_format), self.added_tokens)
        self.reasoning = probe.reasoning_format
        if reasoning_parser is not None:
            self.reasoning = named_reasoning_format(reasoning_parser, probe.reasoning_format)

        self.response_template: ResponseTemplate | None = None
        self.schema_markers: Pattern | None = None
        if getattr(tokenizer, "response_template", None) and hasattr(tokenizer, "get_response_parser"):
            declared = ResponseTemplate(tokenizer, self.added_tokens, self.reasoning, probe.pads_values())
            self.reasoning = declared.reasoning
            is_all_known = self.known_call_format and (self.reasoning or not declared.has_reasoning)
            if wants_response_template or not (tool_parser or is_all_known):
                self.response_template = declared
        elif wants_response_template:
            raise OptionError(f"tool_parser={tool_parser!r} needs a tokenizer that has one. Leave it unset.")
        elif getattr(tokenizer, "response_schema", None) and not self.known_call_format:
            self.schema_markers = literal(*self.added_tokens)
        self.uses_tokenizer_parser = bool(self.response_template or self.schema_markers)
        self._log_formats()

    def _log_formats(self) -> None:
        calls = "no format was found, so they may come as text (see tool_parser)"
        if self.uses_tokenizer_parser:
            calls = "as the tokenizer declares"
        elif self.known_call_format:
            calls = repr(str(self.known_call_format))
        reasoning = repr(str(self.reasoning)) if self.reasoning else "no format was found"
        content = f" Content: {str(self.messages)!r}." if self.messages else ""
        logger.info("Tool calls: %s. Reasoning: %s.%s", calls, reasoning, content)
