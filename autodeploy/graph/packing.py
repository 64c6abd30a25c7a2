"""Passes that let one row of tokens hold pieces of many sequences."""

import torch

from autodeploy import ops
from autodeploy.errors import DeploymentError
from autodeploy.graph.nodes import columns, from_rows, rows, to_rows
from autodeploy.graph.rewrite import Context, evaluate, random_value, rewrite, rule
from autodeploy.ops.layout import ATEN_LAYOUTS
from autodeploy.plan import TOKENS, CacheSpec, Node, Plan, Varies, in_order, map_nodes

_LAYOUTS = ATEN_LAYOUTS | {"to_rows", "from_rows"}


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
        if node.varies != Varies.WITH_POSITIONS or node.dtype != torch.float32 or TOKENS not in node.shape:
            return node
        source = node["x"] if node.op == "to_rows" else node
        if source not in lookups:
            lookups[source] = rows("embedding", node.width, table=to_rows(table_of(source)), ids=positions)
        return from_rows(lookups[source], node.shape) if source is node else lookups[source]

    steps = plan.steps()
    positions = next((node for node in steps if node.op == "positions"), None)
    if positions is None or positions.width > 1:
        return 0
    for node in steps:
        if node.varies == Varies.WITH_TOKENS:
            node.args = map_nodes(node.args, look_up)
    return len(lookups)


def cancel_layouts(plan: Plan) -> int:
    """Between two canonical ops, any run of views, transposes and slices -> nothing, or a range of columns."""
    plan.output = to_rows(plan.output)
    return rewrite(plan, _as_columns)


def _as_columns(node: Node, context: Context) -> Node | None:
    if node.op != "to_rows":
        return None
    chain = in_order(node, lambda x: x.op not in _LAYOUTS)
    first = next((x for x in chain if x.op == "from_rows"), None)
    if first is None or first["x"].dtype != node.dtype or any(x.shape.count(TOKENS) != 1 for x in chain):
        return None
    source = first["x"]
    numbered = torch.arange(3 * source.width, dtype=node.dtype).view(3, -1)
    result = evaluate(node, {source: numbered})
    start = int(result[0, 0])
    return columns(source, start, start + node.width) if result.equal(numbered[:, start : start + node.width]) else None


def check_tokens_apart(plan: Plan) -> int:
    """Refuses a plan in which an op left to PyTorch lets one token see another, as a running sum does.

    Each such op must give the same for three tokens at once as for each alone. Returns how many were tried.
    """
    generator, tried = torch.Generator().manual_seed(0), 0
    for node in plan.steps():
        if "." in node.op:
            tried += 1
            if not _keeps_tokens_apart(node, generator):
                raise DeploymentError(
                    f"its op {node.op} mixes tokens outside attention, so requests could not share a step"
                )
    return tried


def _keeps_tokens_apart(node: Node, generator: torch.Generator) -> bool:
    if TOKENS not in node.shape:
        return False
    values = {x: random_value(x, 3, generator) for x in node.inputs}

    def alone(token: int) -> torch.Tensor:
        cut = {x: v.narrow(x.shape.index(TOKENS), token, 1) if TOKENS in x.shape else v for x, v in values.items()}
        return ops.run(node, map_nodes(node.args, cut.__getitem__))

    try:
        joined = torch.cat([alone(token) for token in range(3)], node.shape.index(TOKENS))
        return torch.allclose(evaluate(node, values), joined, rtol=1e-4, atol=1e-5, equal_nan=True)
    except (RuntimeError, IndexError):
        return False


@rule
def attach_caches(node: Node, context: Context) -> Node | None:
    """attention(q, k, v) -> paged_attention(write_cache(q, k, v)). Each call has a cache of its own."""
    if node.op != "attention":
        return None
    caches, heads = context.plan.caches, node["kv_heads"]
    state = {"cache": Node("cache", (), index=len(caches)), "batch": Node("batch", ())}
    caches.append(CacheSpec(heads, node["key"].width // heads, node["value"].width // heads, node["window"]))
    query = rows(
        "write_cache", node["query"].width, **{name: node[name] for name in ("query", "key", "value")}, **state
    )
    options = {name: node[name] for name in ("scale", "window", "softcap", "sinks")}
    return rows("paged_attention", node.width, query=query, **state, **options)


def select_logit_rows(plan: Plan) -> int:
    """After the last attention no token needs another, so only the rows whose logits are wanted go on."""
    steps = plan.steps()
    on_all_tokens = {node for node in steps if node.varies != Varies.WITH_TOKENS or not node.inputs}
    for node in reversed(steps):
        if node in on_all_tokens or node.op in ("paged_attention", "overlay", "embedding"):
            on_all_tokens.update([node, *node.inputs])
    selected: dict[Node, Node] = {}

    def select(node: Node) -> Node:
        if node not in on_all_tokens or node.is_constant:
            return node
        if node not in selected:
            is_rows = "." not in node.op and node.op != "from_rows"
            x = node if is_rows else to_rows(node)
            kept = Node("select_rows", x.shape, x.dtype, x=x, batch=Node("batch", ()))
            selected[node] = kept if is_rows else from_rows(kept, node.shape)
        return selected[node]

    for node in steps:
        if node not in on_all_tokens:
            node.args = map_nodes(node.args, select)
    plan.output = select(plan.output)
    return len(selected)
