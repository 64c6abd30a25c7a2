"""The C kernels for quantized weights, the 8-bit cache and adapters, against PyTorch."""

import pytest
import torch
from coded_cases import LAYOUTS, Named, experts, mlp
from op_cases import ATTENTIONS, Case, run
from test_cpu_kernels import assert_matches, built, native  # noqa: F401

from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.plan import rows
from autodeploy.step import StepInput

# ruff: noqa: F811


@pytest.mark.parametrize("build", [mlp, experts])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_of_quantized_weights(native, layout, build):
    case = Named(**LAYOUTS[layout])
    assert_matches(native, case, build(case), [[count] for count in (1, 2, 3, 5, 7, 8, 150)])


@pytest.mark.parametrize("layout", ["int4, zeros, ragged", "int8"])
def test_inputs_are_rounded_by_block_and_alike_in_any_batch(native, layout):
    case = Named(**LAYOUTS[layout])
    output = rows("linear", 40, x=(x := case.input(192)), weight=case.weight(40, 192))
    programs = [case.program(native, output, threads) for threads in (1, 3)]
    for program in programs:
        program.may_round_inputs = True
    whole, pieces = run(programs[0], [40]), run(programs[1], [1], [6], [4], [29])
    assert whole.equal(pieces)
    inputs = run(case.program(PyTorchProgram, x), [40])
    for group in inputs.split(case.layout["group"], dim=1):
        for block in group.split(32, dim=1):
            step = block.abs().amax(1, keepdim=True) / 127
            block.copy_((block / step).round() * step)
    torch.testing.assert_close(whole, inputs @ case.weights["w0"].floats().T, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_on_an_8_bit_cache(native, name):
    case, steps = Case(), [[250, 1, 33], [30, 1, 1], [1, 2, 1]]
    # A value at the very middle of two codes may round either way.
    assert_matches(native, case, ATTENTIONS[name](case), steps, 5e-3, cache_dtype=torch.int8)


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
