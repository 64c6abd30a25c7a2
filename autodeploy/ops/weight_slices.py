"""Follows the matrix of a product back to the checkpoint's weights, through the ops that only rearrange them.

What stands for a weight, such as its quantized codes or an adapter's two factors, can then be rearranged likewise.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from autodeploy.plan import Node

MATMUL_OPS = ("linear", "gated_linear", "expert_linear")


@dataclass(frozen=True, eq=False)
class WeightSlice:
    """Some outputs of a matrix, all from one weight."""

    name: str
    index: tuple[Tensor, ...]  # The entries that are taken of each axis, as [..., outputs, inputs].
    transposed: bool  # The weight itself is [..., inputs, outputs].


def matrix_of(node: Node) -> Node | None:
    return node["weight"] if node.op in MATMUL_OPS else node["table"] if node.op == "embedding" else None


def trace_weight_slices(matrix: Node, tensors: Mapping[str, Tensor]) -> list[WeightSlice] | None:
    """In the order of its outputs. None if it is made in any other way."""
    if len(matrix.shape) < 2 or min(matrix.shape) <= 0:
        return None
    return _follow(matrix, tuple(map(torch.arange, matrix.shape)), False, tensors)


def _follow(
    node: Node, index: tuple[Tensor, ...], transposed: bool, tensors: Mapping[str, Tensor]
) -> list[WeightSlice] | None:
    """`index` is by the node's own axes."""
    source = node["self"]
    rank = len(index)
    dim = node["part"][0] if node["part"] else (node["dim"] or 0) % rank

    def taking(entries: Tensor) -> tuple[Tensor, ...]:
        return (*index[:dim], entries, *index[dim + 1 :])

    if node.op == "weight":
        index = taking(index[dim] + node["part"][1]) if node["part"] else index
        return [WeightSlice(node["name"], _swapped(index) if transposed else index, transposed)]
    if node.op == "aten.cat.default":
        cuts: list[WeightSlice] = []
        starts = torch.tensor([0, *(part.shape[dim] for part in node["tensors"])]).cumsum(0)
        owners, counts = (torch.bucketize(index[dim], starts, right=True) - 1).unique_consecutive(return_counts=True)
        for owner, entries in zip(owners.tolist(), index[dim].split(counts.tolist()), strict=True):
            if not (own := _follow(node["tensors"][owner], taking(entries - starts[owner]), transposed, tensors)):
                return None
            cuts += own
        return _along(cuts, 2 * rank - 3 - dim if transposed and dim >= rank - 2 else dim)
    if not isinstance(source, Node) or len(source.shape) != rank:
        return None
    if _swaps_last_axes(node):
        return _follow(source, _swapped(index), not transposed, tensors)
    if node.op == "aten.slice.Tensor":
        entries = torch.arange(source.shape[dim])[node["start"] : node["end"] : node["step"]]
        return _follow(source, taking(entries[index[dim]]), transposed, tensors)
    if node.op == "aten.index_select.default" and node["index"].op == "tensor":
        return _follow(source, taking(tensors[node["index"]["name"]].long()[index[dim]]), transposed, tensors)
    if node.op in ("aten.reshape.default", "aten.expand.default") and source.shape == node.shape:
        return _follow(source, index, transposed, tensors)
    return None


def _swapped(index: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (*index[:-2], index[-1], index[-2])


def _swaps_last_axes(node: Node) -> bool:
    rank = len(node.shape)
    if node.op == "aten.transpose.int":
        return {node["dim0"] % rank, node["dim1"] % rank} == {rank - 2, rank - 1}
    if node.op == "aten.permute.default":
        return [dim % rank for dim in node["dims"]] == [*range(rank - 2), rank - 1, rank - 2]
    return node.op == "aten.t.default"


def _along(cuts: list[WeightSlice], dim: int) -> list[WeightSlice] | None:
    """Cuts that lie side by side along an axis. Unless it is that of the outputs, they must make up one."""
    first = cuts[0]
    if dim == len(first.index) - 2:
        return cuts
    for cut in cuts:
        others_agree = all(
            a.equal(b) for axis, (a, b) in enumerate(zip(cut.index, first.index, strict=True)) if axis != dim
        )
        if not others_agree or (cut.name, cut.transposed) != (first.name, first.transposed):
            return None
    entries = torch.cat([cut.index[dim] for cut in cuts])
    return [replace(first, index=(*first.index[:dim], entries, *first.index[dim + 1 :]))]
