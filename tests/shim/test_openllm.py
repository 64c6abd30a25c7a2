"""OpenLLM's interface against transformers and PEFT, and its LangChain model."""

import asyncio
import json
import runpy
import shutil
import sys
import threading

import peft
import pytest
import torch
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from transformers import BitsAndBytesConfig

from autodeploy import CheckpointError, OptionError, RequestError
from autodeploy.shim.openllm import LLM
from autodeploy.shim.openllm.langchain import OpenLLM
from tests.support import adapters, tiny
from tests.support.paths import DATA, EXAMPLES
from tests.support.sentence_models import save_sentences

TOKENIZER = tiny.tokenizer()
PROMPT = "The tide"
LENGTH = 12
PROMPT_TOKENS = len(TOKENIZER.encode(PROMPT))
LETTERS = TOKENIZER.encode("abcdefghijklmnopqrstuvwxyz", add_special_tokens=False)
NOT_LETTERS = [token for token in range(tiny.VOCAB) if token not in LETTERS]
DEFAULTS = {"max_new_tokens": LENGTH, "suppress_tokens": NOT_LETTERS, "no_repeat_ngram_size": 2}  # A token is a letter.


def continued(module, prompt=PROMPT, **options):
    """Returns transformers' greedy completion."""
    token_ids = torch.tensor([TOKENIZER.encode(prompt) if isinstance(prompt, str) else prompt])
    new = module.generate(token_ids, do_sample=False, **DEFAULTS | options)[0, token_ids.shape[1] :]
    return TOKENIZER.decode(new, skip_special_tokens=True)


def usage(completion, prompt=PROMPT_TOKENS):
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def run_example(name, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name))


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    return {name: adapters.save(tmp_path_factory.mktemp(name), checkpoint, seed) for seed, name in enumerate("ab")}


@pytest.fixture(scope="module")
def texts(checkpoint, folders):
    """What PEFT writes, by adapter."""
    texts = {name: continued(adapters.reference(checkpoint, folders.get(name))) for name in (None, "a", "b")}
    assert len(set(texts.values())) == 3
    return texts


@pytest.fixture(scope="module")
def loaded(checkpoint, folders):
    adapter_map = {folder: name for name, folder in folders.items()}
    with LLM.from_pretrained(checkpoint, adapter_map=adapter_map, torch_dtype=torch.float32, **DEFAULTS) as llm:
        yield llm


@pytest.fixture
def llm(loaded):
    yield loaded
    loaded.set_adapter(None)


@pytest.fixture
def like(llm):
    """Makes another LLM that shares the engine."""

    def make(kind=LLM, **options):
        other = kind.from_pretrained(llm.model_id, **DEFAULTS | options)
        other._engine = llm.engine
        return other

    return make


@pytest.fixture
def requests(llm, monkeypatch):
    """The engine's handle on each request that starts."""
    started = []
    start = llm.engine.generate_async

    def spy(*args, **kwargs):
        started.append(start(*args, **kwargs))
        return started[-1]

    monkeypatch.setattr(llm.engine, "generate_async", spy)
    return started


def test_every_way_to_generate_gives_the_text_of_transformers(llm, texts):
    record = {"text": texts[None], "usage": usage(LENGTH), "finish_reason": "length"}
    assert llm.generate(PROMPT) == [record]
    assert list(llm.generate_iterator(PROMPT))[-1] == record
    assert llm.generate_one(PROMPT, []) == [{"generated_text": texts[None]}]
    assert llm(PROMPT) == llm.predict(PROMPT) == texts[None]
    assert llm.engine.report.mode == "graph"


@pytest.mark.parametrize(("interval", "counts"), [({}, [1, 3, 5, 7, 9, 11, 12]), ({"stream_interval": 11}, [1, 12])])
@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_is_cumulative(llm, texts, interval, counts, echo):
    assert list(llm.generate_iterator(PROMPT, echo=echo, **interval)) == [
        {"text": PROMPT * echo + texts[None][:n], "usage": usage(n), "finish_reason": "length" if n == LENGTH else None}
        for n in counts
    ]


