"""Generation on a GPU needs only the PyTorch stack, pydantic and cachetools."""

import sys

from tests.support.jobs import succeeds

SCRIPT = """
import sys
sys.modules |= dict.fromkeys(["cffi", "fastapi", "llguidance", "mpi4py", "prometheus_client", "starlette", "uvicorn"])

import tests.conftest  # It sets up the interpreter.
from tests.support.gpu.emulated_gpu import gpus_or_emulation
from autodeploy import LLM, GuidedDecodingParams, RequestError, SamplingParams

with gpus_or_emulation(), LLM(sys.argv[1], device="cuda", mode="graph", max_num_tokens=16, max_batch_size=2) as llm:
    try:
        llm.generate("a", SamplingParams(guided_decoding=GuidedDecodingParams(regex="b+")), use_tqdm=False)
    except RequestError as error:
        print(error)
    params = SamplingParams(max_tokens=3, ignore_eos=True, temperature=1, presence_penalty=1, logprobs=1)
    print(llm.generate("a", params, use_tqdm=False).outputs[0].length, "tokens on", llm.report.backend)
"""


def test_generation_needs_neither_llguidance_nor_the_servers_packages_nor_cffi(checkpoint):
    output = succeeds(sys.executable, "-c", SCRIPT, checkpoint)
    assert "3 tokens on cuda" in output
    assert "Run `pip install llguidance`." in output
