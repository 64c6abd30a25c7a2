"""Finds how the columns of each value are best partitioned among ranks. A poor answer costs memory, but is not wrong.

A block here is a part of a layer, such as an attention or an MLP. It begins with column-parallel matmuls, and ends with
a row-parallel matmul and an all-reduce.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from autodeploy.graph.nodes import picks
from autodeploy.plan import Node, Plan

_ALIGNMENT = 32  # In columns. The kernels' panels and tiles are no wider, or are a multiple of it.


@dataclass(frozen=True, eq=False)
class ShardSpec:
    """Which rank should compute which columns of a value."""

    owners: Tensor | None = None  # The rank of each column. None where any partition will do.
    is_mlp: bool = False  # Whether the value is inside an MLP. Only the report's count of blocks uses this.

    def owners_of(self, width: int, ranks: int) -> Tensor:
        """Returns the rank of each column."""
        if self.owners is None:
            return partition_columns(width, ranks)
        return self.owners


ShardSpecs = dict[Node, ShardSpec]


def partition(units: int, ranks: int) -> Tensor:
    """Returns the rank of each unit, in order from rank 0. With too few units, some ranks get none."""
    return torch.arange(units) * ranks // units


def partition_columns(width: int, ranks: int) -> Tensor:
    """Returns the rank of each column. Shards are aligned, unless one would then be a quarter wider than another."""
    is_aligned = width % (_ALIGNMENT * ranks) == 0 or width >= 4 * _ALIGNMENT * ranks
    unit = _ALIGNMENT if is_aligned else 1
    return partition(math.ceil(width / unit), ranks).repeat_interleave(unit)[:width]


def partition_heads(heads: int, groups: int, ranks: int) -> Tensor:
    """Returns the rank of each head, where the heads of a group share a KV head.

    A rank gets whole groups, or heads of one group, because kernels need groups of one size.
    """
    heads_per_group = heads // groups
    if ranks <= groups:
        return partition(groups, ranks).repeat_interleave(heads_per_group)
    owners = []
    first_rank = 0
    for num_ranks in partition(ranks, groups).bincount().tolist():
        owners.append(first_rank + partition(heads_per_group, num_ranks))
        first_rank += num_ranks
    return torch.cat(owners)


def query_heads(node: Node) -> int:
    """Returns the number of query heads of an "attention" node."""
    return node["query"].width * node["kv_heads"] // node["key"].width


def find_shard_specs(plan: Plan, ranks: int) -> ShardSpecs:
    """Returns a spec for each value inside a block.

    What each rank should have whole gets none: the residual stream, and all that follows an op with no rule.
    """
    specs: ShardSpecs = {}
    for node in plan.runtime_nodes():
        spec = _infer_spec(node, specs, plan, ranks)
        if spec:
            specs[node] = spec
    return specs


def ends_block(node: Node, specs: ShardSpecs) -> bool:
    """Whether it is a matmul that can be row-parallel. The second matmul of a low-rank pair begins a block instead."""
    return node.op == "linear" and node["x"] in specs and node["x"].op != "linear"


def is_inner_norm(node: Node, specs: ShardSpecs) -> bool:
    """Whether it is a norm of the whole row at the end of a block, for which ranks can all-gather their columns."""
    x = node["x"]
    return node.op == "norm" and node["group"] == node.width and x in specs and x.op in ("attention", "mul")


def _infer_spec(node: Node, specs: ShardSpecs, plan: Plan, ranks: int) -> ShardSpec | None:
    """Returns the spec of a node. `specs` holds those of its inputs."""
    if node.op == "linear":
        if ends_block(node, specs):
            return None
        return ShardSpec(is_mlp=True)
    if node.op == "attention":
        return _by_heads(node, query_heads(node), node["kv_heads"], ranks)
    if node.op == "compressed_attention":
        return _by_heads(node, query_heads(node), 1, ranks)
    if node.op == "scan":
        heads, key_dim, _ = plan.states[node["state"]["index"]]
        if heads == 1 and node["rates"]:  # Mamba has no heads: each column is a recurrence of its own.
            return ShardSpec()
        return _by_heads(node, heads, node["key"].width // key_dim, ranks)
    if node.op in ("add", "mul"):
        return _of_binary_op(node, specs)
    if node["x"] in specs:
        return _from_input(node, specs, plan, ranks)
    return None


def _by_heads(node: Node, heads: int, groups: int, ranks: int) -> ShardSpec | None:
    if heads <= 1:
        return None
    return ShardSpec(partition_heads(heads, groups, ranks).repeat_interleave(node.width // heads))


def _of_binary_op(node: Node, specs: ShardSpecs) -> ShardSpec | None:
    """Returns the stricter spec of the two operands. A sum with a whole value, such as the residual, stays whole."""
    operand_specs = [specs.get(x) for x in (node["x"], node["y"]) if x.shape == node.shape]
    if node.op == "add" and None in operand_specs:
        return None
    return min(filter(None, operand_specs), key=lambda spec: (spec.owners is None, spec.is_mlp), default=None)


def _from_input(node: Node, specs: ShardSpecs, plan: Plan, ranks: int) -> ShardSpec | None:
    """Returns the spec of an op whose operand `x` has one."""
    spec = specs[node["x"]]
    if node.op in ("activate", "clamp", "rope") or is_inner_norm(node, specs):
        return spec
    if node.op == "causal_conv":
        return replace(spec, is_mlp=False)
    if node.op in ("columns", "gather"):
        return _of_picked_columns(node, specs, plan)
    if node.op == "norm":
        return _by_units(spec, node.width // node["group"], node.width, ranks)
    if node.op == "expert_linear" and not node["ids"] and node["x"].width > node["weight"].shape[2]:
        return _by_units(spec, node["weight"].shape[0], node.width, ranks)
    return None


def _of_picked_columns(node: Node, specs: ShardSpecs, plan: Plan) -> ShardSpec | None:
    """Keeps each column with its owner. Either all sources must name their owners, or none."""
    sources, index = picks(plan, node)
    if any(source not in specs for source in sources):
        return None
    owners = [specs[source].owners for source in sources]
    fixed_owners = [x for x in owners if x is not None]
    if not fixed_owners:
        return specs[node["x"]]
    if len(fixed_owners) < len(owners):
        return None
    return ShardSpec(torch.cat(fixed_owners)[index])


def _by_units(spec: ShardSpec, units: int, width: int, ranks: int) -> ShardSpec | None:
    """Returns the spec after an op that makes each of so many equal parts of a row from the same part of its input."""
    if units == 1:
        return None
    owners = partition(units, ranks)
    if spec.owners is not None:
        input_owners = spec.owners.view(units, -1)
        if (input_owners == input_owners[:, :1]).all():  # No unit is divided between ranks.
            owners = input_owners[:, 0]
    return replace(spec, owners=owners.repeat_interleave(width // units))
