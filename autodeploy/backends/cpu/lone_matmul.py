"""Matmuls with a matrix that is used only once, as the model's own code uses each during a first start."""

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.backends.cpu.library import Library, ffi
from autodeploy.quantization.quantized_weight import QuantizedWeight

_PACKED_AT_ONCE = 2**22  # Weights. They stay in a CPU's cache.


def multiply_once(library: Library, x: Tensor, matrix: Tensor) -> Tensor | None:
    """Returns `x @ matrix.T` in float32, or None unless the matrix is in bfloat16 and fills the kernel's tiles.

    Its error is about that of float16.
    """
    c = library.c
    height, depth = matrix.shape
    if matrix.dtype != torch.bfloat16 or height % library.panel_width or depth % c.PACKED_BLOCK:
        return None
    x = x.float().contiguous()
    out = x.new_empty(len(x), height)
    panels_at_once = max(1, _PACKED_AT_ONCE // depth // library.panel_width)
    packed = torch.empty(panels_at_once, c.ad_packed_panel_bytes(depth), dtype=torch.uint8)
    threads = min(torch.get_num_threads(), c.MAX_THREADS)
    shared = x.new_empty(len(x) * (depth + 1))
    own = x.new_empty(threads, c.OWN_FLOATS)
    scratch = {"shared": library.pointer(shared), "shared_floats": len(shared), "own": library.pointer(own)}
    workspace = ffi.new("Workspace *", scratch | {"own_floats": c.OWN_FLOATS, "threads": threads})
    batch = ffi.new("Batch *", {"num_tokens": len(x)})

    rows_at_once = panels_at_once * library.panel_width
    for rows, columns in zip(matrix.contiguous().split(rows_at_once), out.split(rows_at_once, 1), strict=True):
        c.ad_pack(library.pointer(rows), len(rows) // library.panel_width, depth, library.pointer(packed))
        weight = {"data": library.pointer(packed), "type": c.PACKED, "count": len(rows), "depth": depth}
        linear = {"x": [library.pointer(x), depth], "weight": weight | {"inputs": depth}}
        fields = {"kernel": c.LINEAR, "width": len(rows), "out": [library.pointer(columns), height], "linear": linear}
        library.replay(ffi.new("Instruction[]", [fields]), batch, workspace)
    return out


def multiply_codes(library: Library, x: Tensor, matrix: QuantizedWeight) -> Tensor | None:
    """Returns `x @ matrix.dequantize().T` in float32, or None unless the matrix is as `quantize` makes them."""
    height, depth = matrix.shape
    group = matrix.group_size
    is_plain = matrix.kind in ("int4", "int4_nl", "int8") and matrix.zeros is None and matrix.input_scales is None
    if not is_plain or group not in (32, 64) or depth % group:
        return None
    width = library.panel_width
    columns = functional.pad(x.float(), (0, 0, 0, -len(x) % width)).unflatten(0, (-1, width)).mT.contiguous()
    out = columns.new_empty(len(columns), height, width)
    tensors = {
        "codes": matrix.codes.contiguous(),
        "scales": matrix.scales.float().contiguous(),
        "x": columns,
        "out": out,
    }
    sizes = {"height": height, "depth": depth, "group": group, "panels": len(columns)}
    pointers = {name: library.pointer(tensor) for name, tensor in tensors.items()}
    job = ffi.new("CodeMatmul *", pointers | sizes | {"is_nonlinear": matrix.kind == "int4_nl"})
    library.c.ad_multiply_codes(job)
    return out.mT.flatten(0, 1)[: len(x)].contiguous()
