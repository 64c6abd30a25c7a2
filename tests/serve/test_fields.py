"""Each field that a client may send is obeyed, is refused, or is a hint that cannot change a result."""

import dataclasses
import typing

import openai
import pytest
import torch
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from openai.types import completion_create_params, embedding_create_params

from autodeploy import LLM, SamplingParams
from autodeploy.serve import logprobs
from autodeploy.serve.protocol import CompletionRequest
from autodeploy.serve.routes.embeddings import EmbeddingRequest
from autodeploy.serve.routes.lora import LoadLoraRequest, UnloadLoraRequest
from tests.support import adapters, server, tiny

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"
BASE = {
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 12, "seed": 1},
    EMBEDDINGS: {"input": "Hello"},
}
A = 64  # The token "a".
ENDS = {"logit_bias": {tiny.EOS: 100}}
REPEATS = {"logit_bias": {A: 8}}
ALWAYS_A = {"logit_bias": {A: 100}}

# For each field: a value that changes the reply, and the other fields that it needs for that.
OBEYED = {
    COMPLETIONS: {
        "prompt": ("Bye", {"logprobs": 0}),
        "model": ("one", {}),
        "max_tokens": (0, {}),
        "max_completion_tokens": (2, {}),
        "min_tokens": (3, ENDS),
        "n": (2, {}),
        "best_of": (8, {}),
        "temperature": (0, {}),
        "top_k": (1, {}),
        "top_p": (0, {}),
        "min_p": (1, {}),
        "seed": (0, {}),
        "repetition_penalty": (100, REPEATS),
        "presence_penalty": (100, REPEATS),
        "frequency_penalty": (100, REPEATS),
        "prompt_ignore_length": (0, ALWAYS_A | {"prompt": "a", "presence_penalty": 200}),
        "stop": ("aa", ALWAYS_A),
        "stop_token_ids": ([0], {"logit_bias": {0: 100}}),
        "include_stop_str_in_output": (True, ALWAYS_A | {"stop": "aa"}),
        "ignore_eos": (True, ENDS),
        "truncate_prompt_tokens": (2, {}),
        "add_special_tokens": (False, {}),
        "skip_special_tokens": (False, {"logit_bias": {tiny.BOS: 100}}),
        "logit_bias": ({0: 100}, {}),
        "logprobs": (0, {}),
        "prompt_logprobs": (0, {}),
        "logprobs_mode": ("processed", {"logprobs": 0, "temperature": 0.5}),
        "return_token_ids": (True, {}),
        "return_context_logits": (True, {}),
        "detokenize": (False, {}),
        "echo": (True, {}),
        "stream": (True, {}),
        "stream_options": ({}, {"stream": True}),
        "response_format": ({"type": "regex", "regex": "x"}, {}),
        "structured_outputs": ({"regex": "x"}, {}),
        "guided_json": ({"const": 1}, {}),
        "guided_regex": ("x", {}),
        "guided_choice": (["x"], {}),
        "guided_grammar": ('root ::= "x"', {}),
        "allowed_token_ids": ([0], {}),
        "bad_words": (["a"], ALWAYS_A),
        "return_tokens_as_token_ids": (True, {"logprobs": 0}),
        "cache_salt": ("new", {"prompt": "a long prompt " * 6}),
    },
    EMBEDDINGS: {
        "input": ("Bye", {}),
        "model": ("one", {}),
        "encoding_format": ("base64", {}),
        "dimensions": (3, {}),
        "pooling": ("max", {}),
        "normalize": (False, {"normalize": True}),
        "truncate": (True, {"input": "a" * 500}),
        "truncate_prompt_tokens": (3, {}),
    },
}
ANYTHING = [{"a": 1}]
# For each field: values that get an error which names it.
REFUSED = {
    COMPLETIONS: {
        **dict.fromkeys(("use_beam_search", "return_generation_logits", "return_encoder_output"), (True,)),
        **dict.fromkeys(("return_perf_metrics", "apply_batched_logits_processor", "watermarking"), (True,)),
        **dict.fromkeys(("return_token_offsets", "continue_final_message"), (True,)),
        **dict.fromkeys(("length_penalty", "top_p_min", "beam_search_diversity_rate"), (0.5,)),
        **dict.fromkeys(("no_repeat_ngram_size", "routed_experts_prompt_start", "top_logprobs"), (2,)),
        **dict.fromkeys(("end_id", "top_p_reset_ids", "top_p_decay", "thinking_token_budget"), (0, 2)),
        **dict.fromkeys(("bad_token_ids", "logprob_token_ids", "prompt_token_ids"), ([0],)),
        **dict.fromkeys(("bad", "suffix", "prompt_embeds", "reasoning_effort", "chat_template"), ("a",)),
        **dict.fromkeys(("guided_decoding", "web_search_options"), ({},)),
        **dict.fromkeys(("guided_whitespace_pattern", "structural_tag"), ("",)),
        **dict.fromkeys(("embedding_bias", "logits_processor", "logits_processors", "beam_width_array"), ANYTHING),
        **dict.fromkeys(("lookahead_config", "additional_model_outputs", "disaggregated_params"), ANYTHING),
        **dict.fromkeys(("lora_request", "kv_transfer_params", "ec_transfer_params", "vllm_xargs"), ANYTHING),
        **dict.fromkeys(("repetition_detection", "mm_processor_kwargs", "media_io_kwargs", "audio"), ANYTHING),
        **dict.fromkeys(("messages", "tools", "tool_choice", "functions", "function_call", "documents"), ANYTHING),
        **dict.fromkeys(("chat_template_kwargs", "moderation", "modalities"), ANYTHING),
        "reasoning_markers": [["<a>", "</a>"]],
        "add_generation_prompt": [True],
        "exclude_input_from_output": [False],
        "truncation_side": ["right"],
        # Those that are obeyed otherwise.
        "truncate_prompt_tokens": [0],
        "logprobs_mode": ["", "raw_logits"],
        "prompt_logprobs": [-1],
        "response_format": [{"type": "text", "regex": "a"}, {"type": "json_object", "json_schema": {}}],
    },
    EMBEDDINGS: {
        **dict.fromkeys(("add_special_tokens", "use_activation", "activation"), (False,)),
        **dict.fromkeys(("add_generation_prompt", "continue_final_message"), (True,)),
        **dict.fromkeys(("input_type", "prompt", "instruction", "task", "cache_salt", "chat_template"), ("a",)),
        **dict.fromkeys(("output_dimension", "truncate_dim", "truncate_prompt_tokens", "dimensions"), (0,)),
        **dict.fromkeys(("messages", "chat_template_kwargs", "lora_request", "vllm_xargs"), ANYTHING),
        **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs", "prompt_embeds"), ANYTHING),
        "prompt_name": ["absent", ""],
        "truncation_side": ["left"],
        "embed_dtype": ["float16"],
        "endianness": ["big"],
    },
}
SHARED_HINTS = {"priority": 1, "metadata": {"a": "b"}} | dict.fromkeys(
    ("user", "service_tier", "safety_identifier", "request_id", "session_id"), "a"
)
HINTS = {
    COMPLETIONS: SHARED_HINTS
    | dict.fromkeys(("prompt_cache_key", "prompt_cache_retention", "guided_decoding_backend"), "a")
    | dict.fromkeys(("prediction", "prompt_cache_options", "conversation_params"), ANYTHING[0])
    | {"store": True, "stream_interval": 2, "pad_id": 0}
    | {"early_stopping": True, "spaces_between_special_tokens": False},  # For beams, and tokenizers in Python.
    EMBEDDINGS: SHARED_HINTS,
}


