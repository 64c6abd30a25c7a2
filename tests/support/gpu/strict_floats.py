"""A GPU's arithmetic in bfloat16, float8 and TF32, for Triton's interpreter, which holds the first two as integers."""

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_CODES = torch.arange(256, dtype=torch.uint8)
_FLOAT8_VALUES = {
    "fp8e4nv": _CODES.view(torch.float8_e4m3fn).float().numpy(),
    "fp8e5": _CODES.view(torch.float8_e5m2).float().numpy(),
}
_NARROW = {"bf16", *_FLOAT8_VALUES}


def _widened(x):
    name = x.dtype.scalar.name
    if name not in _NARROW:
        return x
    if name == "bf16":
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return TensorHandle(_FLOAT8_VALUES[name][x.data], tl.float32)


def _rounded(values, dtype):
    """To nearest even. Float8 saturates, as `cvt.rn.satfinite` does."""
    values = values.astype(np.float32)
    if dtype.name == "bf16":
        bits = values.view(np.uint32)
        codes = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
        return TensorHandle(np.where(np.isnan(values), 0x7FFF, codes).astype(np.uint16), dtype)
    table = _FLOAT8_VALUES[dtype.name][:128]
    table = table[np.isfinite(table)]
    magnitudes = np.minimum(np.where(np.isnan(values), 0, np.abs(values)), table[-1])
    spacing = np.ldexp(np.float32(1), np.frexp(magnitudes)[1] - 1 - dtype.fp_mantissa_width).clip(min=table[1])
    codes = np.searchsorted(table, np.rint(magnitudes / spacing) * spacing) | np.signbit(values) << 7
    return TensorHandle(np.where(np.isnan(values), 0x7F, codes).astype(np.uint8), dtype)


def _in_float32(method):
    """For a method whose result has the type of its first operand, or is a comparison."""

    def repaired(builder, first, *others):
        if first.dtype.scalar.name not in _NARROW:
            return method(builder, first, *others)
        others = [_widened(x) if isinstance(x, TensorHandle) else x for x in others]
        result = method(builder, _widened(first), *others).data
        return TensorHandle(result, tl.int1) if result.dtype == bool else _rounded(result, first.dtype.scalar)

    return repaired


def _summed_in_float32(method):
    def repaired(ops, x):
        if x.dtype != tl.bfloat16:
            return method(ops, x)
        result = method(ops, tl.tensor(_widened(x.handle), x.type.with_element_ty(tl.float32)))
        return result.to(tl.bfloat16) if isinstance(result, tl.tensor) else [result[0].to(tl.bfloat16)]

    return repaired


def _tf32(x):
    """Tensor cores ignore the last 13 bits."""
    return TensorHandle((x.data.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32), tl.float32)


def install():
    cast = InterpreterBuilder.cast_impl
    convert = InterpreterBuilder.create_fp_to_fp
    dot = InterpreterBuilder.create_dot

    def cast_impl(builder, x, dtype):
        if dtype.scalar.name in _NARROW:
            return _rounded(_widened(x).data, dtype.scalar)
        return cast(builder, _widened(x), dtype)

    def create_fp_to_fp(builder, x, dtype, rounding):
        if rounding is not None and rounding == ir.ROUNDING_MODE.RTZ:
            return convert(builder, x, dtype, rounding)
        return cast_impl(builder, x, dtype)

    def create_dot(builder, a, b, sums, precision, *options):
        if a.dtype.scalar == tl.float32 and precision == ir.INPUT_PRECISION.TF32:
            a = _tf32(a)
            b = _tf32(b)
        return dot(builder, _widened(a), _widened(b), sums, precision, *options)

    InterpreterBuilder.cast_impl = cast_impl
    InterpreterBuilder.create_fp_to_fp = create_fp_to_fp
    InterpreterBuilder.create_dot = create_dot
    InterpreterBuilder.get_bf16 = lambda builder, value: _rounded(np.array([value]), tl.bfloat16)
    for name in ("binary_op", "unary_op", "create_fma"):
        setattr(InterpreterBuilder, name, _in_float32(getattr(InterpreterBuilder, name)))
    interpreter.ReduceOps.sum = _summed_in_float32(interpreter.ReduceOps.sum)
    interpreter.ScanOps.cumsum = _summed_in_float32(interpreter.ScanOps.cumsum)
    # A GPU's maximum and minimum drop a NaN. Those of Triton 3.6's interpreter keep it.
    InterpreterBuilder.create_maxnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmax)
    InterpreterBuilder.create_minnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmin)
