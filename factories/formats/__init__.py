"""The formats of pre-quantized checkpoints. docs/features/quantized-checkpoints.md says what each may hold.

The tensors say which layers are quantized. The config's lists of layers are not read, since they name the modules of
whichever release of transformers, or of another engine, wrote them.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from autodeploy.errors import CheckpointError
from autodeploy.factories.formats.compressed import CompressedTensors
from autodeploy.factories.formats.fp4 import Mxfp4
from autodeploy.factories.formats.fp8 import Fp8
from autodeploy.factories.formats.gptq import Awq, Gptq
from autodeploy.factories.formats.layer import QuantFormat, QuantizedLayer
from autodeploy.factories.formats.modelopt import ModelOpt
from autodeploy.factories.tensor_index import CODE_DTYPES, StoredTensor

FORMATS: dict[str, type[QuantFormat]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
# A layer with one of these is quantized, or is meant to be.
QUANTIZED_TENSOR_NAMES = {"qweight", "qzeros", "scales", "weight_packed", "weight_scale", "weight_scale_inv"}
# These are for quantizing activations and the KV cache, which is not done.
_NOT_APPLIED = {
    f"{value}_{parameter}"
    for value in ("input", "output", "activation", "q", "k", "v", "kv")
    for parameter in ("scale", "zero_point")
} | {"k_bias", "v_bias"}


def parse_quant_config(config: dict[str, Any], model: str) -> QuantFormat | None:
    """Returns the format that a `quantization_config` describes, or None if the config is empty.

    Args:
        config: The `quantization_config` of the checkpoint's config.json.
        model: The model's name, for error messages.

    Raises:
        CheckpointError: The format, or one of its settings, is not supported.
    """
    if not config:
        return None
    method = config.get("quant_method") or _implied_method(config)
    if not isinstance(method, str) or method not in FORMATS:
        raise CheckpointError(
            f"{model!r} is quantized ({method}), which is not supported. These are: {', '.join(FORMATS)}."
        )
    try:
        return FORMATS[method].model_validate(config)
    except ValidationError as errors:
        error = errors.errors()[0]
        value = "missing" if error["type"] == "missing" else f"{error['input']!r:.80}"
        field = ".".join(map(str, error["loc"]))
        raise CheckpointError(
            f"{model!r} is quantized ({method}) in a way that is not supported:"
            f" quantization_config.{field} is {value}. {error['msg']}."
        ) from None


def _implied_method(config: dict[str, Any]) -> str:
    """Returns the tool that wrote a `quantization_config` without a `quant_method`."""
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    return "with no quant_method"


def with_quantized_weights(
    stored: dict[str, StoredTensor], quant_format: QuantFormat, folder: str, expected: Iterable[str]
) -> dict[str, StoredTensor]:
    """Merges the tensors of each quantized layer into one entry, under the key that its float weight would have.

    Args:
        stored: The checkpoint's tensors, by key.
        quant_format: The format of the quantized layers.
        folder: The checkpoint's folder, for error messages.
        expected: The names in the model's state dict.

    Raises:
        CheckpointError: A layer does not match the format.
    """
    # A model may use any of the formats' names for a weight of its own.
    used_by_model = {name.rpartition(".")[2] for name in expected}
    quantized_names = QUANTIZED_TENSOR_NAMES - used_by_model
    not_applied = _NOT_APPLIED - used_by_model

    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for key, entry in stored.items():
        owner, dot, name = key.rpartition(".")
        if name not in not_applied:
            modules[owner + dot][name] = entry

    entries = {}
    for prefix, tensors in modules.items():
        if quantized_names & tensors.keys() or _has_plain_scale(tensors):
            layer = QuantizedLayer(prefix, folder, tensors)
            entries[f"{prefix}weight"] = quant_format.weight(layer)
            layer.check_all_used()
            if "bias" in tensors:
                entries[f"{prefix}bias"] = tensors["bias"]
        else:
            for name, entry in tensors.items():
                entries[prefix + name] = entry
    return entries


def _has_plain_scale(tensors: dict[str, StoredTensor]) -> bool:
    """Returns whether a module's `scale` is that of a quantized weight. Norms have tensors of that name too."""
    return "scale" in tensors and "weight" in tensors and tensors["weight"].dtype in CODE_DTYPES