@pytest.fixture(scope="module")
def model(checkpoint):
    with LLM(checkpoint, num_threads=1, enable_lora=True) as llm:
        yield llm


@pytest.fixture(scope="module")
def lora(checkpoint, tmp_path_factory):
    return str(adapters.save(tmp_path_factory.mktemp("lora"), checkpoint, 0))


@pytest.fixture(scope="module")
def served(model, lora):
    with server.thread(model, lora=[("one", lora)], allow_adapter_updates=True) as served:
        yield served


def outcome(served, path, body):
    """The status of a reply, and what in it does not differ from one call to the next."""
    response = served.http.post(path, json=BASE[path] | body)
    if not response.text.startswith("data:"):
        return response.status_code, [response.json().get(key) for key in ("choices", "data", "usage")]
    chunks = server.events(response.text.splitlines())
    return 200, ["".join(choice["text"] for chunk in chunks for choice in chunk["choices"]), chunks[-1].get("usage")]


def test_no_field_is_left_out():
    completion_fields = {field.name for field in dataclasses.fields(SamplingParams)}
    completion_fields |= typing.get_type_hints(completion_create_params.CompletionCreateParamsStreaming).keys()
    embedding_fields = typing.get_type_hints(embedding_create_params.EmbeddingCreateParams).keys()
    for path, body, others in [
        (COMPLETIONS, CompletionRequest, completion_fields),
        (EMBEDDINGS, EmbeddingRequest, embedding_fields),
    ]:
        assert {*OBEYED[path], *REFUSED[path], *HINTS[path]} == {
            *body.model_fields,
            *body.unsupported,
            *body.hints,
            *others,
        }


