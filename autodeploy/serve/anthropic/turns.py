"""The messages of a request, and the chat messages that they stand for."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from autodeploy.inputs.chat import Message
from autodeploy.serve.anthropic.blocks import (
    TEXT_OR_BLOCKS,
    AssistantBlock,
    Part,
    Text,
    Texts,
    Thinking,
    ToolResult,
    ToolUse,
    UserBlock,
    text_parts,
)
from autodeploy.serve.errors import ApiError
from autodeploy.serve.limits import MAX_PARTS, at_most
from autodeploy.serve.protocol import Body, Items

# Claude Code starts its system prompt with this line. It differs in each request, and would defeat the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class UserTurn(Body):
    """A message of the user, which also brings the results of tools."""

    role: Literal["user"]
    content: Annotated[Items[UserBlock], at_most(MAX_PARTS), TEXT_OR_BLOCKS]


class AssistantTurn(Body):
    """An earlier answer, or the start of this one."""

    role: Literal["assistant"]
    content: Annotated[Items[AssistantBlock], at_most(MAX_PARTS), TEXT_OR_BLOCKS]


class SystemTurn(Body):
    """Instructions in the middle of a conversation."""

    role: Literal["system"]
    content: Texts


Turn = Annotated[UserTurn | AssistantTurn | SystemTurn, Field(discriminator="role")]


def as_messages(system: Sequence[Text], turns: Iterable[Turn], later_system_role: str) -> list[Message]:
    """Translates a conversation into chat messages. Consecutive turns of one role count as one.

    Args:
        system: The request's `system`.
        turns: The request's `messages`.
        later_system_role: The role for a system message that comes after the start of the conversation.

    Returns:
        The messages. If the last is the assistant's, it has a text for the model to continue.

    Raises:
        ApiError: If a result has no call, or the last turn is the assistant's and cannot be continued.
    """
    messages: list[Message] = []
    instructions = text_parts(*(_BILLING_HEADER.sub("", block.text) for block in system))
    tool_names: dict[str, str] = {}  # By the id of a call.
    for role, run in groupby(turns, key=lambda turn: turn.role):
        blocks: list[Any] = [block for turn in run for block in turn.content]
        if role == "user":
            messages += _user_messages(blocks, tool_names)
        elif role == "assistant":
            tool_names |= {block.id: block.name for block in blocks if isinstance(block, ToolUse)}
            messages.append(_assistant_message(blocks))
        elif messages:
            messages.append({"role": later_system_role, "content": _texts(blocks)})
        else:
            instructions += _texts(blocks)
    if instructions:
        messages.insert(0, {"role": "system", "content": instructions})
    return _with_checked_prefill(messages)


def _texts(blocks: Iterable[Any]) -> list[Part]:
    return text_parts(*(block.text for block in blocks if isinstance(block, Text)))


def _user_messages(blocks: list[Any], tool_names: dict[str, str]) -> list[Message]:
    """Returns a message for each tool result, and then the user's own.

    Few templates show an image in a tool's message, so those images open the user's message.
    """
    messages: list[Message] = []
    of_tools: list[Part] = []
    own: list[Part] = []
    for block in blocks:
        if not isinstance(block, ToolResult):
            own += block.parts()
            continue
        name = _tool_name(block, tool_names)
        parts = block.parts()
        texts = [part for part in parts if part["type"] == "text"]
        messages.append({"role": "tool", "tool_call_id": block.tool_use_id, "name": name, "content": texts})
        images = [part for part in parts if part["type"] != "text"]
        if images:
            of_tools += text_parts(f"From the result of {name}:") + images
    if of_tools or own or not messages:
        messages.append({"role": "user", "content": of_tools + own})
    return messages


def _tool_name(result: ToolResult, tool_names: dict[str, str]) -> str:
    if result.tool_use_id not in tool_names:
        problem = f"No tool_use block with the id {result.tool_use_id[:80]!r} comes before its tool_result."
        raise ApiError(400, f"{problem} Send the assistant's message too.", "messages")
    return tool_names[result.tool_use_id]


def _assistant_message(blocks: list[Any]) -> Message:
    message: Message = {"role": "assistant", "content": _texts(blocks)}
    reasoning = "\n".join(block.thinking for block in blocks if isinstance(block, Thinking) and block.thinking)
    if reasoning:
        message["reasoning_content"] = reasoning
    calls = [_call(block) for block in blocks if isinstance(block, ToolUse)]
    if calls:
        message["tool_calls"] = calls
    return message


def _call(block: ToolUse) -> dict[str, Any]:
    function = {"name": block.name, "arguments": json.dumps(block.input, ensure_ascii=False)}
    return {"id": block.id, "type": "function", "function": function}


def _with_checked_prefill(messages: list[Message]) -> list[Message]:
    """Drops an empty message of the assistant from the end, and refuses one that cannot be continued."""
    if messages[-1:] == [{"role": "assistant", "content": []}]:
        messages = messages[:-1]
    if not messages:
        raise ApiError(400, "messages has no content. Send a message of the user.", "messages")
    last = messages[-1]
    if last["role"] == "assistant" and ("tool_calls" in last or not last["content"]):
        raise ApiError(
            400,
            "The model continues a last message of the assistant, so that needs a text and no tool_use block. Add a"
            " message of the user, with a tool_result for each call.",
            "messages",
        )
    return messages
