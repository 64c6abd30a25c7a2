"""TensorRT-LLM's options that have no field in `LlmArgs`.

Each is converted to an option that has one, is ignored as a hint, or is rejected as unsupported.
"""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from autodeploy.config import trtllm_transforms
from autodeploy.errors import OptionError

logger = logging.getLogger(__name__)

# Older top-level names of the fields of `kv_cache_config`.
_CACHE_SPELLINGS = {
    "free_mem_ratio": "free_gpu_memory_fraction",
    "attn_page_size": "tokens_per_block",
    "kv_cache_dtype": "dtype",
}

# These tune the speed or the bookkeeping of TensorRT-LLM's own engine, and cannot change an output.
_HINTS = """
    allreduce_strategy attention_dp_config batch_wait_max_tokens_ratio batch_wait_timeout_iters batch_wait_timeout_ms
    checkpoint_device disable_flashinfer_sampling enable_attention_dp enable_autotuner enable_iter_req_stats
    enable_layerwise_nvtx_marker enable_lm_head_tp_in_adp enable_locality_domains enable_min_latency enable_sleep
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

# Options of unsupported features, each with its neutral values. Null, false, 0 and empty are always neutral.
_ABSENT: dict[str, tuple[Any, ...]] = dict.fromkeys(
    """
    agent_percentage agent_types batched_logits_processor build_config cache_transceiver_config checkpoint_loader
    cp_config custom_tokenizer decoding_config disagg_cluster draft_checkpoint_loader env_overrides
    force_dynamic_quantization kv_connector_config layer_wise_benchmarks_config mm_encoder_only mpi_session
    multimodal_config otlp_traces_endpoint post_processor_hook pp_partition quant_config
    ray_placement_config ray_worker_extension_cls sleep_config sparse_attention_config visualize
    """.split(),  # noqa: SIM905
    (),
) | {
    "checkpoint_format": ("HF",),
    "load_format": ("auto", "AUTO"),
    "moe_cluster_parallel_size": (-1, 1),
}
_CACHE_ABSENT: dict[str, tuple[Any, ...]] = {
    "event_buffer_max_size": (),
    "mamba_ssm_cache_dtype": ("auto", "float32"),
    "max_attention_window": (),
    "sink_token_length": (),
}


def normalize_aliases(source: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each option one name, so that a source overrides a weaker one whichever names the two have used."""
    options = dict(source)
    if "tensor_parallel_size" in options:
        options["world_size"] = _world_size(options.pop("tensor_parallel_size"), options.get("world_size", 1))
    if options.get("load_format") in ("dummy", "DUMMY"):
        options["load_format"] = None
        options["skip_loading_weights"] = True
    _move_cache_options(options)
    return options


def _world_size(tensor_parallel_size: Any, world_size: Any) -> Any:
    """Returns whichever of the two is not 1. They are compared as text, which a variable's value still is."""
    if str(world_size) == "1":
        return 1 if str(tensor_parallel_size) == "1" else tensor_parallel_size
    if str(tensor_parallel_size) not in ("1", str(world_size)):
        raise OptionError("world_size and tensor_parallel_size mean the same, and differ. Give one of them.")
    return world_size


def _move_cache_options(options: dict[str, Any]) -> None:
    """Moves the KV cache's options from their older top-level names into `kv_cache_config`."""
    moved = {}
    for old_name, name in _CACHE_SPELLINGS.items():
        value = options.pop(old_name, None)
        if value is not None:
            moved[name] = value
    cache = options.get("kv_cache_config") or {}
    if not moved or not isinstance(cache, Mapping):
        return
    for name, value in moved.items():
        if cache.get(name, value) != value:
            raise OptionError(f"kv_cache_config.{name} is also set, differently, under its older name.")
    options["kv_cache_config"] = {**cache, **moved}


def translate(given: Mapping[str, Any]) -> dict[str, Any]:
    """Converts TensorRT-LLM's options to fields of `LlmArgs`, and logs the hints that it drops.

    Names that neither engine knows are kept, for `LlmArgs` to reject.

    Args:
        given: The merged options, after `normalize_aliases`.

    Raises:
        ValueError: An option asks for an unsupported feature.
    """
    options = dict(given)
    transforms = options.get("transforms") or {}
    settings = trtllm_transforms.TransformSettings()
    if isinstance(transforms, Mapping):
        settings = trtllm_transforms.interpret(transforms)
        if "transforms" in options:
            options["transforms"] = settings.passes
    hints = [f"transforms.{name}" for name in settings.hints]

    fraction = settings.options.pop("free_mem_ratio", None)
    options = settings.options | options  # As in TensorRT-LLM, an option overrides the setting of a transform.
    if options.pop("allow_request_chat_template", None):
        raise ValueError("allow_request_chat_template is no option of LLM. Give it to the server as a flag")

    cache = options.get("kv_cache_config") or {}
    if isinstance(cache, Mapping):
        if fraction:
            cache = {"free_gpu_memory_fraction": fraction, **cache}
        options["kv_cache_config"], cache_hints = _filter(cache, "kv_cache_config.", _CACHE_HINTS, _CACHE_ABSENT)
        hints += cache_hints

    options, top_level_hints = _filter(options, "", _HINTS, _ABSENT)
    hints += top_level_hints
    if hints:
        logger.info("Ignored, as hints for TensorRT-LLM's own engine: %s", ", ".join(hints))
    return options


def _filter(
    options: Mapping[str, Any], prefix: str, known_hints: Collection[str], unsupported: Mapping[str, tuple[Any, ...]]
) -> tuple[dict[str, Any], list[str]]:
    """Drops the hints, and the unsupported options that are neutral. Any other unsupported option is an error.

    Returns:
        The remaining options, and the names of the hints that were set, each after `prefix`.
    """
    remaining = {}
    hints = []
    for name, value in options.items():
        if name in unsupported:
            neutral = unsupported[name]
            if value and value not in neutral:
                fix = f"leave it at {neutral[0]!r}" if neutral else "leave it out"
                raise ValueError(f"Option {prefix}{name} is not supported; {fix}")
        elif name in known_hints:
            if value is not None:
                hints.append(prefix + name)
        else:
            remaining[name] = value
    return remaining, hints
