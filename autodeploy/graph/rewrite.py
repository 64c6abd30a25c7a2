"""The tools that passes are built from: applying a rule to every node, and running part of a plan on made-up values."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.plan import Node, Plan, Varies, in_order, map_nodes, sized


class Context:
    """What a rule may know of the plan, as it stood when the pass began.

    Attributes:
        plan: The plan.
        order: Its runtime nodes, inputs first.
        users: For each node, the runtime nodes that read it.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.order = plan.runtime_nodes()
        self.users: dict[Node, list[Node]] = defaultdict(list)
        for node in self.order:
            for source in dict.fromkeys(node.inputs):
                self.users[source].append(node)

    def used_once(self, node: Node) -> bool:
        """Whether exactly one node reads this one."""
        return len(self.users[node]) == 1


Pass = Callable[[Plan], int]  # Rewrites the plan, and returns the number of matches.
Rule = Callable[[Node, Context], Node | None]  # Returns a node of equal value, or None to decline.


def rewrite(plan: Plan, rule: Rule) -> int:
    """Offers each runtime node to the rule, inputs first, and returns how many nodes it replaced."""
    context = Context(plan)
    replaced: dict[Node, Node] = {}
    for node in context.order:
        node.args = map_nodes(node.args, lambda x: replaced.get(x, x))
        new = rule(node, context)
        if new is not None:
            assert new.shape == node.shape, f"{rule} turned {node} into {new}"
            replaced[node] = new
            context.users[new] = context.users[new] + context.users[node]
    plan.output = replaced.get(plan.output, plan.output)
    return len(replaced)


def substitute(plan: Plan, replacements: Mapping[Node, Node]) -> None:
    """Puts each new node in place of the old one everywhere, also among the inputs of new nodes."""
    plan.output = replacements.get(plan.output, plan.output)
    stack = [plan.output]
    seen = {plan.output}
    while stack:
        node = stack.pop()
        node.args = map_nodes(node.args, lambda x: replacements.get(x, x))
        for source in node.inputs:
            if source not in seen and not source.is_constant:
                seen.add(source)
                stack.append(source)


def rule(function: Rule) -> Pass:
    """A decorator that turns a rule into a pass of the same name.

    Args:
        function: Gets a node and the `Context`. It returns a node of the same value and shape, or None to decline.
    """

    @functools.wraps(function)
    def apply(plan: Plan) -> int:
        return rewrite(plan, function)

    return apply


def regions(root: Node, allowed: Callable[[Node], bool], max_size: int = 24) -> Iterator[tuple[Node, list[Node]]]:
    """Finds the subgraphs that compute `root` from just one node that varies with the tokens, smallest first.

    Args:
        root: The result of each subgraph.
        allowed: Whether a node may be part of one.
        max_size: The most nodes that one may have.

    Yields:
        The input that varies with the tokens, and the subgraph's other inputs.
    """
    inside: set[Node] = set()
    boundary = [root]
    while len(inside) < max_size:
        # An op that is not allowed ends the region. The others are taken in, and the boundary is judged afterwards.
        candidates = [node for node in boundary if node.varies == Varies.WITH_TOKENS and allowed(node)]
        if not candidates:
            return
        inside.add(_latest(candidates, allowed))
        boundary = [node for node in in_order(root, lambda node: node not in inside) if node not in inside]
        varying = [node for node in boundary if node.varies == Varies.WITH_TOKENS]
        if len(varying) == 1:
            yield varying[0], [node for node in boundary if node is not varying[0]]


def _latest(nodes: list[Node], allowed: Callable[[Node], bool]) -> Node:
    """Returns one of the nodes that none of the others reads through allowed ops."""
    if len(nodes) == 1:
        return nodes[0]
    read: set[Node] = set()
    for node in nodes:
        read.update(in_order(node, lambda x: not allowed(x))[:-1])
    return next(node for node in nodes if node not in read)


def evaluate(root: Node, given: Mapping[Node, Tensor]) -> Tensor:
    """Computes the value of `root` in PyTorch, when the nodes in `given` have those values."""
    values = dict(given)
    for node in in_order(root, given.__contains__):
        if node not in values:
            values[node] = ops.run(node, map_nodes(node.args, values.__getitem__))
    return values[root]


def random_value(node: Node, tokens: int, generator: torch.Generator) -> Tensor:
    """Returns a tensor that could be the node's in a step of so many tokens: floats around 1, or else 0 and 1."""
    shape = sized(node.shape, tokens)
    if node.dtype.is_floating_point or node.dtype.is_complex:
        return torch.rand(shape, generator=generator, dtype=node.dtype) + 0.5
    return torch.randint(2, shape, generator=generator).to(node.dtype)
