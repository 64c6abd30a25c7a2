"""Runs a plan on a GPU: decode steps as CUDA graphs, and all others op by op."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.backends.cuda.adapters import AdapterTables
from autodeploy.backends.cuda.coded import Packed
from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.inductor import with_compiled_pieces
from autodeploy.backends.cuda.kernels import candidates
from autodeploy.backends.cuda.products import Rounding
from autodeploy.backends.cuda.staging import Staging, padded
from autodeploy.backends.program import Limits, coarsest, fill_in_sampled
from autodeploy.backends.pytorch import PyTorchProgram, last_uses
from autodeploy.coded import Coded
from autodeploy.ops import sampling
from autodeploy.ops.collective import Peers
from autodeploy.ops.constants import Constants
from autodeploy.ops.low_rank import Adapter
from autodeploy.ops.state import Batch
from autodeploy.plan import Node, Plan, in_order
from autodeploy.step import StepInput

_SAMPLED_AT_ONCE = 64  # Rows. Sorting them takes ten times their own memory.
_ONE_KERNEL = {"select_rows", "overlay", "clamp", "filled"}  # PyTorch's own kernels are right for these.
_ARITHMETIC = {"add", "mul", "clamp", "gather"}  # Their results have the type of their first operand.


class CudaProgram(PyTorchProgram):
    """It starts with a cache of one page. Measure what a step needs, then call `allocate_cache`."""

    def __init__(
        self,
        plan: Plan,
        constants: Constants,
        limits: Limits,
        gpu: Gpu,
        dtype: torch.dtype,
        triton_attention: bool = True,
        inductor: bool = False,
        peers: Peers | None = None,
    ) -> None:
        self.gpu, self.dtype, self.limits, self.inductor = gpu, dtype, limits, inductor
        dtypes = _narrow_constants(plan, dtype)
        super().__init__(plan, constants, replace(limits, num_pages=1), gpu.device, dtypes, peers)
        self.kernels = "triton and inductor" if inductor else "triton"
        in_products = torch.float16 if gpu.rounds_float32_products() else torch.float32
        self.precision = coarsest(dtype, self.precision, in_products)
        self.adapter_tables = AdapterTables(self.adapted, limits, self.device, dtype)
        self.adapters = self.adapter_tables.tables
        matrices = [x for x in self.constants.values() if isinstance(x, Packed)]
        self.candidates = candidates(gpu, dtype, triton_attention, matrices)
        self.may_round_inputs = True  # Until the cache is allocated: what is measured and captured is what will serve.
        self.functions = {op: launchers[0] for op, launchers in self.candidates.items()}
        self.pytorch_ops = Counter(
            {op: n for op, n in self.pytorch_ops.items() if op not in {*self.functions, *_ONE_KERNEL}}
        )
        self.position_axes, self.row_dtypes = plan.position_axes, _row_dtypes(self.steps, dtype)
        if inductor:
            packed = {node for node, value in self.constants.items() if isinstance(value, Packed)}
            self.steps = with_compiled_pieces(self.steps, self.row_dtypes, packed)
            self.ended = last_uses(self.steps)
        self.staging = Staging(gpu, limits, self.position_axes)
        self.sampled = torch.zeros(limits.max_sequences, dtype=torch.int32, device=self.device)
        self.logits = torch.empty(limits.max_logit_rows, plan.output.width, device=self.device)
        self.graphs: dict[int, Callable[[], None]] = {}
        self.graph_sizes: list[int] = []
        self.spare_page, self.spare_slot, self.pads = 0, limits.max_sequences, True

    def hold(self, matrix: Coded) -> Packed:
        return Packed.of(matrix, self.device)

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        with self.gpu.active():
            self.adapter_tables.set(slot, adapter)

    def measure_step(self, decodes: int | None = None) -> int:
        """The temporary memory of a step at every limit with its sampling, or of so many decodes, in the spare slot."""
        limits, step = self.limits, StepInput(self.limits.page_size)
        if decodes:
            return self.gpu.peak_memory(lambda: self.forward(self._padded(step, decodes)))
        sequences = min(limits.max_sequences, limits.max_tokens)
        for index in range(sequences):
            count = min(limits.max_seq_len, (limits.max_tokens - len(step.token_ids)) // (sequences - index))
            rows = min(count, (limits.max_logit_rows - len(step.logit_rows)) // (sequences - index))
            pages = [self.spare_page] * -(-count // limits.page_size)
            step.add([0] * count, 0, pages, rows, self.position_axes, self.spare_slot)
        settings = torch.tensor([sampling.Settings(1, 2, 0.5)] * len(step.logit_rows))
        return self.gpu.peak_memory(lambda: self.sample(self.forward(step), settings))

    def allocate_cache(self, num_pages: int, graph_sizes: Sequence[int] = (), pads: bool = True) -> None:
        """Graphs hold the cache's addresses, so they are captured here. The largest goes first, to lend its memory."""
        self.caches = self.new_caches(replace(self.limits, num_pages=num_pages + 1))
        self.spare_page, self.graph_sizes, self.pads = num_pages, sorted(graph_sizes), pads
        if self.inductor:  # It compiles anew for one token, for one row of logits, and for sizes that vary.
            for tokens, rows in ((1, 1), (2, 1), (2, 2), (3, 1), (3, 3)):
                step = StepInput(self.limits.page_size)
                step.add([0] * tokens, 0, [self.spare_page], rows, self.position_axes, self.spare_slot)
                with self.gpu.active():
                    self.compute(self.staging.batch(step))
        with self.gpu.active():
            for size in reversed(self.graph_sizes):
                step = self._padded(StepInput(self.limits.page_size), size)
                self.graphs[size] = self.gpu.capture(partial(self.compute, self.staging.batch(step)))
        self.may_round_inputs = False  # Verification comes next.

    def forward(self, step: StepInput, sampled: Tensor | None = None) -> Tensor:
        with self.gpu.active():
            if step.wants_hidden:
                return self.run(self.staging.batch(step), self.run_op, to_hidden=True)[: len(step.logit_rows)].float()
            if sampled is not None:
                self.sampled[: len(sampled)] = sampled
            if (size := self._graph_size(step)) and self.watcher:
                self.compute(self.staging.batch(self._padded(step, size)))
            elif size:
                self.staging.send(self._padded(step, size))
                self.graphs[size]()
            else:
                self.compute(self.staging.batch(step))
        return self.logits[: len(step.logit_rows)]

    def _padded(self, step: StepInput, size: int) -> StepInput:
        return padded(step, size, self.spare_page, self.spare_slot, self.position_axes)

    def _graph_size(self, step: StepInput) -> int | None:
        if not self.may_round_inputs and any(isinstance(x, Rounding) for x in self.functions.values()):
            return None  # The graphs round.
        count = len(step.token_ids)
        index = bisect_left(self.graph_sizes, count)
        only_decodes = count == len(step.context_lengths) == len(step.logit_rows) and step.embeddings is None
        if only_decodes and index < len(self.graph_sizes) and (self.pads or self.graph_sizes[index] == count):
            return self.graph_sizes[index]
        return None

    def compute(self, batch: Batch) -> None:
        """Reads and writes only buffers that never move, and never waits for the device."""
        logits = self.run(replace(batch, token_ids=fill_in_sampled(batch.token_ids, self.sampled)), self.run_op)
        self.logits[: len(logits)] = logits

    def run_op(self, node: Node, args: dict[str, Any]) -> Tensor:
        function = self.functions.get(node.op)
        if isinstance(function, Rounding) and not self.may_round_inputs:
            function = function.exact
        # ATen ops compute in float32, as captured.
        result = function(**args) if function else ops.run(node, args, self.peers)
        return result.to(self.row_dtypes[node]).contiguous() if node in self.row_dtypes else result

    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        if settings is None:
            return sampling.sample(logits, None)
        _, top_k, top_p, _, _ = settings.unbind(1)
        by_rank = [bool(rows.any()) for rows in ((top_k > 0) | (top_p < 1)).split(_SAMPLED_AT_ONCE)]
        pieces = zip(
            logits.split(_SAMPLED_AT_ONCE), self.upload(settings).split(_SAMPLED_AT_ONCE), by_rank, strict=True
        )
        return torch.cat([sampling.sample(*piece) for piece in pieces])

    def profile(self, step: StepInput) -> dict[str, float]:
        with self.gpu.active():
            return super().profile(step)

    def upload(self, tensor: Tensor) -> Tensor:
        return self.gpu.pinned(tensor).to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True)

    def fence(self) -> Callable[[], None]:
        return self.gpu.fence()

    def close(self) -> None:
        self.gpu.fence()()
        self.graphs, self.caches, self.states, self.constants = {}, [], [], {}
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
    steps = plan.steps()
    angles = {node[name] for node in steps for name in ("cos", "sin")}
    narrow, wide = set[Node](), set[Node]()
    for node in steps:
        is_matrix_op = node.op in ("linear", "gated_linear", "expert_linear", "embedding") and node not in angles
        (narrow if is_matrix_op else wide).update(x for x in node.inputs if x.is_constant)
    return dict.fromkeys(narrow - wide, dtype)
