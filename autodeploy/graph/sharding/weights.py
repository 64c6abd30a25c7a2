"""Shards constants in such a way that a rank reads only its own part of the checkpoint."""

import torch
from torch import Tensor

from autodeploy.graph.nodes import constant, reshape
from autodeploy.plan import Node, Plan

_MAX_READS = 8  # Of one weight. A shard with more ranges is picked from one read that spans them all.


class WeightSharder:
    """Makes nodes for shards of constants. Equal shards are one node, so that tied weights stay tied."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._shards: dict[tuple[Node, int, tuple[range, ...]], Node] = {}

    def select(self, node: Node, dim: int, index: Tensor) -> Node:
        """Returns a node with the value of `index_select(node, dim, index)`."""
        dim %= len(node.shape)
        ranges = as_ranges(index)
        if ranges == (range(node.shape[dim]),):
            return node
        key = (node, dim, ranges)
        if key not in self._shards:
            shard = self._select_from_input(node, dim, index)
            if shard is None:
                shard = self._select_from_result(node, dim, index)
            self._shards[key] = shard
        return self._shards[key]

    def _select_from_input(self, node: Node, dim: int, index: Tensor) -> Node | None:
        """Applies the node's op to a shard of its input, if the op only moves values."""
        shape = _resized(node, dim, len(index))
        source = node["self"]
        if node.op == "aten.transpose.int":
            first = node["dim0"] % len(shape)
            second = node["dim1"] % len(shape)
            source_dim = {first: second, second: first}.get(dim, dim)
            shard = self.select(source, source_dim, index)
            return Node(node.op, shape, node.dtype, **node.args | {"self": shard})
        if node.op == "aten.reshape.default" and source.shape:
            if source.shape == node.shape:
                return self.select(source, dim, index)
            if dim == 0 and source.shape[0] % node.shape[0] == 0:
                source_index = columns_of(index, source.shape[0] // node.shape[0])
                return reshape(self.select(source, 0, source_index), shape)
        if node.op == "aten.index_select.default" and node["dim"] == dim and node["index"].op == "tensor":
            return self.select(source, dim, self.plan.tensors[node["index"]["name"]][index])
        return None

    def _select_from_result(self, node: Node, dim: int, index: Tensor) -> Node:
        shape = _resized(node, dim, len(index))
        ranges = as_ranges(index)
        if len(ranges) == 1:
            return _slice(node, dim, ranges[0])
        if node.op == "weight" and len(ranges) <= _MAX_READS:
            slices = [_slice(node, dim, span) for span in ranges]
            return Node("aten.cat.default", shape, node.dtype, tensors=slices, dim=dim)
        span = range(int(index.min()), int(index.max()) + 1)
        index_in_span = constant(self.plan, index - span.start)
        source = _slice(node, dim, span)
        return Node("aten.index_select.default", shape, node.dtype, self=source, dim=dim, index=index_in_span)


def columns_of(units: Tensor, size: int) -> Tensor:
    """Returns the columns of these units, such as heads, which have `size` columns each and lie side by side."""
    return (units.unsqueeze(1) * size + torch.arange(size)).flatten()


def as_ranges(index: Tensor) -> tuple[range, ...]:
    """Returns an index as runs of consecutive numbers, which can be hashed."""
    is_break = index.diff() != 1
    edge = torch.tensor([True])
    firsts = index[torch.cat([edge, is_break])]
    lasts = index[torch.cat([is_break, edge])]
    return tuple(map(range, firsts.tolist(), (lasts + 1).tolist()))


def _resized(node: Node, dim: int, size: int) -> tuple[int, ...]:
    return (*node.shape[:dim], size, *node.shape[dim + 1 :])


def _slice(node: Node, dim: int, span: range) -> Node:
    shape = _resized(node, dim, len(span))
    if node.op == "weight":
        return Node("weight", shape, node.dtype, name=node["name"], part=[dim, span.start, span.stop])
    return Node("aten.slice.Tensor", shape, node.dtype, self=node, dim=dim, start=span.start, end=span.stop)
