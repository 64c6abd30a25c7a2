"""`CachedTokenizer` gives what the tokenizer of transformers gives, and loads that for whatever it is not sure of."""

import copy
import pickle

import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase

from autodeploy.inputs.cached_tokenizer import CachedTokenizer
from autodeploy.inputs.tokenizer_facts import tokenizer_facts
from tests.support import real_templates, tiny

USER = {"role": "user", "content": "What is <b>2 + 2</b> in München?"}
PARAMETERS = {"type": "object", "properties": {"terms": {"type": "array", "items": {"type": "number"}}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds «all».", "parameters": PARAMETERS}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"terms": [2, 2.0]}}}
CHATS = [
    [{"role": "system", "content": " Be brief. "}, USER],
    [USER, {"role": "assistant", "content": "4", "reasoning_content": "Easy."}, USER],
    [USER, {"role": "assistant", "content": None, "thinking": "Use it.", "tool_calls": [CALL]}],
    [USER, {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "4"}],
]


def cached(original, facts=None):
    """Returns the stand-in, and a list that gets an entry when it loads the original."""
    loads = []
    backend = Tokenizer.from_str(original.backend_tokenizer.to_str())
    return CachedTokenizer(backend, facts or tokenizer_facts(original), lambda: loads.append(1) or original), loads


def rendered(tokenizer, chat, **options):
    try:
        return tokenizer.apply_chat_template(chat, tokenize=False, **options)
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.heavy)])
def test_real_templates_render_as_in_transformers(stride):
    names = real_templates.NAMES[::stride]
    without_transformers = 0
    for name in names:
        original = tiny.tokenizer()
        original.chat_template = real_templates.template(name)
        facts = tokenizer_facts(original)
        tokenizer, loads = cached(original, facts)
        rendered(tokenizer, [USER])
        without_transformers += not loads
        for chat in CHATS:
            for options in ({"add_generation_prompt": True}, {"tools": TOOLS, "enable_thinking": False}):
                tokenizer, _ = cached(original, facts)
                assert rendered(tokenizer, chat, **options) == rendered(original, chat, **options), name
    assert without_transformers >= 0.9 * len(names)


@pytest.mark.parametrize(
    "use",
    [
        lambda tokenizer: tokenizer("a b")["input_ids"],
        lambda tokenizer: tokenizer.encode("a b c", truncation=True, max_length=2),
        lambda tokenizer: tokenizer.decode([[70, 71], [72]]),
        lambda tokenizer: tokenizer.apply_chat_template([USER])["input_ids"],
        lambda tokenizer: rendered(tokenizer, [USER], chat_template="{{ messages[0].role }}"),
        lambda tokenizer: rendered(tokenizer, [USER], continue_final_message=True),
        lambda tokenizer: rendered(tokenizer, [USER | {"content": ("a", "b")}]),
        lambda tokenizer: isinstance(tokenizer, PreTrainedTokenizerBase),
        lambda tokenizer: type(copy.deepcopy(tokenizer)),
        lambda tokenizer: type(pickle.loads(pickle.dumps(tokenizer))),
        lambda tokenizer: tokenizer.vocab_size,
    ],
)
def test_any_other_use_loads_the_original(use):
    tokenizer, loads = cached(tiny.tokenizer())
    assert tokenizer.decode(tokenizer.encode("é a")) == "<s>é a"
    assert getattr(tokenizer, "response_schema", None) is None
    assert not loads
    assert use(tokenizer) == use(tiny.tokenizer())
    assert loads == [1]


def test_a_change_to_it_takes_effect():
    tokenizer, _ = cached(tiny.tokenizer())
    tokenizer.chat_template = "{{ messages | length }}"
    assert rendered(tokenizer, [USER]) == "1"


def test_a_template_cannot_reach_further_than_in_transformers():
    original = tiny.tokenizer()
    original.chat_template = "{% if messages[0].content == 'x' %}{% set n = namespace() %}{% set n._a = 1 %}{% endif %}"
    tokenizer, loads = cached(original)
    assert (rendered(tokenizer, [USER]), loads) == ("", [])
    chat = [USER | {"content": "x"}]
    assert (rendered(tokenizer, chat), loads) == (rendered(original, chat), [1])


@pytest.mark.parametrize("content", [None, [{"type": "text", "text": "a"}]], ids=str)
def test_a_chat_that_the_template_fails_on_does_not_load_the_original(content):
    """The server sends such chats at every start, to learn the format of tool calls."""
    original = tiny.tokenizer()
    original.chat_template = "{% for message in messages %}{{ '>' + message['content'] }}{% endfor %}"
    tokenizer, loads = cached(original)
    chat = [USER, {"role": "assistant", "content": content}]
    assert (rendered(tokenizer, chat), loads) == (rendered(original, chat), [])
    assert isinstance(rendered(original, chat), tuple)


def test_a_tokenizer_with_code_of_its_own_has_no_stand_in():
    original = tiny.tokenizer()
    original.encode = lambda text, **options: [1]
    assert tokenizer_facts(original) is None
