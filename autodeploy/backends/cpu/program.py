"""The CPU program: a plan as flat lists of instructions, over buffers that are allocated once."""

import itertools
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.backends.cpu.buffers import allocate_buffers
from autodeploy.backends.cpu.held_weights import HeldWeights
from autodeploy.backends.cpu.library import Fields, Library, ffi
from autodeploy.backends.cpu.lora import LoraTables
from autodeploy.backends.cpu.lowering import Lowering, has_kernel
from autodeploy.backends.cpu.memory import Arena, allocate_caches, view_cache_as
from autodeploy.backends.cpu.native_step import NativeStep
from autodeploy.backends.cpu.operands import check_operands
from autodeploy.backends.cpu.sampler import CpuSampler
from autodeploy.backends.cpu.shm_collectives import ShmCommunicator
from autodeploy.backends.cpu.weights import CpuWeights
from autodeploy.backends.layer_caches import layer_caches
from autodeploy.backends.plan_weights import PlanWeights, WeightReader
from autodeploy.backends.program import Limits, Observer, Program, aligned, coarsest
from autodeploy.backends.pytorch import count_pytorch_ops, input_value, last_uses
from autodeploy.core.step_input import ROUTE_WIDTH, StepInput
from autodeploy.errors import DeploymentError
from autodeploy.ops import hidden_states
from autodeploy.ops.collective import COLLECTIVES, Communicator
from autodeploy.ops.constants import Constants
from autodeploy.ops.lora import Adapter
from autodeploy.ops.state import INDEX_FIELDS, Batch
from autodeploy.ops.weight_slices import MATMUL_OPS
from autodeploy.plan import INPUTS, Node, Plan, map_nodes

# A matmul with int4 or int8 weights takes each input as a sum of 8-bit terms. Each holds 7 or 8 bits.
_ROUNDED_TERMS = 1
_16_BIT_TERMS = 2  # Enough where the KV cache has 16 bits or fewer.
_EXACT_TERMS = 3


@dataclass
class _Segment:
    """Consecutive ops. They run in one native call if they have instructions, and otherwise one by one in PyTorch."""

    nodes: list[Node]
    instructions: Any = None
    fields: list[Fields] = field(default_factory=list)  # What the instructions were made from.


