"""Finds embedding lookups, and matmuls of activations with weights."""

from autodeploy.graph.nodes import (
    expand,
    in_place_of,
    is_activations,
    is_fixed,
    optional_row,
    reshape,
    to_rows,
    transposed,
)
from autodeploy.graph.rewrite import Context, rule
from autodeploy.plan import TOKENS, Node, Varies, in_order


@rule
def match_embeddings(node: Node, context: Context) -> Node | None:
    """Turns a lookup into "embedding", and the marker after the token embedding into "overlay"."""
    if node.op == "autodeploy.embedded.default" and is_activations(node):
        return in_place_of(node, "overlay", x=to_rows(node["x"]), batch=Node("batch", ()))
    if node.op != "aten.embedding.default" or node.token_axis is None:
        return None
    if not is_fixed(node["weight"]) or node["indices"].width != 1:
        return None
    if _is_position_embedding(node):  # No sequence can be longer than its table.
        plan = context.plan
        num_positions = node["weight"].shape[0]
        plan.max_positions = min(plan.max_positions or num_positions, num_positions)
    return in_place_of(node, "embedding", table=node["weight"], ids=to_rows(node["indices"]))


def _is_position_embedding(lookup: Node) -> bool:
    """Whether it looks up learnt positions. BERT's token types depend on the position too, but through a gather."""
    if lookup.varies != Varies.WITH_POSITIONS:
        return False
    return all(x.op != "aten.gather.default" for x in in_order(lookup["indices"]))


@rule
def match_linears(node: Node, context: Context) -> Node | None:
    """Turns a matmul with a weight into "linear", or into "expert_linear" where a token has several rows."""
    if node.op == "aten.linear.default":
        return _from_linear(node, node["input"], node["weight"], node["bias"])
    if node.op == "aten.addmm.default" and node["alpha"] == node["beta"] == 1:
        return _from_linear(node, node["mat1"], transposed(node["mat2"]), node["self"])
    if node.op in ("aten.mm.default", "aten.matmul.default", "aten.bmm.default"):
        return _from_matmul(node, node["self"], node["mat2"] or node["other"])
    return None


def _from_linear(node: Node, x: Node, weight: Node, bias: Node | None) -> Node | None:
    """Matches x @ weight.T + bias."""
    if not (is_activations(x) and is_fixed(weight) and is_fixed(bias) and weight.shape[1:] == x.shape[-1:]):
        return None
    if x.width == x.shape[-1]:
        return in_place_of(node, "linear", x=to_rows(x), weight=weight, bias=optional_row(bias, node.shape))
    count = x.width // x.shape[-1]  # One matrix for each of a token's heads or streams.
    weight = expand(weight, (count, *weight.shape))
    if bias is not None:
        bias = expand(bias, (count, *bias.shape))
    return in_place_of(node, "expert_linear", x=to_rows(x), weight=weight, bias=bias)


def _from_matmul(node: Node, left: Node, right: Node) -> Node | None:
    """Matches x @ weight or weight @ x, where the weight may be a stack of matrices, one for each head."""
    if is_activations(left) and is_fixed(right) and left.shape[-1] > 0 and len(right.shape) > 1:
        x = left
        weight = transposed(right)
    elif is_activations(right) and is_fixed(left) and right.shape[-1] == TOKENS and len(left.shape) > 1:
        x = right
        weight = left
    else:
        return None
    outputs, inputs = weight.shape[-2:]
    if x.width == inputs and node.width == outputs:
        return in_place_of(node, "linear", x=to_rows(x), weight=reshape(weight, (outputs, inputs)), bias=None)
    if x is left and len(weight.shape) == 2:
        return _from_linear(node, x, weight, None)
    if x.shape[:-2] != node.shape[:-2] or TOKENS not in x.shape[-2:]:
        return None
    broadcast = expand(weight, (*x.shape[:-2], outputs, inputs))
    stack = reshape(broadcast, (x.width // inputs, outputs, inputs))
    return in_place_of(node, "expert_linear", x=to_rows(x), weight=stack)
