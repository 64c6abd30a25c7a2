"""The Triton kernels against the PyTorch functions that define the ops: on a GPU, or else under the interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from op_cases import ATTENTIONS, PRODUCTS, RECURRENCES, ROW_OPS, Case, run
from stand_in import HAS_GPU, some_gpu

from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.backends.pytorch import PyTorchProgram

# The interpreter's products are wrong in bfloat16.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if HAS_GPU else [])]


def assert_matches(build, dtype, steps, page_size=32, cache_dtype=None, spans=()):
    """The reference gets the same rounded inputs, and computes in float32."""

    def on_gpu(plan, constants, limits):
        program = CudaProgram(plan, constants, limits, some_gpu(), dtype)
        program.allocate_cache(limits.num_pages)
        return program

    case = Case(dtype)
    output, options = build(case), {"cache_dtype": cache_dtype or dtype, "page_size": page_size}
    program = case.program(on_gpu, output, **options)
    assert not program.pytorch_ops
    expected = run(case.program(PyTorchProgram, output, **options), *steps, page_size=page_size, spans=spans)
    tolerance = max(2e-5, 4 * torch.finfo(dtype).eps)
    torch.testing.assert_close(
        run(program, *steps, page_size=page_size, spans=spans), expected, atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", [*PRODUCTS, *ROW_OPS])
def test_dense_ops(name, dtype):
    assert_matches((PRODUCTS | ROW_OPS)[name], dtype, [[1], [5]])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_over_mixed_batches_and_split_decodes(name, dtype):
    steps = [[70, 1, 13], [3, 1, 1], [1, 1, 1], [1, 0, 0], [0, 1, 0]]
    assert_matches(ATTENTIONS[name], dtype, steps, page_size=32 if dtype == torch.float32 else 96)


def test_a_long_decode_whose_window_starts_inside_a_split():
    assert_matches(lambda case: case.attention(2, 1, 16, 16, window=200, sinks=True), torch.float32, [[300], [1], [1]])


def test_a_cache_that_is_narrower_than_the_activations():
    assert_matches(ATTENTIONS["one head each"], torch.float32, [[40, 2], [1, 1]], cache_dtype=torch.float16)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", RECURRENCES)
def test_recurrences(name, dtype):
    assert_matches(RECURRENCES[name], dtype, [[18, 1, 0], [1, 2, 2], [0, 1, 1]])


def test_every_kernel_compiles_for_ampere_and_hopper():
    root = Path(__file__).parent
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, root / "compile_ahead.py"], env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    kernels = ["_activate_kernel", "_attention_kernel", "_merge_kernel", "_norm_kernel", "_rope_kernel"]
    assert {tuple(line.split()[:2]) for line in done.stdout.splitlines()} == {
        (k, sm) for k in kernels for sm in ("sm_80", "sm_90")
    }
    sources = "".join(path.read_text() for path in (root.parent / "autodeploy/backends/cuda").glob("*.py"))
    assert sources.count("_kernel(\n") == len(kernels)
