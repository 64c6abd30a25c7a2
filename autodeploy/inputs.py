"""From a prompt, as the caller gave it, to token ids."""

import json
import operator
import unicodedata
from collections.abc import Mapping
from typing import Any

from autodeploy.errors import InvalidRequestError, describe, suggestion
from autodeploy.sampling_params import SamplingParams

Prompt = str | list[int] | dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_CHAT_KEYS = ("tools", "documents", "chat_template", "add_generation_prompt", "continue_final_message")
_KEYS = ("prompt", "prompt_token_ids", "messages", "multi_modal_data", "chat_template_kwargs", *_CHAT_KEYS)


class ADInputProcessor:
    """Takes text, token ids, or a dict with `prompt`, `prompt_token_ids` or `messages`. It changes none of them."""

    def __init__(self, tokenizer: Any, processor: Any = None) -> None:
        self.tokenizer, self.processor = tokenizer, processor

    def __call__(self, inputs: Prompt, sampling_params: SamplingParams) -> tuple[list[int], dict[str, Any] | None]:
        """The token ids, and any further inputs for the model."""
        prompt = _as_dict(inputs)
        if "prompt_token_ids" in prompt:
            token_ids = _integers(prompt["prompt_token_ids"])
        elif "messages" in prompt:  # The template writes the special tokens itself.
            token_ids = self._encode(self._render(prompt), add_special_tokens=False)
        else:
            token_ids = self._encode(prompt["prompt"], sampling_params.add_special_tokens)
        return token_ids[-(sampling_params.truncate_prompt_tokens or 0) :], None

    def _need_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise InvalidRequestError("Text needs a tokenizer. Pass token ids, or start without skip_tokenizer_init.")
        return self.tokenizer

    def _encode(self, text: Any, add_special_tokens: bool) -> list[int]:
        if not isinstance(text, str):
            raise InvalidRequestError(f"'prompt' must be a string, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"The prompt has a lone surrogate at character {error.start}.") from None
        return list(self._need_tokenizer().encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _render(self, prompt: dict[str, Any]) -> str:
        tokenizer, messages, extra = self._need_tokenizer(), prompt["messages"], prompt.get("chat_template_kwargs", {})
        if not isinstance(extra, Mapping):
            raise InvalidRequestError("'chat_template_kwargs' must be a dict.")
        options = {**extra, **{key: prompt[key] for key in _CHAT_KEYS if key in prompt}}
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        renderer = self.processor if getattr(self.processor, "chat_template", None) else tokenizer
        if not (options.get("chat_template") or renderer.chat_template):
            raise InvalidRequestError(
                "This model has no chat template. Give one as 'chat_template' beside 'messages' or in"
                " tokenizer_kwargs, or send plain text."
            )
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidRequestError("'messages' must be a non-empty list of dicts with 'role' and 'content'.")

        def render(messages: list[dict[str, Any]], **changes: Any) -> str:
            return renderer.apply_chat_template(messages, tokenize=False, **options | changes)

        as_parts = _wants_parts(render)
        normalised = [_normalised(message, number, as_parts) for number, message in enumerate(messages)]
        try:
            text = render(normalised)
            unused = [
                key for key in ("tools", "documents") if options.get(key) and render(normalised, **{key: None}) == text
            ]
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequestError(f"The chat template rejects these messages ({describe(error)}).") from error
        if unused:
            raise InvalidRequestError(
                f"The chat template does not use {unused[0]!r}, so the model would not see them. Give a 'chat_template'"
                " that does, or put them in a message."
            )
        return text


def _as_dict(inputs: Any) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):
        return {"prompt" if isinstance(inputs, str) else "prompt_token_ids": inputs}
    prompt = {key: value for key, value in inputs.items() if value is not None}
    if unknown := [key for key in prompt if key not in _KEYS]:
        hint = (
            " Put messages in a dict: {'messages': [...]}." if "role" in prompt else suggestion(str(unknown[0]), _KEYS)
        )
        raise InvalidRequestError(f"Unknown key {unknown[0]!r} in a prompt.{hint}")
    if not prompt.keys() & {"prompt", "prompt_token_ids", "messages"}:
        raise InvalidRequestError("A prompt dict needs 'prompt', 'prompt_token_ids' or 'messages'.")
    if "messages" not in prompt and (stray := prompt.keys() & {*_CHAT_KEYS, "chat_template_kwargs"}):
        raise InvalidRequestError(f"{stray.pop()!r} applies only together with 'messages'.")
    media = prompt.get("multi_modal_data", {})
    if not isinstance(media, Mapping) or any(not isinstance(items, list | None) or items for items in media.values()):
        raise InvalidRequestError("multi_modal_data is not supported: this deployment takes text only.")
    return prompt


def _integers(values: Any) -> list[int]:
    try:
        if not isinstance(values, bytes | bytearray | set):
            return [operator.index(value) for value in values]
    except TypeError:
        pass
    raise InvalidRequestError(f"A prompt is a string, a list of integer token ids or a dict, not {values!r:.60}.")


def _wants_parts(render: Any) -> bool:
    """Whether the template shows a text only when it comes as a list of parts."""

    def shows(content: Any) -> bool:
        try:
            return "\0probe" in render([{"role": "user", "content": content}])
        except Exception:
            return False

    return not shows("\0probe") and shows([{"type": "text", "text": "\0probe"}])


def _normalised(message: Any, number: int, as_parts: bool) -> dict[str, Any]:
    """A copy in the form that templates expect."""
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
    parts = content if isinstance(content, list | tuple) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequestError(
            f"Message {number} has content that is not text, and this deployment takes text only."
        )
    result["content"] = [{"type": "text", "text": text} for text in texts] if as_parts else "\n".join(texts)  # type: ignore[arg-type]
    if calls := result.pop("tool_calls", None):
        try:
            result["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        except (ValueError, TypeError, AttributeError) as error:
            raise InvalidRequestError(
                f"Message {number} has a tool call that is not valid ({describe(error)})."
            ) from None
    return result


def _with_parsed_arguments(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = call.get("function", {}).get("arguments")
    if not isinstance(arguments, str):
        return dict(call)
    return {**call, "function": {**call["function"], "arguments": json.loads(arguments or "{}")}}
