"""W8A8 matmuls on the FP8 tensor cores, through `torch._scaled_mm`. A Triton kernel quantizes the activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from autodeploy.backends.cuda.gpu import Gpu
from autodeploy.backends.cuda.kernels import dense
from autodeploy.backends.cuda.kernels.quantized import FP8_BLOCK, GpuQuantizedWeight
from autodeploy.backends.cuda.kernels.weight_only import has_fp8
from autodeploy.backends.program import aligned

_FP8_MAX = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
_ALIGNMENT = 16  # PyTorch wants it of a matrix's sides. With block scales, cuBLAS wants a multiple of 4 tokens too.


def supports(gpu: Gpu, weight: GpuQuantizedWeight) -> bool:
    """Whether `torch._scaled_mm` can multiply by this weight as it lies in memory."""
    if weight.kind != "fp8" or weight.zeros is not None or not has_fp8(gpu):
        return False
    if len(weight.shape) > 2 or weight.shape[0] % _ALIGNMENT:
        return False
    cuda_version = tuple(int(x) for x in (torch.version.cuda or "0").split("."))
    has_block_scaling = gpu.capability[0] == 9 and cuda_version >= (12, 9)
    return len(weight.scales) == 1 or (weight.group_size == FP8_BLOCK and has_block_scaling)


@triton.jit(do_not_specialize=["count"])
def _quantize_kernel(
    codes: tl.tensor, scales: tl.tensor, count: tl.tensor, x: tl.tensor, x_stride: tl.tensor,
    DEPTH: tl.constexpr, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Quantizes to FP8, with one program for each token and tile of groups. What lies past `count` or DEPTH is 0."""
    token = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    members = tl.arange(0, BLOCK_SIZE)[None, :]
    columns = groups * GROUP_SIZE + members
    inside = (groups < GROUPS) & (members < GROUP_SIZE)
    width = tl.where(token < count, DEPTH, 0)
    values = tl.load(x + token * x_stride + columns, inside & (columns < width), 0).to(tl.float32)
    largest = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-20)
    tl.store(codes + token * (GROUPS * GROUP_SIZE) + columns, (values * (_FP8_MAX / largest)).to(tl.float8e4nv), inside)
    tl.store(scales + groups * tl.num_programs(0) + token, largest / _FP8_MAX, groups < GROUPS)


def quantize_activations(x: Tensor, groups: int, group_size: int) -> tuple[Tensor, Tensor]:
    """Returns the FP8 codes of `x`, and their scales as [group, token]. Both are padded with tokens of zeros."""
    tokens = aligned(len(x), _ALIGNMENT)
    padded_group_size = triton.next_power_of_2(group_size)
    codes = x.new_empty(tokens, groups * group_size, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(groups, tokens, dtype=torch.float32)
    tile_groups = min(16, triton.next_power_of_2(groups))
    _quantize_kernel[tokens, triton.cdiv(groups, tile_groups)](
        codes, scales, len(x), *dense.strided(x),
        DEPTH=x.shape[1],
        GROUPS=groups,
        GROUP_SIZE=group_size,
        BLOCK_GROUPS=tile_groups,
        BLOCK_SIZE=padded_group_size,
        num_warps=max(4, min(32, padded_group_size // 1024)),
    )  # fmt: skip
    return codes, scales


def linear(x: Tensor, weight: GpuQuantizedWeight, bias: Tensor | None, activation: str | None, gated: bool) -> Tensor:
    """Multiplies by a weight for which `supports` holds. Activations get a scale for each token and weight group."""
    codes, scales = quantize_activations(weight.reorder_inputs(x), len(weight.scales), weight.group_size)
    weight_scales = weight.scales
    # cuBLAS reads the scales of blocks as if their groups were padded to a multiple of 4, and PyTorch does not check.
    if weight.block_scales is not None and len(weight.scales) % 4 == 0:
        weight_scales = weight.block_scales.T
    # PyTorch checks the stride of a single column too.
    input_scales = scales.T if len(scales) > 1 else scales.view(-1, 1)
    if bias is not None:
        bias = bias.to(torch.bfloat16)
    weight_codes = weight.codes.view(torch.float8_e4m3fn).T
    # The result is always bfloat16. Asked for float16 with no bias, PyTorch's CUTLASS kernel writes bfloat16's bits.
    sums = torch._scaled_mm(codes, weight_codes, input_scales, weight_scales, bias=bias, out_dtype=torch.bfloat16)
    return dense.activate(sums[: len(x)].to(x.dtype), activation, gated)
