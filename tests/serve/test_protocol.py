"""What the routes answer, against the Python API and transformers."""

import base64
import io
import json
import math
import re

import psutil
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from autodeploy import LLM
from autodeploy.engine.structured_output import grammar
from autodeploy.serve.logprobs import CompletionLogprobs, Vocabulary
from tests.support import chat_tokenizers, server, tiny, tiny_vision

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(scope="module")
def model(checkpoint):
    with LLM(checkpoint, num_threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def served(model):
    with server.thread(model) as served:
        yield served


def text_of(chunks, index=0, key="content"):
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    return "".join(choice["text"] if "text" in choice else choice["delta"].get(key, "") for choice in choices)


def prompt_of(served, **body):
    tokens = served.post("/tokenize", **body)["tokens"]
    return served.post("/detokenize", tokens=tokens)["prompt"]


@pytest.mark.parametrize(("path", "body"), [(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "Hello"})])
def test_a_stream_joins_to_the_whole_and_ends_with_usage(served, path, body):
    body = body | {"n": 3, "seed": 7, "max_tokens": 20}
    whole = served.post(path, **body)
    *chunks, last = served.stream(path, **body, stream_options={"include_usage": True})
    texts = [choice.get("text") or choice["message"]["content"] for choice in whole["choices"]]
    assert [text_of(chunks, index) for index in range(3)] == texts
    assert len(set(texts)) == 3
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert all(chunk["usage"] is None and chunk["id"] == last["id"] for chunk in chunks)
    assert sum(bool(chunk["choices"][0]["finish_reason"]) for chunk in chunks) == 3
    assert not any("usage" in chunk for chunk in served.stream(path, **body))
    assert all(chunk["usage"] for chunk in served.stream(path, **body, stream_options={"continuous_usage_stats": True}))


def test_limits_nulls_and_unknown_fields(served, caplog):
    def made(**body):
        return served.post(CHAT, messages=HELLO, ignore_eos=True, **body)["usage"]

    assert made(max_completion_tokens=3, max_tokens=9)["completion_tokens"] == 3
    assert made()["total_tokens"] == 400
    nulls = dict.fromkeys(["n", "temperature", "stop", "stream", "tools", "tool_choice", "logit_bias", "suffix"])
    assert made(max_tokens=2, user="me", **nulls, **{"new\nfield": 1})["completion_tokens"] == 2
    assert caplog.messages == ["A request has the unknown field 'new\\nfield', which is ignored."]


