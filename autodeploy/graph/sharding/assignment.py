"""Decides what each rank computes.

It walks back from the output. A product that ends a block asks each rank for its own columns of the block. The rules
hand that on, up to the rows of the weights with which the block begins. So what every rank needs is what none divides.
"""

from collections import Counter

import torch
from torch import Tensor

from autodeploy.graph.nodes import full
from autodeploy.graph.rewrite import Context
from autodeploy.graph.sharding import collectives
from autodeploy.graph.sharding.rules import NodeShard, matrices, share_of
from autodeploy.graph.sharding.shard_spec import ShardSpec, deal, deal_columns, ends_block, find_grains, is_inner_norm
from autodeploy.graph.sharding.weights import Parts
from autodeploy.plan import Node, Plan, Varies, map_nodes, rows

_KINDS = {"attention": "attention", "scan": "recurrent", "causal_conv": "convolution"}


class ShardingPlan:
    """Puts the collectives into the plan. A node that is not in `shares` is the same on every rank."""

    def __init__(self, plan: Plan, ranks: int) -> None:
        self.plan = plan
        self.ranks = ranks
        self.parts = Parts(plan)
        self.shares: dict[Node, list[NodeShard]] = {}
        self.counts: Counter[str] = Counter()
        self._context = Context(plan)
        self._grains = find_grains(plan, ranks)
        self._wanted: dict[Node, Tensor] = {}  # [rank, column], until the walk reaches the node.
        self._whole = {plan.output}
        self._collectives: dict[Node, Node] = {}
        steps = self._context.order
        self._head = next((node for node in reversed(steps) if node.op == "linear"), None)
        for node in reversed(steps):
            if shares := self._divide(node):
                self.shares[node] = shares
                self.counts.update([_KINDS[node.op]] if node.op in _KINDS else [])
            self._ask_inputs(node, shares)
        for node in steps:
            node.args = map_nodes(node.args, lambda x: self._collectives.get(x, x))
        plan.output = self._collectives.get(plan.output, plan.output)
        collectives.merge_sums(plan, self.shares)

    def _divide(self, node: Node) -> list[NodeShard] | None:
        wanted = self._wanted.pop(node, None)
        vocabulary = self.plan.output.width
        if node is self._head and node.width >= vocabulary and (shares := self._gathered(node, ShardSpec())):
            self.counts["head"] += 1
            return shares
        if _looks_up_tokens(node, vocabulary) and node["table"].shape[0] >= self.ranks:
            return self._by_ids(node)
        if node.op == "expert_linear" and node["ids"] and node["weight"].shape[0] > 1:
            return self._by_experts(node)
        if any(is_inner_norm(user, self._grains) for user in self._context.users[node]):
            return self._gathered(node, self._grains[node])
        if node in self._whole or wanted is None:
            wanted = torch.ones(1, node.width, dtype=torch.bool).expand(self.ranks, -1)
        if ends_block(node, self._grains) and (wanted == wanted[0]).all():
            return self._by_inputs(node)
        is_pick = node.op in ("columns", "gather")  # All of its columns may be a few of its source's.
        if wanted.all() and not is_pick:
            return None
        shares = [share for row in wanted if (share := share_of(node, _at_least_one(row), self.parts))]
        return shares if is_pick or any(len(share.columns) < node.width for share in shares) else None

    def _ask_inputs(self, node: Node, shares: list[NodeShard] | None) -> None:
        for name, value in node.args.items():
            if not shares or name not in shares[0].operands:
                map_nodes(value, self._whole.add)
            elif value and not value.is_constant:
                wanted = self._wanted.setdefault(value, torch.zeros(self.ranks, value.width, dtype=torch.bool))
                for row, share in zip(wanted, shares, strict=True):
                    row[share.operands[name]] = True

    def _owned(self, owners: Tensor) -> list[Tensor]:
        return [(owners == rank).nonzero()[:, 0] for rank in range(self.ranks)]

    def _gathered(self, node: Node, grain: ShardSpec) -> list[NodeShard] | None:
        """Each rank computes a stretch of the columns, and gets the others' by an all-gather."""
        owned = self._owned(grain.owners_of(node.width, self.ranks))
        shares = [share for own in owned if len(own) and (share := share_of(node, own, self.parts))]
        if len(shares) < self.ranks or not torch.cat([x.columns for x in shares]).equal(torch.arange(node.width)):
            return None
        self._collectives[node] = rows("all_gather", node.width, x=node, widths=[len(x.columns) for x in shares])
        return shares

    def _by_ids(self, node: Node) -> list[NodeShard]:
        table = node["table"]
        columns = torch.arange(node.width)
        shares = []
        for own in self._owned(deal_columns(table.shape[0], self.ranks)):
            shares.append(NodeShard(columns, args={"table": self.parts(table, 0, own)}, first_id=int(own[0])))
        self._collectives[node] = collectives.all_reduce(node)
        self.counts["embedding"] += 1
        return shares

    def _by_inputs(self, node: Node) -> list[NodeShard]:
        """x @ W = the sum of x[own] @ W[own]. A rank with no columns multiplies one by zeros, to keep in step."""
        grain = self._grains[node["x"]]
        columns = torch.arange(node.width)
        shares = []
        for rank, own in enumerate(self._owned(grain.owners_of(node["x"].width, self.ranks))):
            weight = self.parts(node["weight"], 1, own) if len(own) else full((node.width, 1), 0)
            args = {"weight": weight} if rank == 0 else {"weight": weight, "bias": None}
            shares.append(NodeShard(columns, {"x": own if len(own) else own.new_zeros(1)}, args))
        self._collectives[node] = collectives.all_reduce(node)
        if grain.is_mlp:
            self.counts["mlp"] += 1
        return shares

    def _by_experts(self, node: Node) -> list[NodeShard]:
        """A rank with no experts holds the first, and shifts every id out of its range."""
        count = node["weight"].shape[0]
        columns = torch.arange(node.width)
        if not collectives.feeds_only_experts(node, self._context):
            self._collectives[node] = collectives.all_reduce(node)
            self.counts["experts"] += 1
        return [
            NodeShard(columns, args=matrices(node, own, self.parts), first_id=int(own[0]))
            if len(own)
            else NodeShard(columns, args=matrices(node, own.new_zeros(1), self.parts), first_id=count)
            for own in self._owned(deal(count, self.ranks))
        ]


def _looks_up_tokens(node: Node, vocabulary: int) -> bool:
    """By their ids, or by ids made from those, as when images' become padding. A small table is not worth a sum."""
    if node.op != "embedding" or node.varies != Varies.WITH_TOKENS:
        return False
    return node["ids"].op == "token_ids" or 2 * node["table"].shape[0] >= vocabulary


def _at_least_one(is_wanted: Tensor) -> Tensor:
    """No op takes an empty operand."""
    columns = is_wanted.nonzero()[:, 0]
    return columns if len(columns) else columns.new_zeros(1)
