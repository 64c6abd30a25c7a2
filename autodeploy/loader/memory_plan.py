"""Divides the memory that the weights leave among recurrent states, position tables and the KV cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from autodeploy.backends.cache_size import cache_bytes_per_token, largest_cache
from autodeploy.backends.layer_caches import can_view_heads_as
from autodeploy.backends.program import Limits
from autodeploy.config.engine_config import max_loras
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.layer_groups import MAX_UNUSED_SHARE, LayerGroups
from autodeploy.core.report import Note
from autodeploy.engine.scheduler import Budget
from autodeploy.errors import OptionError
from autodeploy.graph import probe
from autodeploy.loader import sizing
from autodeploy.plan import CacheSpec, Plan
from autodeploy.platforms import Platform
from autodeploy.store.exported_model import ExportedModel

_NARROW_ROW = 2**14  # An encoder's rows are hidden states, so unlike logits they need not limit a step.


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes that the programs are loaded with. All ranks get the same."""

    seq_len: int  # The `max_seq_len` that is wanted. The final cache may hold less.
    budget: Budget  # The largest step that the scheduler may form.
    limits: Limits  # The largest step that the program must hold, which includes those of verification.
    state_bytes: int  # The recurrent states of all sequences, and the extra ones.
    max_blocks: int  # A GPU settles for fewer once it has measured a step.
    count_kv_blocks: Callable[[int], int]  # How many blocks so many free bytes allow.
    notes: list[Note]


def plan_memory(
    args: LlmArgs,
    platform: Platform,
    plans: list[Plan],
    exported: ExportedModel,
    free_bytes: int,
    spare_tokens: int,
    head_plan: Plan | None = None,
) -> MemoryPlan:
    """Chooses the batch size, the size of a step and the size of the KV cache.

    Args:
        args: The user's options.
        platform: The driver's device.
        plans: One plan for each rank.
        exported: The model that the plans were made from.
        free_bytes: What the weights leave on the rank that has the least.
        spare_tokens: How far a step may go beyond its budget.
        head_plan: That of a draft head, whose KV cache will have a block for each page of this one.
    """
    assert exported.graph
    bytes_per_state = max(plan.state_bytes for plan in plans)
    table_bytes_per_position = max(plan.table_bytes for plan in plans)
    block_size = platform.cache.block_size

    batch_size, notes = sizing.fit_batch_size(args, platform, bytes_per_state, platform.spare_states, free_bytes)
    seq_len = _wanted_seq_len(args, exported.max_positions, plans[0].max_positions)
    largest_budget = sizing.step_budget(args, platform, batch_size, seq_len)
    groups = _choose_layer_groups(args, platform, plans, largest_budget.tokens + spare_tokens)
    token_bytes = max(bytes_per_token(plan, platform, groups) for plan in plans)
    if head_plan:
        token_bytes += bytes_per_token(head_plan, platform) * (groups.count if groups else 1)
    max_sequences = max(largest_budget.sequences, probe.NUM_SEQUENCES)
    state_bytes = bytes_per_state * (max_sequences + platform.spare_states)
    extra_states = sizing.count_extra_states(
        args, platform.cache, batch_size, bytes_per_state, free_bytes - state_bytes
    )
    state_bytes += bytes_per_state * extra_states
    free_bytes -= state_bytes

    # The tables need no more positions than the cache can hold beside them.
    least_token_bytes = token_bytes // groups.count if groups else token_bytes
    affordable_positions = max(0, free_bytes) // max(1, least_token_bytes + table_bytes_per_position)
    free_bytes -= table_bytes_per_position * min(seq_len, affordable_positions)

    count_kv_blocks = partial(sizing.count_kv_blocks, platform.cache, batch_size, seq_len, token_bytes)
    max_blocks = count_kv_blocks(free_bytes)
    most_blocks = groups.most_blocks(max_blocks, block_size) if groups else max_blocks
    longest_sequence = min(seq_len, most_blocks * block_size)
    longest_probe = max(len(token_ids) for token_ids in exported.graph.probe.token_ids)
    budget = sizing.step_budget(args, platform, batch_size, longest_sequence)
    if plans[0].is_two_way and plans[0].output.width <= _NARROW_ROW:
        budget = replace(budget, logit_rows=budget.tokens)
    limits = Limits(
        max_tokens=max(budget.tokens + spare_tokens, probe.NUM_TOKENS),
        max_sequences=max_sequences,
        max_logit_rows=max(budget.logit_rows + spare_tokens, probe.NUM_LOGIT_ROWS),
        max_seq_len=max(longest_sequence, longest_probe),
        num_blocks=max(max_blocks, probe.NUM_BLOCKS),
        block_size=block_size,
        cache_dtype=platform.cache_dtype,
        threads=platform.num_threads,
        max_adapters=max_loras(args),
        extra_states=extra_states,
        layer_groups=groups,
        max_batch_size=batch_size,
    )
    return MemoryPlan(seq_len, budget, limits, state_bytes, max_blocks, count_kv_blocks, notes)


def _choose_layer_groups(args: LlmArgs, platform: Platform, plans: list[Plan], step_tokens: int) -> LayerGroups | None:
    """Returns the groups in which windowed layers can free their pages beside full ones, if the model allows that."""
    if args.runtime == "demollm":  # It has no scheduler.
        return None
    groups = LayerGroups.choose([spec.window for spec in plans[0].caches], step_tokens)
    return groups if groups and all(_can_share_pages(plan, platform, groups) for plan in plans) else None


def _can_share_pages(plan: Plan, platform: Platform, groups: LayerGroups) -> bool:
    """Whether all layers can use pages that are made for the largest, and leave little of those unused."""
    if bytes_per_token(plan, platform) < (1 - MAX_UNUSED_SHARE) * bytes_per_token(plan, platform, groups):
        return False
    if platform.library:  # The C kernels take any layout within a block.
        return True
    caches = _held_caches(plan, platform)
    largest = largest_cache(caches, platform.cache_dtype)
    has_scales = not platform.cache_dtype.is_floating_point
    return all(can_view_heads_as(largest, spec, has_scales) for spec in caches)


def _held_caches(plan: Plan, platform: Platform) -> list[CacheSpec]:
    # The C kernels lay keys and values out in different ways, so only they hold a latent twice.
    return plan.caches if platform.library else plan.compact_caches()


def bytes_per_token(plan: Plan, platform: Platform, groups: LayerGroups | None = None) -> int:
    """Returns the bytes that one token takes in the KV cache, while it is within every window."""
    caches = _held_caches(plan, platform)
    if groups:
        caches = [largest_cache(caches, platform.cache_dtype)] * groups.size * groups.count
    return cache_bytes_per_token(caches, platform.cache_dtype)


def _wanted_seq_len(args: LlmArgs, model_limit: int | None, graph_limit: int | None) -> int:
    """Returns `max_seq_len` as asked for, or else the lower of the two limits."""
    if args.max_seq_len and graph_limit and args.max_seq_len > graph_limit:
        raise OptionError(
            f"max_seq_len={args.max_seq_len} exceeds the {graph_limit} positions up to which this model's graph"
            ' holds. Lower it, or pass mode="transformers".'
        )
    limits = [limit for limit in (model_limit, graph_limit) if limit]
    return sizing.wanted_seq_len(args, min(limits, default=None))
