"""Makes the fields of a transformers config from a GGUF file's metadata.

transformers' own reader of GGUF skips the keys that it has no name for, such as the scaling of RoPE. Here a key of the
architecture either takes effect or is refused.
"""

import math
from typing import Any

import numpy

from autodeploy.errors import CheckpointError
from autodeploy.factories.gguf.architectures import Architecture
from autodeploy.factories.gguf.blocks import read_floats
from autodeploy.factories.gguf.file import GgufFile

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_REQUIRED_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_YARN_KEYS = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate"}
_TOKEN_KEYS = {"bos_token_id": "bos_token_id", "eos_token_id": "eos_token_id", "padding_token_id": "pad_token_id"}
# Other keys are off if they are 0 or empty. These are off at another value.
_NEUTRAL_VALUES = {
    "attention.causal": True,
    "rope.scaling.finetuned": True,
    "rope.scaling.attn_factor": 1.0,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_gating_func": 1,  # Softmax.
    "expert_weights_scale": 1.0,
}


def config_fields(file: GgufFile, architecture: Architecture) -> dict[str, Any]:
    """Returns what a config.json of the model would hold. Raises `CheckpointError` if no config can say it all."""
    try:
        return _ConfigReader(file, architecture).read()
    except (ArithmeticError, TypeError, ValueError) as error:
        raise file.error(f"has metadata that describes no model ({error})") from None


