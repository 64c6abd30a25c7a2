"""Compiles every launch that some plans make, with no GPU, and checks the machine code. Prints a line for each.

usage: compile_ahead.py {each,all}    "all" adds the variants of the kernels that take long.
"""

import re
import sys
from typing import NamedTuple

import torch

from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.core.step_input import StepInput
from tests.support.gpu.kernel_cases import REAL_SIZES
from tests.support.gpu.machine_code import compiling
from tests.support.op_cases import ATTENTIONS, MATMULS, RECURRENCES, ROW_OPS, Case, experts_op, route_op
from tests.support.quantized_cases import LAYOUTS, Named, experts, mlp


class Attention(NamedTuple):
    """The most instructions in one iteration on sm_90, for decodes and for the inner key tiles of prompts."""

    decode_loop: int
    prompt_loop: int
    sizes: tuple[int, int, int, int]  # Heads, KV heads, and the widths of a key and of a value.
    options: dict = {}  # noqa: RUF012
    cache_dtype: torch.dtype = torch.bfloat16


LEAST_SHARED_MEMORY = 99 * 1024  # What a thread block may use on any GPU since Ampere.
MODELS = {
    "Llama-8B": Attention(440, 420, (32, 8, 128, 128), {"rotary_dim": 128}),
    "Gemma-2": Attention(500, 540, (8, 4, 256, 256), {"softcap": 50.0, "window": 4096}),
    "DeepSeek-V3": Attention(790, 790, (128, 1, 576, 512), {"latent": True}),
}
CASES = [
    *((torch.bfloat16, ROW_OPS[name]) for name in ROW_OPS if not name.endswith("at 100")),
    (torch.bfloat16, MATMULS["gated"]),
    (torch.bfloat16, lambda case: case.attention(128, 1, 576, 512, latent=True, selected=case.indexer(64, 128, 2048))),
    (torch.bfloat16, lambda case: experts_op(case, 8, 4, 256, 512, gated=True, activation="silu")),
    (torch.bfloat16, RECURRENCES["convolution"]),
    (torch.bfloat16, REAL_SIZES["delta rule"]),
]
# Weights by their layout, where {} is floats with adapters.
NAMED = [(torch.bfloat16, LAYOUTS["int4, shuffled"], MATMULS["tied"]), (torch.bfloat16, {}, MATMULS["gated"])]
INT8_CACHES = [(torch.bfloat16, lambda case: case.attention(32, 8, 128, 128, rotary_dim=128, sinks=True))]
COUNTS = [1, 5]
if sys.argv[1] == "all":
    COUNTS += [40, 300]
    MODELS |= {
        "SmolLM2": Attention(330, 610, (9, 3, 64, 64)),
        "gpt-oss": Attention(350, 610, (64, 8, 64, 64), {"window": 128, "sinks": True}),
        "Qwen3-Next": Attention(440, 460, (16, 2, 256, 256)),
        "MiMo-V2": Attention(510, 460, (64, 4, 192, 128)),
        "DeepSeek-V2-Lite": Attention(720, 790, (16, 1, 576, 512), {"latent": True}),
        "Llama-8B in int8": Attention(1170, 790, (32, 8, 128, 128), {}, torch.int8),
        "DeepSeek-V3 in int8": Attention(900, 900, (128, 1, 576, 512), {"latent": True}, torch.int8),
    }
    CASES += [(torch.float16, ATTENTIONS["large group"]), (torch.float32, ATTENTIONS["grouped"])]
    BUILDS = [
        *REAL_SIZES.values(),
        *(MATMULS[name] for name in MATMULS if "expert" in name),
        lambda case: experts_op(case, 8, 4, 256, 512, own_inputs=True, bias=True),
        lambda case: route_op(case, 256, 8, "sigmoid", True, groups=8, kept_groups=4, group_best=2),
        lambda case: case.attention(40, 8, 128, 128, window=8192, chunked=True, slopes=case.constant(40)),
        lambda case: case.attention(64, 8, 128, 128, biases=case.input(64 * 512), sinks=case.input(64)),
        lambda case: case.attention(24, 2, 256, 256, selected=case.indexer(4, 128, 512, group=4, weighted=False)),
        lambda case: case.attention(64, 2, 512, 512, sinks=True, recent=128, group=128),
        lambda case: case.attention(8, 2, 512, 512, rotary_dim=128),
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


def run_steps(gpu, case, dtype, build, counts=COUNTS, attention=0, **options):
    program = case.program(lambda *args: CudaProgram(*args, gpu, dtype), build(case), **options)
    program.functions["paged_attention"] = program.candidates["paged_attention"][attention]
    for count in counts:
        step = StepInput(32)
        step.add([0] * count, 0, [0] * 10, 1)
        if count == 40:
            step.set_horizon(range(9), 8)
        program.forward(step)


def assert_no_stack(binaries, device):
    for binary in {x.cubin: x for x in binaries}.values():
        assert not binary.stack, (device, binary, {k: v for k, v in binary.options.items() if not torch.is_tensor(v)})


def compile_plans(device):
    compiled = []
    plans = [
        *((Named(**layout), dtype, build, {"adapters": 0 if layout else 2}) for dtype, layout, build in NAMED),
        *((Case(dtype), dtype, build, {"cache_dtype": torch.int8}) for dtype, build in INT8_CACHES),
        *((Case(dtype), dtype, build, {"cache_dtype": dtype}) for dtype, build in CASES),
    ]
    for case, dtype, build, options in plans:
        with compiling(device) as (gpu, binaries):
            if device == "sm_80":
                gpu.shared_memory = LEAST_SHARED_MEMORY
            run_steps(gpu, case, dtype, build, **options)
        for binary in binaries:
            print(binary.name, device, binary.shared)
        compiled += binaries
    return compiled


def compile_attention(device, model, candidate):
    """Its kernel for decodes and its kernel for prompts, which may be the same. No step may need a third."""

    def build(case):
        return case.attention(*model.sizes, **model.options)

    with compiling(device) as (gpu, binaries):
        options = {"attention": candidate, "cache_dtype": model.cache_dtype}
        run_steps(gpu, Case(torch.bfloat16), torch.bfloat16, build, [1, 256], **options)
        warm = len(binaries)
        run_steps(gpu, Case(torch.bfloat16), torch.bfloat16, build, [2, 16, 17, 40, 300], **options)
    assert len(binaries) == warm, binaries[warm:]
    assert_no_stack(binaries, device)
    kernels = [binary for binary in binaries if binary.name == "_attention_kernel"]
    return kernels[0], kernels[-1]


def check_attention_on_hopper(model):
    decodes, prompts = compile_attention("sm_90", model, candidate=0)
    for kernel, ceiling in ((decodes, model.decode_loop), (prompts, model.prompt_loop)):
        assert kernel.loops[0].total() <= ceiling, (model, kernel)
        assert re.search(r"async_wait .*num = [1-9]", kernel.asm["ttgir"]), f"No copy stays in flight in {kernel}."
    assert all(loop["HGMMA"] and not loop["HMMA"] for loop in prompts.loops), model


def check_plain_attention(model):
    for kernel in compile_attention("sm_90", model, candidate=-1):
        assert not kernel.opcodes["HGMMA"], model
        assert kernel.shared <= LEAST_SHARED_MEMORY, (model, kernel)


for name, model in MODELS.items():
    check_attention_on_hopper(model)
    if sys.argv[1] == "all" or name == "Llama-8B":
        check_plain_attention(model)
    if sys.argv[1] == "all":
        for device in ("sm_80", "sm_89"):
            compile_attention(device, model, candidate=0)
for device in ("sm_80", "sm_90"):
    compiled = compile_plans(device)
    if sys.argv[1] == "each":  # The other plans include float32 and ragged sizes, which may spill.
        assert_no_stack(compiled, device)
