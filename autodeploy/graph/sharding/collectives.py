"""Places the collectives. The plan that results is the pattern for all ranks, so they agree on them."""

from collections.abc import Collection

from autodeploy.graph.rewrite import Context, rewrite
from autodeploy.plan import Node, Plan, rows


def all_reduce(x: Node) -> Node:
    return rows("all_reduce", x.width, x=x)


def feeds_only_experts(node: Node, context: Context) -> bool:
    """Whether all that follows from this product of experts goes into the same experts' next.

    Capture puts only the experts' own code between the two. What it makes of another rank's slots is thus dropped.
    """
    stack = [node]
    seen = {node}
    while stack:
        if not (users := context.users[stack.pop()]):
            return False
        for user in users:
            if user.op == "expert_linear" and user["ids"] is node["ids"]:
                if user["weight"].shape[0] != node["weight"].shape[0]:
                    return False
            elif user.op in ("linear", "expert_linear", "mix", "attention") or user["batch"]:
                return False
            elif user not in seen:
                seen.add(user)
                stack.append(user)
    return True


def merge_sums(plan: Plan, divided: Collection[Node]) -> int:
    """Moves all-reduces down to where they are narrower or fewer. Ranks have only some columns of `divided` nodes."""

    def merge(node: Node, context: Context) -> Node | None:
        def term(x: Node) -> Node | None:
            """What adds up to `x` over the ranks, if nothing else needs `x`."""
            if x.is_constant or x in divided or not context.used_once(x):
                return None
            if x.op == "mul" and x["x"] is not x["y"] and (scaled := term(x["x"])):
                return x.but(x=scaled)
            return x["x"] if x.op == "all_reduce" else None

        if node.op == "mix" and (mixed := term(node["x"])):
            return all_reduce(node.but(x=mixed))
        if not _is_sum(node) or node in divided:
            return None
        for left, right in _both_ways(node):
            if not (last := term(right)):
                continue
            if first := term(left):  # sum(a) + sum(b) = sum(a + b)
                return all_reduce(node.but(x=first, y=last))
            for rest, inner in _both_ways(left) if _is_sum(left) and context.used_once(left) else ():
                if first := term(inner):  # (r + sum(a)) + sum(b) = r + sum(a + b)
                    return node.but(x=rest, y=all_reduce(node.but(x=first, y=last)))
        return None

    return rewrite(plan, merge)


def _is_sum(node: Node) -> bool:
    return node.op == "add" and node["y"].shape == node.shape


def _both_ways(node: Node) -> list[tuple[Node, Node]]:
    return [(node["x"], node["y"]), (node["y"], node["x"])]
