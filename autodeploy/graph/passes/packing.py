"""Passes that let one row of tokens hold pieces of many sequences."""

import torch

from autodeploy import ops
from autodeploy.errors import DeploymentError
from autodeploy.graph.nodes import from_rows, to_rows
from autodeploy.graph.rewrite import Context, evaluate, random_value, rewrite
from autodeploy.plan import CacheSpec, Node, Plan, Varies, in_order, map_nodes, rows

_OF_WHOLE_SEQUENCES = ("length", "indices", "last_entries")


def check_lengths(plan: Plan) -> int:
    """Refuses a plan that still uses the length of the sequence, or has a value that belongs to no one token."""
    for node in plan.runtime_nodes():
        is_apart = node.token_axis is not None or node.op in ("batch", "state", *_OF_WHOLE_SEQUENCES)
        if not is_apart or any(x.op in _OF_WHOLE_SEQUENCES for x in node.inputs):
            raise DeploymentError(f"its op {node.op} mixes tokens or depends on the length of the sequence")
    return 0


def tabulate_positions(plan: Plan) -> int:
    """f(positions) -> f(0, 1, 2, ...)[positions], for RoPE's cos and sin of any scaling and for learnt positions.

    A table is the model's own code run once over the longest sequence, so a lookup is all that is left for a step.
    """
    tables: dict[Node, Node] = {}

    def table_of(root: Node) -> Node:
        for node in in_order(root, lambda node: node.is_constant or node in tables):
            if node.op == "positions":
                tables[node] = Node("all_positions", node.shape, node.dtype)
            elif not node.is_constant and node not in tables:
                tables[node] = node.but(**map_nodes(node.args, lambda x: tables.get(x, x)))
        return tables[root]

    lookups: dict[Node, Node] = {}

    def look_up(node: Node) -> Node:
        if node.varies != Varies.WITH_POSITIONS or node.dtype != torch.float32:
            return node
        source = node["x"] if node.op == "to_rows" else node
        if source.op == "filled":
            return node
        if source not in lookups:
            lookups[source] = rows("embedding", node.width, table=to_rows(table_of(source)), ids=positions)
        return from_rows(lookups[source], node.shape) if source is node else lookups[source]

    steps = plan.runtime_nodes()
    positions = next((node for node in steps if node.op == "positions"), None)
    if positions is None or positions.width > 1:
        return 0
    for node in steps:
        if node.varies == Varies.WITH_TOKENS:
            node.args = map_nodes(node.args, look_up)
    return len(lookups)


def check_tokens_apart(plan: Plan) -> int:
    """Refuses a plan in which an op left to PyTorch lets one token see another, as a running sum does.

    Each such op must give the same for three tokens at once as for each alone. Returns how many were tried.
    """
    generator = torch.Generator().manual_seed(0)
    tried = 0
    for node in plan.runtime_nodes():
        if "." in node.op:
            tried += 1
            if not _keeps_tokens_apart(node, generator):
                raise DeploymentError(
                    f"its op {node.op} mixes tokens outside attention, so requests could not share a step"
                )
    return tried


def _keeps_tokens_apart(node: Node, generator: torch.Generator) -> bool:
    values = {x: random_value(x, 3, generator) for x in node.inputs}

    def alone(token: int) -> torch.Tensor:
        cut = {x: v if x.token_axis is None else v.chunk(3, x.token_axis)[token] for x, v in values.items()}
        return ops.run(node, map_nodes(node.args, cut.__getitem__))

    try:
        joined = torch.cat([alone(token) for token in range(3)], node.token_axis or 0)
        return torch.allclose(evaluate(node, values), joined, rtol=1e-4, atol=1e-5, equal_nan=True)
    except (RuntimeError, IndexError):
        return False


def attach_caches(plan: Plan) -> int:
    """attention(q, k, v) -> paged_attention(write_cache(q, k, v)). A layer that reuses keys and values only reads."""
    writers: dict[tuple[Node, Node], Node] = {}

    def attach(node: Node, context: Context) -> Node | None:
        if node.op != "attention":
            return None
        query = node["query"]
        key = node["key"]
        value = node["value"]
        heads = node["kv_heads"]
        spec = CacheSpec(heads, key.width // heads, value.width // heads, node["window"])
        writer = writers.get((key, value))
        if writer is None or plan.caches[writer["cache"]["index"]] != spec or writer not in in_order(query):
            state = {"cache": Node("cache", (), index=len(plan.caches)), "batch": Node("batch", ())}
            plan.caches.append(spec)
            query = writer = writers[key, value] = rows(
                "write_cache", query.width, query=query, key=key, value=value, **state
            )
        options = {name: node[name] for name in ("scale", "window", "softcap", "sinks", "chunked", "slopes")}
        return rows("paged_attention", node.width, query=query, cache=writer["cache"], batch=writer["batch"], **options)

    rewrite(plan, attach)
    return len(plan.caches)


def select_logit_rows(plan: Plan) -> int:
    """After the last attention or recurrence no token needs another, so only rows whose logits are wanted go on."""
    steps = plan.runtime_nodes()
    on_all_tokens = {node for node in steps if node.varies != Varies.WITH_TOKENS or not node.inputs}
    for node in reversed(steps):
        if node in on_all_tokens or node["batch"] or node.op == "embedding":
            on_all_tokens.update([node, *node.inputs])
    selected: dict[Node, Node] = {}

    def select(node: Node) -> Node:
        if node not in on_all_tokens or node.is_constant:
            return node
        if node not in selected:
            is_rows = "." not in node.op and node.op not in ("from_rows", "filled")
            x = node if is_rows else to_rows(node)
            kept = Node("select_rows", x.shape, x.dtype, x=x, batch=Node("batch", ()))
            selected[node] = kept if is_rows else from_rows(kept, node.shape)
        return selected[node]

    for node in steps:
        if node not in on_all_tokens:
            node.args = map_nodes(node.args, select)
    plan.output = select(plan.output)
    return len(selected)
