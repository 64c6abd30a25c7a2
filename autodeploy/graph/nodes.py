"""Builders for the nodes that passes make again and again."""

from typing import Any

import torch

from autodeploy.plan import TOKENS, Node, rows


def to_rows(x: Node) -> Node:
    return Node("to_rows", (TOKENS, x.width), x.dtype, x=x, axis=x.shape.index(TOKENS))


def from_rows(x: Node, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Node:
    dtype = dtype or x.dtype
    return Node("from_rows", shape, dtype, x=x, shape=list(shape), dtype=dtype)


def in_place_of(node: Node, op: str, /, **args: Any) -> Node:
    """A canonical op, laid out as the ATen node that it replaces."""
    return from_rows(rows(op, node.width, **args), node.shape)


def columns(x: Node, start: int, stop: int) -> Node:
    if stop - start == x.width:
        return x
    if x.op == "columns":
        return columns(x["x"], x["start"] + start, x["start"] + stop)
    return Node("columns", (TOKENS, stop - start), x.dtype, x=x, start=start, stop=stop)


def reshape(x: Node, shape: tuple[int, ...]) -> Node:
    return Node("aten.reshape.default", shape, x.dtype, self=x, shape=list(shape))


def full(width: int, value: float) -> Node:
    return Node("aten.full.default", (width,), size=[width], fill_value=float(value), dtype=torch.float32)


def transposed(matrix: Node) -> Node:
    return Node("aten.t.default", matrix.shape[::-1], matrix.dtype, self=matrix)


def stacked(parts: list[Node]) -> Node:
    """Constants, joined along their first axis."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Node("aten.cat.default", shape, parts[0].dtype, tensors=parts, dim=0)


def sliced(x: Node, start: int, stop: int) -> Node:
    """A stretch of a constant's first axis."""
    return Node("aten.slice.Tensor", (stop - start, *x.shape[1:]), x.dtype, self=x, dim=0, start=start, end=stop)


def constant_row(value: Node | float, shape: tuple[int, ...]) -> Node:
    """What a number or a constant tensor adds up to for one token, when it is broadcast to `shape`."""
    one_token = tuple(1 if size == TOKENS else size for size in shape)
    width = torch.Size(one_token).numel()
    if not isinstance(value, Node):
        return full(width, value)
    if value.shape == (width,):
        return value
    return reshape(Node("aten.expand.default", one_token, value.dtype, self=value, size=list(one_token)), (width,))
