"""Attention that selects its keys, reads compressed ones or adds a learnt bias, against transformers."""

import sys

import pytest
import torch
from transformers import CONFIG_MAPPING

from autodeploy import LLM, DeploymentError
from tests.scripts import zoo
from tests.support import tiny, zoo_models
from tests.support.gpu.emulated_gpu import gpus_or_emulation

heavy = pytest.mark.heavy


def build(model_type, folder):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    return zoo_models.build(model_type, folder)


@pytest.mark.parametrize(
    "model_type",
    [
        "deepseek_v32",
        pytest.param("qwen4_text", marks=heavy),  # It selects groups of keys.
        pytest.param("inkling_text", marks=heavy),  # A bias by distance.
        pytest.param("glm_moe_dsa", marks=heavy),
        pytest.param("deepseek_v4", marks=heavy),
        pytest.param("inkling2_text", marks=heavy),  # Sinks for each token, and dynamic convolutions.
    ],
)
def test_it_runs_in_graph_mode_with_the_same_bits_in_any_batch(model_type, tmp_path):
    cases = build(model_type, tmp_path)
    prompts = [case["prompt"] for case in cases]
    params = {"max_tokens": zoo_models.NEW_TOKENS, "logprobs": 20}
    with LLM(tmp_path, mode="graph", skip_tokenizer_init=True, max_num_tokens=29) as llm:
        together = tiny.generate(llm, prompts, **params)
        (alone,) = tiny.generate(llm, prompts[-1:], **params)
    assert zoo.compare(cases, together)[1] is None
    assert not any("attention" in op or op in ("select_keys", "write_cache") for op in llm.report.pytorch_ops)
    assert alone.outputs[0].logprobs == together[-1].outputs[0].logprobs


@heavy
@pytest.mark.parametrize("model_type", ["deepseek_v32", "qwen4_text", "deepseek_v4", "inkling2_text"])
def test_two_ranks_share_the_heads(model_type, tmp_path):
    result = zoo.check(model_type, tmp_path, build(model_type, tmp_path), mode="graph", world_size=2, num_threads=1)
    assert result.fault is None


def test_a_selection_that_differs_beyond_verification_is_refused(tmp_path, monkeypatch):
    build("deepseek_v32", tmp_path)
    code = sys.modules["transformers.models.deepseek_v32.modeling_deepseek_v32"]
    select = code.select_indexer_tokens
    monkeypatch.setattr(
        code, "select_indexer_tokens", lambda scores, *args, **options: select(-scores, *args, **options)
    )
    with pytest.raises(DeploymentError, match="its indexer selects keys in a way that paged attention lacks"):
        LLM(tmp_path, mode="graph", skip_tokenizer_init=True, model_kwargs={"index_topk": 2048})


@heavy
def test_scores_that_differ_beyond_verification_are_refused(tmp_path, monkeypatch):
    build("deepseek_v32", tmp_path)
    monkeypatch.setattr(torch.nn.functional, "relu", torch.abs)
    with pytest.raises(DeploymentError, match="its indexer scores keys in a way that paged attention lacks"):
        LLM(tmp_path, mode="graph", skip_tokenizer_init=True, model_kwargs={"index_topk": 2048})


@heavy
@pytest.mark.parametrize("model_type", ["glm_moe_dsa", "qwen4_text", "deepseek_v4", "inkling2_text", "zaya"])
def test_the_cuda_backend(model_type, tmp_path):
    options = {"mode": "graph", "device": "cuda", "dtype": "float32", "max_batch_size": 4, "max_seq_len": 256}
    with gpus_or_emulation():
        assert zoo.check(model_type, tmp_path, build(model_type, tmp_path), **options).fault is None


@heavy
@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4"])
def test_an_artifact_with_drafts_gives_the_same_answers(model_type, tmp_path):
    cases = build(model_type, tmp_path / "model")
    with LLM(tmp_path / "model", mode="graph", skip_tokenizer_init=True) as llm:
        llm.save(tmp_path / "artifact")
    drafts = {"decoding_type": "DraftTarget", "speculative_model": tmp_path / "artifact", "max_draft_len": 3}
    assert zoo.check(model_type, tmp_path / "artifact", cases, speculative_config=drafts).fault is None
