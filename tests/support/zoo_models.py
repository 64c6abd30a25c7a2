"""A tiny random checkpoint, and its reference outputs, for each decoder-only model type in transformers."""

import re
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto as auto
from transformers.models.bamba import modeling_bamba

Config = dict[str, Any]
VOCAB, MAX_PARAMETERS, NEW_TOKENS = 256, 20_000_000, 8
PROMPT_LENGTHS = (5, 13, 27, 75)  # Windows are 8 tokens and pages 32. The third crosses a page while it decodes.
DEPTH = "num_hidden_layers|n_layers?|num_layers|num_blocks|depth"
LAYER_INDICES = r".*_(layer_ids|layer_indices|idxs)|(moe|mlp_only|cross_attention|index)_layers"
# Field name pattern -> value given to an integer field. The first match wins.
SIZES = {
    r"(.*_)?vocab(_size.*)?": VOCAB,
    r"hidden_size(_global)?|n_embd|d_model|embedding_dim|word_embed_proj_dim|lru_width": 64,
    r"ple_embed_dim|attention_hidden_size|(merger|adapter)_(in|out)_dim": 64,
    r"(.*_)?(num_key_value_heads|num_kv_heads|kv_n_heads)|num_query_groups|linear_num_key_heads|[no]_groups": 2,
    r"(.*_)?(n_heads?|num_heads|attention_heads(_per_layer)?|num_value_heads)": 4,
    r"qk_rope_head_dim|rotary_dim|mamba_d_state|(ssm_)?state_size|(.*_)?chunk_size|block_size": 8,
    r"(.*_)?(head_dim|d_head)|dim_head|kv_channels|query_pre_attn_scalar|hidden_size_per_layer_input|.*rank": 16,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|dff|dim_ff|d_inner|n_inner|mamba_d_ssm": 128,
    r"(.*_)?(sliding_window|window_size|window_len)|sliding_window_size|local_attention|index_topk|indexer_budget": 8,
    r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts|n_group|num_expert_group|zero_expert_num": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 8,
    r".*_layer_period|layer_group_size|index_(topk_blocks|num_.*_tokens|compression)|num_layers_per_stack": 2,
    r"topk_group|.*_layer_offset|first_k_dense_replace|num_dense_layers|max_window_layers": 1,
}
# Fields that default to None although the model needs them, or needs them to show what is distinctive about it.
UNSET = "num_key_value_heads|num_experts_per_tok|n_routed_experts|n_shared_experts"
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
# What the patterns cannot know: ties between the fields of one family. Keys are patterns on the model type.
OVERRIDES: dict[str, Config] = {  # `...` drops the field, so that the config class derives it again.
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [4, 2, 2]}}},
    "attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0},  # Part of dbrx.
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8}},
    "dory": {"num_hidden_layers": 4, "layer_types": ...}
    | {"n_input_layers": 1, "n_output_layers": 1, "n_recurrent_layers": 2},
    "dots3_note(_text)?": {"head_dim": 24},
    "gemma3n_text|gemma4.*_text": {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_kv_shared_layers": 2, "per_layer_config": ..., "global_head_dim": 32, "intermediate_size": 128},
    "gemma3n_text": {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "global_head_dim": ...},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": ...},
    "hunyuan_v1_.*|ministral": {"head_dim": 16},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "n_layers_per_attn_res_block": 1},
    "kolibri1_1": {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] + ["indexed_attention"] * 2}
    | {"index_layers": [1], "kv_source_layers": [0, 1, 1], "mlp_only_layers": [0], "index_num_heads": 2},
    "lfm2(_moe)?": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "full_attn_idxs": ...},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"head_dim": 32},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "zamba2?": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2, "mamba_headdim": ...}
    | {"attention_hidden_size": 128, "attention_head_dim": 32, "hybrid_layer_ids": ...},
}
needs_state_functions = pytest.mark.skipif(
    not hasattr(modeling_bamba, "mamba2_chunk_scan"), reason="recurrent layers have no graph in this transformers"
)


def exclusion(model_type: str) -> str | None:
    """Why this type is not a decoder-only text generator, or None if it is one."""
    if re.match("musicgen|moshi", model_type):
        return "audio or music generator"
    if getattr(CONFIG_MAPPING[model_type], "is_encoder_decoder", False) or model_type == "trocr":
        return "half of an encoder-decoder"
    if model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES or model_type in ("bert-generation", "xlnet"):
        return "encoder with a causal head (has a masked or permutation LM objective)"
    return "draft head that needs another model's states" if model_type.endswith("_assistant") else None


def shrink_depth(config: Config) -> None:
    """Keep the first layer of each kind (and at least two layers), renumbering the lists that refer to layers."""
    keys = [key for key in config if re.fullmatch(DEPTH, key) and config[key]]
    lists = {key: value for key, value in config.items() if isinstance(value, (list, tuple))}
    depth = config[keys[0]] if keys else len(lists.get("layers_block_type", ()))
    indices = {key: value for key, value in lists.items() if re.fullmatch(LAYER_INDICES, key)}
    columns = {key: value for key, value in lists.items() if len(value) == depth and key not in indices}
    kinds = [[v[i] for v in columns.values()] + [i in v for v in indices.values()] for i in range(depth)]
    keep = sorted({kinds.index(kind) for kind in kinds} | set(range(min(depth, 2))))
    config.update({key: len(keep) for key in keys})
    config.update({key: [value[i] for i in keep] for key, value in columns.items()})
    config.update({key: [keep.index(i) for i in value if i in keep] for key, value in indices.items()})
    if layers := config.get("per_layer_config"):
        config["per_layer_config"] = {keep.index(int(i)): shrink(v, "") for i, v in layers.items() if int(i) in keep}


