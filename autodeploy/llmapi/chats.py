"""Turns the arguments of `LLM.chat` into the prompts of `LLM.generate`."""

from collections.abc import Mapping, Sequence
from typing import Any

from autodeploy.errors import InvalidRequestError, OptionError, suggestion

Chat = Sequence[Mapping[str, Any]]

_OPTIONS = (
    "tools",
    "documents",
    "chat_template",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
    "mm_processor_kwargs",
)


def chat_prompts(messages: Chat | Sequence[Chat], options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns a prompt for each chat, given the messages of one chat or a list of chats.

    Raises:
        OptionError: An option is unknown.
        InvalidRequestError: `messages` is no list.
    """
    for name in options.keys() - _OPTIONS:
        raise OptionError(f"chat() has no argument {name!r}.{suggestion(name, _OPTIONS)}")
    if not isinstance(messages, list | tuple):
        raise InvalidRequestError(
            "messages must be a list of dicts with 'role' and 'content', or a list of such lists."
        )
    is_batch = all(isinstance(item, list | tuple) for item in messages)
    return [{"messages": chat, **options} for chat in (messages if is_batch else [messages])]
