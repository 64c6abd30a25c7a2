"""MXFP4 and NVFP4. Both pack two E2M1 codes into a byte, low half first, and have a one-byte scale for each group."""

from math import prod

import torch

from autodeploy.factories.formats.layer import (
    EXPONENT_DTYPES,
    SCALE_DTYPES,
    QuantFormat,
    QuantizedLayer,
    has_finite_scales,
    unpack,
)
from autodeploy.factories.tensor_index import StoredQuantized, StoredTensor
from autodeploy.quantization.quantized_weight import Kind, QuantizedWeight

FP4_DTYPES = (torch.uint8, torch.int8)
_GROUP_SIZES = {"mxfp4": 32, "nvfp4": 16}


class Mxfp4(QuantFormat):
    """The `mxfp4` format of transformers, in which the experts of gpt-oss are published."""

    def weight(self, layer: QuantizedLayer) -> StoredTensor:
        return mxfp4_weight(layer, "weight_scale")


def mxfp4_weight(layer: QuantizedLayer, scale_name: str) -> StoredTensor:
    """Returns a layer's weight, whose scales are powers of two."""
    layer.require(scale_name, EXPONENT_DTYPES)
    return _fp4_weight(layer, "mxfp4", scale_name)


def nvfp4_weight(layer: QuantizedLayer) -> StoredTensor:
    """Returns a layer's weight, whose scales are FP8 numbers under one further scale for the whole matrix."""
    layer.require("weight_scale", (torch.float8_e4m3fn,))
    if prod(layer.require("weight_scale_2", SCALE_DTYPES)) != 1:
        raise layer.shape_error()
    return _fp4_weight(layer, "nvfp4", "weight_scale")


def _fp4_weight(layer: QuantizedLayer, kind: Kind, scale_name: str) -> StoredTensor:
    outputs, num_bytes = layer.require("weight", FP4_DTYPES, 2)
    inputs = 2 * num_bytes
    group_size = _GROUP_SIZES[kind]
    if layer.shape(scale_name) != (outputs, inputs / group_size):
        raise layer.shape_error()

    def read() -> QuantizedWeight:
        codes = unpack(layer.read("weight"), 4, inputs)
        sub_scales = layer.read(scale_name).view(torch.int8).contiguous()
        scales = torch.ones(sub_scales.shape, dtype=torch.float16)
        if kind == "nvfp4":
            scales = scales.float() * layer.read("weight_scale_2").float().reshape(())
        weight = QuantizedWeight(kind, codes, scales, torch.arange(inputs) // group_size, sub_scales=sub_scales)
        if not has_finite_scales(weight):
            raise layer.error("is damaged: a scale is not a finite number")
        return weight

    return StoredTensor.from_quantized(StoredQuantized(kind, read), outputs, inputs)
