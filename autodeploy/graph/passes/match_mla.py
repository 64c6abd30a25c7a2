"""Finds multi-head latent attention (MLA), whose keys and values are projections of one narrow vector.

The pass absorbs those projections into the query and the output, so that only the narrow vector is cached.
"""

import torch
from torch import Tensor

from autodeploy.graph.nodes import constant, gather, picks, reshape, transposed
from autodeploy.graph.rewrite import Context, rule
from autodeploy.plan import Node, Plan, rows


@rule
def match_latent_attention(node: Node, context: Context) -> Node | None:
    """Rewrites an attention with key = [K c, r] and value = V c, where c is the latent and all heads share r.

    The new attention has query [K' q, the rest of q], key [c, r] and value c. V is applied to its result.
    """
    if node.op != "attention":
        return None
    plan = context.plan
    heads = node["kv_heads"]
    query = node["query"]
    value_sources, value_index = picks(plan, node["value"])
    key_sources, key_index = picks(plan, node["key"])
    projection = value_sources[0]  # [K; V] c
    if len(value_sources) != 1 or projection.op != "linear" or projection["bias"] or projection["activation"]:
        return None
    if len(key_sources) != 2 or projection not in key_sources or query.width != node["key"].width:
        return None

    # Every head's key must have K c in the same columns, and the same r in the others.
    key_index = key_index.view(heads, -1)
    start = 0 if key_sources[0] is projection else key_sources[0].width
    is_projected_by_head = (key_index >= start) & (key_index < start + projection.width)
    is_projected = is_projected_by_head[0]
    shared_index = key_index[0, ~is_projected]
    if not (is_projected_by_head == is_projected).all() or not (key_index[:, ~is_projected] == shared_index).all():
        return None
    latent = projection["x"]
    if 2 * latent.width + len(shared_index) >= node["key"].width + node["value"].width:
        return None  # The cache would be no smaller.

    query_index = torch.arange(query.width).view(heads, -1)
    key_matrices = _matrix_per_head(plan, projection, key_index[:, is_projected] - start, heads)
    query_part = gather(plan, [query], query_index[:, is_projected].flatten())
    absorbed = rows("expert_linear", heads * latent.width, x=query_part, weight=transposed(key_matrices))
    absorbed_index = torch.arange(absorbed.width).view(heads, -1)
    new_query_index = torch.cat([absorbed_index, absorbed.width + query_index[:, ~is_projected]], dim=1)
    new_key_index = torch.cat([torch.arange(latent.width), latent.width + shared_index])
    changes = {
        "query": gather(plan, [absorbed, query], new_query_index.flatten()),
        "key": gather(plan, [latent, *key_sources], new_key_index),
        "value": latent,
        "kv_heads": 1,
    }
    attended = rows("attention", absorbed.width, **node.args | changes)
    value_matrices = _matrix_per_head(plan, projection, value_index, heads)
    return rows("expert_linear", node.width, x=attended, weight=value_matrices)


def _matrix_per_head(plan: Plan, linear: Node, index: Tensor, heads: int) -> Node:
    """Returns these rows of a linear's weight as [heads, outputs, inputs]."""
    inputs = linear["x"].width
    index_node = constant(plan, index.flatten())
    chosen = Node("aten.index_select.default", (index.numel(), inputs), self=linear["weight"], dim=0, index=index_node)
    return reshape(chosen, (heads, index.numel() // heads, inputs))
