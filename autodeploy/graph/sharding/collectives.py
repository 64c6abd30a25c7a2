"""Places the all-reduces. They go into the plan that all ranks copy, so the ranks agree on them."""

from collections.abc import Collection

from autodeploy.graph.rewrite import Context, rewrite
from autodeploy.plan import Node, Plan, rows


def all_reduce(x: Node) -> Node:
    """Returns the sum of `x` over all ranks."""
    return rows("all_reduce", x.width, x=x)


def feeds_only_experts(node: Node, context: Context) -> bool:
    """Whether all that follows from this matmul of experts goes into the next matmul of the same experts.

    It then needs no all-reduce. Capture puts only the experts' own code between the two, and whatever that code makes
    of the slots of another rank's experts is dropped by the second matmul.
    """
    stack = [node]
    seen = {node}
    while stack:
        users = context.users[stack.pop()]
        if not users:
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


def merge_all_reduces(plan: Plan, sharded: Collection[Node]) -> int:
    """Moves all-reduces later, to where they are narrower or fewer.

    Args:
        plan: A plan with its collectives.
        sharded: The nodes of which ranks have only some columns. No all-reduce moves past them.
    """

    def merge(node: Node, context: Context) -> Node | None:
        if node.op == "mix":  # mix(all_reduce(a)) = all_reduce(mix(a))
            partial = _partial_sum(node["x"], context, sharded)
            if partial:
                return all_reduce(node.but(x=partial))
        if _is_plain_add(node) and node not in sharded:
            return _merge_at_add(node, context, sharded)
        return None

    return rewrite(plan, merge)


def _merge_at_add(node: Node, context: Context, sharded: Collection[Node]) -> Node | None:
    for left, right in _both_orders(node):
        b = _partial_sum(right, context, sharded)
        if b is None:
            continue
        a = _partial_sum(left, context, sharded)
        if a:  # all_reduce(a) + all_reduce(b) = all_reduce(a + b)
            return all_reduce(node.but(x=a, y=b))
        if not _is_plain_add(left) or not context.used_once(left):
            continue
        for rest, inner in _both_orders(left):
            a = _partial_sum(inner, context, sharded)
            if a:  # (rest + all_reduce(a)) + all_reduce(b) = rest + all_reduce(a + b)
                return node.but(x=rest, y=all_reduce(node.but(x=a, y=b)))
    return None


def _partial_sum(x: Node, context: Context, sharded: Collection[Node]) -> Node | None:
    """Returns a node whose all-reduce is `x`, if there is one and nothing else needs `x`."""
    if x.is_constant or x in sharded or not context.used_once(x):
        return None
    if x.op == "all_reduce":
        return x["x"]
    if x.op == "mul" and x["x"] is not x["y"]:  # all_reduce(a) * y = all_reduce(a * y)
        partial = _partial_sum(x["x"], context, sharded)
        if partial:
            return x.but(x=partial)
    return None


def _is_plain_add(node: Node) -> bool:
    return node.op == "add" and node["y"].shape == node.shape


def _both_orders(node: Node) -> list[tuple[Node, Node]]:
    return [(node["x"], node["y"]), (node["y"], node["x"])]
