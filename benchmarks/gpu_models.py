"""The models of gpu.py: real shapes with random weights, and the goals for them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM


@dataclass
class Model:
    """The configuration of a model to time, its load and its goals."""

    config: dict[str, Any]
    requests_per_s: float  # Of the steady arrivals.
    goals: dict[str, float] = field(default_factory=dict)  # Those in tokens/s are for an H100.
    is_fp8: bool = False


LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B = LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_8B = LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
QWEN3_30B = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768}
QWEN3_30B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
MODELS = {
    "1b": Model(LLAMA_1B | {"tie_word_embeddings": True}, 100, {"share_of_memory_rate": 0.6}),
    "8b": Model(LLAMA_8B, 50, {"share_of_memory_rate": 0.75, "throughput_tokens_per_s": 14_000}),
    "8b-fp8": Model(LLAMA_8B, 50, {"throughput_tokens_per_s": 22_000}, is_fp8=True),
    "moe": Model(QWEN3_30B | {"num_hidden_layers": 8}, 50),  # All 48 layers would take minutes to load.
}
TINY = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
TINY |= {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_FP8_DYNAMIC = {
    "targets": ["Linear"],
    "weights": _FP8 | {"strategy": "channel"},
    "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
}


def bytes_per_token(config: Any, context: int) -> int:
    """In 16 bits: the matrices that a token passes, and the KV cache. Of the input embedding only a row is read."""
    query, kv = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    mlp = 3 * config.intermediate_size
    if config.model_type == "qwen3_moe":
        mlp = 3 * config.moe_intermediate_size * config.num_experts_per_tok + config.num_experts
    layer = config.hidden_size * (2 * query + 2 * kv + mlp) + 2 * kv * context
    return 2 * (config.num_hidden_layers * layer + config.vocab_size * config.hidden_size)


def save_fp8(config: Any, folder: str) -> None:
    """A Llama in llm-compressor's FP8_DYNAMIC scheme: a scale for each output, and the head in bfloat16."""
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(config).state_dict()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    largest = torch.finfo(torch.float8_e4m3fn).max
    generator = torch.Generator(device).manual_seed(0)
    tensors = {}
    for name, like in expected.items():
        values = torch.empty(like.shape, device=device).uniform_(-1, 1, generator=generator)
        bound = like.shape[-1] ** -0.5
        if name.endswith("_proj.weight"):
            tensors[name] = (values * largest).to(torch.float8_e4m3fn).cpu()
            tensors[f"{name}_scale"] = torch.full((len(like), 1), bound / largest)
        else:
            tensors[name] = (values * bound + (like.ndim == 1)).bfloat16().cpu()
    save_file(tensors, Path(folder, "model.safetensors"))
    layout = {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head"]}
    config.quantization_config = layout | {"config_groups": {"group_0": _FP8_DYNAMIC}}
    config.save_pretrained(folder)
    torch.cuda.empty_cache()
