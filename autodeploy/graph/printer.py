"""Prints a plan as text, for `autodeploy inspect`."""

from typing import Any

from autodeploy.plan import IRREGULAR, TOKENS, Node, Plan, in_order

# A layer has one of these ops, which is how a plan is divided into layers.
_ATTENTION = (
    "autodeploy.attention.default",
    "aten.scaled_dot_product_attention.default",
    "paged_attention",
    "paged_compressed_attention",
)
_SCANS = ("autodeploy.scan.default", "scan")


def list_one_layer(plan: Plan) -> list[str]:
    """Returns one line per op, from one attention or scan to the next. A plan with fewer than two is listed whole."""
    nodes = plan.runtime_nodes()
    numbers = {node: number for number, node in enumerate(nodes)}
    layer_starts = [numbers[node] for node in nodes if node.op in _ATTENTION + _SCANS]
    if len(layer_starts) > 1:
        nodes = nodes[layer_starts[0] : layer_starts[1]]
    return [_format_node(node, numbers) for node in nodes if node.inputs]


def _format_node(node: Node, numbers: dict[Node, int]) -> str:
    shape = ", ".join(map(_format_size, node.shape))
    args = [f"{name}={_format_value(value, numbers)}" for name, value in node.args.items() if value is not None]
    return f"%{numbers[node]} [{shape}] = {node.op}({', '.join(args)})"


def _format_size(size: int) -> str:
    if size == TOKENS:
        return "T"
    if size == IRREGULAR:
        return "?"
    if size < 0:
        return f"{-size}T"
    return str(size)


def _format_value(value: Any, numbers: dict[Node, int]) -> str:
    if isinstance(value, list | tuple):
        items = [_format_value(item, numbers) for item in value]
        return f"[{', '.join(items)}]"
    if isinstance(value, float):
        return f"{value:g}"
    if not isinstance(value, Node):
        return str(value)
    if value.is_constant:
        weights = " | ".join(x["name"] for x in in_order(value) if x.op == "weight")
        return f"<{weights or 'constant'}>"
    if not value.inputs:
        return value.op
    return f"%{numbers[value]}"
