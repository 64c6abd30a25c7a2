"""Whole models on the CUDA lowering, in a GPU's types: on a GPU, or else on its emulation."""

import pytest
import tiny
import torch
from emulated_gpu import gpus_or_emulation

from autodeploy import LLM

SMALL = {"device": "cuda", "mode": "graph", "max_num_tokens": 64, "max_batch_size": 4}


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.heavy)])
def test_a_tiny_model_stays_near_the_reference_in_bfloat16(tmp_path, ranks):
    folder = tiny.save(tmp_path, "mixtral", torch.bfloat16)
    with gpus_or_emulation(ranks), LLM(folder, world_size=ranks, **SMALL) as llm:
        (result,) = tiny.generate(llm, tiny.prompts(9), max_tokens=3, logprobs=5)
    assert (llm.report.backend, llm.report.kv_cache_dtype, len(llm.report.ranks)) == ("cuda", "bfloat16", ranks)
    tiny.assert_follows(tiny.reference(folder), result, 16 * torch.finfo(torch.bfloat16).eps, same_tokens=False)
