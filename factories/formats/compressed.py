"""compressed-tensors, and what other formats share with it: a scale for each block of [outputs, inputs]."""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, PositiveInt, model_validator
from torch import Tensor

from autodeploy.factories.formats.layer import (
    INDEX_DTYPES,
    INTEGER_TYPES,
    PACKED_DTYPES,
    SCALE_DTYPES,
    QuantFormat,
    QuantizedLayer,
    Unset,
    ceil_div,
    unpack,
)
from autodeploy.factories.tensor_index import FLOAT_DTYPES, StoredQuantized, StoredTensor
from autodeploy.quantization.quantized_weight import Kind, QuantizedWeight

Layout = Literal["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"]
Block = tuple[PositiveInt, PositiveInt]
_FP8 = torch.float8_e4m3fn


class _Scheme(BaseModel):
    """How a group of weights is quantized, in the fields of compressed-tensors."""

    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"]
    group_size: int | None = None
    block_structure: Block | None = None
    actorder: Literal["weight", "static", "group", "dynamic", True, False] | None = None
    dynamic: Unset = None
    sub_block_structure: Unset = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "float" and (self.num_bits != 8 or not self.symmetric):
            raise ValueError("floats must be symmetric and have 8 bits")
        if self.strategy == "group" and (self.group_size or 0) < 1:
            raise ValueError("groups need a group_size")
        if self.strategy == "block" and not self.block_structure:
            raise ValueError("blocks need a block_structure")
        return self

    @property
    def kind(self) -> Kind:
        return "fp8" if self.type == "float" else INTEGER_TYPES[self.num_bits]

    @property
    def is_reordered(self) -> bool:
        return self.actorder in ("group", "dynamic", True)

    def block(self, outputs: int, inputs: int) -> tuple[int, int]:
        """Returns how many outputs and inputs share a scale, in a layer of this size."""
        blocks: dict[str, Any] = {
            "tensor": (outputs, inputs),
            "channel": (1, inputs),
            "group": (1, self.group_size),
            "block": self.block_structure,
        }
        height, width = blocks[self.strategy]
        return min(height, outputs), min(width, inputs)

    def scale_grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """Returns the shape of the scales of a layer of this size."""
        height, width = self.block(outputs, inputs)
        return ceil_div(outputs, height), ceil_div(inputs, width)


class _Group(BaseModel):
    """An entry of `config_groups`."""

    format: Layout | None = None
    weights: _Scheme | None = None
    input_activations: Any = None
    output_activations: Any = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"  # Zeros that are stored like other values need nothing.


class CompressedTensors(QuantFormat):
    """The compressed-tensors format, which llm-compressor writes."""

    format: Literal[Layout, "mixed-precision"]
    sparsity_config: _Sparsity | None = None
    moe_sparsity_config: Unset = None
    transform_config: Unset = None
    config_groups: dict[str, _Group]
    kv_cache_scheme: Any = None

    def not_applied(self) -> Sequence[str]:
        names = []
        if any(group.input_activations or group.output_activations for group in self.config_groups.values()):
            names.append("activations")
        if self.kv_cache_scheme:
            names.append("the KV cache")
        return names

    def weight(self, layer: QuantizedLayer) -> StoredTensor:
        schemes = [group.weights for group in self.config_groups.values() if group.weights]
        return _BlockScaledWeight(layer, schemes, "weight_scale").entry()


def fp8_weight(layer: QuantizedLayer, scale_name: str, block: tuple[int, int]) -> StoredTensor:
    """Returns a layer's weight in FP8, which has one scale for each block or a single one."""
    schemes = [_Scheme(type="float", strategy="tensor"), _Scheme(type="float", strategy="block", block_structure=block)]
    return _BlockScaledWeight(layer, schemes, scale_name).entry()


