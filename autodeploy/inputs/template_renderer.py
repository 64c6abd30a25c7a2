"""Renders a model's own chat template for a plain chat, as transformers does, but without importing it."""

import json
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, UndefinedError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", *REASONING_KEYS}


@dataclass(frozen=True)
class RenderingRules:
    """What the installed release of transformers does to a chat before the template sees it."""

    templates: list[str]  # Those on which both renderers have agreed.
    own_options: list[str]  # The arguments of `apply_chat_template` that are no variables of the template.
    drops_none: bool  # Whether a message loses the keys whose value is None.
    reasoning_keys: dict[str, list[str]]  # For each of `REASONING_KEYS`, all those under which its value appears.


class TemplateRenderer:
    """Renders what it is sure of.

    Args:
        rules: How transformers prepares a chat.
        special_tokens: The tokenizer's `special_tokens_map`, whose entries are variables of every template.
    """

    def __init__(self, rules: RenderingRules, special_tokens: dict[str, Any]) -> None:
        self._rules = rules
        self._defaults = special_tokens | {"tools": None, "documents": None, "add_generation_prompt": False}

    def render(self, template: Any, messages: Any, options: dict[str, Any]) -> str | None:
        """Returns the text, or None if transformers must render this chat.

        Raises:
            TemplateError: The template has rejected the chat with `raise_exception`, or wants a key that it lacks.
            TypeError: The template has failed on a value of another type, such as content that is a list.
        """
        variables = self._defaults | options
        if variables.get("continue_final_message") is False:
            del variables["continue_final_message"]
        if template not in self._rules.templates or not variables.keys().isdisjoint(self._rules.own_options):
            return None
        lists = [messages, variables["tools"] or [], variables["documents"] or []]
        if not (messages and all(map(_is_list_of_dicts, lists)) and _is_plain([messages, variables])):
            return None
        prepared = [self._prepare(message) for message in messages]
        if None in prepared:
            return None
        try:
            return _compile(template).render(messages=prepared, **variables)
        except Exception as error:
            if _is_templates_own(error):
                raise
            return None  # It may use something that only transformers defines.

    def _prepare(self, message: dict[str, Any]) -> dict[str, Any] | None:
        if self._rules.drops_none:
            message = {key: value for key, value in message.items() if value is not None}
        if not message.keys() <= _MESSAGE_KEYS:
            return None
        given_keys = [key for key in REASONING_KEYS if key in message]
        if not given_keys:
            return message
        reasoning = message[given_keys[0]]
        if not isinstance(reasoning, str) or any(message[key] != reasoning for key in given_keys):
            return None
        return message | {key: reasoning for given in given_keys for key in self._rules.reasoning_keys[given]}


def _is_templates_own(error: Exception) -> bool:
    """Whether the template would fail on this chat under transformers too, whatever that defines."""
    if type(error) is UndefinedError:
        return str(error).startswith(
            ("'dict object' has no", "'list object' has no", "'str object' has no", "'None' has no")
        )
    if type(error) is TypeError:
        return "can only concatenate" in str(error) or "unsupported operand" in str(error)
    return type(error) is TemplateError


def _is_list_of_dicts(value: Any) -> bool:
    return type(value) is list and all(type(item) is dict for item in value)


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_plain(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_plain, value))
    return value is None or type(value) in (str, int, float, bool)


class _GenerationTag(Extension):
    """`{% generation %}`, which marks the assistant's text for training, and does not change it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _PublicNamespace(Namespace):
    """A namespace without special attributes, through which Python would call the template's values unchecked."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(name)
        super().__setitem__(name, value)


def _namespace(**values: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in values.items():
        namespace[name] = value
    return namespace


def _reject(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, *, ensure_ascii: bool = False, **options: Any) -> str:
    if not options.keys() <= {"indent", "separators", "sort_keys"}:
        raise TypeError(options)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def environment() -> ImmutableSandboxedEnvironment:
    """The sandbox, with the functions that chat templates expect."""
    extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        raise_exception=_reject,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        namespace=_namespace,
        dict=lambda *pairs, **values: dict(*pairs, **values),  # The class itself has methods that change a dict.
    )
    return sandbox


@cache
def _compile(template: str) -> Template:
    return environment().from_string(template)
