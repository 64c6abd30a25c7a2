"""Converts the blocks of GGUF's quantized types to `QuantizedWeight`, with every value unchanged.

A block holds the codes and the scales of some consecutive inputs of one row. Each function below takes
[blocks, bytes] and returns the fields of a `QuantizedWeight`, with the blocks along the first axis.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from autodeploy.errors import CheckpointError
from autodeploy.factories.formats.layer import has_finite_scales
from autodeploy.factories.gguf.file import GgufTensor
from autodeploy.factories.tensor_index import StoredQuantized, StoredTensor
from autodeploy.quantization.quantized_weight import Kind, QuantizedWeight
from autodeploy.store.hub import damaged

_FLOAT_TYPES = {Type.F64: torch.float64, Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_CHUNK_BYTES = 1 << 19  # So much is converted at once, which keeps the steps between in the cache.

_Fields = dict[str, Tensor]


def _half(blocks: Tensor, start: int) -> Tensor:
    """Returns the float16 at this byte of each block."""
    return blocks[:, start : start + 2].view(torch.float16)


def _unpacked(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks bit fields into int8. The lowest field of each of `run` bytes comes first, then the next, and so on."""
    runs = packed.unflatten(1, (-1, run))
    fields = [(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=2).flatten(1).view(torch.int8)


def _q8_0(blocks: Tensor) -> _Fields:
    return {"codes": blocks[:, 2:].view(torch.int8), "scales": _half(blocks, 0)}


def _q4_0(blocks: Tensor) -> _Fields:
    return {"codes": _unpacked(blocks[:, 2:], 4, 16) - 8, "scales": _half(blocks, 0)}


def _bytes_of(value: int, blocks: Tensor) -> Tensor:
    """Returns one int8 of this value for each block."""
    return torch.full((len(blocks), 1), value, dtype=torch.int8)


def _five_bits(blocks: Tensor, start: int) -> Tensor:
    """Returns the codes of Q5_0 or Q5_1, whose 32 high bits lie at this byte, before the low ones."""
    high = _unpacked(blocks[:, start : start + 4], 1, 1)
    return (_unpacked(blocks[:, start + 4 :], 4, 16) | high << 4) - 16


def _q5_0(blocks: Tensor) -> _Fields:
    return {"codes": _five_bits(blocks, 2), "scales": _half(blocks, 0)}


def _with_offset(blocks: Tensor, codes: Tensor) -> _Fields:
    """Q4_1 and Q5_1 add a number to each block. That makes them K-quants whose super-blocks have one group."""
    ones = _bytes_of(1, blocks)
    return {"codes": codes, "scales": _half(blocks, 0), "sub_scales": ones, "mins": -_half(blocks, 2), "sub_mins": ones}


def _q4_1(blocks: Tensor) -> _Fields:
    return _with_offset(blocks, _unpacked(blocks[:, 4:], 4, 16) - 8)


def _q5_1(blocks: Tensor) -> _Fields:
    return _with_offset(blocks, _five_bits(blocks, 4))


def _scales_and_mins(blocks: Tensor) -> _Fields:
    """Reads the first 16 bytes of Q4_K or Q5_K, which hold a scale and a min of 6 bits for each of 8 groups."""
    first = blocks[:, 4:12]  # Of the first four groups: the scales, then the mins. The two top bits are of the others.
    last = _unpacked(blocks[:, 12:16], 4, 4) | (first >> 6 << 4).view(torch.int8)
    first = (first & 63).view(torch.int8)
    return {
        "scales": _half(blocks, 0).expand(-1, 8),
        "sub_scales": torch.cat([first[:, :4], last[:, :4]], dim=1),
        "mins": _half(blocks, 2).expand(-1, 8),
        "sub_mins": torch.cat([first[:, 4:], last[:, 4:]], dim=1),
    }


def _q4_k(blocks: Tensor) -> _Fields:
    return _scales_and_mins(blocks) | {"codes": _unpacked(blocks[:, 16:], 4, 32) - 8}


def _q5_k(blocks: Tensor) -> _Fields:
    codes = _unpacked(blocks[:, 48:], 4, 32) | _unpacked(blocks[:, 16:48], 1, 32) << 4
    return _scales_and_mins(blocks) | {"codes": codes - 16}


def _q6_k(blocks: Tensor) -> _Fields:
    codes = _unpacked(blocks[:, :128], 4, 64) | _unpacked(blocks[:, 128:192], 2, 32) << 4
    sub_scales = blocks[:, 192:208].view(torch.int8)
    return {"codes": codes - 32, "scales": _half(blocks, 208).expand(-1, 16), "sub_scales": sub_scales}


def _q3_k(blocks: Tensor) -> _Fields:
    codes = _unpacked(blocks[:, 32:96], 2, 32) | _unpacked(blocks[:, :32], 1, 32) << 2
    sub_scales = _unpacked(blocks[:, 96:104], 4, 8) | _unpacked(blocks[:, 104:108], 2, 4) << 4
    return {"codes": codes - 4, "scales": _half(blocks, 108).expand(-1, 16), "sub_scales": sub_scales - 32}


def _iq4_xs(blocks: Tensor) -> _Fields:
    sub_scales = _unpacked(blocks[:, 4:8], 4, 1) | _unpacked(blocks[:, 2:4], 2, 1) << 4
    codes = _unpacked(blocks[:, 8:], 4, 16)
    return {"codes": codes - 8, "scales": _half(blocks, 0).expand(-1, 8), "sub_scales": sub_scales - 32}


def _mxfp4(blocks: Tensor) -> _Fields:
    codes = _unpacked(blocks[:, 1:], 4, 16)
    return {"codes": codes - 8, "scales": _bytes_of(1, blocks).half(), "sub_scales": blocks[:, :1].view(torch.int8)}


@dataclass(frozen=True)
class _Layout:
    kind: Kind
    split: Callable[[Tensor], _Fields]


_LAYOUTS = {
    Type.Q8_0: _Layout("int8", _q8_0),
    Type.Q4_0: _Layout("int4", _q4_0),
    Type.Q4_1: _Layout("q4_k", _q4_1),
    Type.Q5_0: _Layout("int5", _q5_0),
    Type.Q5_1: _Layout("q5_k", _q5_1),
    Type.Q3_K: _Layout("q6_k", _q3_k),  # It takes the room of six bits.
    Type.Q4_K: _Layout("q4_k", _q4_k),
    Type.Q5_K: _Layout("q5_k", _q5_k),
    Type.Q6_K: _Layout("q6_k", _q6_k),
    Type.IQ4_NL: _Layout("iq4_nl", _q4_0),
    Type.IQ4_XS: _Layout("iq4_xs", _iq4_xs),
    Type.MXFP4: _Layout("mxfp4", _mxfp4),
}


def has_kernel(tensor: GgufTensor) -> bool:
    """Returns whether a tensor is a quantized matrix, or a stack of them, that stays quantized."""
    return tensor.type in _LAYOUTS and len(tensor.shape) > 1


def is_widened(tensor: GgufTensor) -> bool:
    """Returns whether a tensor is in a quantized type for which there is no kernel."""
    return tensor.type not in _LAYOUTS and tensor.type not in _FLOAT_TYPES


def stored_tensor(tensor: GgufTensor) -> StoredTensor:
    """Returns the way to read a tensor: quantized if there is a kernel for it, and otherwise in floats."""
    if has_kernel(tensor):
        quantized = StoredQuantized(_LAYOUTS[tensor.type].kind, partial(_read_quantized, tensor))
        return StoredTensor.from_quantized(quantized, *tensor.shape)
    dtype = _FLOAT_TYPES.get(tensor.type, torch.float16)
    return StoredTensor(partial(read_floats, tensor), tensor.shape, dtype, was_quantized=is_widened(tensor))


def read_floats(tensor: GgufTensor) -> Tensor:
    """Reads a tensor in its own floating-point type. The package gguf widens a quantized one, to float16."""
    data = tensor.read_bytes()
    if tensor.type in _FLOAT_TYPES:
        return data.view(_FLOAT_TYPES[tensor.type])
    rows = data.view(-1, data.shape[-1])
    result = torch.empty(len(rows), tensor.shape[-1], dtype=torch.float16)
    step = max(_CHUNK_BYTES // rows.shape[1], 1)
    for source, target in zip(rows.split(step), result.split(step), strict=True):
        try:
            target.copy_(torch.from_numpy(gguf.dequantize(source.numpy(), tensor.type)))
        except NotImplementedError:
            raise CheckpointError(
                f"{tensor.name} in {str(tensor.path)!r} has the type {tensor.type.name}, which the package gguf cannot"
                " decode. Use a file in another quantization, such as Q4_K_M."
            ) from None
    return result.view(tensor.shape)


def _read_quantized(tensor: GgufTensor) -> QuantizedWeight:
    layout = _LAYOUTS[tensor.type]
    _, block_bytes = gguf.GGML_QUANT_SIZES[tensor.type]
    blocks = tensor.read_bytes().view(-1, block_bytes)
    examples = layout.split(blocks[:1])
    fields = {name: example.new_empty(len(blocks), example.shape[1]) for name, example in examples.items()}
    step = _CHUNK_BYTES // block_bytes
    for start in range(0, len(blocks), step):
        for name, values in layout.split(blocks[start : start + step]).items():
            fields[name][start : start + step] = values

    *rows, inputs = tensor.shape
    fields = {name: values.view(*rows, -1) for name, values in fields.items()}
    group_size = inputs // fields["scales"].shape[-1]
    weight = QuantizedWeight(layout.kind, groups=torch.arange(inputs) // group_size, **fields)  # type: ignore[arg-type]
    if not has_finite_scales(weight):
        raise damaged(tensor.path, ValueError(f"a scale of {tensor.name} is not a finite number"))
    return weight