def test_stops(llm, texts):
    text = texts[None]
    records = list(llm.generate_iterator(PROMPT, stream_interval=1, stop=iter([text[5:8], "!"])))
    assert (records[-1]["text"], records[-1]["finish_reason"]) == (text[:5], "stop")
    assert all(text[:5].startswith(record["text"]) for record in records)  # The start of a stop never shows.
    assert llm.generate_one(PROMPT, text[5:8]) == [{"generated_text": text[:5]}]
    token = TOKENIZER.convert_tokens_to_ids(text[4])
    before = text.partition(text[4])[0]
    assert list(llm.generate_iterator(PROMPT, stop_token_ids=[token]))[-1]["text"] == before
    assert llm(PROMPT, eos_token_id=token) == llm(PROMPT, eos_token_id=[tiny.EOS, token]) == before


def test_context_length_keeps_the_end_of_the_prompt(llm, reference):
    prompt = "abcdefghij" * 50
    *_, last = llm.generate_iterator(prompt, context_length=LENGTH + 8)
    assert (last["text"], last["usage"]) == (continued(reference, TOKENIZER.encode(prompt)[-7:]), usage(LENGTH, 7))
    with pytest.raises(RequestError, match="501 tokens"):
        llm(prompt)


def test_options_of_a_call_beat_the_defaults_and_do_not_stay(llm, reference, texts):
    assert llm(PROMPT, max_tokens=3) == llm(PROMPT, llm_config={"generation_config": {"max_new_tokens": 3}})
    assert llm(PROMPT, max_tokens=3) == texts[None][:3]
    assert llm(PROMPT, repetition_penalty=5.0) == continued(reference, repetition_penalty=5.0) != texts[None]
    sampled = llm(PROMPT, do_sample=True, seed=1, num_return_sequences=2)
    assert len({*sampled, texts[None]}) == 3
    assert llm(PROMPT, temperature=1, seed=1, n=2) == sampled
    assert llm(PROMPT, temperature=1, do_sample=False, num_beams=1, use_cache=True, top_p=None) == texts[None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 4}, "num_beams=4 is not supported"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"max_tokens": 3, "max_new_tokens": 4}, "max_new_tokens and max_tokens mean the same"),
        ({"max_new_tokens": "3"}, "max_new_tokens must be an integer"),
        ({"context_length": LENGTH + 1}, "no room for a prompt"),
        ({"stream_interval": 0}, "stream_interval must be"),
        ({"n": 2, "temperature": 1}, "A stream holds one completion"),
        ({"adapter_name": "c"}, "No adapter is named 'c'"),
        ({"llm_config": 3}, "llm_config must be a dict"),
    ],
)
def test_a_bad_call_is_rejected_by_name(llm, options, message):
    with pytest.raises(OptionError, match=message):
        next(llm.generate_iterator(PROMPT, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adapter_id": "x", "adapter_map": {"y": "y"}}, "exclude each other"),
        ({"adapter_name": "x"}, "adapter of adapter_id"),
        ({"adapter_map": {"x": None, "y": "default"}}, "named 'default'"),
        ({"adapter_map": ["x"]}, "must be a dict"),
        ({"adapter_id": "x", "enable_lora": False}, "enable_lora is false"),
        ({"quantize": "int3"}, "quantize='int3'"),
        ({"quantize": "int8", "quantization_config": {"load_in_8bit": True}}, "exclude each other"),
        ({"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}, "bnb_4bit_quant_type"),
        ({"quantization_config": {"bits": 4}}, 'quantize="gptq"'),
        ({"runtime": "ggml"}, "runtime='ggml'"),
        ({"backend": "vllm"}, "backend='vllm'"),
        ({"revision": "main"}, "Use model_version"),
        ({"top_p": 2}, "top_p"),
        ({"max_sequence_len": 9}, "Did you mean 'max_seq_len'"),
    ],
)
def test_a_bad_option_is_rejected_before_anything_is_fetched(options, message):
    with pytest.raises(OptionError, match=message):
        LLM.from_pretrained("/absent", **options)


def test_a_reader_who_leaves_ends_the_request(llm, requests):
    stream = llm.generate_iterator(PROMPT)
    next(stream)
    assert not requests[0].aborted()
    stream.close()
    assert requests[0].aborted()


def test_adapters_per_call_and_by_default(llm, texts):
    assert [llm(PROMPT, adapter_name=name) for name in ("a", "b", None)] == [texts["a"], texts["b"], texts[None]]
    llm.apply_adapter(load_adapters="all")
    llm.set_adapter("b")
    assert [llm(PROMPT, adapter_name="a"), llm(PROMPT)] == [texts["a"], texts["b"]]
    llm.set_adapter(None)
    assert llm(PROMPT) == texts[None]
    with pytest.raises(OptionError, match="No adapter is named 'c'"):
        llm.set_adapter("c")
    for options in ({"inference_mode": False}, {"adapter_type": "ia3"}):
        with pytest.raises(OptionError, match=next(iter(options))):
            llm.apply_adapter(**options)


def test_an_adapter_id_is_active_from_the_start(like, folders, texts):
    for options in ({"adapter_id": folders["a"], "adapter_name": "a"}, {"adapter_map": {folders["a"]: None}}):
        llm = like(**options)
        llm.apply_adapter()
        assert llm(PROMPT) == texts["a"]


def test_a_bad_adapter_fails_the_start(checkpoint, tmp_path):
    with pytest.raises(CheckpointError, match=r"no adapter_config\.json"):
        LLM.from_pretrained(checkpoint, adapter_id=tmp_path).apply_adapter()


def test_a_quantization_config_gives_the_width(checkpoint):
    options = {"bettertransformer": True, "runtime": "transformers", "device_map": "auto"}
    with LLM.from_pretrained(checkpoint, quantization_config=BitsAndBytesConfig(load_in_8bit=True), **options) as llm:
        assert llm.engine.args.quantize == "int8"
        assert llm.generate(PROMPT, max_new_tokens=2, ignore_eos=True)[0]["usage"] == usage(2)


@pytest.mark.parametrize("name", [None, "a"])
@torch.no_grad()
def test_embeddings_are_normalized_means(llm, checkpoint, folders, name):
    module = adapters.reference(checkpoint, folders.get(name))
    prompts = ["ebb", "and flow"]
    states = [module(torch.tensor([TOKENIZER.encode(x)]), output_hidden_states=True).hidden_states[-1] for x in prompts]
    result = llm.embeddings(prompts, adapter_name=name)
    expected = torch.nn.functional.normalize(torch.cat([state.mean(1) for state in states]))
    torch.testing.assert_close(torch.tensor(result["embeddings"]), expected, atol=1e-4, rtol=0)
    assert result["num_tokens"] == 13
    assert llm.embeddings([]) == {"embeddings": [], "num_tokens": 0}


def test_a_model_of_sentence_transformers_embeds_and_trains(tmp_path):
    folder, expected = save_sentences(tmp_path, "bert", ["cls"])
    prompts = ["ebb", "flow " * 30]
    with LLM.from_pretrained(folder) as llm:
        with pytest.raises(RequestError, match="set truncate"):
            llm.embeddings(prompts)
        vectors = torch.tensor(llm.embeddings(prompts, truncate=True)["embeddings"])
    torch.testing.assert_close(vectors, expected.encode(prompts, convert_to_tensor=True), atol=1e-4, rtol=0)
    model, tokenizer = llm.prepare_for_training(r=2)
    model(**tokenizer("ebb", return_tensors="pt")).last_hidden_state[..., 0].sum().backward()
    assert any(weight.grad.any() for name, weight in model.named_parameters() if "lora_B" in name)


def test_an_artifact_in_int4_with_an_adapter(checkpoint, folders, texts, tmp_path):
    with LLM.from_pretrained(checkpoint, quantize="int4", adapter_map={folders["a"]: "a"}, **DEFAULTS) as llm:
        base = llm(PROMPT)
        tuned = llm(PROMPT, adapter_name="a")
        llm.engine.save(tmp_path)
    with LLM.from_pretrained(tmp_path, adapter_id=folders["a"], **DEFAULTS) as llm:
        assert llm.import_model().path == str(tmp_path)
        assert llm(PROMPT) == tuned != base == continued(llm.model) != texts[None]


def test_a_gptq_checkpoint(tmp_path):
    folder = shutil.copytree(DATA / "quantized/gptq-4", tmp_path / "model")
    with LLM.from_pretrained(folder, quantize="gptq", tokenizer=TOKENIZER, torch_dtype="float32") as llm:
        text = llm([3, 4, 5], max_new_tokens=6, ignore_eos=True)
    expected = llm.model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=6, eos_token_id=None)
    assert text == TOKENIZER.decode(expected[0, 3:])


def test_model_and_tokenizer_are_those_of_transformers(checkpoint, texts):
    llm = LLM.from_pretrained(checkpoint, _tokenizer_model_max_length=77)
    assert (llm.model_id, llm.llm_type) == (str(checkpoint), checkpoint.name)
    assert continued(llm.model) == texts[None]
    assert llm.tokenizer(["a", "ab"], padding=True).input_ids[0] == [tiny.EOS, *TOKENIZER.encode("a")]
    assert llm.tokenizer.model_max_length == 77
    assert llm._engine is None


class Shouting(LLM):
    """A subclass with both of OpenLLM's hooks."""

    def sanitize_parameters(self, prompt, mark="!", **attrs):
        return f"The {prompt}", attrs, {"mark": mark}

    def postprocess_generate(self, prompt, generation_result, mark):
        return generation_result[0]["text"].upper() + mark


def test_the_hooks_of_a_subclass(like, texts):
    llm = like(Shouting)
    assert llm("tide", mark="?", max_new_tokens=4) == texts[None][:4].upper() + "?"
    model = OpenLLM(llm=llm)
    expected = texts[None].upper() + "!"
    assert [model.invoke("tide")] == list(model.stream("tide")) == [expected]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_model_for_training(llm, checkpointing):
    model, tokenizer = llm.prepare_for_training(use_gradient_checkpointing=checkpointing, r=3)
    assert isinstance(model, peft.PeftModelForCausalLM)
    assert model.peft_config["default"].base_model_name_or_path == llm.model_id
    calls = []
    model.get_base_model().model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    inputs = tokenizer([PROMPT, "a"], padding=True, return_tensors="pt")
    model(**inputs, labels=inputs.input_ids, use_cache=False).loss.backward()
    assert len(calls) == 1 + checkpointing  # The backward pass computes it again.
    trained = {name: weight for name, weight in model.named_parameters() if weight.grad is not None}
    assert len(trained) == 8
    assert all("lora_" in name and 3 in weight.shape for name, weight in trained.items())
    assert not any("lora_" in name for name in llm.model.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"adapter_type": "ia3"}, "'ia3'"), ({"lora_alfa": 1}, "'lora_alpha'"), ({"target_modules": ["x"]}, "not found")],
)
def test_bad_options_for_training(llm, options, message):
    with pytest.raises(OptionError, match=message):
        llm.prepare_for_training(**options)


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_the_training_example_serves_what_it_has_taught(checkpoint, real, monkeypatch, capsys):
    run_example("openllm_training.py", *([] if real else [checkpoint, 80]), monkeypatch=monkeypatch)
    base, tuned = capsys.readouterr().out.splitlines()
    assert "Heron" not in base
    assert tuned == "ship: ' The Velvet Heron.'"


