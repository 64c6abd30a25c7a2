"""Computes the nodes of a plan that never vary: weights as the passes rearranged them, and tables of positions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.errors import CheckpointError, DeploymentError
from autodeploy.ops.layout import ATEN_JOINS, ATEN_LAYOUTS
from autodeploy.ops.weight_slices import trace_weight_slices
from autodeploy.plan import Node, in_order, map_nodes, sized
from autodeploy.quantization.quantized_weight import QuantizedWeight, as_weight
from autodeploy.utils import progress


@dataclass
class Constants:
    """Evaluates a plan's constant nodes on demand.

    Nothing is kept between calls, so loading a model holds about one layer's weight at a time.
    """

    tensors: Mapping[str, Tensor]
    # Is called as (name), or as (name, (dim, start, stop)) for a slice of a weight that is not quantized.
    read_weight: Callable[..., Tensor | QuantizedWeight] = dict[str, Tensor]().__getitem__
    max_positions: int = 0
    quant_types: Mapping[str, str] = field(default_factory=dict)  # For each quantized weight, as in `Plan.coded`.
    # The `Program.packed_matrices` of an earlier start, or the `shared_weights` of another program on the device.
    packed: Mapping[str, Any] = field(default_factory=dict)

    def _read(self, *where: object) -> Tensor | QuantizedWeight:
        weight = self.read_weight(*where)
        progress.count_read_bytes(weight.nbytes)
        return weight

    def quantized(self, matrix: Node) -> QuantizedWeight | None:
        """The matrix of a matmul or an embedding in quantized form, or None if it cannot stay quantized.

        `self(matrix)` gives the same matrix in floats, in either case.
        """
        if not self.quant_types:
            return None
        slices = trace_weight_slices(matrix, self.tensors)
        if not slices:
            return None
        quant_types = {self.quant_types.get(weight_slice.name) for weight_slice in slices}
        if len(quant_types) > 1 or None in quant_types:
            return None
        names = dict.fromkeys(weight_slice.name for weight_slice in slices)
        weights = {name: self._read(name) for name in names}
        parts = []
        for weight_slice in slices:
            part = weights[weight_slice.name]
            if not isinstance(part, QuantizedWeight) or part.transposed != weight_slice.transposed:
                return None
            for dim, index in enumerate(weight_slice.index):
                if not index.equal(torch.arange(part.shape[dim])):
                    part = part.select(dim, index)
            parts.append(part)
        if not all(part.has_input_scales_of(parts[0]) for part in parts):
            return None
        result = QuantizedWeight.concat(parts)
        self._check_result(matrix, result.shape)
        return result

    def _weight(self, name: str, part: list[int] | None) -> Tensor:
        """A weight in floats, or the slice (dim, start, stop) of it."""
        if not part:
            return as_weight(self._read(name))
        if name not in self.quant_types:
            return as_weight(self._read(name, tuple(part)))
        dim, start, stop = part
        return as_weight(self._read(name)).narrow(dim, start, stop - start)

    def __call__(self, root: Node) -> Tensor:
        """Computes a constant node.

        A weight that is only rearranged stays in its stored type. Arithmetic is done in the graph's type.
        """
        values: dict[Node, Tensor] = {}
        order = in_order(root)
        last_use = {x: node for node in order for x in node.inputs}
        for node in order:
            if node.op == "weight":
                values[node] = self._weight(node["name"], node["part"])
                _check_shape(node["name"], values[node].shape, node.shape)
            elif node.op == "tensor":
                values[node] = self.tensors[node["name"]]
            elif node.op == "all_positions":
                values[node] = torch.arange(self.max_positions).unsqueeze(1)
            elif node.op in ATEN_LAYOUTS | ATEN_JOINS or node.op == "aten.index_select.default":
                values[node] = ops.run(node, map_nodes(node.args, values.__getitem__))
            else:
                values[node] = ops.run(node, map_nodes(node.args, lambda x: values[x].to(x.dtype)))
            for ended in {x for x in node.inputs if last_use[x] is node}:
                del values[ended]
        self._check_result(root, values[root].shape)
        return values[root]

    def _check_result(self, node: Node, found: Sequence[int]) -> None:
        """Checks that a value has the shape of its node, which is what the kernels rely on."""
        wanted = sized(node.shape, self.max_positions)
        if list(found) != wanted:
            raise DeploymentError(f"the op {node.op} gives the shape {list(found)}, where the plan needs {wanted}")


def _check_shape(name: str, found: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(found) != tuple(wanted):
        raise CheckpointError(f"{name} has the shape {list(found)}, but the plan needs {list(wanted)}.")