def test_the_defaults_sample_and_options_reach_the_engine(served, model):
    def tokens(**body):
        reply = served.post(COMPLETIONS, prompt="Hello", max_tokens=16, detokenize=False, ignore_eos=True, **body)
        return reply["choices"][0]["token_ids"]

    assert tokens() != tokens()
    options = {"seed": 3, "temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3}
    options |= {"presence_penalty": 0.5, "frequency_penalty": 0.2, "prompt_ignore_length": 2}
    assert tokens(**options) == tiny.generate(model, "Hello", max_tokens=16, **options).outputs[0].token_ids
    assert tokens(temperature=0) == tokens(temperature=1e-6, top_k=-1) == tokens(top_p=1e-6, top_k=0)
    assert tokens(logit_bias={"65": 100}) == [65] * 16
    assert len(served.post(COMPLETIONS, prompt="Hello", max_tokens=2, n=2, best_of=4)["choices"]) == 2


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_as_lm_eval_asks(served, reference, max_tokens):
    prompts = tiny.prompts(50, 3)
    reply = served.post(COMPLETIONS, prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
    assert reply["usage"]["completion_tokens"] == 2 * max_tokens
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        logprobs = choice["logprobs"]
        expected = tiny.logits_of(reference, prompt).log_softmax(-1)
        assert {len(column) for column in logprobs.values()} == {len(prompt) + max_tokens}
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        scores = [expected[at, token].item() for at, token in enumerate(prompt[1:])] + [expected[-1].max().item()]
        count = len(prompt) - 1 + max_tokens
        assert logprobs["token_logprobs"][1:] == pytest.approx(scores[:count], abs=1e-3)
        best = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
        assert best == pytest.approx(expected.max(-1).values[:count].tolist(), abs=1e-3)


def test_offsets_point_into_the_text(served, model):
    body = {"prompt": "aé<turn>b", "echo": True, "logprobs": 0}
    with server.saying(model, "c€d"):
        (choice,) = served.post(COMPLETIONS, **body)["choices"]
        chunks = served.stream(COMPLETIONS, **body)
    assert choice["text"] == text_of(chunks) == "aé<turn>bc€d"
    assert choice["logprobs"]["tokens"][:5] == ["<s>", "a", "bytes:\\xc3", "bytes:\\xa9", "<turn>"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 1, 2, 8, 9, 10, 10, 10, 11, 12]
    for name, column in choice["logprobs"].items():
        assert [item for chunk in chunks for item in chunk["choices"][0]["logprobs"][name]] == column


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    pieces = ["▁a", "▁b", "<0xC3>", "<0xA9>", "a", "b", "▁"]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    vocabulary = Vocabulary(PreTrainedTokenizerFast(tokenizer_object=core))
    assert [vocabulary.token_text(token)[1] for token in (0, 1, 2, 3, 99)] == [b" a", b" b", b"\xc3", b"\xa9", b""]
    (logprobs := CompletionLogprobs(vocabulary)).add("a bé a", [0, 1, 2, 3, 0], [None] * 5)
    assert logprobs.take()["text_offset"] == [0, 1, 3, 3, 4]


def test_chat_logprobs_spell_the_answer(served, model):
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 3}
    with server.saying(model, "a😀\u2028"):
        (choice,) = served.post(CHAT, **body)["choices"]
        chunks = served.stream(CHAT, **body)
    entries = choice["logprobs"]["content"]
    assert text_of(chunks) == choice["message"]["content"] == "a😀\u2028"
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "a😀\u2028</s>"
    assert [entry for chunk in chunks[1:] for entry in chunk["choices"][0]["logprobs"]["content"]] == entries
    for entry in entries:
        top = [other["logprob"] for other in entry["top_logprobs"]]
        assert (len(top), top) == (3, sorted(top, reverse=True))


def test_no_part_of_a_stop_string_is_streamed(served, model):
    with server.saying(model, "ABCDEFGHIJ"):
        chunks = served.stream(CHAT, messages=HELLO, stop=["DEFGH"])
        kept = served.post(COMPLETIONS, prompt="x", stop="DEFGH", include_stop_str_in_output=True)
    last = chunks[-1]["choices"][0]
    assert (text_of(chunks), last["finish_reason"], last["stop_reason"]) == ("ABC", "stop", "DEFGH")
    assert kept["choices"][0]["text"] == "ABCDEFGH"


def test_several_prompts_are_numbered_through(served):
    body = {"n": 2, "seed": 1, "max_tokens": 9, "echo": True}
    alone = [choice["text"] for prompt in "ab" for choice in served.post(COMPLETIONS, prompt=prompt, **body)["choices"]]
    whole = served.post(COMPLETIONS, prompt=["a", "b"], **body)
    chunks = served.stream(COMPLETIONS, prompt=["a", "b"], **body)
    assert [choice["text"] for choice in whole["choices"]] == [text_of(chunks, index) for index in range(4)] == alone
    assert whole["usage"]["prompt_tokens"] == 4


def test_cached_tokens_and_the_salt(served):
    def cached(salt):
        reply = served.post(CHAT, messages=[{"role": "user", "content": "x" * 70}], max_tokens=1, cache_salt=salt)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("a"), cached("a"), cached("b")] == [0, 64, 0]


def test_context_logits(served, reference):
    reply = served.post(COMPLETIONS, prompt=[1, 2], max_tokens=1, return_context_logits=True)
    for row, expected in zip(reply["choices"][0]["context_logits"], tiny.logits_of(reference, [1, 2]), strict=True):
        assert row == pytest.approx(expected.tolist(), abs=1e-3)


