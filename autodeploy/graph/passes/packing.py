"""Passes that turn the plan of one sequence into that of a packed batch, which holds chunks of many sequences."""

from functools import cache

import torch

from autodeploy import ops
from autodeploy.errors import DeploymentError
from autodeploy.graph.nodes import constant_row, from_rows, full, is_fixed, is_in_row_layout, is_learnt, to_rows
from autodeploy.graph.rewrite import Context, evaluate, random_value, rewrite
from autodeploy.plan import CacheSpec, Node, Plan, Varies, in_order, map_nodes, rows

_WHOLE_SEQUENCE_OPS = ("length", "indices", "last_entries")
_CACHE_READERS = {
    "attention": "paged_attention",
    "compressed_attention": "paged_compressed_attention",
    "indexer": "select_keys",
}
_TEST_TOKENS = 3


def check_lengths(plan: Plan) -> int:
    """Rejects a plan that still uses the length of the sequence, or has a value that belongs to no one token."""
    for node in plan.runtime_nodes():
        is_per_token = node.token_axis is not None or node.op in ("batch", "state", *_WHOLE_SEQUENCE_OPS)
        if not is_per_token or any(x.op in _WHOLE_SEQUENCE_OPS for x in node.inputs):
            raise DeploymentError(f"its op {node.op} mixes tokens or depends on the length of the sequence")
    return 0


def tabulate_positions(plan: Plan) -> int:
    """Replaces what depends only on the positions with a lookup in a table.

    f(positions) -> f(0, 1, 2, ...)[positions], for learnt positions and for all else that is no sinusoid.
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

    @cache
    def rebuilt(node: Node) -> Node:
        return node.but(**map_nodes(node.args, look_up))

    def look_up(node: Node) -> Node:
        if node.varies != Varies.WITH_POSITIONS or node.dtype != torch.float32:
            return node
        source = node["x"] if node.op == "to_rows" else node
        if _repeats_a_constant(source) and positions:
            zeros = rows("embedding", node.width, table=full((1, node.width), 0), ids=positions, first=0)
            repeated = rows("add", node.width, x=zeros, y=constant_row(source["other"], source.shape))
            return repeated if is_in_row_layout(node) else from_rows(repeated, node.shape)
        if _spreads_over_weights(source):
            return rebuilt(node)
        if source.op == "filled" or any(x.op == "sinusoids" for x in in_order(source, lambda x: x.is_constant)):
            return node
        if source not in lookups:
            lookups[source] = rows("embedding", node.width, table=to_rows(table_of(source)), ids=positions)
        if is_in_row_layout(node):
            return lookups[source]
        return from_rows(lookups[source], node.shape)

    nodes = plan.runtime_nodes()
    positions = next((node for node in nodes if node.op == "positions"), None)
    if positions is None or positions.width > 1:
        return 0
    for node in nodes:
        if node.varies == Varies.WITH_TOKENS:
            node.args = map_nodes(node.args, look_up)
    return len(lookups)


def _repeats_a_constant(node: Node) -> bool:
    """Whether it is a constant that is expanded over the tokens, as capture writes that."""
    if node.op != "aten.add.Tensor" or node["self"].op != "filled" or node["self"]["value"]:
        return False
    return node["alpha"] == 1 and is_fixed(node["other"])


def _spreads_over_weights(root: Node) -> bool:
    """Whether it combines a few values for each position with weights, so that a table of those few is enough."""
    nodes = in_order(root, lambda node: node.is_constant)
    is_lookup = any(node.op in ("embedding", "aten.index_select.default", "aten.index.Tensor") for node in nodes)
    return root.width > 1 and any(map(is_learnt, nodes)) and not is_lookup


def check_tokens_apart(plan: Plan) -> int:
    """Rejects a plan in which an op left to PyTorch lets one token see another, as a running sum does.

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
    values = {x: random_value(x, _TEST_TOKENS, generator) for x in node.inputs}

    def run_alone(token: int) -> torch.Tensor:
        own_values = dict(values)
        for x, value in values.items():
            if x.token_axis is not None:
                own_values[x] = value.chunk(_TEST_TOKENS, x.token_axis)[token]
        return ops.run(node, map_nodes(node.args, own_values.__getitem__))

    try:
        joined = torch.cat([run_alone(token) for token in range(_TEST_TOKENS)], node.token_axis or 0)
        return torch.allclose(evaluate(node, values), joined, rtol=1e-4, atol=1e-5, equal_nan=True)
    except (RuntimeError, IndexError):
        return False


def attach_caches(plan: Plan) -> int:
    """Gives each attention a paged KV cache, and returns the number of caches.

    attention(q, k, v) -> paged_attention(write_cache(q, k, v)). A layer that reuses keys and values only reads.
    indexer(q, k) -> select_keys(write_cache(q, k)), with a cache that has no values.
    """
    writers: dict[tuple[Node, Node], Node] = {}

    def attach(node: Node, context: Context) -> Node | None:
        if node.op not in _CACHE_READERS:
            return None
        query = node["query"]
        key = node["key"]
        value = node["value"]
        heads = node["kv_heads"] or 1
        spec = CacheSpec(heads, key.width // heads, value.width // heads if value else 0, node["window"])
        writer = writers.get((key, value))
        # A cache is shared only if the query depends on its writer, which makes sure that the writer has run.
        if writer is None or plan.caches[writer["cache"]["index"]] != spec or writer not in in_order(query):
            state = {"cache": Node("cache", (), index=len(plan.caches)), "batch": Node("batch", ())}
            plan.caches.append(spec)
            writer = rows("write_cache", query.width, query=query, key=key, value=value, **state)
            writers[key, value] = writer
            query = writer  # The op passes the query on.
        options = {name: x for name, x in node.args.items() if name not in ("query", "key", "value", "kv_heads")}
        return rows(
            _CACHE_READERS[node.op], node.width, query=query, cache=writer["cache"], batch=writer["batch"], **options
        )

    rewrite(plan, attach)
    return len(plan.caches)


def select_logit_rows(plan: Plan) -> int:
    """Drops the rows whose logits are not wanted after the last attention or recurrence, where no token needs them."""
    nodes = plan.runtime_nodes()
    on_all_tokens = {node for node in nodes if node.varies != Varies.WITH_TOKENS or not node.inputs}
    for node in reversed(nodes):
        if node in on_all_tokens or node["batch"] or node.op == "embedding":
            on_all_tokens.update([node, *node.inputs])
    selected: dict[Node, Node] = {}

    def select(node: Node) -> Node:
        if node not in on_all_tokens or node.is_constant:
            return node
        if node not in selected:
            selected[node] = _select_rows(node)
        return selected[node]

    for node in nodes:
        if node not in on_all_tokens:
            node.args = map_nodes(node.args, select)
    plan.output = select(plan.output)
    return len(selected)


def _select_rows(node: Node) -> Node:
    if is_in_row_layout(node):
        return Node("select_rows", node.shape, node.dtype, x=node, batch=Node("batch", ()))
    return from_rows(_select_rows(to_rows(node)), node.shape)
