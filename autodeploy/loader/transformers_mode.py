"""Transformers mode: loads the unmodified module, and finds a way to call it that passes verification."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.backends.eager_module import ModuleProgram
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.module_call import ModuleCall, RunModuleCall
from autodeploy.core.report import Note, Report
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.multimodal.support import MultimodalSupport
from autodeploy.engine.scheduler import Budget
from autodeploy.errors import CheckpointError, DeploymentError, OptionError, describe
from autodeploy.factories import ExportInfo
from autodeploy.factories.model_source import ModelSource
from autodeploy.factories.weight_source import WeightSource
from autodeploy.graph.export.rope_patch import find_rotaries
from autodeploy.graph.probe import make_bidirectional_probe, make_probe, position_ids
from autodeploy.graph.state_functions import stable_selections, swapped
from autodeploy.loader import sizing
from autodeploy.loader.image_example import ImageExample, warn_text_only
from autodeploy.loader.resolve import report_config, resolve_config
from autodeploy.loader.verification.eager_module import candidate_strategies, choose_strategy, verify_on_image
from autodeploy.loader.verification.topk_ties import run_and_find_ties
from autodeploy.platforms.base import Platform, gpu_options
from autodeploy.utils.dtypes import dtype_name
from autodeploy.utils.oom import is_out_of_memory, out_of_memory


@dataclass(frozen=True)
class _Sizes:
    """The sizes that keep the module's own caches within the free memory."""

    max_seq_len: int
    budget: Budget
    num_blocks: int  # No block holds anything in this mode. The scheduler only counts in them.
    bytes_per_token: int
    state_bytes: int  # The recurrent states of all sequences.
    notes: list[Note]


def check_options(
    args: LlmArgs, source: ModelSource, platform: Platform, tp_size: int, fallback_reason: str | None
) -> None:
    """Raises `OptionError` for what only graph mode can do. `fallback_reason` says why that failed, if it was tried."""
    cause = ""
    if fallback_reason:
        cause = f"{args.model!r} cannot run in graph mode: {fallback_reason}. "
    if tp_size > 1:
        raise OptionError(
            f"{cause}Only a graph can be split over {tp_size} ranks."
            " Pass world_size=1; data_parallel_size works in either mode."
        )
    unsupported = _unsupported_options(args, platform)
    if unsupported:
        raise OptionError(f'{cause}mode="transformers" cannot honour {", ".join(unsupported)}. Leave that unset.')
    method = source.exported.quantization
    if method:
        raise OptionError(
            f'{cause}mode="transformers" cannot run quantized weights ({method}). Use a float checkpoint.'
        )


def load_module(
    args: LlmArgs, source: ModelSource, platform: Platform, example: ImageExample, report: Report
) -> LoadedModel:
    """Loads the model's own module with all its weights, verifies it, and then plans memory by measuring its cache."""
    factory = source.factory
    dtype = _module_dtype(platform)
    only_embeds = bool(factory.pooling)
    source.release()  # An attempt to export may have left marks on the module, so a new one is built.
    platform.release()
    weight_bytes = source.exported.num_weights * dtype.itemsize
    sizing.check_weights_fit(args, weight_bytes, platform.free_memory(), dtype.itemsize > 2)

    with out_of_memory("running the model's own code", "dtype to 16 bits"):
        with report.stage("load"):
            module = factory.load_model(dtype, platform.device)
        (info,) = factory.get_export_infos(module)
        seq_len = _wanted_seq_len(args, module, info)
        with report.stage("verify"):
            program, vocab_size = _verify_text(args.model, module, info, platform, seq_len, only_embeds, report)
        sizes = _plan_memory(args, platform, program, seq_len)
        multimodal = _verify_images(args.model, program, example.limited_to(sizes.max_seq_len, args.model), report)

    config = resolve_config(args, platform, sizes.max_seq_len, sizes.budget, can_reuse_prefixes=False)
    report_config(report, config, "the model's own cache cannot be shared")
    _write_report(report, platform, program, sizes, vocab_size)
    exported = replace(source.exported, graph=None)
    return LoadedModel(
        config=config,
        program=program,
        source=WeightSource(source, exported, source.stored, platform.device, platform.weight_dtype),
        report=report,
        notes=tuple(sizes.notes),
        budget=sizes.budget,
        num_blocks=sizes.num_blocks,
        vocab_size=vocab_size,
        num_logits=program.width,
        hidden_size=program.width if only_embeds else _head_input_size(module),
        position_axes=1,
        is_two_way=only_embeds or not program.cache_strategy.is_causal,
        is_recurrent=sizes.state_bytes > 0,
        multimodal=multimodal,
    )


