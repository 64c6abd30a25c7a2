"""What a GGUF file leaves unsaid. The name of its architecture stands for facts that llama.cpp has in its code.

Verification compares the engine with the module that is built from these facts, so it cannot notice a wrong one. Each
entry is therefore tested on a file from llama.cpp's converter, against the model that the file was made from.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gguf import ExpertGatingFuncType

from autodeploy.factories.gguf.file import GgufFile


@dataclass(frozen=True)
class Architecture:
    """How the files of one `general.architecture` map to a model type of transformers."""

    model_type: str
    keys: Mapping[str, str] = field(default_factory=dict)  # The config's field for each key beyond the usual ones.
    defaults: Mapping[str, Any] = field(default_factory=dict)  # Of the config, where the file does not say.
    rope_defaults: Mapping[str, Any] = field(default_factory=dict)
    flags: Mapping[str, str] = field(default_factory=dict)  # Fields that say whether the model has such a tensor.
    unused_keys: tuple[str, ...] = ()  # They describe tensors, which would be refused if the file had them.
    variant: tuple[str, "Architecture"] | None = None  # What the file is instead, if it sets this key.

    window_period: int | None = None  # Of so many layers, all but the last have a sliding window.
    has_partial_rope: bool = False  # The module can rotate only a part of each head.
    has_local_rope: bool = False  # The windowed layers have a RoPE of their own, which is not scaled.
    has_local_heads: bool = False  # They also have heads of their own size and number.
    gating: int = ExpertGatingFuncType.SOFTMAX  # Of the router.
    # With this many layers, the scale of attention comes from hidden_size / heads, and not from the heads' size.
    layers_of_other_scale: int | None = None

    interleaves_rope: bool = False  # The two halves of each head of Q and K are stored interleaved.
    interleaves_experts: bool = False  # The module has the gate and up projections of an expert interleaved.
    offset_norms: str | None = None  # A pattern for the tensors that are stored with 1 added.
    strips_after_special: bool = False  # With SentencePiece, a special token takes the white space after it.


_BIASES = {"attention_bias": "attn_output.bias", "mlp_bias": "ffn_down.bias"}
_ATTENTION_BIAS = {"attention_bias": "attn_output.bias"}
_WINDOW = {"attention.sliding_window": "sliding_window"}
_SOFTCAP = {"final_logit_softcapping": "final_logit_softcapping"}
_LOCAL_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_EXPERTS = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
_SIZED_EXPERTS = _EXPERTS | {"expert_feed_forward_length": "moe_intermediate_size"}
_SHARED_EXPERTS = _SIZED_EXPERTS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_DELTA_RULE = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}

_MIXTRAL = Architecture("mixtral", _LOCAL_EXPERTS, {"sliding_window": None}, interleaves_rope=True)
_MINISTRAL3 = Architecture(
    "ministral3", defaults={"sliding_window": None}, rope_defaults={"llama_4_scaling_beta": 0.0}, interleaves_rope=True
)
_GRANITE = Architecture("granite", _MULTIPLIERS, flags=_BIASES, interleaves_rope=True)
_GEMMA = Architecture("gemma", defaults={"hidden_act": "gelu_pytorch_tanh"}, offset_norms="norm")
_OLMO3 = Architecture("olmo3", _WINDOW, window_period=4, has_local_rope=True)
_QWEN35 = Architecture(
    "qwen3_5_text",
    _DELTA_RULE,
    rope_defaults={"mrope_interleaved": True},
    has_partial_rope=True,
    offset_norms="(?<!ssm_)norm",
)

ARCHITECTURES = {
    "gemma": _GEMMA,
    "gemma2": Architecture(
        "gemma2",
        _WINDOW | _SOFTCAP | {"attn_logit_softcapping": "attn_logit_softcapping"},
        defaults={"sliding_window": 4096},
        window_period=2,
        layers_of_other_scale=46,
        offset_norms="norm",
    ),
    "gemma3": Architecture(
        "gemma3_text",
        _WINDOW | _SOFTCAP,
        rope_defaults={"local_theta": 10000.0},
        window_period=6,
        has_local_rope=True,
        layers_of_other_scale=62,
        offset_norms="norm",
    ),
    "gemma4": Architecture(
        "gemma4_text",
        _WINDOW
        | _SOFTCAP
        | _SIZED_EXPERTS
        | {
            "expert_used_count": "top_k_experts",
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        },
        {"hidden_size_per_layer_input": 0},
        rope_defaults={"rope_type": "proportional"},
        flags={"enable_moe_block": "ffn_gate_inp.weight"},
        window_period=6,
        has_local_rope=True,
        has_local_heads=True,
    ),
    "glm4moe": Architecture(
        "glm4_moe",
        _SIZED_EXPERTS
        | {
            "expert_count": "n_routed_experts",
            "expert_shared_count": "n_shared_experts",
            "expert_group_count": "n_group",
            "expert_group_used_count": "topk_group",
            "expert_weights_scale": "routed_scaling_factor",
            "expert_weights_norm": "norm_topk_prob",
            "leading_dense_block_count": "first_k_dense_replace",
        },
        {"norm_topk_prob": False, "first_k_dense_replace": 0},
        flags={"attention_bias": "attn_q.bias", "use_qk_norm": "attn_q_norm.weight"},
        has_partial_rope=True,
        gating=ExpertGatingFuncType.SIGMOID,
    ),
    "gpt-oss": Architecture(
        "gpt_oss",
        _WINDOW | _LOCAL_EXPERTS | {"expert_feed_forward_length": "intermediate_size"},
        rope_defaults={"truncate": False},
        window_period=2,
        interleaves_experts=True,
    ),
    "granite": replace(_GRANITE, unused_keys=(*_DELTA_RULE, "ssm.inner_size", "expert_shared_feed_forward_length")),
    "granitemoe": replace(_GRANITE, model_type="granitemoe", keys=_MULTIPLIERS | _LOCAL_EXPERTS, flags=_ATTENTION_BIAS),
    "lfm2": Architecture(
        "lfm2",
        {"attention.layer_norm_rms_epsilon": "norm_eps", "shortconv.l_cache": "conv_L_cache"},
        {"block_auto_adjust_ff_dim": False},
    ),
    "llama": Architecture("llama", flags=_BIASES, variant=("expert_count", _MIXTRAL), interleaves_rope=True),
    "mistral3": Architecture("llama", variant=("attention.temperature_scale", _MINISTRAL3), interleaves_rope=True),
    "olmo2": Architecture("olmo2", variant=("attention.sliding_window", _OLMO3)),
    "olmoe": Architecture("olmoe", _EXPERTS, {"norm_topk_prob": False}),
    "phi3": Architecture("phi3", _WINDOW, has_partial_rope=True, strips_after_special=True),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe", _SHARED_EXPERTS, {"norm_topk_prob": False}),
    "qwen3": Architecture("qwen3", flags=_ATTENTION_BIAS),
    "qwen35": _QWEN35,
    "qwen35moe": replace(_QWEN35, model_type="qwen3_5_moe_text", keys=_DELTA_RULE | _SHARED_EXPERTS),
    "qwen3moe": Architecture("qwen3_moe", _SIZED_EXPERTS, {"norm_topk_prob": True}, flags=_ATTENTION_BIAS),
    "smollm3": Architecture("smollm3", {"attention.rope_pattern": "no_rope_layers"}, interleaves_rope=True),
}


def architecture_of(file: GgufFile) -> Architecture:
    """Returns the facts about a file's architecture. Raises `CheckpointError` if they are not known."""
    if file.architecture == "clip":
        raise file.error(
            "is the vision encoder of a model (mmproj), which is not supported. Name the text model's file"
        )
    if file.architecture not in ARCHITECTURES:
        raise file.error(
            f"has the architecture {file.architecture!r}, which is not supported in GGUF. Use the model's safetensors"
            f" checkpoint. These architectures are supported: {', '.join(ARCHITECTURES)}"
        )
    architecture = ARCHITECTURES[file.architecture]
    if architecture.variant:
        key, variant = architecture.variant
        if file.metadata.get(f"{file.architecture}.{key}"):
            return variant
    return architecture
