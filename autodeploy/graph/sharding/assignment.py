"""Decides what each rank computes.

It walks back from the output. The row-parallel matmul that ends a block asks each rank for its own columns of the
block. The rules pass that request on, up to the rows of the weights with which the block begins. So a value that every
rank needs whole is not sharded.
"""

from collections import Counter

import torch
from torch import Tensor

from autodeploy.graph.nodes import full
from autodeploy.graph.rewrite import Context
from autodeploy.graph.sharding import collectives
from autodeploy.graph.sharding.rules import NodeShard, select_matrices, shard_node
from autodeploy.graph.sharding.shard_spec import (
    ShardSpec,
    ends_block,
    find_shard_specs,
    is_inner_norm,
    partition,
    partition_columns,
)
from autodeploy.graph.sharding.weights import WeightSharder
from autodeploy.plan import Node, Plan, Varies, map_nodes, rows

_BLOCK_KINDS = {"attention": "attention", "scan": "recurrent", "causal_conv": "convolution"}  # By op, for the report.
_BLOCK_KINDS["compressed_attention"] = "attention"


class ShardingPlan:
    """What each rank computes of each node. Making one also puts the collectives into the plan.

    Args:
        plan: A canonical plan. It is changed in place, and becomes the template of every rank's plan.
        ranks: The tensor-parallel size.

    Attributes:
        shards: For each sharded node, its shard on each rank. Any other node is the same on every rank.
        counts: How many blocks of each kind are sharded.
        weights: Makes the shards of the plan's constants.
    """

    def __init__(self, plan: Plan, ranks: int) -> None:
        self.plan = plan
        self.ranks = ranks
        self.weights = WeightSharder(plan)
        self.shards: dict[Node, list[NodeShard]] = {}
        self.counts: Counter[str] = Counter()
        self._context = Context(plan)
        self._specs = find_shard_specs(plan, ranks)
        self._wanted: dict[Node, Tensor] = {}  # A mask, [rank, column], that is kept until the walk reaches the node.
        self._needed_whole = {plan.output}
        self._collectives: dict[Node, Node] = {}  # The collective that follows a node.
        self._head = next((node for node in reversed(self._context.order) if node.op == "linear"), None)
        self._assign_shards()
        self._insert_collectives()

    def _assign_shards(self) -> None:
        for node in reversed(self._context.order):
            shards = self._shard(node)
            if shards:
                self.shards[node] = shards
                if node.op in _BLOCK_KINDS:
                    self.counts[_BLOCK_KINDS[node.op]] += 1
            self._request_inputs(node, shards)

    def _insert_collectives(self) -> None:
        for node in self._context.order:
            node.args = map_nodes(node.args, lambda x: self._collectives.get(x, x))
        self.plan.output = self._collectives.get(self.plan.output, self.plan.output)
        collectives.merge_all_reduces(self.plan, self.shards)

    def _shard(self, node: Node) -> list[NodeShard] | None:
        """Returns the node's shard on each rank, or None if every rank computes all of it."""
        wanted = self._wanted.pop(node, None)
        vocab_size = self.plan.output.width
        if node is self._head and node.width >= vocab_size:
            shards = self._with_all_gather(node, ShardSpec())
            if shards:
                self.counts["head"] += 1
                return shards
        if _is_token_embedding(node, vocab_size) and node["table"].shape[0] >= self.ranks:
            return self._vocab_parallel(node)
        if node.op == "expert_linear" and node["ids"] and node["weight"].shape[0] > 1:
            return self._expert_parallel(node)
        if any(is_inner_norm(user, self._specs) for user in self._context.users[node]):
            return self._with_all_gather(node, self._specs[node])
        if node in self._needed_whole or wanted is None:
            wanted = torch.ones(1, node.width, dtype=torch.bool).expand(self.ranks, -1)
        if ends_block(node, self._specs) and (wanted == wanted[0]).all():
            return self._row_parallel(node)
        return self._by_rule(node, wanted)

    def _request_inputs(self, node: Node, shards: list[NodeShard] | None) -> None:
        """Notes which columns of the node's inputs each rank needs."""
        for name, value in node.args.items():
            if not shards or name not in shards[0].operands:
                map_nodes(value, self._needed_whole.add)
            elif value and not value.is_constant:
                wanted = self._wanted.setdefault(value, torch.zeros(self.ranks, value.width, dtype=torch.bool))
                for rank_wants, shard in zip(wanted, shards, strict=True):
                    rank_wants[shard.operands[name]] = True

    def _by_rank(self, owners: Tensor) -> list[Tensor]:
        """Turns the rank of each unit into the units of each rank."""
        return [(owners == rank).nonzero()[:, 0] for rank in range(self.ranks)]

    def _by_rule(self, node: Node, wanted: Tensor) -> list[NodeShard] | None:
        """Gives each rank the columns that later nodes want of it, with no collective."""
        picks_columns = node.op in ("columns", "gather")  # All of its columns may be a few of its source's.
        if wanted.all() and not picks_columns:
            return None
        shards = []
        for rank_wants in wanted:
            shard = shard_node(node, _at_least_one(rank_wants.nonzero()[:, 0]), self.weights)
            if shard is None:
                return None
            shards.append(shard)
        if picks_columns or any(len(shard.columns) < node.width for shard in shards):
            return shards
        return None

    def _with_all_gather(self, node: Node, spec: ShardSpec) -> list[NodeShard] | None:
        """Gives each rank a range of the columns, and the others' columns by an all-gather."""
        shards = []
        for own in self._by_rank(spec.owners_of(node.width, self.ranks)):
            if len(own) == 0:
                return None
            shard = shard_node(node, own, self.weights)
            if shard is None:
                return None
            shards.append(shard)
        if not torch.cat([shard.columns for shard in shards]).equal(torch.arange(node.width)):
            return None
        widths = [len(shard.columns) for shard in shards]
        self._collectives[node] = rows("all_gather", node.width, x=node, widths=widths)
        return shards

    def _vocab_parallel(self, node: Node) -> list[NodeShard]:
        """Gives each rank a range of the rows of an embedding table. An all-reduce follows."""
        table = node["table"]
        columns = torch.arange(node.width)
        shards = []
        for own in self._by_rank(partition_columns(table.shape[0], self.ranks)):
            args = {"table": self.weights.select(table, 0, own)}
            shards.append(NodeShard(columns, args=args, first_id=int(own[0])))
        self._collectives[node] = collectives.all_reduce(node)
        self.counts["embedding"] += 1
        return shards

    def _row_parallel(self, node: Node) -> list[NodeShard]:
        """Shards a matmul by its inputs: x @ W is the all-reduce of x[own] @ W[own]."""
        spec = self._specs[node["x"]]
        columns = torch.arange(node.width)
        shards = []
        for rank, own in enumerate(self._by_rank(spec.owners_of(node["x"].width, self.ranks))):
            args: dict[str, Node | None] = {}
            if len(own):
                args["weight"] = self.weights.select(node["weight"], 1, own)
            else:  # A rank with no inputs multiplies one by zeros, so that it takes part in the all-reduce.
                args["weight"] = full((node.width, 1), 0)
            if rank > 0:
                args["bias"] = None  # It must be added only once.
            shards.append(NodeShard(columns, operands={"x": _at_least_one(own)}, args=args))
        self._collectives[node] = collectives.all_reduce(node)
        if spec.is_mlp:
            self.counts["mlp"] += 1
        return shards

    def _expert_parallel(self, node: Node) -> list[NodeShard]:
        """Gives each rank a range of the experts. An all-reduce follows their last matmul."""
        num_experts = node["weight"].shape[0]
        columns = torch.arange(node.width)
        if not collectives.feeds_only_experts(node, self._context):
            self._collectives[node] = collectives.all_reduce(node)
            self.counts["experts"] += 1
        shards = []
        for own in self._by_rank(partition(num_experts, self.ranks)):
            # A rank with no experts holds the first, and shifts every id out of its range.
            first_id = int(own[0]) if len(own) else num_experts
            args = select_matrices(node, _at_least_one(own), self.weights)
            shards.append(NodeShard(columns, args=args, first_id=first_id))
        return shards


def _is_token_embedding(node: Node, vocab_size: int) -> bool:
    """Whether it looks up the token ids, or ids made from them, as when the ids of images become padding.

    A small table of the second kind is not worth an all-reduce.
    """
    if node.op != "embedding" or node.varies != Varies.WITH_TOKENS:
        return False
    return node["ids"].op == "token_ids" or 2 * node["table"].shape[0] >= vocab_size


def _at_least_one(index: Tensor) -> Tensor:
    """Returns [0] in place of an empty index, because no op takes an empty operand."""
    if len(index) == 0:
        return index.new_zeros(1)
    return index
