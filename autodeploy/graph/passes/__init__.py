"""The passes, in the order in which they run."""

from collections.abc import Collection
from dataclasses import dataclass, field

from autodeploy.graph.passes import (
    cleanup,
    fuse,
    match_attention,
    match_dense,
    match_elementwise,
    match_mla,
    match_moe,
    match_norms,
    match_recurrent,
    match_rope,
    packing,
    weight_targets,
)
from autodeploy.graph.rewrite import Pass
from autodeploy.graph.sharding import rank_plan
from autodeploy.graph.sharding.assignment import ShardingPlan
from autodeploy.ops.lora import LoraTarget
from autodeploy.plan import Plan, in_order

PASSES: list[Pass] = [
    # ATen ops become canonical ones. Large patterns go first, before their parts are taken.
    match_attention.match_attention,
    match_rope.match_rope,
    match_moe.match_dense_experts,
    match_moe.match_routers,
    match_moe.match_experts,
    match_recurrent.match_recurrences,
    match_dense.match_embeddings,
    match_dense.match_linears,
    match_norms.match_norms,
    match_elementwise.match_activations,
    match_elementwise.match_arithmetic,
    # One sequence becomes pieces of many.
    packing.check_lengths,
    packing.tabulate_positions,
    cleanup.cancel_layouts,
    match_mla.match_latent_attention,
    cleanup.merge_duplicates,
    packing.check_tokens_apart,
    fuse.fuse_affine,  # Before a cut can come between a norm and its weight.
    # From here on, each rank has a plan of its own.
    packing.attach_caches,
    packing.select_logit_rows,
    # These only save time.
    fuse.fuse_gate_up,
    fuse.fuse_expert_gate,
    fuse.fuse_activation,
    fuse.fuse_qkv,
    fuse.fuse_add_norm,
    fuse.fuse_rope_cache,
]
OPTIONAL = [function.__name__ for function in PASSES if function.__name__.startswith("fuse_")]


@dataclass
class ShardedPlans:
    plans: list[Plan]  # One for each rank.
    matches: dict[str, int]  # Rank 0's.
    vocab_size: int | None
    sharded: dict[str, int] = field(default_factory=dict)  # How many blocks of each kind are divided.
    replicated: dict[str, int] = field(default_factory=dict)  # The elements of the matrices that every rank has whole.
    adaptable: dict[str, LoraTarget] = field(default_factory=dict)


def canonicalize(plan: Plan, skip: Collection[str]) -> dict[str, int]:
    """Runs the passes whose result holds for any number of ranks."""
    return _run(PASSES[: PASSES.index(packing.attach_caches)], plan, skip)


def specialize(plan: Plan, skip: Collection[str], ranks: int, with_adapters: bool = False) -> ShardedPlans:
    """Divides the work of a canonical plan, and runs the other passes on each rank's. It uses `plan` up."""
    split = ShardedPlans([plan], {}, plan.vocab_size)
    rest = PASSES[PASSES.index(packing.attach_caches) :]
    shapes = {node["name"]: node.shape for node in in_order(plan.output) if node.op == "weight"}
    if ranks > 1:
        work = ShardingPlan(plan, ranks)
        own = [rank_plan.RankPlan(work, rank) for rank in range(ranks)]
        split.plans = [rank.plan for rank in own]
    split.matches, *_ = (_run(rest, each, skip) for each in split.plans)
    if ranks > 1:
        rank_plan.check_in_step(own)
        split.sharded = dict(sorted(work.counts.items()))
        split.replicated = rank_plan.replicated_matrices(own)
    if with_adapters:
        split.adaptable = weight_targets.adaptable(split.plans, shapes)
        split.matches["attach_adapters"], *_ = (weight_targets.attach_adapters(x, split.adaptable) for x in split.plans)
    for done in split.plans:
        done.tensors = done.used_tensors()
    return split


def _run(functions: list[Pass], plan: Plan, skip: Collection[str]) -> dict[str, int]:
    return {function.__name__: function(plan) for function in functions if function.__name__ not in skip}
