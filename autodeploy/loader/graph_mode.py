"""Graph mode: planning, sizing, loading and verification."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from autodeploy.backends.program import Program
from autodeploy.backends.tf32 import ieee_matmuls
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Report
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.multimodal.encoder import CACHE_BYTES, VisionEncoder
from autodeploy.engine.multimodal.support import MultimodalSupport
from autodeploy.errors import (
    CheckpointError,
    DeploymentError,
    NotEnoughMemoryError,
    OptionError,
    RankError,
    describe,
)
from autodeploy.factories.weight_source import WeightSource
from autodeploy.inputs.hf_processor import Processed
from autodeploy.loader import memory_plan, planning, sizing
from autodeploy.loader.resolve import report_config, resolve_config
from autodeploy.loader.verification.checks import ModelVerifier
from autodeploy.loader.verification.logits import LogitsVerifier
from autodeploy.loader.verification.multimodal import blaming_the_image, fitted, probe_for_graph
from autodeploy.plan import Plan
from autodeploy.platforms import Platform
from autodeploy.platforms.cuda import CudaPlatform
from autodeploy.quantization.quantized_weight import BITS, QuantizedWeight, as_weight
from autodeploy.utils.dtypes import dtype_name
from autodeploy.utils.oom import out_of_memory
from autodeploy.worker.tp_group import TensorParallelGroup

logger = logging.getLogger(__name__)


class NoGraphError(DeploymentError):
    """A fault of graph mode, which the model's own code need not share."""

    reason: str


def deploy(
    asked: LlmArgs,
    tp_group: TensorParallelGroup,
    source: WeightSource,
    example: Processed | MultimodalSupport,
    report: Report,
) -> LoadedModel:
    target = tp_group.target
    blueprint = source.blueprint
    block_size = target.cache.block_size
    axes = blueprint.position_axes
    source.device = target.device
    source.rounding = _rounding(target, blueprint.dtype)
    example = fitted(asked.model, example, sizing.wanted_seq_len(asked, blueprint.max_positions))
    vision = source.info.vision if isinstance(example, Processed) else None
    tower_dtype = torch.float32 if target.name == "cpu" else target.held_dtype  # That of the activations.
    tower_weights = vision.num_weights if vision else 0
    tower_bytes = tower_weights * tower_dtype.itemsize  # The first rank alone holds it.
    least_bits = min(BITS.values()) if blueprint.quantization else 8 * target.held_dtype.itemsize
    weight_bytes = (blueprint.num_weights - tower_weights) * least_bits // 8 // tp_group.size + tower_bytes
    sizing.check_weights_fit(asked, weight_bytes, target.free_memory(), target.can_hold_narrower)

    def read(*wanted: Any) -> torch.Tensor | QuantizedWeight:
        tp_group.control.check()
        return source.read(*wanted)

    def read_floats(name: str) -> torch.Tensor:
        return as_weight(read(name))

    with_images = None
    with _explained(asked):
        # Before the slow capture, which it may show to be of no use. But that decides which weights are quantized.
        make_plans = partial(planning.make_plans, asked, source, tp_group, report)
        split = make_plans() if blueprint.quantization else None
        if vision and isinstance(example, Processed):
            with report.stage("pictures"):
                probe_image = partial(probe_for_graph, vision, example, read_floats)
                with_images = probe_image()
        split = split or make_plans()
    plan = split.plans[0]
    vocab_size = split.vocab_size or split.plans[0].output.width
    target.release(report.origin == "capture" or blueprint.has_vision)

    if tp_group.size > 1 or plan.coded:
        weight_bytes = max(plan.weight_bytes(target.held_dtype) for plan in split.plans) + tower_bytes
    sizing.check_weights_fit(asked, weight_bytes, free_bytes := tp_group.free_memory(), target.can_hold_narrower)
    spare = with_images.multimodal.longest_span if with_images else 0  # A step finishes the span that it has begun.
    spare = sizing.wanted_seq_len(asked, blueprint.max_positions) if plan.is_two_way else spare
    room = memory_plan.fit(asked, target, split.plans, blueprint, free_bytes - weight_bytes, spare)
    args = asked
    budget = room.budget

    with ExitStack() as on_failure, _explained(args):
        with report.stage("reference"):  # It goes first, so that its memory is free again before the weights come in.
            proof = ModelVerifier(source, split.adaptable, tp_group.control.check)
        float32_steps = None
        if vision and with_images and target.name == "cuda":  # This tower too is gone before the weights come in.
            with report.stage("pictures"), ieee_matmuls:
                wide_tower = VisionEncoder(vision.load_encoder(read_floats, target.device, torch.float32))
                float32_steps = with_images.steps(wide_tower, block_size, budget.tokens, axes)
                del wide_tower
        target.release(report.origin == "capture" or blueprint.has_vision)
        with report.stage("load"):
            tower = VisionEncoder(vision.load_encoder(read_floats, target.device, tower_dtype)) if vision else None
            program = tp_group.load(split.plans, read, room.limits, source.rounding)
        on_failure.callback(tp_group.drop_baselines)
        on_failure.callback(program.close)
        with report.stage("cache"):
            for_images = 0
            if with_images and isinstance(
                target, CudaPlatform
            ):  # The tower's work, and the features that it remembers.
                encode = partial(with_images.steps, tower, block_size, budget.tokens, axes)
                for_images = target.gpu.peak_memory(encode) + CACHE_BYTES
            num_blocks = tp_group.settle_cache(room.most_blocks, lambda free: room.count_kv_blocks(free - for_images))
        seq_len, notes = sizing.fit_seq_len(args, room.seq_len, num_blocks * block_size)
        verifier = LogitsVerifier(program, tp_group, source, report)
        with report.stage("verify"), out_of_memory("verifying", "kv_cache_config.free_gpu_memory_fraction"):
            report.max_logprob_error = proof.verify(verifier, block_size)
        multimodal = fitted(args.model, example, seq_len)  # The cache may have lowered it.
        if not isinstance(multimodal, MultimodalSupport):
            assert with_images
            with report.stage("pictures"), blaming_the_image():
                steps = with_images.steps(tower, block_size, budget.tokens, axes)
                error = verifier.check(steps, with_images.expected, lambda: probe_image().expected, None, float32_steps)
            multimodal = with_images.multimodal
            report.max_logprob_error = max(report.max_logprob_error, error)
        tp_group.drop_baselines()
        if plan.coded or target.cache_dtype == torch.int8:
            with report.stage("verify"):
                report.quantization_error = proof.quantization_error(program, block_size)
        on_failure.pop_all()

    _describe(report, tp_group, program, plan, num_blocks * block_size)
    report.quantization = blueprint.quantization
    report.vocab_size = vocab_size
    report.takes_images = not multimodal.unsupported_reason
    if tower:
        report.memory["tower"] = tower_bytes
    if plan.states:
        report.memory["states"] = room.state_bytes
    source.adaptable = split.adaptable
    hidden = plan.output if source.factory.pooling else plan.head and plan.head["x"]
    no_reuse_reason = _bars_reuse(asked, plan)
    config = resolve_config(args, target, seq_len, budget, not no_reuse_reason)
    report_config(report, config, no_reuse_reason)
    return LoadedModel(
        config=config,
        is_recurrent=bool(plan.states),
        notes=(*room.notes, *notes),
        program=program,
        report=report,
        budget=budget,
        num_blocks=num_blocks,
        vocab_size=vocab_size,
        num_logits=plan.output.width,
        position_axes=axes,
        window=plan.window,
        multimodal=multimodal,
        vision_encoder=tower,
        source=source,
        hidden_size=hidden.width if hidden else None,
        is_two_way=plan.is_two_way,
    )