class _ConfigReader:
    """Takes the architecture's keys out of the metadata one by one, so that what is left over can be refused."""

    def __init__(self, file: GgufFile, architecture: Architecture) -> None:
        self._file = file
        self._architecture = architecture
        self._prefix = f"{file.architecture}."
        self._keys = {}
        for key, value in file.metadata.items():
            if key.startswith(self._prefix):
                self._keys[key.removeprefix(self._prefix)] = _as_written(value)
        self._fields: dict[str, Any] = {"model_type": architecture.model_type, **architecture.defaults}

    def read(self) -> dict[str, Any]:
        self._read_sizes()
        self._read_vocabulary()
        self._read_own_keys()
        self._read_layer_types()
        self._fields["rope_parameters"] = self._read_rope()
        for key, value in self._keys.items():
            is_off = value == _NEUTRAL_VALUES[key] if key in _NEUTRAL_VALUES else not value
            if not is_off:
                raise self._unsupported(key, value)
        return self._fields

    def _unsupported(self, key: str, value: Any) -> CheckpointError:
        return self._file.error(
            f"sets {self._prefix}{key} to {value!r:.80}, which is not supported. Use the model's safetensors checkpoint"
        )

    def _require(self, key: str) -> Any:
        if key not in self._keys:
            raise self._file.error(f"lacks the key {self._prefix}{key}. Convert the model again")
        return self._same_for_all_layers(key, self._keys.pop(key))

    def _same_for_all_layers(self, key: str, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if len(set(value)) != 1:
            raise self._unsupported(key, value)
        return value[0]

    def _take(self, key: str, default: Any = None) -> Any:
        return self._require(key) if key in self._keys else default

    def _read_sizes(self) -> None:
        fields = self._fields
        for key, name in _REQUIRED_KEYS.items():
            fields[name] = self._require(key)
        fields["num_hidden_layers"] -= self._take("nextn_predict_layers", 0)
        if "feed_forward_length" in self._keys:  # A model with only experts need not have it.
            fields["intermediate_size"] = self._require("feed_forward_length")
        heads = fields["num_attention_heads"]
        fields["num_key_value_heads"] = self._take("attention.head_count_kv", heads)
        even_share = fields["hidden_size"] // heads
        head_dim = fields["head_dim"] = self._take("attention.key_length", even_share)
        if self._keys.get("attention.value_length") == head_dim:
            del self._keys["attention.value_length"]
        if self._architecture.layers_of_other_scale:
            has_other_scale = fields["num_hidden_layers"] == self._architecture.layers_of_other_scale
            fields["query_pre_attn_scalar"] = even_share if has_other_scale else head_dim

    def _read_vocabulary(self) -> None:
        file = self._file
        if "token_embd.weight" not in file.tensors:
            raise file.error("has no tensor token_embd.weight, so it holds no complete model")
        self._take("vocab_size")  # The tensor is right even where the converter has cut its padding off.
        self._fields["vocab_size"] = file.tensors["token_embd.weight"].shape[0]
        self._fields["tie_word_embeddings"] = "output.weight" not in file.tensors
        for key, name in _TOKEN_KEYS.items():
            token_id = file.metadata.get(f"tokenizer.ggml.{key}")
            self._fields[name] = token_id if token_id in range(self._fields["vocab_size"]) else None

    def _read_own_keys(self) -> None:
        fields = self._fields
        for key, name in self._architecture.keys.items():
            value = self._keys.pop(key, None)
            if isinstance(value, list):
                value = [int(item) for item in value]
            if value:
                fields[name] = value
        for name, tensor in self._architecture.flags.items():
            fields[name] = f"blk.0.{tensor}" in self._file.tensors
        if "linear_num_value_heads" in fields:
            fields["linear_value_head_dim"] = self._require("ssm.inner_size") // fields["linear_num_value_heads"]

    def _read_layer_types(self) -> None:
        fields = self._fields
        if "linear_num_value_heads" in fields:
            period = self._take("full_attention_interval", 4)
            self._set_layer_types("linear_attention", self._keys.pop("attention.recurrent_layers", period))
        elif self._architecture.window_period:
            pattern = self._keys.pop("attention.sliding_window_pattern", self._architecture.window_period)
            self._set_layer_types("sliding_attention", pattern if "sliding_window" in fields else 1)

    def _set_layer_types(self, layer_type: str, pattern: int | list[bool]) -> None:
        """`pattern` says of each layer whether it has this type, or else how often one has full attention."""
        num_layers = self._fields["num_hidden_layers"]
        if isinstance(pattern, int):
            pattern = [(layer + 1) % pattern != 0 for layer in range(num_layers)]
        self._fields["layer_types"] = [layer_type if flag else "full_attention" for flag in pattern[:num_layers]]

    def _read_rope(self) -> dict[str, Any]:
        defaults = dict(self._architecture.rope_defaults)
        theta = self._take("rope.freq_base", 10000.0)
        local_theta = self._take("rope.freq_base_swa", defaults.pop("local_theta", theta))
        rope = defaults | {"rope_theta": theta} | self._read_rope_scaling()

        head_dim = self._fields["head_dim"]
        rotated = self._take("rope.dimension_count", head_dim)
        if rotated != head_dim and not self._architecture.has_partial_rope:
            raise self._unsupported("rope.dimension_count", rotated)
        if self._architecture.has_partial_rope:
            rope["partial_rotary_factor"] = rotated / head_dim
        if "mrope_interleaved" in rope:
            rope["mrope_section"] = self._keys.pop("rope.dimension_sections", [])[:3]
        if "llama_4_scaling_beta" in rope:
            rope["llama_4_scaling_beta"] = self._require("attention.temperature_scale")

        if self._architecture.has_local_rope:
            return {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": local_theta}}
        if local_theta != theta:
            raise self._unsupported("rope.freq_base_swa", local_theta)
        return rope

    def _read_rope_scaling(self) -> dict[str, Any]:
        kind = self._take("rope.scaling.type", "linear")
        factor = self._take("rope.scaling.factor", self._take("rope.scale_linear")) or 1.0
        original_length = self._take("rope.scaling.original_context_length") or self._fields["max_position_embeddings"]
        is_scaled = kind != "none" and factor != 1.0
        if self._file.tensors.keys() & ROPE_TENSORS:
            if is_scaled:
                raise self._unsupported("rope.scaling.factor", factor)
            return self._read_rope_divisors(original_length)
        if kind == "yarn":
            return self._read_yarn(factor, original_length)
        if kind not in ("none", "linear"):
            raise self._unsupported("rope.scaling.type", kind)
        if is_scaled:
            return {"rope_type": "linear", "factor": factor}
        return {"rope_type": "default"}

    def _read_rope_divisors(self, original_length: int) -> dict[str, Any]:
        """Reads the tensors that divide each frequency. LongRoPE has two, for short and for long sequences.

        Llama 3's scaling is stored as one such tensor, without its parameters. That is a LongRoPE that never switches.
        """
        always, short, long = (self._file.tensors.get(name) for name in ROPE_TENSORS)
        length = self._fields["max_position_embeddings"]
        if always:
            short = long = always
            original_length = length
        if not short or not long:
            raise self._file.error("has only one of LongRoPE's two tensors. Convert the model again")
        self._fields["original_max_position_embeddings"] = original_length
        return {
            "rope_type": "longrope",
            "short_factor": read_floats(short).tolist(),
            "long_factor": read_floats(long).tolist(),
            "factor": length / original_length,
            "attention_factor": self._take("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original_length,
        }

    def _read_yarn(self, factor: float, original_length: int) -> dict[str, Any]:
        rope = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_length}
        for key, name in _YARN_KEYS.items():
            if f"rope.scaling.{key}" in self._keys:
                rope[name] = self._require(f"rope.scaling.{key}")
        multiplier = self._take("rope.scaling.yarn_log_multiplier")
        if multiplier:
            rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
        # The converter writes this for two fields of which one replaces YaRN's own factor, and the other multiplies it.
        stated = self._take("rope.scaling.yarn_attn_factor", 1.0)
        if stated != 1.0 and not math.isclose(stated, 1 + 0.1 * math.log(factor), rel_tol=1e-4):
            raise self._unsupported("rope.scaling.yarn_attn_factor", stated)
        if self._keys.get("rope.scaling.yarn_ext_factor") == 1.0:
            del self._keys["rope.scaling.yarn_ext_factor"]
        return rope


def _as_written(value: Any) -> Any:
    """Returns a float32 as the shortest decimal that rounds to it, such as 1e-05. Other values stay as they are."""
    if isinstance(value, float):
        return float(str(numpy.float32(value)))
    return value
