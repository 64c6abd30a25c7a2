"""Builders for the nodes that passes make again and again, and tests of what a node holds."""

import hashlib
from typing import Any, TypeGuard

import torch
from torch import Tensor

from autodeploy.errors import DeploymentError
from autodeploy.plan import TOKENS, Node, Plan, Varies, in_order, rows


def is_activations(value: Any) -> TypeGuard[Node]:
    """Whether it holds float32 values for each token."""
    return isinstance(value, Node) and value.varies == Varies.WITH_TOKENS and is_rows(value)


def is_rows(node: Node) -> bool:
    return node.dtype == torch.float32 and node.token_axis is not None


def is_fixed(value: Any) -> bool:
    """Whether it is a number, None, or a float32 constant."""
    return not isinstance(value, Node) or (value.is_constant and value.dtype == torch.float32)


def is_learnt(node: Node) -> bool:
    """Whether it is a constant that needs the checkpoint, which passes cannot read."""
    return node.is_constant and any(x.op == "weight" for x in in_order(node))


def aten(name: str, like: Node, /, **args: Any) -> Node:
    """An ATen op whose result has the shape and type of `like`."""
    return Node(f"aten.{name}", like.shape, like.dtype, **args)


def constant(plan: Plan, tensor: Tensor) -> Node:
    """A tensor that a pass has worked out. It is named by its content, so equal ones are held once."""
    name = hashlib.blake2b(repr(tensor.tolist()).encode(), digest_size=8).hexdigest()
    plan.tensors[name] = tensor.contiguous()
    return Node("tensor", tuple(tensor.shape), tensor.dtype, name=name)


def identity_of(node: Node) -> tuple[Any, ...]:
    """Equal for nodes that apply the same op to the same inputs."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list | tuple) else (type(value), value)

    return node.op, node.shape, node.dtype, frozen(list(node.args.items()))


def to_rows(x: Node) -> Node:
    if (axis := x.token_axis) is None:
        raise DeploymentError(f"its op {x.op} depends on the length of the sequence")
    return Node("to_rows", (TOKENS, x.width), x.dtype, x=x, axis=axis, per_token=-x.shape[axis])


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


def picks(plan: Plan, x: Node) -> tuple[list[Node], Tensor]:
    """The nodes whose columns make up `x`, and which columns of them, side by side, those are."""
    if x.op == "columns":
        return [x["x"]], torch.arange(x["start"], x["stop"])
    if x.op == "gather":
        return list(filter(None, (x["x"], x["y"]))), plan.tensors[x["index"]["name"]]
    return [x], torch.arange(x.width)


def gather(plan: Plan, sources: list[Node], index: Tensor) -> Node:
    """These columns of the sources side by side, taken as directly as can be."""
    owners = []
    places = []
    roots = list[Node]()
    for source in sources:
        parts, own = picks(plan, source)
        roots += [part for part in parts if part not in roots]
        owners.append(torch.cat([torch.full((part.width,), roots.index(part)) for part in parts])[own])
        places.append(torch.cat([torch.arange(part.width) for part in parts])[own])
    owner = torch.cat(owners)[index]
    place = torch.cat(places)[index]
    first, *rest = owner.unique().tolist()
    x = roots[first]
    start = int(place[0])
    if not rest and place.equal(torch.arange(start, start + len(index))):
        return columns(x, start, start + len(index))
    for number in rest or [None]:  # The op takes two sources. Columns of later ones are placeholders until then.
        y, is_new = (None, owner < 0) if number is None else (roots[number], owner == number)
        chosen = torch.where(is_new, x.width + place, torch.where(owner <= (number or first), place, 0))
        x = Node("gather", (TOKENS, len(index)), x.dtype, x=x, y=y, index=constant(plan, chosen))
        place = torch.where(owner <= (number or first), torch.arange(len(index)), place)
    return x


def reshape(x: Node, shape: tuple[int, ...]) -> Node:
    return Node("aten.reshape.default", shape, x.dtype, self=x, shape=[max(size, -1) for size in shape])


def expand(x: Node, shape: tuple[int, ...]) -> Node:
    return Node("aten.expand.default", shape, x.dtype, self=x, size=[max(size, -1) for size in shape])


def full(size: int | tuple[int, ...], value: float) -> Node:
    shape = (size,) if isinstance(size, int) else size
    return Node("aten.full.default", shape, size=list(shape), fill_value=float(value), dtype=torch.float32)


def transposed(x: Node) -> Node:
    """With its last two axes swapped."""
    return Node("aten.transpose.int", (*x.shape[:-2], x.shape[-1], x.shape[-2]), x.dtype, self=x, dim0=-1, dim1=-2)


def stacked(parts: list[Node]) -> Node:
    """Constants, joined along their first axis."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Node("aten.cat.default", shape, parts[0].dtype, tensors=parts, dim=0)


def sliced(x: Node, start: int, stop: int) -> Node:
    """A stretch of a constant's first axis."""
    return Node("aten.slice.Tensor", (stop - start, *x.shape[1:]), x.dtype, self=x, dim=0, start=start, end=stop)


def constant_row(value: Node | float, shape: tuple[int, ...]) -> Node:
    """What a number or a constant tensor adds up to for one token, when it is broadcast to `shape`."""
    one_token = tuple(map(abs, shape))
    width = torch.Size(one_token).numel()
    if not isinstance(value, Node):
        return full(width, value)
    return value if value.shape == (width,) else reshape(expand(value, one_token), (width,))


def optional_row(value: Node | None, shape: tuple[int, ...]) -> Node | None:
    return None if value is None else constant_row(value, shape)
