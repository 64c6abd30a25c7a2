"""The C kernels for quantized weights, the 8-bit cache and adapters, against PyTorch."""

import pytest
import torch
from op_cases import ATTENTIONS, BATCH, NUM_IDS, Case, run
from test_cpu_kernels import assert_matches, built, native  # noqa: F401

from autodeploy.backends.program import Limits
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.coded import Coded
from autodeploy.graph.matrices import attach_adapters
from autodeploy.graph.nodes import columns
from autodeploy.ops.constants import Constants
from autodeploy.ops.low_rank import Adapter, LowRank
from autodeploy.plan import Node, Plan, rows
from autodeploy.step import StepInput

# ruff: noqa: F811
LAYOUTS = {
    "int4": {"kind": "int4", "group": 32},
    "int4, zeros, ragged": {"kind": "int4", "group": 48, "zeros": True, "scale_type": torch.float32},
    "int4, shuffled": {"kind": "int4", "group": 64, "zeros": True, "shuffled": True},
    "int8": {"kind": "int8", "group": 64},
    "int8, zeros, by row": {"kind": "int8", "group": 10**6, "zeros": True, "scale_type": torch.bfloat16},
    "fp8": {"kind": "fp8", "group": 32, "scale_type": torch.float32},
}


class Named(Case):
    """Its weights come from a checkpoint."""

    def __init__(self, **layout):
        super().__init__()
        self.layout, self.weights = layout, {}

    def weight(self, *shape):
        value = self.coded(shape, **self.layout) if self.layout else self.random(*shape) / shape[-1] ** 0.5
        self.weights[name := f"w{len(self.weights)}"] = value
        return Node("weight", shape, name=name)

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def coded(self, shape, kind, group, zeros=False, shuffled=False, scale_type=torch.float16):
        bound, groups = 8 if kind == "int4" else 128, torch.arange(shape[-1]) // group
        groups = groups[torch.randperm(len(groups), generator=self.generator)] if shuffled else groups
        codes = torch.randint(-bound, bound, shape, generator=self.generator, dtype=torch.int8)
        codes = (self.random(*shape) * 60).to(torch.float8_e4m3fn).view(torch.int8) if kind == "fp8" else codes
        scales = (self.random(*shape[:-1], int(groups.max()) + 1) / bound / shape[-1] ** 0.5).to(scale_type)
        offsets = torch.randint(-bound, bound + 1, scales.shape, generator=self.generator, dtype=torch.int16)
        return Coded(kind, codes, scales, groups, offsets if zeros else None)

    def program(self, make, output, threads=2, adapters=0, **_):
        plan = Plan(output, self.tensors)
        if adapters:
            attach_adapters(plan, self.weights)
        kinds = {name: x.kind for name, x in self.weights.items() if isinstance(x, Coded)}
        limits = Limits(200, 8, 200, 256, 64, 32, torch.float32, threads, adapters)
        return make(plan, Constants(self.tensors, self.weights.__getitem__, kinds=kinds), limits)


def mlp(case, width=100, inner=75):
    table = case.weight(NUM_IDS, width)
    x = rows("embedding", width, table=table, ids=case.ids)
    gate = {"weight": case.weight(2 * inner, width), "bias": case.constant(2 * inner), "activation": "silu"}
    x = rows("linear", width, x=rows("gated_linear", inner, x=x, **gate), weight=case.weight(width, inner))
    return rows("linear", NUM_IDS, x=rows("select_rows", width, x=x, batch=BATCH), weight=table)


def experts(case):
    choice = rows("route", 4, logits=case.input(5), count=2, scoring="softmax", normalised=True)
    ids = columns(choice, 2, 4)
    gate = {"weight": case.weight(5, 80, 70), "activation": "silu", "gated": True}
    x = rows("expert_linear", 80, x=case.input(70), ids=ids, **gate)
    return rows("expert_linear", 66, x=x, weight=case.weight(5, 33, 40), ids=ids)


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

    def change(name, rank, gains):
        outputs, inputs = case.weights[name].shape
        factors = case.random(rank, inputs) / inputs**0.5, case.random(outputs, rank) / rank**0.5
        return LowRank(*factors, case.random(outputs) if gains else None)

    settings = [(1, 200, False, "w0 w1 w2"), (2, 3, True, "w0 w1 w2"), (3, 40, False, "w1"), (1, 1, True, "w2")]
    for slot, rank, gains, names in settings:
        adapter = Adapter(b"", {name: change(name, rank, gains) for name in names.split()})
        step = StepInput(32)
        for number, (count, own) in enumerate([(30, 1), (1, 0), (1, 2), (3, 3), (14, 2), (2, 0)][: 2 * slot]):
            step.add(range(number, number + count), 0, [number], min(count, 2), adapter_slot=own)
        for program in programs:
            program.set_adapter(slot, adapter)
        torch.testing.assert_close(*(program.forward(step) for program in programs), atol=1e-4, rtol=1e-4)
