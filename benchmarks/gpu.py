"""Times one engine on random bfloat16 weights in the shape of a Llama, and prints one JSON line. It downloads nothing.

usage: gpu.py {autodeploy,transformers} {1b,8b,tiny}

decode:     1 request, 128 tokens in; the time per token over the next 256, and the weights and KV read per second.
throughput: 1,024 requests of 128 tokens in and 128 out; output tokens over the whole time. For autodeploy only.
"tiny" is a small model on small workloads, which tries this script on any device.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SHAPES: dict[str, dict[str, Any]] = {
    "1b": LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "tiny": {
        "vocab_size": 256,
        "num_attention_heads": 2,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
    },
}
H100_BYTES_PER_S = 3.35e12
TOKENS_IN = 128
Generate = Callable[[list[list[int]], int], object]  # It returns once the tokens are on the host.


def seconds(generate: Generate, requests: int, tokens_out: int) -> float:
    prompts = [random.choices(range(256), k=TOKENS_IN) for _ in range(requests)]
    start = time.perf_counter()
    generate(prompts, tokens_out)
    return time.perf_counter() - start


def bytes_per_token(config: LlamaConfig, context: int) -> int:
    """The matrices of the layers and of the head, and the KV cache. Of the input embedding only a row is read."""
    kv_width = config.num_key_value_heads * config.head_dim
    layer = config.hidden_size * (2 * config.hidden_size + 2 * kv_width + 3 * config.intermediate_size)
    return 2 * (config.num_hidden_layers * (layer + 2 * kv_width * context) + config.vocab_size * config.hidden_size)


def decode(generate: Generate, config: LlamaConfig, tokens: int) -> dict[str, float]:
    for count in (tokens + 1, tokens + 1, 1):
        seconds(generate, 1, count)
    step = statistics.median(seconds(generate, 1, tokens + 1) - seconds(generate, 1, 1) for _ in range(3)) / tokens
    rate = bytes_per_token(config, TOKENS_IN + tokens // 2) / step
    return {"decode_ms": 1000 * step, "decode_gb_per_s": rate / 1e9, "share_of_h100_bandwidth": rate / H100_BYTES_PER_S}


def profile(generate: Generate, requests: int, tokens_out: int) -> dict[str, Any]:
    """Milliseconds. Where the kernels' total is well below the wall time, the host is the limit."""
    with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profiler:
        wall = seconds(generate, requests, tokens_out)
    events = [event for event in profiler.key_averages() if event.device_type == torch.autograd.DeviceType.CUDA]
    times = sorted(((event.self_device_time_total / 1000, event.key[:80]) for event in events), reverse=True)
    return {"wall": 1000 * wall, "kernels": sum(elapsed for elapsed, _ in times), "largest": times[:12]}


def autodeploy(config: LlamaConfig, requests: int, tokens: int) -> dict[str, Any]:
    from autodeploy import LLM, SamplingParams

    def generate(prompts: list[list[int]], count: int) -> None:
        results = llm.generate(prompts, SamplingParams(max_tokens=count, ignore_eos=True), use_tqdm=False)
        assert all(result.outputs[0].length == count for result in results)

    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        options: dict[str, Any] = {"max_batch_size": requests, "max_seq_len": 1024, "skip_tokenizer_init": True}
        if not torch.cuda.is_available():  # A plain checkout has no C kernels.
            options["compile_backend"] = "torch-simple"
        with LLM(folder, skip_loading_weights=True, **options) as llm:
            figures = decode(generate, config, 2 * tokens)
            seconds(generate, requests, 2)
            figures["throughput_tokens_per_s"] = requests * tokens / seconds(generate, requests, tokens)
            profiles = {
                "one request": profile(generate, 1, tokens // 4),
                "batch": profile(generate, requests, tokens // 8),
            }
    report = llm.report
    return figures | {
        "profiles": profiles,
        "backend": report.backend,
        "start_seconds": report.seconds,
        "logprob_error": report.max_logprob_error,
    }


def transformers(config: LlamaConfig, requests: int, tokens: int) -> dict[str, Any]:
    """With a static cache on a GPU, `generate` runs its decode step through torch.compile and CUDA graphs."""
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def generate(prompts: list[list[int]], count: int) -> None:
        ids = torch.tensor(prompts, device=model.device)
        lengths = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), cache_implementation="static", **lengths)
        assert len(output.tolist()[0]) == TOKENS_IN + count

    return decode(generate, config, 2 * tokens) | {"compiled": hasattr(model, "_compiled_call")}


if __name__ == "__main__":
    engines = {"autodeploy": autodeploy, "transformers": transformers}
    if len(sys.argv) != 3 or sys.argv[1] not in engines or sys.argv[2] not in SHAPES:
        sys.exit(__doc__)
    sizes = (8, 16) if sys.argv[2] == "tiny" else (1024, 128)
    print(json.dumps(engines[sys.argv[1]](LlamaConfig(**SHAPES[sys.argv[2]], dtype="bfloat16"), *sizes)))
