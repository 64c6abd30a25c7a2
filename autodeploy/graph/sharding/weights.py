"""Takes a part of a constant in such a way that only that part of the checkpoint is read."""

import torch
from torch import Tensor

from autodeploy.graph.nodes import constant, reshape
from autodeploy.plan import Node, Plan

_MOST_READS = 8  # Of one weight. A part with more stretches is picked from one read that spans them all.


class Parts:
    """Equal parts are one node, so that tied weights stay tied."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._known: dict[tuple[Node, int, tuple[range, ...]], Node] = {}

    def __call__(self, node: Node, dim: int, index: Tensor) -> Node:
        """What `index_select` gives."""
        dim %= len(node.shape)
        stretches = stretches_of(index)
        if stretches == (range(node.shape[dim]),):
            return node
        if (key := (node, dim, stretches)) not in self._known:
            shape = _resized(node, dim, len(index))
            self._known[key] = self._of_source(node, dim, index, shape) or self._of_value(node, dim, index, shape)
        return self._known[key]

    def _of_source(self, node: Node, dim: int, index: Tensor, shape: tuple[int, ...]) -> Node | None:
        """The node's op on a part of its input, if it only moves values."""
        source = node["self"]
        if node.op == "aten.transpose.int":
            first = node["dim0"] % len(shape)
            second = node["dim1"] % len(shape)
            part = self(source, {first: second, second: first}.get(dim, dim), index)
            return Node(node.op, shape, node.dtype, **node.args | {"self": part})
        if node.op == "aten.reshape.default" and source.shape:
            if source.shape == node.shape:
                return self(source, dim, index)
            if dim == 0 and source.shape[0] % node.shape[0] == 0:
                return reshape(self(source, 0, spread(index, source.shape[0] // node.shape[0])), shape)
        if node.op == "aten.index_select.default" and node["dim"] == dim and node["index"].op == "tensor":
            return self(source, dim, self.plan.tensors[node["index"]["name"]][index])
        return None

    def _of_value(self, node: Node, dim: int, index: Tensor, shape: tuple[int, ...]) -> Node:
        stretches = stretches_of(index)
        if len(stretches) == 1:
            return _stretch(node, dim, stretches[0])
        if node.op == "weight" and len(stretches) <= _MOST_READS:
            tensors = [_stretch(node, dim, stretch) for stretch in stretches]
            return Node("aten.cat.default", shape, node.dtype, tensors=tensors, dim=dim)
        span = range(int(index.min()), int(index.max()) + 1)
        picked = constant(self.plan, index - span.start)
        source = _stretch(node, dim, span)
        return Node("aten.index_select.default", shape, node.dtype, self=source, dim=dim, index=picked)


def spread(units: Tensor, size: int) -> Tensor:
    """The entries of these units, which have `size` each and lie side by side."""
    return (units.unsqueeze(1) * size + torch.arange(size)).flatten()


def stretches_of(index: Tensor) -> tuple[range, ...]:
    is_break = index.diff() != 1
    edge = torch.tensor([True])
    firsts = index[torch.cat([edge, is_break])]
    lasts = index[torch.cat([is_break, edge])]
    return tuple(map(range, firsts.tolist(), (lasts + 1).tolist()))


def _resized(node: Node, dim: int, size: int) -> tuple[int, ...]:
    return (*node.shape[:dim], size, *node.shape[dim + 1 :])


def _stretch(node: Node, dim: int, span: range) -> Node:
    shape = _resized(node, dim, len(span))
    if node.op == "weight":
        return Node("weight", shape, node.dtype, name=node["name"], part=[dim, span.start, span.stop])
    return Node("aten.slice.Tensor", shape, node.dtype, self=node, dim=dim, start=span.start, end=span.stop)
