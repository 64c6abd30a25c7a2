"""Interprets the `transforms` option. Most of its names are TensorRT-LLM's, from releases 1.2 and 1.3."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from autodeploy.errors import suggestion

# The passes that can be turned off, each with the name of its counterpart in TensorRT-LLM.
OPTIONAL_PASSES = {
    "fuse_affine": None,
    "fuse_gate_up": "fuse_swiglu",
    "fuse_expert_gate": "fuse_moe",
    "fuse_activation": "fuse_causal_conv_activation",
    "fuse_qkv": "fuse_gemms",
    "fuse_add_norm": "fuse_add_rms_norm",
    "fuse_rope_cache": "fuse_rope_into_trtllm_attention",
}
_OWN_NAMES = {theirs: ours for ours, theirs in OPTIONAL_PASSES.items() if theirs}

# Each (transform, setting) that stands for an option, with that option.
_OPTIONS = {
    ("insert_cached_attention", "backend"): "attn_backend",
    ("compile_model", "backend"): "compile_backend",
    ("compile_model", "cuda_graph_batch_sizes"): "cuda_graph_batch_sizes",
    ("resize_kv_cache", "free_mem_ratio"): "free_mem_ratio",
}
_ALWAYS_ON = """
    build_and_load_factory_model build_model export_to_gm initialize_cache insert_cached_attention load_weights
""".split()  # noqa: SIM905
_UNSUPPORTED = """
    adapt_to_edgellm export_to_onnx fuse_rope_attention gather_last_token_ids short_reshape_attention_output
    visualize_namespace
""".split()  # noqa: SIM905
_UNSUPPORTED_SETTINGS = ("capture_hidden_states", "eagle3_layers_to_capture")
# These choose how the same numbers are computed. Those about quantization act only on a quantized checkpoint.
_HINTS = """
    apply_sharding_hints cleanup_identity_dtype_cast cleanup_input_constraints cleanup_noop_add cleanup_noop_slice
    compile_model detect_hf_attn_layers detect_hidden_states_for_capture detect_sharding eliminate_redundant_transposes
    fuse_allreduce_residual_rmsnorm fuse_finegrained_fp8_linear fuse_finegrained_fp8_moe fuse_finegrained_fp8_swiglu
    fuse_fp4_gemms fuse_fp8_gemms fuse_fp8_linear fuse_fp8_moe fuse_gated_rmsnorm fuse_gdn_gating
    fuse_gemms_mixed_children fuse_l2norm fuse_mamba_a_log fuse_nvfp4_linear fuse_nvfp4_moe fuse_nvfp4_swiglu
    fuse_relu2_quant_nvfp4 fuse_rmsnorm fuse_rmsnorm_quant_fp8 fuse_rmsnorm_quant_nvfp4 fuse_rope_into_trtllm_mla
    fuse_silu_mul fuse_trtllm_attn_quant_fp8 gather_logits_before_lm_head initialize_mrope_delta_cache
    insert_cached_causal_conv insert_cached_delta_rule insert_cached_gated_delta_rule insert_cached_mla_attention
    insert_cached_residual_add insert_cached_ssm_attention match_attention_layout match_bmm_moe_pattern
    match_dense_moe_pattern match_eager_attention match_finegrained_fp8_swiglu_pattern match_fp8_moe_pattern
    match_grouped_attention match_grouped_attention_with_repeat_kv match_grouped_attention_without_repeat_kv
    match_l2norm_pattern match_moe_pattern match_moe_routing_pattern match_nvfp4_moe_pattern match_nvfp4_swiglu_pattern
    match_repeat_kv match_rmsnorm_pattern match_rope_layout match_rope_pattern match_sdpa_to_torch_attention
    match_swiglu_pattern mlir_elementwise_fusion move_inputs_to_device multi_stream_gemm multi_stream_mla_attn
    multi_stream_moe optimize_rope quantize_finegrained_fp8_linear_from_config quantize_finegrained_fp8_moe
    quantize_fp8_bmm_from_config quantize_fp8_from_graph quantize_fp8_linear_from_config quantize_fp8_moe
    quantize_int4_gptq_linear_from_config quantize_int4_linear_from_config quantize_mxfp4_moe quantize_nvfp4_from_graph
    quantize_nvfp4_linear_from_config quantize_nvfp4_moe resize_kv_cache sharding_transform_executor
    split_moe_fused_for_sharding strip_sharding_hints transformers_replace_cached_attn update_in_out_nodes
""".split()  # noqa: SIM905
_KNOWN = [*OPTIONAL_PASSES, *_OWN_NAMES, *_ALWAYS_ON, *_UNSUPPORTED, *_HINTS]


@dataclass
class TransformSettings:
    """What a `transforms` option asks of this engine."""

    passes: dict[str, dict[str, bool]] = field(default_factory=dict)  # Whether each is enabled, under our own names.
    options: dict[str, Any] = field(default_factory=dict)  # The options that settings of transforms stand for.
    hints: list[str] = field(default_factory=list)  # The transforms and settings that are ignored.


def interpret(transforms: Mapping[Any, Any]) -> TransformSettings:
    """Sorts the entries of `transforms` into passes, options and hints.

    Raises:
        ValueError: An entry is unknown or malformed, or asks for an unsupported feature.
    """
    result = TransformSettings()
    for name, entry in transforms.items():
        is_enabled, settings = _parse_entry(name, entry)
        if name in OPTIONAL_PASSES:
            result.passes[name] = {"enabled": is_enabled}
            continue

        options = {}
        ignored_settings = []
        for key, value in settings.items():
            if (name, key) in _OPTIONS:
                options[_OPTIONS[name, key]] = value
            else:
                ignored_settings.append(f"{name}.{key}")

        if is_enabled:
            result.options |= {option: value for option, value in options.items() if value}
        elif name == "compile_model":
            result.options["compile_backend"] = "torch-simple"
        elif name in _OWN_NAMES:
            result.passes.setdefault(_OWN_NAMES[name], {"enabled": False})

        is_obeyed = bool(options) or name in _OWN_NAMES or name in _UNSUPPORTED or name == "compile_model"
        if is_obeyed:
            result.hints += ignored_settings
        else:
            result.hints.append(name)
    return result


def _parse_entry(name: Any, entry: Any) -> tuple[bool, dict[str, Any]]:
    """Checks one entry of `transforms`. Returns whether it is enabled, and its other settings."""
    if name not in _KNOWN:
        raise ValueError(f"transforms has the unknown name {name!r}.{suggestion(str(name), _KNOWN)}")
    if entry is None:
        entry = {}
    if not isinstance(entry, Mapping) or not isinstance(entry.get("enabled", True), bool):
        raise ValueError(f"transforms.{name} must be a mapping, such as {{enabled: false}} or {{enabled: true}}")
    settings = dict(entry)
    is_enabled = settings.pop("enabled", True)
    if name in OPTIONAL_PASSES and settings:
        raise ValueError(f"transforms.{name} takes only 'enabled', as true or false")
    if name in _ALWAYS_ON and not is_enabled:
        raise ValueError(f"transforms.{name} cannot be turned off. Leave it out")
    if is_enabled:
        _reject_unsupported(name, settings)
    return is_enabled, settings


def _reject_unsupported(name: str, settings: Mapping[str, Any]) -> None:
    if name in _UNSUPPORTED:
        raise ValueError(f"transforms.{name} is not supported. Leave it out, or set enabled to false")
    for key in _UNSUPPORTED_SETTINGS:
        if settings.get(key):
            raise ValueError(f"transforms.{name}.{key} is not supported. Leave it out")
