"""Times every launcher of the main ops, tuned and plain, at the sizes of real models. Prints a line of JSON for each.

usage: gpu_kernels.py {real,tiny}

The figures are microseconds in bfloat16 for each of an op's launchers, the tuned one first, replayed from a CUDA graph
with a cold L2 cache. A step has so many sequences times so many tokens, and each sequence has 4,096 tokens of context.
"tiny" tries this script with no GPU, under TRITON_INTERPRET=1.
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton.testing import do_bench

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.kernels.lora import LoraTables
from autodeploy.backends.cuda.kernels.quantized import GpuQuantizedWeight
from autodeploy.backends.cuda.registry import candidates
from autodeploy.backends.program import Limits
from autodeploy.backends.pytorch import _RunningBatch
from autodeploy.core.step_input import StepInput
from autodeploy.errors import describe
from autodeploy.ops.attention import LatentCache
from autodeploy.ops.lora import Adapter, LoraWeights
from autodeploy.ops.state import PagedCache
from autodeploy.ops.weight_slices import WeightSlice
from autodeploy.quantization.quantized_weight import Kind, QuantizedWeight

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
KV_BLOCK_SIZE = 32
ADAPTERS = 4
Call = tuple[str, dict[str, Any]]  # An op, and its operands.


@cache
def packed(kind: Kind, *shape: int) -> GpuQuantizedWeight:
    """FP8 has a scale for each output, and integers one for each 128 inputs."""
    groups = torch.arange(shape[-1]) // (shape[-1] if kind == "fp8" else 128)
    scales = torch.full((*shape[:-1], int(groups[-1]) + 1), 0.01, dtype=torch.float16)
    return GpuQuantizedWeight.pack(
        QuantizedWeight(kind, torch.randint(8, shape, dtype=torch.int8), scales, groups), DEVICE
    )


def lora_tables(outputs: int, inputs: int) -> LoraTables:
    """The LoRA tables of one matmul, with adapters of rank 16."""
    slices = [[WeightSlice("weight", (torch.arange(outputs), torch.arange(inputs)), False)]]
    limits = Limits(8192, 1, 1, 1, 1, KV_BLOCK_SIZE, torch.bfloat16, max_adapters=ADAPTERS)
    tables = LoraTables(slices, limits, DEVICE, torch.bfloat16)
    for slot in range(1, ADAPTERS + 1):
        tables.set(slot, Adapter(b"", {"weight": LoraWeights(torch.randn(16, inputs), torch.randn(outputs, 16))}))
    return tables


def values(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=DEVICE).uniform_(-0.1, 0)


wide = partial(values, dtype=torch.float32)


class Calls:
    """The operands of one step. Each dimension of a real model is divided by `divisor`."""

    def __init__(self, sequences: int, count: int, context: int, divisor: int) -> None:
        step = StepInput(KV_BLOCK_SIZE)
        blocks_per_sequence = context // KV_BLOCK_SIZE
        for index in range(sequences):
            block_table = range(index * blocks_per_sequence, (index + 1) * blocks_per_sequence)
            step.add([0] * count, context - count, block_table, 1, state_slot=index, adapter_slot=1 + index % ADAPTERS)
        # It keeps what the layers of a step share, such as attention's list of work, out of the times.
        self.batch = _RunningBatch.of(step, DEVICE)
        self.rows = partial(values, sequences * count)
        self.sequences = sequences
        self.num_blocks = sequences * blocks_per_sequence
        self.divisor = divisor

    def size(self, real: int, least: int = 1) -> int:
        return max(least, real // self.divisor)

    def matmuls(self) -> Iterator[tuple[str, Call]]:
        hidden = self.size(4096)
        inner = self.size(14336)
        layers = {"gate and up": ("gated_linear", (2 * inner, hidden)), "down": ("linear", (hidden, inner))}
        for name, (op, shape) in layers.items():
            operands = {"x": self.rows(shape[1]), "activation": "silu" if op == "gated_linear" else None}
            floats = operands | {"weight": values(*shape)}
            yield f"Llama-8B {name}", (op, floats)
            for kind in ("fp8", "int8", "int4", "int4_nl"):
                yield f"Llama-8B {name} in {kind}", (op, operands | {"weight": packed(kind, *shape)})
            tables = lora_tables(*shape)  # It holds the adapters' memory.
            yield f"Llama-8B {name} with adapters", (op, floats | {"adapters": tables.tables[0], "batch": self.batch})

    def attentions(self) -> Iterator[tuple[str, Call]]:
        def call(heads: int, cache: PagedCache) -> Call:
            query = self.rows(heads * cache.keys.shape[3])
            return "paged_attention", {"query": query, "cache": cache, "batch": self.batch, "scale": 0.1}

        kv_heads = self.size(8)
        pool = (self.num_blocks, kv_heads, KV_BLOCK_SIZE)
        dim = self.size(128, 16)
        yield "Llama-8B attention", call(4 * kv_heads, PagedCache(*values(2, *pool, dim)))
        codes = torch.randint(127, (2, *pool, dim), dtype=torch.int8, device=DEVICE)
        yield "Llama-8B attention in int8", call(4 * kv_heads, PagedCache(*codes, *wide(2, *pool)))
        yield "Gemma-9B attention", call(2 * kv_heads, PagedCache(*values(2, *pool, 2 * dim)))
        latent = values(self.num_blocks, 1, KV_BLOCK_SIZE, 4 * dim + dim // 2)
        yield "DeepSeek-V3 attention", call(self.size(128), LatentCache(latent, latent[..., : 4 * dim]))

    def experts(self) -> Iterator[tuple[str, Call]]:
        shape = (self.size(128, 8), 2 * self.size(768), self.size(2048))
        x = self.rows(self.size(2048))
        logits = wide(len(x), shape[0])
        yield "Qwen3-30B route", ("route", {"logits": logits, "count": 8, "scoring": "softmax", "normalised": True})
        operands = {"x": x, "bias": None, "ids": logits.topk(8).indices.float(), "activation": "silu", "gated": True}
        yield "Qwen3-30B gate and up", ("expert_linear", operands | {"weight": values(*shape)})
        for kind in ("fp8", "int4", "int4_nl"):
            yield f"Qwen3-30B gate and up in {kind}", ("expert_linear", operands | {"weight": packed(kind, *shape)})

    def recurrences(self) -> Iterator[tuple[str, Call]]:
        def scan(heads: int, key_heads: int, key_dim: int, value_dim: int, **more: Tensor) -> Call:
            keys = rows(key_heads * key_dim)
            decay = rows(heads * value_dim if "rates" in more else heads)
            state = {"state": wide(self.sequences, heads, key_dim, value_dim), "batch": self.batch}
            return "scan", {"query": keys, "key": keys, "value": rows(heads * value_dim), "decay": decay} | state | more

        rows = self.rows
        size = self.size
        width = self.size(8192)
        state = {"state": wide(self.sequences, 3, width), "batch": self.batch}
        yield "convolution", ("causal_conv", {"x": rows(width), "weight": wide(4, width)} | state)
        yield "Mamba scan", scan(1, 1, 16, size(5120), rates=-wide(1, 16, size(5120)))
        yield "Mamba-2 scan", scan(size(80), 1, size(128), size(64))
        yield "delta rule", scan(size(32), size(16), size(128), size(128), beta=-rows(size(32)))


def microseconds(launch: Callable[[], Tensor]) -> float:
    start = time.perf_counter()
    launch()  # It compiles.
    if DEVICE.type != "cuda":
        return 1e6 * (time.perf_counter() - start)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    return float(1000 * do_bench(graph.replay, return_mode="median"))


def stand_in() -> Gpu:
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.support.gpu import strict_interpreter
    from tests.support.gpu.fake_gpu import StandInGpu
    from tests.support.gpu.scaled_mm import scaled_mm

    strict_interpreter.install()
    torch._scaled_mm = scaled_mm
    return StandInGpu()


def main(is_real: bool) -> None:
    if is_real:
        steps = [(1, 1), (64, 1), (1, 4096)]
        context = 4096
        divisor = 1
    else:
        steps = [(2, 2)]
        context = 32
        divisor = 64
    gpu = Gpu("cuda") if DEVICE.type == "cuda" else stand_in()
    failures = {}
    for sequences, count in steps:
        calls = Calls(sequences, count, context, divisor)
        for name, (op, operands) in chain(calls.matmuls(), calls.attentions(), calls.experts(), calls.recurrences()):
            name = f"{name}, {sequences} x {count}"
            matrices = [x for x in operands.values() if isinstance(x, GpuQuantizedWeight)]
            try:
                launchers = candidates(gpu, torch.bfloat16, True, 0, matrices)[op]
                figures: Any = {name: [round(microseconds(partial(x, **operands)), 1) for x in launchers]}
            except Exception as error:  # The other kernels are still worth timing.
                failures[name] = describe(error)
                figures = {"failures": failures}
            print(json.dumps(figures), flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    if sys.argv[1:] != ["tiny"] and (sys.argv[1:] != ["real"] or DEVICE.type != "cuda"):
        sys.exit(__doc__)
    main(sys.argv[1] == "real")
