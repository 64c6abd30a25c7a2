"""Computes the nodes of a plan that never vary: weights as the passes rearranged them, and tables of positions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.ops.layout import ATEN_JOINS, ATEN_LAYOUTS
from autodeploy.plan import Node, in_order, map_nodes


@dataclass
class Constants:
    """Nothing is kept between calls, so loading a model holds about one layer's weight at a time."""

    tensors: Mapping[str, Tensor]
    read_weight: Callable[..., Tensor] = dict[str, Tensor]().__getitem__  # (name), or (name, (dim, start, stop))
    max_positions: int = 0

    def __call__(self, root: Node) -> Tensor:
        """A weight that is only rearranged stays in its stored type. Arithmetic is done in the graph's type."""
        values: dict[Node, Tensor] = {}
        order = in_order(root)
        last_use = {x: node for node in order for x in node.inputs}
        for node in order:
            if node.op == "weight" and node["part"]:
                values[node] = self.read_weight(node["name"], tuple(node["part"]))
            elif node.op == "weight":
                values[node] = self.read_weight(node["name"])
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
        return values[root]
