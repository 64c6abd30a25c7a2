"""Finds RMS norms and layer norms."""

import torch

from autodeploy.graph.nodes import full, in_place_of, is_activations, is_fixed, optional_row, to_rows
from autodeploy.graph.rewrite import Context, evaluate, regions, rule
from autodeploy.plan import Node, in_order

_NORM_OPS = {
    "aten.add.Tensor",
    "aten.div.Tensor",
    "aten.mean.dim",
    "aten.mul.Tensor",
    "aten.pow.Tensor_Scalar",
    "aten.rsqrt.default",
    "aten.sqrt.default",
    "aten.square.default",
    "aten.sub.Tensor",
    "aten.sum.dim_IntList",
}


@rule
def match_norms(node: Node, context: Context) -> Node | None:
    """Turns PyTorch's norms over the last axis, and formulas such as x * rsqrt(mean(x ** 2) + eps), into "norm"."""
    if not is_activations(node) or node.shape[-1] < 0:
        return None
    if node.op in ("aten.mul.Tensor", "aten.div.Tensor"):
        return _from_formula(node)
    if node.op in ("aten.layer_norm.default", "aten.rms_norm.default"):
        return _from_pytorch_norm(node)
    return None


def _from_pytorch_norm(node: Node) -> Node | None:
    if len(node["normalized_shape"]) != 1 or not is_fixed(node["weight"]) or not is_fixed(node["bias"]):
        return None
    eps = node["eps"]
    if eps is None:
        eps = torch.finfo(torch.float32).eps
    return in_place_of(
        node,
        "norm",
        x=to_rows(node["input"]),
        group=node.shape[-1],
        eps=eps,
        centered=node.op == "aten.layer_norm.default",
        weight=optional_row(node["weight"], node.shape),
        bias=optional_row(node["bias"], node.shape),
    )


def _from_formula(node: Node) -> Node | None:
    """Tries each subgraph that ends in `node`, the largest first."""
    statistic_shape = (*node.shape[:-1], 1)
    has_statistic = any(x.shape == statistic_shape and x.op in _NORM_OPS for x in node.inputs)
    if not has_statistic or node.shape[-1] < 2:
        return None
    candidates = list(regions(node, lambda node: node.op in _NORM_OPS, max_size=10))
    for x, other_inputs in reversed(candidates):
        if other_inputs or not _works_on_last_axis(node, x):
            continue
        norm = _fit_norm(node, x)
        if norm:
            return norm
    return None


def _works_on_last_axis(root: Node, x: Node) -> bool:
    """Whether the ops from `x` to `root` leave all other axes as they are."""
    if x.shape != root.shape:
        return False
    inside = in_order(root, lambda node: node is x)[1:]
    return all(node.shape[:-1] == x.shape[:-1] and node["keepdim"] is not False for node in inside)


def _fit_norm(root: Node, x: Node) -> Node | None:
    """Returns a norm of `x` that computes `root`, if there is one.

    A huge input shows the formula's factor and a tiny one its epsilon. Inputs of all sizes then confirm both.
    """
    group = root.shape[-1]
    generator = torch.Generator().manual_seed(0)
    magnitudes = torch.logspace(-12, 12, 13, dtype=torch.float64).unsqueeze(1)
    inputs = magnitudes * (torch.randn(len(magnitudes), group, generator=generator, dtype=torch.float64) + 1)
    leading_axes = (1,) * (len(x.shape) - 2)
    result = evaluate(root, {x: inputs.view(*leading_axes, *inputs.shape)}).view(inputs.shape)
    factor = result[-1].square().mean().sqrt()
    for centered in (False, True):
        values = inputs - inputs.mean(1, keepdim=True) if centered else inputs
        eps = float(f"{(factor * values[0].norm() / result[0].norm()) ** 2:.6g}")
        expected = factor * values * (values.square().mean(1, keepdim=True) + eps).rsqrt()
        if torch.allclose(result, expected, rtol=1e-5, atol=0):
            weight = None if abs(factor - 1) < 1e-9 else full(root.width, float(factor))
            options = {"group": group, "eps": eps, "centered": centered, "weight": weight, "bias": None}
            return in_place_of(root, "norm", x=to_rows(x), **options)
    return None
