import copy
import json

import numpy
import pytest
from tokenizers import normalizers

from autodeploy import ADInputProcessor, RequestError, SamplingParams
from autodeploy.inputs import length_guard
from autodeploy.inputs.embedding import tokens_and_pool
from autodeploy.ops.pooling import Pooling
from tests.support import tiny
from tests.support.tiny import BOS

TOKENIZER = tiny.tokenizer()
HELLO = [{"role": "user", "content": "Hello there"}]
PARTS_TEMPLATE = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"


def process(prompt, tokenizer=TOKENIZER, **params):
    before = copy.deepcopy(prompt)
    token_ids, extra = ADInputProcessor(tokenizer)(prompt, SamplingParams(**params))
    assert extra is None
    assert repr(prompt) == repr(before)
    return token_ids


def test_text_and_ids_in_every_format():
    expected = TOKENIZER.encode("Hi")
    forms = [
        "Hi",
        {"prompt": "Hi", "query_token_ids": None},
        expected,
        numpy.array(expected),
        {"prompt": "no", "prompt_token_ids": expected},
    ]
    assert [process(form) for form in forms] == [expected] * 5
    assert process({"prompt": "Hi", "multi_modal_data": {"image": []}}) == expected


def test_a_chat_has_one_bos_and_the_ids_of_transformers():
    token_ids = process({"messages": HELLO, "prompt": "overwritten"})
    assert token_ids == TOKENIZER.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert token_ids.count(BOS) == 1


@pytest.mark.parametrize("template", [None, PARTS_TEMPLATE])
def test_content_as_a_string_or_as_parts_is_the_same(template):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello there"}]}]
    token_ids = process({"messages": HELLO, "chat_template": template})
    assert token_ids == process({"messages": parts, "chat_template": template})
    assert "Hello there" in TOKENIZER.decode(token_ids)


def test_tools_calls_and_template_options_reach_the_template():
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "rain ", "tool_call_id": "c1"},
    ]
    text = TOKENIZER.decode(
        process({"messages": messages, "tools": [{"name": "weather"}], "chat_template_kwargs": {"mood": "!"}})
    )
    assert text == '<s>[{"name": "weather"}]assistant: [c1 weather Oslo]<turn>tool: rain c1<turn>assistant!:'
    assert TOKENIZER.decode(process({"messages": HELLO, "continue_final_message": True})) == "<s>user: Hello there"
    assert TOKENIZER.decode(process({"messages": HELLO, "add_generation_prompt": False})).endswith("<turn>")


def test_without_a_template_a_chat_says_how_to_supply_one_and_text_still_works():
    bare = tiny.tokenizer()
    bare.chat_template = None
    with pytest.raises(RequestError, match=r"no chat template.*'chat_template'"):
        process({"messages": HELLO}, bare)
    assert process("Hi", bare) == TOKENIZER.encode("Hi")


@pytest.mark.parametrize("prompt", ["A rather long text", list(range(20)), {"messages": HELLO}])
def test_truncation_keeps_the_last_tokens(prompt):
    assert process(prompt, truncate_prompt_tokens=8, add_special_tokens=False) == process(prompt)[-8:]
    assert process("Hi", truncate_prompt_tokens=8, add_special_tokens=False) == process("Hi")[1:]


LONG = "".join(f"{number} " for number in range(20_000))


@pytest.fixture
def watched(monkeypatch):
    """An input processor whose tokenizer drops each ~, and the lengths of the texts that this has read."""
    monkeypatch.setattr(length_guard, "WHOLE_CHARACTERS", 2000)
    tokenizer = tiny.tokenizer()
    lengths = []
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("~", "")
    encode = tokenizer.encode
    tokenizer.encode = lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    (processor := ADInputProcessor(tokenizer)).max_seq_len = 100
    return processor, lengths


@pytest.mark.parametrize("prompt", [LONG, {"messages": [{"role": "user", "content": LONG}]}], ids=type)
def test_a_text_far_over_the_limit_is_not_tokenized_whole(watched, prompt):
    processor, lengths = watched
    for keep in (None, 5000):
        with pytest.raises(RequestError, match="far more tokens than max_seq_len=100"):
            processor(prompt, SamplingParams(truncate_prompt_tokens=keep))
    assert processor(prompt, SamplingParams(truncate_prompt_tokens=50))[0] == process(prompt)[-50:]
    assert max(lengths) == 2000


def test_a_text_to_embed_is_not_tokenized_whole_either(watched):
    processor, lengths = watched
    with pytest.raises(RequestError, match="has over 2001 tokens"):
        tokens_and_pool(LONG, processor.tokenizer, Pooling(), 100, truncate=False)
    assert tokens_and_pool(LONG, processor.tokenizer, Pooling(), 100, truncate=True)[0] == process(LONG)[:100]
    assert max(lengths) == 2000


def test_characters_that_the_tokenizer_drops_do_not_count(watched):
    for keep in (None, 50):
        assert watched[0](f"a{'~' * 50_000}b", SamplingParams(truncate_prompt_tokens=keep))[0] == process("ab")


@pytest.mark.parametrize("arguments", ['{"city": "Os', r'{"city": "\ud83d"}'])
def test_arguments_that_are_not_json_reach_the_template_as_text(arguments):
    messages = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]
    template = "{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    text = TOKENIZER.decode(process({"messages": messages, "chat_template": template}))
    assert json.loads(text) == {"invalid_json": arguments}


@pytest.mark.parametrize(
    ("prompt", "reason"),
    [
        (None, "A prompt is a string"),
        (b"Hi", "A prompt is a string"),
        ([1, 2.5], "integer token ids"),
        ("a\ud800", "lone surrogate"),
        ({}, "needs 'prompt'"),
        ({"prompt": 3}, "must be a string"),
        ({"promt": "Hi"}, "Did you mean 'prompt'"),
        (HELLO[0], "Put messages in a dict"),
        ({"prompt": "Hi", "tools": []}, "only together with 'messages'"),
        ({"prompt": "Hi", "multi_modal_data": {"image": ["cat.png"]}}, "takes text only"),
        ({"prompt": "Hi", "multi_modal_data": {"video": ["cat.mp4"]}}, "only 'image', not 'video'"),
        ({"prompt": "Hi", "multi_modal_data": ["cat.png"]}, "must be a dict"),
        ({"prompt_token_ids": [1], "multi_modal_data": {"image": "cat.png"}}, "not with 'prompt_token_ids'"),
        ({"messages": HELLO, "chat_template": "{{ 1 / 0 }}"}, "ZeroDivisionError"),
        ({"messages": HELLO, "tools": [lambda city: city]}, "needs type hints and a docstring"),
        ({"messages": HELLO, "tools": [{"name": "f"}], "chat_template": PARTS_TEMPLATE}, "use 'tools'.*--chat_t"),
        ({"messages": [{"role": " User", "content": "Hi"}]}, "role ' User'. Write 'user'"),
        ({"messages": []}, "non-empty list"),
        ({"messages": ["Hi"]}, "Message 0 must be a dict"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "no 'content'"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "path": "cat.png"}]}]}, "text only"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "needs one of: image, image_url"),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "neither a text nor"),
        ({"messages": [{"role": "assistant", "tool_calls": ["weather"]}]}, "tool call"),
        ({"messages": HELLO, "chat_template": "{{ raise_exception('roles must alternate') }}"}, "roles must alternate"),
    ],
)
def test_a_bad_prompt_names_its_fault(prompt, reason):
    with pytest.raises(RequestError, match=reason):
        process(prompt)
