"""The ways in which a model may write a call besides that of its chat template."""

from collections.abc import Collection
from dataclasses import replace

import regex

from autodeploy.serve.parsing.description import MessageFormat, ToolCallFormat
from autodeploy.serve.parsing.layout import MARKER

_PYTHON_TAG = "<|python_tag|>"  # It may precede a call that has no marker, though templates leave it out.
_ID_FIELD = regex.compile(rf"(?:{MARKER.pattern})\$id")
_FIRST_FIELDS = regex.compile(rf"\A( [^ <]*\$name)((?:{MARKER.pattern})\w+)")


def spellings(
    call_format: ToolCallFormat, messages: MessageFormat | None, added_tokens: Collection[str], writes_calls: bool
) -> tuple[ToolCallFormat, ...]:
    """Returns a format and its variants. The parser reads all of them, and the grammar allows all of them.

    Args:
        call_format: The model's format.
        messages: How the model divides an answer, if it does.
        added_tokens: The texts of the tokenizer's added tokens.
        writes_calls: Whether the chat template can write calls.
    """
    result = [call_format, replace(call_format, head=_ID_FIELD.sub("", call_format.head))]
    if messages and messages.header_end:  # The recipient may follow the channel.
        result.append(replace(call_format, head=_FIRST_FIELDS.sub(r"\2\1", call_format.head)))
    if not call_format.opening and _PYTHON_TAG in added_tokens:
        result.append(replace(call_format, begin=_PYTHON_TAG + call_format.begin))
    if not writes_calls:
        result.append(with_ordinary_tag(call_format))
    return tuple(dict.fromkeys(result))


def with_ordinary_tag(call_format: ToolCallFormat) -> ToolCallFormat:
    """Returns a format whose only marker, such as `<|tool_call|>`, is spelled as an ordinary tag.

    If no template writes that marker, the model may never have learnt its token. It then writes the tag, and is
    confused by the token in a chat.
    """
    if MARKER.search(call_format.end):
        return call_format
    return replace(call_format, begin=call_format.begin.replace("|", ""))