class _BlockScaledWeight:
    """One layer's weight. It finds the scheme that the layer's shapes fit, and checks every tensor against that."""

    def __init__(self, layer: QuantizedLayer, schemes: list[_Scheme], scale_name: str) -> None:
        self._layer = layer
        self._scale_name = scale_name
        self._is_packed = "weight_packed" in layer
        if self._is_packed:
            packed_shape = layer.require("weight_packed", PACKED_DTYPES, 2)
            outputs, inputs = self._read_unpacked_shape()
            schemes = [
                scheme for scheme in schemes if packed_shape == (outputs, ceil_div(inputs * scheme.num_bits, 32))
            ]
        else:
            outputs, inputs = layer.require("weight", (torch.int8, _FP8), 2)
        self._outputs = outputs
        self._inputs = inputs

        scale_shape = layer.require(scale_name, SCALE_DTYPES)
        self._grid = (1, 1) if prod(scale_shape) == 1 else scale_shape
        self._scheme = self._choose_scheme(schemes)
        self._block_height, self._block_width = self._scheme.block(outputs, inputs)

        self._has_groups = self._scheme.is_reordered or "weight_g_idx" in layer
        if self._has_groups and layer.require("weight_g_idx", INDEX_DTYPES) != (inputs,):
            raise layer.shape_error()
        self._has_zeros = not self._scheme.symmetric or "weight_zero_point" in layer
        self._are_zeros_packed = layer.dtype("weight_zero_point") in PACKED_DTYPES
        if self._has_zeros:
            self._check_zeros(scale_shape)

    def entry(self) -> StoredTensor:
        quantized = StoredQuantized(self._scheme.kind, self._read, is_reordered=self._has_groups)
        return StoredTensor.from_quantized(quantized, self._outputs, self._inputs)

    def _read_unpacked_shape(self) -> list[int]:
        layer = self._layer
        if layer.require("weight_shape", INDEX_DTYPES) != (2,) or layer.read("weight_shape").min() < 1:
            raise layer.shape_error()
        return layer.read("weight_shape").tolist()

    def _choose_scheme(self, schemes: list[_Scheme]) -> _Scheme:
        size = (self._outputs, self._inputs)
        is_fp8 = self._layer.dtype("weight") == _FP8
        of_this_type = [scheme for scheme in schemes if (scheme.kind == "fp8") == is_fp8]
        fitting = [scheme for scheme in of_this_type if scheme.scale_grid(*size) == self._grid]
        if len({scheme.block(*size) for scheme in fitting}) != 1:
            raise self._layer.shape_error()
        # Of several, take the one that demands the least of the layer's tensors.
        return max(fitting, key=lambda scheme: (scheme.num_bits, scheme.symmetric, not scheme.is_reordered))

    def _check_zeros(self, scale_shape: tuple[int, ...]) -> None:
        dtypes: tuple[torch.dtype, ...] = (torch.int8, *PACKED_DTYPES)
        if self._scheme.kind == "fp8":
            dtypes = (_FP8, *FLOAT_DTYPES)
        expected = scale_shape
        if self._are_zeros_packed:
            expected = (ceil_div(self._outputs * self._scheme.num_bits, 32), self._grid[-1])
        if self._layer.require("weight_zero_point", dtypes) != expected:
            raise self._layer.shape_error()

    def _read(self) -> QuantizedWeight:
        codes = self._read_codes()
        if self._scheme.num_bits == 4 and (codes.min() < -8 or codes.max() > 7):
            raise self._layer.error("has values beyond the 4 bits of its quantization_config")
        groups = self._read_groups()
        zeros = self._read_zeros()
        scales = self._for_each_output(self._layer.read(self._scale_name))
        return self._layer.make_weight(self._scheme.kind, codes.view(torch.int8), scales, groups, zeros)

    def _read_codes(self) -> Tensor:
        if self._is_packed:
            return unpack(self._layer.read("weight_packed"), self._scheme.num_bits, self._inputs)
        return self._layer.read("weight")

    def _read_groups(self) -> Tensor:
        if self._has_groups:
            return self._layer.read("weight_g_idx")
        return torch.arange(self._inputs) // self._block_width

    def _read_zeros(self) -> Tensor | None:
        if not self._has_zeros:
            return None
        zeros = self._layer.read("weight_zero_point")
        if self._scheme.kind == "fp8":
            if zeros.float().any():
                raise self._layer.error("has FP8 with zero points, which is not supported")
            return None
        if self._are_zeros_packed:
            return unpack(zeros.T, self._scheme.num_bits, self._outputs).T
        return self._for_each_output(zeros)

    def _for_each_output(self, values: Tensor) -> Tensor:
        """Expands a value for each block to [outputs, groups]."""
        return values.reshape(self._grid).repeat_interleave(self._block_height, dim=0)[: self._outputs]