def _module_dtype(platform: Platform) -> torch.dtype:
    """Returns the dtype of weights, activations and cache alike. On a CPU it is float32 unless `dtype` says 16 bits."""
    return platform.weight_dtype or torch.float32


def _wanted_seq_len(args: LlmArgs, module: nn.Module, info: ExportInfo) -> int:
    """Returns `max_seq_len`. Dynamic RoPE ends at its original length, since a call cannot say how long a prompt is."""
    seq_len = sizing.wanted_seq_len(args, info.max_positions)
    dynamic = [rotary.rope.original_length for rotary in find_rotaries(module) if rotary.rope.is_dynamic]
    limit = min([seq_len, *dynamic])
    if args.max_seq_len and args.max_seq_len > limit:
        raise OptionError(
            f"max_seq_len={seq_len} exceeds the {limit} positions up to which transformers mode runs dynamic RoPE."
            " Lower it, or use graph mode."
        )
    return limit


def _unsupported_options(args: LlmArgs, platform: Platform) -> list[str]:
    explicit_cache_options = args.kv_cache_config.model_dump(exclude_unset=True)
    is_set = {
        "transforms": bool(args.transforms),
        "quantize": bool(args.quantize),
        "enable_lora": args.enable_lora,
        "kv_cache_config.enable_block_reuse": bool(explicit_cache_options.get("enable_block_reuse")),
        "kv_cache_config.dtype": args.kv_cache_config.dtype not in ("auto", dtype_name(_module_dtype(platform))),
    }
    names = [name for name in is_set if is_set[name]]
    if platform.name == "cuda":
        names += gpu_options(args)
    return names


def _verify_text(
    model: str, module: nn.Module, info: ExportInfo, platform: Platform, seq_len: int, only_embeds: bool, report: Report
) -> tuple[ModuleProgram, int]:
    """Returns a program that agrees with the module's whole passes, and the number of ids that a prompt may hold."""
    restarts = [rotary.rope.original_length for rotary in find_rotaries(module)]
    config = getattr(module, "config", None)
    window = getattr(config, "sliding_window", None)
    run = _with_stable_selections(module, info.run_piece or _run_without_cache(info))
    try:
        program = ModuleProgram(module, run, platform.device, _module_dtype(platform), restarts)
        vocab_size = getattr(info.embedding, "num_embeddings", program.width)
        if only_embeds:
            probe = make_bidirectional_probe(vocab_size, seq_len)
        else:
            probe = make_probe(min(vocab_size, program.width), seq_len, 1, [window])
        logits, has_ties = run_and_find_ties(program.whole_pass, probe.token_ids)
    except Exception as error:
        raise DeploymentError(f"The code of {model!r} fails on a plain prompt ({describe(error)}).") from error
    expected = torch.stack([logits[sequence][position] for sequence, position in probe.scored])
    if expected.log_softmax(-1).isnan().any():
        hint = ""
        if program.precision != torch.float32:
            hint = ', or overflow 16 bits, which dtype="float32" avoids'
        raise CheckpointError(
            f"The model's own code gives logits that are not numbers, so its weights are probably damaged{hint}."
        )
    strategies = candidate_strategies(only_embeds, has_ties)
    return choose_strategy(model, program, strategies, probe, expected, report), vocab_size


