"""The C kernels of sparse attention and of its indexer, against their definitions."""

import pytest
import torch

from autodeploy.backends.pytorch import PyTorchProgram
from tests.support.op_cases import INDEXERS, SPARSE_ATTENTIONS, Case, assert_matches, run

STEPS = [[70, 3], [150, 1], [1, 45], [1, 1]]
CACHES = [torch.float32, torch.float16, torch.int16, torch.int8]


@pytest.mark.parametrize("name", INDEXERS | SPARSE_ATTENTIONS)
@pytest.mark.parametrize(("dtype", "block_size"), [(torch.float32, 32), (torch.float16, 96)], ids=str)
def test_kernels_match_their_definitions(native, name, dtype, block_size):
    case = Case()
    output = (INDEXERS | SPARSE_ATTENTIONS)[name](case)
    assert_matches(native, case, output, STEPS, cache_dtype=dtype, block_size=block_size)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.int16, 2e-3), (torch.int8, 4e-2)], ids=str)
def test_integer_caches(native, dtype, tolerance):
    case = Case()
    output = SPARSE_ATTENTIONS["compressed"](case)
    expected = run(case.program(PyTorchProgram, output), *STEPS)
    found = run(case.program(native, output, cache_dtype=dtype), *STEPS)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", CACHES, ids=str)
def test_results_are_the_same_in_any_steps(native, dtype):
    case = Case()
    output = SPARSE_ATTENTIONS["selected latent"](case)
    whole = run(case.program(native, output, threads=1, cache_dtype=dtype), [222])
    program = case.program(native, output, threads=3, cache_dtype=dtype)
    program.workspace.shared_floats = 1000  # The indexer then takes a few tokens at a time.
    assert run(program, *STEPS)[:222].equal(whole)
