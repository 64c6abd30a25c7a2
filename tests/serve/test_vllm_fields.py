"""The request fields that only vLLM's clients send."""

import json
import re

import pytest

from autodeploy import LLM
from tests.support import server, tiny

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
PROMPTS = {CHAT: {"messages": [{"role": "user", "content": "Hello"}]}, COMPLETIONS: {"prompt": "Hello"}}
TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "tag"}}


@pytest.fixture(scope="module")
def served(checkpoint):
    with LLM(checkpoint, num_threads=1) as llm, server.thread(llm) as served:
        yield served


def choices(served, path, **body):
    return served.post(path, **PROMPTS[path], **{"seed": 0, "max_tokens": 40} | body)["choices"]


def texts(served, path, **body):
    return {
        choice["message"]["content"] if path == CHAT else choice["text"] for choice in choices(served, path, **body)
    }


@pytest.mark.parametrize("path", PROMPTS)
def test_each_constraint_holds(served, path):
    for constraint, pattern in [
        ({"json": {"enum": [1, 2]}}, "[12]"),
        ({"json": json.dumps({"type": "boolean"})}, "true|false"),
        ({"regex": r"\d{3}", "disable_any_whitespace": False, "json": None}, r"\d{3}"),
        ({"grammar": 'root ::= "a" | "b"'}, "[ab]"),
        ({"json_object": True}, r"(?s)\{.*"),
        ({"structural_tag": json.dumps(TAG)}, "tag"),
    ]:
        (text,) = texts(served, path, structured_outputs=constraint, response_format={"type": "text"})
        assert re.fullmatch(pattern, text), constraint


@pytest.mark.parametrize("options", [["C", "C++"], ['"\\\n', "é😀", "a|b"], ["</s>", "x ::= y"], ["", "a"], [""]])
def test_each_choice_can_come_and_is_plain_text(served, options):
    body = {"n": 32, "temperature": 100}
    assert texts(served, CHAT, structured_outputs={"choice": options}, **body) == set(options)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"structured_outputs": {}}, "exactly one of"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one of"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"choice": ["a"] * 20_000}}, "at most 16,384"),
        ({"structured_outputs": {"choices": ["a"]}}, "structured_outputs.choices"),
        ({"structured_outputs": {"json_object": True, "whitespace_pattern": " "}}, "whitespace_pattern"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex and response_format"),
        ({"allowed_token_ids": [9999]}, "allowed_token_ids has the token id 9999"),
        ({"bad_words": [""]}, "non-empty"),
    ],
)
def test_a_bad_field_is_refused(served, body, message):
    assert message in served.post(COMPLETIONS, 400, prompt="a", **body)["message"]


@pytest.mark.parametrize("path", PROMPTS)
def test_only_allowed_tokens_come_and_logprobs_can_name_them_by_id(served, path):
    body = {"allowed_token_ids": [64, 65, 66], "logit_bias": {66: -1e6, 67: 1e6}, "temperature": 100}
    body |= {"logprobs": True if path == CHAT else 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    (choice,) = choices(served, path, **body)
    assert set(choice["token_ids"]) == {64, 65}
    names = choice["logprobs"].get("tokens") or [entry["token"] for entry in choice["logprobs"]["content"]]
    assert names == [f"token_id:{token}" for token in choice["token_ids"]]


def test_rules_that_leave_no_token_are_the_clients_fault(served):
    for body in ({"guided_regex": "b"}, {"bad_words": ["a"]}, {"allowed_token_ids": [tiny.EOS], "min_tokens": 2}):
        error = served.post(COMPLETIONS, 400, **{"prompt": "a", "allowed_token_ids": [64]} | body)
        assert "no token to choose" in error["message"]


def test_keys_that_were_not_asked_for_are_null(served):
    (completion,) = choices(served, COMPLETIONS)
    chat = served.post(CHAT, **PROMPTS[CHAT], max_tokens=1)
    for reply, choice in [(completion, completion), (chat, chat["choices"][0])]:
        assert (reply["prompt_logprobs"], reply["prompt_token_ids"], choice["token_ids"]) == (None, None, None)
    assert served.post("/tokenize", prompt="a")["token_strs"] is None


def test_a_request_overrides_the_servers_template_variables(served):
    settings = {
        "chat_template": "{{ a }}{{ enable_thinking }}",
        "default_chat_template_kwargs": {"a": 1, "enable_thinking": 2},
    }
    with server.thread(served.server.service.llm, **settings) as other:
        for body, text in [
            ({}, "12"),
            ({"chat_template_kwargs": {"a": 3}}, "32"),
            ({"reasoning_effort": "none"}, "1False"),
        ]:
            assert (
                "".join(other.post("/tokenize", **PROMPTS[CHAT], **body, return_token_strs=True)["token_strs"]) == text
            )
