"""The CUDA backend on two ranks: over NCCL where there are two GPUs, and on stand-ins where there is none."""

import pytest
import torch

from tests.support import tiny
from tests.support.gpu.fake_gpu import HAS_GPU, slow
from tests.support.jobs import launcher, passes

pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="It needs two GPUs.")

LEAST = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("family", "dtype"), [slow("llama", "float32"), slow("mixtral", "float32"), slow("llama", "float16")]
)
def test_two_ranks_follow_transformers_with_the_collectives_in_their_graphs(tmp_path, family, dtype):
    tiny.save(tmp_path, family, **{} if HAS_GPU else LEAST)
    # A stand-in has to be put in place on every rank, which takes a launcher.
    passes(launcher("alone" if HAS_GPU and family == "llama" else "torchrun", 2), "gpus", tmp_path, dtype)
