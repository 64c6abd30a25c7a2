"""Passes that remove needless work between canonical ops."""

from typing import Any

import torch
from torch import Tensor

from autodeploy.graph.nodes import gather, identity_of, to_rows
from autodeploy.graph.rewrite import Context, evaluate, rewrite
from autodeploy.ops import layout
from autodeploy.plan import Node, Plan, in_order, map_nodes

_MOVING_OPS = layout.ATEN_LAYOUTS | layout.ATEN_JOINS | {"to_rows"}  # They move values, and compute nothing.
_TEST_TOKENS = 3


def cancel_layouts(plan: Plan) -> int:
    """Replaces the views, transposes, slices and joins between canonical ops with nothing, columns, or a gather."""
    plan.output = to_rows(plan.output)
    return rewrite(plan, _as_gather)


def _as_gather(node: Node, context: Context) -> Node | None:
    if node.op != "to_rows":
        return None
    chain = in_order(node, lambda x: x.op not in _MOVING_OPS)
    leaves = [x for x in chain if x.op not in _MOVING_OPS]
    if any(x.token_axis is None for x in chain) or any(x.op not in ("from_rows", "filled") for x in leaves):
        return None
    sources = list(dict.fromkeys(x["x"] for x in leaves if x.op == "from_rows"))
    if not sources or any(source.dtype != sources[0].dtype for source in sources):
        return None
    index = _find_columns(node, leaves, sources)
    if index is None:
        return None
    new = gather(context.plan, sources, index)
    is_cast = any(x.dtype != sources[0].dtype for x in leaves)
    if is_cast or (new.op == "gather" and new.dtype != torch.float32):
        return None
    return new


def _find_columns(root: Node, leaves: list[Node], sources: list[Node]) -> Tensor | None:
    """Returns the columns of the concatenated sources that make up `root`, if they are the same for every token.

    Each value of a few tokens gets a number. Where the numbers end up shows what the ops in between do.
    """
    widths = [source.width for source in sources]
    numbers = torch.arange(_TEST_TOKENS * sum(widths)).view(_TEST_TOKENS, -1)
    numbers_of = dict(zip(sources, numbers.split(widths, dim=1), strict=True))
    given = {}
    for leaf in leaves:
        no_column = torch.full((_TEST_TOKENS, leaf.width), -1)  # For a "filled" leaf, which has no source.
        given[leaf] = layout.from_rows(numbers_of.get(leaf["x"], no_column), leaf.shape, torch.int64)
    index = evaluate(root, given) - numbers[:, :1]
    if (index == index[0]).all() and 0 <= index.min() <= index.max() < sum(widths):
        return index[0]
    return None


def merge_duplicates(plan: Plan) -> int:
    """Merges nodes that compute the same value. This is how layers that share keys and values are recognized."""
    by_identity: dict[Any, Node] = {}
    merged: dict[Node, Node] = {}
    for node in in_order(plan.output):
        node.args = map_nodes(node.args, merged.__getitem__)
        merged[node] = by_identity.setdefault(identity_of(node), node)
    return len(merged) - len(by_identity)
