"""Chooses the build of the kernels. A tuned build must first pass a self-test against the baseline on this very CPU."""

import logging
import os
from functools import cache

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import KERNELS_VARIABLE, Library, usable_libraries
from autodeploy.backends.cpu.program import CpuProgram
from autodeploy.backends.program import Limits
from autodeploy.core.sampling_settings import Settings
from autodeploy.core.step_input import StepInput
from autodeploy.errors import OptionError
from autodeploy.ops.constants import Constants
from autodeploy.plan import TOKENS, CacheSpec, Node, Plan, rows
from autodeploy.quantization.quantize import quantized
from autodeploy.quantization.quantized_weight import Kind, QuantizedWeight

logger = logging.getLogger(__name__)


def select_library() -> Library | None:
    """The widest build that works here, or the one that AUTODEPLOY_CPU_KERNELS names. None if there is no build.

    Raises:
        OptionError: The variable names a build that cannot run here.
    """
    libraries = usable_libraries()
    wanted = os.environ.get(KERNELS_VARIABLE)
    if wanted and wanted not in libraries:
        usable = ", ".join(libraries) or "none"
        raise OptionError(f"{KERNELS_VARIABLE}={wanted!r} cannot run here. Usable: {usable}.")
    candidates = [wanted, "baseline"] if wanted else list(libraries)
    for name in candidates:
        if agrees(libraries[name], libraries["baseline"]):
            if not libraries[name].c.ad_has_threads():
                logger.warning("The kernels run on one thread. Reinstall with CC set to a compiler that has OpenMP.")
            return libraries[name]
        logger.warning("The %s kernels disagree with the baseline on this CPU, and are not used.", name)
    logger.warning(
        "The C kernels are missing or do not load, so the slower PyTorch ops run. Install a C compiler, then reinstall."
        " The kernels of a wheel need only the library libgomp."
    )
    return None


@cache
def agrees(library: Library, baseline: Library) -> bool:
    """The self-test: whether a build gives the baseline's results on a small model."""
    if library is baseline:
        return True
    for cache_dtype in (torch.float16, torch.int16):
        found = _run_test_model(library, cache_dtype)
        expected = _run_test_model(baseline, cache_dtype)
        if not torch.allclose(found, expected, rtol=5e-3, atol=5e-3):
            return False
    return True


def _run_test_model(library: Library, cache_dtype: torch.dtype) -> Tensor:
    """Runs the test model for each height of tile, and then the sampler. Returns all results in one vector."""
    generator = torch.Generator().manual_seed(0)
    plan, constants = _test_model(generator)
    limits = Limits(
        max_tokens=16,
        max_sequences=1,
        max_logit_rows=16,
        max_seq_len=128,
        num_blocks=4,
        block_size=32,
        cache_dtype=cache_dtype,
    )
    program = CpuProgram(plan, constants, limits, library, use_int16=True)
    results = []
    start = 0
    for count in range(1, 15):
        step = StepInput(32)
        step.add(range(start, start + count), start, [2, 0, 3, 1], count)
        results.append(program.forward(step).flatten().clone())
        start += count
    settings = torch.tensor([Settings(), Settings(temperature=0.8, top_k=9, top_p=0.9, min_p=0.01, uniform=0.5)])
    results.append(program.sample(torch.randn(2, 150, generator=generator), settings))
    return torch.cat(results)


def _test_model(generator: torch.Generator) -> tuple[Plan, Constants]:
    """One small layer with every type of weight, and with sizes that leave partial tiles."""
    tensors = dict[str, Tensor]()

    def constant(*shape: int, dtype: torch.dtype = torch.float32) -> Node:
        name = str(len(tensors))
        tensors[name] = (torch.randn(shape, generator=generator) / 6).to(dtype)
        return Node("tensor", shape, name=name)

    batch = Node("batch", ())
    token_ids = Node("token_ids", (TOKENS, 1))
    table = constant(150, 40, dtype=torch.bfloat16)
    x = rows("embedding", 40, table=table, ids=token_ids)
    x = rows("norm", 40, x=x, group=40, eps=1e-5, centered=True)

    # Attention.
    state = {"cache": Node("cache", (), index=0), "batch": batch}
    key = rows("linear", 20, x=x, weight=constant(20, 40, dtype=torch.float16), activation="gelu")
    query = rows("write_cache", 40, query=x, key=key, value=key, cos=key, sin=key, interleaved=False, **state)
    x = rows("paged_attention", 40, query=query, scale=0.2, softcap=5.0, **state)

    # An MLP. The second matrix is deep enough to be held as int16.
    x = rows("gated_linear", 60, x=x, weight=constant(120, 40), bias=constant(120), activation="silu")
    x = rows("linear", 40, x=x, weight=constant(40, 60, dtype=torch.bfloat16))

    # A mixture of experts.
    router_logits = rows("embedding", 3, table=constant(150, 3), ids=token_ids)
    choice = rows("route", 4, logits=router_logits, count=2, scoring="softmax", normalised=True)
    weights = rows("columns", 2, x=choice, start=0, stop=2)
    ids = rows("columns", 2, x=choice, start=2, stop=4)
    x = rows("expert_linear", 80, x=x, weight=constant(3, 40, 40), ids=ids)
    x = rows("mix", 40, x=x, weights=weights)

    # Linear attention.
    minus_one = Node("aten.full.default", (1,), size=[1], fill_value=-1.0)
    decay = rows("add", 2, x=weights, y=minus_one)
    x = rows("scan", 40, query=key, key=key, value=x, decay=decay, state=Node("state", (), index=0), batch=batch)

    # Quantized matmuls. Each weight is named for its type.
    kinds: list[Kind] = ["int4", "int4_nl", "int8"]
    quantized_weights: dict[str, QuantizedWeight] = {
        kind: quantized(tensors[constant(40, 40)["name"]], kind) for kind in kinds
    }
    for kind in quantized_weights:
        x = rows("linear", 40, x=x, weight=Node("weight", (40, 40), name=kind))

    x = rows("select_rows", 40, x=x, batch=batch)
    plan = Plan(rows("linear", 150, x=x, weight=table), tensors, [CacheSpec(1, 20, 20)], states=[(2, 20, 20)])
    quant_types = {kind: kind for kind in quantized_weights}
    return plan, Constants(tensors, quantized_weights.__getitem__, quant_types=quant_types)
