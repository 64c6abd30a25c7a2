"""Runs the C kernel that rounds weights to int4 or int8."""

from functools import partial

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Library, ffi, usable_libraries
from autodeploy.backends.cpu.select import select_library
from autodeploy.quantization.quantize import GROUP_SIZE, PEAK_FACTORS, RoundGroups, round_groups
from autodeploy.quantization.quantized_weight import BITS, Kind
from autodeploy.utils.dtypes import dtype_name
from autodeploy.utils.tensors import empty_bytes


def fastest_rounding() -> RoundGroups:
    """Returns the kernel of `round_groups`, or its PyTorch definition if the kernels were not built."""
    library = select_library() if usable_libraries() else None
    if library is None:
        return round_groups
    return partial(round_groups_in_c, library)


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
        "lowest": -(1 << BITS[kind] - 1),
    }
    pointers = {name: library.pointer(tensor) for name, tensor in tensors.items()}
    library.c.ad_round_groups(ffi.new("Rounding *", pointers | sizes))
    return codes, scales
