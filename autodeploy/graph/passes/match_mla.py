"""Latent attention: where keys and values are products of one narrow vector, that vector is all that is cached."""

import torch
from torch import Tensor

from autodeploy.graph.nodes import constant, gather, picks, reshape, transposed
from autodeploy.graph.rewrite import Context, rule
from autodeploy.plan import Node, rows


@rule
def match_latent_attention(node: Node, context: Context) -> Node | None:
    """With key = [K c, r] and value = V c: attend with [K' q, q's rest] to key [c, r] and value c, then apply V."""
    if node.op != "attention":
        return None
    plan = context.plan
    heads = node["kv_heads"]
    query = node["query"]
    (expanded, *others), value_index = picks(plan, node["value"])
    sources, key_index = picks(plan, node["key"])
    if others or expanded.op != "linear" or expanded["bias"] or expanded["activation"]:
        return None
    if len(sources) != 2 or expanded not in sources or query.width != node["key"].width:
        return None
    latent = expanded["x"]
    key_index = key_index.view(heads, -1)
    start = 0 if sources[0] is expanded else sources[0].width
    is_expanded = (key_index >= start) & (key_index < start + expanded.width)
    own = is_expanded[0]
    shared = key_index[0, ~is_expanded[0]]
    if not (is_expanded == own).all() or not (key_index[:, ~own] == shared).all():
        return None
    if 2 * latent.width + len(shared) >= node["key"].width + node["value"].width:
        return None

    def matrices(index: Tensor) -> Node:
        shape = (index.numel(), latent.width)
        picked = constant(plan, index.flatten())
        chosen = Node("aten.index_select.default", shape, self=expanded["weight"], dim=0, index=picked)
        return reshape(chosen, (heads, index.numel() // heads, latent.width))

    places = torch.arange(query.width).view(heads, -1)
    to_latent = transposed(matrices(key_index[:, own] - start))
    x = gather(plan, [query], places[:, own].flatten())
    absorbed = rows("expert_linear", heads * latent.width, x=x, weight=to_latent)
    index = torch.cat([torch.arange(absorbed.width).view(heads, -1), absorbed.width + places[:, ~own]], dim=1)
    operands = {
        "query": gather(plan, [absorbed, query], index.flatten()),
        "key": gather(plan, [latent, *sources], torch.cat([torch.arange(latent.width), latent.width + shared])),
        "value": latent,
    }
    attended = rows("attention", absorbed.width, **node.args | operands | {"kv_heads": 1})
    return rows("expert_linear", node.width, x=attended, weight=matrices(value_index))
