"""Compiles the quantized matmuls at the sizes of real models, with no GPU, and checks and prints their machine code.

usage: compile_matmuls.py {each,all}    "all" adds the other formats, tiles and GPUs.
"""

import itertools
import re
import sys
from functools import partial
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from autodeploy.backends.cuda.kernels import fp8_matmul, lora, moe, quantized, weight_only
from autodeploy.backends.cuda.kernels.quantized import GpuQuantizedWeight
from autodeploy.quantization.kinds import ENCODINGS
from tests.support.gpu import machine_code

# The kind, the size of a group and whether there are zeros. Then, for tiles of 16 tokens and for larger ones, the most
# instructions that Hopper's loop may take for each weight. Triton 3.6 stays further below them than 3.9.
FORMATS = {
    "int4": ("int4", 32, False, 4.7, 6.2),
    "int4_nl": ("int4_nl", 32, False, 6.2, 7.6),
    "awq": ("int4", 128, True, 5.0, 7.4),
    "int8": ("int8", 64, False, 4.7, 6.3),
    "fp8 by row": ("fp8", 0, False, 4.3, 5.9),
    "fp8 by block": ("fp8", 128, False, 4.3, 7.2),
    "int5": ("int5", 32, False, 5.7, 7.4),
    "q4_k": ("q4_k", 256, False, 6.0, 6.5),
    "q5_k": ("q5_k", 256, False, 7.2, 8),
    "q6_k": ("q6_k", 256, False, 7.0, 8.6),
    "iq4_nl": ("iq4_nl", 32, False, 11.5, 13),
    "iq4_xs": ("iq4_xs", 256, False, 12, 13.5),
    "mxfp4": ("mxfp4", 0, False, 7.0, 8.5),
    "nvfp4": ("nvfp4", 0, False, 8.7, 10),
}
empty = partial(torch.empty, device="meta", dtype=torch.bfloat16)


