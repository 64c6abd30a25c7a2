"""The FP8 and FP4 checkpoints of NVIDIA's Model Optimizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, BeforeValidator, PositiveInt

from autodeploy.factories.formats.compressed import fp8_weight
from autodeploy.factories.formats.fp4 import FP4_DTYPES, mxfp4_weight, nvfp4_weight
from autodeploy.factories.formats.layer import QuantFormat, QuantizedLayer
from autodeploy.factories.tensor_index import StoredTensor
from autodeploy.store import hub

_FILE = "hf_quant_config.json"
_FP8_BLOCK = 128
_WEIGHT_ONLY = ("FP8_PB_WO", "W4A16_NVFP4", "W4A16_MXFP4")
_Algorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "MXFP4", "W4A16_MXFP4"]
_IN_UPPER_CASE = BeforeValidator(lambda name: name.upper() if isinstance(name, str) else name)


class _Layer(BaseModel):
    """An entry of `quantized_layers`."""

    quant_algo: Annotated[_Algorithm, _IN_UPPER_CASE]


class ModelOpt(QuantFormat):
    """The format that Model Optimizer exports for Hugging Face. The types of a layer's tensors tell its algorithm."""

    quant_algo: Annotated[Literal[_Algorithm, "MIXED_PRECISION"], _IN_UPPER_CASE]
    quantized_layers: dict[str, _Layer] | None = None
    group_size: PositiveInt | None = None
    kv_cache_quant_algo: Any = None
    kv_cache_scheme: Any = None

    def not_applied(self) -> Sequence[str]:
        algorithms: list[str] = [self.quant_algo]
        if self.quantized_layers:
            algorithms = [layer.quant_algo for layer in self.quantized_layers.values()]
        names = []
        if any(algorithm not in _WEIGHT_ONLY for algorithm in algorithms):
            names.append("activations")
        if self.kv_cache_quant_algo or self.kv_cache_scheme:
            names.append("the KV cache")
        return names

    def weight(self, layer: QuantizedLayer) -> StoredTensor:
        if layer.dtype("weight") not in FP4_DTYPES:
            return self._fp8_weight(layer)
        if layer.dtype("weight_scale") == torch.uint8:
            return mxfp4_weight(layer, "weight_scale")
        return nvfp4_weight(layer)

    def _fp8_weight(self, layer: QuantizedLayer) -> StoredTensor:
        outputs, inputs = layer.require("weight", (torch.float8_e4m3fn,), 2)
        shape = layer.shape("weight_scale")
        if shape in ((outputs,), (outputs, 1)):
            layer.convert("weight_scale", lambda scales: scales.reshape(outputs, 1), shape=(outputs, 1))
            return fp8_weight(layer, "weight_scale", (1, inputs))
        if len(shape) == 4 and shape[1::2] == (1, 1):  # The axes inside a block are kept.
            layer.convert("weight_scale", lambda scales: scales[:, 0, :, 0], shape=shape[::2])
        size = self.group_size if self.quant_algo == "FP8_PB_WO" and self.group_size else _FP8_BLOCK
        return fp8_weight(layer, "weight_scale", (size, size))


def with_modelopt_settings(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Returns a checkpoint's `quantization_config`, completed from wherever Model Optimizer's releases put theirs.

    Args:
        config: The one in config.json, which may be empty.
        folder: The checkpoint's folder.
    """
    method = str(config.get("quant_method") or "")
    has_settings = "quant_algo" in config or "quantization" in config
    if config and not method.startswith("modelopt") and (method or not has_settings):
        return config
    settings = config
    if not has_settings and (folder / _FILE).exists():
        settings = hub.read_json(folder / _FILE)
    if isinstance(settings.get("quantization"), dict):
        settings = settings["quantization"]
    if not settings or settings.get("quant_algo", "") is None:  # At most the KV cache is quantized.
        return {}
    return settings | {"quant_method": "modelopt"}
