"""GPTQ and AWQ. Both store `qweight`, `qzeros` and `scales` as [inputs or their groups, outputs], in 32-bit words."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PositiveInt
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
from autodeploy.factories.tensor_index import Quantized, Stored
from autodeploy.quantization.quantized_weight import QuantizedWeight

GroupSize = Annotated[PositiveInt | None, BeforeValidator(lambda size: None if size == -1 else size)]  # None: a row.
_LOWER = BeforeValidator(lambda name: str(name).lower())
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class _Override(BaseModel):
    """For some of the layers."""

    bits: Literal[4, 8] | None = None
    group_size: GroupSize = None
    adapter: Unset = None


class _Packed(Format):
    bits: Literal[4, 8]
    group_size: GroupSize
    dynamic: dict[str, _Override | bool] | None = None
    pack_dtype: Literal["int32"] = "int32"
    is_marlin_format: Unset = None
    rotation: Unset = None
    adapter: Unset = None
    activation: Any = None

    def not_applied(self) -> Sequence[str]:
        return ["activations"] if self.activation else []

    def _settings(self) -> list[tuple[int, int | None]]:
        """The bits and the size of groups that a layer may have."""
        overrides = [x for x in (self.dynamic or {}).values() if isinstance(x, _Override)]
        return [
            (x.bits or self.bits, x.group_size if "group_size" in x.model_fields_set else self.group_size)
            for x in (_Override(), *overrides)
        ]


class Gptq(_Packed):
    """A word of `qweight` holds consecutive inputs, and a word of `qzeros` consecutive outputs."""

    desc_act: bool = False
    layout: Annotated[Literal["gptq", "gptq_v2"], _LOWER] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )

    def weight(self, layer: Layer) -> Stored:
        words = layer.take("qweight", WORDS, 2)
        (num_groups, outputs) = layer.take("scales", SCALES, 2)
        listed = layer.take("g_idx", INDICES, 1)[0] if self.desc_act or "g_idx" in layer else None
        for bits, size in self._settings():
            inputs = listed or words[0] * 32 // bits
            if (words, layer.take("qzeros", WORDS), num_groups) == (
                (count_blocks(inputs * bits, 32), outputs),
                (num_groups, count_blocks(outputs * bits, 32)),
                count_blocks(inputs, size or inputs),
            ):
                break
        else:
            raise layer.misfit()

        def read() -> QuantizedWeight:
            zeros = layer.read("qzeros")
            if self.layout == "gptq":  # Its writers take 1 off each field, so that a 0 borrows from the next one.
                zeros = zeros + _ONE_IN_EACH_FIELD[bits]
            groups = layer.read("g_idx") if listed else torch.arange(inputs) // (size or inputs)
            codes = unpacked(layer.read("qweight").T, bits, inputs)
            zeros = unpacked(zeros, bits, outputs).T
            return layer.coded(INTEGER_KINDS[bits], codes, layer.read("scales").T, groups, zeros)

        return Stored.of(Quantized(INTEGER_KINDS[bits], read, self.desc_act, is_of_product=True), outputs, inputs)


class Awq(_Packed):
    """A word holds eight outputs: the even ones, then the odd ones."""

    bits: Literal[4]
    desc_act: Unset = None
    layout: Annotated[Literal["gemm"], _LOWER] = Field(
        "gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format")
    )
    backend: Annotated[Unset, BeforeValidator(lambda name: name == "llm-awq" and name)] = None  # It packs otherwise.

    def weight(self, layer: Layer) -> Stored:
        if "scales" in layer and "qweight" not in layer and "qzeros" not in layer:
            raise layer.error("is an activation function that AWQ has scaled, which is not supported")
        (inputs, words), (num_groups, outputs) = layer.take("qweight", WORDS, 2), layer.take("scales", SCALES, 2)
        sizes = [size or inputs for bits, size in self._settings() if bits == 4]
        size = next((size for size in sizes if size * num_groups == inputs), 0)
        if not size or 8 * words != outputs or layer.take("qzeros", WORDS) != (num_groups, words):
            raise layer.misfit()

        def by_output(name: str) -> Tensor:
            return unpacked(layer.read(name), 4, outputs).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)

        def read() -> QuantizedWeight:
            groups = torch.arange(inputs) // size
            return layer.coded("int4", by_output("qweight"), layer.read("scales").T, groups, by_output("qzeros"))

        return Stored.of(Quantized("int4", read, is_of_product=True), outputs, inputs)
