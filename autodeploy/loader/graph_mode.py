"""Graph mode. `GraphLoader.load` lists its stages: export, shard, plan memory, load and verify."""

import logging
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from autodeploy.backends.program import Limits
from autodeploy.config.engine_config import CacheConfig
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Note, Report
from autodeploy.core.step_input import StepInput
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.multimodal.encoder import VisionEncoder
from autodeploy.engine.multimodal.support import MultimodalSupport
from autodeploy.errors import (
    CheckpointError,
    DeploymentError,
    NotEnoughMemoryError,
    OptionError,
    RankError,
    describe,
)
from autodeploy.factories.base import Part
from autodeploy.factories.model_source import ModelSource
from autodeploy.factories.weight_source import WeightSource
from autodeploy.graph.pipeline import ShardedPlans
from autodeploy.loader import memory_plan, planning, quantization_error, sizing
from autodeploy.loader.calibration import Calibrator
from autodeploy.loader.draft_role import DraftRole
from autodeploy.loader.image_example import ImageExample
from autodeploy.loader.memory_plan import MemoryPlan
from autodeploy.loader.packed_entry import PackedEntry
from autodeploy.loader.resolve import report_config, resolve_config
from autodeploy.loader.verification.checks import ModelVerifier
from autodeploy.loader.verification.logits import LogitsVerifier
from autodeploy.loader.vision import VisionLoader, encoder_dtype
from autodeploy.ops.lora import LoraTarget
from autodeploy.ops.sinusoids import long_context_rope
from autodeploy.plan import Plan
from autodeploy.quantization.quantized_weight import BITS, QuantizedWeight, as_weight
from autodeploy.store.exported_model import ExportedModel
from autodeploy.utils.dtypes import dtype_name
from autodeploy.utils.oom import out_of_memory
from autodeploy.worker.group_loader import GroupLoader, LoadedShards

logger = logging.getLogger(__name__)


class NoGraphError(DeploymentError):
    """A failure of graph mode, which the model's own code need not share."""

    reason: str


@dataclass(frozen=True)
class _Reference:
    """What the model's own code gives, for the program to be compared with."""

    text: ModelVerifier
    float32_image_steps: list[StepInput] | None  # Only on a GPU, whose encoder rounds the features.


@dataclass(frozen=True)
class _OnDevice:
    """The loaded model before verification."""

    shards: LoadedShards
    vision_encoder: VisionEncoder | None
    num_blocks: int
    max_seq_len: int  # Lower than was planned if the KV cache turned out too small.
    notes: list[Note]