def _rounding(target: Platform, stored_dtype: torch.dtype) -> torch.dtype | None:
    """What weights are rounded to as they are read.

    A checkpoint may keep a few in float32 beside its own type. A GPU reads those as a CPU does, so that an artifact's
    reference logits hold on both.
    """
    return None if target.name == "cuda" and target.weight_dtype == stored_dtype else target.weight_dtype


def _bars_reuse(asked: LlmArgs, plan: Plan) -> str | None:
    """Why no prefix can be reused, if none can."""
    reason = "a recurrent state is not kept for each block" if plan.states else None
    if reason and asked.kv_cache_config.model_dump(exclude_unset=True).get("enable_block_reuse"):
        logger.warning("kv_cache_config.enable_block_reuse has no effect, because %s.", reason)
    return "every token depends on the whole text" if plan.is_two_way else reason


def _describe(report: Report, tp_group: TensorParallelGroup, program: Program, plan: Plan, cache_tokens: int) -> None:
    """Says how a verified program runs, and where."""
    target = tp_group.target
    report.verified = True
    report.backend = target.name
    report.kernels = program.kernels
    report.weight_dtype = dtype_name(target.held_dtype)
    report.kv_cache_dtype = dtype_name(target.cache_dtype)
    report.kv_cache_tokens = cache_tokens
    report.window = plan.window
    report.pytorch_ops = dict(program.pytorch_ops)
    cache_bytes = cache_tokens * memory_plan.bytes_per_token(plan, target)
    report.memory = {"weights": program.weight_bytes, "kv_cache": cache_bytes}
    report.ranks = [target.rank_report(program), *tp_group.reports]
    report.transport = tp_group.communicator.name if tp_group.communicator else None


@contextmanager
def _explained(args: LlmArgs) -> Iterator[None]:
    """Whatever goes wrong is a fault of graph mode, but for what the model's own code would run into as well."""
    try:
        with out_of_memory("preparing the graph", "max_seq_len, or use a smaller model"):
            yield
    except (OptionError, CheckpointError, NotEnoughMemoryError, RankError):
        raise
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold the tensors.
        is_refusal = isinstance(error, DeploymentError)
        reason = str(error).rstrip(".") if is_refusal else f"preparing the graph failed ({describe(error)})"
        failure = NoGraphError(f"{args.model!r} cannot run in graph mode: {reason}.")
        failure.reason = reason
        cause = error.__cause__ if is_refusal else error
        raise failure from None if isinstance(error, StopIteration) else cause  # contextlib would raise that instead.
