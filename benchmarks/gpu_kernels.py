"""Times the kernels that are not a dense model's in floats, at the sizes of real models. Prints one JSON line.

usage: gpu_kernels.py {real,tiny}

Each figure is microseconds in bfloat16, for a step of so many sequences times so many tokens. Each sequence has 4,096
tokens of context. "tiny" tries this script under Triton's interpreter.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from triton.testing import do_bench

from autodeploy.backends.cuda import attention, experts, products, recurrent
from autodeploy.backends.cuda.adapters import AdapterTables
from autodeploy.backends.cuda.coded import Packed
from autodeploy.backends.program import Limits
from autodeploy.coded import Coded, Kind
from autodeploy.ops.cuts import Cut
from autodeploy.ops.low_rank import Adapter, LowRank
from autodeploy.ops.state import Batch, PagedCache
from autodeploy.step import StepInput

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PAGE_SIZE = 32
ADAPTERS = 4


@cache
def packed(kind: Kind, *shape: int) -> Packed:
    groups = torch.arange(shape[-1]) // 128
    scales = torch.full((*shape[:-1], int(groups[-1]) + 1), 0.01, dtype=torch.float16)
    return Packed.of(Coded(kind, torch.randint(8, shape, dtype=torch.int8), scales, groups), DEVICE)


def adapter_tables(outputs: int, inputs: int) -> AdapterTables:
    """For one product, each of rank 16."""
    cuts = [[Cut("weight", (torch.arange(outputs), torch.arange(inputs)), False)]]
    limits = Limits(8192, 1, 1, 1, 1, PAGE_SIZE, torch.bfloat16, max_adapters=ADAPTERS)
    tables = AdapterTables(cuts, limits, DEVICE, torch.bfloat16)
    for slot in range(1, ADAPTERS + 1):
        tables.set(slot, Adapter(b"", {"weight": LowRank(torch.randn(16, inputs), torch.randn(outputs, 16))}))
    return tables


def launches(sequences: int, count: int, context: int, size: Callable[[int], int]) -> dict[str, Callable[[], Tensor]]:
    step, pages = StepInput(PAGE_SIZE), context // PAGE_SIZE
    for index in range(sequences):
        step.add(
            [0] * count,
            context - count,
            range(index * pages, (index + 1) * pages),
            1,
            state_slot=index,
            adapter_slot=1 + index % ADAPTERS,
        )
    batch = Batch.of(step, DEVICE)

    def values(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=DEVICE).uniform_(-0.1, 0)

    rows, wide = partial(values, sequences * count), partial(values, dtype=torch.float32)

    def scan(heads: int, key_heads: int, key_dim: int, value_dim: int, **more: Tensor) -> Callable[[], Tensor]:
        keys, decay = rows(key_heads * key_dim), rows(heads * value_dim if "rates" in more else heads)
        state = wide(sequences, heads, key_dim, value_dim)
        return partial(recurrent.scan, keys, keys, rows(heads * value_dim), decay, state, batch, **more)

    route = partial(experts.route, wide(sequences * count, max(8, size(128))), 8, "softmax", True)
    weight = values(max(8, size(128)), 2 * size(768), size(2048))
    latent = PagedCache(*(values(sequences * pages, 1, PAGE_SIZE, size(dim)) for dim in (576, 512)))
    shape, pool = (2 * size(14336), size(4096)), (sequences * pages, size(8), PAGE_SIZE)
    mlp = partial(products.linear, rows(shape[1]), activation="silu", gated=True)
    matrix, tables, head = values(*shape), adapter_tables(*shape), max(16, size(128))
    attend = partial(
        attention.paged_attention, rows(4 * size(8) * head), batch=batch, scale=0.1, multiprocessors=size(132)
    )
    codes = torch.randint(127, (2, *pool, head), dtype=torch.int8, device=DEVICE)
    return {
        "Llama-8B gate and up": partial(mlp, matrix),
        **{f"Llama-8B gate and up in {kind}": partial(mlp, packed(kind, *shape)) for kind in ("int4", "int8", "fp8")},
        "Llama-8B gate and up with adapters": lambda: mlp(matrix, adapters=tables.tables[0], batch=batch),
        "Llama-8B attention": partial(attend, PagedCache(*values(2, *pool, head))),
        "Llama-8B attention in int8": partial(attend, PagedCache(*codes, *wide(2, *pool))),
        "Qwen3-30B gate and up in int4": partial(
            experts.expert_linear,
            rows(size(2048)),
            packed("int4", *weight.shape),
            None,
            route()[:, 8:],
            "silu",
            gated=True,
        ),
        "Qwen3-30B route": route,
        "Qwen3-30B gate and up": partial(
            experts.expert_linear, rows(size(2048)), weight, None, route()[:, 8:], "silu", gated=True
        ),
        "DeepSeek-V3 attention": partial(
            attention.paged_attention, rows(size(128) * size(576)), latent, batch, 0.1, multiprocessors=size(132)
        ),
        "convolution": partial(
            recurrent.causal_conv, rows(size(8192)), wide(4, size(8192)), wide(sequences, 3, size(8192)), batch
        ),
        "Mamba scan": scan(1, 1, 16, size(5120), rates=-wide(1, 16, size(5120))),
        "Mamba-2 scan": scan(size(80), 1, size(128), size(64)),
        "delta rule": scan(size(32), size(16), size(128), size(128), beta=-rows(size(32))),
    }


def microseconds(launch: Callable[[], Tensor]) -> float:
    if DEVICE.type == "cuda":
        return float(1000 * do_bench(launch, return_mode="median"))
    start = time.perf_counter()
    launch()
    return 1e6 * (time.perf_counter() - start)


if __name__ == "__main__":
    if sys.argv[1:] not in (["real"], ["tiny"]):
        sys.exit(__doc__)
    steps, context, divisor = ([(1, 1), (64, 1), (1, 4096)], 4096, 1) if sys.argv[1] == "real" else ([(2, 2)], 32, 64)
    figures = {
        f"{name}, {sequences} x {count}": microseconds(launch)
        for sequences, count in steps
        for name, launch in launches(sequences, count, context, lambda size: max(1, size // divisor)).items()
    }
    print(json.dumps(figures))
