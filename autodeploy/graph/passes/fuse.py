"""Fuses canonical ops into fewer, larger ones. Each pass's docstring gives its pattern and the replacement."""

from collections import defaultdict

import torch

from autodeploy.graph.nodes import columns, full, picks, sliced, stacked
from autodeploy.graph.passes.weight_targets import quant_types_of
from autodeploy.graph.rewrite import Context, rule, substitute
from autodeploy.plan import Node, Plan, rows


def _is_plain_linear(node: Node) -> bool:
    return node.op == "linear" and node["activation"] is None


def _fused_operands(linears: list[Node]) -> dict[str, Node | None]:
    """Returns the operands of one matmul that computes all of these, side by side."""
    bias = None
    if any(linear["bias"] for linear in linears):
        bias = stacked([linear["bias"] or full(linear.width, 0) for linear in linears])
    return {"x": linears[0]["x"], "weight": stacked([linear["weight"] for linear in linears]), "bias": bias}


@rule
def fuse_affine(node: Node, context: Context) -> Node | None:
    """norm(x) * w -> norm(x, weight=w), and norm(x) + b or linear(x) + b -> the same with bias=b."""
    if node.op not in ("add", "mul") or not node["y"].is_constant:
        return None
    x = node["x"]
    if not context.used_once(x) or x["bias"] is not None:
        return None
    if node.op == "mul" and x.op == "norm" and x["weight"] is None:
        return x.but(weight=node["y"])
    if node.op == "add" and (x.op == "norm" or _is_plain_linear(x)):
        return x.but(bias=node["y"])
    return None


@rule
def fuse_gate_up(node: Node, context: Context) -> Node | None:
    """activate(linear(x, gate)) * linear(x, up) -> gated_linear(x, [gate; up])"""
    factors = _gate_and_up(node, context)
    if factors is None:
        return None
    activated, other = factors
    gate = _as_own_linear(activated["x"], context)
    up = _as_own_linear(other, context)
    if gate is None or up is None or gate["x"] is not up["x"]:
        return None
    if quant_types_of(context.plan, gate["weight"]) != quant_types_of(context.plan, up["weight"]):
        return None
    return rows("gated_linear", node.width, **_fused_operands([gate, up]), activation=activated["activation"])


def _gate_and_up(node: Node, context: Context) -> tuple[Node, Node] | None:
    """Returns the two factors of activate(a) * b, in that order, if nothing else needs the first."""
    if node.op != "mul" or node["y"].width != node.width:
        return None
    activated = node["x"]
    other = node["y"]
    if activated.op != "activate":
        activated, other = other, activated
    if activated.op != "activate" or not context.used_once(activated):
        return None
    return activated, other


@rule
def fuse_expert_gate(node: Node, context: Context) -> Node | None:
    """activate(each expert's first half) * its second half -> expert_linear(gated=True)"""
    factors = _gate_and_up(node, context)
    if factors is None:
        return None
    activated, other = factors
    gate_sources, gate_index = picks(context.plan, activated["x"])
    up_sources, up_index = picks(context.plan, other)
    whole = gate_sources[0]
    if not gate_sources == up_sources == [whole] or whole.op != "expert_linear" or whole["activation"]:
        return None
    if whole.width != 2 * node.width or len(context.users[whole]) != 2:
        return None
    halves = torch.arange(whole.width).view(-1, 2, whole["weight"].shape[1] // 2).transpose(0, 1).flatten()
    if not torch.cat([gate_index, up_index]).equal(halves):
        return None
    args = whole.args | {"activation": activated["activation"], "gated": True}
    return rows("expert_linear", node.width, **args)


def _as_own_linear(node: Node, context: Context) -> Node | None:
    """Returns a linear that gives just this node, which may be part of a wider one, if nothing else needs it."""
    if not context.used_once(node):
        return None
    if _is_plain_linear(node):
        return node
    whole = node["x"]
    if node.op != "columns" or not _is_plain_linear(whole) or len(context.users[whole]) != 2:
        return None
    weight = sliced(whole["weight"], node["start"], node["stop"])
    bias = None
    if whole["bias"]:
        bias = sliced(whole["bias"], node["start"], node["stop"])
    return rows("linear", node.width, x=whole["x"], weight=weight, bias=bias)


@rule
def fuse_activation(node: Node, context: Context) -> Node | None:
    """activate(linear(x)) -> linear(x, activation), and the same for experts and convolutions."""
    x = node["x"]
    if node.op != "activate" or x.op not in ("linear", "expert_linear", "causal_conv"):
        return None
    if x["activation"] or not context.used_once(x):
        return None
    return x.but(activation=node["activation"])


def fuse_qkv(plan: Plan) -> int:
    """linear(x, q), linear(x, k), linear(x, v) -> columns of linear(x, [q; k; v]), for any matmuls of one input."""
    by_input = defaultdict(list)
    for node in filter(_is_plain_linear, plan.runtime_nodes()):
        by_input[node["x"], quant_types_of(plan, node["weight"])].append(node)
    groups = [group for group in by_input.values() if len(group) > 1]
    replacements = {}
    for group in groups:
        fused = rows("linear", sum(linear.width for linear in group), **_fused_operands(group))
        start = 0
        for linear in group:
            replacements[linear] = columns(fused, start, start + linear.width)
            start += linear.width
    substitute(plan, replacements)
    return len(groups)


def fuse_add_norm(plan: Plan) -> int:
    """s = a + b, n = norm(s) -> [n, s] = add_norm(a, b)"""
    replacements: dict[Node, Node] = {}
    for node in plan.runtime_nodes():
        total = node["x"]
        if node.op == "norm" and total.op == "add" and total["y"].shape == total.shape and total not in replacements:
            fused = rows("add_norm", 2 * node.width, **node.args | {"x": total["y"], "residual": total["x"]})
            replacements[node] = columns(fused, 0, node.width)
            replacements[total] = columns(fused, node.width, 2 * node.width)
    substitute(plan, replacements)
    return len(replacements) // 2


@rule
def fuse_rope_cache(node: Node, context: Context) -> Node | None:
    """write_cache(rope(q), rope(k), v) -> write_cache(q, k, v, cos, sin)"""
    if node.op != "write_cache" or not node["query"].op == node["key"].op == "rope":
        return None
    query = node["query"]
    key = node["key"]
    rotation = {name: query[name] for name in ("cos", "sin", "interleaved")}
    if any(key[name] is not value for name, value in rotation.items()):
        return None
    return node.but(query=query["x"], key=key["x"], **rotation)
