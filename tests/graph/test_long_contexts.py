"""RoPE that is scaled for long contexts, against transformers' own generation."""

import json

import pytest
import torch

from autodeploy import LLM, DemoLLM, DeploymentError, OptionError
from autodeploy.graph import passes
from autodeploy.graph.rewrite import rule
from autodeploy.loader import packed_entry, snapshot_entry
from tests.support import tiny, tiny_vision
from tests.support.gpu.emulated_gpu import gpus_or_emulation

heavy = pytest.mark.heavy

ORIGINAL = 128
SMALL = {"num_hidden_layers": 2, "hidden_size": 48, "num_attention_heads": 4}
MODELS = {
    "longrope": ("phi3-longrope", {}),
    "dynamic": ("dynamic-rope", {"max_position_embeddings": ORIGINAL}),
}
NEW_TOKENS = 12


def save(folder, kind):
    family, fields = MODELS[kind]
    return tiny.save(folder, family, **SMALL | fields)


def generated(folder, prompt, count=NEW_TOKENS):
    """The tokens and logits of `generate`, on a fresh module, since dynamic RoPE remembers the longest sequence."""
    module = tiny.reference(folder)
    module.generation_config.eos_token_id = None
    options = {"do_sample": False, "max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
    output = module.generate(torch.tensor([prompt]), **options)
    return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits)


def answers(llm, prompts, count=NEW_TOKENS):
    results = tiny.generate(llm, prompts, max_tokens=count, return_generation_logits=True)
    return [result.outputs[0] for result in results]


def assert_agree(folder, prompts, outputs):
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens, logits = generated(folder, prompt, output.length)
        assert output.token_ids == tokens
        torch.testing.assert_close(output.generation_logits, logits, atol=2e-4, rtol=0)


def prefixes(*lengths):
    """Prompts that would share their blocks, if their frequencies were the same."""
    (text,) = tiny.prompts(max(lengths))
    return [text[:length] for length in lengths]


@pytest.mark.parametrize("kind", MODELS)
def test_frequencies_follow_the_length(kind, tmp_path):
    prompts = prefixes(70, ORIGINAL - 6, ORIGINAL, ORIGINAL + 1, 150, 240)
    with LLM(save(tmp_path, kind), mode="graph", max_num_tokens=29) as llm:
        expected = answers(llm, prompts)
        again = tiny.generate(llm, prompts[-1:], max_tokens=1)
    assert (llm.report.max_seq_len, llm.report.pytorch_ops) == ({"longrope": 400, "dynamic": 256}[kind], {})
    assert again[0].cached_tokens == 224
    assert_agree(tmp_path, prompts, expected)


@heavy
@pytest.mark.parametrize("kind", MODELS)
def test_the_bits_are_the_same_in_any_schedule(kind, tmp_path):
    prompts = prefixes(70, ORIGINAL - 6, ORIGINAL, ORIGINAL + 1, 150, 240)
    with LLM(save(tmp_path, kind), mode="graph", max_num_tokens=29) as llm:
        expected = answers(llm, prompts)
    schedules = [
        (LLM, {"kv_cache_config": {"max_tokens": 288, "enable_block_reuse": False}, "max_seq_len": 256}),
        (LLM, {"disable_overlap_scheduler": False}),
        (
            LLM,
            {"speculative_config": {"decoding_type": "DraftTarget", "speculative_model": tmp_path, "max_draft_len": 4}},
        ),
        (DemoLLM, {"max_num_tokens": 50}),
    ]
    for engine, options in schedules:
        with engine(model=tmp_path, **options) as llm:
            for output, wanted in zip(answers(llm, prompts), expected, strict=True):
                assert output.generation_logits.equal(wanted.generation_logits), options


@pytest.mark.parametrize("kind", [pytest.param("longrope", marks=heavy), "dynamic"])
def test_a_preempted_sequence_keeps_the_frequencies_of_each_token(kind, tmp_path):
    prompts = tiny.prompts(120, 121, 140)
    options = {"kv_cache_config": {"max_tokens": 320}, "max_seq_len": 256, "enable_iter_perf_stats": True}
    with LLM(save(tmp_path, kind), mode="graph", **options) as llm:
        outputs = answers(llm, prompts, 60)
        num_preempted = sum(step["inflightBatchingStats"]["numPausedRequests"] for step in llm.get_stats())
    assert num_preempted > (2 if kind == "longrope" else 0)
    assert_agree(tmp_path, prompts, outputs)


def test_parallel_samples_that_start_after_a_sibling_has_changed_frequencies(tmp_path):
    (prompt,) = tiny.prompts(ORIGINAL - 2)
    with LLM(save(tmp_path, "longrope"), max_batch_size=1) as llm:
        (result,) = tiny.generate(llm, [prompt], n=3, temperature=1e-3, max_tokens=6, return_generation_logits=True)
    assert_agree(tmp_path, [prompt] * 3, result.outputs)