class GraphLoader:
    """Loads one model in graph mode. It keeps no state between stages: each returns what the later ones need."""

    def __init__(
        self,
        args: LlmArgs,
        source: ModelSource,
        group_loader: GroupLoader,
        packed: PackedEntry,
        report: Report,
        role: DraftRole,
    ) -> None:
        self._role = role
        self._packed = packed
        self._args = args
        self._source = source
        self._group_loader = group_loader
        self._platform = group_loader.platform
        self._tp_group = group_loader.tp_group
        self._report = report
        self._block_size = self._platform.cache.block_size
        self._wanted_seq_len = sizing.wanted_seq_len(args, source.exported.max_positions)

    def load(self, example: ImageExample) -> LoadedModel:
        """Returns the verified model.

        Raises:
            NoGraphError: The model cannot run as a graph, or its graph fails verification.
        """
        args = self._args
        example = example.limited_to(self._wanted_seq_len, args.model)
        self._check_weights_may_fit(example)

        with _as_no_graph_error(args.model):
            # An image may rule graph mode out, so it is tried before the slow export. A quantized model has to wait,
            # because the export decides which of its weights are quantized.
            is_quantized = self._source.exported.quantization is not None
            if not is_quantized:
                vision = self._probe_images(example, self._weight_source(self._source.exported, {}))
            exported = planning.export(args, self._source, self._tp_group, self._report)
            sharded = planning.shard(args, exported, self._tp_group.size, self._report, self._role.layer_ids)
            weights = self._weight_source(exported, sharded.adaptable)
            if is_quantized:
                if example.prompt is not None:
                    self._quantize(weights)
                vision = self._probe_images(example, weights)

        if vision:
            vision.fit_to(sharded.plans, long_context_rope(sharded.plans[0]) is not None)
        memory = self._plan_memory(exported, sharded.plans, example, vision)

        with ExitStack() as on_failure, _as_no_graph_error(args.model):
            if vision is None:
                self._quantize(weights)
            # The reference goes first, so that its memory is free again before the weights come in.
            reference = self._run_reference(weights, vision, memory)
            if self._packed.applies and not weights.is_calibrated:  # Each weight is then freed as it is packed.
                weights = replace(weights, keeps_quantized=False)
            loaded = self._load_weights(weights, sharded.plans, vision, memory, on_failure)
            multimodal = self._verify(loaded, reference, weights, example, vision, memory)
            on_failure.pop_all()

        self._write_report(loaded, sharded.plans[0], memory)
        weights = replace(weights, exported=replace(exported, graph=reference.text.graph))  # Now with its logits.
        return self._loaded_model(loaded, sharded, weights, multimodal, memory)

    def _check_weights_may_fit(self, example: ImageExample) -> None:
        """Rejects a model that is far too large before any slow work is done."""
        needed = self._least_weight_bytes(example)
        sizing.check_weights_fit(self._args, needed, self._platform.free_memory(), self._platform.can_hold_narrower)

    def _quantize(self, weights: WeightSource) -> None:
        """Quantizes the weights, if that is asked for and no earlier start has done it."""
        source = self._source
        if source.origin == "capture" and weights.quant_types and not source.model.kinds:
            with self._report.stage("quantize"):
                Calibrator(self._args, weights, self._tp_group.control.check).run()

    def _probe_images(self, example: ImageExample, weights: WeightSource) -> VisionLoader | None:
        """Runs the model's own code on the example image, if there is one."""
        if example.prompt is None:
            return None
        vision = self._source.export_info.vision
        assert vision

        def read_floats(name: str) -> Tensor:
            return as_weight(self._read(weights, name))

        with self._report.stage("pictures"):
            return VisionLoader(vision, example.prompt, read_floats, self._platform, weights.exported.position_axes)

    def _plan_memory(
        self, exported: ExportedModel, plans: list[Plan], example: ImageExample, vision: VisionLoader | None
    ) -> MemoryPlan:
        """Divides the memory that the weights will leave on the rank that has the least."""
        platform = self._platform
        self._release_memory()
        if self._tp_group.size > 1 or plans[0].coded:
            weight_bytes = max(plan.weight_bytes(platform.held_dtype) for plan in plans) + self._encoder_bytes(example)
        else:
            weight_bytes = self._least_weight_bytes(example)
        weight_bytes += self._role.head_weight_bytes(platform.held_dtype)
        free_bytes = self._group_loader.free_memory()
        sizing.check_weights_fit(self._args, weight_bytes, free_bytes, platform.can_hold_narrower)

        # A step goes beyond its budget to finish a bidirectional span that it has begun.
        spare_tokens = 0
        if plans[0].is_two_way:
            spare_tokens = self._wanted_seq_len
        elif vision:
            spare_tokens = vision.multimodal.longest_span
        free_bytes -= weight_bytes
        head_plan = self._role.head_plan
        return memory_plan.plan_memory(self._args, platform, plans, exported, free_bytes, spare_tokens, head_plan)

    def _run_reference(self, weights: WeightSource, vision: VisionLoader | None, memory: MemoryPlan) -> _Reference:
        """Computes the reference logits, unless they were stored with the graph."""
        with self._report.stage("reference"):
            text = ModelVerifier(weights, self._tp_group.control.check, self._role.layer_ids)
        float32_image_steps = None
        if vision and self._platform.name == "cuda":
            with self._report.stage("pictures"):
                float32_image_steps = vision.float32_steps(memory.budget.tokens)
        self._release_memory()
        return _Reference(text, float32_image_steps)

    def _load_weights(
        self,
        weights: WeightSource,
        plans: list[Plan],
        vision: VisionLoader | None,
        memory: MemoryPlan,
        on_failure: ExitStack,
    ) -> _OnDevice:
        """Loads the weights on all ranks, and then gives them the KV cache. `on_failure` gets what undoes that."""
        with self._report.stage("load"):
            encoder = vision.load_encoder(self._report) if vision else None
            read = partial(self._read, weights)
            matrices = self._role.shared_weights or self._packed.matrices
            shards = self._group_loader.load(plans, read, memory.limits, weights.rounding, matrices)
        on_failure.callback(shards.drop_baselines)
        on_failure.callback(shards.program.close)

        with self._report.stage("cache"):
            reserved_bytes = self._role.head_weight_bytes(self._platform.held_dtype)
            reserved_bytes += self._role.head_step_bytes(memory.limits)
            if vision and encoder:
                reserved_bytes += vision.reserved_bytes(encoder, memory.budget.tokens)
            num_blocks = self._group_loader.allocate_cache(
                shards, memory.max_blocks, lambda free_bytes: memory.count_kv_blocks(free_bytes - reserved_bytes)
            )
        max_seq_len, notes = sizing.fit_seq_len(self._args, memory.seq_len, memory.limits.longest_sequence(num_blocks))
        return _OnDevice(shards, encoder, num_blocks, max_seq_len, notes)

    def _verify(
        self,
        loaded: _OnDevice,
        reference: _Reference,
        weights: WeightSource,
        example: ImageExample,
        vision: VisionLoader | None,
        memory: MemoryPlan,
    ) -> MultimodalSupport:
        """Compares the program with the reference, on text and on an image. Returns how the model takes images."""
        report = self._report
        verifier = LogitsVerifier(loaded.shards.program, loaded.shards.baselines, self._source, report)
        rolls_back = memory.limits.extra_states > 0
        with report.stage("verify"), out_of_memory("verifying", "kv_cache_config.free_gpu_memory_fraction"):
            error = reference.text.verify(verifier, self._block_size, rolls_back)
            reference.text.verify_hidden_states(loaded.shards.program, self._block_size)

        example = example.limited_to(loaded.max_seq_len, self._args.model)
        if example.prompt is None:
            multimodal = MultimodalSupport(example.unsupported_reason)
        else:
            assert vision
            assert loaded.vision_encoder
            with report.stage("pictures"):
                image_error = vision.verify(
                    verifier, loaded.vision_encoder, memory.budget.tokens, reference.float32_image_steps
                )
            error = max(error, image_error)
            multimodal = vision.multimodal
        loaded.shards.drop_baselines()

        if weights.quant_types or self._platform.cache_dtype == torch.int8:
            with report.stage("verify"):
                report.quantization_error = self._packed.quantization_error or quantization_error.measure(
                    reference.text.graph, loaded.shards.program, memory.limits
                )
        report.verified = True
        report.max_logprob_error = error
        report.takes_images = example.prompt is not None
        return multimodal

    def _write_report(self, loaded: _OnDevice, plan: Plan, memory: MemoryPlan) -> None:
        """Says how the verified program runs, and where."""
        report = self._report
        platform = self._platform
        program = loaded.shards.program
        cache_tokens = loaded.num_blocks * self._block_size
        report.backend = platform.name
        report.kernels = program.kernels
        report.weight_dtype = dtype_name(platform.held_dtype)
        report.quantization = self._source.exported.quantization
        report.kv_cache_dtype = dtype_name(platform.cache_dtype)
        report.kv_cache_tokens = cache_tokens
        groups = memory.limits.layer_groups
        report.window = groups.window if groups else plan.window
        report.pytorch_ops = dict(program.pytorch_ops)
        report.memory["weights"] = program.weight_bytes
        report.memory["kv_cache"] = cache_tokens * memory_plan.bytes_per_token(plan, platform, groups)
        if plan.states:
            report.memory["states"] = memory.state_bytes
        report.ranks = [platform.rank_report(program), *loaded.shards.worker_reports]
        report.transport = loaded.shards.transport

    def _loaded_model(
        self,
        loaded: _OnDevice,
        sharded: ShardedPlans,
        weights: WeightSource,
        multimodal: MultimodalSupport,
        memory: MemoryPlan,
    ) -> LoadedModel:
        """Resolves the options, and puts the results of the stages together."""
        plan = sharded.plans[0]
        rope = long_context_rope(plan)
        no_reuse_reason = _why_no_prefix_reuse(self._platform.cache, plan, memory.limits)
        config = resolve_config(self._args, self._platform, loaded.max_seq_len, memory.budget, not no_reuse_reason)
        config = replace(config, num_state_slots=memory.limits.num_state_slots, layer_groups=memory.limits.layer_groups)
        vocab_size = sharded.vocab_size or plan.output.width
        report_config(self._report, config, no_reuse_reason)
        self._report.vocab_size = vocab_size
        return LoadedModel(
            config=config,
            program=loaded.shards.program,
            source=weights,
            report=self._report,
            notes=(*memory.notes, *loaded.notes),
            budget=memory.budget,
            num_blocks=loaded.num_blocks,
            wanted_seq_len=memory.seq_len,
            vocab_size=vocab_size,
            num_logits=plan.output.width,
            hidden_size=_hidden_size(plan, only_embeds=bool(weights.factory.pooling)),
            position_axes=2 if rope else weights.exported.position_axes,
            long_context_rope=rope,
            is_two_way=plan.is_two_way,
            is_recurrent=bool(plan.states),
            window=plan.window,
            multimodal=multimodal,
            vision_encoder=loaded.vision_encoder,
        )

    def _weight_source(self, exported: ExportedModel, lora_targets: Mapping[str, LoraTarget]) -> WeightSource:
        platform = self._platform
        rounding = platform.weight_dtype
        # A checkpoint may keep a few weights in float32 beside its own dtype. A GPU reads those unrounded, as a CPU
        # does, so that an artifact's reference logits hold on both.
        if platform.name == "cuda" and rounding == exported.dtype:
            rounding = None
        source = self._source
        is_calibrated = self._args.calibration_text is not None
        return WeightSource(
            source, exported, source.stored, platform.device, rounding, lora_targets, is_calibrated=is_calibrated
        )

    def _read(self, weights: WeightSource, name: str, part: Part | None = None) -> Tensor | QuantizedWeight:
        self._tp_group.control.check()  # The loss of a rank ends a long load at the next weight.
        return weights.read(name, part)

    def _least_weight_bytes(self, example: ImageExample) -> int:
        """Returns a lower bound on the driver's weights. It is their size for a float model on one rank."""
        exported = self._source.exported
        bits = 8 * self._platform.held_dtype.itemsize
        if exported.quantization:
            bits = min(BITS.values())
        text_bytes = (exported.num_weights - self._num_encoder_weights(example)) * bits // 8
        return text_bytes // self._tp_group.size + self._encoder_bytes(example)  # Only the driver holds the encoder.

    def _encoder_bytes(self, example: ImageExample) -> int:
        return self._num_encoder_weights(example) * encoder_dtype(self._platform).itemsize

    def _num_encoder_weights(self, example: ImageExample) -> int:
        if example.prompt is None:
            return 0
        vision = self._source.export_info.vision
        assert vision
        return vision.num_weights

    def _release_memory(self) -> None:
        self._platform.release(collect_garbage=self._source.runs_module)


