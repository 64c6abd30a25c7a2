"""Writes a chat's earlier calls in the model's own format, for a chat template that cannot write them.

A model imitates the calls that it is shown. So it must see them in the format in which its next one will be parsed.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

import regex

from autodeploy.inputs.chat import function_of, text_part, with_parsed_arguments
from autodeploy.serve.parsing.description import JsonCall, KeywordParameters, ToolCallFormat
from autodeploy.serve.parsing.layout import ARGUMENTS, NAME


class CallWriter:
    """Turns the calls of messages into their text.

    Args:
        call_format: A format of which `can_write` holds.
        added_tokens: The tokenizer's. In the assistant's text they would be tokens, so a call has them escaped.
    """

    def __init__(self, call_format: ToolCallFormat, added_tokens: Collection[str]) -> None:
        self._format = call_format
        markers = [token for token in added_tokens if len(token) > 1 and token.strip() and not token.strip().isalnum()]
        self._token_start = regex.compile(r"(?s)(?=\L<markers>).", markers=markers)

    @staticmethod
    def can_write(call_format: ToolCallFormat) -> bool:
        """Whether a format has escapes, with which an argument can be kept from holding a token."""
        return isinstance(call_format.body, JsonCall | KeywordParameters)

    def rewritten(self, message: dict[str, Any]) -> dict[str, Any]:
        """Returns a message with its calls at the end of its content."""
        if not message.get("tool_calls"):
            return message
        message = with_parsed_arguments(message)
        calls = [self._call(function_of(call)) for call in message.pop("tool_calls")]
        text = self._format.begin + self._format.separator.join(calls) + self._format.end
        content = message.get("content") or ""
        if isinstance(content, list):
            return message | {"content": [*content, text_part(text)]}
        return message | {"content": f"{content}\n{text}" if content else text}

    def _call(self, function: Mapping[str, Any]) -> str:
        body = self._format.body
        name = str(function.get("name", ""))
        arguments = function.get("arguments") or {}
        if isinstance(body, JsonCall):
            values = {NAME: name, ARGUMENTS: arguments}
            text = self._json({key: values[slot] for key, slot in body.fields})
        else:
            assert isinstance(body, KeywordParameters)
            fields = arguments if isinstance(arguments, dict) else {"invalid_json": arguments}
            parameters = [self._json(key)[1:-1] + body.assign + self._json(value) for key, value in fields.items()]
            text = body.separator.join(parameters)
        return self._format.head.replace(NAME, self._json(name)[1:-1]) + text + self._format.tail

    def _json(self, value: Any) -> str:
        return self._token_start.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))
