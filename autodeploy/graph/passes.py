"""The passes, in the order in which they run."""

from collections.abc import Collection
from dataclasses import dataclass, field

from autodeploy.graph import (
    fuse,
    layouts,
    match_attention,
    match_dense,
    match_elementwise,
    match_experts,
    match_latent,
    match_norms,
    match_recurrent,
    match_rope,
    packing,
    shard,
)
from autodeploy.graph.rewrite import Pass
from autodeploy.graph.shard_work import Work
from autodeploy.plan import Plan, in_order

PASSES: list[Pass] = [
    # ATen ops become canonical ones. Large patterns go first, before their parts are taken.
    match_attention.match_attention,
    match_rope.match_rope,
    match_experts.match_dense_experts,
    match_experts.match_routers,
    match_experts.match_experts,
    match_recurrent.match_recurrences,
    match_dense.match_embeddings,
    match_dense.match_linears,
    match_norms.match_norms,
    match_elementwise.match_activations,
    match_elementwise.match_arithmetic,
    # One sequence becomes pieces of many.
    packing.check_lengths,
    packing.tabulate_positions,
    layouts.cancel_layouts,
    match_latent.match_latent_attention,
    layouts.merge_duplicates,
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


def run_passes(plan: Plan, skip: Collection[str] = ()) -> dict[str, int]:
    """Rewrites the plan, and returns each pass's number of matches."""
    return _run(PASSES, plan, skip)


@dataclass
class Split:
    plans: list[Plan]  # One for each rank.
    matches: dict[str, int]  # Rank 0's, for the passes that each rank has to itself.
    vocab_size: int | None
    sharded: dict[str, int] = field(default_factory=dict)  # How many blocks of each kind are divided.
    replicated: dict[str, int] = field(default_factory=dict)  # The elements of the matrices that every rank has whole.


def plans_for_ranks(plan: Plan, skip: Collection[str], ranks: int) -> Split:
    """Runs all passes, and divides the work on the way. It uses `plan` up."""
    if ranks == 1:
        split = Split([plan], run_passes(plan, skip), plan.vocab_size)
    else:
        border = PASSES.index(packing.attach_caches)
        matches, vocab_size = _run(PASSES[:border], plan, skip), plan.vocab_size
        work = Work(plan, ranks)
        own = [shard.RankPlan(work, rank) for rank in range(ranks)]
        first, *_ = (_run(PASSES[border:], rank.plan, skip) for rank in own)
        shard.check_in_step(own)
        sharded, replicated = dict(sorted(work.counts.items())), shard.replicated_matrices(own)
        split = Split([rank.plan for rank in own], matches | first, vocab_size, sharded, replicated)
    for done in split.plans:
        done.tensors = {x["name"]: done.tensors[x["name"]] for x in in_order(done.output) if x.op == "tensor"}
    return split


def _run(functions: list[Pass], plan: Plan, skip: Collection[str]) -> dict[str, int]:
    return {function.__name__: function(plan) for function in functions if function.__name__ not in skip}
