"""Decides which of the checkpoint's matrices can be quantized, and which can take LoRA adapters."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from autodeploy.graph.rewrite import Context
from autodeploy.ops.lora import LoraTarget
from autodeploy.ops.weight_slices import WeightSlice, matrix_of, trace_weight_slices
from autodeploy.plan import Node, Plan, in_order

_NARROWEST = 32  # Thinner matrices save next to nothing, and are mostly gates, which rounding hurts.
_LORA_OPS = ("linear", "gated_linear")


def _weight_names(constant: Node) -> set[str]:
    return {node["name"] for node in in_order(constant) if node.op == "weight"}


def _uses(plan: Plan) -> Iterator[tuple[str, Node, WeightSlice | None]]:
    """Yields each use of a weight: its name, the op, and its slice of that op's matrix, or None for any other use."""
    for node in plan.runtime_nodes():
        for operand in node.inputs:
            if not operand.is_constant:
                continue
            slices = None
            if operand is matrix_of(node):
                slices = trace_weight_slices(operand, plan.tensors)
            if slices:
                yield from ((weight_slice.name, node, weight_slice) for weight_slice in slices)
            else:
                yield from ((name, node, None) for name in _weight_names(operand))


def quant_types_of(plan: Plan, matrix: Node) -> frozenset[str | None]:
    """Returns the quantization types of the weights in a matrix. Matmuls can be fused only if these are equal."""
    return frozenset(map(plan.coded.get, _weight_names(matrix)))


def choose_quantized(plan: Plan, kind: str, head: Node | None) -> set[str]:
    """Chooses the weights to quantize at load, and records them in `plan.coded`.

    Routers stay as they are. Embeddings and the output head get 8 bits, since every token's logit passes them directly.
    A weight is quantized only if all its uses agree on how.

    Args:
        plan: A canonical plan.
        kind: The quantization type of all other matrices.
        head: The matmul that gives the logits, if there is one.

    Returns:
        The names of the chosen weights that are stored as [..., inputs, outputs].
    """
    users = Context(plan).users
    choices: dict[str, set[tuple[str, bool] | None]] = defaultdict(set)  # The type, and whether it is transposed.
    for name, node, weight_slice in _uses(plan):
        is_router = any(user.op == "route" for user in users[node])
        if not weight_slice or is_router or min(map(len, weight_slice.index[-2:])) < _NARROWEST:
            choices[name].add(None)
        elif node.op == "embedding" or node is head:
            choices[name].add(("int8", weight_slice.transposed))
        else:
            choices[name].add((kind, weight_slice.transposed))
    plan.coded = {}
    transposed_names = set()
    for name, (choice, *conflicting) in choices.items():
        if choice is None or conflicting:
            continue
        quant_type, is_transposed = choice
        plan.coded[name] = quant_type
        if is_transposed:
            transposed_names.add(name)
    return transposed_names


def find_lora_targets(plans: Iterable[Plan], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, LoraTarget]:
    """Returns the weights that only plain matmuls multiply by, sorted by name.

    A lookup in a tied weight does not count: an adapter of the output head leaves the embeddings as they are.

    Args:
        plans: The plan of each rank.
        shapes: The shape of each weight before sharding.
    """
    orientations: dict[str, set[bool | None]] = defaultdict(set)  # Whether it is transposed. None is any other use.
    embedding_tables = set()
    for plan in plans:
        for name, node, weight_slice in _uses(plan):
            if node.op == "embedding":
                embedding_tables.add(name)
            elif weight_slice and node.op in _LORA_OPS:
                orientations[name].add(weight_slice.transposed)
            else:
                orientations[name].add(None)
    targets = {}
    for name, (is_transposed, *conflicting) in sorted(orientations.items()):
        if is_transposed is None or conflicting:
            continue
        outputs, inputs = shapes[name][:2]
        if is_transposed:
            outputs, inputs = inputs, outputs
        targets[name] = LoraTarget(outputs, inputs, is_transposed, name in embedding_tables)
    return targets


def attach_adapters(plan: Plan, names: Collection[str]) -> int:
    """Gives LoRA inputs to the matmuls of these weights, and returns their number.

    linear(x, w) -> linear(x, w, adapters), where each row takes the adapter of its request.
    """
    count = 0
    batch = Node("batch", ())
    on_logit_rows = plan.on_logit_rows()
    for node in plan.runtime_nodes():
        if node.op not in _LORA_OPS:
            continue
        slices = trace_weight_slices(node["weight"], plan.tensors) or ()
        if any(weight_slice.name in names for weight_slice in slices):
            adapters = Node("adapters", (), index=count)
            node.args |= {"adapters": adapters, "batch": batch, "on_logit_rows": node in on_logit_rows}
            count += 1
    return count