@pytest.mark.parametrize(("path", "name"), [(path, name) for path in OBEYED for name in OBEYED[path]])
def test_a_field_is_obeyed(served, path, name):
    value, others = OBEYED[path][name]
    outcome(served, path, others)  # It fills the prefix cache.
    without = outcome(served, path, others)
    status, content = outcome(served, path, others | {name: value})
    assert status == 200
    assert content != without[1]
    assert outcome(served, path, others) == without


@pytest.mark.parametrize("path", REFUSED)
def test_a_field_is_refused_by_name(served, path):
    for name, values in REFUSED[path].items():
        for value in values:
            message = served.post(path, 400, **BASE[path] | {name: value})["message"]
            assert name in message.replace("prompt name", "prompt_name")


@pytest.mark.parametrize(("path", "body"), [(COMPLETIONS, CompletionRequest), (EMBEDDINGS, EmbeddingRequest)])
def test_hints_and_values_that_ask_for_nothing_change_nothing(served, path, body, caplog):
    neutral = {name: field.neutral[0] for name, field in body.unsupported.items() if field.neutral}
    expected = outcome(served, path, {})
    assert outcome(served, path, HINTS[path] | neutral) == expected
    assert not caplog.messages
    assert outcome(served, path, {f"new in {path}": 1}) == expected
    assert len(caplog.messages) == 1


def test_the_fields_that_load_and_unload_an_adapter(served, lora):
    declared = {"lora_name", "lora_path", "load_inplace", "lora_ckpt_source", "is_3d_lora_weight"}
    assert {*LoadLoraRequest.model_fields, *LoadLoraRequest.unsupported} == declared
    assert {*UnloadLoraRequest.model_fields, *UnloadLoraRequest.unsupported} == {"lora_name"}
    assert LoadLoraRequest.hints == UnloadLoraRequest.hints == {*SHARED_HINTS, "lora_int_id"}
    body = {"lora_name": "two", "lora_path": lora}
    served.post(LOAD, **body, **SHARED_HINTS, load_inplace=False, lora_int_id=0)
    for name, value in {"load_inplace": False, "lora_ckpt_source": "nemo", "is_3d_lora_weight": True}.items():
        assert name in served.post(LOAD, 400, **body, **{name: value})["message"]
    served.post(LOAD, **body)
    assert outcome(served, COMPLETIONS, {"model": "two"}) == outcome(served, COMPLETIONS, {"model": "one"})
    served.post(UNLOAD, lora_name="two", lora_int_id=0)
    served.post(COMPLETIONS, 404, prompt="a", model="two")


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_penalties_count_only_generated_tokens(served, model, penalty):
    def texts(served, **options):
        """Only a penalty keeps the model from saying "a", and then it says "b"."""
        body = {"max_tokens": 2, "temperature": 0, "logit_bias": {A: 100, A + 1: 70, A + 2: 40}, penalty: 200} | options
        chat = served.post(CHAT, messages=[{"role": "user", "content": "a"}], **body)["choices"][0]
        completions = served.post(COMPLETIONS, prompt=["a", "a long a"], **body)["choices"]
        return {chat["message"]["content"], *(choice["text"] for choice in completions)}

    assert texts(served) == texts(served, truncate_prompt_tokens=5) == {"ab"}
    assert texts(served, prompt_ignore_length=0) == {"bc"}
    with server.thread(model, penalize_prompt=True) as as_trtllm:
        assert texts(as_trtllm) == {"bc"}
        assert texts(as_trtllm, prompt_ignore_length=99) == {"ab"}


@pytest.mark.parametrize("top", [0, 3])
def test_prompt_logprobs_are_laid_out_as_vllms(served, reference, top):
    (prompt,) = tiny.prompts(40)
    expected = tiny.logits_of(reference, prompt).log_softmax(-1)
    body = {"prompt": prompt, "max_tokens": 1, "n": 2, "prompt_logprobs": top}
    for choice in served.post(COMPLETIONS, **body, echo=True, logprobs=1)["choices"]:
        first, *rest = choice["prompt_logprobs"]
        assert first is None
        for row, token, entries in zip(expected[:-1], prompt[1:], rest, strict=True):
            assert set(map(int, entries)) == {token, *row.topk(top).indices.tolist()}
            assert entries[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=1e-3)
            assert entries[str(token)]["rank"] == 1 + (row > row[token]).sum()
        names = [entries[str(token)]["decoded_token"] for token, entries in zip(prompt[1:], rest, strict=True)]
        assert names == choice["logprobs"]["tokens"][1:-1]
        assert max(map(len, choice["logprobs"]["top_logprobs"][1:])) == 2
    assert "cannot stream" in served.post(COMPLETIONS, 400, **body, stream=True)["message"]


