"""Real weights, against transformers in float32."""

import pytest
import torch

from autodeploy import LLM, SamplingParams
from tests.support import tiny

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
STORY = (
    "The lighthouse keeper climbed the stairs each evening at dusk. He trimmed the wick, polished the lens and wrote"
    " the weather in a log that nobody had read for years. One night in November, a ship appeared where none"
    " should be. "
)
PROMPTS = ["The capital of France is", "def fibonacci(n):", STORY * 7]


@pytest.mark.parametrize("name", [SMOL, pytest.param(GPT2, marks=pytest.mark.heavy)])
def test_float32_gives_the_tokens_and_logprobs_of_transformers(name):
    with LLM(name, dtype="float32", max_num_tokens=200) as llm:
        results = llm.generate(PROMPTS, SamplingParams(max_tokens=24, logprobs=5))
    assert llm.report.pytorch_ops == {}
    module = tiny.reference(name)
    for prompt, result in zip(PROMPTS, results, strict=True):
        inputs = llm.tokenizer(prompt, return_tensors="pt")
        expected = module.generate(**inputs, max_new_tokens=24, do_sample=False)[0]
        assert result.prompt_token_ids + result.outputs[0].token_ids == expected.tolist()
        assert prompt + result.outputs[0].text == llm.tokenizer.decode(expected, skip_special_tokens=True)
        tiny.assert_follows(module, result, 1e-3)


@pytest.fixture(scope="module")
def smol():
    """With the default dtype, and a cache that a few requests overfill."""
    with LLM(SMOL, max_num_tokens=96, kv_cache_config={"max_tokens": 448}) as llm:
        yield llm


def test_the_default_dtype_is_near_transformers(smol):
    with LLM(GPT2) as gpt2:
        for llm in (smol, gpt2):
            module = tiny.reference(llm.args.model)
            for result in llm.generate(PROMPTS, SamplingParams(max_tokens=24, logprobs=5)):
                tiny.assert_follows(module, result, 0.03, same_tokens=False)
    cache_dtype, weight_bytes = ("int16", 1.52) if smol.report.kernels.startswith("avx") else ("float16", 2)
    assert (smol.report.weight_dtype, smol.report.kv_cache_dtype) == ("bfloat16", cache_dtype)
    assert smol.report.memory["weights"] < 1.02 * weight_bytes * 134_515_008  # The tied head is held once.


def test_a_chat_gets_the_ids_of_the_template_and_a_sensible_answer(smol):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    result = smol.generate({"messages": messages}, SamplingParams(max_tokens=100))
    assert (
        result.prompt_token_ids == smol.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert "Paris" in result.outputs[0].text
    assert result.outputs[0].finish_reason == "stop"


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_p": 0.95, "seed": 42}], ids=["greedy", "seeded"])
def test_results_are_bit_identical_under_any_load(smol, sampling):
    prompt = smol.tokenizer.encode(STORY * 2)[:90]
    params = SamplingParams(max_tokens=40, ignore_eos=True, logprobs=3, return_generation_logits=True, **sampling)

    def last_of(others, salt, other_tokens=8):
        smol.get_stats()
        all_params = [SamplingParams(max_tokens=other_tokens, temperature=1, ignore_eos=True)] * len(others) + [params]
        result = smol.generate([*others, prompt], all_params, cache_salt=f"{salt} {sampling}")[-1]
        return result, [step["inflightBatchingStats"] for step in smol.get_stats()]

    alone, steps = last_of([], "alone")
    assert steps[0]["numCtxTokens"] == 90
    batched, steps = last_of(tiny.prompts(2, 3), "batch")
    assert steps[0]["numCtxTokens"] == 95
    chunked, steps = last_of(tiny.prompts(59), "chunked")
    assert [step["numCtxTokens"] for step in steps[:2]] == [96, 53]
    reused, _ = last_of([], "alone")
    assert reused.cached_tokens == 64
    preempted, steps = last_of(tiny.prompts(90, 90, 90), "preempted", other_tokens=40)
    assert sum(step["numPausedRequests"] for step in steps) > 0
    for result in (batched, chunked, reused, preempted):
        assert result.outputs[0].token_ids == alone.outputs[0].token_ids
        assert result.outputs[0].logprobs == alone.outputs[0].logprobs
        assert torch.equal(result.outputs[0].generation_logits, alone.outputs[0].generation_logits)
