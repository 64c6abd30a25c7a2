"""Finds mixtures of experts, and the routers that choose among them."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autodeploy.graph.nodes import (
    aten,
    columns,
    expand,
    from_rows,
    in_place_of,
    is_learnt,
    reshape,
    to_rows,
    transposed,
)
from autodeploy.graph.rewrite import Context, evaluate, rule, substitute
from autodeploy.ops import moe as experts
from autodeploy.ops.constants import Constants
from autodeploy.plan import TOKENS, Node, Plan, Varies, in_order, map_nodes, rows

_PRODUCTS = ("aten.linear.default", "aten.matmul.default", "aten.mm.default")
_TRIAL_TOKENS = 64


def match_routers(plan: Plan) -> int:
    """Code from a router's logits to weights and ids -> route, if some setting of that op chooses as the code does."""
    replacements: dict[Node, Node] = {}
    users = Context(plan).users
    for node in plan.runtime_nodes():
        if node.op == "autodeploy.mix.default":
            weights = node["weights"]
            ids = node["ids"]
            # Experts may come in another order, which only these ops are sure not to mind.
            marked = [user for user in users[ids] if user.op.startswith("autodeploy.")]
            others = [user for user in users[ids] if user not in marked and user not in in_order(weights, _is_logits)]
            if not others and (found := _as_route(weights, ids, plan)):
                node.args["weights"] = from_rows(columns(found, 0, ids.width), weights.shape)
                replacements[ids] = from_rows(columns(found, ids.width, found.width), ids.shape)
                for user in marked:
                    user.args["ids"] = replacements[ids]
    return len(replacements)


def _is_logits(node: Node) -> bool:
    return node.op in _PRODUCTS or node.is_constant or node.op == "positions"


def _as_route(weights: Node, ids: Node, plan: Plan) -> Node | None:
    nodes = list(dict.fromkeys(in_order(weights, _is_logits) + in_order(ids, _is_logits)))
    sources = [node for node in nodes if _is_logits(node) and node.varies == Varies.WITH_TOKENS]
    learnt = list(filter(is_learnt, nodes))
    if len(sources) != 1 or len(learnt) > 1 or any(node.op == "token_ids" for node in nodes):
        return None
    logits = sources[0]
    count = sources[0].width
    generator = torch.Generator().manual_seed(0)
    # A clamp may lie further out than the trial reaches.
    if any(x.width != count for x in learnt) or any("clamp" in x.op and x.width == count for x in nodes):
        return None
    trial = 2 * torch.randn(_TRIAL_TOKENS, count, generator=generator)
    bias = torch.randn(count, generator=generator) / 4
    trial[:8], trial[8:16] = trial[:8] - 10, trial[8:16] - 30  # Where all scores are tiny, an epsilon shows.
    given = {node: bias.view(node.shape) for node in learnt} | {logits: trial.view(logits.shape)}
    given |= {node: Constants(plan.tensors)(node) for node in nodes if node.is_constant and node not in learnt}
    given |= {node: torch.zeros(_TRIAL_TOKENS, 1) for node in nodes if node.op == "positions"}

    def spread(weights: Tensor, ids: Tensor) -> Tensor:
        return torch.zeros_like(trial).scatter(1, ids.long(), weights)

    expected = spread(evaluate(weights, given), evaluate(ids, given))
    for options in _settings(nodes, count, ids.width):
        found = spread(*experts.route(trial, bias=bias if learnt else None, **options).chunk(2, dim=1))
        scale = float(f"{expected.sum() / found.sum():.6g}")
        if torch.allclose(found * scale, expected, rtol=1e-4, atol=0):
            offsets = reshape(learnt[0], (count,)) if learnt else None
            return rows("route", 2 * ids.width, logits=to_rows(logits), bias=offsets, scale=scale, **options)
    return None