class Tokens(BaseCallbackHandler):
    """Collects the tokens that LangChain reports."""

    def __init__(self):
        self.seen = []

    def on_llm_new_token(self, token, **kwargs):
        self.seen.append(token)


def test_langchain_streams(llm, texts):
    model = OpenLLM(llm=llm)
    tokens = Tokens()
    text = texts["a"]
    assert list(model.stream(PROMPT, {"callbacks": [tokens]}, adapter_name="a")) == tokens.seen == list(text)

    async def chunks():
        return [x async for x in model.astream(PROMPT, {"callbacks": [tokens]}, stop=[text[5:8]], adapter_name="a")]

    tokens.seen.clear()
    assert "".join(asyncio.run(chunks())) == "".join(tokens.seen) == text[:5]


def test_langchain_invokes_and_batches(llm, reference, texts):
    model = OpenLLM(llm=llm)
    expected = [texts[None], continued(reference, "Why")]
    assert model.batch([PROMPT, "Why"]) == asyncio.run(model.abatch([PROMPT, "Why"])) == expected
    assert model.invoke(PROMPT, stop=[texts[None][5:8]]) == texts[None][:5]
    assert model.generate([PROMPT]).generations[0][0].generation_info == {
        "finish_reason": "length",
        "usage": usage(LENGTH),
    }