def test_messages_reach_the_template(served):
    plain = "<s>user: Hello<turn>assistant:"
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    assert prompt_of(served, messages=HELLO) == prompt_of(served, messages=parts) == plain
    assert prompt_of(served, messages=HELLO, add_special_tokens=True) == "<s>" + plain
    assert prompt_of(served, messages=HELLO, chat_template_kwargs={"mood": "!"}).endswith("assistant!:")
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    history = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
    ]
    assert prompt_of(served, messages=history, tools=[TOOL], add_generation_prompt=False) == (
        f"<s>{json.dumps([TOOL])}system: Be brief.<turn>assistant: [c1 weather Oslo]<turn>tool: Rainc1<turn>"
    )
    assert prompt_of(served, prompt="é") == "<s>é"
    assert prompt_of(served, prompt="é", add_special_tokens=False) == "é"


def test_truncation_and_token_ids_on_every_path(served):
    tokens = served.post("/tokenize", messages=HELLO)["tokens"]
    body = {"temperature": 0, "max_tokens": 8, "add_special_tokens": False}
    expected = served.post(COMPLETIONS, prompt=tokens[-8:], **body)["choices"][0]["text"]
    body["truncate_prompt_tokens"] = 8
    for path, prompt in [
        (COMPLETIONS, {"prompt": tokens}),
        (COMPLETIONS, {"prompt": "Hello, assistant:"}),
        (CHAT, {"messages": HELLO}),
        (CHAT, {"prompt_token_ids": tokens}),
    ]:
        assert text_of(served.stream(path, **prompt, **body)) == expected


def test_chat_echo_repeats_the_message_that_goes_on(served, model):
    messages = [*HELLO, {"role": "assistant", "content": "Good"}]
    with server.saying(model, " day"):
        assert text_of(served.stream(CHAT, messages=messages, continue_final_message=True, echo=True)) == "Good day"
        assert served.post(CHAT, messages=HELLO, echo=True)["choices"][0]["message"]["content"] == " day"


def test_templates_come_from_the_operator(served, model, monkeypatch):
    template = "{{ messages[0].content }} {{ enable_thinking }}"
    assert "--allow_request_chat_template" in served.post(CHAT, 400, messages=HELLO, chat_template=template)["message"]
    served.post(CHAT, 400, messages=HELLO, chat_template_kwargs={"chat_template": template})
    served.post("/tokenize", 400, messages=HELLO, chat_template=template)
    monkeypatch.setattr(model.tokenizer, "chat_template", None)
    assert "--chat_template" in served.post(CHAT, 400, messages=HELLO)["message"]
    served.post(COMPLETIONS, prompt="Hello", max_tokens=1)
    with server.thread(model, chat_template=template, allow_request_chat_template=True) as other:
        assert prompt_of(other, messages=HELLO, reasoning_effort="none") == "Hello False"
        assert prompt_of(other, messages=HELLO, chat_template="{{ messages[0].role }}") == "user"


SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
OBJECT = r'\s*\{\s*"a"\s*:\s*[12]\s*\}\s*'
TAG = {"type": "tag", "begin": "<x>", "content": {"type": "json_schema", "json_schema": SCHEMA}, "end": "</x>"}


@pytest.mark.parametrize(
    ("response_format", "pattern"),
    [
        ({"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": SCHEMA}}, OBJECT),
        ({"type": "json_schema", "json_schema": SCHEMA}, OBJECT),
        ({"type": "json", "schema": SCHEMA}, OBJECT),
        ({"type": "json_object"}, r"(?s)\s*\{.*"),
        ({"type": "regex", "regex": r"[0-9]{3}-x"}, r"\d{3}-x"),
        ({"type": "ebnf", "ebnf": 'root ::= "yes" | "no"'}, "yes|no"),
        ({"type": "structural_tag", "format": TAG}, f"<x>{OBJECT}</x>"),
    ],
)
def test_response_formats(served, response_format, pattern):
    body = {"response_format": response_format, "seed": 0, "max_tokens": 150}
    assert re.fullmatch(pattern, text_of(served.stream(CHAT, messages=HELLO, **body)))
    assert re.fullmatch(pattern, served.post(COMPLETIONS, prompt="Hello", **body)["choices"][0]["text"])