def shrink(default: Config, model_type: str) -> Config:
    config = dict(default)
    shrink_depth(config)
    for key, value in config.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict) and key.endswith("_config") and key != "per_layer_config":
            config[key] = shrink(value, value.get("model_type") or key)
        elif re.search("token_(id|index)$", key) and value is not None:
            config[key] = 0 if "pad" in key else 1 if "bos" in key else 2
        elif size and type(value) is int and value > 0:
            config[key] = min(size, value)
        elif size and isinstance(value, list):
            config[key] = [size] * len(value)
        elif value is None and re.fullmatch(UNSET, key):
            config[key] = size or 1
    if "kv_lora_rank" in config:  # Latent attention: no GQA, and the head is split into a rotary and a plain part.
        config.update(num_key_value_heads=config["num_attention_heads"], qk_head_dim=..., head_dim=...)
    config.update({key: 32 for key in ("mamba_d_head", "mamba_head_dim") if key in config})
    for pattern, fields in OVERRIDES.items():
        if re.fullmatch(pattern, model_type):
            config.update(fields)
    return {key: value for key, value in config.items() if value is not ...}


def random_model(config: PreTrainedConfig, classes: Any = auto.MODEL_FOR_CAUSAL_LM_MAPPING) -> PreTrainedModel:
    cls = classes[type(config)]
    if cls.config_class is not type(config):  # The class is only the text part of a multimodal model.
        config = config.get_text_config()
    with torch.device("meta"):
        count = cls._from_config(config).num_parameters()
    if count > MAX_PARAMETERS:
        raise ValueError(f"still has {count} parameters after shrinking")
    torch.manual_seed(0)
    model = cls._from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "A_log" not in name:  # Near unit gain, so that every branch moves the logits.
            parameter.normal_(std=0.3 if "conv" in name else 0.125)
        elif re.fullmatch(r"\D*(norm|ln)\D*weight", name):  # Mixed signs, or a tied head only repeats its input.
            parameter.add_(torch.randn_like(parameter) - 1)
        elif parameter.is_floating_point():  # Norms, biases and gates must not stay at a neutral value.
            parameter.nan_to_num_(0.0, 0.0, 0.0).add_(0.1 * torch.randn_like(parameter))
    return model


def greedy(model: PreTrainedModel, prompt: list[int]) -> Config:
    """One cache-free pass per token: the definition that a cache has to reproduce."""
    tokens, rows = [], []
    for _ in range(NEW_TOKENS):
        rows.append(model(input_ids=torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1].log_softmax(-1))
        if not rows[-1].max().isfinite():
            raise ValueError("logits are not finite")
        tokens.append(int(rows[-1].argmax()))
    return {"prompt": prompt, "tokens": tokens, "logprobs": torch.stack(rows)}


def stable_ties(model: PreTrainedModel):
    """Has an indexer give a tie to the earlier key. `topk` goes by the length of the row, which no cache can follow."""
    code = sys.modules[type(model).__module__]
    if not hasattr(code, "select_topk_indices"):
        return nullcontext()
    return mock.patch.object(code, "select_topk_indices", partial(code.select_topk_indices, deterministic=True))


def save_checkpoint(model_type: str, folder: Path) -> None:
    config = CONFIG_MAPPING[model_type].from_dict(shrink(CONFIG_MAPPING[model_type]().to_dict(), model_type))
    model = random_model(config)
    model.save_pretrained(folder)
    if type(model.config) not in auto.MODEL_FOR_CAUSAL_LM_MAPPING:  # Only loadable under the multimodal config.
        config.save_pretrained(folder)


@torch.no_grad()
def build(model_type: str, folder: Path) -> list[Config]:
    """The reference's cases for the checkpoint in the folder. What the folder lacks is made."""
    if (folder / "cases.pt").exists():
        return torch.load(folder / "cases.pt")
    if not (folder / "model.safetensors").exists():
        save_checkpoint(model_type, folder)
    # The reference comes from the files, through the plain implementations (SDPA ignores soft-capping).
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    generator, cases = torch.Generator().manual_seed(0), []
    for length in PROMPT_LENGTHS:
        for _ in range(10):  # Draw again after a near tie, which rounding could flip.
            with stable_ties(model):
                case = greedy(model, torch.randint(3, VOCAB, (length,), generator=generator).tolist())
            if -case["logprobs"].topk(2).values.diff().max() > 2e-3:
                break
        cases.append(case)
    torch.save(cases, folder / "cases.part")
    (folder / "cases.part").rename(folder / "cases.pt")
    return cases


def model_types() -> list[str]:
    return [name for name in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if not exclusion(name)]
