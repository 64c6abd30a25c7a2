"""Finds attention: behind the interface of transformers, as PyTorch's SDPA, or written out with a softmax."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from autodeploy.errors import DeploymentError
from autodeploy.graph.nodes import from_rows, reshape, to_rows, transposed
from autodeploy.graph.passes.mask_analysis import Mask, read_bias, read_mask
from autodeploy.graph.rewrite import Context, rewrite
from autodeploy.plan import TOKENS, Node, Plan, Varies, rows

_MATMULS = ("aten.matmul.default", "aten.bmm.default")
_SOFTMAXES = ("aten.softmax.int", "aten._softmax.default")

_MaskReader = Callable[[Node, Node | None, int], Mask]  # `read_mask` for one plan.


def match_attention(plan: Plan) -> int:
    """Replaces each of those three forms with the op "attention"."""
    read = cache(partial(read_mask, plan=plan))  # Layers share their masks.

    def match(node: Node, context: Context) -> Node | None:
        if node.op == "autodeploy.attention.default":
            return _from_marker(node, read, plan)
        if node.op == "aten.scaled_dot_product_attention.default":
            return _from_sdpa(node, read, plan)
        if node.op in _MATMULS:
            return _from_softmax(node, read)
        return None

    return rewrite(plan, match)


def _from_marker(node: Node, read: _MaskReader, plan: Plan) -> Node:
    heads = node["query"].shape[1]
    sinks = node["sinks"]
    if sinks is not None and not sinks.is_constant:
        if sinks.shape != (1, heads, TOKENS, 1):
            raise DeploymentError("its attention sinks are not one for each token and head")
        sinks = to_rows(sinks)
    options = {"softcap": node["softcap"], "sinks": sinks}
    if node["bias"] is not None:
        options["biases"] = to_rows(read_bias(node["bias"], plan))
    if node["mask"].op != "from_rows" or node["mask"]["x"].op != "indexer":
        return _attention(node, node.args, read(node["mask"], None, heads), node["scale"], **options)
    if node["softcap"] or node["bias"]:
        raise DeploymentError("its attention over selected keys has a soft cap or a bias")
    return _attention(node, node.args, Mask(), node["scale"], **options, selected=node["mask"]["x"])


def _from_sdpa(node: Node, read: _MaskReader, plan: Plan) -> Node | None:
    has_mask = node["attn_mask"] is not None
    if node["dropout_p"] or node["is_causal"] == has_mask or (node["is_causal"] and plan.is_two_way):
        return None
    query = node["query"]
    mask = read(node["attn_mask"], None, query.shape[1]) if has_mask else Mask()
    return _attention(node, node.args, mask, node["scale"] or query.shape[-1] ** -0.5)


def _from_softmax(node: Node, read: _MaskReader) -> Node | None:
    """Matches softmax(f(query @ key)) @ value, where `node` is the last matmul."""
    softmax = _find_softmax(node["self"])
    if softmax is None:
        return None
    scores = _find_scores(softmax)
    if scores is None:
        return None
    heads = softmax.width
    operands = {"query": scores["self"], "key": transposed(_right_operand(scores)), "value": _right_operand(node)}
    if any(x.width != heads * x.shape[-1] for x in operands.values()):
        return None
    by_head = {name: reshape(x, (1, heads, TOKENS, x.shape[-1])) for name, x in operands.items()}
    mask = read(softmax["self"], scores, heads)
    return _attention(node, by_head, mask, mask.scale)


def _find_softmax(weights: Node) -> Node | None:
    """Returns the softmax over the keys that gives these attention weights, but for reshapes and casts."""
    if not _is_token_by_token(weights):
        return None
    while weights.op in ("aten.reshape.default", "aten._to_copy.default") and _is_token_by_token(weights["self"]):
        weights = weights["self"]
    if weights.op not in _SOFTMAXES or weights["dim"] not in (-1, len(weights.shape) - 1):
        return None
    return weights


def _find_scores(softmax: Node) -> Node | None:
    """Returns the matmul from which one chain of ops leads to the softmax."""
    scores: Node = softmax["self"]
    while scores.op not in _MATMULS:
        sources = [x for x in dict.fromkeys(scores.inputs) if x.varies == Varies.WITH_TOKENS]
        if len(sources) != 1:
            return None
        scores = sources[0]
        if not _is_token_by_token(scores) or scores.width != softmax.width:
            return None
    return scores


def _right_operand(matmul: Node) -> Node:
    operand: Node = matmul["other"] or matmul["mat2"]
    return operand


def _is_token_by_token(node: Node) -> bool:
    return node.shape[-2:] == (TOKENS, TOKENS) and node.varies == Varies.WITH_TOKENS


def _attention(node: Node, operands: dict[str, Any], mask: Mask, scale: float, **options: Any) -> Node:
    """Builds the op in place of `node`. Query, key and value must be [1, heads, tokens, dim]."""
    query = operands["query"]
    key = operands["key"]
    value = operands["value"]
    if any(len(x.shape) != 4 or x.shape[0] != 1 or x.shape[2] != TOKENS for x in (query, key, value)):
        raise DeploymentError("its attention does not run over the tokens of one sequence")
    as_rows = {"query": to_rows(query), "key": to_rows(key), "value": to_rows(value)}
    options |= {"scale": scale, "window": mask.window, "chunked": mask.chunked, "slopes": mask.slopes}
    return from_rows(rows("attention", node.width, **as_rows, kv_heads=key.shape[1], **options), node.shape)
