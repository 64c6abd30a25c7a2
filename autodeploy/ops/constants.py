"""Computes the nodes of a plan that never vary: weights as the passes rearranged them, and tables of positions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.errors import CheckpointError, DeploymentError
from autodeploy.ops.layout import ATEN_JOINS, ATEN_LAYOUTS
from autodeploy.ops.weight_slices import trace_weight_slices
from autodeploy.plan import Node, in_order, map_nodes, sized
from autodeploy.quantization.quantized_weight import QuantizedWeight, as_weight


@dataclass
class Constants:
    """Nothing is kept between calls, so loading a model holds about one layer's weight at a time."""

    tensors: Mapping[str, Tensor]
    # (name), or (name, (dim, start, stop)) for a weight that is not quantized.
    read_weight: Callable[..., Tensor | QuantizedWeight] = dict[str, Tensor]().__getitem__
    max_positions: int = 0
    kinds: Mapping[str, str] = field(default_factory=dict)  # `Plan.coded`

    def quantized(self, matrix: Node) -> QuantizedWeight | None:
        """The matrix of a product or a lookup, if it can stay quantized. Calling gives it in floats in any case."""
        cuts = trace_weight_slices(matrix, self.tensors) if self.kinds else None
        if not cuts or len(kinds := {self.kinds.get(cut.name) for cut in cuts}) > 1 or None in kinds:
            return None
        wholes = {name: self.read_weight(name) for name in dict.fromkeys(cut.name for cut in cuts)}
        parts = []
        for cut in cuts:
            if not isinstance(part := wholes[cut.name], QuantizedWeight) or part.transposed != cut.transposed:
                return None
            for dim, index in enumerate(cut.index):
                part = part if index.equal(torch.arange(part.shape[dim])) else part.select(dim, index)
            parts.append(part)
        self._check_result(matrix, (joined := QuantizedWeight.concat(parts)).shape)
        return joined

    def _weight(self, name: str, part: list[int] | None) -> Tensor:
        if not part or name not in self.kinds:
            return as_weight(self.read_weight(name, tuple(part)) if part else self.read_weight(name))
        return as_weight(self.read_weight(name)).narrow(part[0], part[1], part[2] - part[1])

    def __call__(self, root: Node) -> Tensor:
        """A weight that is only rearranged stays in its stored type. Arithmetic is done in the graph's type."""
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
        """Kernels go by the shape of the node."""
        if list(found) != (wanted := sized(node.shape, self.max_positions)):
            raise DeploymentError(f"the op {node.op} gives the shape {list(found)}, where the plan needs {wanted}")


def _check_shape(name: str, found: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(found) != tuple(wanted):
        raise CheckpointError(f"{name} has the shape {list(found)}, but the plan needs {list(wanted)}.")
