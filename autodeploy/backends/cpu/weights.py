"""Loads a plan's constants into the layouts that the CPU kernels read."""

from typing import Any

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Fields, Library
from autodeploy.backends.cpu.memory import Arena, in_panels, pack_floats, pack_int16, pack_quantized
from autodeploy.backends.program import aligned
from autodeploy.ops.constants import Constants
from autodeploy.plan import Node

_FLOAT_TYPES = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}
_QUANT_TYPES = {"int8": "INT8", "int4": "INT4", "fp8": "FLOAT8"}


class CpuWeights:
    """Owns the memory of the weights that the kernels read.

    The methods that load a matrix return the fields of a `Panels` of program.h.
    """

    def __init__(self, library: Library, constants: Constants, use_int16: bool) -> None:
        """With `use_int16`, bfloat16 matrices are held as the PACKED type wherever that is smaller."""
        self.arena = Arena()
        self.has_int16 = False  # Whether any matrix is held so.
        self._library = library
        self._constants = constants
        self._use_int16 = use_int16
        self._panels: dict[tuple[Node, bool], Fields] = {}

    def vector(self, node: Node | None, dtype: torch.dtype = torch.float32) -> Any:
        """Loads a constant as a plain array, and returns its pointer. None gives a null pointer."""
        if node is None:
            return self._library.pointer(None)
        return self._hold(self._constants(node), dtype)

    def bias(self, node: Node, gated: bool) -> Any:
        """Loads a matmul's bias in the order of its panels' columns, and returns its pointer."""
        bias = in_panels(self._constants(node).unsqueeze(-1), self._library.panel_width, gated)
        return self._hold(bias, torch.float32)

    def panels(self, weight: Node, gated: bool) -> Fields:
        """Loads a matmul's weight. One that several ops use is held once."""
        key = (weight, gated)
        if key not in self._panels:
            fields = self._quantized_panels(weight, gated)
            if fields is None:
                fields = self._float_panels(weight, gated)
            self._panels[key] = fields
        return self._panels[key]

    def embedding_table(self, table: Node) -> Fields:
        """Loads a table that no matmul uses. In floats it stays row-major."""
        fields = self._quantized_panels(table, gated=False)
        if fields is not None:
            return fields
        data = self.arena.copy(self._read_floats(table))
        return self._float_fields(data, *data.shape)

    def _hold(self, tensor: Tensor, dtype: torch.dtype) -> Any:
        return self._library.pointer(self.arena.copy(tensor, dtype))

    def _read_floats(self, node: Node) -> Tensor:
        """A constant in its stored type if the kernels read that type, and otherwise in float32."""
        tensor = self._constants(node)
        return tensor if tensor.dtype in _FLOAT_TYPES else tensor.float()

    def _float_fields(self, data: Tensor, count: int, depth: int) -> Fields:
        return {
            "data": self._library.pointer(data),
            "type": self._library.enum(_FLOAT_TYPES[data.dtype]),
            "count": count,
            "depth": depth,
            "inputs": depth,
        }

    def _float_panels(self, weight: Node, gated: bool) -> Fields:
        library = self._library
        matrix = self._read_floats(weight)
        inputs = weight.shape[-1]
        padded_inputs = aligned(inputs, library.c.PACKED_BLOCK)
        is_smaller = 12 * padded_inputs + 32 < 16 * inputs  # In bits, with the padding and the scale.
        if not (self._use_int16 and matrix.dtype == torch.bfloat16 and is_smaller):
            data = pack_floats(self.arena, matrix, library.panel_width, gated)
            return self._float_fields(data, data.shape[-4] * library.panel_width, inputs)
        data = pack_int16(self.arena, matrix, library, gated)
        self.has_int16 = True
        return {
            "data": library.pointer(data),
            "type": library.c.PACKED,
            "count": data.shape[-2] * library.panel_width,
            "depth": padded_inputs,
            "inputs": inputs,
        }

    def _quantized_panels(self, weight: Node, gated: bool) -> Fields | None:
        """None if the matrix is not quantized, or cannot stay so."""
        library = self._library
        quantized = self._constants.quantized(weight)
        if quantized is None:
            return None
        blocks, order = quantized.in_blocks()
        data, scale_type = pack_quantized(self.arena, blocks, library.panel_width, gated)
        fields = {
            "data": library.pointer(data),
            "type": library.enum(_QUANT_TYPES[quantized.kind]),
            "count": data.shape[-3] * library.panel_width,
            "depth": blocks.shape[-1],
            "inputs": weight.shape[-1],
            "group": blocks.group_size,
            "scale_type": library.enum(_FLOAT_TYPES[scale_type]),
            "terms": int(quantized.kind != "fp8"),
            "has_zeros": blocks.zeros is not None,
        }
        if order is not None:
            fields["order"] = self._hold(order, torch.int32)
        return fields
