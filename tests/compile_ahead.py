"""Compiles to machine code every launch that some plans make, with no GPU. Prints a line for each.

usage: compile_ahead.py {each,all}    "all" adds the variants of the kernels that take long.
"""

import sys

import torch
import triton
from coded_cases import LAYOUTS, Named, experts, mlp
from op_cases import ATTENTIONS, PRODUCTS, RECURRENCES, ROW_OPS, Case, _experts, _route
from stand_in import StandInGpu
from test_cuda_kernels import REAL_SIZES
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.step import StepInput

SHARED_MEMORY = 99 * 1024  # The least that a block may use on any GPU since Ampere.
CASES = [
    *((torch.bfloat16, ROW_OPS[name]) for name in ROW_OPS if not name.endswith("at 100")),
    (torch.bfloat16, PRODUCTS["gated"]),
    (torch.bfloat16, lambda case: case.attention(32, 8, 128, 128, rotary_dim=128)),
    (torch.bfloat16, lambda case: case.attention(8, 4, 256, 256, softcap=50.0, window=4096, sinks=True)),
    (torch.float16, ATTENTIONS["large group"]),
    (torch.float32, ATTENTIONS["grouped"]),
    (torch.bfloat16, lambda case: _experts(case, 8, 4, 256, 512, gated=True, activation="silu")),
    (torch.bfloat16, RECURRENCES["convolution"]),
    (torch.bfloat16, REAL_SIZES["delta rule"]),
]
# Weights by their layout, where {} is floats with adapters.
NAMED = [(torch.bfloat16, LAYOUTS["int4, shuffled"], PRODUCTS["tied"]), (torch.bfloat16, {}, PRODUCTS["gated"])]
INT8_CACHES = [(torch.bfloat16, lambda case: case.attention(32, 8, 128, 128, rotary_dim=128))]
COUNTS = [1, 5]
if sys.argv[1] == "all":
    COUNTS += [40, 300]
    BUILDS = [
        *REAL_SIZES.values(),
        *(PRODUCTS[name] for name in PRODUCTS if "expert" in name),
        lambda case: _experts(case, 8, 4, 256, 512, own_inputs=True, bias=True),
        lambda case: _route(case, 256, 8, "sigmoid", True, groups=8, kept_groups=4, group_best=2),
        lambda case: case.attention(40, 8, 128, 128, window=8192, chunked=True, slopes=case.constant(40)),
        lambda case: case.attention(8, 2, 512, 512, rotary_dim=128),
        lambda case: case.attention(16, 16, 192, 128),
    ]
    CASES = [(dtype, build) for dtype in (torch.bfloat16, torch.float32) for build in BUILDS] + CASES
    TYPES = (torch.bfloat16, torch.float32)
    NAMED = [
        *(
            (torch.bfloat16, LAYOUTS[name], build)
            for name in ("int8, zeros, by row", "fp8")
            for build in (mlp, experts)
        ),
        *((dtype, LAYOUTS["int4"], lambda case: mlp(case, 1024, 512)) for dtype in TYPES),
        *((dtype, LAYOUTS["int4, zeros, ragged"], experts) for dtype in TYPES),
        *((dtype, {}, mlp) for dtype in TYPES),
        *NAMED,
    ]
    INT8_CACHES += [(dtype, REAL_SIZES["deepseek attention"]) for dtype in TYPES]
    INT8_CACHES += [(dtype, lambda case: case.attention(8, 4, 256, 256)) for dtype in TYPES]
launch = JITFunction.run


class Driver:
    """Only what Triton asks of a driver on the way to a launch. A device is named by its compute capability."""

    def __init__(self, capability):
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)


def compile_launch(kernel, *args, grid, warmup, **kwargs):
    for capability in (80, 90):
        triton.runtime.driver.set_active(Driver(capability))
        binary = launch(kernel, *args, grid=grid, warmup=True, **kwargs)
        assert binary.asm["cubin"]
        assert binary.metadata.shared <= SHARED_MEMORY, (kwargs, binary.metadata.shared)
        print(kernel.__name__, f"sm_{capability}", binary.metadata.shared)


def run_steps(case, dtype, build, **options):
    gpu = StandInGpu()
    gpu.multiprocessors = 132
    program = case.program(lambda *args: CudaProgram(*args, gpu, dtype), build(case), **options)
    for count in COUNTS:
        step = StepInput(32)
        step.add([0] * count, 0, [0] * 10, 1)
        if count == 40:
            step.see_ahead(range(9), 8)
        program.forward(step)


JITFunction.run = compile_launch
for dtype, layout, build in NAMED:
    run_steps(Named(**layout), dtype, build, adapters=0 if layout else 2)
for dtype, build in INT8_CACHES:
    run_steps(Case(dtype), dtype, build, cache_dtype=torch.int8)
for dtype, build in CASES:
    run_steps(Case(dtype), dtype, build, cache_dtype=dtype)