def _settings(nodes: list[Node], experts: int, count: int) -> Iterator[dict[str, Any]]:
    groupings = [(1, 1, 1)]
    for node in nodes:
        if node.op == "aten.topk.default" and 1 < (groups := node["self"].width) < experts and not experts % groups:
            groupings += [(groups, node["k"], best) for best in (1, 2) if node["k"] <= groups]
    added = [x["other"] for x in nodes if x.op == "aten.add.Tensor" and x.width == 1 and isinstance(x["other"], float)]
    for scoring, normalised, grouping in itertools.product(("softmax", "sigmoid"), (True, False), groupings):
        grouped = dict(zip(("groups", "kept_groups", "group_best"), grouping, strict=True))
        yield {"count": count, "scoring": scoring, "normalised": normalised, "eps": max([1e-20, *added])} | grouped


@rule
def match_experts(node: Node, context: Context) -> Node | None:
    """The markers that capture left."""
    if node.op == "autodeploy.expert_linear.default":
        operands = {"x": to_rows(node["x"]), "ids": to_rows(node["ids"])}
        return in_place_of(node, "expert_linear", **operands, weight=node["weight"], bias=node["bias"])
    if node.op == "autodeploy.mix.default":
        return in_place_of(node, "mix", x=to_rows(node["x"]), weights=to_rows(node["weights"]))
    return None


def match_dense_experts(plan: Plan) -> int:
    """All experts on copies of x that are scaled by scores, of which most are zero -> only the experts that count."""
    found = {node: new for node in plan.runtime_nodes() if (new := _as_sparse(node, plan))}
    substitute(plan, found)
    return len(found)


def _unshaped(node: Node) -> Node:
    while node.op in ("aten.reshape.default", "aten.transpose.int"):
        node = node["self"]
    return node


def _as_sparse(node: Node, plan: Plan) -> Node | None:
    if node.op != "aten.sum.dim_IntList" or node["dim"] != [0] or len(node.shape) != 2:
        return None
    down = _unshaped(node["self"])
    if down.op != "aten.bmm.default" or not down["mat2"].is_constant or down.shape != node["self"].shape:
        return None
    up, *between = in_order(down["self"], lambda x: x.op == "aten.bmm.default")
    if up.op != "aten.bmm.default" or not up["mat2"].is_constant or any(x.shape[:2] != up.shape[:2] for x in between):
        return None
    scaled = _unshaped(up["self"])
    if scaled.op != "aten.mul.Tensor" or scaled["self"].op != "aten.repeat.default" or not scaled["other"].inputs:
        return None
    x = scaled["self"]["self"]
    scores = _unshaped(scaled["other"])
    nodes = in_order(scores, _is_logits)
    ids = next((x for x in nodes if x.op == "aten.topk.default" and x["item"] == 1), None)
    if ids is None or scores.shape != (TOKENS, up.shape[0]) or any(x.is_constant for x in nodes):
        return None
    given = {x: torch.randn(3, x.width) for x in nodes if _is_logits(x)}
    unchosen = evaluate(scores, given).scatter(1, evaluate(ids, given), 0)
    if unchosen.any() or evaluate(down["self"], {up: torch.zeros(up.shape[0], 1, up.shape[2])}).any():
        return None

    count = ids.width
    weights = Node("aten.gather.default", ids.shape, self=scores, dim=1, index=ids)
    chosen = to_rows(ids)
    factors = to_rows(weights)
    if routed := _as_route(weights, ids, plan):
        factors = columns(routed, 0, count)
        chosen = columns(routed, count, 2 * count)

    def product(x: Node, like: Node) -> Node:
        return rows("expert_linear", count * like.shape[2], x=x, ids=chosen, weight=transposed(like["mat2"]))

    copies = to_rows(expand(x, (count, *x.shape)))
    first = product(rows("mul", copies.width, x=copies, y=factors, repeat=x.width), up)
    fewer = {up: from_rows(first, (count, *up.shape[1:]))}
    for old in between:
        fewer[old] = Node(old.op, (count, *old.shape[1:]), **map_nodes(old.args, fewer.__getitem__))
    second = from_rows(product(to_rows(fewer[down["self"]]), down), (count, *node.shape))
    parts = [aten("select.int", node, self=second, dim=0, index=slot) for slot in range(count)]
    return functools.reduce(lambda total, part: aten("add.Tensor", node, self=total, other=part, alpha=1), parts)
