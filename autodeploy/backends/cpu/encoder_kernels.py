"""Runs the parts of a vision encoder on the C kernels. All its layers share one set of buffers."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Fields, Library, ffi
from autodeploy.backends.cpu.lora import LoraTables
from autodeploy.backends.cpu.lowering import Lowering
from autodeploy.backends.cpu.memory import Arena, allocate_caches
from autodeploy.backends.cpu.operands import check_operands
from autodeploy.backends.cpu.weights import CpuWeights
from autodeploy.backends.encoder_kernels import BLOCK_SIZE, EncoderKernels, RunRows, layer_nodes
from autodeploy.backends.program import Limits
from autodeploy.core.step_input import StepInput
from autodeploy.errors import DeploymentError
from autodeploy.ops.constants import Constants
from autodeploy.ops.state import INDEX_FIELDS, PagedCache
from autodeploy.plan import CacheSpec, Node, Plan, rows

_MAX_ROWS = 1024
_CHUNK_FLOPS_PER_THREAD = 7e8  # A few milliseconds.
_BATCH_ARRAYS = set(INDEX_FIELDS) & dict(ffi.typeof("Batch").fields).keys()


class CpuEncoderKernels(EncoderKernels):
    """Lowers each layer to a list of instructions, as `CpuProgram` does with a whole model.

    Args:
        library: The build of the kernels.
        threads: How many threads they use.
        use_int16: Multiplies bfloat16 matrices, and keys and values, as int16.
    """

    def __init__(self, library: Library, threads: int, use_int16: bool) -> None:
        super().__init__(_MAX_ROWS, _CHUNK_FLOPS_PER_THREAD * threads)
        self.precision = torch.float16 if use_int16 else torch.float32
        self.weight_bytes = 0
        self._library = library
        self._use_int16 = use_int16
        self._limits = Limits(
            max_tokens=_MAX_ROWS,
            max_sequences=1,
            max_logit_rows=0,
            max_seq_len=0,
            num_blocks=0,
            block_size=BLOCK_SIZE,
            cache_dtype=torch.float32,
            threads=threads,
        )
        self._arena = Arena()
        self._weight_arena = Arena()
        self._buffers: dict[tuple[int, int], Tensor] = {}  # By width, and by their number among those of that width.
        self._caches: dict[CacheSpec, PagedCache] = {}
        self._no_weights = CpuWeights(library, Constants({}), use_int16)
        own = self._arena.take((threads, library.c.OWN_FLOATS))
        fields = {"own": library.pointer(own), "own_floats": library.c.OWN_FLOATS, "threads": threads}
        self._workspace = ffi.new("Workspace *", fields)

    def _load(self, plan: Plan, constants: Constants) -> RunRows:
        source, nodes = layer_nodes(plan)
        check_operands(nodes, plan, constants)
        buffers = self._assign_buffers([source, *nodes])
        weights = CpuWeights(self._library, constants, self._use_int16)
        weights.arena = self._weight_arena
        lowering = self._lowering(plan, weights, buffers, [])
        fields = [lowering.lower(node, on_logit_rows=False) for node in nodes if node.op != "columns"]
        instructions = ffi.new("Instruction[]", fields)
        self._reserve_scratch(lowering.scratch_per_token * self.max_rows)
        self.weight_bytes = self._weight_arena.used

        def run(x: Tensor) -> Tensor:
            buffers[source][: len(x)] = x
            self._replay(instructions, {"num_tokens": len(x)})
            return buffers[plan.output][: len(x)]

        return run

    def _assign_buffers(self, nodes: list[Node]) -> dict[Node, Tensor]:
        buffers: dict[Node, Tensor] = {}
        num_taken = Counter[int]()
        for node in nodes:
            if node.op == "columns":
                buffers[node] = buffers[node["x"]][:, node["start"] : node["stop"]]
                continue
            key = (node.width, num_taken[node.width])
            num_taken[node.width] += 1
            if key not in self._buffers:
                self._buffers[key] = self._arena.take((self.max_rows, node.width))
            buffers[node] = self._buffers[key]
        return buffers

    def _reserve_scratch(self, num_floats: int) -> None:
        if num_floats > self._workspace.shared_floats:
            self._workspace.shared = self._library.pointer(self._arena.take((num_floats,)))
            self._workspace.shared_floats = num_floats

    def _cache(self, spec: CacheSpec, num_blocks: int) -> PagedCache:
        if max(spec.key_dim, spec.value_dim) > self._library.c.MAX_HEAD_DIM:
            raise DeploymentError(f"its attention has heads of more than {self._library.c.MAX_HEAD_DIM} values")
        if spec not in self._caches or len(self._caches[spec].keys) < num_blocks:
            dtype = torch.int16 if self._use_int16 and spec.key_dim % 2 == 0 else torch.float32
            limits = replace(self._limits, num_blocks=num_blocks, cache_dtype=dtype)
            (self._caches[spec],) = allocate_caches(Arena(), [spec], limits)
        return self._caches[spec]

    def _write_cache(self, key: Tensor, value: Tensor, cache: PagedCache, step: StepInput) -> None:
        # The op also passes queries on, for which the keys stand in.
        self._run_cache_op("write_cache", key.shape[1], {"query": key, "key": key, "value": value}, cache, step)

    def _paged_attention(self, query: Tensor, cache: PagedCache, step: StepInput, scale: float) -> Tensor:
        width = query.shape[1] // cache.keys.shape[3] * cache.values.shape[3]
        return self._run_cache_op("paged_attention", width, {"query": query}, cache, step, scale=scale)

    def _run_cache_op(
        self, op: str, width: int, operands: dict[str, Tensor], cache: PagedCache, step: StepInput, **options: float
    ) -> Tensor:
        """Lowers one op, which reads its operands where they are, and runs it."""
        inputs = {name: rows("embedding", x.shape[1], ids=Node("token_ids", ())) for name, x in operands.items()}
        node = rows(op, width, **inputs, cache=Node("cache", (), index=0), **options)
        buffers = self._assign_buffers([node])
        for name, x in operands.items():
            buffers[inputs[name]] = x.float() if x.stride(1) == 1 else x.float().contiguous()
        fields = self._lowering(Plan(node), self._no_weights, buffers, [cache]).lower(node, on_logit_rows=False)
        batch = {name: ffi.from_buffer("int32_t[]", getattr(step, name)) for name in _BATCH_ARRAYS}
        batch |= {"num_tokens": len(step.token_ids), "num_sequences": 1, "num_horizons": len(step.horizons)}
        self._replay(ffi.new("Instruction[]", [fields]), batch)
        return buffers[node][: len(step.token_ids)]

    def _lowering(
        self, plan: Plan, weights: CpuWeights, buffers: dict[Node, Tensor], caches: list[PagedCache]
    ) -> Lowering:
        lora = LoraTables(plan, self._limits, self._library, self._use_int16)
        return Lowering(self._library, [], weights, buffers, caches, [], lora, None)

    def _replay(self, instructions: Any, batch: Fields) -> None:
        self._library.replay(instructions, ffi.new("Batch *", batch), self._workspace)