def test_reasoning_and_tool_calls(model):
    calls = [f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>' for city in "AB"]
    body = {"messages": HELLO, "tools": [TOOL]}
    with (
        server.thread(model, tool_parser="hermes", reasoning_parser="qwen3") as served,
        server.saying(model, "<think>Hm.</think>Wait." + "".join(calls)),
    ):
        (choice,) = served.post(CHAT, **body)["choices"]
        chunks = served.stream(CHAT, **body)
        cut = served.post(CHAT, **body, max_tokens=len("<think>Hm.</think>Wait." + calls[0]) + 2)["choices"][0]
        stopped = [served.post(CHAT, **body, stop=stop)["choices"][0] for stop in ('"B', "</tool_call>")]
        without = served.post(CHAT, **body, tool_choice="none")["choices"][0]
    message = choice["message"]
    assert message["reasoning_content"] == text_of(chunks, key="reasoning_content") == "Hm."
    assert message["content"] == text_of(chunks) == "Wait."
    assert choice["finish_reason"] == chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"
    deltas = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    for index, (call, city) in enumerate(zip(message["tool_calls"], "AB", strict=True)):
        first, *rest = own = [delta for delta in deltas if delta["index"] == index]
        assert first["function"]["name"] == call["function"]["name"] == "weather"
        assert not any("id" in delta or "name" in delta["function"] for delta in rest)
        arguments = "".join(delta["function"]["arguments"] for delta in own)
        assert json.loads(arguments) == json.loads(call["function"]["arguments"]) == {"city": city}
    assert (cut["finish_reason"], without["finish_reason"]) == ("length", "stop")
    assert "tool_calls" not in without["message"]
    assert [choice["finish_reason"] for choice in stopped] == ["stop", "tool_calls"]


def test_reasoning_goes_on_from_a_prefill(model):
    messages = [*HELLO, {"role": "assistant", "content": "<think>\nOkay, " + "so " * 20 + "then"}]
    with server.thread(model, reasoning_parser="qwen3") as served, server.saying(model, " no.</think>Yes."):
        message = served.post(CHAT, messages=messages, continue_final_message=True)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == (" no.", "Yes.")


@pytest.mark.parametrize(
    ("odd", "keeps_types"),
    [
        ({"type": "string", "pattern": r"^([a-z])\1$"}, True),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, True),
        ({"type": "number", "maximum": 1.7976931348623157e308}, True),
        ({"$ref": "#/$defs/Absent"}, False),
    ],
    ids=str,
)
def test_a_tool_that_is_not_strict_is_enforced_as_far_as_it_can_be(served, model, odd, keeps_types):
    parameters = {"properties": {"pattern": {"type": "boolean"}, "odd": odd}, "required": ["pattern"]}
    body = {"messages": HELLO, "tool_choice": "required"}
    function = {"name": "f", "parameters": parameters}
    bias = {model.tokenizer.convert_tokens_to_ids(letter): value for letter, value in {"}": 90, "7": 60}.items()}
    reply = served.post(CHAT, **body, tools=[{"function": function}], parallel_tool_calls=False, logit_bias=bias)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert type(json.loads(call["function"]["arguments"])["pattern"]) is (bool if keeps_types else int)
    served.post(CHAT, 400, **body, tools=[{"function": function | {"strict": True}}])


def test_a_grammar_that_fails_in_the_middle_is_the_requests_fault(served, monkeypatch):
    monkeypatch.setattr(grammar, "_MAX_ITEMS_IN_ROW", 50)
    wide = {"type": "object", "properties": {f"f{number}": {} for number in range(40)}}
    schema = {"type": "array", "prefixItems": [{"enum": [1, 2]}, wide], "minItems": 2}
    body = {"prompt": "Hi", "response_format": {"type": "json", "schema": schema}}
    assert "The structured output constraint failed" in served.post(COMPLETIONS, 400, **body)["message"]


def test_limits_hold_for_all_of_a_request(served):
    body = {"logprobs": 250, "max_tokens": 390, "logit_bias": {tiny.EOS: 100}}
    served.post(COMPLETIONS, prompt=["a"] * 5, **body)
    assert served.post(COMPLETIONS, 400, prompt=["a"] * 6, **body)["param"] == "logprobs"
    for path in (COMPLETIONS, "/tokenize"):
        assert "far more tokens than max_seq_len=400" in served.post(path, 400, prompt="a" * 300_000)["message"]


