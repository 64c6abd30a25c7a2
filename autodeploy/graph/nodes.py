"""Builders for the nodes that passes often make, and tests of what a node holds.

ATen nodes have the shapes of the model's own code. Canonical nodes are in row layout: a matrix with one row per token.
"""

import hashlib
import math
from typing import Any, TypeGuard

import torch
from torch import Tensor

from autodeploy.errors import DeploymentError
from autodeploy.plan import TOKENS, Node, Plan, Varies, in_order, rows


def is_activations(value: Any) -> TypeGuard[Node]:
    """Whether it is a node with float32 values for each token, which depend on the tokens."""
    return isinstance(value, Node) and value.varies == Varies.WITH_TOKENS and is_rows(value)


def is_rows(node: Node) -> bool:
    """Whether it has float32 values for each token, so that it can be the operand of a canonical op."""
    return node.dtype == torch.float32 and node.token_axis is not None


def is_in_row_layout(node: Node) -> bool:
    """Whether it is the result of a canonical op, or of `to_rows`."""
    return "." not in node.op and node.op not in ("from_rows", "filled")


def is_fixed(value: Any) -> bool:
    """Whether it is a number, None, or a float32 constant."""
    return not isinstance(value, Node) or (value.is_constant and value.dtype == torch.float32)


def is_learnt(node: Node) -> bool:
    """Whether it is a constant that needs the checkpoint, which passes cannot read."""
    return node.is_constant and any(x.op == "weight" for x in in_order(node))


def aten(name: str, like: Node, /, **args: Any) -> Node:
    """Returns a node of an ATen op, such as "add.Tensor", whose result has the shape and dtype of `like`."""
    return Node(f"aten.{name}", like.shape, like.dtype, **args)


def constant(plan: Plan, tensor: Tensor) -> Node:
    """Adds a tensor to the plan, and returns its node. It is named by its content, so equal ones are held once."""
    name = hashlib.blake2b(repr(tensor.tolist()).encode(), digest_size=8).hexdigest()
    plan.tensors[name] = tensor.contiguous()
    return Node("tensor", tuple(tensor.shape), tensor.dtype, name=name)


def identity_of(node: Node) -> tuple[Any, ...]:
    """Returns a hashable key that is equal for nodes that apply the same op to the same inputs."""

    def frozen(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(frozen, value))
        return type(value), value

    return node.op, node.shape, node.dtype, frozen(list(node.args.items()))


def to_rows(x: Node) -> Node:
    """Returns a value in row layout, as canonical ops take it.

    Args:
        x: A node with exactly one token axis.

    Raises:
        DeploymentError: It has no such axis.
    """
    axis = x.token_axis
    if axis is None:
        raise DeploymentError(f"its op {x.op} depends on the length of the sequence")
    return Node("to_rows", (TOKENS, x.width), x.dtype, x=x, axis=axis, per_token=-x.shape[axis])


