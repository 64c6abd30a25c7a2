"""A GGUF file on the CUDA backend."""

import pytest
import torch

from autodeploy import LLM
from tests.support import tiny
from tests.support.gpu.engines import SMALL


@pytest.mark.heavy
def test_a_file_of_mixed_types_follows_transformers(gpu, tmp_path):
    gguf_models = pytest.importorskip("tests.support.gguf_models", reason="It needs the package gguf.")
    path = gguf_models.write(tmp_path / "a.gguf", *gguf_models.llama("Q4_K", attn_v="Q6_K", ffn_down="Q5_0"))
    with LLM(path, dtype="float32", **SMALL) as llm:
        (result,) = tiny.generate(llm, [[2, 3, 5]], max_tokens=2, logprobs=5)
    assert llm.report.backend == "cuda"
    assert llm.report.memory["weights"] < 2 * path.stat().st_size
    tiny.assert_follows(llm.factory.load_model(torch.float32, torch.device("cpu")), result, 1e-3)