def test_logit_bias_where_there_are_more_token_ids_than_logits(served, model, monkeypatch):
    monkeypatch.setattr(model.report, "vocab_size", tiny.VOCAB + 8)
    reply = served.post(COMPLETIONS, prompt="a", max_tokens=1, logit_bias={5: 100}, detokenize=False)
    assert reply["choices"][0]["token_ids"] == [5]
    assert "logit_bias" in served.post(COMPLETIONS, 400, prompt="a", logit_bias={tiny.VOCAB: 1})["message"]


def nested(depth):
    return json.loads('{"items":' * depth + "{}" + "}" * depth)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"content": "x"}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "neither a text"),
        (CHAT, {"temperature": math.nan}, "temperature"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"n": 129}, "--max_n"),
        (CHAT, {"best_of": 2}, "cannot stream"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logit_bias": {"261": 1}}, "outside the vocabulary"),
        (CHAT, {"logit_bias": {"word": 1}}, "logit_bias"),
        (CHAT, {"stop": ["x"] * 65}, "at most 64"),
        (CHAT, {"use_beam_search": True}, "use_beam_search"),
        (CHAT, {"lora_request": {"lora_name": "x"}}, "lora_request"),
        (CHAT, {"guided_decoding": SCHEMA}, "Use response_format"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"tool_choice": "required"}, "tools"),
        (CHAT, {"response_format": {"type": "regex"}}, "needs the key 'regex'"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "needs the key 'schema'"),
        (CHAT, {"response_format": {"type": "json", "schema": {"type": "string", "pattern": "(a"}}}, "regex"),
        (CHAT, {"response_format": {"type": "json", "schema": nested(500)}}, "deep"),
        (COMPLETIONS, {"prompt": []}, "empty"),
        (COMPLETIONS, {"prompt": [[1], [2**70]]}, "outside the vocabulary"),
        (COMPLETIONS, {"prompt": ["fits", "x" * 400]}, "max_seq_len=400"),
        (COMPLETIONS, {"prompt": "x", "suffix": "y"}, "suffix"),
        (COMPLETIONS, {"prompt": "x", "return_context_logits": True}, "cannot stream"),
        ("/tokenize", {}, "either prompt or messages"),
        ("/detokenize", {"tokens": [-1]}, "outside the vocabulary"),
    ],
)
def test_a_bad_request_gets_400_before_any_stream(served, path, body, cause):
    error = served.post(path, 400, **({"messages": HELLO} if path == CHAT else {}) | body, stream=True)
    assert cause in error["message"]
    assert (error["type"], error["error"]["type"]) == ("BadRequestError", "invalid_request_error")
    server.wait_for(lambda: served.server.service.num_open == 0)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"seed": %s}' % (b"9" * 5000)], ids=len)
def test_a_body_that_is_no_json_object(served, body):
    response = served.http.post(CHAT, content=body, headers={"Content-Type": "application/json"})
    server.checked_error(response.json(), 400)


def test_a_deep_message_is_no_fault_of_the_server(served):
    for path in (CHAT, "/tokenize"):
        response = served.http.post(path, json={"messages": [HELLO[0] | {"extra": nested(500)}], "max_tokens": 1})
        assert response.status_code in (200, 400)  # Where recursion ends depends on Python's release.


def test_unknown_routes_and_methods(served):
    assert "/openapi.json" in served.post("/chat/completions", 404)["message"]
    server.checked_error(served.http.get(CHAT).json(), 405)


def test_a_failure_has_a_status_before_the_first_token_and_an_event_after(served, model):
    def failing_at(length):
        return lambda: lambda request_id, logits, history, stream, client: 1 / (len(history[0]) - length)

    body = {"prompt": [1], "ignore_eos": True}
    with server.steered(model, failing_at(1)):
        served.post(COMPLETIONS, 500, **body, stream=True)
    with server.steered(model, failing_at(4)):
        *chunks, last = served.stream(COMPLETIONS, **body, detokenize=False)
    assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks) == 3
    assert "ZeroDivisionError" in server.checked_error(last, 500)["message"]


