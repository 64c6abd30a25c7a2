"""Finds attention: behind the interface of transformers, as PyTorch's own op, or spelt out with a softmax."""

from functools import cache, partial
from typing import Any

from autodeploy.errors import DeploymentError
from autodeploy.graph.nodes import from_rows, reshape, to_rows, transposed
from autodeploy.graph.passes.mask_analysis import Mask, read_mask
from autodeploy.graph.rewrite import Context, rewrite
from autodeploy.plan import TOKENS, Node, Plan, Varies, rows

_PRODUCTS = ("aten.matmul.default", "aten.bmm.default")
_SOFTMAXES = ("aten.softmax.int", "aten._softmax.default")


def match_attention(plan: Plan) -> int:
    read = cache(partial(read_mask, plan=plan))  # Layers share their masks.

    def match(node: Node, context: Context) -> Node | None:
        if node.op == "autodeploy.attention.default":
            if node["sinks"] is not None and not node["sinks"].is_constant:
                raise DeploymentError("its attention sinks depend on the input")
            mask = read(node["mask"], None, node["query"].shape[1])
            return _attention(node, node.args, mask, node["scale"], softcap=node["softcap"], sinks=node["sinks"])
        if node.op == "aten.scaled_dot_product_attention.default" and not node["dropout_p"]:
            if node["is_causal"] == (node["attn_mask"] is not None) or (node["is_causal"] and plan.is_two_way):
                return None
            mask = Mask() if node["is_causal"] else read(node["attn_mask"], None, node["query"].shape[1])
            return _attention(node, node.args, mask, node["scale"] or node["query"].shape[-1] ** -0.5)
        if found := _spelt_out(node):
            biased, scores, operands = found
            mask = read(biased, scores, operands["query"].shape[1])
            return _attention(node, operands, mask, mask.scale)
        return None

    return rewrite(plan, match)


def _attention(node: Node, operands: dict[str, Any], mask: Mask, scale: float, **options: Any) -> Node:
    query = operands["query"]
    key = operands["key"]
    value = operands["value"]
    if any(len(x.shape) != 4 or x.shape[0] != 1 or x.shape[2] != TOKENS for x in (query, key, value)):
        raise DeploymentError("its attention does not run over the tokens of one sequence")
    as_rows = {"query": to_rows(query), "key": to_rows(key), "value": to_rows(value)}
    options |= {"scale": scale, "window": mask.window, "chunked": mask.chunked, "slopes": mask.slopes}
    return from_rows(rows("attention", node.width, **as_rows, kv_heads=key.shape[1], **options), node.shape)


def _is_square(node: Node) -> bool:
    return node.shape[-2:] == (TOKENS, TOKENS) and node.varies == Varies.WITH_TOKENS


def _spelt_out(node: Node) -> tuple[Node, Node, dict[str, Node]] | None:
    """For softmax(f(query @ key)) @ value: the result of f, its argument, and the operands."""
    if node.op not in _PRODUCTS or not _is_square(weights := node["self"]):
        return None
    while weights.op in ("aten.reshape.default", "aten._to_copy.default") and _is_square(weights["self"]):
        weights = weights["self"]
    if weights.op not in _SOFTMAXES or weights["dim"] not in (-1, len(weights.shape) - 1):
        return None
    scores = weights["self"]
    while scores.op not in _PRODUCTS:
        sources = [x for x in dict.fromkeys(scores.inputs) if x.varies == Varies.WITH_TOKENS]
        if len(sources) != 1 or not _is_square(scores := sources[0]) or scores.width != weights.width:
            return None
    key = transposed(scores["other"] or scores["mat2"])
    operands = {"query": scores["self"], "key": key, "value": node["other"] or node["mat2"]}
    if any(x.width != weights.width * x.shape[-1] for x in operands.values()):
        return None
    by_head = {name: reshape(x, (1, weights.width, TOKENS, x.shape[-1])) for name, x in operands.items()}
    return weights["self"], scores, by_head