def from_rows(x: Node, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Node:
    """Returns a value that is in row layout in another shape, and in another dtype if one is given."""
    dtype = dtype or x.dtype
    return Node("from_rows", shape, dtype, x=x, shape=list(shape), dtype=dtype)


def in_place_of(node: Node, op: str, /, **args: Any) -> Node:
    """Returns a canonical op, in the shape of the ATen node that it replaces.

    Args:
        node: The node to replace.
        op: A name in `autodeploy.ops.OPS`.
        **args: The arguments of the op's function. Pass activations through `to_rows`.
    """
    return from_rows(rows(op, node.width, **args), node.shape)


def columns(x: Node, start: int, stop: int) -> Node:
    """Returns a range of the columns of a value in row layout."""
    if stop - start == x.width:
        return x
    if x.op == "columns":
        return columns(x["x"], x["start"] + start, x["start"] + stop)
    return Node("columns", (TOKENS, stop - start), x.dtype, x=x, start=start, stop=stop)


def picks(plan: Plan, x: Node) -> tuple[list[Node], Tensor]:
    """Returns the nodes whose columns make up `x`, and the index of each of its columns in their concatenation."""
    if x.op == "columns":
        return [x["x"]], torch.arange(x["start"], x["stop"])
    if x.op == "gather":
        sources = [source for source in (x["x"], x["y"]) if source]
        return sources, plan.tensors[x["index"]["name"]]
    return [x], torch.arange(x.width)


def gather(plan: Plan, sources: list[Node], index: Tensor) -> Node:
    """Returns the columns at `index` of the concatenation of `sources`, with as few ops as possible."""
    roots, root_of, column_of = _trace_columns(plan, sources)
    root_of = root_of[index]
    column_of = column_of[index]
    first, *others = root_of.unique().tolist()
    result = roots[first]
    if not others:
        start = int(column_of[0])
        stop = start + len(index)
        if column_of.equal(torch.arange(start, stop)):
            return columns(result, start, stop)
        return _gather_op(plan, result, None, column_of)
    # The op takes two sources, so each further root needs an op of its own. Until then its columns are placeholders.
    for number in others:
        earlier_columns = torch.where(root_of < number, column_of, 0)
        chosen = torch.where(root_of == number, result.width + column_of, earlier_columns)
        result = _gather_op(plan, result, roots[number], chosen)
        column_of = torch.where(root_of <= number, torch.arange(len(index)), column_of)
    return result


def _trace_columns(plan: Plan, sources: list[Node]) -> tuple[list[Node], Tensor, Tensor]:
    """Follows each column of the concatenated sources back through a `columns` or `gather` op.

    Returns:
        The nodes that the columns come from, the number of each column's node in that list, and its column there.
    """
    roots: list[Node] = []
    root_of = []
    column_of = []
    for source in sources:
        parts, index = picks(plan, source)
        roots += [part for part in parts if part not in roots]
        part_numbers = torch.cat([torch.full((part.width,), roots.index(part)) for part in parts])
        part_columns = torch.cat([torch.arange(part.width) for part in parts])
        root_of.append(part_numbers[index])
        column_of.append(part_columns[index])
    return roots, torch.cat(root_of), torch.cat(column_of)


def _gather_op(plan: Plan, x: Node, y: Node | None, index: Tensor) -> Node:
    return Node("gather", (TOKENS, len(index)), x.dtype, x=x, y=y, index=constant(plan, index))


def reshape(x: Node, shape: tuple[int, ...]) -> Node:
    """Returns `x.reshape(shape)`."""
    return Node("aten.reshape.default", shape, x.dtype, self=x, shape=[max(size, -1) for size in shape])


def expand(x: Node, shape: tuple[int, ...]) -> Node:
    """Returns `x.expand(shape)`."""
    return Node("aten.expand.default", shape, x.dtype, self=x, size=[max(size, -1) for size in shape])


def full(size: int | tuple[int, ...], value: float) -> Node:
    """Returns a float32 constant that has one value everywhere."""
    shape = (size,) if isinstance(size, int) else size
    return Node("aten.full.default", shape, size=list(shape), fill_value=float(value), dtype=torch.float32)


def transposed(x: Node) -> Node:
    """Returns `x` with its last two axes swapped."""
    shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
    return Node("aten.transpose.int", shape, x.dtype, self=x, dim0=-1, dim1=-2)


def stacked(parts: list[Node]) -> Node:
    """Returns constants concatenated along their first axis."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Node("aten.cat.default", shape, parts[0].dtype, tensors=parts, dim=0)


def sliced(x: Node, start: int, stop: int) -> Node:
    """Returns `x[start:stop]` of a constant."""
    return Node("aten.slice.Tensor", (stop - start, *x.shape[1:]), x.dtype, self=x, dim=0, start=start, end=stop)


def constant_row(value: Node | float, shape: tuple[int, ...]) -> Node:
    """Returns the row that one token gets when a number or a constant is broadcast to `shape`."""
    one_token = tuple(map(abs, shape))
    width = math.prod(one_token)
    if not isinstance(value, Node):
        return full(width, value)
    if value.shape == (width,):
        return value
    return reshape(expand(value, one_token), (width,))


def optional_row(value: Node | None, shape: tuple[int, ...]) -> Node | None:
    """Returns `constant_row` of an operand that may be absent, such as a bias."""
    if value is None:
        return None
    return constant_row(value, shape)
