"""The self-test at start-up: it passes right kernels, and replaces planted faults."""

import logging
from dataclasses import replace
from functools import partial

import pytest
import torch
import triton
from triton.compiler.errors import CompilationError

from autodeploy import LLM, DeploymentError, ops, platforms
from autodeploy.backends.cuda.kernels import dense
from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.backends.cuda.self_test import row_ops, selection
from autodeploy.backends.cuda.self_test.calls import Comparison, distinct_calls
from autodeploy.plan import rows
from tests.support import tiny
from tests.support.gpu.fake_gpu import HAS_GPU, slow, some_gpu
from tests.support.gpu.scaled_mm import scaled_mm
from tests.support.op_cases import ATTENTIONS, MATMULS, RECURRENCES, ROW_OPS, Case, route_op, scan_op
from tests.support.quantized_cases import LAYOUTS, WIDE_GROUPS, Named, experts, mlp

ALL = MATMULS | ROW_OPS | ATTENTIONS | RECURRENCES
QUICK = ["gated", "residual and norm", "route by groups", "short convolution"]


def loaded(build, dtype=torch.float32, case=None, tokens=8, context=40, cache_dtype=None, **options):
    """The arguments of `choose_kernels`."""

    def make(plan, constants, limits):
        small = {"max_tokens": tokens, "max_logit_rows": tokens, "max_sequences": 4, "max_seq_len": context}
        limits = replace(limits, **small, cache_dtype=cache_dtype or dtype)
        found.extend((CudaProgram(plan, constants, limits, some_gpu(), dtype), plan, constants))
        return found[0]

    case = case or Case(dtype)
    found = []
    case.program(make, build(case), **options)
    return found


def assert_all_stay(program, *others):
    selection.choose_kernels(program, *others)
    assert program.functions == {op: launchers[0] for op, launchers in program.candidates.items()}


def by_definition(program):
    """Quicker than the interpreter, where the kernels are not the subject."""
    for op in program.candidates.keys() & ops.OPS.keys():
        program.candidates[op] = [partial(ops.OPS[op])]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in ALL])
def test_right_kernels_stay(name):
    sizes = {"tokens": 320, "context": 1024} if HAS_GPU else {}
    assert_all_stay(*loaded(ALL[name], torch.bfloat16 if HAS_GPU else torch.float16, **sizes))


@pytest.mark.parametrize("build", [mlp, slow(experts)])
@pytest.mark.parametrize("layout", [name if name == "int4, shuffled" else slow(name) for name in LAYOUTS])
def test_right_kernels_stay_on_quantized_weights_taken_in_pieces(layout, build, monkeypatch):
    monkeypatch.setattr(row_ops, "_WEIGHTS_AT_ONCE", 6000)
    assert_all_stay(*loaded(build, torch.float16, Named(**LAYOUTS[layout]), tokens=2))


@pytest.mark.parametrize("layout", list(map(slow, WIDE_GROUPS)))
def test_right_kernels_stay_on_wide_groups_and_on_fp8_hardware(layout, monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch.version, "cuda", torch.version.cuda or "13.0")
    build = partial(mlp, width=256, inner=128)
    program, *others = loaded(build, torch.bfloat16, Named(**WIDE_GROUPS[layout]), tokens=320 if HAS_GPU else 40)
    assert_all_stay(program, *others)
    if layout == "fp8, by row" and program.gpu.capability >= (8, 9):
        assert program.functions["linear"].rounds_inputs


@pytest.mark.parametrize("dtype", [slow(torch.float32), slow(torch.float16)], ids=str)
def test_right_kernels_stay_on_an_8_bit_cache(dtype):
    assert_all_stay(*loaded(ATTENTIONS["grouped"], dtype, cache_dtype=torch.int8))