def test_status_routes(model, checkpoint):
    with server.thread(model) as served:
        assert [served.http.get(path).status_code for path in ("/health", "/health_generate")] == [200, 200]
        assert served.http.get("/version").json().keys() == {"version"}
        served.post(COMPLETIONS, prompt=["a", "b"], max_tokens=3, ignore_eos=True)
        record = served.http.get("/metrics").json()[-1]
        assert record["kvCacheStats"]["usedNumBlocks"] == 0
        assert record["cpuMemUsage"] == pytest.approx(psutil.Process().memory_info().rss, rel=0.1)
        assert (record["gpuMemUsage"] > 0) == torch.cuda.is_initialized()
        samples = {sample.name: sample for sample in served.samples()}
    labels = {"model_name": checkpoint.name, "engine_type": "undefined", "finished_reason": "length"}
    assert samples["trtllm_request_success_total"][1:3] == (labels, 2)
    for name in ("e2e_request_latency", "time_to_first_token", "time_per_output_token", "request_queue_time"):
        assert samples[f"trtllm_{name}_seconds_count"].value == 2


def test_the_demo_runtime_without_a_tokenizer(checkpoint, model):
    with LLM(checkpoint, runtime="demollm", skip_tokenizer_init=True) as llm, server.thread(llm) as served:
        chunks = served.stream(COMPLETIONS, prompt=[1, 2], temperature=0, max_tokens=4)
        tokens = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
        assert tokens == tiny.generate(model, [1, 2], max_tokens=4).outputs[0].token_ids
        assert "context_logits" not in chunks[0]["choices"][0]
        assert (served.http.get("/metrics").json(), served.http.get("/health_generate").status_code) == ([], 200)
        for path, body in [(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": [1], "logprobs": 1})]:
            assert "skip_tokenizer_init" in served.post(path, 400, **body)["message"]


def test_images(tmp_path):
    def chat(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

    with LLM(tiny_vision.save(tmp_path, "llava"), num_threads=1) as llm, server.thread(llm) as served:
        for colour in ("red", "blue"):
            (image := Image.new("RGB", (60, 40), colour)).save(file := io.BytesIO(), "PNG")
            messages = chat("data:image/png;base64," + base64.b64encode(file.getvalue()).decode())
            (choice,) = served.post(CHAT, messages=messages, max_tokens=1, temperature=0, logprobs=True)["choices"]
            expected = tiny.generate(llm, tiny_vision.chat(image), max_tokens=1, logprobs=0).outputs[0]
            assert choice["logprobs"]["content"][0]["logprob"] == pytest.approx(expected.cumulative_logprob, abs=1e-5)
        cut = served.post(CHAT, 400, messages=messages, truncate_prompt_tokens=14)
        assert "cut into an image" in cut["message"]
        long = [{"role": "user", "content": "<image>" + "a" * 300_000 + "<image>"}]  # Typed, so mere text.
        assert (
            "cut into an image"
            in served.post(CHAT, 400, messages=messages + long, truncate_prompt_tokens=90)["message"]
        )
        kept = served.post(CHAT, messages=long + messages, truncate_prompt_tokens=90, max_tokens=1)
        assert kept["usage"]["prompt_tokens"] == 90
        image.save(path := tmp_path / "blue.png")
        served.post(CHAT, 400, messages=chat(str(path)))
        served.post("/tokenize", 400, messages=chat(path.as_uri()))
        assert not llm.input_processor.allow_paths


def test_the_forms_are_found_from_a_processors_template(tmp_path):
    (tiny_vision.save(tmp_path, "llava") / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": chat_tokenizers.FAMILIES["qwen3"][0]}))
    text = '<think>Hm</think><tool_call>{"name": "weather", "arguments": {}}</tool_call>'
    with (
        LLM(tmp_path, num_threads=1, mode="transformers") as llm,
        server.thread(llm) as served,
        server.saying(llm, text),
    ):
        assert not llm.tokenizer.chat_template
        message = served.post(CHAT, messages=HELLO, tools=[TOOL])["choices"][0]["message"]
    assert (message["reasoning_content"], message["tool_calls"][0]["function"]["name"]) == ("Hm", "weather")
