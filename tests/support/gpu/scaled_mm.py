"""PyTorch's scaled matmul as CUDA has it, for CPU tensors. The CPU's own lacks block scales, and before 2.13 rows too.

The rules are those of aten/src/ATen/native/cuda/ScaledBlas.cpp, and of cuBLAS where PyTorch does not check.
"""

import torch

_real = torch._scaled_mm


def _has_layout(x, shape, strides):
    return x.shape == shape and all(size == 1 or a == b for size, a, b in zip(shape, x.stride(), strides, strict=True))


def scaled_mm(a, b, scale_a, scale_b, bias=None, out_dtype=None):
    if a.device.type != "cpu":
        return _real(a, b, scale_a, scale_b, bias, out_dtype=out_dtype)
    # On the meta device, PyTorch itself checks the types, sizes and strides that CUDA wants of the matrices.
    _real(*(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in (a, b, scale_a, scale_b)))
    m, k = a.shape
    n = b.shape[1]
    groups = scale_a.shape[1]
    assert out_dtype == torch.bfloat16
    assert bias is None or (bias.dtype, bias.shape, bias.stride()) == (out_dtype, (n,), (1,))
    assert all(x.data_ptr() % 16 == 0 for x in (a, b, scale_a, scale_b, bias) if x is not None)
    assert _has_layout(scale_a, (m, groups), (1, m))
    assert groups > 1 or scale_a.stride(1) == 1
    assert groups == 1 or (k == 128 * groups and m % 4 == 0)
    if not _has_layout(scale_b, (groups, n), (n, 1)):
        assert _has_layout(scale_b, (groups, n // 128), (1, groups))
        assert groups % 4 == 0
        scale_b = scale_b.repeat_interleave(128, 1)
    sums = (a.float() * scale_a.repeat_interleave(k // groups, 1)) @ (
        b.float() * scale_b.repeat_interleave(k // groups, 0)
    )
    return (sums if bias is None else sums + bias).to(out_dtype)
