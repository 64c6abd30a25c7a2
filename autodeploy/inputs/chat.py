"""Checks a chat's messages, and brings them into the form that its template expects."""

import json
import unicodedata
from collections.abc import Mapping
from typing import Any

from autodeploy.errors import InvalidRequestError, describe

_ROLES = ("system", "user", "assistant", "tool")
_IMAGE_KEYS = ("image", "image_url", "url", "path")


def needs_content_parts(render: Any) -> bool:
    """Whether a chat template shows a text only when it comes as a list of parts. `render` applies the template."""

    def shows(content: Any) -> bool:
        try:
            return "\0probe" in render([{"role": "user", "content": content}])
        except Exception:
            return False

    return not shows("\0probe") and shows([{"type": "text", "text": "\0probe"}])


def normalize_message(message: Any, number: int, as_parts: bool, images: list[Any]) -> dict[str, Any]:
    """Checks one message, and returns a copy in the form that chat templates expect.

    Args:
        message: The message as the caller gave it.
        number: Its position in the chat, for error messages.
        as_parts: Whether even plain text must be a list of parts.
        images: The list to which the message's images are appended.

    Raises:
        InvalidRequestError: If the message is not valid.
    """
    _check_role(message, number)
    if "content" not in message and not message.get("tool_calls"):
        raise InvalidRequestError(f"Message {number} has no 'content'.")
    result = {key: value for key, value in message.items() if value is not None}
    result["content"] = _normalize_content(result.get("content", ""), number, as_parts, images)
    calls = result.pop("tool_calls", None)
    if calls:
        try:
            result["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        except (ValueError, TypeError, AttributeError) as error:
            raise InvalidRequestError(
                f"Message {number} has a tool call that is not valid ({describe(error)})."
            ) from None
    return result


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


def _normalize_content(content: Any, number: int, as_parts: bool, images: list[Any]) -> str | list[dict[str, str]]:
    if not isinstance(content, list | tuple):
        content = [content]
    parts = [_normalize_part(part, number, images) for part in content]
    if as_parts or any(part["type"] != "text" for part in parts):
        return parts
    return "\n".join(part["text"] for part in parts)


def _normalize_part(part: Any, number: int, images: list[Any]) -> dict[str, str]:
    if not isinstance(part, Mapping):
        part = {"type": "text", "text": part}
    if part.get("type") == "text" and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if part.get("type") not in ("image", "image_url"):
        raise InvalidRequestError(f"Message {number} has content that is neither a text nor an 'image' part.")
    sources = [part[key] for key in _IMAGE_KEYS if part.get(key) is not None]
    if len(sources) != 1:
        raise InvalidRequestError(f"An image part of message {number} needs one of: {', '.join(_IMAGE_KEYS)}.")
    source = sources[0]
    if isinstance(source, Mapping):
        source = source.get("url")
    images.append(source)
    return {"type": "image"}


def _with_parsed_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call.get("function", {}).get("arguments")
    if not isinstance(arguments, str):
        return dict(call)
    try:
        parsed = json.loads(arguments or "{}")
        json.dumps(parsed, ensure_ascii=False).encode()  # An escape may stand for a lone surrogate.
    except (ValueError, RecursionError):  # A model writes such calls, or is cut short. Templates need a mapping.
        parsed = {"invalid_json": arguments}
    return {**call, "function": {**call["function"], "arguments": parsed}}
