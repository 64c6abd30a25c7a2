"""Transformers mode: loads the unmodified module, and finds a way to call it that passes verification."""

import torch
from torch import Tensor, nn

from autodeploy.backends.eager_module import CacheStrategy, ModuleProgram
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.module_call import ModuleCall, RunModuleCall
from autodeploy.core.report import Report
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.multimodal.support import MultimodalSupport
from autodeploy.errors import CheckpointError, DeploymentError, describe
from autodeploy.factories import ExportInfo, ModelFactory
from autodeploy.graph import probe as verify
from autodeploy.graph.export.rope_patch import with_fixed_rope
from autodeploy.inputs.hf_processor import Processed
from autodeploy.loader import sizing
from autodeploy.loader.resolve import report_config, resolve_config
from autodeploy.loader.verification.eager_module import verify_way, whole_passes
from autodeploy.loader.verification.multimodal import blaming_the_image, fitted, probe_for_module, without_images
from autodeploy.loader.verification.topk_ties import passes_and_ties
from autodeploy.platforms.base import Platform, gpu_options
from autodeploy.utils.dtypes import dtype_name
from autodeploy.utils.oom import is_out_of_memory, out_of_memory

_WITH_CACHE = [
    CacheStrategy(takes_chunks=chunks, needs_explicit_inputs=guided)
    for chunks in (True, False)
    for guided in (False, True)
]
_WITHOUT_CACHE = [CacheStrategy(use_cache=False), CacheStrategy(use_cache=False, is_causal=False)]


def _dtype(target: Platform) -> torch.dtype:
    """Of weights, activations and the cache alike. On a CPU it is float32, unless a 16-bit type is asked for."""
    return target.weight_dtype or torch.float32


def unmet_options(args: LlmArgs, target: Platform) -> list[str]:
    stated = args.kv_cache_config.model_dump(exclude_unset=True)
    is_unmet = {
        "transforms": args.transforms,
        "quantize": args.quantize,
        "enable_lora": args.enable_lora,
        "kv_cache_config.enable_block_reuse": stated.get("enable_block_reuse"),
        "kv_cache_config.dtype": args.kv_cache_config.dtype not in ("auto", dtype_name(_dtype(target))),
    }
    return [*filter(is_unmet.get, is_unmet), *(gpu_options(args) if target.name == "cuda" else ())]


def deploy(
    asked: LlmArgs,
    target: Platform,
    factory: ModelFactory,
    num_weights: int,
    example: Processed | MultimodalSupport,
    report: Report,
) -> LoadedModel:
    dtype = _dtype(target)
    block_size = target.cache.block_size
    sizing.check_weights_fit(asked, num_weights * dtype.itemsize, target.free_memory(), dtype.itemsize > 2)
    with out_of_memory("running the model's own code", "dtype to 16 bits"):
        with report.stage("load"):
            module = factory.load_model(dtype, target.device)
        (info,) = factory.get_export_infos(module)
        seq_len = sizing.wanted_seq_len(asked, info.max_positions)
        with report.stage("verify"):
            program, vocab_size = _verified_program(module, info, target, seq_len, report, bool(factory.pooling))
        small = program.cache_bytes(1)
        large = program.cache_bytes(min(5, seq_len))
        token_bytes = max(0, large - small) // (min(5, seq_len) - 1)
        state_bytes = max(0, small - token_bytes)
        target.release()
        free_bytes = target.free_memory()
        args = asked
        batch_size, batch_notes = sizing.fit_batch_size(args, target, state_bytes, 0, free_bytes)
        state_bytes *= sizing.step_budget(args, target, batch_size, seq_len).sequences
        # No block holds anything here. The scheduler counts in them, which keeps the module's caches within bounds.
        num_blocks = sizing.count_kv_blocks(target, batch_size, seq_len, token_bytes, free_bytes - state_bytes)
        seq_len, notes = sizing.fit_seq_len(args, seq_len, num_blocks * block_size)
        multimodal = _verified_multimodal(program, fitted(args.model, example, seq_len), report)

    report.verified = True
    report.backend = target.name
    report.kernels = program.kernels
    report.vocab_size = vocab_size
    report.weight_dtype = report.kv_cache_dtype = dtype_name(dtype)
    report.kv_cache_tokens = num_blocks * block_size
    report.memory = {"weights": program.weight_bytes, "kv_cache": report.kv_cache_tokens * token_bytes}
    report.memory |= {"states": state_bytes} if state_bytes else {}
    budget = sizing.step_budget(args, target, batch_size, seq_len)
    config = resolve_config(args, target, seq_len, budget, can_reuse_prefixes=False)
    report_config(report, config, "the model's own cache cannot be shared")
    loaded_model = LoadedModel(
        config,
        program,
        report,
        budget,
        num_blocks,
        vocab_size,
        program.width,
        1,
        multimodal=multimodal,
        notes=(*batch_notes, *notes),
    )
    head = getattr(module, "get_output_embeddings", lambda: None)()
    loaded_model.hidden_size = program.width if factory.pooling else getattr(head, "in_features", None)
    loaded_model.is_two_way = bool(factory.pooling) or not program.cache_strategy.is_causal
    return loaded_model


