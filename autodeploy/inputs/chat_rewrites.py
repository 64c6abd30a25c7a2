"""The ways to rewrite a chat for a template that would leave out some of it, or reject it.

Each function takes messages and returns new ones. Their `content` is always a list of parts.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from autodeploy.inputs.chat import Chat, Message, arguments_text, function_of, text_part

_SHORT_ID_LENGTH = 9


def with_defaults(chat: Chat) -> Chat:
    """Gives tools and tool calls OpenAI's full form, with a value for each field that may be left out."""
    messages = []
    for message in chat.messages:
        if "tool_calls" in message:
            calls = [_in_full(call, {"arguments": {}}) for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
        messages.append(message)
    tools = chat.tools
    if tools:
        tools = [_tool_in_full(tool) for tool in tools]
    return replace(chat, messages=messages, tools=tools)


def _tool_in_full(tool: Mapping[str, Any]) -> dict[str, Any]:
    result = _in_full(tool, {"description": "", "parameters": {}})
    function = result["function"]
    if isinstance(function["parameters"], dict):
        function["parameters"] = {"type": "object", "properties": {}} | function["parameters"]
    return result


def _in_full(item: Mapping[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    function = {key: value for key, value in function_of(item).items() if value is not None}
    for key, value in defaults.items():
        function.setdefault(key, value)
    if "function" in item:
        return {"type": "function", **item, "function": function}
    result = {"type": function.pop("type", "function"), "function": function}
    if "id" in function:
        result["id"] = function.pop("id")
    return result


def developer_as_system(messages: list[Message]) -> list[Message]:
    """Developer messages become system messages."""
    return _renamed(messages, "developer", "system")


def one_system_message(messages: list[Message]) -> list[Message]:
    """All system messages become one, at the start."""
    system = [message for message in messages if message["role"] == "system"]
    if not system:
        return messages
    return [_merged(system), *(message for message in messages if message["role"] != "system")]


def system_as_user(messages: list[Message]) -> list[Message]:
    """System messages become user messages."""
    return _renamed(messages, "system", "user")


def named_results(messages: list[Message]) -> list[Message]:
    """Tool results get the name of the function that was called."""
    result = []
    for message, results in _turns(messages):
        result.append(message)
        calls = message.get("tool_calls")
        if not calls:
            result += results
            continue
        for position, item in zip(_call_positions(calls, results), results, strict=True):
            result.append({"name": function_of(calls[position]).get("name")} | item)
    return result


def one_call_per_message(messages: list[Message]) -> list[Message]:
    """Parallel tool calls become one message each, which its result follows."""
    return [item for message, results in _turns(messages) for item in _split_calls(message, results)]


def _turns(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Groups each message with the tool results after it."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if turns and message["role"] == "tool":
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def _call_positions(calls: list[dict[str, Any]], results: list[Message]) -> list[int]:
    """Returns which of the calls each result answers."""
    positions = {str(call["id"]): position for position, call in enumerate(calls) if "id" in call}
    if len(positions) < len(calls):  # Without an id of its own for each call, only the order tells.
        positions = {}
    last = len(calls) - 1
    return [positions.get(str(result.get("tool_call_id")), min(number, last)) for number, result in enumerate(results)]


def _split_calls(message: Message, results: list[Message]) -> list[Message]:
    calls = message.get("tool_calls", [])
    if len(calls) < 2:
        return [message, *results]
    turns = [[message | {"tool_calls": calls[:1]}]]
    turns += [[{"role": message["role"], "content": [], "tool_calls": [call]}] for call in calls[1:]]
    for position, result in zip(_call_positions(calls, results), results, strict=True):
        turns[position].append(result)
    return [item for turn in turns for item in turn]


def text_before_calls(messages: list[Message]) -> list[Message]:
    """The text beside tool calls becomes a message of its own."""
    result = []
    for message in messages:
        if "tool_calls" in message and _has_content(message):
            result.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": []}
        result.append(message)
    return result


def short_call_ids(messages: list[Message]) -> list[Message]:
    """The ids of tool calls become nine letters and digits."""
    result = []
    for message in messages:
        message = _with_short_id(message, "tool_call_id")
        if "tool_calls" in message:
            message = message | {"tool_calls": [_with_short_id(call, "id") for call in message["tool_calls"]]}
        result.append(message)
    return result


def _with_short_id(item: dict[str, Any], key: str) -> dict[str, Any]:
    name = item.get(key)
    if not isinstance(name, str) or len(name) == _SHORT_ID_LENGTH:
        return item
    return item | {key: hashlib.sha256(ascii(name).encode()).hexdigest()[:_SHORT_ID_LENGTH]}


def calls_as_text(messages: list[Message]) -> list[Message]:
    """Tool calls become lines of JSON in their message's text."""
    result = []
    for message in messages:
        if "tool_calls" in message:
            message = dict(message)
            lines = [[text_part(_call_text(call))] for call in message.pop("tool_calls")]
            message["content"] = _joined([message["content"], *lines], "\n")
        result.append(message)
    return result


def _call_text(call: Mapping[str, Any]) -> str:
    function = function_of(call)
    name = json.dumps(function.get("name"), ensure_ascii=False)
    return f'{{"name": {name}, "arguments": {arguments_text(function.get("arguments", {}))}}}'


def results_as_user(messages: list[Message]) -> list[Message]:
    """Tool results become user messages, under a line that says what they are."""
    result = []
    for message in messages:
        if message["role"] == "tool":
            message = {"role": "user", "content": _joined([[text_part("Tool result:")], message["content"]], "\n")}
        result.append(message)
    return result


def user_first(messages: list[Message]) -> list[Message]:
    """An empty user message opens a chat that starts with the assistant, or has only instructions."""
    start = 0
    while start < len(messages) and messages[start]["role"] in ("system", "developer"):
        start += 1
    if start < len(messages) and messages[start]["role"] != "assistant":
        return messages
    return [*messages[:start], {"role": "user", "content": []}, *messages[start:]]


def empty_turns(messages: list[Message]) -> list[Message]:
    """Empty messages keep the user and the assistant in turn, for a template that does not count tool calls."""
    result: list[Message] = []
    last_counted = None
    for message in messages:
        role = message["role"]
        if "tool_calls" in message:
            if last_counted == "assistant":
                # A template finds the last user message by equality, so each must differ from the others.
                result.append({"role": "user", "content": [], "position": len(result)})
                last_counted = "user"
        elif role in ("user", "assistant"):
            if role == last_counted == "user" and result[-1]["role"] == "tool":
                result.append({"role": "assistant", "content": []})
            last_counted = role
        result.append(message)
    return result


def alternating_roles(messages: list[Message]) -> list[Message]:
    """Consecutive messages of the user, or of the assistant, become one."""
    result = []
    for role, run in groupby(messages, key=lambda message: message["role"]):
        if role in ("user", "assistant"):
            result.append(_merged(list(run)))
        else:
            result.extend(run)
    return result


def one_text_part(messages: list[Message]) -> list[Message]:
    """Consecutive text parts become one."""
    return [message | {"content": _joined([[part] for part in message["content"]], "\n")} for message in messages]


def _renamed(messages: list[Message], old: str, new: str) -> list[Message]:
    return [message | {"role": new} if message["role"] == old else message for message in messages]


def _has_content(message: Message) -> bool:
    return any(part.get("text") != "" for part in message["content"])


def _merged(messages: list[Message]) -> Message:
    result: Message = {}
    for message in messages:
        result |= message
    result["content"] = _joined([message["content"] for message in messages], "\n\n")
    if "tool_calls" in result:
        result["tool_calls"] = [call for message in messages for call in message.get("tool_calls", [])]
    return result


def _joined(contents: Iterable[list[dict[str, Any]]], separator: str) -> list[dict[str, Any]]:
    """Concatenates lists of parts, and joins the texts that meet."""
    parts = [part for content in contents for part in content if part.get("text") != ""]
    result = []
    for kind, run in groupby(parts, key=lambda part: part["type"]):
        if kind == "text":
            result.append(text_part(separator.join(part["text"] for part in run)))
        else:
            result.extend(run)
    return result
