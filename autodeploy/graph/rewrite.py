"""What passes are made of: applying a rule to every node, and trying a piece of the graph on made-up values."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.plan import Node, Plan, Varies, in_order, map_nodes, sized


class Context:
    """The plan as it stood when the pass began."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.order = plan.runtime_nodes()
        self.users: dict[Node, list[Node]] = defaultdict(list)
        for node in self.order:
            for source in dict.fromkeys(node.inputs):
                self.users[source].append(node)

    def used_once(self, node: Node) -> bool:
        return len(self.users[node]) == 1


Pass = Callable[[Plan], int]  # Rewrites the plan, and returns the number of matches.
Rule = Callable[[Node, Context], Node | None]  # Returns a node of equal value, or declines.


def rewrite(plan: Plan, rule: Rule) -> int:
    """Offers each node to the rule, inputs first."""
    context = Context(plan)
    replaced: dict[Node, Node] = {}
    for node in context.order:
        node.args = map_nodes(node.args, lambda x: replaced.get(x, x))
        if (new := rule(node, context)) is not None:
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
        stack += (fresh := [x for x in dict.fromkeys(node.inputs) if x not in seen and not x.is_constant])
        seen.update(fresh)


def rule(function: Rule) -> Pass:
    """Makes a pass of a rule."""
    return functools.wraps(function)(lambda plan: rewrite(plan, function))


def regions(root: Node, allowed: Callable[[Node], bool], max_size: int = 24) -> Iterator[tuple[Node, list[Node]]]:
    """Ways to see `root` as a function, made of allowed ops, of one node that varies with the tokens. Nearest first.

    Yields that node, and the region's other inputs.
    """
    inside: set[Node] = set()
    edge = [root]
    while len(inside) < max_size:
        # An op that is not allowed ends the region. The others are taken in, and the cut is judged afterwards.
        growing = [node for node in edge if node.varies == Varies.WITH_TOKENS and allowed(node)]
        if not growing:
            return
        inside.add(_latest(growing, allowed))
        edge = [node for node in in_order(root, lambda node: node not in inside) if node not in inside]
        varying = [node for node in edge if node.varies == Varies.WITH_TOKENS]
        if len(varying) == 1:
            yield varying[0], [node for node in edge if node is not varying[0]]


def _latest(nodes: list[Node], allowed: Callable[[Node], bool]) -> Node:
    """One of the nodes that none of the others reads through allowed ops."""
    read = {x for node in nodes for x in in_order(node, lambda x: not allowed(x))[:-1]} if len(nodes) > 1 else set()
    return next(node for node in nodes if node not in read)


def evaluate(root: Node, given: Mapping[Node, Tensor]) -> Tensor:
    """The value of `root`, when these nodes have these values."""
    values = dict(given)
    for node in in_order(root, given.__contains__):
        if node not in values:
            values[node] = ops.run(node, map_nodes(node.args, values.__getitem__))
    return values[root]


def random_value(node: Node, tokens: int, generator: torch.Generator) -> Tensor:
    shape = sized(node.shape, tokens)
    if node.dtype.is_floating_point or node.dtype.is_complex:
        return torch.rand(shape, generator=generator, dtype=node.dtype) + 0.5
    return torch.randint(2, shape, generator=generator).to(node.dtype)
