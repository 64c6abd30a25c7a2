"""Finds each weight of a module among a GGUF file's tensors, and undoes what llama.cpp's converter did to it."""

import re
from collections.abc import Callable
from typing import Any

import gguf
import torch
from torch import Tensor

from autodeploy.factories.checkpoint import Checkpoint
from autodeploy.factories.formats import QuantFormat
from autodeploy.factories.gguf.architectures import Architecture
from autodeploy.factories.gguf.blocks import stored_tensor
from autodeploy.factories.gguf.file import GgufFile
from autodeploy.factories.gguf.rope import ROPE_TENSORS
from autodeploy.factories.rearrange import concatenated, interleaved, selected
from autodeploy.factories.tensor_index import StoredTensor
from autodeploy.store.hub import WeightFiles

# The weights that the name map of the package gguf lacks, by the end of their names in a layer.
_FURTHER_NAMES = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "input_linear.weight": "ffn_gate_up_exps.weight",
    "router.weight": "ffn_gate_inp.weight",
    "sinks": "attn_sinks.weight",
    "dt_bias": "ssm_dt.bias",
    "e_score_correction_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
}
# The converter may write these tensors as one, or as their parts.
_FUSED = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_LAYER_TENSOR = re.compile(r"blk\.(?P<layer>\d+)\.(?P<role>\w+)(?P<suffix>.*)")


class GgufCheckpoint(Checkpoint):
    """The weights of one model in a GGUF file. A tensor that the module has no place for is an error."""

    def __init__(self, file: GgufFile, architecture: Architecture, model: Any) -> None:
        self._file = file
        self._architecture = architecture
        super().__init__({file.path: None}, model, warn_of_unused=False)

    def _find_entries(self, files: WeightFiles, model: Any, quant_format: QuantFormat | None) -> None:
        self._folder = str(self._file.path)
        self.dtype = _dtype_of(self._file)
        self._entries = _Matcher(self._file, self._architecture, model).entries()


def _dtype_of(file: GgufFile) -> torch.dtype:
    """Returns the type of the largest tensor. For a quantized one that is bfloat16, in which no model overflows."""
    largest = stored_tensor(max(file.tensors.values(), key=lambda tensor: tensor.shape.numel()))
    if largest.was_quantized or largest.dtype is None:
        return torch.bfloat16
    return largest.dtype


