"""The C kernels for quantized and int16 (PACKED) weights, the integer KV caches and LoRA, against PyTorch."""

from functools import partial

import pytest
import torch

from autodeploy import CheckpointError
from autodeploy.backends.cpu import lone_matmul
from autodeploy.backends.cpu.library import usable_libraries
from autodeploy.backends.cpu.quantize import fastest_kernels, pack_nibbles_in_c, round_groups_in_c, unpack_nibbles_in_c
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.core.step_input import StepInput
from autodeploy.plan import rows
from autodeploy.quantization.kinds import ENCODINGS
from autodeploy.quantization.nibbles import pack_nibbles, unpack_nibbles
from autodeploy.quantization.quantize import quantized
from tests.support.op_cases import ATTENTIONS, MATMULS, NUM_IDS, Case, assert_matches, experts_op, linear_op, run
from tests.support.quantized_cases import LAYOUTS, PUBLISHED, SCALED, Named, experts, mlp, untied_mlp

PUBLISHED_KINDS = [kind for kind in ENCODINGS if kind in PUBLISHED]


@pytest.mark.parametrize("build", [mlp, experts])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_matmuls_with_quantized_weights(native, layout, build):
    case = Named(**LAYOUTS[layout])
    assert_matches(native, case, build(case), [[count] for count in (1, 2, 3, 5, 7, 8, 150)])


@pytest.mark.parametrize(
    "build", [partial(mlp, width=128), pytest.param(experts, marks=pytest.mark.heavy)], ids=["mlp", "experts"]
)
@pytest.mark.parametrize("layout", PUBLISHED)
def test_matmuls_with_published_kinds(native, layout, build):
    case = Named(**PUBLISHED[layout])
    assert_matches(native, case, build(case), [[count] for count in (1, 2, 11)])


@pytest.mark.parametrize("kind", PUBLISHED_KINDS)
def test_published_kinds_keep_their_values_and_their_size(native, kind):
    encoding = ENCODINGS[kind]
    shared = 10**6 if "fp4" in kind else 256 // encoding.sub_group
    case = Named(**PUBLISHED[kind] | {"shared": shared})
    output = rows("embedding", 1024, table=case.weight(64, 1024), ids=case.ids)
    program = case.program(native, output)
    step = StepInput(32)
    step.add(range(32), 0, [0], 32)
    assert program.forward(step).equal(case.weights["w0"].dequantize()[:32])
    (matrix,) = program.packed_matrices.values()
    assert matrix.nbytes <= 64 * (1024 * (encoding.bits + encoding.scale_bits) / 8 + 4)


