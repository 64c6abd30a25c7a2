"""Checks a chat as the caller gave it, and brings it into one form."""

import json
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autodeploy.errors import InvalidRequestError, describe
from autodeploy.inputs.images import LowDetail

# Its `content` is a list of parts. An image part holds only the image's `number`, counted over the whole chat.
Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_IMAGE_KEYS = ("image", "image_url", "url", "path")
_DETAILS = ("auto", "low", "high", "original")  # All but "low" leave the size to the model's processor.


@dataclass
class Chat:
    """All that a chat template is given."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # The other keywords of `apply_chat_template`.

    def image_numbers(self) -> list[int]:
        """Returns the images in the order of the messages, which a rewrite may have changed."""
        return [part["number"] for message in self.messages for part in message["content"] if part["type"] == "image"]


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def function_of(item: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the function of a tool or a call. OpenAI nests it under a key, and transformers also takes it bare."""
    return item.get("function", item)


def with_function(item: Mapping[str, Any], function: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool or a call with another function."""
    if "function" in item:
        return {**item, "function": function}
    return function


def arguments_text(arguments: Any) -> str:
    """Returns the arguments of a call as JSON text."""
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, ensure_ascii=False)


def normalize_tools(tools: Any) -> list[dict[str, Any]] | None:
    """Checks a prompt's `tools`, and returns them with a JSON schema in place of each Python function."""
    if isinstance(tools, list | tuple):
        tools = [_schema_of(tool) if callable(tool) else tool for tool in tools]
    tools = normalize_dicts(tools, "tools")
    if tools and not all(isinstance(function_of(tool), Mapping) for tool in tools):
        raise InvalidRequestError("A tool's 'function' must be a dict with a 'name'.")
    return tools


def normalize_dicts(items: Any, key: str) -> list[dict[str, Any]] | None:
    """Checks that what a prompt has under this key, if anything, is a list of dicts."""
    if items is None:
        return None
    if not isinstance(items, list | tuple) or not all(isinstance(item, Mapping) for item in items):
        raise InvalidRequestError(f"{key!r} must be a list of dicts.")
    return [dict(item) for item in items]


def _schema_of(function: Any) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise InvalidRequestError(
            f"A function in 'tools' needs type hints and a docstring that describes them ({describe(error)})."
        ) from error


def normalize_message(message: Any, number: int, images: list[Any]) -> Message:
    """Checks one message, and returns a copy whose content is a list of parts.

    Args:
        message: The message as the caller gave it.
        number: Its position in the chat, for error messages.
        images: The list to which the message's images are appended.

    Raises:
        InvalidRequestError: If the message is not valid.
    """
    _check_role(message, number)
    if "content" not in message and not message.get("tool_calls") and not message.get("refusal"):
        raise InvalidRequestError(f"Message {number} has no 'content'.")
    result = {key: value for key, value in message.items() if value is not None}
    content = result.get("content", [])
    if not isinstance(content, list | tuple):
        content = [content]
    if result.get("refusal"):
        content = [*filter(None, content), result.pop("refusal")]
    result["content"] = [_normalize_part(part, number, images) for part in content]
    calls = result.pop("tool_calls", None)
    if calls:
        try:
            result["tool_calls"] = [with_function(call, dict(function_of(call))) for call in calls]
        except (ValueError, TypeError, AttributeError) as error:
            raise InvalidRequestError(
                f"Message {number} has a tool call that is not valid ({describe(error)})."
            ) from None
    return result


def with_parsed_arguments(message: Message) -> Message:
    """Returns a message in which arguments that came as JSON text are dicts, as most templates need them."""
    return message | {"tool_calls": [_parsed(call) for call in message["tool_calls"]]}


def _check_role(message: Any, number: int) -> None:
    """Rejects a near miss of a standard role, such as "User".

    Templates skip a role that they do not know. Some have roles of their own, so other names must pass.
    """
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequestError(f"Message {number} must be a dict with a 'role'.")
    role = message["role"]
    letters = "".join(filter(str.isalpha, unicodedata.normalize("NFKC", role).lower()))
    if role not in _ROLES and letters in ("", *_ROLES):
        raise InvalidRequestError(f"Message {number} has the role {role!r}. Write {letters or 'user'!r}.")


def _normalize_part(part: Any, number: int, images: list[Any]) -> dict[str, Any]:
    if not isinstance(part, Mapping):
        part = text_part(part)
    kind = part.get("type")
    if kind in ("text", "refusal"):
        if not isinstance(part.get(kind), str):
            raise InvalidRequestError(f"The {kind} of message {number} must be a string, not {part.get(kind)!r:.40}.")
        return text_part(part[kind])
    if kind not in ("image", "image_url"):
        raise InvalidRequestError(
            f"Message {number} has a part of the type {kind!r:.40}, which is neither a text nor an image. Send what it"
            " holds as one of those."
        )
    sources = [part[key] for key in _IMAGE_KEYS if part.get(key) is not None]
    if len(sources) != 1:
        raise InvalidRequestError(f"An image part of message {number} needs one of: {', '.join(_IMAGE_KEYS)}.")
    source = sources[0]
    if isinstance(source, Mapping):
        source = source.get("url")
    detail = detail_of(part)
    if detail not in _DETAILS:
        raise InvalidRequestError(
            f"An image part of message {number} has the detail {detail!r:.40}. Write one of: {', '.join(_DETAILS)}."
        )
    images.append(LowDetail(source) if detail == "low" else source)
    return {"type": "image", "number": len(images) - 1}


def detail_of(part: Mapping[str, Any]) -> Any:
    """Returns the `detail` of an image part, which stands beside its URL."""
    for holder in (*(part.get(key) for key in _IMAGE_KEYS), part):
        if isinstance(holder, Mapping) and holder.get("detail") is not None:
            return holder["detail"]
    return "auto"


def _parsed(call: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    arguments = function.get("arguments")
    if not isinstance(arguments, str):
        return call
    try:
        parsed = json.loads(arguments or "{}")
        json.dumps(parsed, ensure_ascii=False).encode()  # An escape may stand for a lone surrogate.
    except (ValueError, RecursionError):  # A model writes such calls, or is cut short. Templates need a mapping.
        parsed = {"invalid_json": arguments}
    return with_function(call, {**function, "arguments": parsed})