class CpuProgram(Program):
    """Runs a plan on the C kernels. Where every op has a kernel, a whole step is one native call."""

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
        """Allocates all memory, loads the weights and lowers the plan to instructions.

        Args:
            plan: The graph to run.
            constants: The source of its weights.
            limits: The sizes of a step and of the KV cache.
            library: The build of the kernels.
            in_pytorch: Ops that run in PyTorch even though they have a kernel.
            communicator: Runs the collectives of a sharded plan. Those of a `ShmCommunicator` are kernels.
            use_int16: Multiplies bfloat16 matrices and an int8 KV cache as int16, and holds LoRA weights in float16.
            may_round_inputs: Lets matmuls with int4 or int8 weights round their inputs to 8 bits, unless a step is
                `exact`.

        Raises:
            DeploymentError: An op's operands do not have the sizes that its kernel needs.
        """
        self.device = torch.device("cpu")
        self.kernels = library.name
        self.library = library
        self.limits = limits
        self.communicator = communicator
        self.output = plan.output
        self.head = plan.head
        self.on_logit_rows = plan.on_logit_rows()
        self.vocab_size = plan.vocab_size or 2**31
        self._takes_token_types = plan.takes_token_types
        nodes = plan.runtime_nodes()
        self.embedding_width = next((node.width for node in nodes if node.op == "overlay"), None)

        self.arena = Arena()
        self.cache_arena = Arena()
        self.caches = layer_caches(partial(allocate_caches, self.cache_arena), view_cache_as, plan.caches, limits)
        self.states = [self.arena.take((limits.num_state_slots, *shape)) for shape in plan.states]
        shm = None
        if isinstance(communicator, ShmCommunicator):
            shm = communicator
        else:
            in_pytorch = {*in_pytorch, *COLLECTIVES}
        native = {node for node in nodes if node.op not in in_pytorch and has_kernel(node, plan, library)}
        check_operands(native, plan, constants)
        self._allocate_step(plan.position_axes)
        self.lora = LoraTables(plan, limits, library, use_int16)
        hidden_buffers = self._allocate_hidden_states(nodes)
        self.buffers = allocate_buffers(plan, native, self.indices, hidden_buffers, limits, self.arena)

        self.weights = CpuWeights(library, constants, use_int16)
        lowering = Lowering(library, nodes, self.weights, self.buffers, self.caches, self.states, self.lora, shm)
        to_run = [node for node in nodes if not self._is_in_place(node)]
        self.segments = self._lower(to_run, native, lowering)
        self._allocate_workspace(lowering.scratch_per_token * limits.max_tokens + lowering.scratch_per_step)
        arrays = {name: tensor.numpy().data for name, tensor in self.indices.items()}
        self._step = NativeStep(
            arrays, self.batch_fields, self.workspace_fields, limits, self.vocab_size, self.embedding_width
        )
        self.batch = self._step.batch
        self.workspace = self._step.workspace
        self._may_round_inputs = may_round_inputs
        self._integer_weights = self._find_integer_weights()
        self._terms = _ROUNDED_TERMS
        self.serves_as_lowered = may_round_inputs or not self._integer_weights  # Otherwise `terms` is changed first.

        pytorch_nodes = [node for node in to_run if node not in native]
        self.last_used = last_uses(pytorch_nodes)
        pytorch_constants = {x for node in pytorch_nodes for x in node.inputs if x.is_constant}
        self.constants = {x: constants(x).to(x.dtype, copy=True) for x in pytorch_constants}
        self.pytorch_ops = count_pytorch_ops(pytorch_nodes)
        self.packed_matrices = self.weights.matrices
        self.shared_weights = self.weights.matrices
        held = self.weights.matrices | self.weights.other_constants
        self._held_weights = HeldWeights(library, PlanWeights(plan, limits.max_seq_len), held, self.constants)
        self.weight_bytes = self.weights.arena.used + self.weights.mapped_bytes
        self.weight_bytes += sum(tensor.nbytes for tensor in self.constants.values())
        self.precision = torch.float32
        if self.weights.has_int16 or (use_int16 and limits.max_adapters):
            self.precision = torch.float16
        if plan.caches:
            self.precision = coarsest(self.precision, limits.cache_dtype)

        # A step's weights push all else out of the CPU's caches, which makes each call of PyTorch cost tens of
        # microseconds. So the view of the logits, and the instruction that samples them, are kept for the next step.
        self._logits = self.buffers[self.output][:0]
        self._num_logits = 0
        self._sampler: CpuSampler | None = None

    def _is_in_place(self, node: Node) -> bool:
        """Whether a node's value is there without running it: it is an input, or a view of a buffer."""
        return node.op in (*INPUTS, "hidden_input") or (node.op == "columns" and node in self.buffers)

    def _lower(self, nodes: list[Node], native: set[Node], lowering: Lowering) -> list[_Segment]:
        """Splits the nodes into segments, and gives those of kernels their instructions."""
        segments = []
        for is_native, group in itertools.groupby(nodes, native.__contains__):
            segment = _Segment(list(group))
            if is_native:
                segment.fields = [lowering.lower(node, node in self.on_logit_rows) for node in segment.nodes]
                segment.instructions = ffi.new("Instruction[]", segment.fields)
            segments.append(segment)
        return segments

    def _find_integer_weights(self) -> list[Any]:
        """The `Panels` of the matmuls with int4 or int8 weights. Their `terms` say how inputs are rounded."""
        weights = []
        for segment in self.segments:
            if segment.instructions is None:
                continue
            for node, instruction in zip(segment.nodes, segment.instructions, strict=True):
                if node.op in MATMUL_OPS and instruction.linear.weight.terms:
                    weights.append(instruction.linear.weight)
        return weights

    def _allocate_step(self, axes: int) -> None:
        """Allocates the arrays that each step is copied into, which the C `Batch` points at."""
        limits = self.limits
        pointer = self.library.pointer
        sizes = dict.fromkeys(INDEX_FIELDS, max(limits.max_tokens * axes, limits.max_sequences + 1))
        sizes["block_table"] = limits.max_sequences * limits.blocks_per_sequence
        for name in ("slots", "block_table_starts", "block_table"):
            sizes[name] *= limits.num_layer_groups
        sizes["state_routes"] = limits.max_sequences * ROUTE_WIDTH
        self.indices = {name: self.arena.take((size,), torch.int32) for name, size in sizes.items()}
        in_header = INDEX_FIELDS[3:]  # Instructions point at the ids, the positions and the types themselves.
        self.batch_fields = {name: pointer(self.indices[name]) for name in in_header}

    def _allocate_hidden_states(self, nodes: list[Node]) -> dict[Node, Tensor]:
        """Allocates the hidden states that a step brings and those that it gives. Returns the buffers of their ops."""
        num_rows = self.limits.max_tokens
        self._hidden_inputs = self.arena.take((num_rows, hidden_states.input_width(nodes)))
        self.hidden_states = self.arena.take((num_rows, hidden_states.output_width(nodes)))
        buffers = {}
        for node in nodes:
            if node.op == "hidden_input":
                buffers[node] = self._hidden_inputs
            elif node.op == "hidden_output":
                buffers[node] = self.hidden_states.narrow(1, node["start"], node.width)
        if any(buffer.shape[1] != node.width for node, buffer in buffers.items()):
            raise DeploymentError("its inputs of hidden states differ in width")
        return buffers

    def _allocate_workspace(self, shared_floats: int) -> None:
        """Allocates the kernels' scratch: a part that the threads share, and a part for each."""
        threads = self.limits.threads
        own_floats = max(self.library.c.OWN_FLOATS, aligned(self.output.width))
        index_scores = aligned(self.limits.max_seq_len)  # Those of one token.
        shared = self.arena.take((max(1 << 21, shared_floats, index_scores),))
        own = self.arena.take((threads, own_floats))
        self.workspace_fields = {
            "shared": self.library.pointer(shared),
            "own": self.library.pointer(own),
            "shared_floats": len(shared),
            "own_floats": own_floats,
            "threads": threads,
        }

    def forward(
        self, step: StepInput, sampled: Tensor | None = None, *, exact: bool = False, observer: Observer | None = None
    ) -> Tensor:
        return self._run(step, sampled, None, exact, observer)

    def profile(self, step: StepInput) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)
        self._run(step, None, seconds)
        return seconds

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        self.lora.set(slot, adapter)

    def write_weights(self, names: Collection[str], read: WeightReader) -> None:
        self._held_weights.write(names, read)

    def sleep(self, keeps_weights: bool) -> None:
        self.arena.discard()
        self.cache_arena.discard()
        if not keeps_weights:
            self._held_weights.discard()

    def _stage(self, step: StepInput, sampled: Tensor | None) -> None:
        """Gives the kernels the step, with its adapters, its hidden states and the embeddings of its images."""
        self._step.stage(step, sampled)
        if self._takes_token_types:
            self.indices["token_types"][len(step.token_types) :] = 0
        batch = self.batch
        if self.limits.max_adapters:
            projections = self.lora.projections
            data = self.library.pointer(projections if any(step.adapter_slots) else None)
            batch.projections = [data, projections.shape[1]]
        if step.hidden_states is not None:
            self._hidden_inputs[: len(step.token_ids)] = step.hidden_states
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
        """Runs one step. With `seconds`, each op's time is added to it."""
        self._stage(step, sampled)
        terms = _EXACT_TERMS
        if self._may_round_inputs and not exact:
            terms = _ROUNDED_TERMS
        elif self._may_round_inputs and self.precision != torch.float32:
            terms = _16_BIT_TERMS
        if terms != self._terms:
            self._terms = terms
            for weight in self._integer_weights:
                weight.terms = terms
        values: dict[Node, Tensor] = {}
        segments = self._before_head if step.wants_hidden else self.segments
        for segment in segments:
            if segment.instructions is None:
                self._run_in_pytorch(segment.nodes, step, values, seconds)
            elif observer:
                self._run_observed(segment, step, observer)
            elif seconds is None:
                self.library.replay(segment.instructions, self.batch, self.workspace)
            else:
                self._run_timed(segment, seconds)
        if step.wants_hidden and self.head:
            return self.buffers[self.head["x"]][: len(step.logit_rows)]
        if len(step.logit_rows) != self._num_logits:
            self._num_logits = len(step.logit_rows)
            self._logits = self.buffers[self.output][: self._num_logits]
        return self._logits

    @cached_property
    def _before_head(self) -> list[_Segment]:
        """The segments up to the output head, for the steps that want hidden states."""
        segments: list[_Segment] = []
        for segment in self.segments:
            if self.head in segment.nodes:
                count = segment.nodes.index(self.head)
                return [*segments, _Segment(segment.nodes[:count], segment.instructions[0:count])]
            segments.append(segment)
        raise ValueError("The plan has no output head.")

    def _num_rows(self, node: Node, step: StepInput) -> int:
        if node in self.on_logit_rows:
            return len(step.logit_rows)
        return len(step.token_ids)

    def _run_timed(self, segment: _Segment, seconds: dict[str, float]) -> None:
        times = ffi.new("double[]", len(segment.nodes))
        self.library.replay(segment.instructions, self.batch, self.workspace, times)
        for node, elapsed in zip(segment.nodes, times, strict=True):
            seconds[node.op] += elapsed

    def _run_observed(self, segment: _Segment, step: StepInput, observer: Observer) -> None:
        for index, node in enumerate(segment.nodes):
            self.library.replay(segment.instructions[index : index + 1], self.batch, self.workspace)
            observer(node, partial(self._operand, node, step))

    def _operand(self, node: Node, step: StepInput, name: str) -> Tensor:
        return self.buffers[node[name]][: self._num_rows(node, step)]

    def _run_in_pytorch(
        self, nodes: list[Node], step: StepInput, values: dict[Node, Tensor], seconds: dict[str, float] | None
    ) -> None:
        """Runs nodes that have no kernel. A result goes to its buffer if it has one, and otherwise into `values`."""
        groups = self.limits.layer_groups
        if groups:
            step = groups.spread(step)
        staged = {name: tensor[: len(getattr(step, name))] for name, tensor in self.indices.items()}
        batch = Batch(**staged, embeddings=step.embeddings)

        def value(node: Node) -> Any:
            if node.op in INPUTS:
                return input_value(node, batch, cache=self.caches, state=self.states)
            if node in self.buffers:  # A copy, since a view of it could outlive the buffer's turn.
                return self.buffers[node][: self._num_rows(node, step)].to(node.dtype, copy=True)
            if node.is_constant:
                return self.constants[node]
            return values[node]

        for node in nodes:
            num_rows = self._num_rows(node, step)
            if not num_rows:
                continue
            start = time.perf_counter()
            args = map_nodes(node.args, value)
            if groups and "cache" in args:
                args["batch"] = batch.of_group(args["cache"].group)
            result = ops.run(node, args, self.communicator)
            if node in self.buffers:
                self.buffers[node][:num_rows] = result
            else:
                values[node] = result
            for ended in self.last_used.get(node, ()):
                values.pop(ended, None)
            if seconds is not None:
                seconds[node.op] += time.perf_counter() - start

    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        if self._sampler is None or self._sampler.logits is not logits:
            self._sampler = CpuSampler(logits, self.library, self.workspace)
        return self._sampler.run(settings)
