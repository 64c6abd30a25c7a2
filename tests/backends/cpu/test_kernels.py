"""Every build of the CPU kernels against the PyTorch functions that define the ops."""

import logging
import shutil
from array import array
from functools import partial

import pytest
import torch

from autodeploy import OptionError
from autodeploy.backends.cpu import build, select
from autodeploy.backends.cpu.library import Library, usable_libraries
from autodeploy.backends.cpu.program import CpuProgram
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.core.step_input import StepInput
from autodeploy.ops import sampling
from autodeploy.plan import rows
from tests.support.op_cases import (
    ATTENTIONS,
    BATCH,
    MATMULS,
    NUM_IDS,
    RECURRENCES,
    ROW_OPS,
    Case,
    assert_matches,
    assert_states_follow_their_routes,
    run,
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", MATMULS)
def test_matmuls(native, name, dtype):
    case = Case(dtype)
    counts = [*range(1, 14), 300] if name == "plain" else [1, 7, 151]
    assert_matches(native, case, MATMULS[name](case), [[count] for count in counts])


@pytest.mark.parametrize("name", ROW_OPS)
def test_row_ops(native, name):
    case = Case()
    assert_matches(native, case, ROW_OPS[name](case), [[1], [41]], tolerance=3e-6)


@pytest.mark.parametrize(("dtype", "block_size"), [(torch.float32, 32), (torch.float16, 96)], ids=str)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(native, name, dtype, block_size):
    case = Case()
    steps = [[250, 1, 33], [30, 1, 1], [1, 2, 1], [1, 0, 0]]
    assert_matches(native, case, ATTENTIONS[name](case), steps, cache_dtype=dtype, block_size=block_size)


@pytest.mark.parametrize("name", ["grouped", "window"])
def test_attention_is_bidirectional_within_spans(native, name):
    case = Case()
    spans = [range(3, 20), range(20, 22), range(200, 290)]
    assert_matches(native, case, ATTENTIONS[name](case), [[30, 25], [270, 1], [1, 1]], spans=spans)


def test_attention_that_is_always_causal_ignores_spans(native):
    case = Case()
    output = case.attention(6, 2, 16, 16, always_causal=True)
    expected = run(case.program(PyTorchProgram, output), [30])
    for backend in (native, PyTorchProgram):
        torch.testing.assert_close(run(case.program(backend, output), [30], spans=[range(3, 20)]), expected)


@pytest.mark.parametrize("name", RECURRENCES)
def test_recurrences(native, name):
    case = Case()
    assert_matches(native, case, RECURRENCES[name](case), [[50, 1, 0], [1, 2, 9], [0, 1, 1], [7, 0, 0]])


@pytest.mark.parametrize("name", RECURRENCES)
def test_a_state_that_changes_slots_gives_the_same_bits(native, name):
    case = Case()
    assert_states_follow_their_routes(case.program(native, RECURRENCES[name](case)), tolerance=0)


def test_bits_depend_on_neither_batch_nor_chunks_nor_threads(native):
    case = Case(torch.bfloat16)
    x = case.attention(6, 2, 32, 32, rotary_dim=32, window=400)
    x = rows("norm", 192, x=x, group=192, eps=1e-5, centered=False)
    x = rows("gated_linear", 1100, x=x, weight=case.weight(2200, 192), bias=None, activation="silu")
    x = rows("linear", 50, x=x, weight=case.weight(50, 1100))
    for build_other in (MATMULS["gated experts"], RECURRENCES["convolution"], RECURRENCES["delta rule"]):
        other = build_other(case)
        x = rows("gather", x.width + other.width, x=x, y=other, index=case.given(torch.arange(x.width + other.width)))
    whole = run(case.program(native, x, threads=1, max_tokens=540), [540])
    chunked = run(case.program(native, x, threads=3), [255, 9], [2, 30], [270, 1], [11, 0], [1, 0], [1, 1])
    assert torch.equal(chunked[:540], whole)


def test_a_float16_cache_rounds_as_pytorch_does(native):
    case = Case()
    output = case.attention(1, 1, 16, 16)
    edges = [0.0, -0.0, 1e-9, 2**-25, 3 * 2**-25, 6.1e-5, 1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520, -1e9, 0.1, -3e-6]
    values = torch.tensor([*edges, torch.inf, 2**-14, -2.5])
    case.tensors["2"][:, 3:19] = values
    program = case.program(native, output, cache_dtype=torch.float16)
    step = StepInput(32)
    step.add([0], 0, [0], 1)
    torch.testing.assert_close(program.forward(step)[0], values.half().float(), atol=0, rtol=0)
    assert program.caches[0].values[0, 0, 0].view(torch.int16).equal(values.half().view(torch.int16))


def test_embeddings_of_a_step_replace_those_of_its_tokens(native):
    case = Case()
    output = rows("overlay", 35, x=case.input(35), batch=BATCH)
    step = StepInput(32, embeddings=torch.randn(2, 35))
    step.add([5, 6, 7, 8], 0, [0], 4)
    step.embedding_rows.extend([3, 1])
    expected = torch.stack(
        [case.tensors["0"][5, 3:38], step.embeddings[1], case.tensors["0"][7, 3:38], step.embeddings[0]]
    )
    assert case.program(native, output).forward(step).equal(expected)
    assert case.program(PyTorchProgram, output).forward(step).equal(expected)


@pytest.mark.parametrize("size", [1003, 6001])
def test_sampling(native, size):
    case = Case()
    generator = torch.Generator().manual_seed(0)
    program = case.program(native, case.input(size), max_tokens=8)
    grid = torch.cartesian_prod(
        *map(torch.tensor, ([0, 1e-20, 0.7, 1e9], [0.0, 2, 50, 5000], [1e-6, 0.8, 1], [0, 0.1]))
    )
    grid = grid[(grid[:, 0] < 1e9) | (grid[:, 2] == 1)].repeat(3, 1)  # At that heat all weights tie for top-p.
    settings = torch.cat([grid, torch.rand(len(grid), 1, generator=generator)], dim=1)
    settings[:40, 4] = 0
    settings[40:80, 4] = 1 - 2**-24
    settings = settings[(settings[:, 4] < 0.9999) | (settings[:, 1] == 2)]
    logits = torch.randn(len(settings), size, generator=generator) * 3
    logits[:, ::7] = -torch.inf
    logits[0, 500] = torch.nan
    logits[1] = -torch.inf
    logits[2, 1002] = torch.inf
    logits[3, [9, 1000]] = 50
    tokens = program.sample(logits, settings)
    assert tokens[:4].tolist() == [-1, -1, -1, 9]
    assert tokens.equal(sampling.sample(logits, settings))
    assert program.sample(logits, None).equal(sampling.sample(logits, None))


def test_each_build_passes_the_self_test(library):
    assert select.agrees(library, usable_libraries()["baseline"])


def test_a_build_that_computes_wrongly_is_not_used(monkeypatch, caplog, tmp_path):
    shutil.copytree(build.SOURCES, tmp_path / "csrc")
    header = tmp_path / "csrc/simd.h"
    header.write_text(header.read_text().replace("return a * b + c;", "return a * b * 1.02f + c;"))
    monkeypatch.setattr(build, "SOURCES", tmp_path / "csrc")
    build.compile_library(["-O0"], tmp_path / "broken.so")
    libraries = {"avx2": Library(tmp_path / "broken.so", "avx2"), "baseline": usable_libraries()["baseline"]}
    monkeypatch.setattr(select, "usable_libraries", lambda: libraries)
    with caplog.at_level(logging.WARNING):
        assert select.select_library().name == "baseline"
    assert "avx2 kernels disagree" in caplog.text


def test_the_environment_can_name_a_build(monkeypatch):
    monkeypatch.setenv(select.KERNELS_VARIABLE, "baseline")
    assert select.select_library().name == "baseline"
    monkeypatch.setenv(select.KERNELS_VARIABLE, "sse9")
    with pytest.raises(OptionError, match=r"sse9.*Usable"):
        select.select_library()


@pytest.mark.parametrize(("token", "block_id"), [(NUM_IDS, 0), (-1, 0), (0, 64), (0, -1)])
def test_an_index_out_of_range_never_reaches_c(token, block_id):
    case = Case()
    step = StepInput(32)
    program = case.program(partial(CpuProgram, library=usable_libraries()["baseline"]), case.attention(1, 1, 8, 8))
    step.add([token], 0, [block_id], 1)
    with pytest.raises(ValueError, match="does not exist"):
        program.forward(step)


@pytest.mark.parametrize(
    ("field", "values"), [("state_slots", [8]), ("horizons", [0, 1, 3]), ("horizons", [2, 1, 2]), ("horizons", [0])]
)
def test_a_bad_slot_or_horizon_never_reaches_c(field, values):
    case = Case()
    step = StepInput(32)
    program = case.program(partial(CpuProgram, library=usable_libraries()["baseline"]), case.attention(1, 1, 8, 8))
    step.add([1, 2, 3], 0, [0], 1)
    setattr(step, field, array("i", values))
    with pytest.raises(ValueError, match=r"does not exist|horizons must"):
        program.forward(step)


@pytest.mark.parametrize("route", [[0, 0], [8, 0, 0], [0, -1, 1], [0, 1, 0], [0, 1, 3], [0, 1, -1]], ids=str)
def test_a_bad_state_route_never_reaches_c(route):
    case = Case()
    step = StepInput(32)
    program = case.program(partial(CpuProgram, library=usable_libraries()["baseline"]), RECURRENCES["mamba"](case))
    step.add([1, 2, 3], 0, [0], 1)
    step.state_routes.extend(route)
    with pytest.raises(ValueError, match="needs a state route"):
        program.forward(step)


def test_an_id_that_the_model_computes_gives_nan_where_its_table_ends(native):
    case = Case()
    step = StepInput(32)
    ids = rows("embedding", 1, table=case.given(torch.arange(-1.0, NUM_IDS).unsqueeze(1)), ids=case.ids)
    program = case.program(native, rows("embedding", 5, table=case.constant(3, 5), ids=ids))
    step.add([0, 1, 3, 4], 0, [0], 4)
    expected = torch.full((4, 5), torch.nan).index_copy(0, torch.tensor([1, 2]), case.tensors["1"][[0, 2]])
    torch.testing.assert_close(program.forward(step), expected, equal_nan=True)
