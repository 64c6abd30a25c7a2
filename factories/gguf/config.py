"""Makes the fields of a transformers config from a GGUF file's metadata.

transformers' own reader of GGUF skips the keys that it has no name for, such as the scaling of RoPE. Here a key of the
architecture either takes effect or is refused.
"""

from typing import Any

from autodeploy.factories.gguf.architectures import Architecture
from autodeploy.factories.gguf.file import GgufFile
from autodeploy.factories.gguf.keys import Keys
from autodeploy.factories.gguf.rope import rope_parameters

_REQUIRED_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_TOKEN_KEYS = {"bos_token_id": "bos_token_id", "eos_token_id": "eos_token_id", "padding_token_id": "pad_token_id"}
_KV_HEADS = "attention.head_count_kv"
_NEUTRAL_VALUES = {
    "attention.causal": True,
    "rope.scaling.finetuned": True,
    "rope.scaling.attn_factor": 1.0,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_weights_scale": 1.0,
}


def config_fields(file: GgufFile, architecture: Architecture) -> dict[str, Any]:
    """Returns what a config.json of the model would hold. Raises `CheckpointError` if no config can say it all."""
    try:
        return _ConfigReader(file, architecture).read()
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise file.error(f"has metadata that describes no model ({error})") from None


class _ConfigReader:
    def __init__(self, file: GgufFile, architecture: Architecture) -> None:
        self._file = file
        self._architecture = architecture
        self._keys = Keys(file)
        self._fields: dict[str, Any] = {"model_type": architecture.model_type, **architecture.defaults}

    def read(self) -> dict[str, Any]:
        fields = self._fields
        for key, name in _REQUIRED_KEYS.items():
            fields[self._architecture.keys.get(key, name)] = self._keys.require(key)
        fields["num_hidden_layers"] -= self._keys.take("nextn_predict_layers", 0)
        self._read_vocabulary()
        self._read_own_keys()
        self._read_layer_types()
        self._read_heads()
        self._read_mlp_size()
        rope = fields["rope_parameters"] = rope_parameters(self._file, self._architecture, self._keys, fields)
        if rope.get("rope_type") == "longrope":  # Some configs have a default here, which would win.
            fields["original_max_position_embeddings"] = rope["original_max_position_embeddings"]
        self._keys.refuse_rest(_NEUTRAL_VALUES)
        return fields

    def _read_vocabulary(self) -> None:
        file = self._file
        fields = self._fields
        if "token_embd.weight" not in file.tensors:
            raise file.error("has no tensor token_embd.weight, so it holds no complete model")
        self._keys.take("vocab_size")  # The tensor is right even where the converter has cut its padding off.
        fields["vocab_size"] = file.tensors["token_embd.weight"].shape[0]
        if "per_layer_token_embd.weight" in file.tensors:
            fields["vocab_size_per_layer_input"] = file.tensors["per_layer_token_embd.weight"].shape[0]
        fields["tie_word_embeddings"] = "output.weight" not in file.tensors
        for key, name in _TOKEN_KEYS.items():
            token_id = file.metadata.get(f"tokenizer.ggml.{key}")
            fields[name] = token_id if token_id in range(fields["vocab_size"]) else None

    def _read_own_keys(self) -> None:
        architecture = self._architecture
        fields = self._fields
        for key, name in architecture.keys.items():
            value = self._keys.take_any(key)
            if isinstance(value, list):
                value = [int(item) for item in value]
            if value:
                fields[name] = value
        for name, tensor in architecture.flags.items():
            fields[name] = f"blk.0.{tensor}" in self._file.tensors
        for key in architecture.unused_keys:
            self._keys.take_any(key)
        self._keys.expect("expert_gating_func", architecture.gating)
        if "linear_num_value_heads" in fields:
            fields["linear_value_head_dim"] = self._keys.require("ssm.inner_size") // fields["linear_num_value_heads"]

    def _read_layer_types(self) -> None:
        fields = self._fields
        if "linear_num_value_heads" in fields:
            period = self._keys.take("full_attention_interval", 4)
            self._set_layer_types("linear_attention", self._keys.take_any("attention.recurrent_layers", period))
        elif self._architecture.window_period:
            pattern = self._keys.take_any("attention.sliding_window_pattern", self._architecture.window_period)
            self._set_layer_types("sliding_attention", pattern if "sliding_window" in fields else 1)

    def _set_layer_types(self, layer_type: str, pattern: int | list[bool]) -> None:
        """`pattern` says of each layer whether it has this type, or else how often one has full attention."""
        num_layers = self._fields["num_hidden_layers"]
        if isinstance(pattern, int):
            pattern = [(layer + 1) % pattern != 0 for layer in range(num_layers)]
        self._fields["layer_types"] = [layer_type if flag else "full_attention" for flag in pattern[:num_layers]]

    def _for_each_layer(self, value: Any) -> list[Any]:
        num_layers = self._fields["num_hidden_layers"]
        return value[:num_layers] if isinstance(value, list) else [value] * num_layers

    def _read_heads(self) -> None:
        keys = self._keys
        fields = self._fields
        heads = fields["num_attention_heads"]
        even_share = fields["hidden_size"] // heads
        fields["head_dim"] = keys.take("attention.key_length", even_share)
        keys.expect("attention.value_length", fields["head_dim"])
        if self._architecture.layers_of_other_scale:
            has_other_scale = fields["num_hidden_layers"] == self._architecture.layers_of_other_scale
            fields["query_pre_attn_scalar"] = even_share if has_other_scale else fields["head_dim"]

        kv_heads = self._for_each_layer(keys.take_any(_KV_HEADS, heads))
        if "conv_L_cache" in fields:  # The layers that have no heads are convolutions.
            self._set_layer_types("conv", [not count for count in kv_heads])
            kv_heads = list(filter(None, kv_heads))
        if self._architecture.has_local_heads:
            kv_heads = self._read_global_heads(kv_heads)
        fields["num_key_value_heads"] = keys.only_value(_KV_HEADS, kv_heads)

    def _read_global_heads(self, kv_heads: list[int]) -> list[int]:
        """Reads the heads of the layers with full attention, and returns the numbers of KV heads of the others."""
        keys = self._keys
        fields = self._fields
        full_layers = [layer for layer, kind in enumerate(fields["layer_types"]) if kind == "full_attention"]
        fields["global_head_dim"] = fields["head_dim"]
        fields["head_dim"] = keys.require("attention.key_length_swa")
        keys.expect("attention.value_length_swa", fields["head_dim"])
        fields["num_global_key_value_heads"] = keys.only_value(_KV_HEADS, [kv_heads[layer] for layer in full_layers])
        fields["attention_k_eq_v"] = not any(
            f"blk.{full_layers[0]}.{role}.weight" in self._file.tensors for role in ("attn_v", "attn_qkv")
        )
        return [count for layer, count in enumerate(kv_heads) if layer not in full_layers]

    def _read_mlp_size(self) -> None:
        fields = self._fields
        sizes = self._for_each_layer(self._keys.take_any("feed_forward_length"))
        if "num_kv_shared_layers" in fields:  # The layers that have no KV cache of their own may be twice as wide.
            num_shared = fields["num_kv_shared_layers"]
            own = sizes[:-num_shared]
            fields["use_double_wide_mlp"] = sizes == own + [2 * sizes[0]] * num_shared
            sizes = own if fields["use_double_wide_mlp"] else sizes
        size = self._keys.only_value("feed_forward_length", sizes)
        if size:  # A model that has only experts need not state it.
            fields.setdefault("intermediate_size", size)
