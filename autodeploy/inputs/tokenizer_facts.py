"""Learns what a `CachedTokenizer` must know about a transformers tokenizer, and checks that the two agree."""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jinja2 import meta
from tokenizers import Tokenizer

from autodeploy.inputs.cached_tokenizer import PLAIN_ATTRIBUTES, CachedTokenizer, TokenizerFacts
from autodeploy.inputs.template_renderer import REASONING_KEYS, RenderingRules, TemplateRenderer, environment
from autodeploy.utils.packages import top_package

# A class that has its own version of one of these does more than call its backend.
_GENERIC_METHODS = ("encode", "_encode_plus", "decode", "_decode", "convert_ids_to_tokens", "apply_chat_template")
_GENERIC_MODULES = ("transformers.tokenization_utils_base", "transformers.tokenization_utils_tokenizers")
_TEXTS = ("", "a", " Hello,  world .\n\n\tIt's 12,345 °C\r\n", "ｆﬁ e\u0301 İ 世界 🙂\0", "def f():\n    return 1  ")
_ECHO = "{{ [messages, tools, documents, add_generation_prompt, enable_thinking] | tojson(sort_keys=true) }}"
_VARIABLES = ("tools", "documents", "add_generation_prompt")  # Arguments that the template gets as they are.

_USER: dict[str, Any] = {"role": "user", "content": "Grüß <Gott> & 'all'"}
_ASSISTANT: dict[str, Any] = {"role": "assistant", "content": "Yes"}
_FUNCTION = {"name": "find", "description": "Finds", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "find", "arguments": {"q": "é", "n": None}}}
_RESULT: dict[str, Any] = {"role": "tool", "content": "Found", "tool_call_id": "call00001", "name": "find"}
_CHATS: list[list[dict[str, Any]]] = [
    [_USER],
    [{"role": "system", "content": "Help"}, _USER, _ASSISTANT, _USER],
    [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
    *([_USER, _ASSISTANT | {"content": text, "tool_calls": [_CALL]}, _RESULT] for text in ("", None)),
    *([_USER, _ASSISTANT | {key: "Hm"}] for key in REASONING_KEYS),
    [_USER, _ASSISTANT | dict.fromkeys(REASONING_KEYS, "Hm")],
]
_OPTIONS: list[dict[str, Any]] = [
    {"enable_thinking": False},
    {"add_generation_prompt": True, "enable_thinking": True, "tools": [{"type": "function", "function": _FUNCTION}]},
    {"enable_thinking": None, "documents": [{"title": "A", "text": "B"}]},
]


def tokenizer_facts(tokenizer: Any) -> TokenizerFacts | None:
    """Returns the facts with which a `CachedTokenizer` gives this tokenizer's results, or None if there are none."""
    if top_package(type(tokenizer).__module__) != "transformers" or not tokenizer.is_fast:
        return None
    if any(getattr(tokenizer, name).__module__ not in _GENERIC_MODULES for name in _GENERIC_METHODS):
        return None
    attributes = {name: getattr(tokenizer, name) for name in PLAIN_ATTRIBUTES if hasattr(tokenizer, name)}
    with suppress(Exception):
        attributes = json.loads(json.dumps(attributes))
        facts = TokenizerFacts(attributes, tokenizer.split_special_tokens, _rendering_rules(tokenizer))
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        if list(_answers(CachedTokenizer(backend, facts, lambda: None))) == list(_answers(tokenizer)):
            return facts
    return None


def _answers(tokenizer: Any) -> Iterator[Any]:
    yield len(tokenizer)
    yield tokenizer.get_added_vocab()
    yield {token_id: repr(token) for token_id, token in tokenizer.added_tokens_decoder.items()}
    for text in (*_TEXTS, " a ".join(tokenizer.all_special_tokens)):
        for has_special in (False, True):
            token_ids = tokenizer.encode(text, add_special_tokens=has_special)
            yield token_ids
            yield tokenizer.convert_ids_to_tokens(token_ids)
            yield tokenizer.decode(token_ids, not has_special, clean_up_tokenization_spaces=False)


def _rendering_rules(tokenizer: Any) -> RenderingRules | None:
    """Finds out what transformers does to a chat, from a template that prints what it is given."""

    def as_seen(message: dict[str, Any]) -> dict[str, Any]:
        text = tokenizer.apply_chat_template([message], chat_template=_ECHO, tokenize=False, enable_thinking=True)
        return json.loads(text)[0][0]

    parameters = inspect.signature(tokenizer.apply_chat_template).parameters
    rules = RenderingRules(
        templates=[],
        own_options=[name for name in parameters if name not in _VARIABLES],
        drops_none="name" not in as_seen(_USER | {"name": None}),
        reasoning_keys={key: sorted(as_seen(_ASSISTANT | {key: "Hm"}).keys() - _ASSISTANT) for key in REASONING_KEYS},
    )
    if not _renders_alike(tokenizer, rules, _ECHO):
        return None
    templates = tokenizer.chat_template or {}
    texts = [templates] if isinstance(templates, str) else templates.values()
    return replace(rules, templates=[text for text in texts if _is_understood(tokenizer, rules, text)])


def _is_understood(tokenizer: Any, rules: RenderingRules, template: str) -> bool:
    """Whether both renderers agree on a template, and on which of the names that it uses are defined."""
    try:
        names = meta.find_undeclared_variables(environment().parse(template))
    except Exception:
        return False
    definitions = "".join(f"{{{{ {name} is defined }}}}" for name in sorted(names))
    return _renders_alike(tokenizer, rules, template) and _renders_alike(tokenizer, rules, definitions + ".")


def _renders_alike(tokenizer: Any, rules: RenderingRules, template: str) -> bool:
    renderer = TemplateRenderer(replace(rules, templates=[template]), tokenizer.special_tokens_map)
    for chat in _CHATS:
        for options in _OPTIONS:
            ours = _outcome(renderer.render, template, chat, options)
            theirs = _outcome(tokenizer.apply_chat_template, chat, chat_template=template, tokenize=False, **options)
            if ours not in (None, theirs):
                return False
    return True


def _outcome(render: Callable[..., str | None], *args: Any, **kwargs: Any) -> object:
    try:
        return render(*args, **kwargs)
    except Exception as error:  # A template is a program, and can raise anything.
        return type(error), str(error)
