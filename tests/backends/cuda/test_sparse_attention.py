"""The Triton kernels of sparse attention and of its indexer, against their definitions."""

import pytest
import torch

from autodeploy.backends.cuda.kernels import sparse_attention
from tests.backends.cuda.test_self_test import assert_all_stay, loaded
from tests.support.gpu.fake_gpu import slow
from tests.support.gpu.kernel_cases import assert_matches
from tests.support.op_cases import SPARSE_ATTENTIONS


@pytest.mark.parametrize("name", ["selected", "compressed", slow("selected latent"), slow("compressed and selected")])
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16)], ids=str)
def test_kernels_match_their_definitions(name, dtype, monkeypatch):
    monkeypatch.setattr(sparse_attention, "_MAX_SCORES", 3000)  # The indexer then takes a few tokens at a time.
    length = 21 if name in ("selected", "compressed") else 45
    assert_matches(SPARSE_ATTENTIONS[name], dtype, [[length, 2], [1, 1]])


@pytest.mark.parametrize("name", [slow("selected latent"), slow("compressed and selected")])
def test_the_self_test_accepts_them_on_an_int8_cache(name):
    assert_all_stay(*loaded(SPARSE_ATTENTIONS[name], torch.bfloat16, cache_dtype=torch.int8))