LONG = {
    "delta rule": lambda case: scan_op(case, 2, 1, 128, 64, "head", delta=True),
    "decay by key": lambda case: scan_op(case, 1, 1, 128, 64, "key", delta=True),
    "mamba 2": lambda case: scan_op(case, 2, 1, 128, 64, "head"),
    "mamba": lambda case: scan_op(case, 1, 1, 16, 32, "rates"),
    "attention": lambda case: case.attention(4, 1, 128, 128, rotary_dim=128),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", list(map(slow, LONG)))
def test_right_kernels_stay_on_long_prompts(name, dtype):
    program, *others = loaded(LONG[name], dtype, tokens=280, context=1024)
    own = {op: program.candidates[op] for op in ("scan", "paged_attention")}
    by_definition(program)
    program.candidates |= own
    program.functions = {op: launchers[0] for op, launchers in program.candidates.items()}
    assert_all_stay(program, *others)


def test_bidirectional_attention_is_tested_as_bidirectional():
    program, plan, constants = loaded(ATTENTIONS["window"], tokens=4)
    plan.is_two_way = True
    right = program.candidates["paged_attention"][0]

    def causal(batch, **args):
        return ops.OPS["paged_attention"](batch=replace(batch, horizons=batch.horizons[:0]), **args)

    by_definition(program)
    program.candidates["paged_attention"] = [causal, right]
    selection.choose_kernels(program, plan, constants)
    assert program.functions["paged_attention"] is right


def test_adapters_are_tested_too():
    program, *others = loaded(mlp, case=Named(), tokens=2, adapters=1)
    right = program.candidates["linear"][0]
    program.candidates["linear"] = [lambda adapters, **args: right(**args), right]
    selection.choose_kernels(program, *others)
    assert program.functions["linear"] is right


def test_a_router_with_many_ties_is_not_at_fault_for_breaking_them_otherwise():
    def backwards(logits, **options):
        weights, ids = ops.OPS["route"](logits.flip(1), **options).chunk(2, dim=1)
        return torch.cat([weights, 1023 - ids], dim=1)

    program, *others = loaded(lambda case: route_op(case, 1024, 200, "sigmoid", True), torch.float16, tokens=128)
    by_definition(program)
    program.candidates["route"] = [backwards]
    selection.choose_kernels(program, *others)
    assert program.functions["route"] is backwards


def one_tile(out, args):
    if len(out) >= 64:
        out[48:64, 32:48] = out[32:48, 32:48]


def one_nan(out, args):
    if len(out) == 1:
        out[0, -1] = torch.nan


def slightly_large(out, args):
    out *= 1.06


def next_expert(out, args):
    out[-1, -1] += 1


def long_decodes(out, args):
    if len(out) == 4 == len(args["batch"].context_lengths):
        out[args["batch"].context_lengths > 500, :16] *= 0.8


def cache_entry(out, args):
    slot = int(args["batch"].slots[-1])
    args["cache"].keys[slot // 32, 0, slot % 32] = 0


def spare_state(out, args):
    if args["batch"].context_lengths[-1] == 0:
        args["state"][args["batch"].state_slots[-1].item()] = 0


def no_compile(out, args):
    if len(out) == 32:
        raise CompilationError(None, None) from CompilationError(None, None, "the shapes do not match")


def too_large(out, args):
    raise triton.OutOfResources(232448, 101376, "shared memory")


@pytest.mark.parametrize(
    ("name", "op", "spoil", "cause"),
    [
        ("plain", "linear", one_tile, "definition on 64 rows"),
        ("gated experts", "expert_linear", one_tile, "definition on 64 rows"),
        ("gated", "gated_linear", slightly_large, "where 0.031 is allowed"),
        ("layer norm", "norm", one_nan, "on 1 row (a relative error of nan"),
        ("route", "route", next_expert, "on 1 row"),
        ("grouped", "paged_attention", long_decodes, "on 4 decodes"),
        ("grouped", "write_cache", cache_entry, "on the cache that it leaves after 1 decode"),
        ("delta rule", "scan", spare_state, "on the state that it leaves after a step of 2 tokens with prompts"),
        ("plain", "linear", no_compile, "(CompilationError: the shapes do not match)"),
        ("plain", "linear", too_large, "out of resource: shared memory"),
    ],
)
def test_the_next_launcher_takes_over_from_a_faulty_one(name, op, spoil, cause, caplog):
    def faulty(**args):
        out = right(**args)
        spoil(out, args)
        return out

    program, *others = loaded(ALL[name], torch.bfloat16, tokens=64, context=1024)
    by_definition(program)
    (right,) = program.candidates[op]
    program.candidates[op] = [faulty, right]
    selection.choose_kernels(program, *others)
    assert program.functions[op] is right
    (warning,) = warnings(caplog)
    assert f"the kernel for {op} " in warning
    assert cause in warning
    assert "A plainer one takes its place" in warning
    assert all(state.isnan().all() for state in program.states)  # As `Case` left them.


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tokens, rows: (tokens[:1].expand_as(tokens), rows),
        lambda tokens, rows: (tokens, rows.roll(1, 1)),
        lambda tokens, rows: (tokens * 1.05, rows),
    ],
    ids=["one token's scale", "a neighbour's scale", "5% too much"],
)
def test_a_scaled_matmul_that_misreads_its_scales_is_replaced(spoil, monkeypatch):
    def faulty(a, b, *scales, **options):
        return scaled_mm(a, b, *(x.contiguous() for x in spoil(*scales)), **options)

    monkeypatch.setattr(torch, "_scaled_mm", faulty)
    build = partial(mlp, width=256, inner=128)
    program, *others = loaded(build, torch.bfloat16, Named(**WIDE_GROUPS["fp8, by row"]), tokens=4)
    if not hasattr(program.candidates["linear"][0], "exact"):
        pytest.skip("This GPU has no FP8.")
    calls = [x for x in distinct_calls(program, *others) if x.node.op == "linear"]
    assert "disagrees" in selection._fault(calls, program.candidates["linear"][0])


