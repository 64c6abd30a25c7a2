"""Transformers mode, and when `mode="auto"` falls back to it."""

import logging
import shutil
import weakref

import pytest
import torch

from autodeploy import LLM, DeploymentError, OptionError, RequestError, platforms
from autodeploy.backends.eager_module import ModuleProgram
from autodeploy.cli.main import main
from autodeploy.graph import passes
from autodeploy.graph.rewrite import rule
from autodeploy.platforms.cpu import CpuPlatform
from tests.support import remote_model, tiny
from tests.support.gpu.fake_gpu import some_gpu
from tests.support.toy_model import TWISTS


def add_pass(monkeypatch, function):
    monkeypatch.setattr(passes, "PASSES", [*passes.PASSES, function])


def raising(error):
    def broken(plan):
        raise error

    return broken


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.name.startswith("autodeploy") and r.levelno >= logging.WARNING]


@rule
def break_scale(node, context):
    return node.but(scale=node["scale"] * 1.02) if node.op == "paged_attention" else None


def test_a_pass_that_is_slightly_wrong_falls_back_once_the_graph_is_freed(checkpoint, reference, monkeypatch, caplog):
    add_pass(monkeypatch, break_scale)
    programs = []
    alive = []
    load = CpuPlatform.load
    start = ModuleProgram.__init__
    monkeypatch.setattr(CpuPlatform, "load", lambda *a: (p := load(*a), programs.append(weakref.ref(p)))[0])
    monkeypatch.setattr(ModuleProgram, "__init__", lambda *a: alive.extend(p() for p in programs) or start(*a))
    with LLM(checkpoint, max_num_tokens=16) as llm:
        for result in tiny.generate(llm, tiny.prompts(50, 3), max_tokens=5, logprobs=5):
            tiny.assert_follows(reference, result, 1e-4)
    (warning,) = warnings(caplog)
    assert (llm.report.mode, llm.report.verified, llm.report.uses_module_cache) == ("transformers", True, True)
    assert llm.report.fallback_reason.startswith("verification failed: logprobs differ")
    assert llm.report.fallback_reason in warning
    assert alive == [None]
    with pytest.raises(DeploymentError, match="cannot run in graph mode: verification failed: logprobs differ"):
        LLM(checkpoint, mode="graph")


def test_a_pass_that_crashes_falls_back_too(monkeypatch):
    add_pass(monkeypatch, raising(KeyError("oops")))
    with LLM("in place", model_factory="Toy") as llm:
        assert "KeyError: 'oops'" in llm.report.fallback_reason


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError("CUDA out of memory.")], ids=repr)
def test_a_lack_of_memory_is_no_reason_to_fall_back(monkeypatch, caplog, error):
    add_pass(monkeypatch, raising(error))
    with pytest.raises(DeploymentError, match="Memory ran out"):
        LLM("in place", model_factory="Toy")
    assert not warnings(caplog)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"transforms": {"fuse_qkv": {"enabled": False}}}, "transforms"),
        ({"kv_cache_config": {"enable_block_reuse": True}}, "kv_cache_config.enable_block_reuse"),
        ({"kv_cache_dtype": "float16"}, "kv_cache_config.dtype"),
    ],
)
def test_an_option_that_the_mode_cannot_honour_is_named(options, name):
    with pytest.raises(OptionError, match=f'^mode="transformers" cannot honour {name}'):
        LLM("branch", model_factory="Toy", mode="transformers", **options)
    with pytest.raises(OptionError, match=f"branches on the values.* cannot honour {name}"):
        LLM("branch", model_factory="Toy", **options)


@pytest.mark.parametrize(("twist", "is_causal"), [("strong running sum", True), ("strong mean", False)])
def test_a_module_with_no_cache_gives_each_token_the_logits_of_a_pass_that_ends_there(twist, is_causal, monkeypatch):
    monkeypatch.setitem(TWISTS, twist, lambda x, _: x + 0.1 * x.cumsum(1) if is_causal else x + x.mean(1, keepdim=True))
    with LLM(twist, model_factory="Toy", max_num_tokens=7) as llm:
        result = tiny.generate(
            llm, list(range(20)), max_tokens=3, return_context_logits=True, return_generation_logits=True
        )
    assert (llm.report.mode, llm.report.uses_module_cache) == ("transformers", False)
    assert ("later tokens" in llm.report.module_cache_fault) != is_causal
    module = llm.factory.open_model().module
    ids = torch.tensor([list(range(20)) + result.outputs[0].token_ids])
    expected = torch.stack([module(ids[:, :length], None)[0][0, -1] for length in range(1, 23)])
    torch.testing.assert_close(result.context_logits, expected[:20], atol=1e-5, rtol=0)
    torch.testing.assert_close(result.outputs[0].generation_logits, expected[19:], atol=1e-5, rtol=0)


