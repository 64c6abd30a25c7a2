"""Tensor parallelism: makes a plan for each rank out of one, before caches are attached."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from autodeploy.errors import DeploymentError
from autodeploy.graph.nodes import aten, from_rows, full, gather, picks, to_rows
from autodeploy.graph.sharding.assignment import ShardingPlan
from autodeploy.graph.sharding.rules import NodeShard
from autodeploy.graph.sharding.weights import stretches_of
from autodeploy.ops import COLLECTIVES
from autodeploy.plan import TOKENS, Node, in_order, map_nodes, rows


class RankPlan:
    """One rank's copy of the plan that `Work` has prepared."""

    def __init__(self, work: ShardingPlan, rank: int) -> None:
        self._work = work
        self._rank = rank
        self._own: dict[Node, Node] = {}
        self._taken: dict[tuple[Node, tuple[range, ...]], Node] = {}  # Layers that share keys must get one node.
        self._shifted: dict[tuple[Node, int], Node] = {}
        self.plan = replace(work.plan, caches=[], states=list(work.plan.states))  # All add to one `tensors`.
        self.whole_constants: set[Node] = set()
        steps = work.plan.runtime_nodes()
        for node in steps:
            self._own[node] = self._build(node, share) if (share := self._share(node)) else self._copy(node)
            self.whole_constants.update(x for x in self._own[node].inputs if x.is_constant and x in node.inputs)
        self.plan.output = self._own[work.plan.output]
        self._origins = {self._own[node]: node for node in steps if node.op in COLLECTIVES}

    def collectives(self) -> list[tuple[Node, bool]]:
        """In the order in which they now run: which one it is, and whether it runs on the logit rows."""
        steps = self.plan.runtime_nodes()
        on_logit_rows = self.plan.on_logit_rows()
        return [(self._origins[node], node in on_logit_rows) for node in steps if node.op in COLLECTIVES]

    def _share(self, node: Node) -> NodeShard | None:
        return self._work.shares[node][self._rank] if node in self._work.shares else None

    def _copy(self, node: Node) -> Node:
        return node.but(**map_nodes(node.args, lambda x: self._own.get(x, x)))

    def _build(self, node: Node, share: NodeShard) -> Node:
        if node.op in ("columns", "gather"):
            sources, index = picks(self.plan, node)
            return self._gather(sources, index[share.columns])
        args = self._copy(node).args | share.args
        args |= {name: self._take(node[name], index) for name, index in share.operands.items() if node[name]}
        if node.op == "embedding":
            return _look_up(args["table"], args["ids"], share.first_id)
        if share.first_id:
            args["ids"] = self._shift(args["ids"], share.first_id)
        if share.state:
            self.plan.states[node["state"]["index"]] = share.state
        return Node(node.op, (TOKENS, len(share.columns)), node.dtype, **args)

    def _take(self, node: Node, index: Tensor) -> Node:
        if node.is_constant:
            return self._work.parts(node, -1, index)
        if (key := (node, stretches_of(index))) not in self._taken:
            self._taken[key] = self._gather([node], index)
        return self._taken[key]

    def _gather(self, sources: list[Node], index: Tensor) -> Node:
        """These columns of the whole sources side by side, from those that this rank has."""
        held = []
        start = 0
        for source in sources:
            held.append(start + (share.columns if (share := self._share(source)) else torch.arange(source.width)))
            start += source.width
        own = [self._own[source] for source in sources]
        if len(own) == 1 and held[0].equal(index):
            return own[0]
        return gather(self.plan, own, torch.searchsorted(torch.cat(held), index))

    def _shift(self, ids: Node, first: int) -> Node:
        if (ids, first) not in self._shifted:
            self._shifted[ids, first] = rows("add", ids.width, x=_as_floats(ids), y=full(ids.width, -first), repeat=1)
        return self._shifted[ids, first]


def _as_floats(x: Node) -> Node:
    return x if x.dtype == torch.float32 else to_rows(from_rows(x, x.shape, torch.float32))


def _look_up(table: Node, ids: Node, first: int) -> Node:
    """Zeros for the ids of other ranks' rows. The op sees to that itself, unless the model has computed the ids."""
    count, width = table.shape
    if ids.op == "token_ids":
        return rows("embedding", width, table=table, ids=ids, first=first)
    shifted = aten("sub.Tensor", ids, self=ids, other=first, alpha=1)
    nearest = aten("clamp.default", ids, self=shifted, min=0, max=count - 1)
    is_own = Node("aten.eq.Tensor", ids.shape, torch.bool, self=nearest, other=shifted)
    return rows("mul", width, x=rows("embedding", width, table=table, ids=nearest), y=_as_floats(is_own), repeat=width)


def check_in_step(ranks: list[RankPlan]) -> None:
    """Ranks that differ in their collectives would wait for each other for ever, or add up the wrong values."""
    first, *others = (rank.collectives() for rank in ranks)
    if any(other != first for other in others):
        raise DeploymentError(f"its {len(ranks)} ranks would not exchange the same values in the same order")


def replicated_matrices(ranks: Iterable[RankPlan]) -> dict[str, int]:
    constants = set.intersection(*(rank.whole_constants for rank in ranks))
    weights = {x["name"]: x for root in constants for x in in_order(root) if x.op == "weight" and len(x.shape) > 1}
    sizes: Counter[str] = Counter()
    for name, weight in sorted(weights.items()):
        sizes[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)] += weight.width
    return dict(sizes)
