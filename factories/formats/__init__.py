"""The formats of ready-made quantized checkpoints. docs/quantized-checkpoints.md says what each may hold.

The tensors say which layers are quantized. The config's lists of layers are not read, since they name the modules of
whichever release of transformers, or of another engine, wrote them.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from autodeploy.errors import CheckpointError
from autodeploy.factories.formats.compressed import CompressedTensors, Fp8
from autodeploy.factories.formats.gptq import Awq, Gptq
from autodeploy.factories.formats.layer import Format, Layer
from autodeploy.factories.tensor_index import Stored

FORMATS: dict[str, type[Format]] = {"gptq": Gptq, "awq": Awq, "compressed-tensors": CompressedTensors, "fp8": Fp8}
# A layer with one of these is quantized, or is meant to be.
MARKS = {"qweight", "qzeros", "scales", "weight_packed", "weight_scale", "weight_scale_inv"}
# These say how to round activations and the KV cache.
_NOT_APPLIED = {
    f"{x}_{y}" for x in ("input", "output", "activation", "q", "k", "v", "kv") for y in ("scale", "zero_point")
}


def format_of(config: dict[str, Any], model: str) -> Format | None:
    """From a `quantization_config`."""
    if not config:
        return None
    method = config.get("quant_method")
    if not isinstance(method, str) or method not in FORMATS:
        raise CheckpointError(
            f"{model!r} is quantized ({method}), which is not supported. These are: {', '.join(FORMATS)}."
        )
    try:
        return FORMATS[method].model_validate(config)
    except ValidationError as errors:
        error = errors.errors()[0]
        value = "missing" if error["type"] == "missing" else f"{error['input']!r:.80}"
        raise CheckpointError(
            f"{model!r} is quantized ({method}) in a way that is not supported:"
            f" quantization_config.{'.'.join(map(str, error['loc']))} is {value}. {error['msg']}."
        ) from None


def with_quantized_weights(
    stored: dict[str, Stored], layout: Format, folder: str, expected: Iterable[str]
) -> dict[str, Stored]:
    """The tensors of each quantized layer become one entry, under the key that its float weight would have."""
    own = {name.rpartition(".")[2] for name in expected}  # A model may use any of our names for a weight.
    marks = MARKS - own
    not_applied = _NOT_APPLIED - own
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for key, entry in stored.items():
        owner, dot, name = key.rpartition(".")
        if name not in not_applied:
            modules[owner + dot][name] = entry
    for prefix, tensors in modules.items():
        if marks & tensors.keys():
            layer = Layer(prefix, folder, tensors)
            modules[prefix] = {"weight": layout.weight(layer)} | {x: tensors[x] for x in tensors if x == "bias"}
            layer.check_all_taken()
    entries = {prefix + name: entry for prefix, tensors in modules.items() for name, entry in tensors.items()}
    if not any(entry.quantized for entry in entries.values()):
        raise CheckpointError(
            f"The config in {folder!r} says that it is quantized ({layout.quant_method}), but no tensor is."
            " If the weights are floats, delete quantization_config from config.json."
        )
    return entries