@pytest.mark.parametrize("kind", ["q4_k", "q6_k", "iq4_xs", "nvfp4"])
def test_published_kinds_round_their_inputs_little_and_alike_in_any_batch(native, kind):
    case = Named(**PUBLISHED[kind])
    output = rows("linear", 40, x=case.input(192), weight=case.weight(40, 192))
    programs = [case.program(partial(native, may_round_inputs=True), output, threads) for threads in (1, 3)]
    whole = run(programs[0], [40], exact=False)
    assert whole.equal(run(programs[1], [1], [6], [4], [29], exact=False))
    expected = run(case.program(PyTorchProgram, output), [40])
    assert 0 < (whole - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("layout", SCALED)
def test_matmuls_with_input_scales(native, layout):
    case = Named(**SCALED[layout])
    output = untied_mlp(case)
    assert_matches(native, case, output, [[1], [7]])
    rounded = run(case.program(partial(native, may_round_inputs=True), output), [7], exact=False)
    expected = run(case.program(PyTorchProgram, output), [7])
    assert 0 < (rounded - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["int4", "int4_nl", "int8"])
def test_every_build_rounds_weights_alike_and_as_well_as_pytorch(kind, dtype):
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(37, 300, generator=generator).to(dtype)
    matrix[3] = 0
    quantize = partial(quantized, matrix, kind, input_scales=torch.randn(300, generator=generator).exp2())
    expected = quantize()
    first, *others = (quantize(round_with=partial(round_groups_in_c, x)) for x in usable_libraries().values())
    assert all(other.dequantize().equal(first.dequantize()) for other in others)
    assert (first.codes != expected.codes).float().mean() < 0.01
    errors = [((x.dequantize() - matrix) / x.input_scales**2).norm() for x in (first, expected)]
    torch.testing.assert_close(*errors, rtol=1e-3, atol=0)
    for value in (torch.nan, torch.inf, 1e9):
        matrix[36, 7] = torch.tensor(value)
        with pytest.raises(CheckpointError, match="too large to quantize"):
            quantize(round_with=fastest_kernels().round_groups)


@pytest.mark.parametrize("layout", LAYOUTS | SCALED)
def test_the_references_matmul_is_in_float32_or_declines(library, layout):
    case = Named(**(LAYOUTS | SCALED)[layout])
    for tokens, height, depth in ((1, 7, 64), (37, 109, 1088), (3, 7, 100)):
        x = case.random(tokens, depth)
        matrix = case.quantized((height + 2, depth), **(LAYOUTS | SCALED)[layout]).rows(2, height + 2)
        actual = lone_matmul.multiply_codes(library, x, matrix)
        assert actual is not None or layout not in ("int4_nl", "int8") or depth == 100
        if actual is not None:
            expected = x.double() @ matrix.dequantize().double().T
            assert (actual - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize("depth", [2, 75, 300])
def test_nibbles_are_packed_in_c_as_in_pytorch(library, depth):
    codes = torch.randint(-32, 32, (3, 9, depth), dtype=torch.int8, generator=torch.Generator().manual_seed(0))[:, 1:]
    packed = pack_nibbles(codes)
    assert pack_nibbles_in_c(library, codes).equal(packed)
    assert unpack_nibbles_in_c(library, packed).equal(unpack_nibbles(packed))


@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_a_matrix_is_multiplied_a_few_panels_at_a_time(library, monkeypatch, tokens):
    monkeypatch.setattr(lone_matmul, "_PACKED_AT_ONCE", 64 * 192)
    case = Named()
    x = case.random(tokens, 192)
    matrix = case.random(160, 192).bfloat16()
    expected = x @ matrix.float().T
    assert (lone_matmul.multiply_once(library, x, matrix) - expected).norm() < 1e-3 * expected.norm()
    for other in (matrix.half(), matrix[1:], matrix[:, 2:]):
        assert lone_matmul.multiply_once(library, x[:, : other.shape[1]], other) is None


@pytest.mark.parametrize("layout", ["int4, zeros, ragged", "int4_nl", "int8"])
def test_inputs_are_rounded_by_span_and_alike_in_any_batch(native, library, layout):
    case = Named(**LAYOUTS[layout])
    x = case.input(192)
    output = rows("linear", 40, x=x, weight=case.weight(40, 192))
    programs = [case.program(partial(native, may_round_inputs=True), output, threads) for threads in (1, 3)]
    whole = run(programs[0], [40], exact=False)
    chunked = run(programs[1], [1], [6], [4], [29], exact=False)
    assert whole.equal(chunked)
    inputs = run(case.program(PyTorchProgram, x), [40])
    sums_in_16_bits = library.name not in ("avx512vnni", "neondot", "neoni8mm")
    for group in inputs.split(case.layout["group"], dim=1):
        for block in group.split(64 if layout == "int8" else 32, dim=1):
            bounded = block
            if sums_in_16_bits and layout == "int8":
                bounded = torch.cat([block, block[:, ::2] + block[:, 1::2]], 1)
            elif sums_in_16_bits and layout == "int4_nl":
                totals = [(sign * block).relu().unflatten(1, (8, 2, 2)).sum((1, 3)) for sign in (1, -1)]
                bounded = torch.cat([block, torch.cat(totals, 1) * 127 / 512], 1)
            step = bounded.abs().amax(1, keepdim=True) / 127
            block.copy_((block / step).round() * step)
    torch.testing.assert_close(whole, inputs @ case.weights["w0"].dequantize().T, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(("kind", "group"), [("int4", 32), ("int4_nl", 32), ("int8", 32), ("int8", 64)])
def test_the_largest_codes_do_not_overflow(native, kind, group):
    case = Named(kind=kind, group=group)
    bound = 128 if kind == "int8" else 8
    signs = torch.tensor([[1, 1], [-1, -1], [1, -1], [1, 0]]).repeat(1, 32)
    inputs = torch.cat([signs.float(), torch.zeros(NUM_IDS - 4, 64)])
    x = rows("embedding", 64, table=case.given(inputs), ids=case.ids)
    output = rows("linear", 4, x=x, weight=case.weight(4, 64))
    step = StepInput(32)
    case.weights["w0"].codes.copy_((signs * bound).clamp(max=bound - 1))
    program = case.program(partial(native, may_round_inputs=True), output)
    step.add(range(4), 0, [0], 4)
    expected = inputs[:4] @ case.weights["w0"].dequantize().T
    torch.testing.assert_close(program.forward(step), expected, atol=1e-6, rtol=1 / 126)


@pytest.mark.parametrize("kind", PUBLISHED_KINDS)
def test_no_published_code_overflows_with_inputs_of_one_sign(native, kind):
    case = Named(**PUBLISHED[kind])
    count = 2 ** ENCODINGS[kind].bits
    patterns = torch.stack([torch.ones(64), torch.arange(64) % 4 < 2, torch.arange(64) % 32 < 16, torch.arange(64) % 2])
    inputs = torch.cat([patterns, -patterns, torch.zeros(NUM_IDS - 8, 64)])
    x = rows("embedding", 64, table=case.given(inputs), ids=case.ids)
    output = rows("linear", count, x=x, weight=case.weight(count, 64))
    case.weights["w0"].codes.copy_(torch.arange(count)[:, None] - count // 2)
    matrix = case.weights["w0"].dequantize()
    step = StepInput(32)
    step.add(range(8), 0, [0], 8)
    found = case.program(partial(native, may_round_inputs=True), output).forward(step)
    assert ((found - inputs[:8] @ matrix.T).abs() <= inputs[:8].abs() @ matrix.abs().T / 100 + 1e-6).all()


PACKED = {
    "plain": lambda case: linear_op(case, "linear", 300, 110, False, None),
    "deep": MATMULS["deep"],
    "gated": lambda case: linear_op(case, "gated_linear", 75, 63, True, "silu"),
    "gated experts": lambda case: experts_op(case, 7, 3, 37, 60, bias=True, gated=True, activation="silu"),
    "experts with their own inputs": lambda case: experts_op(case, 5, 2, 70, 101, own_inputs=True, spare_ids=2),
}


@pytest.mark.parametrize("name", PACKED)
def test_matmuls_with_int16_weights(native, name):
    case = Case(torch.bfloat16)
    packing = partial(native, use_int16=True)
    output = PACKED[name](case)
    counts = [*range(1, 14), 25, 33, 230] if name == "plain" else [1, 7, 151]
    assert case.program(packing, output).weight_bytes < case.program(native, output).weight_bytes
    assert_matches(packing, case, output, [[count] for count in counts], 1e-3)


def test_packing_keeps_all_but_the_smallest_weights_exact(native):
    case = Case(torch.bfloat16)
    table = case.weight(NUM_IDS, 150)
    weights = case.tensors[table["name"]]
    weights *= torch.logspace(-20, 20, NUM_IDS).unsqueeze(1).bfloat16()
    weights[:, 0] = 0
    weights[5] = 0
    x = rows("embedding", 150, table=table, ids=case.ids)
    both = {"x": x, "y": rows("linear", NUM_IDS, x=x, weight=table), "index": case.given(torch.arange(150))}
    program = case.program(partial(native, use_int16=True), rows("gather", 150, **both))
    step = StepInput(32)
    step.add(range(NUM_IDS), 0, range(4), NUM_IDS)
    error = (program.forward(step) - weights.float()).abs()
    peaks = weights.float().abs().amax(1, keepdim=True)
    assert program.precision == torch.float16
    assert error.any()
    assert (error <= peaks / 2**14).all()
    assert not error[weights.abs() >= peaks / 2**6].any()


def test_packed_sums_do_not_overflow_and_carry_what_is_not_finite(native):
    case = Case()
    patterns = torch.stack([torch.ones(128), -torch.ones(128), torch.eye(128)[0], torch.arange(128) % 16 < 4]).float()
    weights = torch.cat([patterns * size for size in (1, 255 / 128, 0.998, 3e-9, 7e8)]).bfloat16()
    inputs = torch.cat([patterns * size for size in (1, 1e-10, 1e10, 0)] + [torch.ones(NUM_IDS - 16, 128)])
    inputs[16, 70] = torch.nan
    inputs[17, 3] = torch.inf
    weights[19, 9] = torch.inf
    x = rows("embedding", 128, table=case.given(inputs), ids=case.ids)
    output = rows("linear", 20, x=x, weight=case.given(weights))
    step = StepInput(32)
    step.add(range(18), 0, [0], 18)
    results = case.program(partial(native, use_int16=True), output).forward(step)
    torch.testing.assert_close(results[:16, :19], inputs[:16] @ weights[:19].float().T, atol=0, rtol=2e-4)
    assert not results[16:].isfinite().any()
    assert not results[:, 19].isfinite().any()


def test_packed_bits_depend_on_neither_batch_nor_threads(native):
    case = Case(torch.bfloat16)
    output = rows("linear", 70, x=case.input(200), weight=case.weight(70, 200))
    programs = [case.program(partial(native, use_int16=True), output, threads=threads) for threads in (1, 3)]
    assert run(programs[0], [40]).equal(run(programs[1], [1], [6], [4], [29]))


@pytest.mark.parametrize(("use_int16", "block_size"), [(False, 32), (True, 32), (True, 96)])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_on_an_int8_cache(native, name, use_int16, block_size):
    case = Case()
    steps = [[250, 1, 33], [30, 1, 1], [1, 2, 1]]
    # A value at the very middle of two codes may round either way.
    make = partial(native, use_int16=use_int16)
    assert_matches(make, case, ATTENTIONS[name](case), steps, 5e-3, cache_dtype=torch.int8, block_size=block_size)


@pytest.mark.parametrize("block_size", [32, 96])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_on_an_int16_cache(native, name, block_size):
    case = Case()
    steps = [[250, 1, 33], [30, 1, 1], [1, 2, 1]]
    output = ATTENTIONS[name](case)
    spans = [range(40, 60), range(200, 249)] if block_size == 96 else []
    program = case.program(native, output, torch.int16, block_size)
    reference = case.program(PyTorchProgram, output, block_size=block_size)
    found = run(program, *steps, block_size=block_size, spans=spans)
    expected = run(reference, *steps, block_size=block_size, spans=spans)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int8])
def test_integer_attention_gives_the_same_bits_in_any_batch(native, dtype):
    native = partial(native, use_int16=True)
    case = Case()
    output = case.attention(6, 2, 34, 40, rotary_dim=32, window=400)
    whole = run(case.program(native, output, dtype, threads=1, max_tokens=540), [540])
    steps = [255, 9], [2, 30], [270, 1], [11, 0], [1, 0], [1, 1]
    assert run(case.program(native, output, dtype, threads=3), *steps)[:540].equal(whole)


def test_integer_attention_does_not_overflow_where_all_is_alike(native):
    case = Case()
    output = case.attention(1, 1, 64, 64)
    for table in case.tensors.values():
        table.fill_(-3)
    result = run(case.program(native, output, torch.int16), [300])
    torch.testing.assert_close(result, torch.full_like(result, -3), atol=1e-3, rtol=0)


@pytest.mark.parametrize("layout", [{}, LAYOUTS["int4"]], ids=["floats", "int4"])
def test_each_row_takes_its_own_adapter(native, layout):
    case = Named(**layout)
    output = mlp(case, inner=1100)
    programs = [case.program(make, output, adapters=3) for make in (native, PyTorchProgram)]

    settings = [(1, 200, False, "w0 w1 w2"), (2, 3, True, "w0 w1 w2"), (3, 40, False, "w1"), (1, 1, True, "w2")]
    for slot, rank, gains, names in settings:
        adapter = case.adapter(names, rank, gains)
        step = StepInput(32)
        for number, (count, own) in enumerate([(30, 1), (1, 0), (1, 2), (3, 3), (14, 2), (2, 0)][: 2 * slot]):
            step.add(range(number, number + count), 0, [number], min(count, 2), adapter_slot=own)
        for program in programs:
            program.set_adapter(slot, adapter)
        torch.testing.assert_close(*(program.forward(step) for program in programs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [1, 1e-7, 1e7])
def test_an_adapter_is_narrowed_only_if_float16_holds_it(native, size):
    case = Named()
    output = mlp(case)
    adapter = case.adapter("w0 w1 w2", 40)
    step = StepInput(32)
    for change in adapter.changes.values():
        change.down.mul_(size)
        change.up.div_(size)
    step.add(range(20), 0, [0], 20, adapter_slot=1)
    programs = [case.program(partial(native, use_int16=use_int16), output, adapters=1) for use_int16 in (True, False)]
    for program in programs:
        program.set_adapter(1, adapter)
    narrow, wide = (program.forward(step) for program in programs)
    assert narrow.equal(wide) == (size != 1)
    torch.testing.assert_close(narrow, wide, atol=1e-3, rtol=1e-3)
