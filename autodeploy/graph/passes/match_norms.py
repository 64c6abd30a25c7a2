"""Finds RMS norms and layer norms."""

import torch

from autodeploy.graph.nodes import (
    full,
    in_place_of,
    is_activations,
    is_fixed,
    optional_row,
    to_rows,
)
from autodeploy.graph.rewrite import Context, evaluate, regions, rule
from autodeploy.plan import Node, in_order

_NORM_OPS = {f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div")} | {"aten.pow.Tensor_Scalar"}
_NORM_OPS |= {"aten.mean.dim", "aten.sum.dim_IntList", "aten.rsqrt.default", "aten.sqrt.default", "aten.square.default"}


@rule
def match_norms(node: Node, context: Context) -> Node | None:
    """PyTorch's norms over the last axis, and formulas such as x * rsqrt(mean(x ** 2) + eps) that amount to one."""
    if not is_activations(node) or node.shape[-1] < 0:
        return None
    if node.op in ("aten.mul.Tensor", "aten.div.Tensor"):
        return _as_norm(node)
    if node.op not in ("aten.layer_norm.default", "aten.rms_norm.default") or len(node["normalized_shape"]) != 1:
        return None
    if not (is_fixed(node["weight"]) and is_fixed(node["bias"])):
        return None
    options = {name: optional_row(node[name], node.shape) for name in ("weight", "bias")}
    eps = torch.finfo(torch.float32).eps if node["eps"] is None else node["eps"]
    centered = "layer" in node.op
    return in_place_of(
        node, "norm", x=to_rows(node["input"]), group=node.shape[-1], eps=eps, centered=centered, **options
    )


def _as_norm(node: Node) -> Node | None:
    """A huge input shows the formula's factor and a tiny one its epsilon. Inputs of all sizes then confirm both."""
    group = node.shape[-1]
    if not any(x.shape == (*node.shape[:-1], 1) and x.op in _NORM_OPS for x in node.inputs) or group < 2:
        return None
    sizes = torch.logspace(-12, 12, 13, dtype=torch.float64).unsqueeze(1)
    trial = sizes * (torch.randn(len(sizes), group, generator=torch.Generator().manual_seed(0), dtype=sizes.dtype) + 1)
    for x, others in reversed(list(regions(node, lambda node: node.op in _NORM_OPS, max_size=10))):
        inside = in_order(node, lambda node: node is x)[1:]  # noqa: B023
        if (
            others
            or x.shape != node.shape
            or any(y.shape[:-1] != x.shape[:-1] or y["keepdim"] is False for y in inside)
        ):
            continue
        result = evaluate(node, {x: trial.view(*[1] * (len(x.shape) - 2), *trial.shape)}).view(trial.shape)
        for centered in (False, True):
            plain = trial - trial.mean(1, keepdim=True) * centered
            factor = result[-1].square().mean().sqrt()
            eps = float(f"{(factor * plain[0].norm() / result[0].norm()) ** 2:.6g}")
            if torch.allclose(result, factor * plain * (plain.square().mean(1, keepdim=True) + eps).rsqrt(), 1e-5, 0):
                weight = None if abs(factor - 1) < 1e-9 else full(node.width, float(factor))
                options = {"group": group, "eps": eps, "centered": centered, "weight": weight, "bias": None}
                return in_place_of(node, "norm", x=to_rows(x), **options)
    return None