@heavy
def test_long_rope_whose_scale_changes_too(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6, "rope_theta": 100.0}
    rope |= {"short_mscale": 1.1, "long_mscale": 1.4, "original_max_position_embeddings": ORIGINAL}
    fields = {"rope_parameters": rope, "num_local_experts": 3, "original_max_position_embeddings": ORIGINAL}
    prompts = prefixes(ORIGINAL - 3, 140)
    with LLM(tiny.save(tmp_path, "phimoe", **SMALL | fields), mode="graph") as llm:
        assert_agree(tmp_path, prompts, answers(llm, prompts, 6))


def test_verification_reaches_the_long_frequencies(tmp_path, monkeypatch):
    @rule
    def keep_short(node, context):
        return node.but(long_frequencies=node["frequencies"]) if node.op == "sinusoids" else None

    monkeypatch.setattr(passes, "PASSES", [*passes.PASSES, keep_short])
    with pytest.raises(DeploymentError, match="verification failed: logprobs differ"):
        LLM(save(tmp_path, "longrope"), mode="graph")


@pytest.mark.parametrize("edits_file", [pytest.param(True, marks=heavy), False])
def test_yarn_as_the_model_cards_of_qwen_set_it(edits_file, tmp_path):
    tiny.save(tmp_path, "qwen3", **SMALL, max_position_embeddings=80)
    yarn = {"rope_scaling": {"type" if edits_file else "rope_type": "yarn", "factor": 4.0}}
    yarn["rope_scaling"]["original_max_position_embeddings"] = 64
    file = tmp_path / "config.json"
    config = json.loads(file.read_text())
    edited = json.dumps(
        config | yarn | {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_parameters": None}
    )
    if edits_file:
        file.write_text(edited)
    prompts = tiny.prompts(250)
    with LLM(tmp_path, mode="graph", model_kwargs={} if edits_file else yarn) as llm:
        outputs = answers(llm, prompts, 6)
    assert (llm.report.max_seq_len, outputs[0].length) == (256, 6)
    file.write_text(edited)
    assert_agree(tmp_path, prompts, outputs)


def test_rope_takes_no_memory_for_each_position(tmp_path):
    with LLM(tiny.save(tmp_path, max_position_embeddings=2**20), max_batch_size=1) as llm:
        assert llm.report.max_seq_len == 2**20
        assert llm.report.memory["weights"] < 2**20


def test_transformers_mode_refuses_dynamic_rope_past_its_original_length(tmp_path):
    with pytest.raises(OptionError, match="exceeds the 128 positions up to which transformers mode runs dynamic RoPE"):
        LLM(save(tmp_path, "dynamic"), mode="transformers", max_seq_len=129)


@heavy
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    "options", [{"device": "cuda", "dtype": "float32"}, {"world_size": 2, "num_threads": 1}], ids=["cuda", "ranks"]
)
def test_other_backends(kind, options, tmp_path):
    prompts = prefixes(ORIGINAL - 6, 150)
    with gpus_or_emulation(), LLM(save(tmp_path, kind), mode="graph", **{"device": "cpu"} | options) as llm:
        assert_agree(tmp_path, prompts, answers(llm, prompts))


@heavy
@pytest.mark.parametrize("kind", MODELS)
def test_a_gpu_s_16_bits_pass_verification(kind, tmp_path):
    with gpus_or_emulation(), LLM(save(tmp_path, kind), mode="graph", device="cuda", dtype="bfloat16") as llm:
        assert llm.report.relative_kl > 0


@heavy
@pytest.mark.parametrize("kind", MODELS)
def test_an_artifact_and_a_snapshot_know_the_rope(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(packed_entry, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(snapshot_entry, "_EXTENSIBLE_MODULES", ())
    prompts = prefixes(ORIGINAL - 6, 150)
    with LLM(save(tmp_path / "model", kind)) as llm:
        llm.save(tmp_path / "artifact")
    for _ in range(2):
        with LLM(tmp_path / "artifact", device="cpu", cache_dir=str(tmp_path / "cache"), cache_max_gb=1) as llm:
            assert_agree(tmp_path / "model", prompts, answers(llm, prompts))
    assert "snapshot" in llm.report.seconds


@heavy
def test_an_image_past_the_original_length(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    tiny_vision.save(tmp_path, "llava", rope_parameters=rope, max_position_embeddings=40)
    prompt = tiny_vision.chat(tiny_vision.make_image(0), "What is it?")
    with LLM(tmp_path, mode="graph", max_num_tokens=29) as llm:
        (result,) = tiny.generate(llm, [prompt], max_tokens=6, logprobs=5)
    assert len(result.prompt_token_ids) > 40
    tiny_vision.Reference(tmp_path).assert_same(prompt, result)
