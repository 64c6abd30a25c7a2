"""Structured output. The model has random weights, so all form in its answers comes from the constraint."""

import json
import re
import threading
from functools import partial
from typing import Literal

import llguidance
import pydantic
import pytest
import torch

from autodeploy import LLM, DemoLLM, GuidedDecodingParams, OptionError, RequestError, SamplingParams
from autodeploy.engine.sampling.grammar_bitmask import GrammarBitmask
from autodeploy.engine.structured_output import grammar
from autodeploy.engine.structured_output.grammar import GrammarCompiler, GrammarMatcher
from autodeploy.errors import InvalidRequestError
from tests.support import chat_tokenizers, server, tiny
from tests.support.tiny import EOS, TURN, VOCAB

TOKENIZER = chat_tokenizers.tokenizer("qwen3")
GRAMMARS = GrammarCompiler(TOKENIZER, len(TOKENIZER), is_expected=True)
DIGITS = {"type": "regex", "pattern": r"\d+"}


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dög"]
    legs: int = pydantic.Field(ge=0, le=9)


def params(constraint, **options):
    options = {"max_tokens": 300, "temperature": 1, "seed": 0} | options
    return SamplingParams(guided_decoding=GuidedDecodingParams(**constraint), **options)


def generate(llm, constraint, **options):
    return llm.generate("Hi", params(constraint, **options), use_tqdm=False).outputs


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def allows(constraint, text):
    matcher = GrammarMatcher(GRAMMARS.compile(GuidedDecodingParams(**constraint), [])).ll_matcher
    fits = all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in encode(text))
    return fits and matcher.is_accepting()


def tagged(kind, **fields):
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": {"type": kind, **fields}})}


def tag(begin, end, content=DIGITS):
    return {"begin": begin, "content": content, "end": end}


def nested(depth):
    return {} if depth == 1 else {"items": nested(depth - 1)}


@pytest.mark.parametrize("schema", [Pet, Pet.model_json_schema(), json.dumps(Pet.model_json_schema())], ids=type)
def test_each_of_several_answers_follows_a_schema(llm, schema):
    outputs = generate(llm, {"json": schema}, n=4)
    assert len({str(Pet.model_validate_json(output.text)) for output in outputs}) > 1
    assert {output.finish_reason for output in outputs} == {"stop"}


