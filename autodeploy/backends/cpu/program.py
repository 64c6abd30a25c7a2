"""The replay plan: a plan as flat lists of instructions over buffers that are allocated once."""

import itertools
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.backends.cpu.bounds import check_step
from autodeploy.backends.cpu.library import Library, ffi
from autodeploy.backends.cpu.lora import AdapterTables
from autodeploy.backends.cpu.lowering import Encoder, has_kernel
from autodeploy.backends.cpu.memory import Arena, allocate_caches
from autodeploy.backends.cpu.operands import check_operands
from autodeploy.backends.cpu.sampling import Sampling
from autodeploy.backends.cpu.shm_collectives import ShmCommunicator
from autodeploy.backends.program import Limits, Observer, Program, aligned, coarsest, fill_in_sampled
from autodeploy.backends.pytorch import FREE_OPS, input_value, last_uses
from autodeploy.core.step_input import StepInput
from autodeploy.ops.collective import COLLECTIVES, Communicator
from autodeploy.ops.constants import Constants
from autodeploy.ops.lora import Adapter
from autodeploy.ops.state import INDEX_FIELDS, Batch
from autodeploy.ops.weight_slices import MATMUL_OPS
from autodeploy.plan import INPUTS, Node, Plan, map_nodes


@dataclass
class _Segment:
    """Ops that run in a row: in one native call if they have instructions, else one by one in PyTorch."""

    nodes: list[Node]
    instructions: Any = None


