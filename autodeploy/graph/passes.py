"""The passes, in the order in which they run."""

from collections.abc import Collection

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
)
from autodeploy.graph.rewrite import Pass
from autodeploy.plan import Plan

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
    packing.attach_caches,
    packing.select_logit_rows,
    # These only save time.
    fuse.fuse_affine,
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
    return {function.__name__: function(plan) for function in PASSES if function.__name__ not in skip}
