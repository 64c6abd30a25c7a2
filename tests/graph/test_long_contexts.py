"""RoPE that is scaled for long contexts, against transformers' own generation."""

import pytest
import torch

from autodeploy import LLM, DemoLLM, DeploymentError
from autodeploy.graph import passes
from autodeploy.graph.rewrite import rule
from tests.support import tiny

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


@pytest.mark.parametrize("kind", ["longrope"])
def test_frequencies_follow_the_length_in_any_schedule(kind, tmp_path):
    prompts = prefixes(70, ORIGINAL - 6, ORIGINAL, ORIGINAL + 1, 150, 240)
    with LLM(save(tmp_path, kind), mode="graph", max_num_tokens=29) as llm:
        expected = answers(llm, prompts)
        again = tiny.generate(llm, prompts[-1:], max_tokens=1)
    assert (llm.report.max_seq_len, llm.report.pytorch_ops) == ({"longrope": 400, "dynamic": 256}[kind], {})
    assert again[0].cached_tokens == 224
    assert_agree(tmp_path, prompts, expected)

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


@pytest.mark.parametrize("kind", ["longrope"])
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


def test_rope_takes_no_memory_for_each_position(tmp_path):
    with LLM(tiny.save(tmp_path, max_position_embeddings=2**20), max_batch_size=1) as llm:
        assert llm.report.max_seq_len == 2**20
        assert llm.report.memory["weights"] < 2**20
