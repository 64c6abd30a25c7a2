"""The list of passes, in the order in which they run. `autodeploy.graph.pipeline` runs them.

A pass is a plain function that rewrites a plan and returns its number of matches. The name of the function is stored
in artifacts, and is the key of the pass in `transforms` and in `Report.matches`, so it must not change.
"""

from autodeploy.graph.passes import (
    cleanup,
    fuse,
    match_attention,
    match_compressed_attention,
    match_dense,
    match_elementwise,
    match_indexer,
    match_mla,
    match_moe,
    match_norms,
    match_recurrent,
    match_rope,
    match_shifts,
    match_sinusoids,
    packing,
)
from autodeploy.graph.rewrite import Pass

# Stage 1 runs once, on the whole model. Its result holds for any number of ranks, and is what an artifact stores.
_WHOLE_MODEL_STAGE: tuple[Pass, ...] = (
    # ATen ops become canonical ones. Large patterns go first, before their parts are taken.
    match_indexer.match_indexers,
    match_compressed_attention.match_compressed_attention,
    match_attention.match_attention,
    match_rope.match_rope,
    match_moe.match_dense_experts,
    match_moe.match_routers,
    match_moe.match_experts,
    match_recurrent.match_recurrences,
    match_shifts.match_shifts,
    match_dense.match_embeddings,
    match_dense.match_linears,
    match_norms.match_norms,
    match_elementwise.match_activations,
    match_elementwise.match_arithmetic,
    # The plan for one sequence becomes a plan for a packed batch, which holds chunks of many sequences.
    packing.check_lengths,
    match_sinusoids.match_sinusoids,
    packing.tabulate_positions,
    match_sinusoids.add_last_positions,
    cleanup.cancel_layouts,
    match_mla.match_latent_attention,
    cleanup.merge_duplicates,
    packing.check_tokens_apart,
    fuse.fuse_affine,  # It runs here, before sharding can come between a norm and its weight.
)

# Stage 2 runs at every start, after sharding, on the plan of each rank.
_PER_RANK_STAGE: tuple[Pass, ...] = (
    packing.attach_caches,
    packing.select_logit_rows,
    fuse.fuse_gate_up,
    fuse.fuse_expert_gate,
    fuse.fuse_activation,
    fuse.fuse_qkv,
    fuse.fuse_add_norm,
    fuse.fuse_rope_cache,
)

# Users may insert passes into this list, and remove them. The position of a pass decides its stage.
PASSES: list[Pass] = [*_WHOLE_MODEL_STAGE, *_PER_RANK_STAGE]
FIRST_PER_RANK_PASS = _PER_RANK_STAGE[0]

# The names of the passes that only save time, which the option `transforms` can turn off.
OPTIONAL = [
    "fuse_affine",
    "fuse_gate_up",
    "fuse_expert_gate",
    "fuse_activation",
    "fuse_qkv",
    "fuse_add_norm",
    "fuse_rope_cache",
]


def whole_model_passes() -> list[Pass]:
    """Returns stage 1: the entries of `PASSES` before `FIRST_PER_RANK_PASS`."""
    return PASSES[: PASSES.index(FIRST_PER_RANK_PASS)]


def per_rank_passes() -> list[Pass]:
    """Returns stage 2: `FIRST_PER_RANK_PASS` and the entries of `PASSES` after it."""
    return PASSES[PASSES.index(FIRST_PER_RANK_PASS) :]
