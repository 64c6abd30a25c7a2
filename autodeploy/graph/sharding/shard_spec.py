"""Finds how the columns of each value are best dealt out to ranks. A poor answer costs memory, but is never wrong."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from autodeploy.graph.nodes import picks
from autodeploy.plan import Node, Plan

_BLOCK = 32  # Columns. The kernels' panels and tiles are no wider, or a multiple.


@dataclass(frozen=True, eq=False)
class ShardSpec:
    owners: Tensor | None = None  # The rank of each column. None where any cut will do.
    is_mlp: bool = False

    def owners_of(self, width: int, ranks: int) -> Tensor:
        return deal_columns(width, ranks) if self.owners is None else self.owners


def deal(units: int, ranks: int) -> Tensor:
    """The rank of each unit, in order from rank 0. With too few units, some ranks get none."""
    return torch.arange(units) * ranks // units


def deal_columns(width: int, ranks: int) -> Tensor:
    """In whole blocks, unless a rank would then have a quarter more than another."""
    block = _BLOCK if width % (_BLOCK * ranks) == 0 or width >= 4 * _BLOCK * ranks else 1
    return deal(-(-width // block), ranks).repeat_interleave(block)[:width]


def deal_heads(heads: int, groups: int, ranks: int) -> Tensor:
    """A rank gets whole groups, or heads of one group, because kernels need groups of one size."""
    if ranks <= groups:
        return deal(groups, ranks).repeat_interleave(heads // groups)
    counts = deal(ranks, groups).bincount().tolist()
    return torch.cat([sum(counts[:group]) + deal(heads // groups, count) for group, count in enumerate(counts)])


def query_heads(node: Node) -> int:
    """Of an attention."""
    return node["query"].width * node["kv_heads"] // node["key"].width


def find_grains(plan: Plan, ranks: int) -> dict[Node, ShardSpec]:
    """Leaves out what each rank should have whole: the residual stream, and all that follows an op with no rule."""
    grains: dict[Node, ShardSpec] = {}
    for node in plan.runtime_nodes():
        if grain := _grain(node, grains, plan, ranks):
            grains[node] = grain
    return grains


def ends_block(node: Node, grains: dict[Node, ShardSpec]) -> bool:
    """Whether it is a product that can sum over the ranks' columns. The second of a low-rank pair begins a block."""
    return node.op == "linear" and node["x"] in grains and node["x"].op != "linear"


def is_inner_norm(node: Node, grains: dict[Node, ShardSpec]) -> bool:
    """Whether it is a norm of the whole row at the end of a block, for which ranks can gather their columns."""
    x = node["x"]
    return node.op == "norm" and node["group"] == node.width and x in grains and x.op in ("attention", "mul")


def _grain(node: Node, grains: dict[Node, ShardSpec], plan: Plan, ranks: int) -> ShardSpec | None:
    def by_heads(heads: int, groups: int) -> ShardSpec | None:
        return ShardSpec(deal_heads(heads, groups, ranks).repeat_interleave(node.width // heads)) if heads > 1 else None

    if node.op == "linear":
        return None if ends_block(node, grains) else ShardSpec(is_mlp=True)
    if node.op == "attention":
        return by_heads(query_heads(node), node["kv_heads"])
    if node.op == "scan":
        heads, key_dim, _ = plan.states[node["state"]["index"]]
        return ShardSpec() if heads == 1 and node["rates"] else by_heads(heads, node["key"].width // key_dim)
    if node.op in ("add", "mul"):
        sides = [grains.get(x) for x in (node["x"], node["y"]) if x.shape == node.shape]
        if node.op == "add" and None in sides:
            return None
        return min(filter(None, sides), key=lambda side: (side.owners is None, side.is_mlp), default=None)
    if not (grain := grains.get(node["x"])):
        return None
    if node.op in ("activate", "clamp", "rope") or is_inner_norm(node, grains):
        return grain
    if node.op == "causal_conv":
        return replace(grain, is_mlp=False)
    if node.op in ("columns", "gather"):
        sources, index = picks(plan, node)
        owners = [grains[x].owners for x in sources if x in grains]
        dealt = [x for x in owners if x is not None]
        if len(owners) < len(sources) or 0 < len(dealt) < len(owners):
            return None
        return ShardSpec(torch.cat(dealt)[index]) if dealt else grain
    if node.op == "norm":
        return _in_units(grain, node.width // node["group"], node.width, ranks)
    if node.op == "expert_linear" and not node["ids"] and node["x"].width > node["weight"].shape[2]:
        return _in_units(grain, node["weight"].shape[0], node.width, ranks)
    return None


def _in_units(grain: ShardSpec, units: int, width: int, ranks: int) -> ShardSpec | None:
    """After an op that makes each of so many equal parts of a row from the same part of its input."""
    if units == 1:
        return None
    owners = deal(units, ranks)
    if grain.owners is not None and ((before := grain.owners.view(units, -1)) == before[:, :1]).all():
        owners = before[:, 0]
    return replace(grain, owners=owners.repeat_interleave(width // units))
