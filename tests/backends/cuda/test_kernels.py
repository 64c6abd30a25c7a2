"""The Triton kernels against the PyTorch functions that define the ops: on a GPU, or else under the interpreter."""

import re
from pathlib import Path

import pytest
import torch

from autodeploy.backends.cuda.kernels import dense, moe
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.core.step_input import StepInput
from autodeploy.graph.nodes import columns
from autodeploy.ops import moe as reference_experts
from autodeploy.plan import rows
from tests.support.gpu import machine_code
from tests.support.gpu.fake_gpu import HAS_GPU, slow, some_gpu
from tests.support.gpu.kernel_cases import DTYPES, REAL_SIZES, SLOW_IN_16_BITS, assert_matches, on_gpu
from tests.support.op_cases import (
    ATTENTIONS,
    MATMULS,
    RECURRENCES,
    ROW_OPS,
    Case,
    assert_states_follow_their_routes,
    experts_op,
    route_op,
)
from tests.support.paths import ROOT, SCRIPTS


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", [*MATMULS, *ROW_OPS])
def test_dense_ops(name, dtype):
    assert_matches((MATMULS | ROW_OPS)[name], dtype, [[1], [5]])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", [slow(name) if name in ("chunks", "alibi", "latent") else name for name in ATTENTIONS])
def test_attention_over_mixed_batches_and_split_decodes(name, dtype):
    steps = [[70, 1, 13], [3, 1, 1], [1, 1, 1], [1, 0, 0], [0, 1, 0]]
    assert_matches(ATTENTIONS[name], dtype, steps, block_size=32 if dtype == torch.float32 else 96)


def test_a_long_decode_whose_window_starts_inside_a_split():
    assert_matches(lambda case: case.attention(2, 1, 16, 16, window=200, sinks=True), torch.float32, [[300], [1], [1]])


def test_a_cache_that_is_narrower_than_the_activations():
    assert_matches(ATTENTIONS["one head each"], torch.float32, [[40, 2], [1, 1]], cache_dtype=torch.float16)


def test_chunks_and_alibi():
    def build(case):
        return case.attention(2, 1, 16, 16, window=7, chunked=True, slopes=case.given(torch.tensor([0.5, 0.1])))

    assert_matches(build, torch.float32, [[20, 5], [1, 3], [1, 1]])


def test_a_group_that_spans_tiles_with_keys_that_have_a_tail():
    assert_matches(lambda case: case.attention(20, 1, 264, 8), torch.float16, [[2, 1], [1, 1]])


@pytest.mark.parametrize("options", [{}, {"window": 9}, {"always_causal": True}], ids=str)
def test_bidirectional_attention_within_spans(options):
    """One span crosses from a tile into the next. The decodes, whose horizons say nothing, are padded and replayed."""
    steps = [[36, 1], [1, 1]]
    spans = [range(3, 6), range(20, 35)]
    assert_matches(
        lambda case: case.attention(2, 1, 16, 16, **options), torch.float32, steps, spans=spans, graph_sizes=[2]
    )


@pytest.mark.parametrize("dtype", SLOW_IN_16_BITS, ids=str)
@pytest.mark.parametrize("name", RECURRENCES)
def test_recurrences(name, dtype):
    assert_matches(RECURRENCES[name], dtype, [[19 if "convolution" in name else 3, 1], [1, 2], [0, 1]])


@pytest.mark.parametrize("name", ["convolution", slow("delta rule")])
@pytest.mark.parametrize("make", [on_gpu(torch.float32), PyTorchProgram], ids=["kernel", "definition"])
def test_states_follow_their_routes(name, make):
    case = Case()
    assert_states_follow_their_routes(case.program(make, RECURRENCES[name](case)), tolerance=2e-5)


@pytest.mark.parametrize("name", ["short convolution", "mamba", "delta rule"])
@pytest.mark.parametrize("make", [on_gpu(torch.float32), PyTorchProgram], ids=["kernel", "definition"])
def test_empty_sequences_touch_no_state(name, make):
    case = Case()
    program = case.program(make, RECURRENCES[name](case))
    step = StepInput(32)
    step.add([1, 2], 0, [0], 2, state_slot=5)
    expected = program.forward(step).clone()
    for _ in range(2):
        step.add([], 0, [1], 0, state_slot=8)
    torch.testing.assert_close(program.forward(step), expected)
    assert [slot for slot in range(9) if not program.states[0][slot].isnan().all()] == [5]


@pytest.mark.parametrize("name", ["short convolution", "mamba"])
def test_measuring_capturing_and_padding_leave_the_slots_of_sequences_alone(name):
    case = Case()
    program = case.program(on_gpu(torch.float32), RECURRENCES[name](case), max_tokens=3)
    program.measure_step()
    program.measure_step(decodes=2)
    program.allocate_cache(4, [2])
    step = StepInput(32)
    step.add([1], 0, [0], 1, state_slot=5)
    program.forward(step)
    (state,) = program.states
    assert [slot for slot in range(9) if not state[slot].isnan().all()] == [5, 8]
    program.close()
    assert not program.states


