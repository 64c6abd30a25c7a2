"""Whole models on the CUDA backend, in a GPU's types: on a GPU, or else on its emulation."""

import runpy

import pytest
import torch
from PIL import Image

from autodeploy import LLM, DeploymentError, LoRARequest, SamplingParams
from tests.support import planted_faults, tiny
from tests.support.gpu.emulated_gpu import gpus_or_emulation
from tests.support.paths import ROOT
from tests.support.tiny_vision import chat

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"device": "cuda", "mode": "graph", "max_num_tokens": 128, "max_batch_size": 4, "max_seq_len": 512}
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
heavy = pytest.mark.heavy


def assert_verified(report, float32_limit=1e-3):
    print(f"\n{report}")
    assert (report.mode, report.backend, report.weight_dtype, report.verified) == ("graph", "cuda", "bfloat16", True)
    assert report.float32_logprob_error < float32_limit
    assert report.relative_kl > 0


def answer(llm, prompt=QUESTION, **options):
    return llm.generate(prompt, SamplingParams(max_tokens=12), use_tqdm=False, **options).outputs[0].text


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=heavy)])
def test_a_tiny_mixture_of_experts_stays_near_the_reference(tmp_path, ranks):
    folder = tiny.save(tmp_path, "mixtral", torch.bfloat16)
    with gpus_or_emulation(ranks), LLM(folder, world_size=ranks, **SMALL | {"max_seq_len": 128}) as llm:
        (result,) = tiny.generate(llm, tiny.prompts(9), max_tokens=3, logprobs=5)
    assert_verified(llm.report)
    assert len(llm.report.ranks) == ranks
    tiny.assert_follows(tiny.reference(folder), result, 16 * torch.finfo(torch.bfloat16).eps, same_tokens=False)


@heavy
def test_the_example_of_the_readme(tmp_path, monkeypatch, capsys):
    readme = (ROOT / "README.md").read_text()
    script = tmp_path / "example.py"
    script.write_text(readme.split("```python\n")[1].split("```")[0])
    monkeypatch.setenv("AD_DEVICE", "cuda")
    with gpus_or_emulation():
        example = runpy.run_path(str(script))
    text = capsys.readouterr().out
    print(text)
    assert_verified(example["llm"].report)
    assert text.startswith(" Paris")
    assert "light" in text or "atmospher" in text


@heavy
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("HuggingFaceTB/SmolLM2-360M-Instruct", {}),
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", {}),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", {}),
        (SMOL, {"world_size": 2}),
        (SMOL, {"quantize": "int8"}),
        (SMOL, {"kv_cache_config": {"dtype": "int8"}}),
    ],
    ids=["360M", "1.7B", "granite", "two-ranks", "int8", "int8-cache"],
)
def test_real_weights_pass_verification(model, options):
    with gpus_or_emulation(options.get("world_size", 1)), LLM(model, **SMALL | options) as llm:
        assert_verified(llm.report)
        assert "Paris" in answer(llm)


@heavy
def test_an_adapter(tmp_path):
    pytest.importorskip("peft")
    from tests.support import adapters

    folder = adapters.save(tmp_path, SMOL, size=0.1)
    with gpus_or_emulation(), LLM(SMOL, enable_lora=True, **SMALL) as llm:
        assert_verified(llm.report, 1e-2)  # With the test adapter, one row amplifies rounding fiftyfold.
        params = SamplingParams(max_tokens=4, logprobs=3)
        request = LoRARequest("adapter", 1, folder)
        result = llm.generate(QUESTION, params, lora_request=request, use_tqdm=False)
    tiny.assert_follows(adapters.reference(SMOL, folder), result, 0.3, same_tokens=False)
    with pytest.raises(AssertionError):
        tiny.assert_follows(tiny.reference(SMOL), result, 0.3, same_tokens=False)


@heavy
def test_a_draft_model():
    drafts = {"decoding_type": "DraftTarget", "speculative_model": SMOL}
    with gpus_or_emulation(), LLM("HuggingFaceTB/SmolLM2-360M-Instruct", speculative_config=drafts, **SMALL) as llm:
        assert_verified(llm.report)
        assert f"{SMOL} (verified" in llm.report.speculation
        assert "Paris" in answer(llm)


@heavy
def test_images():
    prompt = chat(Image.new("RGB", (512, 128), "red"), "Which colour?")
    prompt["mm_processor_kwargs"] = {"do_image_splitting": False}
    with gpus_or_emulation(), LLM("HuggingFaceTB/SmolVLM-256M-Instruct", **SMALL) as llm:
        assert_verified(llm.report)
        assert "red" in answer(llm, prompt).lower()


@heavy
def test_transformers_mode_keeps_the_modules_cache():
    with gpus_or_emulation(), LLM(SMOL, device="cuda", mode="transformers") as llm:
        print(f"\n{llm.report}")
        assert (llm.report.weight_dtype, llm.report.uses_module_cache) == ("bfloat16", True)
        assert llm.report.module_cache_fault is None
        assert "Paris" in answer(llm)


@heavy
def test_planted_faults_are_rejected_on_real_weights():
    """Two of 270 heads, swapped in a kernel, move the logits about as much as bfloat16 does."""
    with gpus_or_emulation():
        loaded = planted_faults.Loaded(SMOL)
        loaded.verify()
        for name, fault in planted_faults.FAULTS.items():
            for in_plan in (True,) if name == "heads swapped in one layer" else (True, False):
                with (
                    planted_faults.planted(fault, loaded.program, in_plan),
                    pytest.raises(DeploymentError, match=r"0\.0\d+ is allowed" if in_plan else "verification failed"),
                ):
                    loaded.verify()
        loaded.program.close()