class _Matcher:
    """Takes the tensors of a file for the weights of a module."""

    def __init__(self, file: GgufFile, architecture: Architecture, model: Any) -> None:
        self._file = file
        self._architecture = architecture
        self._model = model
        self._config = model.config
        self._shapes = {name: weight.shape for name, weight in model.state_dict().items()}
        self._tensors = {key: stored_tensor(tensor) for key, tensor in file.tensors.items()}
        (known,) = (entry for entry, name in gguf.MODEL_ARCH_NAMES.items() if name == file.architecture)
        self._name_map = gguf.get_tensor_name_map(known, self._config.num_hidden_layers)
        self._keys = {name: self._key_of(name) for name in self._shapes}

    def entries(self) -> dict[str, StoredTensor]:
        """Returns the file's tensors under the module's names, in its layouts."""
        self._split_fused()
        entries = {}
        for name, key in self._keys.items():
            entry = self._take(name, key) if key else None
            if key and entry:
                entries[name] = self._restored(name, key, entry)
        for key in self._tensors:
            if not self._may_be_unused(key):
                raise self._file.error(f"has the tensor {key}, which is not supported. Use the safetensors checkpoint")
        return entries

    def _may_be_unused(self, key: str) -> bool:
        match = _LAYER_TENSOR.fullmatch(key)
        if not match:
            return key in ROPE_TENSORS
        num_layers = self._config.num_hidden_layers  # Later ones are for speculation, or `model_kwargs` cut them off.
        if match["role"] in ("attn_k", "attn_k_norm", "attn_v"):  # Some layers use an earlier one's keys and values.
            num_layers -= getattr(self._config, "num_kv_shared_layers", 0)
        return int(match["layer"]) >= num_layers

    def _key_of(self, name: str) -> str | None:
        """Returns the name that a weight has in GGUF."""
        layer = re.search(r"\.(\d+)\.", name)
        for end, key in _FURTHER_NAMES.items():
            if layer and name.endswith(f".{end}"):
                return f"blk.{layer[1]}.{key}"
        return self._name_map.get_name(name, try_suffixes=(".weight", ".bias"))

    def _split_fused(self) -> None:
        """Replaces each tensor that the module has as several weights with those."""
        names = {key: name for name, key in self._keys.items()}
        for key in [key for key in self._tensors if key not in names]:
            parts = _parts_of(key)
            if not parts or not all(part in names for part in parts):
                continue
            fused = self._tensors.pop(key)
            sizes = [self._shapes[names[part]][0] for part in parts]
            self._check_size(key, fused, 0, sum(sizes))
            for part, rows in zip(parts, torch.arange(sum(sizes)).split(sizes), strict=True):
                self._tensors[part] = selected(fused, 0, rows)

    def _take(self, name: str, key: str) -> StoredTensor | None:
        """Removes and returns the tensor for a weight. A stack of experts is joined from its projections."""
        owner = self._model.get_submodule(name.rpartition(".")[0])
        entry = self._tensors.pop(key, None)
        parts = _parts_of(key)
        if entry is None and "_exps." in key and parts and all(part in self._tensors for part in parts):
            projections = [self._tensors.pop(part) for part in parts]
            if len({projection.shape for projection in projections}) > 1:
                raise self._file.error(f"is damaged: {' and '.join(parts)} differ in their shapes")
            entry = concatenated(projections, dim=1)
        if entry is None:
            return None
        if ".ffn_gate_up_exps." in key and self._architecture.interleaves_experts:
            entry = interleaved(entry, dim=1)
        if key.endswith("_exps.weight") and getattr(owner, "is_transposed", False):
            entry = entry.transposed()
        return entry

    def _restored(self, name: str, key: str, entry: StoredTensor) -> StoredTensor:
        """Returns a tensor as transformers has it."""
        architecture = self._architecture
        config = self._config
        shape = self._shapes[name]
        match = _LAYER_TENSOR.fullmatch(key)
        role = match["role"] if match else None
        if architecture.interleaves_rope and role in ("attn_q", "attn_k"):
            self._check_size(key, entry, 0, shape[0])
            rows = torch.arange(shape[0]).view(-1, config.head_dim // 2, 2)
            entry = selected(entry, 0, rows.mT.flatten())
        if ".linear_attn." in name and role != "ssm_norm":
            entry = self._with_grouped_value_heads(key, entry, shape)
        if architecture.offset_norms and re.search(architecture.offset_norms, key):
            entry = _computed(entry, lambda weight: weight - 1)
        if role == "ssm_a":
            entry = _computed(entry, lambda decay: decay.neg().log())
        if entry.shape != shape and entry.shape == tuple(size for size in shape if size != 1):
            entry = _computed(entry, lambda squeezed: squeezed.reshape(shape), shape)
        return entry

    def _with_grouped_value_heads(self, key: str, entry: StoredTensor, shape: torch.Size) -> StoredTensor:
        """Puts the value heads of each key head side by side. The file has the first of each, then the second."""
        num_key_heads = self._config.linear_num_key_heads
        num_value_heads = self._config.linear_num_value_heads
        if num_key_heads == num_value_heads:
            return entry
        dim = 1 if ".ssm_out." in key else 0
        self._check_size(key, entry, dim, shape[dim])
        # The values come last, after any queries and keys. Some tensors have only one number for each head.
        num_values = min(shape[dim], num_value_heads * self._config.linear_value_head_dim)
        others, values = torch.arange(shape[dim]).split([shape[dim] - num_values, num_values])
        values = values.view(num_value_heads // num_key_heads, num_key_heads, -1).transpose(0, 1)
        return selected(entry, dim, torch.cat([others, values.flatten()]))

    def _check_size(self, key: str, entry: StoredTensor, dim: int, size: int) -> None:
        shape = list(entry.shape or ())
        if shape[dim : dim + 1] != [size]:
            raise self._file.error(f"has {key} in the shape {shape}, which does not fit its metadata and model_kwargs")


def _parts_of(key: str) -> list[str]:
    """Returns the tensors of which this one is the concatenation, if there are any."""
    match = _LAYER_TENSOR.fullmatch(key)
    if not match:
        return []
    return [f"blk.{match['layer']}.{role}{match['suffix']}" for role in _FUSED.get(match["role"], ())]


def _computed(
    entry: StoredTensor, function: Callable[[Tensor], Tensor], shape: torch.Size | None = None
) -> StoredTensor:
    """Returns a function of a tensor, in float32."""
    return StoredTensor(
        lambda: function(entry.read().float()), shape or entry.shape, torch.float32, was_quantized=entry.was_quantized
    )
