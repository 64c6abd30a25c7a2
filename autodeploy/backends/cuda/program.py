"""Runs a plan on a GPU: most steps as CUDA graphs, and the largest and those with images op by op."""

from collections import Counter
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
from autodeploy.core.step_input import StepInput
from autodeploy.ops.collective import Communicator
from autodeploy.ops.constants import Constants
from autodeploy.ops.lora import Adapter
from autodeploy.ops.sampling import Settings, as_drawn_from
from autodeploy.ops.state import Batch
from autodeploy.plan import Node, Plan, in_order
from autodeploy.quantization.quantized_weight import QuantizedWeight

_ONE_KERNEL = {"select_rows", "overlay", "clamp", "filled"}  # PyTorch's own kernels are right for these.
_ARITHMETIC = {"add", "mul", "clamp", "gather"}  # Their results have the type of their first operand.


class CudaProgram(PyTorchProgram):
    """It starts with a cache of one block. Measure what a step needs, then call `allocate_cache`."""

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
        in_products = torch.float16 if gpu.uses_tf32() else torch.float32
        self.precision = coarsest(dtype, self.precision, in_products)
        self.adapter_tables = LoraTables(self.lora_slices, limits, self.device, dtype)
        self.adapters = self.adapter_tables.tables
        matrices = [x for x in self.constants.values() if isinstance(x, GpuQuantizedWeight)]
        self.candidates = candidates(gpu, dtype, triton_attention, matrices)
        # All ranks must pad alike, so this does not depend on which kernels this one has chosen.
        self._graphs_may_round = dtype != torch.float32 and any(matrix.kind == "fp8" for matrix in matrices)
        self.functions = {op: launchers[0] for op, launchers in self.candidates.items()}
        self.pytorch_ops = Counter(
            {op: n for op, n in self.pytorch_ops.items() if op not in {*self.functions, *_ONE_KERNEL}}
        )
        self.position_axes, self.row_dtypes = plan.position_axes, _row_dtypes(self.nodes, dtype)
        if inductor:
            packed = {node for node, value in self.constants.items() if isinstance(value, GpuQuantizedWeight)}
            self.nodes = with_compiled_pieces(self.nodes, self.row_dtypes, packed)
            self.last_used = last_uses(self.nodes)
        self.staging = StagingBuffer(gpu, limits, self.position_axes)
        self.sampled = torch.zeros(limits.max_sequences, dtype=torch.int32, device=self.device)
        self.logits = torch.empty(limits.max_logit_rows, plan.output.width, device=self.device)
        self.graphs = CudaGraphs({})
        self.spare_block = 0
        self.spare_slot = limits.max_sequences
        self.sample_kernel: Callable[[Tensor, Tensor | None], Tensor] = sampling.sample
        self.logit_kernels = LogitKernels(logits.penalize, logits.mask, logits.score, sampling.cut_offs)

    def hold(self, matrix: QuantizedWeight) -> GpuQuantizedWeight:
        return GpuQuantizedWeight.pack(matrix, self.device)

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        with self.gpu.active():
            self.adapter_tables.set(slot, adapter)

    def measure_step(self, decodes: int | None = None) -> int:
        """The temporary memory of a step at every limit with its sampling.

        With `decodes`, that of the graphs instead, of which the largest for decodes takes so many.
        """
        limits = self.limits
        step = StepInput(self.limits.block_size)
        if decodes:
            largest = StepShape.of_decodes(decodes), mixed_shapes(limits)[-1]
            return max(self.gpu.peak_memory(partial(self._run_padding, shape)) for shape in largest)
        sequences = min(limits.max_sequences, limits.max_tokens)
        for index in range(sequences):
            count = min(limits.max_seq_len, (limits.max_tokens - len(step.token_ids)) // (sequences - index))
            rows = min(count, (limits.max_logit_rows - len(step.logit_rows)) // (sequences - index))
            block_table = [self.spare_block] * -(-count // limits.block_size)
            step.add([0] * count, 0, block_table, rows, self.position_axes, self.spare_slot)
        return self.gpu.peak_memory(lambda: self._sample_every_way(self.forward(step)[:sequences]))

    def _sample_every_way(self, rows: Tensor) -> None:
        """Launches each of the sampler's kernels, with as much memory in use as the most demanding requests take."""
        count = len(rows)
        kernels = self.logit_kernels
        settings = self.upload(torch.tensor([Settings(1, 2, 0.5)] * count))
        index = torch.arange(count, dtype=torch.int32, device=self.device)
        zeros = torch.zeros_like(index)
        ones = torch.ones_like(index)
        with self.gpu.active():
            edited = rows.clone()
            seen = index.new_zeros(1, 1, 2)
            kernels.penalize(edited, seen, torch.stack([index, zeros, ones], 1), rows.new_ones(count, 3))
            kernels.mask(edited, index, rows.new_full((count, -(-rows.shape[1] // 8)), 255, dtype=torch.uint8))
            self.sample_kernel(edited, None)
            self.sample_kernel(edited, settings)
            processed = as_drawn_from(edited.clone(), settings, kernels.cut_offs(edited, settings), zeros)
            kernels.score(processed, torch.stack([index, zeros], 1), zeros, 1)

    def allocate_cache(self, num_blocks: int, graph_sizes: Sequence[int] = (), pads: bool = True) -> None:
        """Graphs hold the cache's addresses, so they are captured here. `graph_sizes` are those for decodes."""
        self.caches = self.new_caches(replace(self.limits, num_blocks=num_blocks + 1))
        self.spare_block = num_blocks
        with self.gpu.active():
            self._warm_up()
            shapes = [*map(StepShape.of_decodes, graph_sizes), *mixed_shapes(self.limits)] if graph_sizes else []
            self.graphs = CudaGraphs(capture(self.gpu, self.communicator, shapes, self._prepare_padding), pads)

    def _warm_up(self) -> None:
        """Compiles what the steps without a graph will launch. A kernel has a variant for each range of sizes."""
        limits = self.limits
        if self.inductor:  # It compiles anew for one token, for one row of logits, and for sizes that vary.
            for tokens, rows in ((1, 1), (2, 1), (2, 2), (3, 1), (3, 3)):
                step = StepInput(limits.block_size)
                step.add([0] * tokens, 0, [self.spare_block], rows, self.position_axes, self.spare_slot)
                self.compute(self.staging.batch(step))
        sizes = {min(1 << power, limits.max_tokens) for power in range(limits.max_tokens.bit_length() + 1)}
        decodes = {StepShape.of_decodes(min(size, limits.max_sequences, limits.max_logit_rows)) for size in sizes}
        for shape in sorted(decodes | {StepShape.of_mixed(size, limits) for size in sizes - {1}}):
            self.gpu.warm_up(self._prepare_padding(shape))

    def _prepare_padding(self, shape: StepShape) -> Callable[[], None]:
        """Sends a step of nothing but padding. The result computes it, or any later step of this shape."""
        return partial(self.compute, self.staging.batch(self._padded(StepInput(self.limits.block_size), shape)))

    def _run_padding(self, shape: StepShape) -> None:
        with self.gpu.active():
            self._prepare_padding(shape)()

    def forward(
        self, step: StepInput, sampled: Tensor | None = None, *, exact: bool = False, observer: Observer | None = None
    ) -> Tensor:
        with self.gpu.active():
            if step.wants_hidden:
                hidden = self.run(self.staging.batch(step), partial(self.run_op, exact=exact), True, observer)
                return hidden[: len(step.logit_rows)].float()
            if sampled is not None:
                self.sampled[: len(sampled)] = sampled
            if not (shape := self._graph_shape(step, exact)):
                self.compute(self.staging.batch(step), exact, observer)
            elif observer:
                self.compute(self.staging.batch(self._padded(step, shape)), exact, observer)
            else:
                self.staging.send(self._padded(step, shape))
                self.graphs.replays[shape]()
        return self.logits[: len(step.logit_rows)]

    def _padded(self, step: StepInput, shape: StepShape) -> StepInput:
        return Padding(self.spare_block, self.spare_slot, self.position_axes).fill(step, shape)

    def _graph_shape(self, step: StepInput, exact: bool) -> StepShape | None:
        if exact and self._graphs_may_round:  # Graphs are captured as they serve.
            return None
        return self.graphs.shape_for(step)

    def compute(self, batch: Batch, exact: bool = False, observer: Observer | None = None) -> None:
        """Reads and writes only buffers that never move, and never waits for the device."""
        batch = replace(batch, token_ids=fill_in_sampled(batch.token_ids, self.sampled))
        run_op = partial(self.run_op, exact=True) if exact else self.run_op
        result = self.run(batch, run_op, observer=observer)
        self.logits[: len(result)] = result

    def run_op(self, node: Node, args: dict[str, Any], exact: bool = False) -> Tensor:
        function = self.functions.get(node.op)
        if exact and isinstance(function, Fp8Launcher):
            function = function.exact
        # ATen ops compute in float32, as captured.
        result = function(**args) if function else ops.run(node, args, self.communicator)
        return result.to(self.row_dtypes[node]).contiguous() if node in self.row_dtypes else result

    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        with self.gpu.active():
            return self.sample_kernel(logits, None if settings is None else self.upload(settings))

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
        del self.logits, self.staging, self.sampled, self.adapters, self.adapter_tables
        self.gpu.release()


def _row_dtypes(steps: list[Node], dtype: torch.dtype) -> dict[Node, torch.dtype]:
    """The results that might be float32 or strided, and their type in kernels. Ids of experts stay exact."""
    ids = {
        node
        for step in steps
        if step.op == "expert_linear" and step["ids"]
        for node in in_order(step["ids"], lambda node: node.op not in {*_ARITHMETIC, "columns"})
    }
    rows = [node for node in steps if node.op in {*_ARITHMETIC, "to_rows"} and node.dtype.is_floating_point]
    return {node: torch.float32 if node in ids else dtype for node in rows}


def _narrow_constants(plan: Plan, dtype: torch.dtype) -> dict[Node, torch.dtype]:
    """Matrices and their biases take the activations' type. Norm weights and RoPE's tables stay float32."""
    steps = plan.runtime_nodes()
    angles = {node[name] for node in steps for name in ("cos", "sin")}
    narrow = set[Node]()
    wide = set[Node]()
    for node in steps:
        is_matrix_op = node.op in ("linear", "gated_linear", "expert_linear", "embedding") and node not in angles
        (narrow if is_matrix_op else wide).update(x for x in node.inputs if x.is_constant)
    return dict.fromkeys(narrow - wide, dtype)
