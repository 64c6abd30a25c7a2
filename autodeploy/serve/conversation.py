"""Turns the messages of a request into the prompt that the LLM takes."""

from functools import partial
from typing import Any

from autodeploy import ADInputProcessor, SamplingParams
from autodeploy.errors import InvalidRequestError
from autodeploy.inputs.chat_rewrites import developer_as_system
from autodeploy.inputs.processor_options import check_untrusted_options
from autodeploy.serve.chat_protocol import Conversation
from autodeploy.serve.errors import ApiError
from autodeploy.serve.image_fetch import resolve_images
from autodeploy.serve.parsing.history import CallWriter
from autodeploy.serve.service import Service

LONG_TEXT = 100_000  # Characters. Tokenizing more is slow work.
_MANY_MESSAGES = 256  # Some templates go through all messages for each one.

# Arguments of transformers' `apply_chat_template`. Unlike other keys, they would not be mere variables of the template.
_NOT_VARIABLES = {
    "chat_template",
    "conversation",
    "conversations",
    "messages",
    "tools",
    "documents",
    "tokenize",
    "padding",
    "truncation",
    "max_length",
    "return_tensors",
    "return_dict",
    "return_assistant_tokens_mask",
    "tokenizer_kwargs",
    "processor_kwargs",
}


async def chat_prompt(service: Service, chat: Conversation, shows_tools: bool = True) -> dict[str, Any]:
    """Builds a chat's prompt, and fetches its images. The LLM's input processor applies the chat template later.

    Args:
        service: Has the server's settings and its chat template.
        chat: The request.
        shows_tools: Whether the model is told of the request's tools.

    Returns:
        A prompt dict with `messages`, as `LLM.generate_async` takes it.

    Raises:
        ApiError: If there is no chat template, or the request sets what it may not.
        InvalidRequestError: If an image cannot be fetched.
    """
    settings = service.settings
    _check_template_options(chat, settings.allow_request_chat_template)
    if chat.mm_processor_kwargs:
        _check_processor_options(service, chat.mm_processor_kwargs)
    custom_template = chat.chat_template or settings.chat_template
    if not (custom_template or service.chat_template):
        raise ApiError(
            400, "This model has no chat template. Start the server with --chat_template FILE, or use /v1/completions."
        )
    tools = None
    if chat.tools and shows_tools:
        tools = chat.tool_dicts()
    is_long = len(chat.messages) > _MANY_MESSAGES
    if is_long or _has_developer(chat) or _call_writer(service, chat):
        messages = await service.run_in_thread(partial(_messages, service, chat, custom_template, tools), is_long)
    else:
        messages = chat.message_dicts()
    variables = {**settings.default_chat_template_kwargs, **_style_variables(chat), **chat.chat_template_kwargs}
    return {
        "messages": await resolve_images(messages, settings),
        "tools": tools,
        "documents": chat.documents or None,
        "chat_template": custom_template,
        "chat_template_kwargs": variables,
        "mm_processor_kwargs": chat.mm_processor_kwargs or None,
        "add_generation_prompt": chat.add_generation_prompt,
        "continue_final_message": chat.continue_final_message or None,
    }


def _check_template_options(chat: Conversation, allows_template: bool) -> None:
    if chat.chat_template and not allows_template:
        raise ApiError(
            400,
            "A chat_template is a program, and this server runs none from a request. Start it with --chat_template"
            " FILE, or with --allow_request_chat_template.",
            "chat_template",
        )
    reserved = chat.chat_template_kwargs.keys() & _NOT_VARIABLES
    if reserved:
        raise ApiError(400, f"chat_template_kwargs cannot set {min(reserved)!r}; leave it out.", "chat_template_kwargs")


def _check_processor_options(service: Service, options: dict[str, Any]) -> None:
    processor = getattr(service.llm.input_processor, "processor", None)
    if getattr(processor, "image_processor", None) is None:
        raise ApiError(400, "This model has no image processor. Leave mm_processor_kwargs out.", "mm_processor_kwargs")
    try:
        check_untrusted_options(processor, options)
    except InvalidRequestError as error:
        raise ApiError(400, str(error), "mm_processor_kwargs") from None


def _messages(service: Service, chat: Conversation, custom_template: str | None, tools: Any) -> list[dict[str, Any]]:
    """Returns the messages, with their calls as text and the developer's as the system's if the template needs it."""
    messages = chat.message_dicts()
    call_writer = _call_writer(service, chat)
    if call_writer:
        messages = list(map(call_writer.rewritten, messages))
    if _has_developer(chat) and not _knows_developer(service, custom_template, tools):
        return developer_as_system(messages)
    return messages


def _call_writer(service: Service, chat: Conversation) -> CallWriter | None:
    """Returns what writes the chat's calls, if it has any and the server's template cannot write them."""
    if chat.chat_template or not service.answer_format or not service.answer_format.call_writer:
        return None
    has_calls = any(message.get("tool_calls") for message in chat.message_dicts())
    return service.answer_format.call_writer if has_calls else None


def _has_developer(chat: Conversation) -> bool:
    return any(message.role == "developer" for message in chat.messages)


def _knows_developer(service: Service, custom_template: str | None, tools: Any) -> bool:
    processor = service.llm.input_processor
    return isinstance(processor, ADInputProcessor) and processor.chat_template(custom_template, tools).knows_developer


def _style_variables(chat: Conversation) -> dict[str, Any]:
    """Translates `reasoning_effort` and `verbosity` into variables. A template with no use for them ignores them."""
    variables: dict[str, Any] = {}
    if chat.reasoning_effort:
        variables["reasoning_effort"] = chat.reasoning_effort
        variables["enable_thinking"] = chat.reasoning_effort != "none"
    if chat.verbosity:
        variables["verbosity"] = chat.verbosity
    return variables


def is_slow(chat: Conversation) -> bool:
    """Whether preparing a chat is slow, because it has images, many messages, or much text in any of its fields."""
    if len(chat.messages) > _MANY_MESSAGES:
        return True
    for message in chat.messages:
        if isinstance(message.content, list) and any(part.get("type") != "text" for part in message.content):
            return True
    length = 0
    unread: list[Any] = [chat.message_dicts(), chat.tool_dicts(), chat.documents, chat.chat_template_kwargs]
    while unread and length < LONG_TEXT:
        value = unread.pop()
        length += len(value) if isinstance(value, str | list | dict) else 1
        if isinstance(value, dict):
            unread.extend(value.keys())
            unread.extend(value.values())
        elif isinstance(value, list):
            unread.extend(value)
    return length >= LONG_TEXT


def with_special_tokens(service: Service, prompt: dict[str, Any]) -> list[int]:
    """Tokenizes a chat, and adds the special tokens that the tokenizer puts around any text."""
    tokens, images = service.encode(prompt, SamplingParams())
    if images:
        raise ApiError(400, "add_special_tokens cannot go with images; leave it out.", "add_special_tokens")
    bare = service.tokenizer.encode("a", add_special_tokens=False)
    framed = service.tokenizer.encode("a", add_special_tokens=True)
    start = framed.index(bare[0])
    return framed[:start] + tokens + framed[start + len(bare) :]
