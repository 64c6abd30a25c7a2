"""Traces the matrix of a matmul back to the checkpoint's weights, through the ops that only rearrange them.

Passes fuse and shard weights. What stands for a weight, such as its quantized codes or its LoRA matrices, can then be
sliced and joined in the same way, so no pass needs to know of either.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from autodeploy.plan import Node

MATMUL_OPS = ("linear", "gated_linear", "expert_linear")
_Index = tuple[Tensor, ...]  # The entries that are taken of each axis.


@dataclass(frozen=True, eq=False)
class WeightSlice:
    """Some outputs of a matrix, which all come from one checkpoint weight."""

    name: str
    index: tuple[Tensor, ...]  # The entries that are taken of each axis, as [..., outputs, inputs].
    transposed: bool  # The weight itself is [..., inputs, outputs].


def matrix_of(node: Node) -> Node | None:
    """The weight of a matmul or the table of an embedding. None for any other op."""
    if node.op in MATMUL_OPS:
        return node["weight"]
    if node.op == "embedding":
        return node["table"]
    return None


def trace_weight_slices(matrix: Node, tensors: Mapping[str, Tensor]) -> list[WeightSlice] | None:
    """Finds which parts of which checkpoint weights make up a matrix.

    Args:
        matrix: A constant node.
        tensors: The plan's own tensors, which hold the indices of any `index_select`.

    Returns:
        The slices in the order of the matrix's outputs, or None if it is made in any other way.
    """
    if len(matrix.shape) < 2 or min(matrix.shape) <= 0:
        return None
    return _trace(matrix, tuple(map(torch.arange, matrix.shape)), False, tensors)


def _trace(node: Node, index: _Index, transposed: bool, tensors: Mapping[str, Tensor]) -> list[WeightSlice] | None:
    """The slices behind some entries of a node.

    `index` is by the node's own axes. `transposed` says that the last two are swapped on the way to the matrix.
    """
    if node.op == "weight":
        if node["part"]:
            dim, start, _ = node["part"]
            index = _with_entries(index, dim, index[dim] + start)
        if transposed:
            index = _swapped(index)
        return [WeightSlice(node["name"], index, transposed)]
    if node.op == "aten.cat.default":
        return _trace_cat(node, index, transposed, tensors)

    source = node["self"]
    if not isinstance(source, Node) or len(source.shape) != len(index):
        return None
    if _swaps_last_axes(node):
        return _trace(source, _swapped(index), not transposed, tensors)
    if node.op in ("aten.reshape.default", "aten.expand.default") and source.shape == node.shape:
        return _trace(source, index, transposed, tensors)

    dim = (node["dim"] or 0) % len(index)
    if node.op == "aten.slice.Tensor":
        entries = torch.arange(source.shape[dim])[node["start"] : node["end"] : node["step"]]
    elif node.op == "aten.index_select.default" and node["index"].op == "tensor":
        entries = tensors[node["index"]["name"]].long()
    else:
        return None
    return _trace(source, _with_entries(index, dim, entries[index[dim]]), transposed, tensors)


def _trace_cat(node: Node, index: _Index, transposed: bool, tensors: Mapping[str, Tensor]) -> list[WeightSlice] | None:
    """`_trace` for a concatenation: each run of entries is traced into the part that holds it."""
    rank = len(index)
    dim = (node["dim"] or 0) % rank
    parts = node["tensors"]
    starts = torch.tensor([0, *(part.shape[dim] for part in parts)]).cumsum(0)
    owner_of_entry = torch.bucketize(index[dim], starts, right=True) - 1
    owners, counts = owner_of_entry.unique_consecutive(return_counts=True)
    slices: list[WeightSlice] = []
    for owner, entries in zip(owners.tolist(), index[dim].split(counts.tolist()), strict=True):
        found = _trace(parts[owner], _with_entries(index, dim, entries - starts[owner]), transposed, tensors)
        if not found:
            return None
        slices += found
    if transposed and dim >= rank - 2:
        dim = 2 * rank - 3 - dim  # The other of the last two axes.
    return _join(slices, dim)


def _with_entries(index: _Index, dim: int, entries: Tensor) -> _Index:
    return (*index[:dim], entries, *index[dim + 1 :])


def _swapped(index: _Index) -> _Index:
    return (*index[:-2], index[-1], index[-2])


def _swaps_last_axes(node: Node) -> bool:
    rank = len(node.shape)
    if node.op == "aten.transpose.int":
        return {node["dim0"] % rank, node["dim1"] % rank} == {rank - 2, rank - 1}
    if node.op == "aten.permute.default":
        return [dim % rank for dim in node["dims"]] == [*range(rank - 2), rank - 1, rank - 2]
    return node.op == "aten.t.default"


def _join(slices: list[WeightSlice], dim: int) -> list[WeightSlice] | None:
    """Joins slices that lie side by side along an axis. Unless it is that of the outputs, they must merge into one."""
    first = slices[0]
    if dim == len(first.index) - 2:
        return slices
    other_axes = [axis for axis in range(len(first.index)) if axis != dim]
    for other in slices:
        if other.name != first.name or other.transposed != first.transposed:
            return None
        if not all(other.index[axis].equal(first.index[axis]) for axis in other_axes):
            return None
    entries = torch.cat([other.index[dim] for other in slices])
    return [replace(first, index=_with_entries(first.index, dim, entries))]