def _plan_memory(args: LlmArgs, platform: Platform, program: ModuleProgram, seq_len: int) -> _Sizes:
    # The cache is measured at two lengths. What does not grow with the length is a recurrent state.
    length = min(5, seq_len)
    bytes_for_one = program.cache_bytes(1)
    bytes_per_token = max(0, program.cache_bytes(length) - bytes_for_one) // (length - 1)
    bytes_per_state = max(0, bytes_for_one - bytes_per_token)
    platform.release()
    free_bytes = platform.free_memory()

    batch_size, batch_notes = sizing.fit_batch_size(args, platform, bytes_per_state, 0, free_bytes)
    state_bytes = bytes_per_state * sizing.step_budget(args, platform, batch_size, seq_len).sequences
    num_blocks = sizing.count_kv_blocks(platform.cache, batch_size, seq_len, bytes_per_token, free_bytes - state_bytes)
    max_seq_len, length_notes = sizing.fit_seq_len(args, seq_len, num_blocks * platform.cache.block_size)
    budget = sizing.step_budget(args, platform, batch_size, max_seq_len)
    return _Sizes(max_seq_len, budget, num_blocks, bytes_per_token, state_bytes, batch_notes + length_notes)


def _verify_images(model: str, program: ModuleProgram, example: ImageExample, report: Report) -> MultimodalSupport:
    """Returns how the model takes images. There is no mode left to fall back to, so if they fail it takes text only."""
    if example.prompt is None:
        return MultimodalSupport(example.unsupported_reason)
    try:
        with report.stage("pictures"):
            logprob_error = verify_on_image(program, example.prompt)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if isinstance(error, DeploymentError):
            reason = str(error).rstrip(".")
        else:
            reason = f"its code fails on an image ({describe(error)})"
        warn_text_only(model, reason)
        return MultimodalSupport(reason)
    report.takes_images = True
    report.max_logprob_error = max(report.max_logprob_error or 0, logprob_error)
    return MultimodalSupport()


def _write_report(report: Report, platform: Platform, program: ModuleProgram, sizes: _Sizes, vocab_size: int) -> None:
    cache_tokens = sizes.num_blocks * platform.cache.block_size
    report.verified = True
    report.backend = platform.name
    report.kernels = program.kernels
    report.vocab_size = vocab_size
    report.weight_dtype = dtype_name(_module_dtype(platform))
    report.kv_cache_dtype = dtype_name(_module_dtype(platform))
    report.kv_cache_tokens = cache_tokens
    report.memory["weights"] = program.weight_bytes
    report.memory["kv_cache"] = cache_tokens * sizes.bytes_per_token
    if sizes.state_bytes:
        report.memory["states"] = sizes.state_bytes
    report.ranks = [platform.rank_report(program)]


def _head_input_size(module: nn.Module) -> int | None:
    """Returns the width of what goes into the output head, or None if the module names no such head."""
    get_head = getattr(module, "get_output_embeddings", None)
    if get_head is None:
        return None
    return getattr(get_head(), "in_features", None)


def _with_stable_selections(module: nn.Module, run: RunModuleCall) -> RunModuleCall:
    """Returns the call with ties between keys settled as in graph mode, so that a cache holds."""
    selections = stable_selections(module)

    def run_stably(module: nn.Module, call: ModuleCall) -> tuple[Tensor, Any]:
        with swapped(selections):
            return run(module, call)

    return run_stably


def _run_without_cache(info: ExportInfo) -> RunModuleCall:
    """Returns the call for a factory that has no `run_piece`: its `forward` over the whole sequence."""

    def run(module: nn.Module, call: ModuleCall) -> tuple[Tensor, None]:
        input_ids = call.input_ids
        positions = position_ids(1, input_ids.shape[1], info.position_axes).to(input_ids.device)
        return info.forward(module, input_ids, positions), None

    return run