def _hidden_size(plan: Plan, only_embeds: bool) -> int | None:
    """Returns the width of the states that embeddings are pooled from, or None if the plan has no such point."""
    if only_embeds:
        return plan.output.width
    if plan.head:
        return plan.head["x"].width
    return None


def _why_no_prefix_reuse(cache: CacheConfig, plan: Plan, limits: Limits) -> str | None:
    """Returns why the model allows no prefix caching, or None if it does."""
    reason = None
    if plan.states and cache.enable_block_reuse and not limits.extra_states:
        reason = "no memory is left to cache recurrent states"
        logger.warning("Prefix caching is off, because %s. Lower max_batch_size to make room.", reason)
    if plan.is_two_way:
        reason = "every token depends on the whole text"
    return reason


@contextmanager
def _as_no_graph_error(model: str) -> Iterator[None]:
    """Turns an error in the block into a `NoGraphError`, unless transformers mode would run into it as well."""
    try:
        with out_of_memory("preparing the graph", "max_seq_len, or use a smaller model"):
            yield
    except (OptionError, CheckpointError, NotEnoughMemoryError, RankError):
        raise
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold the tensors.
        if isinstance(error, DeploymentError):
            reason = str(error).rstrip(".")
            cause = error.__cause__
        else:
            reason = f"preparing the graph failed ({describe(error)})"
            cause = error
        if isinstance(error, StopIteration):  # contextlib would raise it in place of the `NoGraphError`.
            cause = None
        failure = NoGraphError(f"{model!r} cannot run in graph mode: {reason}.")
        failure.reason = reason
        raise failure from cause
