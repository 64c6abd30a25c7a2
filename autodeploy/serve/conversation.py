"""From the messages of a request to the prompt that the LLM takes."""

from typing import Any

from autodeploy import SamplingParams
from autodeploy.serve.errors import ApiError
from autodeploy.serve.image_fetch import resolve_images
from autodeploy.serve.protocol import Conversation
from autodeploy.serve.service import Service

LONG_TEXT = 100_000  # Characters. Tokenizing more is slow work.

# Arguments of transformers' `apply_chat_template`. Unlike other keys, they would not be mere variables of the template.
_NOT_VARIABLES = {
    *("chat_template", "conversation", "conversations", "messages", "tools", "documents", "tokenize", "padding"),
    *("truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
    *("tokenizer_kwargs", "processor_kwargs"),
}


async def chat_prompt(service: Service, chat: Conversation, shows_tools: bool = True) -> dict[str, Any]:
    """Fetches the images too."""
    settings = service.settings
    if chat.chat_template and not settings.allow_request_chat_template:
        raise ApiError(
            400,
            "A chat_template is a program, and this server runs none from a request. Start it with --chat_template"
            " FILE, or with --allow_request_chat_template.",
            "chat_template",
        )
    if reserved := chat.chat_template_kwargs.keys() & _NOT_VARIABLES:
        raise ApiError(400, f"chat_template_kwargs cannot set {min(reserved)!r}; leave it out.", "chat_template_kwargs")
    template = chat.chat_template or settings.chat_template
    if not (source := template or service.chat_template):
        raise ApiError(
            400, "This model has no chat template. Start the server with --chat_template FILE, or use /v1/completions."
        )
    messages = chat.message_dicts()
    for message in messages:
        if message["role"] == "developer" and "developer" not in str(source):  # OpenAI's newer name for it.
            message["role"] = "system"
    effort = {"reasoning_effort": chat.reasoning_effort, "enable_thinking": chat.reasoning_effort != "none"}
    variables = {name: value for name, value in effort.items() if chat.reasoning_effort and name in str(source)}
    return {
        "messages": await resolve_images(messages, settings),
        "tools": chat.tool_dicts() if chat.tools and shows_tools else None,
        "documents": chat.documents or None,
        "chat_template": template,
        "chat_template_kwargs": variables | chat.chat_template_kwargs,
        "add_generation_prompt": chat.add_generation_prompt,
        "continue_final_message": chat.continue_final_message or None,
    }


def is_slow(chat: Conversation) -> bool:
    """Whether it has images, or much text in any place."""
    parts = (part for message in chat.messages if isinstance(message.content, list) for part in message.content)
    if any(part.get("type") != "text" for part in parts):
        return True
    length = 0
    unread = list[Any]([chat.message_dicts(), chat.tool_dicts(), chat.documents, chat.chat_template_kwargs])
    while unread and length < LONG_TEXT:
        value = unread.pop()
        length += len(value) if isinstance(value, str | list | dict) else 1
        unread += [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
    return length >= LONG_TEXT


def with_special_tokens(service: Service, prompt: dict[str, Any]) -> list[int]:
    """A chat's tokens, inside those that the tokenizer puts around any text."""
    tokens, images = service.encode(prompt, SamplingParams())
    if images:
        raise ApiError(400, "add_special_tokens cannot go with images; leave it out.", "add_special_tokens")
    bare, framed = (service.tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    start = framed.index(bare[0])
    return framed[:start] + tokens + framed[start + len(bare) :]