def test_langchain_s_cache_tells_adapters_and_defaults_apart(llm, like, texts, requests):
    cache = InMemoryCache()
    model = OpenLLM(llm=llm, cache=cache)
    assert [model.invoke(PROMPT), model.invoke(PROMPT), len(requests)] == [texts[None], texts[None], 1]
    llm.set_adapter("a")
    assert model.invoke(PROMPT) == texts["a"]
    assert [OpenLLM(llm=like(max_new_tokens=n), cache=cache).invoke(PROMPT) for n in (2, 3)] == [
        texts[None][:n] for n in (2, 3)
    ]


def test_langchain_s_cache_tells_calls_and_hooks_apart(llm, like, texts, requests):
    model = OpenLLM(llm=llm, cache=InMemoryCache())
    for tags in (["first"], ["again"]):
        assert model.invoke(PROMPT, {"tags": tags}) == texts[None]
        assert model.invoke(PROMPT, {"tags": tags}, adapter_name="a") == texts["a"]
        assert model.bind(max_new_tokens=2).batch([PROMPT]) == [texts[None][:2]]
        assert asyncio.run(model.ainvoke(PROMPT, adapter_name="b")) == texts["b"]
        assert len(requests) == 4
    plain, shouted = (OpenLLM(llm=like(kind), cache=model.cache).invoke("tide") for kind in (LLM, Shouting))
    assert plain != shouted == texts[None].upper() + "!"


