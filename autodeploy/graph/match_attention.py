"""Finds attention and rotary position embedding."""

import itertools

import torch

from autodeploy.errors import DeploymentError
from autodeploy.graph.markers import probe_positions
from autodeploy.graph.nodes import from_rows, rows, to_rows
from autodeploy.graph.rewrite import Context, evaluate, random_value, regions, rewrite, rule
from autodeploy.ops import attention, layout
from autodeploy.ops.constants import Constants
from autodeploy.plan import TOKENS, Node, Plan, Varies, in_order

_SDPA = "aten.scaled_dot_product_attention.default"
_ROPE_OPS = {"aten.add.Tensor", "aten.sub.Tensor", "aten.mul.Tensor", "aten.neg.default"}
_ROPE_OPS |= layout.ATEN_LAYOUTS | layout.ATEN_JOINS


@rule
def match_attention(node: Node, context: Context) -> Node | None:
    """The marker that capture left, or PyTorch's own causal attention."""
    if node.op == "autodeploy.attention.default":
        window, scale = _window(node, context.plan), node["scale"]
    elif node.op == _SDPA and node["is_causal"] and node["attn_mask"] is None and not node["dropout_p"]:
        window, scale = None, node["scale"] or node["query"].shape[-1] ** -0.5
    else:
        return None
    query, key, value = node["query"], node["key"], node["value"]
    if any(len(x.shape) != 4 or x.shape[0] != 1 or x.shape[2] != TOKENS for x in (query, key, value)):
        raise DeploymentError("its attention does not run over the tokens of one sequence")
    if node["sinks"] is not None and not node["sinks"].is_constant:
        raise DeploymentError("its attention sinks depend on the input")
    operands = {"query": to_rows(query), "key": to_rows(key), "value": to_rows(value)}
    options = {"scale": scale, "window": window, "softcap": node["softcap"], "sinks": node["sinks"]}
    return from_rows(rows("attention", node.width, **operands, kv_heads=key.shape[1], **options), node.shape)


def _window(node: Node, plan: Plan) -> int | None:
    """The width of the sliding window, or None for a causal mask. Any other mask is refused."""
    if all(x.is_constant and x.op != "weight" for x in in_order(node["allowed"])):
        positions = torch.tensor(probe_positions(node["span"]))
        distance = positions[:, None] - positions
        if Constants(plan.tensors)(node["allowed"]).equal((distance >= 0) & (distance < (node["span"] or torch.inf))):
            return node["span"]
    raise DeploymentError("its attention mask is neither causal nor a sliding window")


def match_rope(plan: Plan) -> int:
    """x * cos + partner(x) * sin, on its way into attention and however it is spelt.

    Such code is a polynomial in x, cos and sin, so agreeing with our op on random values proves that it is our op.
    """
    operands = {node[name] for node in plan.steps() if node.op == "attention" for name in ("query", "key")}
    return rewrite(plan, lambda node, _: _as_rope(node["x"]) if node in operands else None)


def _as_rope(root: Node) -> Node | None:
    generator, head_dim = torch.Generator().manual_seed(0), root.shape[-1]
    for x, angles in regions(root, lambda node: node.op in _ROPE_OPS):
        if x.width != root.width or len(angles) != 2 or any(a.varies != Varies.WITH_POSITIONS for a in angles):
            continue
        if angles[0].width != angles[1].width or angles[0].width > head_dim or angles[0].width % 2:
            continue
        values = {node: random_value(node, 2, generator) for node in (x, *angles)}
        as_rows = {node: layout.to_rows(value, node.shape.index(TOKENS)) for node, value in values.items()}
        expected = layout.to_rows(evaluate(root, values), root.shape.index(TOKENS))
        for (cos, sin), interleaved in itertools.product(itertools.permutations(angles), (False, True)):
            turned = attention.rope(as_rows[x], as_rows[cos], as_rows[sin], head_dim, interleaved)
            if torch.allclose(turned, expected, atol=1e-6):
                operands = {"x": to_rows(x), "cos": to_rows(cos), "sin": to_rows(sin)}
                return rows("rope", root.width, **operands, head_dim=head_dim, interleaved=interleaved)
    return None