@pytest.mark.parametrize(("tokens", "dtype"), [(14, torch.float32), (40, torch.float32), (560, torch.float16)], ids=str)
def test_experts_for_each_height_of_tile(tokens, dtype):
    """One expert takes several tiles, one takes none, and some ids are no expert's. The last case sorts many pairs."""
    generator = torch.Generator().manual_seed(0)
    device = some_gpu().device
    x, weight, bias = (torch.randn(*shape, generator=generator) / 2 for shape in [(tokens, 40), (3, 70, 20), (3, 70)])
    x, weight, bias = (tensor.to(device, dtype) for tensor in (x, weight, bias))
    ids = torch.tensor([2] * 9 + [0, 0, -1, 3, 2**32])[torch.randint(14, (2, tokens), generator=generator)].to(device).T
    expected = reference_experts.expert_linear(x.float(), weight, bias, ids, "silu", gated=True)
    weight[1] = torch.nan
    tolerance = max(2e-5, torch.finfo(dtype).eps)
    actual = moe.expert_linear(x, weight, bias, ids, "silu", gated=True)
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


def test_a_matrix_for_each_head_on_one_input_with_a_gate():
    assert_matches(lambda case: experts_op(case, 3, None, 9, 17, bias=True, gated=True), torch.float32, [[1], [3]])


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("grouping", [(1, 1, 1), (3, 2, 2)], ids=str)
def test_ties_and_logits_that_are_no_numbers_give_distinct_ids_of_experts(scoring, grouping):
    logits = torch.tensor([0, torch.nan, -torch.inf, torch.inf], device=some_gpu().device)[:, None].repeat(1, 9)
    logits[3, 2:] = torch.nan
    weights, ids = moe.route(logits, 3, scoring, True, 1.0, None, *grouping).cpu().chunk(2, dim=1)
    assert all(len(set(row) & set(range(9))) == 3 for row in ids.tolist())
    assert weights[0].tolist() == pytest.approx([1 / 3] * 3)
    assert weights[[1, 3]].isnan().all()  # The fault stays visible.


def test_only_ids_stay_float32_on_their_way_from_the_router():
    """bfloat16 has no odd numbers above 256."""
    case = Case()
    routed = route_op(case, 300, 2, "softmax", True)
    weights, ids = (rows("gather", 2, x=routed, y=None, index=case.given(torch.tensor(i))) for i in ([1, 0], [3, 2]))
    outputs = rows("expert_linear", 8, x=case.input(4), weight=case.weight(300, 4, 4), ids=columns(ids, 0, 2))
    program = case.program(on_gpu(torch.bfloat16), rows("mix", 4, x=outputs, weights=weights))
    assert (program.row_dtypes[weights], program.row_dtypes[ids]) == (torch.bfloat16, torch.float32)
    assert program.constants[outputs["weight"]].dtype == torch.bfloat16


def test_softplus_keeps_the_digits_of_small_step_sizes():
    x = torch.linspace(-30, 3, 200, device=some_gpu().device)[None]
    torch.testing.assert_close(dense.activate(x, "softplus"), torch.nn.functional.softplus(x), atol=0, rtol=2e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", list(map(slow, REAL_SIZES)))
def test_real_sizes(name, dtype):
    first = 70 if HAS_GPU else 40 if "convolution" in name else 3
    assert_matches(REAL_SIZES[name], dtype, [[first, 1], [2, 1], [1, 1]])


@pytest.mark.parametrize("extent", ["each", pytest.param("all", marks=pytest.mark.heavy)])
def test_every_kernel_compiles_for_ampere_and_hopper(extent):
    output = machine_code.run_script(SCRIPTS / "compile_ahead.py", extent)
    compiled = {tuple(line.split()[:2]) for line in output.splitlines()}
    here = {name for name, _ in compiled}
    assert compiled == {(name, sm) for name in here for sm in ("sm_80", "sm_90")}
    sources = "".join(path.read_text() for path in (ROOT / "autodeploy/backends/cuda").rglob("*.py"))
    kernels = set(re.findall(r"def (\w+_kernel)\(", sources))
    assert here <= kernels
    texts = [path.read_text() for path in (ROOT / "tests").rglob("*.py") if path != Path(__file__)]
    compiling = "".join(text for text in texts if re.search(r"\bmachine_code\b|GPUTarget", text))
    missing = kernels - here - set(re.findall(r"\w+_kernel\b", compiling))
    assert not missing, "Reach these in compile_ahead.py, or name them in a test that compiles them."
