"""Weight updates and sleep on the CUDA backend, whose graphs hold the addresses of the weights and of the cache."""

import pytest
import torch

from autodeploy import LLM, DeploymentError, RequestError
from autodeploy.backends.cuda.program import CudaProgram
from tests.support import tiny, zoo_models
from tests.support.gpu import emulated_gpu
from tests.support.gpu.engines import LEAST, SMALL, count_replays
from tests.support.gpu.fake_gpu import slow
from tests.support.training import Versions, answers

HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
WIDE = {"hidden_size": 64, "intermediate_size": 64}  # Narrower matrices are not quantized.
STATES = {"state_size": 4, "expand": 1}
PROMPTS = tiny.prompts(5)


@pytest.mark.parametrize(
    ("family", "fields", "options"),
    [
        slow("llama", HEADS, {}),
        slow("llama", HEADS | WIDE, {"quantize": "int8"}),
        pytest.param("mamba", STATES, {}, marks=[pytest.mark.heavy, zoo_models.needs_state_functions]),
    ],
    ids=["floats", "int8", "recurrent"],
)
def test_captured_graphs_read_the_new_weights(gpu, tmp_path, monkeypatch, family, fields, options):
    replays = count_replays(monkeypatch, gpu)
    versions = Versions(tmp_path, family, torch.float32, **LEAST | fields)
    options = SMALL | {"max_num_tokens": 8, "max_batch_size": 1} | options
    with LLM(versions.new_folder, **options) as llm:
        new = answers(llm, PROMPTS)
    with LLM(versions.old_folder, **options) as llm:
        old = answers(llm, PROMPTS)
        llm.update_weights(versions.new)
        assert answers(llm, PROMPTS) == new != old
        llm.sleep(2)
        llm.update_weights(versions.old)
        llm.wake_up()
        replays.clear()
        assert answers(llm, PROMPTS) == old
        assert replays == [1, 1]


def test_waking_up_without_memory_can_be_tried_again(tmp_path, monkeypatch):
    def run_out(program, limits):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    versions = Versions(tmp_path, "llama", torch.bfloat16, **LEAST | HEADS)
    with emulated_gpu.gpus_or_emulation(), LLM(versions.old_folder, **SMALL) as llm:
        old = answers(llm)
        llm.sleep()
        with monkeypatch.context() as patch:
            patch.setattr(CudaProgram, "new_caches", run_out)
            with pytest.raises(DeploymentError, match="Memory ran out while waking up"):
                llm.wake_up()
        with pytest.raises(RequestError, match="asleep"):
            answers(llm)
        llm.wake_up()
        assert answers(llm) == old


@pytest.mark.heavy
def test_two_ranks(tmp_path):
    versions = Versions(tmp_path, "llama", torch.bfloat16, num_hidden_layers=1)
    with emulated_gpu.gpus_or_emulation(2):
        with LLM(versions.new_folder, world_size=2, **SMALL) as llm:
            new = answers(llm)
        with LLM(versions.old_folder, world_size=2, **SMALL) as llm:
            assert answers(llm) != new
            llm.sleep(2)
            llm.update_weights(versions.new)
            llm.wake_up()
            assert answers(llm) == new
