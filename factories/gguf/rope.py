"""Makes a config's `rope_parameters` from a GGUF file's keys and tensors."""

import math
from typing import Any

from autodeploy.factories.gguf.architectures import Architecture
from autodeploy.factories.gguf.blocks import read_floats
from autodeploy.factories.gguf.file import GgufFile
from autodeploy.factories.gguf.keys import Keys

# Each has a divisor for each frequency: for all sequences, or for short and for long ones.
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_YARN_KEYS = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate"}
_STANDS_STILL = 1e20  # A divisor beyond this says that a pair of dimensions is not rotated.


def rope_parameters(file: GgufFile, architecture: Architecture, keys: Keys, fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the `rope_parameters` that go with the other `fields` of a config."""
    defaults = dict(architecture.rope_defaults)
    theta = keys.take("rope.freq_base", 10000.0)
    local_theta = keys.take("rope.freq_base_swa", defaults.pop("local_theta", theta))
    rope = defaults | {"rope_theta": theta} | _scaling(file, keys, fields["max_position_embeddings"])
    if defaults.get("rope_type", rope["rope_type"]) != rope["rope_type"]:
        raise file.error(f"has no {ROPE_TENSORS[0]} for its {defaults['rope_type']} RoPE. Convert the model again")

    head_dim = fields.get("global_head_dim", fields["head_dim"])
    keys.expect("rope.dimension_count_swa", fields["head_dim"])
    if architecture.has_partial_rope:
        rope["partial_rotary_factor"] = keys.take("rope.dimension_count", head_dim) / head_dim
    keys.expect("rope.dimension_count", head_dim)
    if "mrope_interleaved" in rope:
        rope["mrope_section"] = keys.take_any("rope.dimension_sections", [])[:3]
    if "llama_4_scaling_beta" in rope:
        rope["llama_4_scaling_beta"] = keys.require("attention.temperature_scale")

    if architecture.has_local_rope:
        return {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": local_theta}}
    if local_theta != theta:
        raise keys.unsupported("rope.freq_base_swa", local_theta)
    return rope


def _scaling(file: GgufFile, keys: Keys, length: int) -> dict[str, Any]:
    kind = keys.take("rope.scaling.type", "linear")
    factor = keys.take("rope.scaling.factor", keys.take("rope.scale_linear")) or 1.0
    original_length = keys.take("rope.scaling.original_context_length") or length
    is_scaled = kind != "none" and factor != 1.0
    if file.tensors.keys() & ROPE_TENSORS:
        if is_scaled:
            raise keys.unsupported("rope.scaling.factor", factor)
        return _from_divisors(file, keys, length, original_length)
    if kind == "yarn":
        return _yarn(keys, factor, original_length)
    if kind not in ("none", "linear"):
        raise keys.unsupported("rope.scaling.type", kind)
    if is_scaled:
        return {"rope_type": "linear", "factor": factor}
    return {"rope_type": "default"}


def _from_divisors(file: GgufFile, keys: Keys, length: int, original_length: int) -> dict[str, Any]:
    """Llama 3's scaling is stored as divisors, without its parameters. That is a LongRoPE that never switches."""
    divisors = {name: read_floats(file.tensors[name]).tolist() for name in file.tensors.keys() & ROPE_TENSORS}
    always, short, long = map(divisors.get, ROPE_TENSORS)
    if always:
        rotated = always.count(1.0)
        if rotated < len(always) and min(always[rotated:]) > _STANDS_STILL:
            return {"rope_type": "proportional", "partial_rotary_factor": rotated / len(always)}
        short = long = always
        original_length = length
    if not short or not long:
        raise file.error("has only one of LongRoPE's two tensors. Convert the model again")
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "factor": length / original_length,
        "attention_factor": keys.take("rope.scaling.attn_factor", 1.0),
        "original_max_position_embeddings": original_length,
    }


def _yarn(keys: Keys, factor: float, original_length: int) -> dict[str, Any]:
    rope = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_length}
    for key, name in _YARN_KEYS.items():
        if f"rope.scaling.{key}" in keys:
            rope[name] = keys.take(f"rope.scaling.{key}")
    multiplier = keys.take("rope.scaling.yarn_log_multiplier")
    if multiplier:
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    # The converter writes this for two fields, of which one replaces YaRN's own factor and the other multiplies it.
    stated = keys.take("rope.scaling.yarn_attn_factor", 1.0)
    if stated != 1.0 and not math.isclose(stated, 1 + 0.1 * math.log(factor), rel_tol=1e-4):
        raise keys.unsupported("rope.scaling.yarn_attn_factor", stated)
    keys.expect("rope.scaling.yarn_ext_factor", 1.0)
    keys.take("rope.scaling.finetuned")  # With YaRN it only tells how the model was trained.
    return rope
