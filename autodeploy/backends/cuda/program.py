"""Runs a plan on a GPU. Most steps replay a CUDA graph, and the largest and those with images run eagerly."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.graphs import CudaGraphs, capture
from autodeploy.backends.cuda.inductor import with_compiled_pieces
from autodeploy.backends.cuda.kernels import logits, sampling
from autodeploy.backends.cuda.kernels.lora import LoraTables
from autodeploy.backends.cuda.kernels.matmul_dispatch import Fp8Launcher
from autodeploy.backends.cuda.kernels.quantized import GpuQuantizedWeight
from autodeploy.backends.cuda.padding import Padding, StepShape, mixed_shapes
from autodeploy.backends.cuda.registry import candidates
from autodeploy.backends.cuda.staging import StagingBuffer
from autodeploy.backends.program import Limits, LogitKernels, Observer, coarsest, fill_in_sampled
from autodeploy.backends.pytorch import PyTorchProgram, last_uses
from autodeploy.core.sampling_settings import Settings
from autodeploy.core.step_input import StepInput
from autodeploy.errors import DeploymentError
from autodeploy.ops import hidden_states
from autodeploy.ops.collective import Communicator
from autodeploy.ops.constants import Constants
from autodeploy.ops.lora import Adapter
from autodeploy.ops.sampling import as_drawn_from
from autodeploy.ops.state import Batch
from autodeploy.plan import Node, Plan, in_order
from autodeploy.quantization.quantized_weight import QuantizedWeight

_NEED_NO_TRITON = {"select_rows", "overlay", "clamp", "filled"}  # PyTorch's own kernels are right for these.
_MATRIX_OPS = {"linear", "gated_linear", "expert_linear", "embedding"}
_ARITHMETIC = {"add", "mul", "clamp", "gather"}  # Their results have the type of their first operand.


class CudaProgram(PyTorchProgram):
    """Runs a plan with Triton kernels and CUDA graphs.

    It starts with a KV cache of one block. To finish its set-up, run the self-test (`choose_kernels`), find the memory
    that a step needs (`measure_step`), and then call `allocate_cache`.

    Args:
        plan: The ops to run.
        constants: The source of the plan's weights, which are copied to the device.
        limits: The most that a step may hold. Its number of blocks is not used.
        gpu: The device.
        dtype: The type of the activations.
        triton_attention: If false, attention runs on its PyTorch definition.
        inductor: Whether torch.compile compiles the ops between two attentions.
        communicator: The other ranks of the tensor-parallel group, if there are any.

    Attributes:
        candidates: For each op, the launchers that can run it, the tuned one first.
        functions: For each op, the launcher in use.
        spare_block: The KV block that tokens of padding write to. `spare_slot` is their slot of recurrent state.
    """

    def __init__(
        self,
        plan: Plan,
        constants: Constants,
        limits: Limits,
        gpu: Gpu,
        dtype: torch.dtype,
        triton_attention: bool = True,
        inductor: bool = False,
        communicator: Communicator | None = None,
    ) -> None:
        self.gpu = gpu
        self.dtype = dtype
        self.limits = limits
        self.inductor = inductor
        dtypes = _narrow_constants(plan, dtype)
        super().__init__(plan, constants, replace(limits, num_blocks=1), gpu.device, dtypes, communicator)
        self.kernels = "triton and inductor" if inductor else "triton"
        matmul_precision = torch.float16 if gpu.uses_tf32() else torch.float32
        self.precision = coarsest(dtype, self.precision, matmul_precision)
        self.lora_tables = LoraTables(self.lora_slices, limits, self.device, dtype)
        self.adapters = self.lora_tables.tables
        matrices = [x for x in self.constants.values() if isinstance(x, GpuQuantizedWeight)]
        self.candidates = candidates(gpu, dtype, triton_attention, limits.max_seq_len, matrices)
        # All ranks must pad alike, so this does not depend on which kernels this one has chosen.
        self._graphs_may_use_fp8 = dtype != torch.float32 and any(matrix.kind == "fp8" for matrix in matrices)
        self.functions = {op: launchers[0] for op, launchers in self.candidates.items()}
        for op in (*self.functions, *_NEED_NO_TRITON):
            self.pytorch_ops.pop(op, None)
        self.position_axes = plan.position_axes
        self.hidden_states = self.hidden_states.to(dtype)
        # A step's hidden states are copied here, where CUDA graphs find them.
        self.hidden_inputs = self.hidden_states.new_zeros(limits.max_tokens, hidden_states.input_width(self.nodes))
        self.row_dtypes = _row_dtypes(self.nodes, dtype)
        if inductor:
            quantized = {node for node, value in self.constants.items() if isinstance(value, GpuQuantizedWeight)}
            self.nodes = with_compiled_pieces(self.nodes, self.row_dtypes, quantized)
            self.last_used = last_uses(self.nodes)

        self.staging = StagingBuffer(gpu, limits, self.position_axes)
        self.sampled = torch.zeros(limits.max_sequences, dtype=torch.int32, device=self.device)
        self.logits = torch.empty(limits.max_logit_rows, plan.output.width, device=self.device)
        self.graphs = CudaGraphs({})
        self._cache_sizes: tuple[int, Sequence[int], bool] = (0, (), True)  # The arguments of `allocate_cache`.
        self.spare_block = 0
        self.spare_slot = limits.num_state_slots
        self.sample_kernel: Callable[[Tensor, Tensor | None], Tensor] = sampling.sample
        self.logit_kernels = LogitKernels(logits.penalize, logits.mask, logits.score, sampling.cut_offs)

    def hold(self, matrix: QuantizedWeight) -> GpuQuantizedWeight:
        return GpuQuantizedWeight.pack(matrix, self.device)

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        with self.gpu.active():
            self.lora_tables.set(slot, adapter)

    def _replace_quantized(self, node: Node, matrix: GpuQuantizedWeight) -> None:
        """Copies it into the tensors that the CUDA graphs point at."""
        held = self.constants[node]
        if _layout(held) != _layout(matrix):
            raise DeploymentError("a new weight does not have the layout of the one that it replaces")
        for name, tensor in vars(held).items():
            if isinstance(tensor, Tensor):
                tensor.copy_(getattr(matrix, name))

    def sleep(self, keeps_weights: bool) -> None:
        self.gpu.fence()()
        super().sleep(keeps_weights)
        self.gpu.release()

    def _free_cache(self) -> None:
        self.graphs = CudaGraphs({})  # They hold the addresses of the cache and the weights, and a step's memory.
        super()._free_cache()
        self.gpu.release()

    def _allocate_cache_again(self) -> None:
        self.allocate_cache(*self._cache_sizes)

    def measure_step(self, decodes: int | None = None) -> int:
        """Runs a dummy step at every limit, with its sampling, to find how much temporary memory it needs.

        Args:
            decodes: If given, the CUDA graphs are measured instead. It is the batch size of the largest for decodes.

        Returns:
            The peak, in bytes.
        """
        if decodes:
            largest = StepShape.of_decodes(decodes), mixed_shapes(self.limits)[-1]
            return max(self.gpu.peak_memory(partial(self._run_dummy_step, shape)) for shape in largest)
        step = self._largest_step()

        def run_and_sample() -> None:
            self._run_all_sampling_kernels(self.forward(step)[: len(step.context_lengths)])

        return self.gpu.peak_memory(run_and_sample)

    def _largest_step(self) -> StepInput:
        """A dummy step with the most sequences, which share the most tokens and rows of logits evenly."""
        limits = self.limits
        step = StepInput(limits.block_size)
        for sequences_left in range(min(limits.max_sequences, limits.max_tokens), 0, -1):
            num_tokens = min(limits.max_seq_len, (limits.max_tokens - len(step.token_ids)) // sequences_left)
            num_rows = min(num_tokens, (limits.max_logit_rows - len(step.logit_rows)) // sequences_left)
            block_table = [self.spare_block] * math.ceil(num_tokens / limits.block_size)
            step.add([0] * num_tokens, 0, block_table, num_rows, self.position_axes, self.spare_slot)
        return step

    def _run_all_sampling_kernels(self, rows: Tensor) -> None:
        """Launches each of the sampler's kernels, with as much memory in use as the most demanding requests take."""
        count = len(rows)
        kernels = self.logit_kernels
        settings = self.upload(torch.tensor([Settings(1, 2, 0.5)] * count))
        index = torch.arange(count, dtype=torch.int32, device=self.device)
        zeros = torch.zeros_like(index)
        ones = torch.ones_like(index)
        penalty = rows.new_ones(count).view(torch.int32)
        mask_bytes = math.ceil(rows.shape[1] / 8)
        with self.gpu.active():
            edited = rows.clone()
            seen = index.new_zeros(1, 1, 2)
            kernels.penalize(edited, seen, torch.stack([index, zeros, ones, *[zeros] * 3, *[penalty] * 3], 1), 1)
            kernels.mask(edited, index, rows.new_full((count, mask_bytes), 255, dtype=torch.uint8))
            self.sample_kernel(edited, None)
            self.sample_kernel(edited, settings)
            processed = as_drawn_from(edited.clone(), settings, kernels.cut_offs(edited, settings), zeros)
            kernels.score(processed, torch.stack([index, zeros], 1), zeros, 1)

    def allocate_cache(self, num_blocks: int, graph_sizes: Sequence[int] = (), pads: bool = True) -> None:
        """Allocates the KV cache, compiles the kernels and captures the CUDA graphs, which hold the cache's addresses.

        Args:
            num_blocks: The number of KV blocks for requests. One more is allocated for padding.
            graph_sizes: The batch sizes of the graphs for decodes. With none, no graph at all is captured.
            pads: Whether a step may be padded to the size of a larger graph.
        """
        self._cache_sizes = num_blocks, graph_sizes, pads
        self.caches = self.new_caches(replace(self.limits, num_blocks=num_blocks + 1))
        self.spare_block = num_blocks
        shapes = [StepShape.of_decodes(size) for size in graph_sizes]
        if shapes:
            shapes += mixed_shapes(self.limits)
        with self.gpu.active():
            self._warm_up()
            replays = capture(self.gpu, self.communicator, shapes, self._prepare_dummy_step)
        self.graphs = CudaGraphs(replays, pads)

    def _warm_up(self) -> None:
        """Compiles what the steps without a graph will launch. A kernel has a variant for each range of sizes."""
        limits = self.limits
        if self.inductor:  # It compiles separately for one token, for one row of logits, and for sizes that vary.
            for tokens, rows in ((1, 1), (2, 1), (2, 2), (3, 1), (3, 3)):
                step = StepInput(limits.block_size)
                step.add([0] * tokens, 0, [self.spare_block], rows, self.position_axes, self.spare_slot)
                self.compute(self.staging.batch(step))
        shapes = set()
        for power in range(limits.max_tokens.bit_length() + 1):
            size = min(2**power, limits.max_tokens)
            shapes.add(StepShape.of_decodes(min(size, limits.max_sequences, limits.max_logit_rows)))
            if size > 1:
                shapes.add(StepShape.of_mixed(size, limits))
        for shape in sorted(shapes):
            self.gpu.warm_up(self._prepare_dummy_step(shape))

    def _prepare_dummy_step(self, shape: StepShape) -> Callable[[], None]:
        """Sends a step of nothing but padding. Returns a function that computes it, or any later step of this shape."""
        step = self._padded(StepInput(self.limits.block_size), shape)
        return partial(self.compute, self.staging.batch(step))

    def _run_dummy_step(self, shape: StepShape) -> None:
        with self.gpu.active():
            self._prepare_dummy_step(shape)()

    def forward(
        self, step: StepInput, sampled: Tensor | None = None, *, exact: bool = False, observer: Observer | None = None
    ) -> Tensor:
        with self.gpu.active():
            if step.wants_hidden:
                hidden = self.run(self.staging.batch(step), partial(self.run_op, exact=exact), True, observer)
                return hidden[: len(step.logit_rows)].float()
            if sampled is not None:
                self.sampled[: sampled.shape[0]].copy_(sampled)
            if step.hidden_states is not None:
                self.hidden_inputs[: len(step.token_ids)].copy_(step.hidden_states)
            shape = self._graph_shape(step, exact)
            if shape is None:
                self.compute(self.staging.batch(step), exact, observer)
            elif observer:  # A replay would show it no op, so the same padded step runs eagerly.
                self.compute(self.staging.batch(self._padded(step, shape)), exact, observer)
            else:
                self.staging.send(self._padded(step, shape))
                self.graphs.replays[shape]()
        return self.logits[: len(step.logit_rows)]

    def _padded(self, step: StepInput, shape: StepShape) -> StepInput:
        return Padding(self.spare_block, self.spare_slot, self.position_axes, bool(self.states)).fill(step, shape)

    def _graph_shape(self, step: StepInput, exact: bool) -> StepShape | None:
        """The shape of the graph that can run the step, or None if it must run eagerly."""
        if exact and self._graphs_may_use_fp8:  # Graphs are captured with the FP8 matmuls that serve.
            return None
        return self.graphs.shape_for(step)

    def compute(self, batch: Batch, exact: bool = False, observer: Observer | None = None) -> None:
        """Runs the plan into `self.logits`. This is the function that CUDA graphs capture.

        It reads and writes only buffers that never move, and never waits for the device.
        """
        token_ids = fill_in_sampled(batch.token_ids, self.sampled)
        batch = replace(batch, token_ids=token_ids, hidden_states=self.hidden_inputs[: len(token_ids)])
        run_op = partial(self.run_op, exact=True) if exact else self.run_op
        result = self.run(batch, run_op, observer=observer)
        self.logits[: len(result)] = result

    def run_op(self, node: Node, args: dict[str, Any], exact: bool = False) -> Tensor:
        function = self.functions.get(node.op)
        if exact and isinstance(function, Fp8Launcher):
            function = function.exact
        # An op with no launcher runs on PyTorch. ATen ops then compute in float32, as they were exported.
        result = function(**args) if function else ops.run(node, args, self.communicator)
        if node in self.row_dtypes:
            return result.to(self.row_dtypes[node]).contiguous()
        return result

    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        with self.gpu.active():
            if settings is not None:
                settings = self.upload(settings)
            return self.sample_kernel(logits, settings)

    def profile(self, step: StepInput) -> dict[str, float]:
        with self.gpu.active():
            return super().profile(step)

    def active(self) -> AbstractContextManager[object]:
        return self.gpu.active()

    def host_buffer(self, num_bytes: int) -> Tensor:
        return self.gpu.pinned_buffer(num_bytes)

    def upload(self, tensor: Tensor) -> Tensor:
        return self.gpu.pinned(tensor).to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True)

    def fence(self) -> Callable[[], None]:
        return self.gpu.fence()

    def close(self) -> None:
        self.gpu.fence()()
        self.graphs = CudaGraphs({})
        self.caches = []
        self.states = []
        self.constants = {}
        self.shared_weights = {}
        del self.hidden_states, self.hidden_inputs
        del self.logits, self.staging, self.sampled, self.adapters, self.lora_tables
        self.gpu.release()


