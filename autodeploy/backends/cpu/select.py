"""Chooses the set of kernels. A tuned set must first agree with the baseline on this very CPU."""

import logging
import os
from functools import cache

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Library, usable_libraries
from autodeploy.backends.cpu.program import CpuProgram
from autodeploy.backends.program import Limits
from autodeploy.core.step_input import StepInput
from autodeploy.errors import OptionError
from autodeploy.ops.constants import Constants
from autodeploy.plan import TOKENS, CacheSpec, Node, Plan, rows
from autodeploy.quantization.quantize import quantized

logger = logging.getLogger(__name__)

VARIABLE = "AUTODEPLOY_CPU_KERNELS"


def select_library() -> Library | None:
    """The widest set that works here, or the one that the environment names."""
    libraries = usable_libraries()
    wanted = os.environ.get(VARIABLE)
    if wanted and wanted not in libraries:
        raise OptionError(f"{VARIABLE}={wanted!r} cannot run here. Usable: {', '.join(libraries) or 'none'}.")
    for name in [wanted, "baseline"] if wanted else libraries:
        if agrees(libraries[name], libraries["baseline"]):
            if not libraries[name].c.ad_has_threads():
                logger.warning("The kernels run on one thread. Reinstall with CC set to a compiler that has OpenMP.")
            return libraries[name]
        logger.warning("The %s kernels disagree with the baseline on this CPU, and are not used.", name)
    logger.warning("The C kernels are missing, so the slower PyTorch ops run. Install a C compiler, then reinstall.")
    return None


@cache
def agrees(library: Library, baseline: Library) -> bool:
    return library is baseline or all(
        torch.allclose(_run_layer(library, cache_dtype), _run_layer(baseline, cache_dtype), rtol=5e-3, atol=5e-3)
        for cache_dtype in (torch.float16, torch.int16)
    )


def _run_layer(library: Library, cache_dtype: torch.dtype) -> Tensor:
    """A small layer with every type of weight and ragged sizes, for each height of tile, and then the sampler."""
    generator = torch.Generator().manual_seed(0)
    tensors = dict[str, Tensor]()

    def constant(*shape: int, dtype: torch.dtype = torch.float32) -> Node:
        tensors[name := str(len(tensors))] = (torch.randn(shape, generator=generator) / 6).to(dtype)
        return Node("tensor", shape, name=name)

    table = constant(150, 40, dtype=torch.bfloat16)
    state = {"cache": Node("cache", (), index=0), "batch": Node("batch", ())}
    token_ids = Node("token_ids", (TOKENS, 1))
    minus_one = Node("aten.full.default", (1,), size=[1], fill_value=-1.0)
    x = rows("embedding", 40, table=table, ids=token_ids)
    x = rows("norm", 40, x=x, group=40, eps=1e-5, centered=True)
    key = rows("linear", 20, x=x, weight=constant(20, 40, dtype=torch.float16), activation="gelu")
    query = rows("write_cache", 40, query=x, key=key, value=key, cos=key, sin=key, interleaved=False, **state)
    x = rows("paged_attention", 40, query=query, scale=0.2, softcap=5.0, **state)
    x = rows("gated_linear", 60, x=x, weight=constant(120, 40), bias=constant(120), activation="silu")
    x = rows("linear", 40, x=x, weight=constant(40, 60, dtype=torch.bfloat16))  # It is deep enough to be packed.
    choice = rows(
        "route",
        4,
        logits=rows("embedding", 3, table=constant(150, 3), ids=token_ids),
        count=2,
        scoring="softmax",
        normalised=True,
    )
    ids, weights = (rows("columns", 2, x=choice, start=start, stop=start + 2) for start in (2, 0))
    x = rows("mix", 40, x=rows("expert_linear", 80, x=x, weight=constant(3, 40, 40), ids=ids), weights=weights)
    decay = rows("add", 2, x=weights, y=minus_one)
    x = rows(
        "scan", 40, query=key, key=key, value=x, decay=decay, state=Node("state", (), index=0), batch=state["batch"]
    )
    coded = {kind: quantized(tensors[constant(40, 40)["name"]], kind) for kind in ("int4", "int8")}
    for kind in coded:
        x = rows("linear", 40, x=x, weight=Node("weight", (40, 40), name=kind))
    x = rows("select_rows", 40, x=x, batch=state["batch"])
    plan = Plan(rows("linear", 150, x=x, weight=table), tensors, [CacheSpec(1, 20, 20)], states=[(2, 20, 20)])
    constants = Constants(tensors, coded.__getitem__, kinds={kind: kind for kind in coded})
    program = CpuProgram(plan, constants, Limits(16, 1, 16, 128, 4, 32, cache_dtype), library, use_int16=True)
    results = []
    start = 0
    for count in range(1, 15):
        step = StepInput(32)
        step.add(range(start, start + count), start, [2, 0, 3, 1], count)
        results.append(program.forward(step).flatten().clone())
        start += count
    settings = torch.tensor([[0, 0, 1, 0, 0], [0.8, 9, 0.9, 0.01, 0.5]])
    return torch.cat([*results, program.sample(torch.randn(2, 150, generator=generator), settings)])
