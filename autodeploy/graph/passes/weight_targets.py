"""Which of the checkpoint's matrices can be quantized, and which can take adapters."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from autodeploy.graph.rewrite import Context
from autodeploy.ops.lora import LoraTarget
from autodeploy.ops.weight_slices import WeightSlice, matrix_of, trace_weight_slices
from autodeploy.plan import Node, Plan, in_order

_NARROWEST = 32  # Thinner matrices save next to nothing, and are mostly gates, which rounding hurts.
_ADAPTED = ("linear", "gated_linear")


def _weights(constant: Node) -> set[str]:
    return {node["name"] for node in in_order(constant) if node.op == "weight"}


def _uses(plan: Plan) -> Iterator[tuple[str, Node, WeightSlice | None]]:
    """Each weight, an op that it reaches, and how it is part of that op's matrix, if it plainly is."""
    for node in plan.runtime_nodes():
        for constant in (x for x in node.inputs if x.is_constant):
            cuts = trace_weight_slices(constant, plan.tensors) if constant is matrix_of(node) else None
            yield from ((cut.name, node, cut) for cut in cuts or ())
            yield from ((name, node, None) for name in (() if cuts else _weights(constant)))


def kind_of(plan: Plan, matrix: Node) -> frozenset[str | None]:
    """Products can share one matrix only if this is equal."""
    return frozenset(map(plan.coded.get, _weights(matrix)))


def choose_quantized(plan: Plan, kind: str, head: Node | None) -> set[str]:
    """Fills in `plan.coded`, and returns those of its weights that are [..., inputs, outputs].

    Routers stay as they are. Embeddings and the output head get 8 bits, since every token's logit passes them directly.
    """
    users = Context(plan).users
    choices: dict[str, set[tuple[str, bool] | None]] = defaultdict(set)
    for name, node, cut in _uses(plan):
        is_router = any(user.op == "route" for user in users[node])
        if not cut or is_router or min(map(len, cut.index[-2:])) < _NARROWEST:
            choices[name].add(None)
        else:
            choices[name].add(("int8" if node.op == "embedding" or node is head else kind, cut.transposed))
    chosen = {name: choice for name, own in choices.items() if len(own) == 1 and (choice := own.pop())}
    plan.coded = {name: kind for name, (kind, _) in chosen.items()}
    return {name for name, (_, transposed) in chosen.items() if transposed}


def adaptable(plans: Iterable[Plan], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, LoraTarget]:
    """The weights that only plain products multiply by.

    A lookup in a tied weight does not count: an adapter of the output head leaves the embeddings as they are.
    """
    ways: dict[str, set[bool | None]] = defaultdict(set)
    tables = set()
    for name, node, cut in (use for plan in plans for use in _uses(plan)):
        if node.op == "embedding":
            tables.add(name)
        else:
            ways[name].add(cut.transposed if cut and node.op in _ADAPTED else None)
    plain = {name: True in own for name, own in sorted(ways.items()) if len(own) == 1 and None not in own}
    return {
        name: LoraTarget(shapes[name][flipped], shapes[name][not flipped], flipped, name in tables)
        for name, flipped in plain.items()
    }


def attach_adapters(plan: Plan, names: Collection[str]) -> int:
    """linear(x, w) -> linear(x, w, adapters), where each row takes the adapter of its request."""
    count = 0
    batch = Node("batch", ())
    on_logit_rows = plan.on_logit_rows()
    for node in plan.runtime_nodes():
        if node.op in _ADAPTED and any(
            cut.name in names for cut in trace_weight_slices(node["weight"], plan.tensors) or ()
        ):
            adapters = Node("adapters", (), index=count)
            node.args |= {"adapters": adapters, "batch": batch, "on_logit_rows": node in on_logit_rows}
            count += 1
    return count
