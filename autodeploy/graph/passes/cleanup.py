"""Passes that tidy up between canonical ops."""

from typing import Any

import torch

from autodeploy.graph.nodes import gather, identity_of, to_rows
from autodeploy.graph.rewrite import Context, evaluate, rewrite
from autodeploy.ops import layout
from autodeploy.plan import Node, Plan, in_order, map_nodes

_MOVES = layout.ATEN_LAYOUTS | layout.ATEN_JOINS | {"to_rows"}


def cancel_layouts(plan: Plan) -> int:
    """Between canonical ops, any views, transposes, slices and joins -> nothing, a range of columns, or a gather."""
    plan.output = to_rows(plan.output)
    return rewrite(plan, _as_gather)


def _as_gather(node: Node, context: Context) -> Node | None:
    if node.op != "to_rows":
        return None
    chain = in_order(node, lambda x: x.op not in _MOVES)
    leaves = [x for x in chain if x.op not in _MOVES]
    if any(x.token_axis is None for x in chain) or any(x.op not in ("from_rows", "filled") for x in leaves):
        return None
    sources = list(dict.fromkeys(x["x"] for x in leaves if x.op == "from_rows"))
    if not sources or any(source.dtype != sources[0].dtype for source in sources):
        return None
    # Each value of three tokens gets a number. Where the numbers end up shows what the chain does.
    widths = [source.width for source in sources]
    numbers = torch.arange(3 * sum(widths)).view(3, -1)
    numbered = dict(zip(sources, numbers.split(widths, dim=1), strict=True))
    given = {
        x: layout.from_rows(numbered.get(x["x"], torch.full((3, x.width), -1)), x.shape, torch.int64) for x in leaves
    }
    index = evaluate(node, given) - numbers[:, :1]
    if not ((index == index[0]).all() and 0 <= index.min() <= index.max() < sum(widths)):
        return None
    new = gather(context.plan, sources, index[0])
    keeps_values = all(x.dtype == sources[0].dtype for x in leaves)
    return new if keeps_values and (new.dtype == torch.float32 or new.op != "gather") else None


def merge_duplicates(plan: Plan) -> int:
    """Nodes that compute the same -> one. Layers that share keys and values are known by that."""
    known: dict[Any, Node] = {}
    merged: dict[Node, Node] = {}
    for node in in_order(plan.output):
        node.args = map_nodes(node.args, merged.__getitem__)
        merged[node] = known.setdefault(identity_of(node), node)
    return len(merged) - len(known)
