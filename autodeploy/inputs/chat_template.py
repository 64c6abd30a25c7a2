"""Applies a chat template so that all of a chat reaches the prompt. What a template does is found by rendering it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from autodeploy.errors import InvalidRequestError, describe
from autodeploy.inputs import chat_rewrites as rewrites
from autodeploy.inputs.chat import Chat, Message, arguments_text, function_of, text_part, with_function
from autodeploy.inputs.chat_trace import Subject, Trace, without_tags

logger = logging.getLogger(__name__)

Rewrite = Callable[[list[Message]], list[Message]]

_OTHER_TEMPLATE = "another 'chat_template' (to a server, with --chat_template FILE)"


def _says(role: str, *texts: str) -> Message:
    return {"role": role, "content": [text_part(text) for text in texts]}


def _calls(*ids: str, text: str = "") -> Message:
    function = {"name": "find", "arguments": {"query": "cats"}}
    return _says("assistant", text) | {
        "tool_calls": [{"id": id_, "type": "function", "function": function} for id_ in ids]
    }


def _result(call_id: str) -> Message:
    return _says("tool", "Found") | {"tool_call_id": call_id, "name": "find"}


_SYSTEM = _says("system", "Help")
_DEVELOPER = _says("developer", "Help")
_USER = _says("user", "Hello")
_ASSISTANT = _says("assistant", "Yes")
_ID = "call00001"
_OTHER_ID = "call00002"
_LONG_ID = "call_0123456789abcdef"
_ROUND = [_calls(_ID), _result(_ID)]
_ROUND_WITH_TEXT = [_calls(_ID, text="Wait"), _result(_ID)]
_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string", "description": "What"}}}
_TOOL = {"type": "function", "function": {"name": "find", "description": "Finds", "parameters": _PARAMETERS}}

# Each rewrite, in the order in which they are applied, with the chats that a template must show to do without it.
_PROBES: dict[Rewrite, list[list[Message]]] = {
    rewrites.developer_as_system: [
        [_DEVELOPER, _USER],
        [_SYSTEM, _DEVELOPER, _USER],
        [_USER, _ASSISTANT, _DEVELOPER, _USER],
    ],
    rewrites.one_system_message: [
        [_SYSTEM, _SYSTEM, _USER],
        [_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER],
        [_USER, _SYSTEM],
        [_USER, _SYSTEM, _USER],
    ],
    rewrites.system_as_user: [[_SYSTEM, _USER], [_SYSTEM, _USER, *_ROUND]],
    rewrites.named_results: [[_USER, _calls(_ID), _says("tool", "Found")]],
    rewrites.one_call_per_message: [[_USER, _calls(_ID, _OTHER_ID), _result(_ID), _result(_OTHER_ID)]],
    rewrites.text_before_calls: [[_USER, *_ROUND_WITH_TEXT, *_ROUND_WITH_TEXT, _ASSISTANT, _USER]],
    rewrites.short_call_ids: [[_USER, _calls(_LONG_ID), _result(_LONG_ID)]],
    rewrites.calls_as_text: [[_USER, *_ROUND]],
    rewrites.results_as_user: [[_USER, *_ROUND], [_USER, *_ROUND_WITH_TEXT]],
    rewrites.user_first: [[_SYSTEM], [_ASSISTANT, _USER]],
    rewrites.empty_turns: [[_USER, *_ROUND, _USER]],
    rewrites.alternating_roles: [[_USER, _USER], [_USER, _ASSISTANT, _ASSISTANT, _USER]],
    rewrites.one_text_part: [
        [_says("system", "A", "B"), _USER],
        [_says("user", "A", "B"), _says("assistant", "A", "B"), _USER],
    ],
}


def choose_template(tokenizer: Any, processor: Any, name_or_text: Any, tools: Any) -> str:
    """Returns the text of the template that transformers would apply.

    Args:
        tokenizer: The model's tokenizer, whose `tool_use` template is taken for a chat with tools.
        processor: The model's processor, if it has one. Its templates come before the tokenizer's.
        name_or_text: The prompt's `chat_template`, if it has one.
        tools: The prompt's `tools`.

    Raises:
        InvalidRequestError: If the model has no template for this chat.
    """
    if not isinstance(name_or_text, str | None):
        raise InvalidRequestError("'chat_template' must be the text of a template, or the name of one of the model's.")
    of_processor = getattr(processor, "chat_template", None)
    templates = of_processor or tokenizer.chat_template or {}
    if isinstance(templates, str):
        return name_or_text or templates
    if name_or_text:
        return templates.get(name_or_text, name_or_text)
    if tools is not None and "tool_use" in templates and not of_processor:
        return templates["tool_use"]
    if "default" in templates:
        return templates["default"]
    if templates:
        raise InvalidRequestError(
            f"This model has no default chat template. Give one of {sorted(templates)} as 'chat_template'."
        )
    raise InvalidRequestError(
        "This model has no chat template. Give one as 'chat_template' beside 'messages' or in tokenizer_kwargs, or"
        " send plain text."
    )


class ChatTemplate:
    """A chat template, and what has been learned about it. Each probe runs once, when a chat first needs its result.

    Args:
        tokenizer: The transformers tokenizer that renders it.
        text: The template.
    """

    def __init__(self, tokenizer: Any, text: str) -> None:
        self.text = text
        self._tokenizer = tokenizer
        self._logged: set[Rewrite] = set()
        self._has_warned = False

    def render(self, chat: Chat) -> tuple[str, Chat]:
        """Renders a chat as it is if the template shows all of it, and otherwise rewrites it first.

        Returns:
            The text, and the chat that it was made from.

        Raises:
            InvalidRequestError: If the template rejects the chat, or leaves out a part of it, even when rewritten.
        """
        for candidate in self._candidates(chat):
            try:
                missing = self._missing(candidate, tags_parameters=bool(chat.tools) and self._shows_parameters)
                if not missing or self._ignores_messages(candidate, missing):
                    return self._apply(candidate), candidate
                problem = _not_shown(missing)
            except Exception as error:  # A template is a program, and can raise anything.
                problem = (
                    f"The chat template rejects these messages ({without_tags(describe(error))}). Change them, or give"
                    f" {_OTHER_TEMPLATE}."
                )
        raise InvalidRequestError(problem)

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        """Whether a call's arguments must be JSON text, because a dict fails or is written as Python writes it."""
        function = _calls(_ID)["tool_calls"][0]["function"]
        as_dict = self._probe_arguments(function["arguments"])
        if "cats" in as_dict and str(function["arguments"]) not in as_dict:
            return False
        text = arguments_text(function["arguments"])
        return text in self._probe_arguments(text)

    @cached_property
    def knows_developer(self) -> bool:
        """Whether the template has a use for the developer role, and does not just write any role's name."""
        known = self._probe([_DEVELOPER, _USER]).lower()
        unknown = self._probe([_says("stranger", "Help"), _USER]).lower()
        return "help" in known and known != unknown.replace("stranger", "developer")

    @cached_property
    def moves_system_messages(self) -> bool:
        """Whether a system message that comes late in a chat may end up at the start of the prompt."""
        text = self._probe([_SYSTEM, _USER, _ASSISTANT, _USER, _says("system", "Hurry")])
        return text.rfind("Hurry") <= text.rfind("Hello") or rewrites.one_system_message in self._rewrites

    @cached_property
    def turn_tokens(self) -> frozenset[str]:
        """The added tokens that the template writes around turns. A tokenizer need not call them special."""
        turns = [_USER, _ASSISTANT, _USER]
        return self._added_tokens_in(self._probe([_SYSTEM, *turns]) + self._probe(turns))

    @cached_property
    def result_tokens(self) -> frozenset[str]:
        """The added tokens that the template writes around the result of a tool."""
        with_result = self._added_tokens_in(self._probe([_USER, *_ROUND]))
        return with_result - self._added_tokens_in(self._probe([_USER, _calls(_ID)]))

    def _ignores_messages(self, chat: Chat, missing: list[Subject]) -> bool:
        """Whether the template would not even show a lone user message. Its author then means to pick what it shows."""
        if any(subject.kind != "messages" for subject in missing) or self._shows_user:
            return False
        with suppress(Exception):  # It may only have lacked this chat's tools or variables.
            if not self._missing(replace(chat, messages=[_USER])):
                return False
        if not self._has_warned:
            self._has_warned = True
            logger.warning("The chat template does not show a user's message, so chats are not checked under it.")
        return True

    @cached_property
    def _shows_user(self) -> bool:
        return not self._num_missing([_USER], [])

    def _candidates(self, chat: Chat) -> Iterator[Chat]:
        """Yields the chat, and then the chat with the rewrites that the template needs."""
        yield chat
        rewritten = rewrites.with_defaults(chat)
        for rewrite in self._rewrites:
            messages = rewrite(rewritten.messages)
            if rewrite not in self._logged and messages != rewritten.messages:
                self._logged.add(rewrite)
                logger.info("The chat template needs some chats to be rewritten. %s", rewrite.__doc__)
            rewritten = replace(rewritten, messages=messages)
        if rewritten != chat:
            yield rewritten

    @cached_property
    def _rewrites(self) -> list[Rewrite]:
        """The rewrites that this template needs. Each is tried with those after it, so the last is decided first."""
        needed: list[Rewrite] = []
        for rewrite, probes in reversed(_PROBES.items()):
            for messages in probes:
                if self._num_missing(messages, [rewrite, *needed]) < self._num_missing(messages, needed):
                    needed.insert(0, rewrite)
                    break
        return needed

    def _num_missing(self, messages: list[Message], steps: list[Rewrite]) -> float:
        for rewrite in steps:
            messages = rewrite(messages)
        try:
            return len(self._missing(Chat(messages, options={"add_generation_prompt": True})))
        except Exception:
            return float("inf")

    def _missing(self, chat: Chat, tags_parameters: bool = False) -> list[Subject]:
        trace = Trace(chat, tags_parameters)
        return trace.missing(self._apply(trace.chat))

    @cached_property
    def _shows_parameters(self) -> bool:
        try:
            return not self._missing(Chat([_USER], [_TOOL]), tags_parameters=True)
        except Exception:
            return False

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template shows a text only when it comes as a list of parts."""
        text = "\0probe"  # Where a template prints the list itself, this character is escaped.
        as_text = self._try([{"role": "user", "content": text}])
        return text not in as_text and text in self._try([_says("user", text)])

    @cached_property
    def _empty_lists(self) -> dict[str, list[Any]]:
        """An empty `tools` or `documents`, if the template fails without it."""
        choices: list[dict[str, list[Any]]] = [{}, {"tools": []}, {"documents": []}, {"tools": [], "documents": []}]
        for lists in choices:
            for message in ({"role": "user", "content": "Hello"}, _USER):
                try:
                    self._tokenizer.apply_chat_template([message], chat_template=self.text, tokenize=False, **lists)
                except Exception:
                    continue
                return lists
        return {}

    def _added_tokens_in(self, text: str) -> frozenset[str]:
        """Returns the added tokens in a text, other than words and white space."""
        tokens = self._tokenizer.get_added_vocab()
        return frozenset(token for token in tokens if token in text and token.strip() and not token.strip().isalnum())

    def _probe_arguments(self, arguments: Any) -> str:
        messages = [self._with_content(message) for message in (_USER, *_ROUND)]
        messages[1]["tool_calls"] = [
            {"id": _ID, "type": "function", "function": {"name": "find", "arguments": arguments}}
        ]
        return self._try(messages)

    def _probe(self, messages: list[Message]) -> str:
        return self._try([self._in_form(message) for message in messages])

    def _try(self, messages: list[Message]) -> str:
        """Renders messages exactly as they are. The text is empty if the template rejects them."""
        try:
            return self._run(Chat(messages))
        except Exception:
            return ""

    def _apply(self, chat: Chat) -> str:
        return self._run(replace(chat, messages=[self._in_form(message) for message in chat.messages]))

    def _run(self, chat: Chat) -> str:
        options = chat.options | self._empty_lists
        if chat.tools is not None:
            options["tools"] = chat.tools
        if chat.documents is not None:
            options["documents"] = chat.documents
        return self._tokenizer.apply_chat_template(chat.messages, chat_template=self.text, tokenize=False, **options)

    def _in_form(self, message: Message) -> Message:
        """Returns a message with its content and its arguments in the types that the template takes."""
        result = self._with_content(message)
        if "tool_calls" in message and self.takes_arguments_as_text:
            result["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
        return result

    def _with_content(self, message: Message) -> Message:
        parts = message["content"] or [text_part("")]
        if self._takes_parts or any(part["type"] != "text" for part in parts):
            return message | {"content": [part if part["type"] == "text" else {"type": "image"} for part in parts]}
        return message | {"content": "\n".join(part["text"] for part in parts)}


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    function = function_of(call)
    return with_function(call, {**function, "arguments": arguments_text(function.get("arguments", {}))})


def _not_shown(missing: list[Subject]) -> str:
    """Words the error for a chat of which the template leaves out these parts."""
    for kind, name in missing:
        if kind in ("tools", "documents"):
            return (
                f"The chat template does not use {kind!r} as given, so the model would not see {name}. Put them in a"
                f" message, or give {_OTHER_TEMPLATE}."
            )
    kind, name = missing[0]
    fix = "Rename it" if kind == "parameters" else "Put it in the text of a user's message"
    return f"The chat template leaves out {name}, so the model would not see it. {fix}, or give {_OTHER_TEMPLATE}."
