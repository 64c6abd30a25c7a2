"""Turns the user's options and the sizes that start-up chose into the `EngineConfig`."""

from dataclasses import replace

from autodeploy.config.engine_config import EngineConfig, max_loras
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Report
from autodeploy.engine.scheduler import Budget
from autodeploy.platforms import Platform


def resolve_config(
    args: LlmArgs, platform: Platform, max_seq_len: int, budget: Budget, can_reuse_prefixes: bool
) -> EngineConfig:
    """Returns the final options of a model that is loaded.

    Args:
        args: The user's options.
        platform: The source of the options whose defaults depend on the device.
        max_seq_len: The longest sequence that both the model and the KV cache hold.
        budget: The size of a step.
        can_reuse_prefixes: Whether the model allows prefix caching.
    """
    enable_block_reuse = platform.cache.enable_block_reuse and can_reuse_prefixes
    return EngineConfig(
        model=args.model,
        backend=platform.name,
        device=str(platform.device),
        num_threads=platform.num_threads,
        max_seq_len=max_seq_len,
        max_input_len=args.max_input_len or max_seq_len,
        max_batch_size=budget.sequences,
        max_num_tokens=budget.tokens,
        max_loras=max_loras(args),
        cache=replace(platform.cache, enable_block_reuse=enable_block_reuse),
        enable_chunked_prefill=args.enable_chunked_prefill,
        scheduling_policy=args.scheduling_policy,
        spare_blocks_ratio=args.spare_blocks_ratio,
        disable_overlap_scheduler=platform.disable_overlap_scheduler,
        speculative_config=args.speculative_config,
        guided_decoding_backend=args.guided_decoding_backend,
        stream_interval=args.stream_interval,
        enable_iter_perf_stats=args.enable_iter_perf_stats,
        return_perf_metrics=args.return_perf_metrics,
        kv_events_config=args.kv_events_config,
    )


def report_config(report: Report, config: EngineConfig, no_reuse_reason: str | None) -> None:
    """Writes the final sizes into the report. `no_reuse_reason` says why the model allows no prefix caching."""
    report.max_seq_len = config.max_seq_len
    report.max_batch_size = config.max_batch_size
    report.threads = config.num_threads
    report.prefix_reuse = config.cache.enable_block_reuse
    if not config.cache.enable_block_reuse:
        report.no_prefix_reuse_reason = no_reuse_reason or "kv_cache_config.enable_block_reuse is off"
