"""compressed-tensors, and the `fp8` format of transformers. Both store a scale for each block of [outputs, inputs]."""

from collections.abc import Sequence
from math import prod
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, BeforeValidator, PositiveInt, model_validator
from torch import Tensor

from autodeploy.factories.formats.layer import (
    INDICES,
    INTEGER_KINDS,
    SCALES,
    WORDS,
    Format,
    Layer,
    Unset,
    count_blocks,
    unpacked,
)
from autodeploy.factories.tensor_index import FLOATS, Quantized, Stored
from autodeploy.quantization.quantized_weight import Kind, QuantizedWeight

Layout = Literal["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"]
Block = tuple[PositiveInt, PositiveInt]
_FP8 = torch.float8_e4m3fn


class _Scheme(BaseModel):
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
        return "fp8" if self.type == "float" else INTEGER_KINDS[self.num_bits]

    @property
    def is_reordered(self) -> bool:
        return self.actorder in ("group", "dynamic", True)

    def block(self, outputs: int, inputs: int) -> tuple[int, int]:
        """The outputs and inputs that share a scale."""
        blocks: dict[str, Any] = {"tensor": (outputs, inputs), "channel": (1, inputs), "group": (1, self.group_size)}
        blocks["block"] = self.block_structure
        height, width = blocks[self.strategy]
        return min(height, outputs), min(width, inputs)


class _Group(BaseModel):
    format: Layout | None = None
    weights: _Scheme | None = None
    input_activations: Any = None
    output_activations: Any = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"  # Zeros that are stored like other values need nothing.


class CompressedTensors(Format):
    format: Literal[Layout, "mixed-precision"]
    sparsity_config: _Sparsity | None = None
    moe_sparsity_config: Unset = None
    transform_config: Unset = None
    config_groups: dict[str, _Group]
    kv_cache_scheme: Any = None

    def not_applied(self) -> Sequence[str]:
        has_activations = any(x.input_activations or x.output_activations for x in self.config_groups.values())
        return ["activations"] * has_activations + ["the KV cache"] * bool(self.kv_cache_scheme)

    def weight(self, layer: Layer) -> Stored:
        return _weight(layer, [group.weights for group in self.config_groups.values() if group.weights], "weight_scale")


class Fp8(Format):
    weight_block_size: Block | None = None
    expert_dtype: Annotated[Literal["fp8"], BeforeValidator(lambda name: name or "fp8")] = "fp8"

    def not_applied(self) -> Sequence[str]:
        return ["activations"]

    def weight(self, layer: Layer) -> Stored:
        block = self.weight_block_size
        scheme = _Scheme(type="float", strategy="block" if block else "tensor", block_structure=block)
        # In spite of its name, `weight_scale_inv` multiplies the codes too.
        return _weight(layer, [scheme], "weight_scale" if "weight_scale" in layer else "weight_scale_inv")


def _weight(layer: Layer, schemes: list[_Scheme], scale: str) -> Stored:
    """A layer has the scheme that its shapes fit."""
    if is_packed := "weight_packed" in layer:
        words = layer.take("weight_packed", WORDS, 2)
        listed = layer.take("weight_shape", INDICES)
        if listed != (2,) or layer.read("weight_shape").min() < 1:
            raise layer.misfit()
        outputs, inputs = layer.read("weight_shape").tolist()
        schemes = [x for x in schemes if words == (outputs, count_blocks(inputs * x.num_bits, 32))]
    else:
        outputs, inputs = layer.take("weight", (torch.int8, _FP8), 2)
    scales = layer.take(scale, SCALES)
    grid = (1, 1) if prod(scales) == 1 else scales
    schemes = [
        x
        for x in schemes
        if (x.kind == "fp8") == (layer.dtype("weight") == _FP8)
        and grid == tuple(map(count_blocks, (outputs, inputs), x.block(outputs, inputs)))
    ]
    if len({x.block(outputs, inputs) for x in schemes}) != 1:
        raise layer.misfit()
    scheme = max(schemes, key=lambda x: (x.num_bits, x.symmetric, not x.is_reordered))  # It asks the least.
    (height, width), bits = scheme.block(outputs, inputs), scheme.num_bits

    has_groups = scheme.is_reordered or "weight_g_idx" in layer
    if has_groups and layer.take("weight_g_idx", INDICES) != (inputs,):
        raise layer.misfit()
    if has_zeros := not scheme.symmetric or "weight_zero_point" in layer:
        zeros = layer.take("weight_zero_point", (_FP8, *FLOATS) if scheme.kind == "fp8" else (torch.int8, *WORDS))
        has_words = layer.dtype("weight_zero_point") in WORDS
        if zeros != ((count_blocks(outputs * bits, 32), grid[-1]) if has_words else scales):
            raise layer.misfit()

    def by_output(values: Tensor) -> Tensor:
        return values.reshape(grid).repeat_interleave(height, dim=0)[:outputs]

    def read_zeros() -> Tensor | None:
        zeros = layer.read("weight_zero_point")
        if scheme.kind != "fp8":
            return unpacked(zeros.T, bits, outputs).T if has_words else by_output(zeros)
        if zeros.float().any():
            raise layer.error("has FP8 with zero points, which is not supported")
        return None

    def read() -> QuantizedWeight:
        codes = unpacked(layer.read("weight_packed"), bits, inputs) if is_packed else layer.read("weight")
        if bits == 4 and (codes.min() < -8 or codes.max() > 7):
            raise layer.error("has values beyond the 4 bits of its quantization_config")
        groups = layer.read("weight_g_idx") if has_groups else torch.arange(inputs) // width
        zeros = read_zeros() if has_zeros else None
        return layer.coded(scheme.kind, codes.view(torch.int8), by_output(layer.read(scale)), groups, zeros)

    return Stored.of(Quantized(scheme.kind, read, has_groups), outputs, inputs)