@pytest.mark.parametrize(("says_so", "spoil", "stays"), [(1, None, True), (0, None, False), (1, one_tile, False)])
def test_rounding_to_fp8_is_allowed_where_a_launcher_says_so(says_so, spoil, stays):
    def rounding(x, **args):
        out = right(x=x.to(torch.float8_e4m3fn).to(x.dtype), **args)
        if spoil:
            spoil(out, args)
        return out

    program, *others = loaded(MATMULS["gated"], torch.bfloat16, tokens=128)
    by_definition(program)
    (right,) = program.candidates["gated_linear"]
    rounding.rounds_inputs = says_so
    rounding.exact = right
    program.candidates["gated_linear"] = [rounding, right]
    selection.choose_kernels(program, *others)
    assert (program.functions["gated_linear"] is rounding) == stays


def test_with_no_launcher_left_the_definition_runs_if_a_graph_can_hold_it(caplog):
    program, *others = loaded(ROW_OPS["rms norm"])
    program.candidates["norm"] = [lambda x, **_: x, lambda **_: 1 / 0]
    selection.choose_kernels(program, *others)
    assert (program.functions["norm"], program.pytorch_ops) == (ops.OPS["norm"], {"norm": 1})
    (warning,) = warnings(caplog)
    assert "and the next one fails to compile or run (ZeroDivisionError" in warning

    program, *others = loaded(RECURRENCES["short convolution"])
    program.candidates["causal_conv"] = [lambda x, **_: x]
    with pytest.raises(DeploymentError, match="No kernel for causal_conv works on this GPU: the first disagrees"):
        selection.choose_kernels(program, *others)


def test_running_out_of_memory_is_no_fault_of_a_kernel():
    def fault(_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(torch.OutOfMemoryError):
        selection.first_agreeing("sampling", [1, 2], fault)

    def no_handle(_):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    with pytest.raises(RuntimeError, match=r"^CUDA error"):
        selection.first_agreeing("linear", [1, 2], no_handle)


def test_equal_layers_share_one_self_test():
    def build(case):
        x = case.input(8)
        for width in (8, 8, 8, 8, 9):
            x = rows("linear", width, x=x, weight=case.weight(width, 8))
        return x

    calls = [call for call in distinct_calls(*loaded(build)) if call.node.op == "linear"]
    assert [(call.args["x"].stride(0), call.node.width) for call in calls] == [(13, 8), (8, 8), (8, 9)]


def test_huge_columns_neither_raise_an_alarm_nor_hide_a_fault():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(127, 256, generator=generator)
    weight = torch.randn(512, 256, generator=generator)
    weight[::100] *= 300
    expected = x @ weight.T
    actual = (x @ weight.bfloat16().float().T).bfloat16()
    expected[:, 5] = actual[:, 5] = -torch.inf
    assert selection.relative_error(Comparison("", actual, expected)) < 0.01
    actual[3, 32:64] = 0
    assert selection.relative_error(Comparison("", actual, expected)) > 0.5


@pytest.mark.parametrize("family", [slow("llama")])
def test_a_model_survives_a_wrong_kernel(family, tmp_path, monkeypatch, caplog):
    gpu = some_gpu()
    right = dense.norm
    gpu.compares_kernels = True
    monkeypatch.setattr(platforms, "open_gpu", lambda *_: gpu)
    monkeypatch.setattr(dense, "norm", lambda x, **args: right(x, **args) * (2 if len(x) == 8 else 1))
    options = {"device": "cuda", "mode": "graph", "max_num_tokens": 8, "max_batch_size": 2, "max_seq_len": 64}
    with LLM(tiny.save(tmp_path, family), **options) as llm:
        (result,) = tiny.generate(llm, tiny.prompts(8), max_tokens=3, logprobs=5)
    tiny.assert_follows(tiny.reference(tmp_path), result, 1e-3)
    assert set(llm.report.pytorch_ops) == {"norm", "add_norm"}
    assert len(warnings(caplog)) == 2