def _layout(matrix: GpuQuantizedWeight) -> list[object]:
    return [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in vars(matrix).values()]


def _row_dtypes(nodes: list[Node], dtype: torch.dtype) -> dict[Node, torch.dtype]:
    """For each result that might be float32 or strided, the type in which the kernels must get it.

    That is the activations' type, except for the ids of experts, which stay exact in float32.
    """
    expert_ids: set[Node] = set()  # The ids, and the arithmetic that leads to them from the router.
    for node in nodes:
        if node.op == "expert_linear" and node["ids"]:
            expert_ids.update(in_order(node["ids"], lambda source: source.op not in {*_ARITHMETIC, "columns"}))
    dtypes = {}
    for node in nodes:
        if node.op in {*_ARITHMETIC, "to_rows", "hidden_input"} and node.dtype.is_floating_point:
            dtypes[node] = torch.float32 if node in expert_ids else dtype
    return dtypes


def _narrow_constants(plan: Plan, dtype: torch.dtype) -> dict[Node, torch.dtype]:
    """The constants that are held in the activations' type: matrices and their biases.

    Norm weights and RoPE's tables stay float32.
    """
    nodes = plan.runtime_nodes()
    rope_tables = {node[name] for node in nodes for name in ("cos", "sin")}
    narrow = set[Node]()
    wide = set[Node]()
    for node in nodes:
        constants = [source for source in node.inputs if source.is_constant]
        if node.op in _MATRIX_OPS and node not in rope_tables:
            narrow.update(constants)
        else:
            wide.update(constants)
    return dict.fromkeys(narrow - wide, dtype)
