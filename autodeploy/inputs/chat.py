"""Checks a chat's messages, and brings them into the form that its template expects."""

import json
import unicodedata
from collections.abc import Mapping
from typing import Any

from autodeploy.errors import InvalidRequestError, describe

_ROLES = ("system", "user", "assistant", "tool")
_IMAGE_KEYS = ("image", "image_url", "url", "path")


def needs_content_parts(render: Any) -> bool:
    """Whether the template shows a text only when it comes as a list of parts."""

    def shows(content: Any) -> bool:
        try:
            return "\0probe" in render([{"role": "user", "content": content}])
        except Exception:
            return False

    return not shows("\0probe") and shows([{"type": "text", "text": "\0probe"}])


def normalize_message(message: Any, number: int, as_parts: bool, images: list[Any]) -> dict[str, Any]:
    """A copy in the form that templates expect. Its images are added to `pictures`."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequestError(f"Message {number} must be a dict with a 'role'.")
    # Templates pass over a role that they do not know, and some have roles of their own. So a near miss is refused.
    role = "".join(filter(str.isalpha, unicodedata.normalize("NFKC", message["role"]).lower()))
    if message["role"] not in _ROLES and role in ("", *_ROLES):
        raise InvalidRequestError(f"Message {number} has the role {message['role']!r}. Write {role or 'user'!r}.")
    result = {key: value for key, value in message.items() if value is not None}
    if "content" not in message and not message.get("tool_calls"):
        raise InvalidRequestError(f"Message {number} has no 'content'.")
    content = result.get("content", "")
    parts = [_part(part, number, images) for part in (content if isinstance(content, list | tuple) else [content])]
    is_text = all(part["type"] == "text" for part in parts)
    result["content"] = "\n".join(part["text"] for part in parts) if is_text and not as_parts else parts
    if calls := result.pop("tool_calls", None):
        try:
            result["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        except (ValueError, TypeError, AttributeError) as error:
            raise InvalidRequestError(
                f"Message {number} has a tool call that is not valid ({describe(error)})."
            ) from None
    return result


def _part(part: Any, number: int, images: list[Any]) -> dict[str, str]:
    fields = part if isinstance(part, Mapping) else {"type": "text", "text": part}
    if fields.get("type") == "text" and isinstance(fields.get("text"), str):
        return {"type": "text", "text": fields["text"]}
    if fields.get("type") not in ("image", "image_url"):
        raise InvalidRequestError(f"Message {number} has content that is neither a text nor an 'image' part.")
    sources = [fields[key] for key in _IMAGE_KEYS if fields.get(key) is not None]
    if len(sources) != 1:
        raise InvalidRequestError(f"An image part of message {number} needs one of: {', '.join(_IMAGE_KEYS)}.")
    images.append(sources[0].get("url") if isinstance(sources[0], Mapping) else sources[0])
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
