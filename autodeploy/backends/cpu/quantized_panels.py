"""Lays a quantized matrix out in the panels that the CPU kernels read."""

from itertools import product

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Library, ffi
from autodeploy.backends.cpu.memory import Arena, in_panels
from autodeploy.quantization.quantized_weight import BITS, QuantizedWeight


def pack_quantized(arena: Arena, blocks: QuantizedWeight, library: Library, gated: bool) -> tuple[Tensor, torch.dtype]:
    """Copies a result of `QuantizedWeight.in_blocks` into the `Panels` layout of program.h.

    Returns:
        The bytes as [..., panel, group, byte], and the type that the scales have in them.
    """
    width = library.panel_width
    bits = BITS[blocks.kind]
    sections = _float_sections(blocks)
    scales = sections[0]
    num_groups = scales.shape[-1]
    sections += [x for x in (blocks.sub_scales, blocks.sub_mins) if x is not None]
    if bits % 4:
        sections.append(_high_words(blocks.codes, bits))
    if blocks.kind == "fp8":
        sections.append(blocks.codes)
    sections = [in_panels(x, width, gated) for x in sections]
    section_bytes = [x.shape[-1] * x.itemsize // num_groups * width for x in sections]
    code_bytes = 0 if blocks.kind == "fp8" else blocks.shape[-1] // num_groups * width * (bits // 4) // 2
    packed = arena.take((*sections[0].shape[:-3], num_groups, sum(section_bytes) + code_bytes), torch.uint8)

    if code_bytes:
        _pack_codes(library, in_panels(blocks.codes.contiguous(), width, gated), bits, packed, sum(section_bytes))
    targets = packed[..., : sum(section_bytes)].split(section_bytes, -1)
    for section, target in zip(sections, targets, strict=True):
        # From [..., panel, half, lane, group, entry] to [..., panel, group, entry, half, lane].
        source = section.unflatten(-1, (num_groups, -1)).movedim((-4, -3), (-2, -1))
        target.view(section.dtype).unflatten(-1, source.shape[-3:]).copy_(source)
    return packed, scales.dtype


def _pack_codes(library: Library, codes: Tensor, bits: int, packed: Tensor, head_bytes: int) -> None:
    """Writes integer codes, [..., panel, half, lane, depth], behind the head of each group of `packed`."""
    *experts, panels, _, _, depth = codes.shape
    sizes = dict(zip(("panel_step", "half_step", "row_step"), codes.stride()[-4:-1], strict=True))
    sizes |= {"panels": panels, "depth": depth, "group": depth // packed.shape[-2], "head_bytes": head_bytes}
    sizes["panel_bytes"] = packed.shape[-2:].numel()
    sizes["is_narrow"] = bits < 8
    sizes["flipped"] = 0x88888888 if bits == 4 else 0  # It makes the codes unsigned.
    for expert in product(*map(range, experts)):
        pointers = {"codes": codes[expert].data_ptr(), "out": packed[expert].data_ptr()}
        job = sizes | {name: ffi.cast("void *", address) for name, address in pointers.items()}
        library.c.ad_pack_codes(ffi.new("CodePacking *", job))


def _float_sections(blocks: QuantizedWeight) -> list[Tensor]:
    """The scales, mins and zeros of each group. The first two are in float16 if that holds them exactly."""
    step = blocks.shared_groups
    floats = [x[..., ::step] for x in (blocks.scales, blocks.mins) if x is not None]
    fits_half = all(x.half().to(x.dtype).equal(x) for x in floats)
    sections = [x.to(torch.float16 if fits_half else torch.float32).contiguous() for x in floats]
    if blocks.zeros is not None:
        sections.append(blocks.zeros.half())
    return sections


def _high_words(codes: Tensor, bits: int) -> Tensor:
    """Joins the bits that unsigned codes have above their fourth into 32-bit words."""
    width = bits - 4
    quads = (codes + 2 ** (bits - 1)).bitwise_right_shift_(4).contiguous().view(torch.int32)
    words, *others = quads.unflatten(-1, (-1, 8 // width)).unbind(-1)
    for number, quad in enumerate(others, 1):
        words = words | quad << number * width
    return words
