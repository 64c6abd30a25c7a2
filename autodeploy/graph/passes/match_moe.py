"""Finds mixtures of experts, and the routers that choose among the experts."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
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
from autodeploy.ops import moe
from autodeploy.ops.constants import Constants
from autodeploy.plan import TOKENS, Node, Plan, Varies, in_order, map_nodes, rows

_MATMULS = ("aten.linear.default", "aten.matmul.default", "aten.mm.default")
_TEST_TOKENS = 64


def match_routers(plan: Plan) -> int:
    """Replaces the code from a router's logits to weights and ids with "route", if some setting of that op agrees."""
    new_ids: dict[Node, Node] = {}
    users = Context(plan).users
    for node in plan.runtime_nodes():
        if node.op != "autodeploy.mix.default":
            continue
        weights = node["weights"]
        ids = node["ids"]
        # The op may give the experts in another order, which only the markers are sure not to mind.
        markers = [user for user in users[ids] if user.op.startswith("autodeploy.")]
        router_code = in_order(weights, _is_router_input)
        if any(user not in markers and user not in router_code for user in users[ids]):
            continue
        route = _as_route(weights, ids, plan)
        if route is None:
            continue
        node.args["weights"] = from_rows(columns(route, 0, ids.width), weights.shape)
        new_ids[ids] = from_rows(columns(route, ids.width, route.width), ids.shape)
        for marker in markers:
            marker.args["ids"] = new_ids[ids]
    return len(new_ids)


def _is_router_input(node: Node) -> bool:
    """Whether a router's code begins here: at the matmul that gives its logits, at a constant, or at the positions."""
    return node.op in _MATMULS or node.is_constant or node.op == "positions"


def _as_route(weights: Node, ids: Node, plan: Plan) -> Node | None:
    """Returns a "route" node that gives the same weights and ids on random logits, if there is one."""
    nodes = list(dict.fromkeys(in_order(weights, _is_router_input) + in_order(ids, _is_router_input)))
    matmuls = [node for node in nodes if _is_router_input(node) and node.varies == Varies.WITH_TOKENS]
    biases = list(filter(is_learnt, nodes))
    if len(matmuls) != 1 or len(biases) > 1 or any(node.op == "token_ids" for node in nodes):
        return None
    logits = matmuls[0]
    num_experts = logits.width
    if any(bias.width != num_experts for bias in biases):
        return None
    if any("clamp" in node.op and node.width == num_experts for node in nodes):
        return None  # The clamp may lie further out than the test logits reach.

    test_logits, test_bias = _make_test_inputs(num_experts)
    given = _router_constants(nodes, test_bias, plan)
    given[logits] = test_logits.view(logits.shape)

    def by_expert(weights: Tensor, ids: Tensor) -> Tensor:
        return torch.zeros_like(test_logits).scatter(1, ids.long(), weights)

    expected = by_expert(evaluate(weights, given), evaluate(ids, given))
    for options in _candidate_settings(nodes, num_experts, ids.width):
        routed = moe.route(test_logits, bias=test_bias if biases else None, **options)
        actual = by_expert(*routed.chunk(2, dim=1))
        scale = float(f"{expected.sum() / actual.sum():.6g}")
        if torch.allclose(actual * scale, expected, rtol=1e-4, atol=0):
            bias = reshape(biases[0], (num_experts,)) if biases else None
            return rows("route", 2 * ids.width, logits=to_rows(logits), bias=bias, scale=scale, **options)
    return None


def _make_test_inputs(num_experts: int) -> tuple[Tensor, Tensor]:
    """Returns random logits and a random bias."""
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(_TEST_TOKENS, num_experts, generator=generator)
    bias = torch.randn(num_experts, generator=generator) / 4
    # Where all scores are tiny, an epsilon shows.
    logits[:8] -= 10
    logits[8:16] -= 30
    return logits, bias


def _router_constants(nodes: list[Node], bias: Tensor, plan: Plan) -> dict[Node, Tensor]:
    """Returns a value for each input of a router's code, except for the logits."""
    values = {}
    for node in nodes:
        if is_learnt(node):
            values[node] = bias.view(node.shape)
        elif node.is_constant:
            values[node] = Constants(plan.tensors)(node)
        elif node.op == "positions":
            values[node] = torch.zeros(_TEST_TOKENS, 1)
    return values


def _candidate_settings(nodes: list[Node], num_experts: int, top_k: int) -> Iterator[dict[str, Any]]:
    """Yields the settings of "route" that are worth trying, with the groups and the epsilon read from the code."""
    groupings = [(1, 1, 1)]
    eps = 1e-20
    for node in nodes:
        if node.op == "aten.topk.default":
            groups = node["self"].width
            if 1 < groups < num_experts and num_experts % groups == 0 and node["k"] <= groups:
                groupings += [(groups, node["k"], 1), (groups, node["k"], 2)]
        elif node.op == "aten.add.Tensor" and node.width == 1 and isinstance(node["other"], float):
            eps = max(eps, node["other"])
    for scoring, normalised, grouping in itertools.product(("softmax", "sigmoid"), (True, False), groupings):
        groups, kept_groups, group_best = grouping
        yield {
            "count": top_k,
            "scoring": scoring,
            "normalised": normalised,
            "eps": eps,
            "groups": groups,
            "kept_groups": kept_groups,
            "group_best": group_best,
        }


