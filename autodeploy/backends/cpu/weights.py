"""Loads a plan's constants into the layouts that the CPU kernels read."""

import hashlib
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Fields, Library
from autodeploy.backends.cpu.memory import Arena, in_panels, pack_floats, pack_int16
from autodeploy.backends.cpu.quantized_panels import pack_quantized
from autodeploy.backends.program import aligned
from autodeploy.core.packed_matrix import PackedMatrix
from autodeploy.core.values import Values
from autodeploy.ops.constants import Constants
from autodeploy.plan import Node, in_order, map_nodes
from autodeploy.quantization.quantized_weight import QuantizedWeight

FLOAT_TYPES = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}
# How the kernels read a constant.
Use = Literal["panels", "gated", "table", "floats", "integers", "bias", "gated bias"]
USES: tuple[Use, ...] = get_args(Use)
_MATRIX_USES = ("panels", "gated", "table")


class CpuWeights:
    """Owns the memory of the weights that the kernels read.

    The methods that load a matrix return the fields of a `Panels` of program.h.
    """

    def __init__(self, library: Library, constants: Constants, use_int16: bool) -> None:
        """With `use_int16`, bfloat16 matrices are held as the PACKED type wherever that is smaller."""
        self.arena = Arena()
        self.matrices: dict[str, PackedMatrix] = {}  # Those that depend on the weights alone, by `constant_key`.
        self.other_constants: dict[str, PackedMatrix] = {}  # Vectors, and tables of positions, whose size varies.
        self.has_int16 = False  # Whether any matrix is held so.
        self.mapped_bytes = 0  # Of the matrices that came packed, and so are not in the arena.
        self._library = library
        self._constants = constants
        self.use_int16 = use_int16
        self._fields: dict[tuple[Node, str], Fields] = {}

    def vector(self, node: Node | None, dtype: torch.dtype = torch.float32) -> Any:
        """Loads a constant as a plain array, and returns its pointer. None gives a null pointer."""
        if node is None:
            return self._library.pointer(None)
        return self._load(node, "integers" if dtype == torch.int32 else "floats")["data"]

    def bias(self, node: Node, gated: bool) -> Any:
        """Loads a matmul's bias in the order of its panels' columns, and returns its pointer."""
        return self._load(node, "gated bias" if gated else "bias")["data"]

    def panels(self, weight: Node, gated: bool) -> Fields:
        """Loads a matmul's weight. One that several ops use is held once."""
        return self._load(weight, "gated" if gated else "panels")

    def embedding_table(self, table: Node) -> Fields:
        """Loads a table that no matmul uses. In floats it stays row-major."""
        return self._load(table, "table")

    def _load(self, node: Node, use: Use) -> Fields:
        if (node, use) in self._fields:
            return self._fields[node, use]
        key = constant_key(digest_of(node), use)
        is_matrix = use in _MATRIX_USES and all(x.op != "all_positions" for x in in_order(node))
        held = self.matrices if is_matrix else self.other_constants
        if key in held:  # Another node computes the same.
            matrix = held[key]
        elif key in self._constants.packed:
            matrix = self._constants.packed[key]
            self.mapped_bytes += matrix.nbytes
        else:
            matrix = self.lay_out(node, use)
        held[key] = matrix
        self.has_int16 |= matrix.sizes.get("type") == self._library.c.PACKED
        pointers = {name: self._library.pointer(array) for name, array in matrix.arrays.items()}
        self._fields[node, use] = matrix.sizes | pointers
        return self._fields[node, use]

    def lay_out(self, node: Node, use: Use) -> PackedMatrix:
        """Computes a constant, and puts it into the arena as the kernels read it."""
        if use in _MATRIX_USES:
            return self._pack(node, use)
        vector = self._constants(node)
        if use in ("bias", "gated bias"):
            vector = in_panels(vector.unsqueeze(-1), self._library.panel_width, gated=use == "gated bias")
        return PackedMatrix({}, {"data": self.arena.copy(vector, torch.int32 if use == "integers" else torch.float32)})

    def _pack(self, node: Node, use: Use) -> PackedMatrix:
        quantized = self._constants.quantized(node)
        if quantized is not None:
            return self._quantized_panels(quantized, use == "gated")
        if use != "table":
            return self._float_panels(node, use == "gated")
        data = self.arena.copy(self.read_floats(node))
        return self._float_matrix(data, *data.shape)

    def read_floats(self, node: Node) -> Tensor:
        """A constant in its stored type if the kernels read that type, and otherwise in float32."""
        tensor = self._constants(node)
        return tensor if tensor.dtype in FLOAT_TYPES else tensor.float()

    def _float_matrix(self, data: Tensor, count: int, depth: int) -> PackedMatrix:
        sizes = {"type": self._library.enum(FLOAT_TYPES[data.dtype]), "count": count, "depth": depth, "inputs": depth}
        return PackedMatrix(sizes, {"data": data})

    def _float_panels(self, weight: Node, gated: bool) -> PackedMatrix:
        library = self._library
        matrix = self.read_floats(weight)
        inputs = weight.shape[-1]
        padded_inputs = aligned(inputs, library.c.PACKED_BLOCK)
        is_smaller = 12 * padded_inputs + 32 < 16 * inputs  # In bits, with the padding and the scale.
        if not (self.use_int16 and matrix.dtype == torch.bfloat16 and is_smaller):
            data = pack_floats(self.arena, matrix, library.panel_width, gated)
            return self._float_matrix(data, data.shape[-4] * library.panel_width, inputs)
        data = pack_int16(self.arena, matrix, library, gated)
        sizes = {
            "type": library.c.PACKED,
            "count": data.shape[-2] * library.panel_width,
            "depth": padded_inputs,
            "inputs": inputs,
        }
        return PackedMatrix(sizes, {"data": data})

    def _quantized_panels(self, quantized: QuantizedWeight, gated: bool) -> PackedMatrix:
        library = self._library
        blocks, order = quantized.in_blocks()
        data, scale_type = pack_quantized(self.arena, blocks, library, gated)
        sizes = {
            "type": library.enum("FLOAT8" if quantized.kind == "fp8" else quantized.kind),
            "count": data.shape[-3] * library.panel_width,
            "depth": blocks.shape[-1],
            "inputs": quantized.shape[-1],
            "group": blocks.shape[-1] // data.shape[-2],
            "scale_type": library.enum(FLOAT_TYPES[scale_type]),
            "terms": int(quantized.kind != "fp8"),
            "has_zeros": int(blocks.zeros is not None),
        }
        arrays: dict[str, Values] = {"data": data}
        if order is not None:
            arrays["order"] = self.arena.copy(order, torch.int32)
        if blocks.input_scales is not None:
            arrays["input_scales"] = self.arena.copy(blocks.input_scales, torch.float32)
        return PackedMatrix(sizes, arrays)


def constant_key(digest: str, use: Use) -> str:
    """Names one layout of the constant that has this digest."""
    return f"{use} {digest}"


def digest_of(constant: Node) -> str:
    """Names a constant by how it is computed from the weights. That is the same in every start."""
    nodes = in_order(constant)
    steps = [(node.op, node.shape, map_nodes(node.args, nodes.index)) for node in nodes]
    return hashlib.sha256(repr(steps).encode()).hexdigest()[:32]
