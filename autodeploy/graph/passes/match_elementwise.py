"""Finds activations and plain arithmetic."""

from typing import Any

import torch

from autodeploy.graph.nodes import (
    aten,
    columns,
    constant_row,
    expand,
    from_rows,
    in_place_of,
    is_activations,
    is_fixed,
    is_rows,
    to_rows,
)
from autodeploy.graph.rewrite import Context, evaluate, regions, rule
from autodeploy.ops.dense import ACTIVATIONS
from autodeploy.plan import Node, rows, sized

_ACTIVATION_OPS = {
    "aten.add.Tensor",
    "aten.div.Tensor",
    "aten.erf.default",
    "aten.gelu.default",
    "aten.mul.Tensor",
    "aten.pow.Tensor_Scalar",
    "aten.relu.default",
    "aten.sigmoid.default",
    "aten.silu.default",
    "aten.tanh.default",
}
_NEUTRAL_VALUES = {"add": 0, "mul": 1}
_MAX_SUMMANDS = 8
_MIN_SUMMED_WIDTH = 16
# Dense around 0, and far enough out to show any clamp.
_GRID = torch.cat([torch.linspace(-8, 8, 129), torch.logspace(1, 5, 9), -torch.logspace(1, 5, 9)]).double()


@rule
def match_activations(node: Node, context: Context) -> Node | None:
    """Turns any formula in one variable that has an activation's curve into "activate", such as GELU by tanh."""
    if not is_activations(node):
        return None
    for x, other_inputs in regions(node, lambda node: node.op in _ACTIVATION_OPS):
        if other_inputs or x.shape != node.shape or x.dtype != node.dtype:
            break
        curve = evaluate(node, {x: _GRID})
        for name in ("silu", "gelu", "gelu_tanh", "relu"):  # sigmoid and tanh are parts of these, and come later.
            if torch.allclose(curve, ACTIVATIONS[name](_GRID), rtol=1e-7, atol=1e-7):
                return in_place_of(node, "activate", x=to_rows(x), activation=name)
    return None


@rule
def match_arithmetic(node: Node, context: Context) -> Node | None:
    """Turns element-wise arithmetic, and the functions of gates and soft caps, into canonical ops."""
    if not is_activations(node) or not node.op.startswith("aten."):
        return None
    name = node.op.split(".")[1]
    x = node["self"]
    is_plain_softplus = name == "softplus" and node["beta"] == 1 and node["threshold"] >= 20
    if (name in ("tanh", "sigmoid") or is_plain_softplus) and is_activations(x):
        return in_place_of(node, "activate", x=to_rows(x), activation=name)
    if name in ("clamp", "clamp_min", "clamp_max") and is_activations(x) and node.inputs == [x]:
        return in_place_of(node, "clamp", x=to_rows(x), low=node["min"], high=node["max"])
    if node.op in ("aten.sum.dim_IntList", "aten.mean.dim") and is_activations(x):
        return _as_sum_of_parts(node, x, is_mean=name == "mean")
    return _as_add_or_mul(node, name)


def _as_sum_of_parts(node: Node, x: Node, is_mean: bool) -> Node | None:
    """Turns a sum over a few vectors of each token, such as its residual streams, into additions."""
    count = x.width // node.width
    if len(node["dim"] or ()) != 1 or node.width < _MIN_SUMMED_WIDTH or count > _MAX_SUMMANDS:
        return None
    axis = node["dim"][0] % len(x.shape)
    if x.shape[axis] != count or any(abs(size) > 1 for size in x.shape[:axis]):
        return None
    whole = to_rows(x)
    total = columns(whole, 0, node.width)
    for start in range(node.width, x.width, node.width):
        total = rows("add", node.width, x=total, y=columns(whole, start, start + node.width), repeat=1)
    if is_mean:
        total = rows("mul", node.width, x=total, y=constant_row(1 / count, node.shape))
    return from_rows(total, node.shape)


def _as_add_or_mul(node: Node, name: str) -> Node | None:
    x = node["self"]
    y = node["other"]
    if (node.op == "aten.pow.Tensor_Scalar" and node["exponent"] == 2) or name == "square":
        return _binary_op(node, "mul", x, x)
    if name == "neg":
        return _binary_op(node, "mul", x, -1)
    if node.op == "aten.div.Tensor" and not isinstance(y, Node) and y:
        return _binary_op(node, "mul", x, 1 / y)
    if node.op == "aten.sub.Tensor" and node["alpha"] == 1:
        return _binary_op(node, "add", x, _negated(y))
    if node.op == "aten.mul.Tensor" or (node.op == "aten.add.Tensor" and node["alpha"] == 1):
        return _binary_op(node, name, x, y)
    return None


def _negated(value: Node | float) -> Node | float:
    if not isinstance(value, Node):
        return -value
    canonical = _binary_op(value, "mul", value, -1)
    if canonical:
        return canonical
    return aten("neg.default", value, self=value)


def _binary_op(like: Node, op: str, x: Any, y: Any) -> Node | None:
    """Returns "add" or "mul" in place of `like`. The op wants x to be activations, and broadcasts only y."""
    if not is_activations(x) or (x.shape != like.shape and is_activations(y)):
        x, y = y, x
    if not is_activations(x) or not (is_fixed(y) or is_rows(y)):
        return None
    if x.shape != like.shape:
        x = expand(x, like.shape)
    if is_fixed(y):
        if y == _NEUTRAL_VALUES[op]:
            return x
        return in_place_of(like, op, x=to_rows(x), y=constant_row(y, like.shape))
    repeat = _broadcast_repeat(y, like)
    if repeat is None:
        y = expand(y, like.shape)
        repeat = 1
    return in_place_of(like, op, x=to_rows(x), y=to_rows(y), repeat=repeat)


def _broadcast_repeat(y: Node, like: Node) -> int | None:
    """Returns the `repeat` with which column i of `like` meets column `i // repeat % y.width` of y, if there is one."""
    y_columns = torch.arange(y.width).view(sized(y.shape, 1)).expand(sized(like.shape, 1)).flatten()
    repeat = int((y_columns == 0).cumprod(0).sum())
    if y_columns.equal(torch.arange(like.width) // repeat % y.width):
        return repeat
    return None