def test_a_module_that_does_not_agree_with_itself_is_rejected(monkeypatch):
    monkeypatch.setitem(TWISTS, "noise", lambda x, _: x + 0.1 * torch.randn_like(x))
    with pytest.raises(DeploymentError, match="does not agree with itself"):
        LLM("noise", model_factory="Toy", mode="transformers")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_chunks_preemption_overlap_and_sampling_give_what_the_graph_gives(checkpoint, llm, device, monkeypatch):
    monkeypatch.setattr(platforms, "open_gpu", lambda *_: some_gpu())
    prompts = tiny.prompts(60, 31, 1)
    params = {"max_tokens": 12, "logprobs": 0, "prompt_logprobs": 0}
    params |= {"temperature": 0.9, "top_k": 30, "seed": 3}
    options = {"max_num_tokens": 20, "kv_cache_config": {"max_tokens": 128}, "disable_overlap_scheduler": False}
    with LLM(checkpoint, mode="transformers", device=device, max_seq_len=100, **options) as own:
        ours = tiny.generate(own, prompts, **params)
        assert tiny.generate(own, prompts[0], max_tokens=1).cached_tokens == 0
        assert any(step["inflightBatchingStats"]["numPausedRequests"] for step in own.get_stats())
    assert (own.report.backend, own.report.fallback_reason, own.report.prefix_reuse) == (device, None, False)
    assert own.report.memory["kv_cache"] == 128 * 2 * 2 * 24 * 4  # Tokens, layers, keys and values, width, bytes.
    for mine, theirs in zip(ours, tiny.generate(llm, prompts, **params), strict=True):
        mine, theirs = mine.outputs[0], theirs.outputs[0]
        assert mine.token_ids == theirs.token_ids
        logprobs = [[p.logprob for row in x.prompt_logprobs + x.logprobs for p in row.values()] for x in (mine, theirs)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


def test_16_bits_are_used_only_when_asked_for(tmp_path):
    tiny.save(tmp_path, "gemma2", torch.bfloat16)
    for dtype, held, tolerance in (("auto", "float32", 1e-4), ("bfloat16", "bfloat16", 16 * 2**-7)):
        with LLM(tmp_path, mode="transformers", dtype=dtype) as llm:
            (result,) = tiny.generate(llm, tiny.prompts(40), max_tokens=4, logprobs=5)
        assert (llm.report.weight_dtype, llm.report.uses_module_cache) == (held, True)
        tiny.assert_follows(tiny.reference(tmp_path), result, tolerance, same_tokens=dtype == "auto")


def test_long_rope_is_computed_again_where_its_angles_change(tmp_path):
    with LLM(tiny.save(tmp_path, "phi3-longrope"), mode="transformers", max_num_tokens=50) as llm:
        results = tiny.generate(llm, tiny.prompts(126, 140), max_tokens=5, return_generation_logits=True)
    module = tiny.reference(tmp_path)
    for result in results:
        output = result.outputs[0]
        expected = [tiny.logits_of(module, result.prompt_token_ids + output.token_ids[:n])[-1] for n in range(5)]
        torch.testing.assert_close(output.generation_logits, torch.stack(expected), atol=1e-4, rtol=0)


@pytest.fixture
def remote(tmp_path):
    torch.manual_seed(0)
    module = remote_model.Model(remote_model.Config())
    for parameter in module.parameters():
        parameter.data.normal_()
    module.config.auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    module.save_pretrained(tmp_path)
    shutil.copy(remote_model.__file__, tmp_path / "own.py")
    return module, {"model": tmp_path, "trust_remote_code": True, "skip_tokenizer_init": True, "max_num_tokens": 16}


@pytest.mark.parametrize(("cache_limit", "is_used"), [(None, True), (3, False), (80, True)])
def test_remote_code_keeps_its_cache_unless_that_crashes(remote, cache_limit, is_used):
    """At 80 tokens it crashes only after verification."""
    module, options = remote
    module.config.cache_limit = cache_limit
    module.config.save_pretrained(options["model"])
    prompts = [[token % 64 for token in prompt] for prompt in tiny.prompts(78, 2, 9)]
    with LLM(**options) as llm:
        results = tiny.generate(llm, prompts, max_tokens=6, return_generation_logits=True)
    assert (llm.report.mode, llm.report.uses_module_cache) == ("transformers", is_used)
    for result in results:
        expected = module(torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids[:-1]]))["logits"]
        torch.testing.assert_close(result.outputs[0].generation_logits, expected[0, -6:], atol=1e-4, rtol=0)


def test_a_fault_in_the_models_code_fails_that_request_alone(remote):
    with LLM(**remote[1], mode="transformers") as llm:
        failed, other = llm.generate([[1] * 100 + [remote_model.POISON, 1], [1, 2]], use_tqdm=False, return_errors=True)
        assert llm.generate([1, 2], use_tqdm=False).outputs[0].token_ids == other.outputs[0].token_ids
    assert isinstance(failed, RequestError)
    assert "own code failed (ValueError: an unlucky token)" in str(failed)


def test_inspect_says_why_a_model_fell_back_or_what_stayed_in_pytorch(capsys, monkeypatch):
    monkeypatch.setenv("AD_MODEL_FACTORY", "Toy")

    def inspect(twist):
        assert main(["inspect", twist]) == 0
        return {line[:16].strip(): line[16:] for line in capsys.readouterr().out.split("\n\n")[0].splitlines()}

    fallen = inspect("branch")
    kept = inspect("no kernel")
    assert (fallen["mode"], fallen["left to PyTorch"]) == ("transformers", "the whole model")
    assert "branches on the values in a tensor" in fallen["fell back"]
    assert "aten." in kept["left to PyTorch"]
    assert "fell back" not in kept
