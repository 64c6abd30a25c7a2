"""The sharding rule of each canonical op: what it takes to compute only some columns of its result.

A rule gets the node, the wanted columns in ascending order, and a `WeightSharder`. It returns a `NodeShard`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from autodeploy.graph.nodes import picks
from autodeploy.graph.sharding.shard_spec import query_heads
from autodeploy.graph.sharding.weights import WeightSharder, columns_of
from autodeploy.plan import Node


@dataclass
class NodeShard:
    """One rank's form of a node.

    Attributes:
        columns: The columns of the result that the rank computes, in ascending order. They include the wanted ones.
        operands: For each sharded operand, the entries of its last axis that the rank needs. The others are whole.
        args: Arguments that replace the node's own.
        state: The shape of the rank's recurrent state, if the op has one.
        first_id: The id of the rank's first expert, or of its first row of an embedding table.
    """

    columns: Tensor
    operands: dict[str, Tensor] = field(default_factory=dict)
    args: dict[str, Any] = field(default_factory=dict)
    state: tuple[int, ...] | None = None
    first_id: int = 0


def _linear(node: Node, wanted: Tensor, weights: WeightSharder) -> NodeShard:
    """The rule of a column-parallel matmul."""
    return NodeShard(wanted, operands={"bias": wanted}, args={"weight": weights.select(node["weight"], 0, wanted)})


def _pointwise(node: Node, wanted: Tensor, weights: WeightSharder) -> NodeShard:
    return NodeShard(wanted, operands={"x": wanted})


def _broadcast(node: Node, wanted: Tensor, weights: WeightSharder) -> NodeShard:
    """The rule of "add" and "mul", where column i of x meets column `i // repeat % y.width` of y."""
    if node["y"].width == node.width:
        return NodeShard(wanted, operands={"x": wanted, "y": wanted})
    y_columns = wanted // (node["repeat"] or 1) % node["y"].width
    # Find the fewest columns of y, and the repeat, that give this pattern again.
    _, run_lengths = y_columns.unique_consecutive(return_counts=True)
    repeat = int(numpy.gcd.reduce(run_lengths.numpy()))
    y_columns = y_columns[::repeat]
    period = len(y_columns.unique())
    if y_columns.equal(y_columns[:period].repeat(len(y_columns) // period)):
        y_columns = y_columns[:period]
    return NodeShard(wanted, operands={"x": wanted, "y": y_columns}, args={"repeat": repeat})


def _grouped(node: Node, wanted: Tensor, weights: WeightSharder) -> NodeShard:
    """The rule of "norm" and "rope", which need every group or head whole."""
    size = node["group"] or node["head_dim"]
    columns = columns_of((wanted // size).unique(), size)
    return NodeShard(columns, operands=dict.fromkeys(("x", "weight", "bias"), columns))


def _picked_columns(node: Node, wanted: Tensor, weights: WeightSharder) -> NodeShard:
    _, index = picks(weights.plan, node)
    index = index[wanted]
    x_width = node["x"].width
    return NodeShard(wanted, operands={"x": index[index < x_width], "y": index[index >= x_width] - x_width})


def _heads_and_groups(wanted: Tensor, head_dim: int, heads_per_group: int) -> tuple[Tensor, Tensor]:
    """Returns the heads that these columns lie in, and their groups. Groups that would differ in size come whole."""
    heads = (wanted // head_dim).unique()
    groups, sizes = (heads // heads_per_group).unique(return_counts=True)
    if not (sizes == sizes[0]).all():
        heads = columns_of(groups, heads_per_group)
    return heads, groups


def _operand_columns(node: Node, names: tuple[str, ...], heads: Tensor, num_heads: int) -> dict[str, Tensor]:
    """Returns the columns of some heads in each of these operands, which have `num_heads` heads or are absent."""
    return {name: columns_of(heads, node[name].width // num_heads) for name in names if node[name]}


def _attention(node: Node, wanted: Tensor, weights: WeightSharder) -> NodeShard:
    num_heads = query_heads(node)
    num_kv_heads = node["kv_heads"]
    value_dim = node.width // num_heads
    heads, kv_heads = _heads_and_groups(wanted, value_dim, num_heads // num_kv_heads)
    operands = _operand_columns(node, ("query", "sinks", "slopes", "biases"), heads, num_heads)
    operands |= _operand_columns(node, ("key", "value"), kv_heads, num_kv_heads)
    return NodeShard(columns_of(heads, value_dim), operands, args={"kv_heads": len(kv_heads)})


def _compressed_attention(node: Node, wanted: Tensor, weights: WeightSharder) -> NodeShard:
    """All heads read the same keys and values, which stay whole."""
    num_heads = query_heads(node)
    value_dim = node.width // num_heads
    heads = (wanted // value_dim).unique()
    return NodeShard(columns_of(heads, value_dim), _operand_columns(node, ("query", "sinks"), heads, num_heads))


def _matmul_by_head(node: Node, wanted: Tensor, weights: WeightSharder) -> NodeShard | None:
    """The rule of an "expert_linear" with one matrix for each head. `ShardingPlan` shards routed experts itself."""
    if node["ids"]:
        return None
    _, outputs, inputs = node["weight"].shape
    heads = (wanted // outputs).unique()
    operands = {}
    if node["x"].width > inputs:  # Otherwise all heads read the same input.
        operands["x"] = columns_of(heads, inputs)
    return NodeShard(columns_of(heads, outputs), operands, args=select_matrices(node, heads, weights))


def select_matrices(node: Node, chosen: Tensor, weights: WeightSharder) -> dict[str, Any]:
    """Returns the weight and bias of an "expert_linear" that has only these of its matrices."""
    return {name: weights.select(node[name], 0, chosen) for name in ("weight", "bias") if node[name]}


def _causal_conv(node: Node, wanted: Tensor, weights: WeightSharder) -> NodeShard:
    state = (node["weight"].shape[0] - 1, len(wanted))
    return NodeShard(wanted, operands=dict.fromkeys(("x", "weight", "bias"), wanted), state=state)


def _scan(node: Node, wanted: Tensor, weights: WeightSharder) -> NodeShard:
    num_heads, key_dim, value_dim = weights.plan.states[node["state"]["index"]]
    if num_heads == 1 and node["rates"]:  # Mamba has no heads: each column is a recurrence of its own.
        return NodeShard(wanted, dict.fromkeys(("value", "decay", "rates"), wanted), state=(1, key_dim, len(wanted)))
    num_key_heads = node["key"].width // key_dim
    heads, key_heads = _heads_and_groups(wanted, value_dim, num_heads // num_key_heads)
    operands = _operand_columns(node, ("value", "decay", "beta"), heads, num_heads)
    operands |= _operand_columns(node, ("query", "key"), key_heads, num_key_heads)
    args = {}
    if node["rates"]:
        args["rates"] = weights.select(node["rates"], 0, heads)
    return NodeShard(columns_of(heads, value_dim), operands, args, state=(len(heads), key_dim, value_dim))


_RULES: dict[str, Callable[[Node, Tensor, WeightSharder], NodeShard | None]] = {
    "activate": _pointwise,
    "add": _broadcast,
    "attention": _attention,
    "causal_conv": _causal_conv,
    "clamp": _pointwise,
    "columns": _picked_columns,
    "compressed_attention": _compressed_attention,
    "expert_linear": _matmul_by_head,
    "gather": _picked_columns,
    "linear": _linear,
    "mul": _broadcast,
    "norm": _grouped,
    "rope": _grouped,
    "scan": _scan,
}


def shard_node(node: Node, wanted: Tensor, weights: WeightSharder) -> NodeShard | None:
    """Applies the op's rule. Returns None if it has none: the op then runs whole, on whole operands."""
    if node.op not in _RULES or node.dtype != torch.float32:
        return None
    return _RULES[node.op](node, wanted, weights)
