"""What `make gpu-check` runs first, in bfloat16 at real head sizes. Without a GPU these are heavy.

Compiling takes most of their time. So there are no more of them than a GPU machine has cores, and each is small.
"""

import logging

import pytest
import torch

from autodeploy import LLM, platforms
from tests.scripts.make_quantized import FOLDER, dequantized
from tests.support import tiny
from tests.support.gpu.emulated_gpu import gpus_or_emulation
from tests.support.gpu.fake_gpu import HAS_GPU, some_gpu
from tests.support.gpu.kernel_cases import assert_matches
from tests.support.gpu.scaled_mm import scaled_mm
from tests.support.op_cases import experts_op, scan_op

pytestmark = [] if HAS_GPU else pytest.mark.heavy

OPTIONS = {"device": "cuda", "mode": "graph", "dtype": "bfloat16", "max_batch_size": 4}
OPTIONS["max_num_tokens"] = 1024 if HAS_GPU else 64  # The self-test runs each kernel at every size up to this.
TOLERANCE = 16 * torch.finfo(torch.bfloat16).eps
FP8_TOLERANCE = 2 * torch.finfo(torch.float8_e4m3fn).eps  # On Hopper, activations are rounded to FP8 too.
KERNELS = {
    "attention with heads of 128": lambda case: case.attention(8, 2, 128, 128, rotary_dim=128),
    "attention with heads of 256": lambda case: case.attention(4, 2, 256, 256, rotary_dim=256, window=100),
    "experts": lambda case: experts_op(case, 16, 4, 128, 256, gated=True, activation="silu"),
    "mamba 2": lambda case: scan_op(case, 2, 1, 128, 64, "head"),
    "delta rule": lambda case: scan_op(case, 2, 2, 128, 128, "head", delta=True),
}
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "max_position_embeddings": 256}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 1}
# Every token takes all experts, so that rounding cannot change a choice.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 64, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
MODELS = {
    "llama": SIZES | {"head_dim": 128},
    "gemma2": SIZES | {"head_dim": 256, "sliding_window": 40},
    "qwen3_moe": SIZES | EXPERTS | {"head_dim": 64},
    "deepseek_v3": SIZES | LATENT | {"num_key_value_heads": 4},
}


@pytest.fixture(autouse=True)
def _a_warning_is_a_failure(caplog):
    """It says that a plainer kernel has taken over, or that a CUDA graph could not be captured."""
    yield
    packages = ("backends", "distributed", "engine", "executor", "loader", "platforms", "worker")
    loggers = tuple(f"autodeploy.{name}" for name in packages)
    records = [x for x in caplog.get_records("call") if x.name.startswith(loggers)]
    assert not [record.getMessage() for record in records if record.levelno >= logging.WARNING]


@pytest.fixture
def replays(monkeypatch):
    """Grows with each replay of a graph."""
    gpu = some_gpu()
    replays = []
    capture = gpu.capture
    gpu.compares_kernels = True

    def counting(function):
        replay = capture(function)
        return lambda: replays.append(replay())

    monkeypatch.setattr(gpu, "capture", counting)
    monkeypatch.setattr(platforms, "open_gpu", lambda *_: gpu)
    return replays


def assert_generates(folder, module, prompts, replays, tolerance=TOLERANCE):
    """Sampling from the best token alone takes the sampler's kernel, and must give the greedy token."""
    with LLM(folder, skip_tokenizer_init=True, **OPTIONS) as llm:
        replays.clear()
        greedy = tiny.generate(llm, prompts, max_tokens=4, logprobs=5)
        (sampled,) = tiny.generate(llm, prompts[:1], max_tokens=4, logprobs=1, temperature=2, top_k=1)
    assert (llm.report.backend, llm.report.verified, llm.report.pytorch_ops) == ("cuda", True, {})
    assert len(replays) >= 8
    for result in (*greedy, sampled):
        tiny.assert_follows(module, result, tolerance, same_tokens=False)
        output = result.outputs[0]
        assert tiny.chosen_logprobs(output) == [max(x.logprob for x in step.values()) for step in output.logprobs]


@pytest.mark.parametrize("model_type", MODELS)
def test_a_model_follows_transformers_through_graphs(model_type, replays, tmp_path):
    tiny.model(model_type, torch.bfloat16, **MODELS[model_type]).save_pretrained(tmp_path)
    assert_generates(tmp_path, tiny.reference(tmp_path), tiny.prompts(1, 90, 9), replays)


@pytest.mark.parametrize(("name", "tolerance"), [("gptq-4", TOLERANCE), ("ct-fp8-tensor", FP8_TOLERANCE)])
def test_a_quantized_model_follows_transformers_through_graphs(name, tolerance, replays, monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    prompts = [[9], list(range(2, 30)), [2, 3, 5, 7, 11]]
    assert_generates(FOLDER / name, dequantized(FOLDER / name), prompts, replays, tolerance)


def test_real_weights():
    """`make gpu-check` skips this if they are not in the Hugging Face cache."""
    chat = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    with gpus_or_emulation(), LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_seq_len=256, **OPTIONS) as llm:
        results = tiny.generate(llm, ["The capital of France is", chat], max_tokens=10)
    assert (llm.report.backend, llm.report.verified) == ("cuda", True)
    assert all("Paris" in result.outputs[0].text for result in results)


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_matches_its_definition(name):
    assert_matches(KERNELS[name], torch.bfloat16, [[300, 1, 13], [3, 1, 1], [1, 1, 1]])
