"""GPTQ and AWQ. Both store `qweight`, `qzeros` and `scales` as [inputs or groups, outputs], packed into int32."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, PositiveInt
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
from autodeploy.factories.tensor_index import StoredQuantized, StoredTensor
from autodeploy.quantization.quantized_weight import QuantizedWeight

# None, which a config writes as -1, means one group for each row.
GroupSize = Annotated[PositiveInt | None, BeforeValidator(lambda size: None if size == -1 else size)]
_LOWER = BeforeValidator(lambda name: str(name).lower())
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class _Override(BaseModel):
    """An entry of `dynamic`: other settings for some of the layers."""

    bits: Literal[4, 8] | None = None
    group_size: GroupSize = None
    adapter: Unset = None


class _Packed(QuantFormat):
    """The fields that GPTQ and AWQ share."""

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
        """Returns each pair of bits and group size that a layer may have."""
        settings: list[tuple[int, int | None]] = [(self.bits, self.group_size)]
        for override in (self.dynamic or {}).values():
            if isinstance(override, _Override):
                group_size = override.group_size if "group_size" in override.model_fields_set else self.group_size
                settings.append((override.bits or self.bits, group_size))
        return settings


class Gptq(_Packed):
    """The GPTQ format. An int32 of `qweight` holds consecutive inputs, and one of `qzeros` consecutive outputs."""

    desc_act: bool = False
    layout: Annotated[Literal["gptq", "gptq_v2"], _LOWER] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )

    def weight(self, layer: QuantizedLayer) -> StoredTensor:
        weight_shape = layer.require("qweight", PACKED_DTYPES, 2)
        num_groups, outputs = layer.require("scales", SCALE_DTYPES, 2)
        num_indices = None
        if self.desc_act or "g_idx" in layer:
            (num_indices,) = layer.require("g_idx", INDEX_DTYPES, 1)
        zeros_shape = layer.require("qzeros", PACKED_DTYPES)

        # The layer has the first settings that its shapes fit.
        for bits, stated_size in self._settings():
            inputs = num_indices or weight_shape[0] * 32 // bits
            group_size = stated_size or inputs
            if (
                weight_shape == (ceil_div(inputs * bits, 32), outputs)
                and zeros_shape == (num_groups, ceil_div(outputs * bits, 32))
                and num_groups == ceil_div(inputs, group_size)
            ):
                break
        else:
            raise layer.shape_error()

        def read() -> QuantizedWeight:
            zeros = layer.read("qzeros")
            if self.layout == "gptq":  # Its writers subtract 1 from each field, so that a 0 borrows from the next one.
                zeros = zeros + _ONE_IN_EACH_FIELD[bits]
            zeros = unpack(zeros, bits, outputs).T
            groups = layer.read("g_idx") if num_indices else torch.arange(inputs) // group_size
            codes = unpack(layer.read("qweight").T, bits, inputs)
            return layer.make_weight(INTEGER_TYPES[bits], codes, layer.read("scales").T, groups, zeros)

        quantized = StoredQuantized(INTEGER_TYPES[bits], read, is_reordered=self.desc_act, has_linear_layout=True)
        return StoredTensor.from_quantized(quantized, outputs, inputs)


class Awq(_Packed):
    """The AWQ format. An int32 holds eight outputs: the even ones, then the odd ones."""

    bits: Literal[4]
    desc_act: Unset = None
    layout: Annotated[Literal["gemm"], _LOWER] = Field(
        "gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format")
    )
    # Any backend but llm-awq, which packs differently.
    backend: Annotated[Unset, BeforeValidator(lambda name: name if name == "llm-awq" else None)] = None

    def weight(self, layer: QuantizedLayer) -> StoredTensor:
        if "scales" in layer and "qweight" not in layer and "qzeros" not in layer:
            raise layer.error("is an activation function that AWQ has scaled, which is not supported")
        inputs, packed_outputs = layer.require("qweight", PACKED_DTYPES, 2)
        num_groups, outputs = layer.require("scales", SCALE_DTYPES, 2)
        allowed_sizes = [size or inputs for bits, size in self._settings() if bits == 4]
        group_size, remainder = divmod(inputs, num_groups)
        if remainder or group_size not in allowed_sizes or 8 * packed_outputs != outputs:
            raise layer.shape_error()
        if layer.require("qzeros", PACKED_DTYPES) != (num_groups, packed_outputs):
            raise layer.shape_error()

        def read_by_output(name: str) -> Tensor:
            """Unpacks a tensor to [outputs, inputs or groups], with the outputs in their natural order."""
            values = unpack(layer.read(name), 4, outputs).unflatten(1, (-1, 2, 4))
            return values.permute(1, 3, 2, 0).flatten(0, 2)

        def read() -> QuantizedWeight:
            codes = read_by_output("qweight")
            groups = torch.arange(inputs) // group_size
            return layer.make_weight("int4", codes, layer.read("scales").T, groups, read_by_output("qzeros"))

        return StoredTensor.from_quantized(StoredQuantized("int4", read, has_linear_layout=True), outputs, inputs)
