"""The `fp8` format of transformers, in which DeepSeek's and Qwen's FP8 checkpoints are published."""

from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator

from autodeploy.factories.formats.compressed import Block, fp8_weight
from autodeploy.factories.formats.fp4 import FP4_DTYPES, mxfp4_weight
from autodeploy.factories.formats.layer import EXPONENT_DTYPES, QuantFormat, QuantizedLayer
from autodeploy.factories.tensor_index import StoredTensor

DEFAULT_BLOCK = (128, 128)
# In spite of its name, `weight_scale_inv` is a factor too, and no divisor.
_SCALE_NAMES = ("weight_scale", "scale", "weight_scale_inv")


class Fp8(QuantFormat):
    """The `fp8` format of transformers. Its experts may be in MXFP4."""

    weight_block_size: Block | None = None
    expert_dtype: Annotated[Literal["fp8", "fp4"], BeforeValidator(lambda name: name or "fp8")] = "fp8"

    def not_applied(self) -> Sequence[str]:
        return ["activations"]

    def weight(self, layer: QuantizedLayer) -> StoredTensor:
        scale_name = next((name for name in _SCALE_NAMES if name in layer), _SCALE_NAMES[-1])
        if layer.dtype("weight") in FP4_DTYPES:
            return mxfp4_weight(layer, scale_name)
        if layer.dtype(scale_name) in EXPONENT_DTYPES:
            layer.convert(scale_name, lambda scales: scales.view(torch.float8_e8m0fnu).float(), dtype=torch.float32)
        return fp8_weight(layer, scale_name, self.weight_block_size or _implied_block(layer, scale_name))


def _implied_block(layer: QuantizedLayer, scale_name: str) -> tuple[int, int]:
    """Returns the block of a config that names none. That means one scale to vLLM, and 128 by 128 to transformers.

    Projections that are stored as one matrix then have one scale each.
    """
    outputs, inputs = layer.require("weight", (torch.float8_e4m3fn,), 2)
    rows, columns, *_ = (*layer.shape(scale_name), 1, 1)
    has_default_grid = (rows, columns) == (-(-outputs // DEFAULT_BLOCK[0]), -(-inputs // DEFAULT_BLOCK[1]))
    if has_default_grid or not rows or outputs % rows:
        return DEFAULT_BLOCK
    return outputs // rows, inputs
