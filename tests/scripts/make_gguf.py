"""Makes tests/data/gguf: a tiny model of each architecture, converted by llama.cpp, and the original's logits.

usage: python -m tests.scripts.make_gguf LLAMA_CPP_SOURCE [NAME...]

The converter uses the package `gguf` that lies in its own tree.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.paths import DATA

FOLDER = DATA / "gguf"
PROMPT = [(7 * position * position + 3 * position) % 23 for position in range(48)]
SIZES = {
    "vocab_size": 24,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "rms_norm_eps": 3e-3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
THETA = {"rope_theta": 90.0}
PLAIN = {"rope_parameters": THETA | {"rope_type": "default"}}
YARN = THETA | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 6.0}
LINEAR = THETA | {"rope_type": "linear", "factor": 3.0}
LLAMA3 = THETA | tiny.LLAMA3_ROPE | {"original_max_position_embeddings": 64}
LONG = THETA | {"rope_type": "longrope", "short_factor": [1.5, 2.0, 1.1], "long_factor": [4.0, 5.0, 6.0]}
LOCAL = {"num_local_experts": 3, "num_experts_per_tok": 2}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 10}
GRANITE = {"attention_multiplier": 0.7, "embedding_multiplier": 2.0, "residual_multiplier": 0.4, "logits_scaling": 3.0}
GEMMA = {"head_dim": 4, "query_pre_attn_scalar": 4, "sliding_window": 9, "final_logit_softcapping": 3.0}
DELTA = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 2,
    "rope_parameters": THETA | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
MINISTRAL = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 16}

WINDOWED = ["sliding_attention", "full_attention"]
GEMMA4 = {"head_dim": 4, "global_head_dim": 16, "sliding_window": 9, "final_logit_softcapping": 3.0}
PER_LAYER = {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 24}
PER_LAYER |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 8}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS |= {"hidden_size_per_layer_input": 0}
GLM = {
    "num_hidden_layers": 2,
    "head_dim": 8,
    "attention_bias": True,
    "use_qk_norm": True,
    "num_nextn_predict_layers": 0,
}
GLM |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "routed_scaling_factor": 2.5}
NO_MAMBA = {"layer_types": ["full_attention"], "position_embedding_type": "rope", "mamba_n_heads": 2}
NO_MAMBA |= {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 12}
CONVOLUTIONS = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
CONVOLUTIONS |= {"norm_eps": 3e-3, "block_ff_dim": 12}


def two_ropes(full: dict, local_theta: float) -> dict:
    local = {"rope_type": "default", "rope_theta": local_theta}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


# Each with its model type, its config, and any options of the converter.
MODELS = {
    "llama": ("llama", {"rope_parameters": LINEAR, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "head_dim": 16, "tie_word_embeddings": True}),
    "llama-fused": ("llama", PLAIN, {"fuse_qkv": True}),
    "mixtral": ("mixtral", PLAIN | LOCAL),
    "ministral3": ("ministral3", {"head_dim": 8, "rope_parameters": YARN | MINISTRAL | {"factor": 16.0}}),
    "gemma": ("gemma", {"head_dim": 4}),
    "gemma2": ("gemma2", GEMMA | {"num_hidden_layers": 2, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6} | two_ropes(LINEAR, 30.0)),
    "gemma4": ("gemma4_text", GEMMA4 | PER_LAYER | {"layer_types": WINDOWED * 2, "num_hidden_layers": 4}),
    "gemma4-experts": ("gemma4_text", GEMMA4 | GEMMA4_EXPERTS | {"layer_types": WINDOWED, "num_hidden_layers": 2}),
    "glm4moe": ("glm4_moe", GLM | {"rope_parameters": THETA | {"partial_rotary_factor": 0.5}}),
    "granite4": ("granitemoehybrid", PLAIN | GRANITE | NO_MAMBA),
    "lfm2": ("lfm2", PLAIN | CONVOLUTIONS),
    "gpt-oss": (
        "gpt_oss",
        LOCAL | {"num_hidden_layers": 2, "head_dim": 8, "sliding_window": 9}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
    "granite": ("granite", PLAIN | GRANITE),
    "granitemoe": ("granitemoe", PLAIN | GRANITE | LOCAL),
    "olmo2": ("olmo2", PLAIN),
    "olmo3": ("olmo3", {"num_hidden_layers": 4, "sliding_window": 9} | two_ropes(YARN, 90.0)),
    "olmoe": ("olmoe", PLAIN | {"num_experts": 3, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5}),
    "phi3": (
        "phi3",
        {"sliding_window": 20, "original_max_position_embeddings": 64}
        | {"rope_parameters": LONG | {"partial_rotary_factor": 0.75}},
    ),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen2moe": ("qwen2_moe", PLAIN | SHARED),
    "qwen3": ("qwen3", PLAIN | {"head_dim": 12}),
    "qwen3moe": ("qwen3_moe", PLAIN | EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", DELTA),
    "qwen35moe": ("qwen3_5_moe_text", DELTA | SHARED, {"fuse_gate_up_exps": True}),
    "smollm3": ("smollm3", PLAIN | {"num_hidden_layers": 4}),
}  # fmt: skip


def convert(folder: Path, target: Path, options: dict) -> None:
    import gguf
    from conversion import get_model_class

    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "granitemoehybrid":  # The converter knows only the name in the published configs.
        (folder / "config.json").write_text(json.dumps(config | {"layer_types": ["attention"]}))
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [""] * 24}, "added_tokens": []}))
    converter = get_model_class(config["architectures"][0])
    if config["model_type"].startswith("qwen3_5"):
        converter.no_mtp = True
    converter = converter(folder, gguf.LlamaFileType.MOSTLY_BF16, target, eager=True, model_name="tiny", **options)
    inner = getattr(converter, "impl", converter)
    inner.set_vocab = lambda: inner.gguf_writer.add_tokenizer_model("none")  # It knows only published tokenizers.
    converter.write()


def main(source: str, *names: str) -> None:
    sys.path[:0] = [source, f"{source}/gguf-py"]
    FOLDER.mkdir(exist_ok=True)
    logits_file = FOLDER / "logits.safetensors"
    logits = load_file(logits_file) if names else {}
    for name in names or MODELS:
        model_type, fields, *options = MODELS[name]
        module = tiny.model(model_type, **SIZES | fields)
        module.set_experts_implementation("eager")
        for parameter in module.parameters():  # They are exact in bfloat16, and large enough for so small a model.
            parameter.data = (parameter * (3 if parameter.ndim > 1 else 1)).bfloat16().float()
        for key, buffer in module.named_buffers():
            if key.endswith(("layer_scalar", "e_score_correction_bias")):
                buffer.copy_(torch.rand_like(buffer).bfloat16() + 0.5)
        with TemporaryDirectory() as folder, torch.no_grad():
            module.save_pretrained(folder)
            convert(Path(folder), FOLDER / f"{name}.gguf", *options or [{}])
        logits[name] = tiny.logits_of(module, PROMPT)[-4:].clone()
    save_file(logits, logits_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
