"""Finds activations and plain arithmetic."""

from typing import Any

import torch

from autodeploy.graph.nodes import (
    aten,
    constant_row,
    expand,
    in_place_of,
    is_activations,
    is_fixed,
    is_rows,
    to_rows,
)
from autodeploy.graph.rewrite import Context, evaluate, regions, rule
from autodeploy.ops.dense import ACTIVATIONS
from autodeploy.plan import Node

_ACTIVATION_OPS = {
    f"aten.{name}"
    for name in (
        *("silu.default", "gelu.default", "relu.default", "sigmoid.default", "tanh.default", "erf.default"),
        *("add.Tensor", "mul.Tensor", "div.Tensor", "pow.Tensor_Scalar"),
    )
}
# Dense around 0, and far enough out to show any clamp.
_GRID = torch.cat([torch.linspace(-8, 8, 129), torch.logspace(1, 5, 9), -torch.logspace(1, 5, 9)]).double()


@rule
def match_activations(node: Node, context: Context) -> Node | None:
    """Any formula in one variable whose curve is that of an activation, such as GELU spelt out with tanh."""
    if not is_activations(node):
        return None
    for x, others in regions(node, lambda node: node.op in _ACTIVATION_OPS):
        if others or x.shape != node.shape or x.dtype != node.dtype:
            break
        curve = evaluate(node, {x: _GRID})
        for name in ("silu", "gelu", "gelu_tanh", "relu"):  # sigmoid and tanh are parts of these, and come later.
            if torch.allclose(curve, ACTIVATIONS[name](_GRID), rtol=1e-7, atol=1e-7):
                return in_place_of(node, "activate", x=to_rows(x), activation=name)
    return None


@rule
def match_arithmetic(node: Node, context: Context) -> Node | None:
    """Sums and products, and the functions that gates and soft caps use."""
    if not is_activations(node) or not node.op.startswith("aten."):
        return None
    name = node.op.split(".")[1]
    x = node["self"]
    y = node["other"]
    if name in ("tanh", "sigmoid") or (name == "softplus" and node["beta"] == 1 and node["threshold"] >= 20):
        return in_place_of(node, "activate", x=to_rows(x), activation=name) if is_activations(x) else None
    if name in ("clamp", "clamp_min", "clamp_max") and is_activations(x) and node.inputs == [x]:
        return in_place_of(node, "clamp", x=to_rows(x), low=node["min"], high=node["max"])
    if (node.op == "aten.pow.Tensor_Scalar" and node["exponent"] == 2) or name == "square":
        return _combined(node, "mul", x, x)
    if name == "neg" or (node.op == "aten.div.Tensor" and not isinstance(y, Node) and y):
        return _combined(node, "mul", x, -1 if name == "neg" else 1 / y)
    if node.op == "aten.sub.Tensor" and node["alpha"] == 1:
        negated = -y if not isinstance(y, Node) else _combined(y, "mul", y, -1) or aten("neg.default", y, self=y)
        return _combined(node, "add", x, negated)
    if node.op == "aten.mul.Tensor" or (node.op == "aten.add.Tensor" and node["alpha"] == 1):
        return _combined(node, name, x, y)
    return None


def _combined(like: Node, op: str, x: Any, y: Any) -> Node | None:
    if not is_activations(x) or (x.shape != like.shape and is_activations(y)):
        x, y = y, x
    if not is_activations(x) or not (is_fixed(y) or is_rows(y)):
        return None
    x = x if x.shape == like.shape else expand(x, like.shape)
    if is_fixed(y):
        is_neutral = y == {"add": 0, "mul": 1}[op]
        return x if is_neutral else in_place_of(like, op, x=to_rows(x), y=constant_row(y, like.shape))
    served = torch.arange(y.width).view(tuple(map(abs, y.shape))).expand(tuple(map(abs, like.shape))).flatten()
    repeat = int((served == 0).cumprod(0).sum())
    if not served.equal(torch.arange(like.width) // repeat % y.width):
        y = expand(y, like.shape)
        repeat = 1
    return in_place_of(like, op, x=to_rows(x), y=to_rows(y), repeat=repeat)
