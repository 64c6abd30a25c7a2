"""Finds embeddings and products."""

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
    if node.op == "autodeploy.embedded.default" and is_activations(node):
        return in_place_of(node, "overlay", x=to_rows(node["x"]), batch=Node("batch", ()))
    if node.op == "aten.embedding.default" and is_fixed(node["weight"]) and node["indices"].width == 1:
        if node.token_axis is None:
            return None
        # Learnt positions end with their table. BERT's token types are looked up by position, and do not.
        if node.varies == Varies.WITH_POSITIONS and all(
            x.op != "aten.gather.default" for x in in_order(node["indices"])
        ):
            plan = context.plan
            count = node["weight"].shape[0]
            plan.max_positions = min(plan.max_positions or count, count)
        return in_place_of(node, "embedding", table=node["weight"], ids=to_rows(node["indices"]))
    return None


@rule
def match_linears(node: Node, context: Context) -> Node | None:
    if node.op == "aten.linear.default":
        x = node["input"]
        weight = node["weight"]
        bias = node["bias"]
    elif node.op == "aten.addmm.default" and node["alpha"] == node["beta"] == 1:
        x = node["mat1"]
        weight = transposed(node["mat2"])
        bias = node["self"]
    elif node.op in ("aten.mm.default", "aten.matmul.default", "aten.bmm.default"):
        return _as_product(node, node["self"], node["mat2"] or node["other"])
    else:
        return None
    if not (is_activations(x) and is_fixed(weight) and is_fixed(bias) and weight.shape[1:] == x.shape[-1:]):
        return None
    if x.width == x.shape[-1]:
        return in_place_of(node, "linear", x=to_rows(x), weight=weight, bias=optional_row(bias, node.shape))
    count = x.width // x.shape[-1]  # One matrix for each of a token's heads or streams.
    weight, bias = (y and expand(y, (count, *y.shape)) for y in (weight, bias))
    return in_place_of(node, "expert_linear", x=to_rows(x), weight=weight, bias=bias)


def _as_product(node: Node, left: Node, right: Node) -> Node | None:
    """x @ weight or weight @ x, where the weight may be a stack of matrices, one for each head."""
    if is_activations(left) and is_fixed(right) and left.shape[-1] > 0 and len(right.shape) > 1:
        x = left
        weight = transposed(right)
    elif is_activations(right) and is_fixed(left) and right.shape[-1] == TOKENS and len(left.shape) > 1:
        x = right
        weight = left
    else:
        return None
    outputs, depth = weight.shape[-2:]
    if x.width == depth and node.width == outputs:
        return in_place_of(node, "linear", x=to_rows(x), weight=reshape(weight, (outputs, depth)), bias=None)
    if x.shape[:-2] != node.shape[:-2] or TOKENS not in x.shape[-2:]:
        return None
    stack = reshape(expand(weight, (*x.shape[:-2], outputs, depth)), (x.width // depth, outputs, depth))
    return in_place_of(node, "expert_linear", x=to_rows(x), weight=stack)
