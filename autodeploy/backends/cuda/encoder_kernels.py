"""Runs the parts of a vision encoder on the kernels of a GPU. They run eagerly, since images differ in size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.registry import candidates
from autodeploy.backends.encoder_kernels import BLOCK_SIZE, EncoderKernels, RunRows, layer_nodes
from autodeploy.backends.program import coarsest
from autodeploy.core.step_input import StepInput
from autodeploy.ops.constants import Constants
from autodeploy.ops.state import Batch, PagedCache
from autodeploy.plan import CacheSpec, Node, Plan, map_nodes

_MAX_ROWS = 16384
_CHUNK_FLOPS = 2e12  # A few milliseconds.


class CudaEncoderKernels(EncoderKernels):
    """Runs each op with its tuned launcher.

    Args:
        gpu: The device.
        dtype: The type of the weights and the activations.
    """

    def __init__(self, gpu: Gpu, dtype: torch.dtype) -> None:
        super().__init__(_MAX_ROWS, _CHUNK_FLOPS)
        self.precision = coarsest(dtype, torch.float16 if gpu.uses_tf32() else torch.float32)
        self.weight_bytes = 0
        self._gpu = gpu
        self._dtype = dtype
        launchers = candidates(gpu, dtype, triton_attention=True, max_seq_len=0)
        self._functions: dict[str, Callable[..., Tensor]] = ops.OPS | {op: each[0] for op, each in launchers.items()}

    def _load(self, plan: Plan, constants: Constants) -> RunRows:
        source, nodes = layer_nodes(plan)
        weights: dict[Node, Tensor] = {}
        for node in nodes:
            is_matmul = node.op in ("linear", "gated_linear")  # The weights of norms stay float32.
            for x in node.inputs:
                if x.is_constant:
                    dtype = self._dtype if is_matmul else x.dtype
                    weights[x] = constants(x).to(self._gpu.device, dtype, copy=True).contiguous()
        self.weight_bytes += sum(weight.nbytes for weight in weights.values())

        def run(x: Tensor) -> Tensor:
            values = weights | {source: x.to(self._dtype).contiguous()}
            for node in nodes:
                values[node] = self._run(node.op, **map_nodes(node.args, values.__getitem__))
            return values[plan.output]

        return run

    def _cache(self, spec: CacheSpec, num_blocks: int) -> PagedCache:
        shape = (num_blocks, spec.heads, BLOCK_SIZE)
        keys = torch.empty(*shape, spec.key_dim, dtype=self._dtype, device=self._gpu.device)
        return PagedCache(keys, keys.new_empty(*shape, spec.value_dim))

    def _write_cache(self, key: Tensor, value: Tensor, cache: PagedCache, step: StepInput) -> None:
        key = key.to(self._dtype).contiguous()
        value = value.to(self._dtype).contiguous()
        # The op also passes queries on, for which the keys stand in.
        self._run("write_cache", query=key, key=key, value=value, cache=cache, batch=Batch.of(step, key.device))

    def _paged_attention(self, query: Tensor, cache: PagedCache, step: StepInput, scale: float) -> Tensor:
        query = query.to(self._dtype).contiguous()
        return self._run("paged_attention", query=query, cache=cache, batch=Batch.of(step, query.device), scale=scale)

    def _run(self, op: str, **args: Any) -> Tensor:
        with self._gpu.active():
            return self._functions[op](**args).to(self._dtype)

    def _wait(self) -> None:
        with self._gpu.active():
            self._gpu.fence()()
