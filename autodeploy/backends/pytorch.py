"""Runs a plan op by op, on the PyTorch functions that define the ops."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.backends.program import Limits, Observer, Program, coarsest, fill_in_sampled
from autodeploy.core.step_input import StepInput
from autodeploy.ops import sampling
from autodeploy.ops.attention import LatentCache
from autodeploy.ops.collective import COLLECTIVES, Communicator
from autodeploy.ops.constants import Constants
from autodeploy.ops.lora import Adapter, LoraWeights, lora_weight_slices
from autodeploy.ops.state import Batch, PagedCache
from autodeploy.ops.weight_slices import matrix_of
from autodeploy.plan import INPUTS, CacheSpec, LatentSpec, Node, Plan, map_nodes
from autodeploy.quantization.quantized_weight import QuantizedWeight

FREE_OPS = {*INPUTS, "columns", "to_rows", "from_rows"}  # They compute nothing.
_Result = TypeVar("_Result")


class _RunningBatch(Batch):
    """A batch during one run of a plan. Only for so long do its values stay the same."""

    __slots__ = ("results",)  # So `vars` gives only the fields, and `replace` starts afresh.

    def __init__(self, *args: Any, **fields: Any) -> None:
        super().__init__(*args, **fields)
        self.results: dict[Hashable, Any] = {}


def once_a_step(function: Callable[..., _Result], batch: Batch, *args: Hashable) -> _Result:
    """`function(batch, *args)`. Within a run of a plan, all layers that ask for it share one result."""
    results = batch.results if isinstance(batch, _RunningBatch) else {}
    if (function, args) not in results:
        results[function, args] = function(batch, *args)
    return cast(_Result, results[function, args])


def input_value(node: Node, batch: Batch, **held: Sequence[Any]) -> Any:
    """`held` has the program's lists for "cache", "state" and "adapters" nodes."""
    if node.op in held:
        return held[node.op][node["index"]]
    return batch if node.op == "batch" else getattr(batch, node.op).view(-1, node.width)


def last_uses(steps: list[Node]) -> dict[Node, list[Node]]:
    """For each step, the values that no later step reads."""
    last = {source: node for node in steps for source in node.inputs if not source.is_constant}
    ended = defaultdict(list)
    for source, node in last.items():
        ended[node].append(source)
    return ended


class PyTorchProgram(Program):
    def __init__(
        self,
        plan: Plan,
        constants: Constants,
        limits: Limits,
        device: torch.device | str = "cpu",
        dtypes: Mapping[Node, torch.dtype] | None = None,
        communicator: Communicator | None = None,
    ) -> None:
        """`dtypes` names the constants that are held in another type than the plan's."""
        self.device = torch.device(device)
        self.kernels = "pytorch"
        self.communicator = communicator
        self.precision = coarsest(limits.cache_dtype) if plan.caches else torch.float32
        self.nodes = plan.runtime_nodes()
        self.cache_specs = plan.compact_caches()
        self.last_used = last_uses(self.nodes)
        self.head = plan.head
        self._as_planned = self.nodes, self.last_used  # A subclass may compile the head into a larger piece.
        uses = [(step, x) for step in self.nodes for x in step.inputs if x.is_constant]
        in_floats = {x for step, x in uses if x is not matrix_of(step)}
        self.constants: dict[Node, Any] = {}
        for node in dict.fromkeys(x for _, x in uses):
            if node not in in_floats and (coded := constants.quantized(node)):
                self.constants[node] = self.hold(coded)
            else:
                dtype = (dtypes or {}).get(node, node.dtype)
                self.constants[node] = constants(node).to(device, dtype, copy=True).contiguous()
        self.lora_slices = lora_weight_slices(plan)
        self.adapters: list[Any] = [{} for _ in self.lora_slices]
        self.weight_bytes = sum(tensor.nbytes for tensor in self.constants.values())
        self.pytorch_ops = Counter(node.op for node in self.nodes if node.op not in {*FREE_OPS, *COLLECTIVES})
        self.caches = self.new_caches(limits)
        # One slot more than there are sequences, for the rows that pad a step.
        self.states = [torch.zeros(limits.max_sequences + 1, *shape, device=device) for shape in plan.states]

    def hold(self, matrix: QuantizedWeight) -> Any:
        """A quantized matrix as this program's ops take it. It must have `nbytes`."""
        return matrix.to(self.device)

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        for by_slot, cuts in zip(self.adapters, self.lora_slices, strict=True):
            by_slot.pop(slot, None)
            if change := adapter.for_slices(cuts):
                by_slot[slot] = LoraWeights(
                    **{name: x.to(self.device) for name, x in vars(change).items() if x is not None}
                )

    def new_caches(self, limits: Limits) -> list[PagedCache]:
        def block_table(heads: int, dim: int) -> Tensor:
            return torch.empty(
                limits.num_blocks, heads, limits.block_size, dim, dtype=limits.cache_dtype, device=self.device
            )

        def scales(heads: int) -> list[Tensor]:
            shape = (2, limits.num_blocks, heads, limits.block_size)
            return list(torch.empty(shape, device=self.device)) if limits.cache_dtype == torch.int8 else []

        def cache(spec: CacheSpec) -> PagedCache:
            keys = block_table(spec.heads, spec.key_dim)
            if isinstance(spec, LatentSpec):
                return LatentCache(keys, keys[..., : spec.value_dim], *scales(spec.heads))
            return PagedCache(keys, block_table(spec.heads, spec.value_dim), *scales(spec.heads))

        return [cache(spec) for spec in self.cache_specs]

    def forward(
        self, step: StepInput, sampled: Tensor | None = None, *, exact: bool = False, observer: Observer | None = None
    ) -> Tensor:
        batch = Batch.of(step, self.device)
        if sampled is not None:
            batch.token_ids = fill_in_sampled(batch.token_ids, sampled)
        return self.run(batch, self.run_op, step.wants_hidden, observer)[: len(step.logit_rows)].float()

    def run(
        self,
        batch: Batch,
        run_op: Callable[[Node, dict[str, Any]], Tensor],
        to_hidden: bool = False,
        observer: Observer | None = None,
    ) -> Tensor:
        if not len(batch.logit_rows):  # Some ops cannot take an empty tensor, so the first row goes on.
            batch = replace(batch, logit_rows=batch.query_starts[:1])
        batch = _RunningBatch(**vars(batch))
        values: dict[Node, Any] = dict(self.constants)
        steps, last_used = self._as_planned if to_hidden else (self.nodes, self.last_used)
        for node in steps:
            if to_hidden and node is self.head:
                return values[node["x"]]
            if node.op in INPUTS:
                values[node] = input_value(node, batch, cache=self.caches, state=self.states, adapters=self.adapters)
            else:
                values[node] = run_op(node, args := map_nodes(node.args, values.__getitem__))
                if observer:
                    observer(node, args.__getitem__)
            for ended in last_used.get(node, ()):
                del values[ended]
        return values[self.nodes[-1]]

    def run_op(self, node: Node, args: dict[str, Any]) -> Tensor:
        return ops.run(node, args, self.communicator)

    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        return sampling.sample(logits, settings)

    def profile(self, step: StepInput) -> dict[str, float]:
        seconds: dict[str, float] = defaultdict(float)

        def timed(node: Node, args: dict[str, Any]) -> Tensor:
            start = time.perf_counter()
            result = self.run_op(node, args)
            self.fence()()
            seconds[node.op] += time.perf_counter() - start
            return result

        self.run(Batch.of(step, self.device), timed)
        return {op: elapsed for op, elapsed in seconds.items() if op not in FREE_OPS}
