"""TensorRT-LLM's options that have no field in `LlmArgs`: each becomes one that has, is a hint, or is refused."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from autodeploy.config import trtllm_transforms
from autodeploy.errors import OptionError

logger = logging.getLogger(__name__)

_CACHE_SPELLINGS = {
    "free_mem_ratio": "free_gpu_memory_fraction",
    "attn_page_size": "tokens_per_block",
    "kv_cache_dtype": "dtype",
}

# They tune the speed or the bookkeeping of TensorRT-LLM's own engine, and cannot change an answer.
_HINTS = """
    allreduce_strategy attention_dp_config batch_wait_max_tokens_ratio batch_wait_timeout_iters batch_wait_timeout_ms
    checkpoint_device disable_flashinfer_sampling enable_attention_dp enable_autotuner enable_iter_req_stats
    enable_layerwise_nvtx_marker enable_lm_head_tp_in_adp enable_locality_domains enable_min_latency
    fail_fast_on_attention_window_too_large garbage_collection_gen0_threshold gather_generation_logits gpus_per_node
    iter_stats_max_iterations max_stats_len mla_backend moe_config num_postprocess_workers num_serve_frontends
    nvfp4_gemm_config peft_cache_config perf_metrics_max_requests postprocess_tokenizer_dir print_iter_log
    request_stats_max_iterations sampler_force_async_worker sampler_type scheduler_config sharding_dims
    simple_shard_only telemetry_config torch_compile_config use_sharding_from_factory
""".split()  # noqa: SIM905
_CACHE_HINTS = """
    attention_dp_events_gather_period_ms copy_on_partial_reuse cross_kv_cache_fraction host_cache_size
    max_util_for_resume onboard_blocks secondary_offload_min_priority use_kv_cache_manager_v2 use_uvm
""".split()  # noqa: SIM905

# Features that do not exist here, with the values that ask for nothing, besides null, false, 0 and empty.
_ABSENT: dict[str, tuple[Any, ...]] = dict.fromkeys(
    """
    agent_percentage agent_types batched_logits_processor build_config cache_transceiver_config checkpoint_loader
    cp_config custom_tokenizer decoding_config disagg_cluster draft_checkpoint_loader enable_sleep env_overrides
    force_dynamic_quantization kv_connector_config layer_wise_benchmarks_config mm_encoder_only mpi_session
    multimodal_config orchestrator_type otlp_traces_endpoint post_processor_hook pp_partition quant_config
    ray_placement_config ray_worker_extension_cls sleep_config sparse_attention_config visualize
    """.split(),  # noqa: SIM905
    (),
) | {
    "checkpoint_format": ("HF",),
    "generation_config": ("trtllm",),
    "load_format": ("auto", "AUTO"),
    "moe_cluster_parallel_size": (-1, 1),
}
_CACHE_ABSENT: dict[str, tuple[Any, ...]] = {
    "event_buffer_max_size": (),
    "mamba_ssm_cache_dtype": ("auto", "float32"),
    "max_attention_window": (),
    "max_gpu_total_bytes": (),
    "sink_token_length": (),
}


def normalize_aliases(source: Mapping[str, Any]) -> dict[str, Any]:
    """With one name for each option, so that a source beats a weaker one whichever names the two have used."""
    options = dict(source)
    if "tensor_parallel_size" in options:
        sizes = [options.pop("tensor_parallel_size"), options.get("world_size", 1)]
        stated = {str(size): size for size in sizes if str(size) != "1"}  # A variable's value is still text.
        if len(stated) > 1:
            raise OptionError("world_size and tensor_parallel_size mean the same, and differ. Give one of them.")
        options["world_size"] = next(iter(stated.values()), 1)
    if options.get("load_format") in ("dummy", "DUMMY"):
        options |= {"load_format": None, "skip_loading_weights": True}
    older = {new: value for old, new in _CACHE_SPELLINGS.items() if (value := options.pop(old, None)) is not None}
    if older and isinstance(cache := options.get("kv_cache_config") or {}, Mapping):
        if clash := [name for name in older if cache.get(name, older[name]) != older[name]]:
            raise OptionError(f"kv_cache_config.{clash[0]} is also set, differently, under its older name.")
        options["kv_cache_config"] = {**cache, **older}
    return options


def translated(stated: Mapping[str, Any]) -> dict[str, Any]:
    """Takes `normalize_aliases` options. Names that are unknown to both engines stay, for `LlmArgs` to refuse."""
    options = dict(stated)
    hints = list[str]()
    if isinstance(wanted := options.get("transforms") or {}, Mapping):
        meaning = trtllm_transforms.interpret(wanted)
        options |= {"transforms": meaning.passes} if "transforms" in options else {}
        hints += [f"transforms.{name}" for name in meaning.hints]
    else:
        meaning = trtllm_transforms.Meaning()
    fraction = meaning.options.pop("free_mem_ratio", None)
    options = meaning.options | options  # As in TensorRT-LLM, an option beats the setting of a transform.
    if options.pop("allow_request_chat_template", None):
        raise ValueError("allow_request_chat_template is no option of LLM. Give it to the server as a flag")
    if isinstance(cache := options.get("kv_cache_config") or {}, Mapping):
        cache = {**({"free_gpu_memory_fraction": fraction} if fraction else {}), **cache}
        options["kv_cache_config"] = _sifted(cache, "kv_cache_config.", _CACHE_HINTS, _CACHE_ABSENT, hints)
    options = _sifted(options, "", _HINTS, _ABSENT, hints)
    if hints:
        logger.info("Passed over, as hints for TensorRT-LLM's own engine: %s", ", ".join(hints))
    return options


def _sifted(
    options: Mapping[str, Any],
    prefix: str,
    known_hints: Collection[str],
    absent: Mapping[str, tuple[Any, ...]],
    hints: list[str],
) -> dict[str, Any]:
    for name, value in options.items():
        if name in absent and value and value not in absent[name]:
            fix = f"leave it at {absent[name][0]!r}" if absent[name] else "leave it out"
            raise ValueError(f"Option {prefix}{name} is not supported; {fix}")
        if name in known_hints and value is not None:
            hints.append(prefix + name)
    return {name: value for name, value in options.items() if name not in known_hints and name not in absent}