@pytest.mark.parametrize("mode", ["raw", "processed", "raw_logprobs", "processed_logprobs"])
def test_logprobs_mode(served, reference, mode):
    body = {"prompt": [1, 2], "max_tokens": 1, "temperature": 0.5, "logprobs": 0, "return_token_ids": True}
    (choice,) = served.post(COMPLETIONS, **body, logprobs_mode=mode)["choices"]
    logits = tiny.logits_of(reference, [1, 2])[-1] / (0.5 if "processed" in mode else 1)
    expected = logits.log_softmax(-1)[choice["token_ids"]].tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("echo", [False, True])
def test_return_token_ids(served, model, echo):
    body = {"prompt": ["ab", "c"], "temperature": 0, "max_tokens": 5, "return_token_ids": True, "echo": echo}
    whole = served.post(COMPLETIONS, **body)["choices"]
    streamed = [choice for chunk in served.stream(COMPLETIONS, **body) for choice in chunk["choices"]]
    for index, result in enumerate(tiny.generate(model, body["prompt"], max_tokens=5)):
        first, *rest = own = [choice for choice in streamed if choice["index"] == index]
        assert whole[index]["prompt_token_ids"] == first["prompt_token_ids"] == result.prompt_token_ids
        assert not any("prompt_token_ids" in choice for choice in rest)
        tokens = [token for choice in own for token in choice["token_ids"]]
        assert whole[index]["token_ids"] == tokens == result.outputs[0].token_ids


def test_an_echoed_prompt_is_formatted_once_for_all_answers(served, monkeypatch):
    token_text = logprobs.Vocabulary.token_text
    calls = []
    monkeypatch.setattr(logprobs.Vocabulary, "token_text", lambda *args: calls.append(1) or token_text(*args))
    body = {"prompt": "a" * 300, "echo": True, "logprobs": 20, "max_tokens": 1, "seed": 0}
    (alone,) = served.post(COMPLETIONS, **body)["choices"]
    num_calls = len(calls)
    whole = served.post(COMPLETIONS, **body, n=8)["choices"]
    assert len(calls) - num_calls < 1.1 * num_calls
    streamed = [chunk["choices"][0] for chunk in served.stream(COMPLETIONS, **body, n=8)]
    nulls = dict.fromkeys(("token_ids", "prompt_token_ids", "prompt_logprobs"))  # A stream leaves them out.
    assert [choice | nulls for choice in sorted(streamed, key=lambda choice: choice["index"])] == whole
    for choice in whole:
        assert {name: column[:-1] for name, column in choice["logprobs"].items()} == {
            name: column[:-1] for name, column in alone["logprobs"].items()
        }


def test_embeddings_take_2048_inputs_and_truncate_their_ends(served, model):
    texts = [str(number % 7) for number in range(2048)]
    reply = served.openai.embeddings.create(model="", input=texts)
    assert torch.tensor([item.embedding for item in reply.data]).equal(model.embed(texts[:7]).repeat(293, 1)[:2048])
    assert reply.usage.prompt_tokens == 4096
    assert "at most 2,048" in served.post(EMBEDDINGS, 400, input=[*texts, "a"])["message"]
    cut = served.post(EMBEDDINGS, input="abcdef", truncate_prompt_tokens=3)
    assert cut["data"][0]["embedding"] == model.embed("ab").tolist()
    served.post(EMBEDDINGS, input="a" * 500, truncate_prompt_tokens=-1)


@pytest.mark.parametrize("length", [500, 300_000])
def test_a_prompt_that_is_too_long_has_openais_code(served, length):
    text = "a" * length
    for path, body in [
        (COMPLETIONS, {"prompt": ["fits", text]}),
        (COMPLETIONS, {"prompt": [1] * length, "logprobs": 100, "echo": True}),
        (CHAT, {"messages": [{"role": "user", "content": text}]}),
        ("/v1/responses", {"input": text}),
        (EMBEDDINGS, {"input": text}),
    ]:
        for stream in (False, True):
            error = served.post(path, 400, **body, stream=stream)["error"]
            assert error["code"] == "context_length_exceeded"
    assert served.post(COMPLETIONS, 400, prompt=[])["error"]["code"] is None


def test_clients_recognize_a_prompt_that_is_too_long(served):
    with pytest.raises(openai.BadRequestError) as caught:
        served.openai.embeddings.create(model="", input="a" * 500)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(ContextOverflowError):
        ChatOpenAI(model=served.server.service.model_name, **served.client_options).invoke("a" * 500)