@rule
def match_experts(node: Node, context: Context) -> Node | None:
    """Replaces the markers that capture left with "expert_linear" and "mix"."""
    if node.op == "autodeploy.expert_linear.default":
        operands = {"x": to_rows(node["x"]), "ids": to_rows(node["ids"])}
        return in_place_of(node, "expert_linear", **operands, weight=node["weight"], bias=node["bias"])
    if node.op == "autodeploy.mix.default":
        return in_place_of(node, "mix", x=to_rows(node["x"]), weights=to_rows(node["weights"]))
    return None


@dataclass
class _DenseExperts:
    """The nodes of sum(down(f(up(x * scores)))), which runs every expert on every token."""

    x: Node
    scores: Node  # [tokens, experts]
    ids: Node  # The top-k that the scores come from.
    up: Node  # A bmm, with the experts on its first axis.
    between: list[Node]  # f, inputs first.
    down: Node
    total: Node


def match_dense_experts(plan: Plan) -> int:
    """Finds code that runs all experts on inputs of which most are scaled by zero, and runs only the chosen ones."""
    replacements = {}
    for node in plan.runtime_nodes():
        dense = _find_dense_experts(node)
        if dense and _unchosen_give_zeros(dense):
            replacements[node] = _as_sparse(dense, plan)
    substitute(plan, replacements)
    return len(replacements)


def _skip_views(node: Node) -> Node:
    while node.op in ("aten.reshape.default", "aten.transpose.int"):
        node = node["self"]
    return node


def _is_bmm_with_weight(node: Node) -> bool:
    return node.op == "aten.bmm.default" and bool(node["mat2"].is_constant)


def _find_dense_experts(total: Node) -> _DenseExperts | None:
    if total.op != "aten.sum.dim_IntList" or total["dim"] != [0] or len(total.shape) != 2:
        return None
    down = _skip_views(total["self"])
    if not _is_bmm_with_weight(down) or down.shape != total["self"].shape:
        return None
    up, *between = in_order(down["self"], lambda node: node.op == "aten.bmm.default")
    if not _is_bmm_with_weight(up) or any(node.shape[:2] != up.shape[:2] for node in between):
        return None
    scaled = _skip_views(up["self"])
    if scaled.op != "aten.mul.Tensor" or scaled["self"].op != "aten.repeat.default" or not scaled["other"].inputs:
        return None
    scores = _skip_views(scaled["other"])
    router_code = in_order(scores, _is_router_input)
    ids = next((node for node in router_code if node.op == "aten.topk.default" and node["item"] == 1), None)
    if ids is None or scores.shape != (TOKENS, up.shape[0]) or any(node.is_constant for node in router_code):
        return None
    return _DenseExperts(scaled["self"]["self"], scores, ids, up, between, down, total)


def _unchosen_give_zeros(dense: _DenseExperts) -> bool:
    """Whether an expert outside the top-k has a score of zero, and an expert turns zeros into zeros."""
    inputs = filter(_is_router_input, in_order(dense.scores, _is_router_input))
    given = {node: torch.randn(3, node.width) for node in inputs}
    unchosen_scores = evaluate(dense.scores, given).scatter(1, evaluate(dense.ids, given), 0)
    if unchosen_scores.any():
        return False
    zeros = torch.zeros(dense.up.shape[0], 1, dense.up.shape[2])
    return not evaluate(dense.down["self"], {dense.up: zeros}).any()


def _as_sparse(dense: _DenseExperts, plan: Plan) -> Node:
    """Builds the same sum over the top-k experts alone."""
    top_k = dense.ids.width
    top_scores = Node("aten.gather.default", dense.ids.shape, self=dense.scores, dim=1, index=dense.ids)
    ids = to_rows(dense.ids)
    weights = to_rows(top_scores)
    route = _as_route(top_scores, dense.ids, plan)
    if route:
        weights = columns(route, 0, top_k)
        ids = columns(route, top_k, 2 * top_k)

    def expert_linear(x: Node, bmm: Node) -> Node:
        return rows("expert_linear", top_k * bmm.shape[2], x=x, ids=ids, weight=transposed(bmm["mat2"]))

    copies = to_rows(expand(dense.x, (top_k, *dense.x.shape)))
    scaled = rows("mul", copies.width, x=copies, y=weights, repeat=dense.x.width)
    # The code between the matmuls is copied, with top_k in place of the number of experts.
    sparse = {dense.up: from_rows(expert_linear(scaled, dense.up), (top_k, *dense.up.shape[1:]))}
    for node in dense.between:
        sparse[node] = Node(node.op, (top_k, *node.shape[1:]), **map_nodes(node.args, sparse.__getitem__))
    down = expert_linear(to_rows(sparse[dense.down["self"]]), dense.down)
    outputs = from_rows(down, (top_k, *dense.total.shape))
    total = aten("select.int", dense.total, self=outputs, dim=0, index=0)
    for slot in range(1, top_k):
        output = aten("select.int", dense.total, self=outputs, dim=0, index=slot)
        total = aten("add.Tensor", dense.total, self=total, other=output, alpha=1)
    return total