def test_langchain_s_cache_follows_an_adapter_that_is_trained_again(like, folders, texts, requests, tmp_path):
    folder = shutil.copytree(folders["a"], tmp_path / "tuned")
    llm = like(adapter_id=folder, adapter_name="changing")
    llm.apply_adapter()
    model = OpenLLM(llm=llm, cache=InMemoryCache())
    for name in "aba":
        shutil.copytree(folders[name], folder, dirs_exist_ok=True)
        assert model.invoke(PROMPT) == texts[name]
    shutil.rmtree(folder)
    assert (model.invoke(PROMPT), len(requests)) == (texts["a"], 2)


def test_options_from_variables_identify_a_model_too(checkpoint, monkeypatch):
    monkeypatch.setenv("AD_QUANTIZE", "int8")
    assert json.loads(LLM.from_pretrained(checkpoint).identifying_params["options"])["quantize"] == "int8"


def test_langchain_makes_its_own_llm(checkpoint):
    model = OpenLLM(model_id=checkpoint, temperature=0.5, tags=["ours"])
    assert (model._llm_type, model.tags) == (checkpoint.name, ["ours"])
    assert json.loads(model._identifying_params["configuration"]) == {"max_new_tokens": 128, "temperature": 0.5}
    with pytest.raises(OptionError, match="'server_url'"):
        OpenLLM(model_id=checkpoint, server_url="")
    with pytest.raises(OptionError, match="model_name is not supported"):
        OpenLLM(model_name="opt", model_id=checkpoint)
    assert OpenLLM(model_id=checkpoint, llm_kwargs={"temperature": 0.5}).llm.config == model.llm.config


def test_a_task_that_is_cancelled_while_it_starts_leaves_no_work(llm, requests, monkeypatch):
    entered = threading.Event()
    cancelled = threading.Event()
    start = llm._start
    monkeypatch.setattr(llm, "_start", lambda *args: (entered.set(), cancelled.wait(), start(*args))[-1])

    async def cancel():
        task = asyncio.create_task(anext(OpenLLM(llm=llm).astream(PROMPT)))
        await asyncio.to_thread(entered.wait)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    asyncio.run(cancel())  # It waits for its threads.
    assert requests[0].aborted()


def test_the_langchain_example(checkpoint, reference, monkeypatch, capsys):
    run_example("openllm_langchain.py", checkpoint, monkeypatch=monkeypatch)
    plain = {"max_new_tokens": 24, "suppress_tokens": None, "no_repeat_ngram_size": 0}
    assert capsys.readouterr().out == continued(reference, "Q: Why is the sea salty?\nA: Because", **plain) + "\n"


def test_a_missing_package_names_its_extra(llm, monkeypatch):
    monkeypatch.setitem(sys.modules, "bentoml", None)
    for name in ("runner", "service"):
        monkeypatch.delitem(sys.modules, f"autodeploy.shim.openllm.{name}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r"extra \[bentoml\]"):
        llm.to_runner()
