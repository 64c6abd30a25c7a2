"""Runs the two stages of passes on a plan, and shards the plan between them."""

from collections.abc import Collection
from dataclasses import dataclass, field

from autodeploy.graph import passes
from autodeploy.graph.passes import weight_targets
from autodeploy.graph.rewrite import Pass
from autodeploy.graph.sharding import rank_plan
from autodeploy.graph.sharding.assignment import ShardingPlan
from autodeploy.ops.lora import LoraTarget
from autodeploy.plan import Plan, in_order


@dataclass
class ShardedPlans:
    """The final plan of each rank, and what the report says about how they were made."""

    plans: list[Plan]
    matches: dict[str, int]  # The number of matches of each per-rank pass, on rank 0.
    vocab_size: int | None  # Of the whole model.
    sharded: dict[str, int] = field(default_factory=dict)  # How many blocks of each kind are sharded.
    replicated: dict[str, int] = field(default_factory=dict)  # The elements of the matrices that every rank has whole.
    adaptable: dict[str, LoraTarget] = field(default_factory=dict)  # The weights that can take a LoRA adapter.


def canonicalize(plan: Plan, skip: Collection[str]) -> dict[str, int]:
    """Runs stage 1, whose result holds for any number of ranks.

    Args:
        plan: A plan from `capture`. It is rewritten in place.
        skip: The names of the passes that are turned off.

    Returns:
        The number of matches of each pass that ran.

    Raises:
        DeploymentError: The model does something that a plan cannot express.
    """
    return _run(passes.whole_model_passes(), plan, skip)


def specialize(plan: Plan, skip: Collection[str], ranks: int, with_adapters: bool = False) -> ShardedPlans:
    """Shards a canonical plan, and runs stage 2 on the plan of each rank.

    Args:
        plan: A plan that `canonicalize` has rewritten. It is changed in place, and must not be used again.
        skip: The names of the passes that are turned off.
        ranks: The tensor-parallel size.
        with_adapters: Whether matmuls get the inputs that LoRA needs.

    Returns:
        The plans of all ranks.

    Raises:
        DeploymentError: The passes have left the ranks with different collectives.
    """
    weight_shapes = {node["name"]: node.shape for node in in_order(plan.output) if node.op == "weight"}
    result = _for_many_ranks(plan, skip, ranks) if ranks > 1 else _for_one_rank(plan, skip)
    if with_adapters:
        result.adaptable = weight_targets.find_lora_targets(result.plans, weight_shapes)
        counts = [weight_targets.attach_adapters(own, result.adaptable) for own in result.plans]
        result.matches["attach_adapters"] = counts[0]
    for own in result.plans:
        own.tensors = own.used_tensors()
    return result


def _for_one_rank(plan: Plan, skip: Collection[str]) -> ShardedPlans:
    vocab_size = plan.vocab_size
    matches = _run(passes.per_rank_passes(), plan, skip)
    return ShardedPlans([plan], matches, vocab_size)


def _for_many_ranks(plan: Plan, skip: Collection[str], ranks: int) -> ShardedPlans:
    vocab_size = plan.vocab_size
    sharding = ShardingPlan(plan, ranks)
    rank_plans = [rank_plan.RankPlan(sharding, rank) for rank in range(ranks)]
    plans = [own.plan for own in rank_plans]
    matches = [_run(passes.per_rank_passes(), own, skip) for own in plans]
    rank_plan.check_same_collectives(rank_plans)
    return ShardedPlans(
        plans,
        matches[0],
        vocab_size,
        sharded=dict(sorted(sharding.counts.items())),
        replicated=rank_plan.replicated_matrices(rank_plans),
    )


def _run(functions: list[Pass], plan: Plan, skip: Collection[str]) -> dict[str, int]:
    matches = {}
    for function in functions:
        if function.__name__ not in skip:
            matches[function.__name__] = function(plan)
    return matches