def test_guided_and_free_requests_share_steps(llm):
    free = SamplingParams(max_tokens=20)
    mixed = [params({"regex": "[a-c]{9}"}, prompt_logprobs=1), free, params({"regex": r"\d{3}é"}, repetition_penalty=2)]
    first, second, third = (result.outputs[0] for result in llm.generate(tiny.prompts(70, 5, 9), mixed, use_tqdm=False))
    assert re.fullmatch("[a-c]{9}", first.text)
    assert re.fullmatch("[0-9]{3}é", third.text)
    assert second.token_ids == llm.generate(tiny.prompts(70, 5)[1], free, use_tqdm=False).outputs[0].token_ids


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        ({"json_object": True}, ['{"a": [1, {}]}', '{\n  "a": 1\n}'], ["[]", "{  }", "{\n\n}", "{} "]),
        ({"json": {}}, ["1", "[]"], ["a"]),
        ({"json": nested(64)}, ["[]"], ["["]),
        ({"regex": r"^a/\d+$"}, ["a/12"], ["a/", "a/٣"]),
        ({"regex": ""}, [""], ["a"]),
        ({"grammar": 'root ::= word "s" # Plural.\nword ::= [a-z/]+'}, ["cats", "ss"], ["cat"]),
        ({"grammar": r'root ::= "\u00e9ab\u0022" | "(" root ")"'}, ['((éab"))'], ['(éab"']),
        ({"grammar": 'start: <think> NUMBER ("+" NUMBER)*\nNUMBER: /[0-9]+/'}, ["<think>1+23"], ["<think>1+"]),
        (
            tagged("triggered_tags", triggers=["<f", "<tool_"], tags=[tag("<f=a>", "</f>"), tag("<tool_call>", ";")]),
            ["", "a<b", "a<f=a>1</f>b<tool_call>2;c"],
            ["<f=b>", "<f=a>x</f>", "<f=a>1", "<tool_call>;"],
        ),
        (
            tagged("triggered_tags", triggers=["<"], tags=[tag("<a", ">")], at_least_one=True, stop_after_first=True),
            ["<a1>"],
            ["", "b<a1>", "<a1>b"],
        ),
        (tagged("tags_with_separator", tags=[tag("(", ")")], separator=","), ["", "(1),(2)"], ["(1),", "(1)(2)"]),
        (
            tagged("sequence", elements=[{"type": "tag"} | tag("<think>", "\n</think>", {"type": "any_text"}), DIGITS]),
            ["<think>a\n\n</think>1"],
            ["<think>a</think>1", "1"],
        ),
        (
            {"structural_tag": '{"structures": [{"begin": "<a>", "schema": {}, "end": "</a>"}], "triggers": ["<a"]}'},
            ["x<a>[1]</a>y"],
            ["<a>x</a>"],
        ),
    ],
)
def test_what_a_constraint_allows(constraint, good, bad):
    assert [text for text in good + bad if allows(constraint, text)] == good


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"json": {"type": "string", "pattern": "("}}, "unclosed group"),
        ({"json": {"uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "string", "format": "regex"}}, "format 'regex'"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"$ref": "#"}}, "no answer"),
        ({"json": {"x-guidance": {"item_separator": ";"}}}, "x-guidance"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": "[" * 9999}, "too deeply"),
        ({"json": nested(65)}, "more than 64 deep"),
        ({"json": {"title": "a" * 250_000}}, "limit is 250,000"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"regex": "a" * 10_001}, "limit is 10,000"),
        ({"grammar": "root ::= other"}, "'other' not found"),
        ({"grammar": "start: a\na[temperature=0.5]: /a/"}, "temperature"),
        ({"grammar": 'root ::= "a"\n' * 1001}, "1,000 rules"),
        ({"grammar": ""}, "root"),
        ({"grammar": "start: other"}, "other"),
        (tagged("qwen_xml_parameter"), "qwen_xml_parameter"),
        (tagged("any_text", colour=1), "colour"),
        (tagged("or", elements=[]), "'or'"),
        (tagged("any_text", excludes=["a"] * 1025), "limit is 1,024"),
        (tagged("triggered_tags", triggers=["a"], excludes=["b" * 99_000], tags=[tag("a", "")] * 99), "at each use"),
        (tagged("triggered_tags", triggers=["a"], tags=[tag("b", "")]), "none of the triggers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_with_its_cause(constraint, message):
    with pytest.raises(InvalidRequestError, match=message):
        GRAMMARS.compile(GuidedDecodingParams(**constraint), [])


@pytest.mark.parametrize("fields", [{"regex": "a", "json": {}}, {"regex": 1}, {"json": [1]}, {"json_object": {"a": 1}}])
def test_bad_fields(fields):
    with pytest.raises(OptionError, match=next(iter(fields))):
        GuidedDecodingParams(**fields)


def test_a_constraint_needs_a_tokenizer():
    with pytest.raises(InvalidRequestError, match="needs a fast tokenizer"):
        GrammarCompiler(None, VOCAB, is_expected=True).compile(GuidedDecodingParams(regex="a"), [])


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {str(number): {"type": "array", "items": {"$ref": f"#/$defs/{number + 1}"}} for number in range(3000)}
    assert allows({"json": {"$ref": "#/$defs/0", "$defs": links | {"3000": {}}}}, "[[]]")


def test_a_schema_with_very_many_optional_properties():
    schema = {"type": "object", "properties": {f"f{number}": {"type": "string"} for number in range(2000)}}
    assert allows({"json": schema}, '{"f0": "a", "f1": "b", "f1999": "c"}')


def test_openais_wrapper_means_the_schema_in_it():
    wrapper = {"name": "x", "strict": True, "schema": {"type": "integer"}}
    for constraint in {"json": wrapper}, tagged("json_schema", json_schema=wrapper):
        assert [allows(constraint, text) for text in ("1", "{}")] == [True, False]


def test_other_requests_run_while_a_grammar_compiles(llm, monkeypatch):
    began, may_end, compile_now = threading.Event(), threading.Event(), grammar._compile
    generate(llm, {"regex": "known"})
    monkeypatch.setattr(grammar, "_compile", lambda *given: (began.set(), may_end.wait(30), compile_now(*given))[2])
    (thread := threading.Thread(target=generate, args=(llm, {"regex": "slow"}))).start()
    assert began.wait(30)
    assert generate(llm, {"regex": "known"})[0].text == "known"
    assert thread.is_alive()
    may_end.set()
    thread.join()


@pytest.fixture
def small_lexer(monkeypatch):
    monkeypatch.setattr(llguidance, "LLParserLimits", partial(llguidance.LLParserLimits, max_lexer_states=60))


def test_a_matcher_that_fails_takes_no_other_request_with_it(llm, small_lexer):
    constraint = {"regex": "[ab]*a[ab]{12}c"}
    wild = params(constraint, bad_token_ids=encode("c"))
    tame = params(constraint, logits_processor=tiny.script(encode("b" * 150 + "a" + "b" * 12 + "c")))
    failed, same, other = llm.generate(["a"] * 3, [wild, tame, params({"regex": "x"})], False, return_errors=True)
    assert isinstance(failed, InvalidRequestError)
    assert "too many states" in str(failed)
    assert (len(same.outputs[0].text), other.outputs[0].text) == (164, "x")


@pytest.fixture
def matchers_fail_on_b(monkeypatch):
    """Each "b" reaches its matcher as a token that the grammars below do not allow."""
    (b,), (wrong,), advance = encode("b"), encode("z"), GrammarBitmask.advance
    monkeypatch.setattr(
        GrammarBitmask,
        "advance",
        lambda self, rows, tokens: advance(self, rows, [wrong if x == b else x for x in tokens]),
    )


def test_any_error_while_a_matcher_recovers_fails_its_request_alone(llm, matchers_fail_on_b, monkeypatch):
    def recover(self, tokens, executor):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(GrammarMatcher, "recover", recover)
    both = [params({"regex": "aba"}), params({"regex": "aaaa"})]
    failed, other = llm.generate(["a"] * 2, both, False, return_errors=True)
    assert "can't start new thread" in str(failed)
    assert other.outputs[0].text == "aaaa"


def test_a_stop_string_ends_an_answer_before_its_matcher_can_fail(llm, matchers_fail_on_b):
    (output,) = generate(llm, {"regex": "aaba"}, stop="b")
    assert (output.text, output.stop_reason) == ("aa", "b")


def favouring(*tokens):
    return torch.zeros(VOCAB).index_fill(0, torch.tensor(tokens), 100)


def test_an_end_token_comes_only_when_the_answer_is_complete(llm):
    def answer(favourite, **options):
        (output,) = generate(llm, {"regex": "a{3,6}"}, embedding_bias=favouring(favourite), **options)
        return output.text, output.token_ids[-1], output.finish_reason

    (a,) = encode("a")
    assert answer(EOS) == ("aaa", EOS, "stop")
    assert answer(TURN, end_id=TURN) == ("aaa", TURN, "stop")
    assert answer(TURN, stop_token_ids=[TURN]) == ("aaa", a, "stop")
    assert answer(EOS, min_tokens=5) == ("aaaaa", EOS, "stop")
    for options in {"end_id": TURN}, {"ignore_eos": True}, {"min_tokens": 9}:
        assert answer(EOS, **options | {"bad_token_ids": [TURN]}) == ("aaaaaa", a, "stop")
    assert answer(EOS, max_tokens=2) == ("aa", a, "length")
    (output,) = generate(llm, {"regex": "[ab]{3}b*"}, embedding_bias=favouring(a), end_id=a)
    assert output.text == "bbb"


def test_a_special_token_in_a_constraint_reaches_the_text(llm):
    (spelled,) = generate(llm, {"regex": "a<turn>b"})
    (named,) = generate(llm, tagged("const_string", value="a<turn>b"))
    assert spelled.text == named.text == "a<turn>b"
    assert (TURN in spelled.token_ids, TURN in named.token_ids) == (False, True)


def test_lenient_in_a_pydantic_model_and_over_http(llm):
    class Post(pydantic.BaseModel, extra="forbid", json_schema_extra={"x-guidance": {"lenient": True}}):
        tags: set[Literal[1, 2, 3, 4, 5, 6, 7]] = pydantic.Field(min_length=4, max_length=4)

    assert len(json.loads(generate(llm, {"json": Post})[0].text)["tags"]) == 4
    lenient = Post.model_json_schema()
    with server.thread(llm) as served:

        def post(schema):
            response_format = {"type": "json_schema", "json_schema": {"name": "post", "schema": schema}}
            body = {"prompt": "Hi", "max_tokens": 300, "response_format": response_format}
            return served.http.post("/v1/completions", json=body).json()

        assert '"x-guidance": {"lenient": true}' in post(lenient | {"x-guidance": {}})["error"]["message"]
        assert len(json.loads(post(lenient)["choices"][0]["text"])["tags"]) == 4


def test_a_stop_string_cuts_a_guided_answer(llm):
    (output,) = generate(llm, {"regex": "abcdef"}, stop="de")
    assert (output.text, output.stop_reason) == ("abc", "de")


def test_nothing_outside_the_constraint_can_be_forced(llm):
    (output,) = generate(llm, {"regex": "(?s:.){3}"}, embedding_bias=favouring(TURN, VOCAB - 2, VOCAB - 1))
    assert max(output.token_ids) < 256
    with pytest.raises(RequestError, match="no token to choose"):
        generate(llm, {"regex": "a"}, logits_processor=tiny.script(encode("b")))


def test_every_end_token_of_the_model_and_preemption(editable_checkpoint):
    (editable_checkpoint / "generation_config.json").write_text(json.dumps({"eos_token_id": [TURN, VOCAB - 1]}))
    with LLM(editable_checkpoint, max_seq_len=128, kv_cache_config={"max_tokens": 192}) as llm:
        for token in (EOS, TURN, VOCAB - 1):
            assert generate(llm, {"regex": "a+"}, embedding_bias=favouring(token))[0].token_ids == [*encode("a"), token]
        constraint = {"regex": "([a-z][0-9]){50}"}
        assert all(re.fullmatch(constraint["regex"], output.text) for output in generate(llm, constraint, n=4))
        assert any(record["inflightBatchingStats"]["numPausedRequests"] for record in llm.get_stats())


def test_the_demo_runtime_is_guided(checkpoint):
    with DemoLLM(model=checkpoint, mode="transformers") as llm:
        assert all(Pet.model_validate_json(output.text) for output in generate(llm, {"json": Pet}, n=2))


@pytest.mark.heavy
def test_every_replica_is_guided(checkpoint):
    with LLM(checkpoint, data_parallel_size=2) as llm:
        results = llm.generate(tiny.prompts(5, 5, 5, 5), params({"json": Pet}), use_tqdm=False)
        assert all(Pet.model_validate_json(result.outputs[0].text) for result in results)
        assert {record["replica"] for record in llm.get_stats()} == {0, 1}


def test_the_logits_may_be_padded_to_a_multiple_of_32(tmp_path):
    """As they are in Qwen and gpt-oss."""
    with LLM(tiny.save(tmp_path, vocab_size=288), mode="transformers") as llm:
        params = SamplingParams(max_tokens=8, guided_decoding=GuidedDecodingParams(regex="ab[cd]"))
        assert llm.generate("Hi", params, use_tqdm=False).outputs[0].text in ("abc", "abd")
