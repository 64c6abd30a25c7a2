"""The vision encoder on the CUDA kernels: on a GPU, or else under Triton's interpreter."""

import pytest
import torch
from torch.nn import functional

from autodeploy import LLM
from autodeploy.backends.cuda.encoder_kernels import CudaEncoderKernels
from tests.support import tiny, tiny_vision
from tests.support.gpu.emulated_gpu import gpus_or_emulation
from tests.support.gpu.engines import SMALL
from tests.support.tiny_vision import chat, make_image


def test_attention_in_chunks_is_that_of_sdpa(gpu):
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(45, 2, 24, generator=generator)
    key, value = torch.randn(2, 70, 1, 24, generator=generator)
    kernels = CudaEncoderKernels(gpu, torch.float32)
    kernels.max_rows = 40
    found = kernels.attend(query.to(gpu.device), key.to(gpu.device), value.to(gpu.device), 0.3)
    by_head = [x.transpose(0, 1) for x in (query, key, value)]
    expected = functional.scaled_dot_product_attention(*by_head, scale=0.3).transpose(0, 1)
    assert (found.cpu() - expected).abs().max() < 1e-4


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_a_model_gives_the_reference_tokens(gpu, family, tmp_path):
    prompt = chat(make_image(0), "?")
    with LLM(tiny_vision.save(tmp_path, family), **SMALL) as llm:
        result = tiny.generate(llm, prompt, max_tokens=2, logprobs=5)
    assert (llm.report.backend, llm.report.vision_kernels["attentions"]) == ("cuda", 2)
    tiny_vision.Reference(tmp_path).assert_same(prompt, result)


@pytest.mark.heavy
@pytest.mark.parametrize("ranks", [1, 2])
def test_deepstack_and_the_encoder_pass_verification_in_bfloat16(tmp_path, ranks):
    folder = tiny_vision.save(tmp_path, "qwen3_vl", torch.bfloat16)
    with gpus_or_emulation(ranks), LLM(folder, world_size=ranks, max_seq_len=128, **SMALL) as llm:
        assert tiny.generate(llm, chat(make_image(0), "?"), max_tokens=2).outputs[0].length == 2
    assert (llm.report.weight_dtype, llm.report.takes_images) == ("bfloat16", True)
    assert llm.report.vision_kernels["attentions"] == 2
