"""For each canonical op: what it takes to compute only some columns of its result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from autodeploy.graph.nodes import picks
from autodeploy.graph.sharding.shard_spec import query_heads
from autodeploy.graph.sharding.weights import Parts, spread
from autodeploy.plan import Node


@dataclass
class NodeShard:
    """One rank's form of a node."""

    columns: Tensor  # Of the result, in ascending order. They include those that were asked for.
    operands: dict[str, Tensor] = field(default_factory=dict)  # Entries of their last axes. The others are whole.
    args: dict[str, Any] = field(default_factory=dict)  # These replace the node's own.
    state: tuple[int, ...] | None = None
    first_id: int = 0  # Of the experts that it has, or of its rows of a table.


def _linear(node: Node, wanted: Tensor, parts: Parts) -> NodeShard:
    return NodeShard(wanted, {"bias": wanted}, {"weight": parts(node["weight"], 0, wanted)})


def _pointwise(node: Node, wanted: Tensor, parts: Parts) -> NodeShard:
    return NodeShard(wanted, {"x": wanted})


def _broadcast(node: Node, wanted: Tensor, parts: Parts) -> NodeShard:
    if node["y"].width == node.width:
        return NodeShard(wanted, {"x": wanted, "y": wanted})
    served = wanted // (node["repeat"] or 1) % node["y"].width
    repeat = int(numpy.gcd.reduce(served.unique_consecutive(return_counts=True)[1].numpy()))
    served = served[::repeat]
    period = len(served.unique())
    is_periodic = served.equal(served[:period].repeat(len(served) // period))
    return NodeShard(wanted, {"x": wanted, "y": served[:period] if is_periodic else served}, {"repeat": repeat})


def _grouped(node: Node, wanted: Tensor, parts: Parts) -> NodeShard:
    size = node["group"] or node["head_dim"]
    columns = spread((wanted // size).unique(), size)
    return NodeShard(columns, dict.fromkeys(("x", "weight", "bias"), columns))


def _picked(node: Node, wanted: Tensor, parts: Parts) -> NodeShard:
    index = picks(parts.plan, node)[1][wanted]
    border = node["x"].width
    return NodeShard(wanted, {"x": index[index < border], "y": index[index >= border] - border})


def _heads(wanted: Tensor, size: int, per_group: int) -> tuple[Tensor, Tensor]:
    """The heads that these columns lie in, and their groups. Groups that would differ in size are taken whole."""
    heads = (wanted // size).unique()
    groups, counts = (heads // per_group).unique(return_counts=True)
    return heads if (counts == counts[0]).all() else spread(groups, per_group), groups


def _of_units(node: Node, names: tuple[str, ...], units: Tensor, count: int) -> dict[str, Tensor]:
    return {name: spread(units, node[name].width // count) for name in names if node[name]}


def _attention(node: Node, wanted: Tensor, parts: Parts) -> NodeShard:
    count = query_heads(node)
    kv_count = node["kv_heads"]
    heads, groups = _heads(wanted, node.width // count, count // kv_count)
    operands = _of_units(node, ("query", "sinks", "slopes"), heads, count)
    operands |= _of_units(node, ("key", "value"), groups, kv_count)
    return NodeShard(spread(heads, node.width // count), operands, {"kv_heads": len(groups)})


def _product_by_head(node: Node, wanted: Tensor, parts: Parts) -> NodeShard | None:
    if node["ids"]:
        return None
    _, outputs, depth = node["weight"].shape
    heads = (wanted // outputs).unique()
    operands = {"x": spread(heads, depth)} if node["x"].width > depth else {}
    return NodeShard(spread(heads, outputs), operands, matrices(node, heads, parts))


def matrices(node: Node, chosen: Tensor, parts: Parts) -> dict[str, Any]:
    """The arguments of an `expert_linear` that has only these of its matrices."""
    return {name: parts(node[name], 0, chosen) for name in ("weight", "bias") if node[name]}


def _conv(node: Node, wanted: Tensor, parts: Parts) -> NodeShard:
    state = (node["weight"].shape[0] - 1, len(wanted))
    return NodeShard(wanted, dict.fromkeys(("x", "weight", "bias"), wanted), state=state)


def _scan(node: Node, wanted: Tensor, parts: Parts) -> NodeShard:
    count, key_dim, value_dim = parts.plan.states[node["state"]["index"]]
    if count == 1 and node["rates"]:  # Mamba has no heads: each column is a recurrence of its own.
        return NodeShard(wanted, dict.fromkeys(("value", "decay", "rates"), wanted), state=(1, key_dim, len(wanted)))
    key_count = node["key"].width // key_dim
    heads, groups = _heads(wanted, value_dim, count // key_count)
    operands = _of_units(node, ("value", "decay", "beta"), heads, count)
    operands |= _of_units(node, ("query", "key"), groups, key_count)
    args = {"rates": parts(node["rates"], 0, heads)} if node["rates"] else {}
    return NodeShard(spread(heads, value_dim), operands, args, (len(heads), key_dim, value_dim))


_RULES: dict[str, Callable[[Node, Tensor, Parts], NodeShard | None]] = {
    **dict.fromkeys(("activate", "clamp"), _pointwise),
    **dict.fromkeys(("add", "mul"), _broadcast),
    **dict.fromkeys(("norm", "rope"), _grouped),
    **dict.fromkeys(("columns", "gather"), _picked),
    "linear": _linear,
    "attention": _attention,
    "expert_linear": _product_by_head,
    "causal_conv": _conv,
    "scan": _scan,
}


def share_of(node: Node, wanted: Tensor, parts: Parts) -> NodeShard | None:
    """None if the op has no rule. It then runs whole, on whole operands."""
    return _RULES[node.op](node, wanted, parts) if node.op in _RULES and node.dtype == torch.float32 else None
