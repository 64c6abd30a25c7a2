"""Finds embeddings, products, norms, activations and plain arithmetic."""

from typing import Any, TypeGuard

import torch

from autodeploy.graph.nodes import constant_row, in_place_of, to_rows, transposed
from autodeploy.graph.rewrite import Context, evaluate, regions, rule
from autodeploy.ops.dense import ACTIVATIONS
from autodeploy.plan import TOKENS, Node, Varies

_ACTIVATION_OPS = {
    f"aten.{name}"
    for name in (
        *("silu.default", "gelu.default", "relu.default", "sigmoid.default", "tanh.default", "erf.default"),
        *("add.Tensor", "mul.Tensor", "div.Tensor", "pow.Tensor_Scalar"),
    )
}
# Dense around 0, and far enough out to show any clamp.
_GRID = torch.cat([torch.linspace(-8, 8, 129), torch.logspace(1, 5, 9), -torch.logspace(1, 5, 9)]).double()


def _is_activations(value: Any) -> TypeGuard[Node]:
    """Whether it holds float32 values for each token, in whole runs along the last axis."""
    if not isinstance(value, Node) or value.varies != Varies.WITH_TOKENS:
        return False
    return value.dtype == torch.float32 and TOKENS in value.shape[:-1]


def _is_constant(value: Any) -> bool:
    return not isinstance(value, Node) or (value.is_constant and value.dtype == torch.float32)


def _optional_row(value: Node | None, shape: tuple[int, ...]) -> Node | None:
    return None if value is None else constant_row(value, shape)


@rule
def match_embeddings(node: Node, context: Context) -> Node | None:
    if node.op == "autodeploy.embedded.default" and _is_activations(node):
        return in_place_of(node, "overlay", x=to_rows(node["x"]), batch=Node("batch", ()))
    if node.op == "aten.embedding.default" and _is_constant(node["weight"]) and node["indices"].width == 1:
        if node.varies == Varies.WITH_POSITIONS:  # Learnt positions end with their table.
            plan, count = context.plan, node["weight"].shape[0]
            plan.max_positions = min(plan.max_positions or count, count)
        return in_place_of(node, "embedding", table=node["weight"], ids=to_rows(node["indices"]))
    return None


@rule
def match_linears(node: Node, context: Context) -> Node | None:
    if node.op == "aten.linear.default":
        x, weight, bias = node["input"], node["weight"], node["bias"]
    elif node.op == "aten.addmm.default" and node["alpha"] == node["beta"] == 1:
        x, weight, bias = node["mat1"], transposed(node["mat2"]), node["self"]
    elif node.op in ("aten.mm.default", "aten.matmul.default"):
        x, weight, bias = node["self"], transposed(node["mat2"] or node["other"]), None
    else:
        return None
    if not (_is_activations(x) and _is_constant(weight) and _is_constant(bias) and weight.shape[1:] == (x.width,)):
        return None
    return in_place_of(node, "linear", x=to_rows(x), weight=weight, bias=_optional_row(bias, node.shape))


@rule
def match_norms(node: Node, context: Context) -> Node | None:
    """PyTorch's norms over the last axis, and x * rsqrt(mean(x ** 2) + eps)."""
    if not _is_activations(node):
        return None
    if node.op in ("aten.layer_norm.default", "aten.rms_norm.default") and len(node["normalized_shape"]) == 1:
        x, eps = node["input"], torch.finfo(torch.float32).eps if node["eps"] is None else node["eps"]
    elif node.op == "aten.mul.Tensor" and (eps := _rms_epsilon(node["self"], node["other"])) is not None:
        x = node["self"]
    else:
        return None
    if not (_is_constant(node["weight"]) and _is_constant(node["bias"])):
        return None
    affine = {name: _optional_row(node[name], node.shape) for name in ("weight", "bias")}
    centered = node.op == "aten.layer_norm.default"
    return in_place_of(node, "norm", x=to_rows(x), group=node.shape[-1], eps=eps, centered=centered, **affine)


def _rms_epsilon(x: Node, factor: Any) -> float | None:
    """eps, if `factor` is rsqrt(mean(x ** 2) + eps)."""
    if not isinstance(factor, Node) or not (factor.op == "aten.rsqrt.default" or _is_power(factor, -0.5)):
        return None
    total = factor["self"]
    if total.op != "aten.add.Tensor" or not isinstance(total["other"], float) or total["alpha"] != 1:
        return None
    mean = total["self"]
    if mean.op != "aten.mean.dim" or mean.shape != (*x.shape[:-1], 1) or not _is_power(mean["self"], 2):
        return None
    return total["other"] if mean["self"]["self"] is x else None


def _is_power(node: Node, exponent: float) -> bool:
    return node.op == "aten.pow.Tensor_Scalar" and node["exponent"] == exponent


@rule
def match_activations(node: Node, context: Context) -> Node | None:
    """Any formula in one variable whose curve is that of an activation, such as GELU spelt out with tanh."""
    if not _is_activations(node):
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
    """Sums and products of equal shapes or with a constant, and the functions that gates and soft caps use."""
    if not _is_activations(node):
        return None
    x, y = node["self"], node["other"]
    if node.op in ("aten.tanh.default", "aten.sigmoid.default") and _is_activations(x):
        return in_place_of(node, "activate", x=to_rows(x), activation=node.op.split(".")[1])
    if _is_power(node, 2):
        op, y = "mul", x
    elif node.op == "aten.div.Tensor" and not isinstance(y, Node) and y:
        op, y = "mul", 1 / y
    elif node.op == "aten.mul.Tensor" or (node.op == "aten.add.Tensor" and node["alpha"] == 1):
        op = node.op.split(".")[1]
    else:
        return None
    x, y = (x, y) if _is_activations(x) else (y, x)
    if not _is_activations(x) or x.shape != node.shape:
        return None
    if _is_constant(y):
        if y == {"add": 0, "mul": 1}[op]:
            return x
        return in_place_of(node, op, x=to_rows(x), y=constant_row(y, node.shape))
    if (y.shape, y.dtype) == (x.shape, x.dtype):
        return in_place_of(node, op, x=to_rows(x), y=to_rows(y))
    return None
