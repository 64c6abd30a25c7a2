"""Divides the memory that the weights leave among a plan's states, tables and cache. All ranks get the same sizes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from autodeploy.backends.cache_size import cache_bytes_per_token
from autodeploy.backends.program import Limits
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Note
from autodeploy.engine.scheduler import Budget
from autodeploy.errors import OptionError
from autodeploy.graph import probe
from autodeploy.loader import sizing
from autodeploy.plan import Plan
from autodeploy.platforms import Platform
from autodeploy.store.exported_model import ExportedModel


@dataclass
class MemoryPlan:
    seq_len: int  # As wanted. The final cache may hold less.
    budget: Budget
    limits: Limits
    state_bytes: int
    most_blocks: int  # A GPU settles for fewer once it has measured.
    count_kv_blocks: Callable[[int], int]  # From free bytes.
    notes: list[Note]


def bytes_per_token(plan: Plan, target: Platform) -> int:
    """In the cache. The C kernels lay keys and values out in different ways, so only they hold a latent twice."""
    return cache_bytes_per_token(plan.caches if target.library else plan.compact_caches(), target.cache_dtype)


def fit(
    asked: LlmArgs, target: Platform, plans: list[Plan], blueprint: ExportedModel, free_bytes: int, spare: int
) -> MemoryPlan:
    """A step has room for `spare` tokens beyond its budget."""
    state_bytes = max(plan.state_bytes for plan in plans)
    table_bytes = max(plan.table_bytes for plan in plans)
    token_bytes = max(bytes_per_token(plan, target) for plan in plans)
    graph_limit = plans[0].max_positions
    args = asked
    batch_size, notes = sizing.fit_batch_size(args, target, state_bytes, target.spare_states, free_bytes)
    if args.max_seq_len and graph_limit and args.max_seq_len > graph_limit:
        raise OptionError(
            f"max_seq_len={args.max_seq_len} exceeds the {graph_limit} positions up to which this model's graph"
            ' holds. Lower it, or pass mode="transformers".'
        )
    seq_len = sizing.wanted_seq_len(args, min(filter(None, (blueprint.max_positions, graph_limit)), default=None))
    count_kv_blocks = partial(sizing.count_kv_blocks, target, batch_size, seq_len, token_bytes)
    max_sequences = max(sizing.step_budget(args, target, batch_size, seq_len).sequences, probe.NUM_SEQUENCES)
    state_bytes *= max_sequences + target.spare_states
    free_bytes -= state_bytes
    free_bytes -= table_bytes * min(seq_len, max(0, free_bytes) // max(1, token_bytes + table_bytes))
    most_blocks = count_kv_blocks(free_bytes)
    block_size = target.cache.block_size
    longest = min(seq_len, most_blocks * block_size)
    budget = sizing.step_budget(args, target, batch_size, longest)
    assert blueprint.graph
    limits = Limits(
        max_tokens=max(budget.tokens + spare, probe.NUM_TOKENS),
        max_sequences=max_sequences,
        max_logit_rows=max(budget.logit_rows + spare, probe.NUM_LOGIT_ROWS),
        max_seq_len=max(longest, *map(len, blueprint.graph.probe.token_ids)),
        num_blocks=max(most_blocks, probe.NUM_BLOCKS),
        block_size=block_size,
        cache_dtype=target.cache_dtype,
        threads=target.num_threads,
        max_batch_size=batch_size,
        max_adapters=args.lora_config.max_loras if args.lora_config else 0,
    )
    return MemoryPlan(seq_len, budget, limits, state_bytes, most_blocks, count_kv_blocks, notes)