def packed(name, *shape):
    kind, size, has_zeros, *_ = FORMATS[name]
    size = size or shape[-1]
    rows = torch.Size(shape[:-1]).numel()
    encoding = ENCODINGS[kind]
    tables = 1 + encoding.has_mins
    codes = empty(rows, shape[-1] * encoding.bits // 8, dtype=torch.uint8)
    scales = empty(tables * shape[-1] // size, rows, dtype=torch.float32 if kind in ("fp8", "nvfp4") else torch.float16)
    weight = GpuQuantizedWeight(
        kind, torch.Size(shape), size, codes, scales, scales.short() if has_zeros else None, None
    )
    if encoding.sub_scale_type:
        weight.sub_scales = empty(tables * shape[-1] // encoding.sub_group, rows, dtype=torch.int8)
    return weight


def down(gpu, name, count, dtype=torch.bfloat16):
    """Llama-8B's, which is split at small batches."""
    weight_only.linear(gpu, empty(count, 14336, dtype=dtype), packed(name, 4096, 14336), None, None, False)


def gate_and_up(gpu, name, count):
    """Llama-70B's."""
    weight_only.linear(gpu, empty(count, 8192), packed(name, 57344, 8192), None, "silu", True)


def some_experts(gpu, name, count, chosen=8, launcher=0):
    """The gate and up of Qwen3-30B-A3B."""
    weight = packed(name, 128, 1536, 2048) if name else empty(128, 1536, 2048)
    ids = empty(count, 2 * chosen, dtype=torch.float32)[:, chosen:]
    moe.candidates(gpu)["expert_linear"][launcher](empty(count, 2048), weight, None, ids, "silu", True)


def adapted(count):
    table = lora.LoraTable(empty(3, 4, dtype=torch.int64), empty(2, dtype=torch.int64), 3000)
    batch = mock.Mock(adapter_slots=empty(count, dtype=torch.int32))
    lora.add_lora(empty(count, 4096), empty(count, 4096), None, table, batch, False)


def check_loop(device, launch, name, count):
    with machine_code.compiling(device) as (gpu, binaries):
        launch(gpu, name, count)
    (binary,) = [x for x in binaries if x.name in ("_weight_only_kernel", "_weight_only_experts_kernel")]
    loop = binary.main_loop
    options = binary.options
    each = loop.total() * binary.warps * 32 / (options["BLOCK_ROWS"] * 128)
    print(device, name, count, binary, f"{each:.1f} for each weight", flush=True)
    assert {x.name for x in binaries} - {binary.name} <= {"_add_splits_kernel", "_sort_kernel"}
    assert not any(x.stack for x in binaries)
    assert loop["LDGSTS"], "The loads do not run ahead."
    assert not re.search(r"H(FMA|MUL)2\S*FTZ", binary.sass), "Codes are read as subnormal numbers."
    if device == "sm_90":
        assert loop["HGMMA"]
        assert loop["STS"] <= 2, "Dequantized weights pass through shared memory."
        assert "WARPGROUP.DEPBAR.LE gsb0, 0x0" not in binary.sass.partition("HGMMA")[2].rpartition("HGMMA")[0]
        assert each <= FORMATS[name][3 if (options["BLOCK_TOKENS"], options["BLOCK_ROWS"]) == (16, 128) else 4]


def check_rounding(device, groups, size):
    with machine_code.compiling(device) as (_, binaries):
        fp8_matmul.quantize_activations(empty(3, groups * size), groups, size)
    (binary,) = binaries
    print(device, binary)
    assert (binary.name, binary.stack) == ("_quantize_kernel", 0)
    assert "E4M3" in binary.sass


def check_plain(device, name, count):
    with machine_code.compiling(device) as (gpu, binaries):
        quantized.linear(empty(count, 14336), packed(name, 4096, 14336), None, None, False)
        some_experts(gpu, name, count, launcher=-1)
    print(device, name, count, *binaries)
    assert {"_quantized_matmul_kernel", "_experts_kernel"} <= {x.name for x in binaries}
    assert not any(x.stack for x in binaries)


def variants(launch, counts):
    """What Triton would compile for these counts of tokens."""
    found = set()

    def note(kernel, *args, grid, warmup, **options):
        *_, bind = kernel.device_caches[90]
        found.add((kernel.__name__, str(bind(*args, **options)[1:])))

    with machine_code.compiling("sm_90") as (gpu, _), mock.patch.object(JITFunction, "run", note):
        for count in counts:
            launch(gpu, count)
    return found


def check_warm_up():
    launches = [
        lambda gpu, count: down(gpu, "int4", count),
        lambda gpu, count: gate_and_up(gpu, "int8", count),
        lambda gpu, count: some_experts(gpu, None, count),
        lambda gpu, count: some_experts(gpu, "awq", count, chosen=6),
        lambda gpu, count: fp8_matmul.quantize_activations(empty(count, 4096), 32, 128),
        lambda gpu, count: adapted(count),
    ]
    near = {2**power * factor + step for power in range(11) for factor in (2, 3) for step in (-1, 0, 1)}
    for launch in launches:
        warmed = variants(launch, [*(2**power for power in range(12)), 3000])
        assert variants(launch, [count for count in near if count < 3000]) == warmed
    assert len(warmed) == 2  # Adapters have one variant of each kernel, since the rows of logits are not warmed up.


check_warm_up()
check_loop("sm_90", down, "int4", 1)
check_loop("sm_90", down, "int4_nl", 1)
check_loop("sm_90", some_experts, "fp8 by block", 8)
check_rounding("sm_90", 1, 14336)
if sys.argv[1] == "all":
    for name, count in itertools.product(FORMATS, (1, 32, 64, 512)):
        check_loop("sm_90", gate_and_up if count in (32, 512) else down, name, count)
    for name, count in itertools.product(("awq", "fp8 by block"), (1, 256, 2048)):
        check_loop("sm_90", some_experts, name, count)
    for device, name, count in itertools.product(("sm_80", "sm_89"), ("awq", "int8", "fp8 by block"), (1, 256)):
        check_loop(device, down, name, count)
    for name in ("int4", "fp8 by block"):
        check_loop("sm_90", partial(down, dtype=torch.float16), name, 1)
    for device, name, count in (("sm_86", "awq", 64), ("sm_90", "int8", 1), ("sm_90", "fp8 by block", 64)):
        check_plain(device, name, count)
    check_rounding("sm_89", 1, 28672)
    check_rounding("sm_90", 56, 128)
