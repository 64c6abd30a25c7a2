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
TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.int32: "*i32"}
CASES = [
    *((torch.bfloat16, ROW_OPS[name]) for name in ROW_OPS if not name.endswith("at 100")),
    (torch.bfloat16, PRODUCTS["gated"]),
    (torch.bfloat16, lambda case: case.attention(32, 8, 128, 128, rotary_dim=128)),
    (torch.bfloat16, lambda case: case.attention(8, 4, 256, 256, softcap=50.0, window=4096, sinks=True)),
    (torch.float16, ATTENTIONS["large group"]),
    (torch.float32, ATTENTIONS["grouped"]),
]
compiled = set()


def compile_launch(kernel, *args, grid, warmup, **kwargs):
    options = {name: kwargs.pop(name) for name in ("num_warps", "num_stages") if name in kwargs}
    values = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    signature, constants, aligned = {}, {}, {}
    for index, parameter in enumerate(kernel.params):  # Specialised as a real launch would be.
        name, value = parameter.name, values[parameter.name]
        is_special_int = isinstance(value, int) and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (is_special_int and value == 1):
            signature[name], constants[name] = "constexpr", value
            continue
        signature[name] = TYPES[value.dtype] if torch.is_tensor(value) else {int: "i32", float: "fp32"}[type(value)]
        if torch.is_tensor(value) or (is_special_int and value % 16 == 0):
            aligned[index,] = [["tt.divisibility", 16]]
    if (key := (kernel, repr((signature, constants)))) not in compiled:
        compiled.add(key)
        for capability in (80, 90):
            source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
            binary = triton.compile(source, GPUTarget("cuda", capability, 32), options)
            assert binary.asm["cubin"]
            assert binary.metadata.shared <= SHARED_MEMORY, (constants, binary.metadata.shared)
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
