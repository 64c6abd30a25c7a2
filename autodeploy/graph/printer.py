"""A plan as text."""

from typing import Any

from autodeploy.plan import IRREGULAR, TOKENS, Node, Plan, in_order

_ATTENTION = ("autodeploy.attention.default", "aten.scaled_dot_product_attention.default", "paged_attention")
_SCANS = ("autodeploy.scan.default", "scan")


def _size_text(size: int) -> str:
    return {TOKENS: "T", IRREGULAR: "?"}.get(size) or (f"{-size}T" if size < 0 else str(size))


def list_one_layer(plan: Plan) -> list[str]:
    """One line per op, from one attention or scan up to the next. A plan with fewer than two is listed whole."""
    steps = plan.runtime_nodes()
    marks = [index for index, node in enumerate(steps) if node.op in _ATTENTION + _SCANS]
    numbers = {node: index for index, node in enumerate(steps)}

    def show(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(show, value))}]"
        if not isinstance(value, Node):
            return f"{value:g}" if isinstance(value, float) else str(value)
        if value.is_constant:
            return "<" + (" | ".join(x["name"] for x in in_order(value) if x.op == "weight") or "constant") + ">"
        return f"%{numbers[value]}" if value.inputs else value.op

    def line(node: Node) -> str:
        shape = ", ".join(map(_size_text, node.shape))
        args = ", ".join(f"{name}={show(value)}" for name, value in node.args.items() if value is not None)
        return f"%{numbers[node]} [{shape}] = {node.op}({args})"

    return [line(node) for node in (steps[marks[0] : marks[1]] if len(marks) > 1 else steps) if node.inputs]
