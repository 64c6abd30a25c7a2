"""Runs the C kernels that round weights to int4 or int8, and that hold two such codes in a byte."""

from functools import partial

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Library, ffi, usable_libraries
from autodeploy.backends.cpu.lone_matmul import multiply_codes, multiply_once
from autodeploy.backends.cpu.select import select_library
from autodeploy.quantization.nibbles import pack_nibbles
from autodeploy.quantization.quantize import GROUP_SIZE, PEAK_FACTORS, lowest_level
from autodeploy.quantization.quantized_weight import Kind
from autodeploy.quantization.weight_kernels import WeightKernels
from autodeploy.utils.dtypes import dtype_name
from autodeploy.utils.tensors import empty_bytes


def fastest_kernels() -> WeightKernels:
    """Returns the C kernels, or their PyTorch definitions if they were not built."""
    library = select_library() if usable_libraries() else None
    if library is None:
        return WeightKernels()
    return WeightKernels(
        round_groups=partial(round_groups_in_c, library),
        pack_nibbles=partial(pack_nibbles_in_c, library),
        unpack_nibbles=partial(unpack_nibbles_in_c, library),
        multiply=partial(multiply_once, library) if library.prefers_int16 else None,
        multiply_quantized=partial(multiply_codes, library),
    )


def pack_nibbles_in_c(library: Library, codes: Tensor) -> Tensor:
    """Computes `pack_nibbles` in one pass."""
    if codes.shape[-1] % 2:
        return pack_nibbles(codes)
    codes = codes.contiguous()
    packed = empty_bytes(*codes.shape[:-1], codes.shape[-1] // 2).view(torch.uint8)
    library.c.ad_pack_nibbles(library.pointer(codes), packed.numel(), library.pointer(packed))
    return packed


def unpack_nibbles_in_c(library: Library, packed: Tensor) -> Tensor:
    """Computes `unpack_nibbles` in one pass."""
    packed = packed.contiguous()
    codes = empty_bytes(*packed.shape[:-1], 2 * packed.shape[-1])
    library.c.ad_unpack_nibbles(library.pointer(packed), packed.numel(), library.pointer(codes))
    return codes


def round_groups_in_c(
    library: Library, values: Tensor, gains: Tensor, importance: Tensor, kind: Kind
) -> tuple[Tensor, Tensor]:
    """Computes `round_groups` with this build of the kernels. It reads 16 bits as they are, with no wider copy."""
    assert values.shape[1:] == gains.shape == importance.shape == (len(importance), GROUP_SIZE[kind])
    if values.dtype not in (torch.bfloat16, torch.float16):
        values = values.float()
    codes = empty_bytes(*values.shape)
    scales = torch.empty(values.shape[:2], dtype=torch.float16)
    factors = torch.tensor(PEAK_FACTORS[kind], dtype=torch.float32)
    tensors = {
        "values": values.contiguous(),
        "gains": gains.float().contiguous(),
        "importance": importance.float().contiguous(),
        "factors": factors,
        "codes": codes,
        "scales": scales,
    }
    sizes = {
        "type": library.enum(dtype_name(values.dtype)),
        "rows": len(values),
        "groups": len(importance),
        "size": GROUP_SIZE[kind],
        "num_factors": len(factors),
        "lowest": lowest_level(kind),
        "is_nonlinear": int(kind == "int4_nl"),
    }
    pointers = {name: library.pointer(tensor) for name, tensor in tensors.items()}
    library.c.ad_round_groups(ffi.new("Rounding *", pointers | sizes))
    return codes, scales
