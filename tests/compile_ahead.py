"""Compiles to machine code every launch that some plans make, with no GPU. Prints a line for each."""

import torch
import triton
from op_cases import ATTENTIONS, PRODUCTS, ROW_OPS, Case
from stand_in import StandInGpu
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
]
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


JITFunction.run = compile_launch
for dtype, build in CASES:
    case = Case(dtype)
    gpu = StandInGpu()
    gpu.multiprocessors = 132
    program = case.program(
        lambda *args, gpu=gpu, dtype=dtype: CudaProgram(*args, gpu, dtype), build(case), cache_dtype=dtype
    )
    for count in (1, 5):
        step = StepInput(32)
        step.add([0] * count, 0, [0], 1)
        program.forward(step)
