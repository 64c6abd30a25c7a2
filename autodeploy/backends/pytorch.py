"""Runs a plan op by op, on the PyTorch functions that define the ops."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.backends.layer_caches import layer_caches, view_heads_as
from autodeploy.backends.plan_weights import PlanWeights, WeightReader
from autodeploy.backends.program import Limits, Observer, Program, coarsest, fill_in_sampled
from autodeploy.core.step_input import StepInput
from autodeploy.ops import hidden_states, sampling
from autodeploy.ops.attention import LatentCache
from autodeploy.ops.collective import COLLECTIVES, Communicator
from autodeploy.ops.constants import Constants
from autodeploy.ops.lora import Adapter, LoraWeights, lora_weight_slices
from autodeploy.ops.state import Batch, PagedCache
from autodeploy.ops.weight_slices import matrix_of
from autodeploy.plan import INPUTS, CacheSpec, LatentSpec, Node, Plan, map_nodes
from autodeploy.quantization.quantized_weight import QuantizedWeight

FREE_OPS = {*INPUTS, "columns", "to_rows", "from_rows", "hidden_input", "hidden_output"}  # They compute nothing.
_Result = TypeVar("_Result")


class _RunningBatch(Batch):
    """A batch during one run of a plan, with the results that `once_a_step` has computed from it.

    Its values stay the same only for that long.
    """

    __slots__ = ("results",)  # So `vars` gives only the fields, and `replace` starts afresh.

    def __init__(self, *args: Any, **fields: Any) -> None:
        super().__init__(*args, **fields)
        self.results: dict[Hashable, Any] = {}


def once_a_step(function: Callable[..., _Result], batch: Batch, *args: Hashable) -> _Result:
    """Returns `function(batch, *args)`. Within one run of a plan, all layers that ask for it share one result."""
    if not isinstance(batch, _RunningBatch):
        return function(batch, *args)
    results = batch.results
    if (function, args) not in results:
        results[function, args] = function(batch, *args)
    return cast(_Result, results[function, args])


def input_value(node: Node, batch: Batch, **held: Sequence[Any]) -> Any:
    """The value of one of a plan's input nodes.

    Args:
        node: A node whose op is in `INPUTS`.
        batch: The step.
        **held: The program's lists for "cache", "state" and "adapters" nodes.
    """
    if node.op in held:
        return held[node.op][node["index"]]
    if node.op == "batch":
        return batch
    if node.op == "token_types":
        num_missing = len(batch.token_ids) - len(batch.token_types)
        return torch.cat([batch.token_types, batch.token_ids.new_zeros(num_missing)]).view(-1, 1)
    return getattr(batch, node.op).view(-1, node.width)


def last_uses(nodes: list[Node]) -> dict[Node, list[Node]]:
    """For each node, the values that no later node reads, and that can be freed once it has run."""
    last = {source: node for node in nodes for source in node.inputs if not source.is_constant}
    ended = defaultdict(list)
    for source, node in last.items():
        ended[node].append(source)
    return ended


def count_pytorch_ops(nodes: list[Node]) -> Counter[str]:
    """Counts the ops among these nodes that compute something, for the report."""
    return Counter(node.op for node in nodes if node.op not in FREE_OPS and node.op not in COLLECTIVES)


def _is_whole_weight(node: Node) -> bool:
    return node.op == "weight" and not node["part"]


def _moved(value: Any, device: torch.device) -> Any:
    """A tensor, or a dataclass of tensors, on this device. What comes from the meta device is zeros."""
    if not isinstance(value, Tensor):
        tensors = {name: x for name, x in vars(value).items() if isinstance(x, Tensor)}
        if all(x.device == device for x in tensors.values()):
            return value
        return replace(value, **{name: _moved(x, device) for name, x in tensors.items()})
    if not value.is_meta:
        return value.to(device)
    return torch.zeros_like(value, device=device)


class PyTorchProgram(Program):
    """Runs a plan on the ops' PyTorch definitions. Kernels are tested against it, and `CudaProgram` extends it."""

    def __init__(
        self,
        plan: Plan,
        constants: Constants,
        limits: Limits,
        device: torch.device | str = "cpu",
        dtypes: Mapping[Node, torch.dtype] | None = None,
        communicator: Communicator | None = None,
    ) -> None:
        """Loads the weights, and allocates the KV cache and the recurrent states.

        Args:
            plan: The graph to run.
            constants: The source of its weights.
            limits: The sizes of a step and of the KV cache.
            device: Where it runs.
            dtypes: The constants that are held in another type than the plan's.
            communicator: Runs the collectives of a sharded plan.
        """
        self.device = torch.device(device)
        self.kernels = "pytorch"
        self.communicator = communicator
        self.precision = coarsest(limits.cache_dtype) if plan.caches else torch.float32
        self.nodes = plan.runtime_nodes()
        self.cache_specs = plan.compact_caches()
        self.last_used = last_uses(self.nodes)
        self.head = plan.head
        self._as_planned = self.nodes, self.last_used  # A subclass may compile the head together with other nodes.
        self.constants = self._load_constants(constants, dtypes or {})
        self._plan_weights = PlanWeights(plan, limits.max_seq_len)
        self._left_on_device = WeakValueDictionary[Node, Any]()  # In a sleep: the weights that another program shares.
        self._cache_limits = limits
        self._has_weights = True
        self._has_cache = True
        self.shared_weights = {x["name"]: held for x, held in self.constants.items() if _is_whole_weight(x)}
        self.hidden_states = torch.empty(limits.max_tokens, hidden_states.output_width(self.nodes), device=device)
        self.lora_slices = lora_weight_slices(plan)
        self.adapters: list[Any] = [{} for _ in self.lora_slices]
        self.weight_bytes = sum(tensor.nbytes for tensor in self.constants.values())
        self.pytorch_ops = count_pytorch_ops(self.nodes)
        self.layer_groups = limits.layer_groups
        self.caches = self.new_caches(limits)
        # One more slot is for the rows that pad a step.
        self.states = [torch.zeros(limits.num_state_slots + 1, *shape, device=device) for shape in plan.states]

    def _load_constants(self, constants: Constants, dtypes: Mapping[Node, torch.dtype]) -> dict[Node, Any]:
        """Puts each constant on the device. One that only matmuls and embeddings use may stay quantized."""
        uses = [(user, x) for user in self.nodes for x in user.inputs if x.is_constant]
        needed_in_floats = {x for user, x in uses if x is not matrix_of(user)}
        loaded: dict[Node, Any] = {}
        for node in dict.fromkeys(x for _, x in uses):
            if _is_whole_weight(node) and node["name"] in constants.packed and node not in needed_in_floats:
                loaded[node] = constants.packed[node["name"]]
                continue
            quantized = None if node in needed_in_floats else constants.quantized(node)
            if quantized:
                loaded[node] = self.hold(quantized)
            else:
                dtype = dtypes.get(node, node.dtype)
                loaded[node] = constants(node).to(self.device, dtype, copy=True).contiguous()
        return loaded

    def hold(self, matrix: QuantizedWeight) -> Any:
        """Converts a quantized matrix to the form that this program's ops take. The result must have `nbytes`."""
        return matrix.to(self.device)

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        for by_slot, slices in zip(self.adapters, self.lora_slices, strict=True):
            by_slot.pop(slot, None)
            change = adapter.for_slices(slices)
            if change:
                on_device = {name: x.to(self.device) for name, x in vars(change).items() if x is not None}
                by_slot[slot] = LoraWeights(**on_device)

    def write_weights(self, names: Collection[str], read: WeightReader) -> None:
        constants = self._plan_weights.constants(read)
        with self.active():
            for node in self._plan_weights.made_from(names):
                if isinstance(self.constants[node], Tensor):
                    self.constants[node].copy_(constants(node))
                else:
                    matrix = constants.quantized(node)
                    assert matrix, "A matrix that is held quantized is made of quantized weights."
                    self._replace_quantized(node, self.hold(matrix))
            self.fence()()

    def _replace_quantized(self, node: Node, matrix: Any) -> None:
        self.constants[node] = matrix

    def sleep(self, keeps_weights: bool) -> None:
        self._free_cache()
        self.shared_weights = {}
        for node in self._plan_weights.names:
            if self._has_weights:
                self._left_on_device[node] = self.constants[node]
            self.constants[node] = _moved(self.constants[node], torch.device("cpu" if keeps_weights else "meta"))
        self._has_weights = False

    def _free_cache(self) -> None:
        self._has_cache = False
        self.caches = []
        self.states = [state.to("meta") for state in self.states]

    def wake_up(self, with_cache: bool) -> None:
        for node in self._plan_weights.names:
            self.constants[node] = _moved(self._left_on_device.get(node, self.constants[node]), self.device)
        self._left_on_device.clear()
        self._has_weights = True
        if with_cache and not self._has_cache:
            self._free_cache()  # An earlier attempt may have left some of it.
            self.states = [_moved(state, self.device) for state in self.states]
            self._allocate_cache_again()
            self._has_cache = True

    def _allocate_cache_again(self) -> None:
        self.caches = self.new_caches(self._cache_limits)

    def new_caches(self, limits: Limits) -> list[PagedCache]:
        """Allocates a KV cache for each layer."""
        return layer_caches(self._new_caches, view_heads_as, self.cache_specs, limits)

    def _new_caches(self, specs: list[CacheSpec], limits: Limits) -> list[PagedCache]:
        return [self._new_cache(spec, limits) for spec in specs]

    def _new_cache(self, spec: CacheSpec, limits: Limits) -> PagedCache:
        shape = (limits.num_blocks, spec.heads, limits.block_size)
        keys = torch.empty(*shape, spec.key_dim, dtype=limits.cache_dtype, device=self.device)
        scales = []
        if limits.cache_dtype == torch.int8:
            scales = list(torch.empty(2, *shape, device=self.device))
        if isinstance(spec, LatentSpec):
            return LatentCache(keys, keys[..., : spec.value_dim], *scales)
        return PagedCache(keys, keys.new_empty(*shape, spec.value_dim), *scales)

    def forward(
        self, step: StepInput, sampled: Tensor | None = None, *, exact: bool = False, observer: Observer | None = None
    ) -> Tensor:
        batch = self._upload_step(step)
        if sampled is not None:
            batch.token_ids = fill_in_sampled(batch.token_ids, sampled)
        return self.run(batch, self.run_op, step.wants_hidden, observer)[: len(step.logit_rows)].float()

    def _upload_step(self, step: StepInput) -> Batch:
        return Batch.of(self.layer_groups.spread(step) if self.layer_groups else step, self.device)

    def run(
        self,
        batch: Batch,
        run_op: Callable[[Node, dict[str, Any]], Tensor],
        to_hidden: bool = False,
        observer: Observer | None = None,
    ) -> Tensor:
        """Runs the nodes in order.

        Args:
            batch: The step, on the device.
            run_op: Computes one node from its arguments.
            to_hidden: Stops before the output head, and returns its input in place of the logits.
            observer: Is called after each op.
        """
        if not len(batch.logit_rows):  # Some ops cannot take an empty tensor, so the first row goes on.
            batch = replace(batch, logit_rows=batch.query_starts[:1])
        batch = _RunningBatch(**vars(batch))
        values: dict[Node, Any] = dict(self.constants)
        nodes, last_used = self._as_planned if to_hidden else (self.nodes, self.last_used)
        for node in nodes:
            if to_hidden and node is self.head:
                return values[node["x"]]
            if node.op in INPUTS:
                values[node] = input_value(node, batch, cache=self.caches, state=self.states, adapters=self.adapters)
            else:
                args = map_nodes(node.args, values.__getitem__)
                if self.layer_groups and "cache" in args:
                    args["batch"] = once_a_step(Batch.of_group, batch, args["cache"].group)
                values[node] = run_op(node, args)
                if node.op == "hidden_output":
                    self.hidden_states[: len(args["x"]), node["start"] : node["start"] + node.width] = args["x"]
                if observer:
                    observer(node, args.__getitem__)
            for ended in last_used.get(node, ()):
                del values[ended]
        return values[self.nodes[-1]]

    def run_op(self, node: Node, args: dict[str, Any]) -> Tensor:
        """Computes one node. A subclass overrides this to run kernels."""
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

        self.run(self._upload_step(step), timed)
        return {op: elapsed for op, elapsed in seconds.items() if op not in FREE_OPS}
