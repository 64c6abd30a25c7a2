"""Builds the plan of one rank from a `ShardingPlan`. This happens before caches are attached."""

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
from autodeploy.graph.sharding.weights import as_ranges
from autodeploy.ops import COLLECTIVES
from autodeploy.plan import TOKENS, Node, in_order, map_nodes, rows


class RankPlan:
    """One rank's copy of the plan that a `ShardingPlan` has prepared.

    Attributes:
        plan: The rank's plan. All ranks share, and add to, one `tensors`.
        whole_constants: The constants that the rank uses unsharded.
    """

    def __init__(self, sharding: ShardingPlan, rank: int) -> None:
        self._sharding = sharding
        self._rank = rank
        self._own: dict[Node, Node] = {}  # This rank's form of each node of the template.
        self._selected: dict[tuple[Node, tuple[range, ...]], Node] = {}  # Layers that share keys must get one node.
        self._shifted_ids: dict[tuple[Node, int], Node] = {}
        template = sharding.plan
        self.plan = replace(template, caches=[], states=list(template.states))
        self.whole_constants: set[Node] = set()
        nodes = template.runtime_nodes()
        for node in nodes:
            shard = self._shard_of(node)
            own = self._build(node, shard) if shard else self._copy(node)
            self._own[node] = own
            self.whole_constants.update(x for x in own.inputs if x.is_constant and x in node.inputs)
        self.plan.output = self._own[template.output]
        self._template_collectives = {self._own[node]: node for node in nodes if node.op in COLLECTIVES}

    def collectives(self) -> list[tuple[Node, bool]]:
        """Returns each collective as it now runs: its node in the template, and whether it runs on the logit rows."""
        on_logit_rows = self.plan.on_logit_rows()
        nodes = [node for node in self.plan.runtime_nodes() if node.op in COLLECTIVES]
        return [(self._template_collectives[node], node in on_logit_rows) for node in nodes]

    def _shard_of(self, node: Node) -> NodeShard | None:
        if node not in self._sharding.shards:
            return None
        return self._sharding.shards[node][self._rank]

    def _copy(self, node: Node) -> Node:
        return node.but(**map_nodes(node.args, lambda x: self._own.get(x, x)))

    def _build(self, node: Node, shard: NodeShard) -> Node:
        if node.op in ("columns", "gather"):
            sources, index = picks(self.plan, node)
            return self._gather(sources, index[shard.columns])
        args = self._copy(node).args | shard.args
        for name, index in shard.operands.items():
            if node[name]:
                args[name] = self._select_columns(node[name], index)
        if node.op == "embedding":
            return _sharded_lookup(args["table"], args["ids"], shard.first_id)
        if shard.first_id:
            args["ids"] = self._local_expert_ids(args["ids"], shard.first_id)
        if shard.state:
            self.plan.states[node["state"]["index"]] = shard.state
        return Node(node.op, (TOKENS, len(shard.columns)), node.dtype, **args)

    def _select_columns(self, node: Node, index: Tensor) -> Node:
        if node.is_constant:
            return self._sharding.weights.select(node, -1, index)
        key = (node, as_ranges(index))
        if key not in self._selected:
            self._selected[key] = self._gather([node], index)
        return self._selected[key]

    def _gather(self, sources: list[Node], index: Tensor) -> Node:
        """Returns these columns of the concatenated whole sources, taken from the columns that this rank has."""
        held_columns = []
        start = 0
        for source in sources:
            shard = self._shard_of(source)
            columns = shard.columns if shard else torch.arange(source.width)
            held_columns.append(start + columns)
            start += source.width
        own = [self._own[source] for source in sources]
        if len(own) == 1 and held_columns[0].equal(index):
            return own[0]
        return gather(self.plan, own, torch.searchsorted(torch.cat(held_columns), index))

    def _local_expert_ids(self, ids: Node, first_id: int) -> Node:
        key = (ids, first_id)
        if key not in self._shifted_ids:
            self._shifted_ids[key] = rows("add", ids.width, x=_as_floats(ids), y=full(ids.width, -first_id), repeat=1)
        return self._shifted_ids[key]


def _as_floats(x: Node) -> Node:
    if x.dtype == torch.float32:
        return x
    return to_rows(from_rows(x, x.shape, torch.float32))


def _sharded_lookup(table: Node, ids: Node, first_id: int) -> Node:
    """Returns a lookup that gives zeros for the ids of other ranks' rows.

    The op sees to that itself, unless the model has computed the ids.
    """
    num_rows, width = table.shape
    if ids.op == "token_ids":
        return rows("embedding", width, table=table, ids=ids, first=first_id)
    shifted = aten("sub.Tensor", ids, self=ids, other=first_id, alpha=1)
    nearest = aten("clamp.default", ids, self=shifted, min=0, max=num_rows - 1)
    is_own = Node("aten.eq.Tensor", ids.shape, torch.bool, self=nearest, other=shifted)
    lookup = rows("embedding", width, table=table, ids=nearest)
    return rows("mul", width, x=lookup, y=_as_floats(is_own), repeat=width)


def check_same_collectives(ranks: list[RankPlan]) -> None:
    """Rejects ranks that differ in their collectives, which would deadlock or add up the wrong values."""
    expected = ranks[0].collectives()
    if any(rank.collectives() != expected for rank in ranks[1:]):
        raise DeploymentError(f"its {len(ranks)} ranks would not run the same collectives in the same order")


def replicated_matrices(ranks: Iterable[RankPlan]) -> dict[str, int]:
    """Returns the number of elements of the matrices that every rank holds whole, summed over the layers.

    In the keys, a star stands for the number of a layer.
    """
    weights = {}
    for constant in set.intersection(*(rank.whole_constants for rank in ranks)):
        for node in in_order(constant):
            if node.op == "weight" and len(node.shape) > 1:
                weights[node["name"]] = node
    sizes: Counter[str] = Counter()
    for name, weight in sorted(weights.items()):
        pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
        sizes[pattern] += weight.width
    return dict(sizes)