class CpuProgram(Program):
    def __init__(
        self,
        plan: Plan,
        constants: Constants,
        limits: Limits,
        library: Library,
        in_pytorch: Collection[str] = (),
        communicator: Communicator | None = None,
        use_int16: bool = False,
        may_round_inputs: bool = False,
    ) -> None:
        """`use_int16` has bfloat16 matrices multiplied as 16-bit integers, and adapters held in float16.

        `may_round_inputs` lets matmuls with quantized weights round their inputs to 8 bits, unless a step is `exact`.
        """
        self._may_round_inputs = may_round_inputs
        self.communicator = communicator
        exchange = communicator if isinstance(communicator, ShmCommunicator) else None
        in_pytorch = {*in_pytorch, *(() if exchange else COLLECTIVES)}
        self.device = torch.device("cpu")
        self.kernels = library.name
        self.library = library
        self.limits = limits
        self.output = plan.output
        self.head = plan.head
        self.arena = Arena()
        self.caches = allocate_caches(Arena(), plan.caches, limits)
        self.states = [self.arena.take((limits.max_sequences, *shape)) for shape in plan.states]
        steps = plan.runtime_nodes()
        native = {n for n in steps if n.op not in in_pytorch and has_kernel(n, plan, library)}
        check_operands(native, plan, constants)
        self.on_logit_rows = plan.on_logit_rows()
        self._allocate_step(plan.position_axes)
        self.adapters = AdapterTables(plan, limits, library, use_int16)
        self.buffers = self._allocate_buffers(steps, native)

        memory = self.buffers, self.caches, self.states
        encoder = Encoder(library, constants, *memory, steps, self.adapters, exchange, use_int16)
        working = [
            node for node in steps if node.op not in INPUTS and not (node.op == "columns" and node in self.buffers)
        ]
        self.segments = []
        for is_native, group in itertools.groupby(working, native.__contains__):
            self.segments.append(stretch := _Segment(list(group)))
            if is_native:
                stretch.instructions = ffi.new(
                    "Instruction[]", [encoder.encode(n, n in self.on_logit_rows) for n in stretch.nodes]
                )
        self._allocate_workspace(encoder.floats_per_token * limits.max_tokens + encoder.floats_per_step)
        in_products = torch.float16 if encoder.has_packed or (use_int16 and limits.max_adapters) else torch.float32
        self.precision = coarsest(in_products, limits.cache_dtype if plan.caches else torch.float32)
        self._terms = 1
        self._integer_products = [
            instruction.linear.weight
            for stretch in self.segments
            for node, instruction in zip(stretch.nodes, stretch.instructions or (), strict=False)
            if node.op in MATMUL_OPS and instruction.linear.weight.terms
        ]
        left = [node for node in working if node not in native]
        self.last_used = last_uses(left)
        self.constants = {
            x: constants(x).to(x.dtype, copy=True) for x in {x for n in left for x in n.inputs if x.is_constant}
        }
        self.weights = encoder.weights
        self.weight_bytes = self.weights.used + sum(tensor.nbytes for tensor in self.constants.values())
        self.pytorch_ops = Counter(node.op for node in left if node.op not in {*FREE_OPS, *COLLECTIVES})
        self.embedding_width = next((node.width for node in steps if node.op == "overlay"), None)
        self.vocab_size = plan.vocab_size or 2**31
        # A step's weights push all else out of the CPU's caches, which makes each call of PyTorch cost tens of
        # microseconds. So the view of the logits, and the instruction that samples them, are kept for the next step.
        self._logits = self.buffers[self.output][:0]
        self._num_logits = 0
        self._sampling: Sampling | None = None

    def _allocate_step(self, axes: int) -> None:
        """The arrays that each step is copied into."""
        limits = self.limits
        pointer = self.library.pointer
        sizes = dict.fromkeys(INDEX_FIELDS, max(limits.max_tokens * axes, limits.max_sequences + 1))
        sizes["block_table"] = limits.max_sequences * limits.blocks_per_sequence
        self.indices = {name: self.arena.take((size,), torch.int32) for name, size in sizes.items()}
        self.arrays = {name: tensor.numpy().data for name, tensor in self.indices.items()}
        in_header = INDEX_FIELDS[2:]  # Instructions point at the ids and the positions themselves.
        self.batch = ffi.new("Batch *", {name: pointer(self.indices[name]) for name in in_header})

    def _allocate_workspace(self, shared_floats: int) -> None:
        limits = self.limits
        pointer = self.library.pointer
        shared = self.arena.take((max(1 << 21, shared_floats),))
        own = self.arena.take((limits.threads, max(self.library.c.OWN_FLOATS, aligned(self.output.width))))
        self.workspace = ffi.new(
            "Workspace *", [pointer(shared), pointer(own), len(shared), own.shape[1], limits.threads]
        )

    def _allocate_buffers(self, steps: list[Node], native: set[Node]) -> dict[Node, Tensor]:
        """A buffer for each value that a kernel reads or writes. Values that are not alive together share one."""

        def owner(node: Node) -> Node:
            return owner(node["x"]) if node.op == "columns" else node

        operands = [x for node in native for x in (node, *node.inputs) if x.shape and not x.is_constant]
        buffered = {owner(node) for node in (*operands, self.output)}
        last_use = {owner(x): node for node in steps for x in node.inputs}
        buffers: dict[Node, Tensor] = {}
        free: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        for node in (node for node in steps if owner(node) in buffered or node.inputs):
            if node.op in INPUTS:
                buffers[node] = self.indices[node.op].view(-1, 1)
            elif node.op == "columns" and owner(node) in buffered:
                buffers[node] = buffers[node["x"]][:, node["start"] : node["stop"]]
            elif node in buffered:
                shape = (
                    self.limits.max_logit_rows if node in self.on_logit_rows else self.limits.max_tokens,
                    node.width,
                )
                buffers[node] = free[shape].pop() if free[shape] else self.arena.take(shape)
            for x in dict.fromkeys(map(owner, node.inputs)):
                if last_use[x] is node and x in buffers and x.op not in INPUTS and x is not owner(self.output):
                    free[tuple(buffers[x].shape)].append(buffers[x])
        return buffers

    def forward(
        self, step: StepInput, sampled: Tensor | None = None, *, exact: bool = False, observer: Observer | None = None
    ) -> Tensor:
        return self._run(step, sampled, None, exact, observer)

    def profile(self, step: StepInput) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)
        self._run(step, None, seconds)
        return seconds

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        self.adapters.set(slot, adapter)

    def _stage(self, step: StepInput, sampled: Tensor | None) -> None:
        """Copies the step in. A step that is too large for the arrays fails here, not in C."""
        for name, staged in self.arrays.items():
            values = getattr(step, name)
            staged[: len(values)] = values
        batch = self.batch
        count = len(step.token_ids)
        token_ids = step.token_ids
        if sampled is not None:
            self.indices["token_ids"][:count] = fill_in_sampled(self.indices["token_ids"][:count], sampled)
            token_ids = array("i", self.arrays["token_ids"][:count].tobytes())
        check_step(step, token_ids, self.limits, self.vocab_size, self.embedding_width)
        batch.num_tokens = count
        batch.num_sequences = len(step.context_lengths)
        batch.num_logit_rows = len(step.logit_rows)
        batch.num_embeddings = len(step.embedding_rows)
        batch.num_horizons = len(step.horizons)
        if self.limits.max_adapters:
            projections = self.adapters.projections
            data = self.library.pointer(projections if any(step.adapter_slots) else None)
            batch.projections = [data, projections.shape[1]]
        if step.embedding_rows and step.embeddings is not None:
            self._embeddings = step.embeddings.float().contiguous()
            batch.embeddings = self.library.pointer(self._embeddings)

    def _run(
        self,
        step: StepInput,
        sampled: Tensor | None,
        seconds: dict[str, float] | None,
        exact: bool = False,
        observer: Observer | None = None,
    ) -> Tensor:
        self._stage(step, sampled)
        terms = 1 if self._may_round_inputs and not exact else 3
        if terms != self._terms:
            for weight in self._integer_products:
                weight.terms = self._terms = terms
        values: dict[Node, Tensor] = {}
        for stretch in self._before_head if step.wants_hidden else self.segments:
            if stretch.instructions is None:
                self._run_in_pytorch(stretch.nodes, step, values, seconds)
            elif observer:
                self._run_observed(stretch, step, observer)
            elif seconds is None:
                self.library.replay(stretch.instructions, self.batch, self.workspace)
            else:
                times = ffi.new("double[]", len(stretch.nodes))
                self.library.replay(stretch.instructions, self.batch, self.workspace, times)
                for node, elapsed in zip(stretch.nodes, times, strict=True):
                    seconds[node.op] += elapsed
        if step.wants_hidden and self.head:
            return self.buffers[self.head["x"]][: len(step.logit_rows)]
        if len(step.logit_rows) != self._num_logits:
            self._num_logits = len(step.logit_rows)
            self._logits = self.buffers[self.output][: self._num_logits]
        return self._logits

    @cached_property
    def _before_head(self) -> list[_Segment]:
        *earlier, last = self.segments[: 1 + [self.head in x.nodes for x in self.segments].index(True)]
        count = [node is self.head for node in last.nodes].index(True)
        return [*earlier, _Segment(last.nodes[:count], last.instructions[0:count])]

    def _count(self, node: Node, step: StepInput) -> int:
        return len(step.logit_rows if node in self.on_logit_rows else step.token_ids)

    def _run_observed(self, stretch: _Segment, step: StepInput, observer: Observer) -> None:
        for index, node in enumerate(stretch.nodes):
            self.library.replay(stretch.instructions[index : index + 1], self.batch, self.workspace)
            observer(node, partial(self._operand, node, step))

    def _operand(self, node: Node, step: StepInput, name: str) -> Tensor:
        return self.buffers[node[name]][: self._count(node, step)]

    def _run_in_pytorch(
        self, nodes: list[Node], step: StepInput, values: dict[Node, Tensor], seconds: dict[str, float] | None
    ) -> None:
        staged = {name: tensor[: len(getattr(step, name))] for name, tensor in self.indices.items()}
        batch = Batch(**staged, embeddings=step.embeddings)
        count = partial(self._count, step=step)

        def value(node: Node) -> Any:
            if node.op in INPUTS:
                return input_value(node, batch, cache=self.caches, state=self.states)
            if node in self.buffers:  # A copy, since a view of it could outlive the buffer's turn.
                return self.buffers[node][: count(node)].to(node.dtype, copy=True)
            return self.constants[node] if node.is_constant else values[node]

        for node in filter(count, nodes):
            start = time.perf_counter()
            result = ops.run(node, map_nodes(node.args, value), self.communicator)
            if node in self.buffers:
                self.buffers[node][: count(node)] = result
            else:
                values[node] = result
            for ended in self.last_used.get(node, ()):
                values.pop(ended, None)
            if seconds is not None:
                seconds[node.op] += time.perf_counter() - start

    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        if self._sampling is None or self._sampling.logits is not logits:
            self._sampling = Sampling(logits, self.library, self.workspace)
        return self._sampling.run(settings)
