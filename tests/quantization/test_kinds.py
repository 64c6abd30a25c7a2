"""The kinds of GGUF and ModelOpt keep their values through slicing, joining and storing."""

from dataclasses import replace

import pytest
import torch

from autodeploy.quantization.kinds import ENCODINGS
from autodeploy.quantization.quantized_weight import BLOCK, QuantizedWeight
from tests.support.quantized_cases import PUBLISHED, Named

each_layout = pytest.mark.parametrize("layout", PUBLISHED.values(), ids=PUBLISHED)


@pytest.mark.parametrize(
    ("kind", "code", "sub_scale", "expected"),
    [
        ("int5", -16, None, -8),
        ("q4_k", 7, 63, 0.5 * 63 * 15 - 0.25 * 5),
        ("q5_k", -15, 2, 0.5 * 2 * 1 - 0.25 * 5),
        ("q6_k", -32, -128, 2048),
        ("iq4_nl", -8, None, -63.5),
        ("iq4_xs", 7, -32, -16 * 113),
        ("mxfp4", 7, 125, 0.5 * 0.25 * -6),
        ("nvfp4", -5, 0x7E, 0.5 * 448 * 1.5),
    ],
)
def test_what_a_code_stands_for(kind, code, sub_scale, expected):
    def full(value, dtype=torch.int8):
        return torch.full((1, 1), value, dtype=dtype)

    fields = {} if sub_scale is None else {"sub_scales": full(sub_scale)}
    if ENCODINGS[kind].has_mins:
        fields |= {"mins": full(0.25, torch.half), "sub_mins": full(5)}
    weight = QuantizedWeight(kind, full(code), full(0.5, torch.half), torch.zeros(1, dtype=torch.long), **fields)
    assert weight.dequantize().item() == expected


@each_layout
def test_selections_and_joins_keep_every_value(layout):
    weight = Named().quantized((2, 6, 256), **layout)
    values = weight.dequantize()
    shuffled = torch.randperm(256, generator=torch.Generator().manual_seed(0))[:100]
    for dim, index in [(0, torch.tensor([1])), (1, torch.tensor([5, 0])), (2, torch.arange(48, 200)), (2, shuffled)]:
        assert weight.select(dim, index).dequantize().equal(values.index_select(dim, index))
    joined = QuantizedWeight.concat([weight, weight.select(1, torch.tensor([3]))])
    assert joined.dequantize().equal(torch.cat([values, values[:, 3:4]], 1))


@each_layout
@pytest.mark.parametrize("inputs", [range(256), range(16, 208), range(5, 104)], ids=str)
def test_blocks_and_artifacts_keep_every_value(layout, inputs):
    weight = Named().quantized((3, 256), **layout).select(1, torch.tensor(inputs))
    values = weight.dequantize()
    assert QuantizedWeight.from_stored(weight.kind, weight.stored(), False).dequantize().equal(values)

    blocks, order = weight.in_blocks()
    assert blocks.group_size * blocks.shared_groups % BLOCK == 0
    places = torch.arange(len(inputs)) if order is None else order.argsort()[-len(inputs) :]
    assert blocks.dequantize()[:, places].equal(values)


@pytest.mark.parametrize("kind", ["q4_k", "q5_k", "q6_k", "iq4_xs"])
def test_a_shared_scale_is_stored_once(kind):
    encoding = ENCODINGS[kind]
    weight = Named().quantized((4, 512), kind, encoding.sub_group, shared=256 // encoding.sub_group)
    stored_bits = 8 * sum(x.nbytes for name, x in weight.stored().items() if name != "groups")
    assert stored_bits == weight.shape.numel() * (encoding.bits + encoding.scale_bits)


def test_a_kind_has_just_its_own_fields():
    weight = Named().quantized((2, 32), "q4_k", 32)
    with pytest.raises(ValueError, match='"q4_k" must have sub_mins'):
        replace(weight, sub_mins=None)
    with pytest.raises(ValueError, match='"int4" cannot have sub_scales'):
        replace(weight, kind="int4")
