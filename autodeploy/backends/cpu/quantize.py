"""Runs the C kernels that round weights to int4 or int8, and that dequantize them for the reference run."""

from functools import partial

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Library, ffi, usable_libraries
from autodeploy.backends.cpu.lone_matmul import multiply_once
from autodeploy.backends.cpu.select import select_library
from autodeploy.quantization.quantize import GROUP_SIZE, PEAK_FACTORS, lowest_level
from autodeploy.quantization.quantized_weight import Kind, QuantizedWeight
from autodeploy.quantization.weight_kernels import WeightKernels
from autodeploy.utils.dtypes import dtype_name
from autodeploy.utils.tensors import empty_bytes


def fastest_kernels() -> WeightKernels:
    """Returns the C kernels, or their PyTorch definitions if they were not built."""
    library = select_library() if usable_libraries() else None
    if library is None:
        return WeightKernels()
    multiply = partial(multiply_once, library) if library.prefers_int16 else None
    return WeightKernels(partial(round_groups_in_c, library), partial(dequantize_in_c, library), multiply)


def dequantize_in_c(library: Library, matrix: QuantizedWeight) -> Tensor:
    """Computes `matrix.dequantize()`, in one pass for what `quantize="int4"` makes. It shares no code with a matmul."""
    size = GROUP_SIZE["int4_nl"]
    is_usual = matrix.kind == "int4_nl" and matrix.scales.dtype == torch.float16 and matrix.input_scales is None
    if not is_usual or matrix.group_size != size or matrix.shape[-1] % size:
        return matrix.dequantize()
    codes = matrix.codes.contiguous()
    scales = matrix.scales.contiguous()
    out = torch.empty(matrix.shape, dtype=torch.float32)
    library.c.ad_dequantize(library.pointer(codes), library.pointer(scales), scales.numel(), library.pointer(out))
    return out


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