def _verified_program(
    module: nn.Module, info: ExportInfo, target: Platform, seq_len: int, report: Report, only_embeds: bool
) -> tuple[ModuleProgram, int]:
    """The program, and the number of ids that a prompt may hold."""
    with with_fixed_rope(module) as restarts:  # Only to learn the lengths at which its angles change.
        pass
    windows = [getattr(getattr(module, "config", None), "sliding_window", None)]
    try:
        program = ModuleProgram(module, info.run_piece or _without_cache(info), target.device, _dtype(target), restarts)
        vocab_size = getattr(info.embedding, "num_embeddings", program.width)
        probe = verify.make_probe(min(vocab_size, program.width), seq_len, 1, windows)
        probe = verify.make_bidirectional_probe(vocab_size, seq_len) if only_embeds else probe
        whole, has_ties = passes_and_ties(program.whole_pass, probe.token_ids)
    except Exception as error:
        raise DeploymentError(f"The code of {report.model!r} fails on a plain prompt ({describe(error)}).") from error
    expected = torch.stack([whole[sequence][position] for sequence, position in probe.scored])
    if expected.log_softmax(-1).isnan().any():
        hint = "" if program.precision == torch.float32 else ', or overflow 16 bits, which dtype="float32" avoids'
        raise CheckpointError(
            f"The model's own code gives logits that are not numbers, so its weights are probably damaged{hint}."
        )
    ways = _WITHOUT_CACHE[:1] if only_embeds else _WITHOUT_CACHE[-1:] if has_ties else _WITH_CACHE + _WITHOUT_CACHE
    return _choose_way(program, ways, probe, expected, report), vocab_size


def _choose_way(
    program: ModuleProgram, ways: list[CacheStrategy], probe: verify.Probe, expected: Tensor, report: Report
) -> ModuleProgram:
    faults = []
    for way in ways:
        program = program.with_strategy(way)
        try:
            if way.use_cache and not program.cache_bytes(2):
                raise DeploymentError("it returns none")
            if not way.is_causal:  # Later tokens have changed the logits of the whole passes.
                expected = whole_passes(program, probe)
            verify_way(program, probe, expected, report)
            break
        except Exception as error:
            if is_out_of_memory(error):
                raise
            faults.append(str(error).rstrip(".") if isinstance(error, DeploymentError) else describe(error))
        finally:
            for slot in range(verify.NUM_SEQUENCES):
                program.forget(slot)
    else:
        raise DeploymentError(
            f"The code of {report.model!r} does not agree with itself, even with no cache: {faults[-1]}."
        )
    report.uses_module_cache = way.use_cache
    if not way.is_causal:
        report.module_cache_fault = "later tokens change the logits of earlier ones"
    elif not way.use_cache and faults:
        report.module_cache_fault = faults[len(_WITH_CACHE) - 2]
    elif not way.takes_chunks:
        report.module_cache_fault = (
            f"prompts run whole, because with several tokens at once {faults[way.needs_explicit_inputs]}"
        )
    return program


def _verified_multimodal(
    program: ModuleProgram, example: Processed | MultimodalSupport, report: Report
) -> MultimodalSupport:
    """There is nothing left to fall back to, so images that fail are refused and text goes on."""
    if isinstance(example, MultimodalSupport):
        return example
    try:
        with report.stage("pictures"):
            try:
                probe = probe_for_module(program.module, example, program.device, program.precision)
            finally:
                program.take_attributes()
            logits = verify.run_steps(probe.steps(None, 32, len(example.token_ids), 1), program.forward_or_raise)
            program.forget(0)
            with blaming_the_image():
                error = verify.compare(logits, probe.expected, program.precision)
    except Exception as fault:
        if is_out_of_memory(fault):
            raise
        is_ours = isinstance(fault, DeploymentError)
        return without_images(
            report.model, str(fault).rstrip(".") if is_ours else f"its code fails on an image ({describe(fault)})"
        )
    report.takes_images, report.max_logprob_error = True, max(report.max_logprob_error or 0, error)
    return probe.multimodal


def _without_cache(info: ExportInfo) -> RunModuleCall:
    def run(module: nn.Module, piece: ModuleCall) -> tuple[Tensor, None]:
        ids = piece.input_ids
        return info.forward(module, ids, verify.position_ids(1, ids.shape[1], info.position_axes).to(ids.device)), None

    return run
