"""Sampling defaults from generation_config.json, and the option `seed`."""

import json
import shutil

import pytest

from autodeploy import LLM, LlmArgs, OptionError, SamplingParams
from autodeploy.engine.sampling_defaults import SamplingDefaults
from tests.support import gguf_models, server, tiny
from tests.support.paths import ROOT

CONFIG = {"do_sample": True, "temperature": 0.5, "top_k": 3, "top_p": None, "max_new_tokens": 7, "eos_token_id": 0}
DEFAULTS = {"temperature": 0.5, "top_k": 3, "max_tokens": 7}
MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("defaults") / "model")
    (folder / "generation_config.json").write_text(json.dumps(CONFIG))
    with LLM(folder, generation_config="auto", num_threads=1) as llm:
        yield llm


def fields_for(of_model=CONFIG, **options):
    return SamplingDefaults.from_options(LlmArgs(model="m", **options), of_model).fields


def test_the_options_choose_the_source(tmp_path):
    assert fields_for() == fields_for(generation_config="vllm") == fields_for(generation_config="trtllm") == {}
    assert fields_for(generation_config="auto") == DEFAULTS
    assert fields_for(override_generation_config={"min_p": 0.1}) == {"min_p": 0.1}
    changes = {"temperature": 2, "max_new_tokens": None}
    assert fields_for(generation_config="auto", override_generation_config=changes) == {"temperature": 2, "top_k": 3}
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "generation_config.json").write_text('{"top_p": 0.25}\r\n', encoding)
        assert fields_for(generation_config=tmp_path) == {"top_p": 0.25}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generation_config": "Auto"}, "neither 'auto' nor a folder"),
        ({"override_generation_config": {"max_tokens": 1}}, "Did you mean 'max_new_tokens'"),
        ({"generation_config": "auto", "of_model": {"top_p": 7}}, "top_p must be .* override_generation_config"),
    ],
)
def test_bad_defaults_stop_the_start(options, message):
    with pytest.raises(OptionError, match=message):
        fields_for(**options)


def test_a_field_that_is_none_takes_its_default(model):
    def tokens(**params):
        return tiny.generate(model, "Hello", seed=1, **params).outputs[0].token_ids

    assert model.get_default_sampling_params() == SamplingParams(**DEFAULTS)
    assert tokens(max_tokens=None) == tokens(**DEFAULTS)
    assert tokens() != tokens(top_k=0)
    assert tokens() != tokens(temperature=0)
    assert len(tokens()) == 32


def test_the_server_takes_the_defaults_for_fields_that_are_left_out(model):
    with server.thread(model) as served:
        for path, body in [("/v1/completions", {"prompt": "Hello"}), ("/v1/chat/completions", {"messages": MESSAGES})]:
            body |= {"seed": 1, "ignore_eos": True, "return_token_ids": True}
            plain, stated, null, neutral, longer = [
                served.post(path, **body, **fields)["choices"][0]["token_ids"]
                for fields in ({}, DEFAULTS, {"top_k": None}, {"temperature": 1, "top_k": 0}, {"max_tokens": 9})
            ]
            assert plain == stated == null == longer[:7] != neutral
            assert len(longer) == 9
        response = served.post("/v1/responses", input="Hello", ignore_eos=True)
        assert (response["temperature"], response["top_p"], response["usage"]["output_tokens"]) == (0.5, 1, 7)


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_max_new_tokens_that_is_not_the_models_own_caps_the_server(model, is_folder):
    options = {"override_generation_config": {"max_new_tokens": 7}}
    if is_folder:
        options = {"generation_config": model.args.model}
    with LLM(model.args.model, num_threads=1, mode="transformers", **options) as llm, server.thread(llm) as served:
        for asked, given in [(3, 3), (9, 7)]:
            body = {"max_tokens": asked, "ignore_eos": True}
            assert served.post("/v1/completions", prompt="Hello", **body)["usage"]["completion_tokens"] == given
            message = served.post("/v1/messages", messages=MESSAGES, **body)
            assert (message["usage"]["output_tokens"], message["stop_reason"]) == (given, "max_tokens")
        assert len(tiny.generate(llm, "Hello", max_tokens=9).outputs[0].token_ids) == 9


def test_an_artifact_keeps_the_defaults_and_an_older_one_says_that_it_has_none(model, tmp_path):
    with LLM(model.save(tmp_path / "artifact"), generation_config="auto") as llm:
        assert llm.sampling_defaults == DEFAULTS
    with pytest.raises(OptionError, match="saved without its generation config"):
        LLM(ROOT / "tests/data/artifacts/format-2-llama", generation_config="auto")


def test_a_gguf_file_has_the_defaults_in_its_metadata(tmp_path):
    metadata, tensors = gguf_models.llama("Q8_0")
    metadata |= {"general.sampling.temp": 0.5, "general.sampling.top_k": 3, "general.sampling.penalty_repeat": 1.25}
    gguf_models.write(tmp_path / "model.gguf", metadata, tensors)
    config = LlmArgs(model=tmp_path / "model.gguf").create_factory().get_generation_config()
    assert fields_for(config, generation_config="auto") == {"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.25}


def test_the_option_seed_makes_a_run_repeatable_and_its_requests_differ(checkpoint):
    def run(seed):
        with LLM(checkpoint, seed=seed, num_threads=1, mode="transformers") as llm:
            results = tiny.generate(llm, ["a", "a"], temperature=1, max_tokens=6)
            results.append(tiny.generate(llm, "a", temperature=1, max_tokens=6, seed=5))
        return [result.outputs[0].token_ids for result in results]

    first, second, with_own_seed = run(0)
    assert first != second
    assert run(0) == [first, second, with_own_seed]
    assert [tokens in (first, second, with_own_seed) for tokens in run(1)] == [False, False, True]
