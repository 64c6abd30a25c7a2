"""Scripts that tests run under a launcher: scenarios.py FUNCTION ARGUMENT... Like many, it has no `__main__` guard."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import psutil
import pytest
import torch
from transformers import AutoConfig

from autodeploy import LLM, CheckpointError, DemoLLM, DeploymentError, ModelFactoryRegistry, OptionError, SamplingParams
from autodeploy.engine.core import Engine
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.worker.worker import Worker
from tests.support import tiny, tiny_vision

PROMPTS = tiny.prompts(1, 70, 9)
reference = cache(tiny.reference)


def follows(llm, folder, transport=None):
    assert llm.report.verified
    assert transport in (None, llm.report.transport)
    for result in tiny.generate(llm, PROMPTS, max_tokens=8, logprobs=3):
        tiny.assert_follows(reference(folder), result, 1e-3)


def assert_same(results, expected):
    for ours, theirs in zip(*([result.outputs[0] for result in side] for side in (results, expected)), strict=True):
        assert ours.token_ids == theirs.token_ids
        assert tiny.chosen_logprobs(ours) == pytest.approx(tiny.chosen_logprobs(theirs), abs=1e-3)


def one(folder, transport):
    follows(LLM(folder, max_num_tokens=48, disable_overlap_scheduler=False), folder, transport)  # It is left open.


def many(dense, experts):
    """The other rank is inside the first call throughout, though that one fails."""
    with pytest.raises(OptionError, match="Unknown option"):
        LLM(dense, wrold_size=2)
    with pytest.raises(OptionError, match=r"needs 3 ranks, and \w+ started 2"):
        LLM(dense, world_size=3)
    with pytest.raises(OptionError, match="all of world_size=2"):
        LLM(dense, moe_expert_parallel_size=3)
    with pytest.raises(CheckpointError):
        LLM(dense + "/absent")
    first = LLM(dense, max_num_tokens=48)
    assert (first.args.world_size, len({rank.pid for rank in first.report.ranks})) == (2, 2)
    os.environ["AUTODEPLOY_CPU_TRANSPORT"] = "mpi"
    with (
        LLM(experts, moe_expert_parallel_size=2, disable_overlap_scheduler=False) as second,
        ThreadPoolExecutor() as pool,
    ):
        assert second.report.sharded["experts"] == 2
        for folder in (dense, experts):  # transformers cannot load on two threads at once.
            reference(folder)
        list(pool.map(follows, [first, second], [dense, experts], ["shared memory", "MPI"]))
    follows(first, dense)
    assert_asleep(first)
    child = "from autodeploy.distributed.launchers import find_launcher; exit(find_launcher() is not None)"
    subprocess.run([sys.executable, "-c", child], check=True)


def assert_asleep(llm):
    processes = [psutil.Process(rank.pid) for rank in llm.report.ranks]
    time.sleep(0.5)
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(1)
    assert all(sum(process.cpu_times()[:2]) - spent < 0.1 for process, spent in zip(processes, before, strict=True))


def replicas(folder):
    with LLM(folder, data_parallel_size=2) as llm:
        assert (llm.args.world_size, [rank.rank for rank in llm.report.ranks]) == (2, [0, 1, 2, 3])
        follows(llm, folder)
        assert {record["replica"] for record in llm.get_stats()} == {0, 1}
    with DemoLLM(model=folder, world_size=3) as llm:
        follows(llm, folder, "shared memory")
        (prompt,) = tiny.prompts(12)
        expected = tiny.logits_of(reference(folder), prompt)
        torch.testing.assert_close(tiny.generate(llm, prompt).context_logits, expected, atol=1e-3, rtol=0)


def like_one_rank(name, *sizes):
    prompts = ["The capital of France is", "def fibonacci(n):", "One night in November, a ship appeared. " * 9]
    if hasattr(AutoConfig.from_pretrained(name), "vision_config"):
        prompts = [tiny_vision.chat(tiny_vision.make_image(0, 320, 240), "Describe this image.")]
        prompts[0]["mm_processor_kwargs"] = {"do_image_splitting": False}
    for size in (1, *map(int, sizes)):
        with LLM(name, world_size=size, dtype="float32", max_num_tokens=96) as llm:
            results = llm.generate(prompts, SamplingParams(max_tokens=24, logprobs=1), use_tqdm=False)
        held = [rank.weight_bytes for rank in llm.report.ranks]
        if size == 1:
            expected = results
            (whole,) = held
        assert_same(results, expected)
        assert (len(held), llm.report.pytorch_ops) == (size, {})
        assert size == 1 or max(held) <= 0.7 * whole
        errors = [
            abs(ours - theirs)
            for pair in zip(results, expected, strict=True)
            for ours, theirs in zip(*(tiny.chosen_logprobs(result.outputs[0]) for result in pair), strict=True)
        ]
        print(f"{size} ranks hold {[round(count / whole, 3) for count in held]}, and are {max(errors):.2g} off.")


def two_hosts(folder):
    with LLM(folder) as llm:
        follows(llm, folder, "MPI")
        assert len({os.readlink(f"/proc/{rank.pid}/ns/net") for rank in llm.report.ranks}) == 2
    os.environ["AUTODEPLOY_CPU_TRANSPORT"] = "gloo"
    with LLM(folder) as llm:
        follows(llm, folder, "gloo")
    with LLM(folder, data_parallel_size=2) as llm:
        follows(llm, folder)


def own_factory(folder):
    """Only this process knows the factory, so the other rank gets its weights from here."""

    @ModelFactoryRegistry.register("mine")
    class Mine(AutoModelForCausalLMFactory):
        pass

    with LLM(folder, model_factory="mine", tensor_parallel_size=2, compile_backend="torch-simple") as llm:
        follows(llm, folder, "gloo")
    with pytest.raises(OptionError, match="On rank 1: The factory 'mine' is not registered here"):
        LLM(folder, model_factory="mine", data_parallel_size=2)


def serve(folder, transport="", timeout="300"):
    """Keeps the ranks busy until something ends the job."""
    os.environ["AUTODEPLOY_CPU_TRANSPORT"] = transport
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Tests that run in the background ignore it.
    llm = LLM(folder, world_size=2, rank_timeout=float(timeout))
    tiny.generate(llm, PROMPTS, max_tokens=2)
    print("Ranks:", *(rank.pid for rank in llm.report.ranks))
    while True:
        tiny.generate(llm, PROMPTS, max_tokens=300)


def fault_in(folder, method, fault):
    """Under a launcher every rank runs this, so the other one gets the fault."""

    def faulty(self, _):
        print("Fault.")
        {"die": lambda: os._exit(7), "raise": lambda: 1 / 0, "hang": lambda: time.sleep(1000)}[fault]()

    setattr(Worker, method, faulty)
    LLM(folder, rank_timeout=20)


def bad_replicas(folder, other):
    """First the other rank finds another checkpoint under the same name, and then its engine hangs."""
    fetch = AutoModelForCausalLMFactory.prefetch_checkpoint

    def fetch_other(self, **options):
        self._model = other
        AutoModelForCausalLMFactory.prefetch_checkpoint = fetch
        fetch(self, **options)

    if os.environ["PMI_RANK"] == "1":
        AutoModelForCausalLMFactory.prefetch_checkpoint = fetch_other
        Engine.step = lambda self: time.sleep(1000)
    with pytest.raises(DeploymentError, match="ranks 0 and 1 give different logits"):
        LLM(folder, data_parallel_size=2)
    LLM(folder, data_parallel_size=2, rank_timeout=10).generate(["one", "two"])


def raises(folder):
    LLM(folder)
    raise SystemExit(3)


def absent(rank):
    if os.environ["PMI_RANK"] == rank:
        time.sleep(1000 * int(rank))
        sys.exit()
    LLM("any", rank_timeout=2)


def gpus(folder, dtype):
    """Decode steps run as CUDA graphs, with their collectives inside. A stand-in has gloo in place of NCCL."""
    from autodeploy import platforms
    from tests.support.gpu.fake_gpu import HAS_GPU, StandInGpu

    if not HAS_GPU:
        from tests.support.gpu import strict_interpreter

        strict_interpreter.install()
        platforms.open_gpu = lambda *_: StandInGpu()
        from autodeploy.distributed import placement

        placement._devices = lambda args, hosts: [f"cuda:{rank}" for rank in range(len(hosts))]
    options = {"device": "cuda", "dtype": dtype, "max_num_tokens": 24, "max_batch_size": 4, "max_seq_len": 48}
    prompts = tiny.prompts(1, 30, 9)
    with LLM(folder, world_size=2, **options) as llm:
        assert (llm.report.backend, llm.report.transport) == ("cuda", "NCCL" if HAS_GPU else "gloo")
        program = llm._executor._thread._args[0].program._shard
        replays = []
        assert program.logit_kernels is llm._executor._thread._args[0].program.logit_kernels
        for size, graph in program.graphs.replays.items():
            program.graphs.replays[size] = lambda graph=graph: replays.append(graph())
        for result in tiny.generate(llm, prompts, max_tokens=5, logprobs=3):
            is_exact = dtype == "float32"
            tiny.assert_follows(reference(folder), result, 1e-3 if is_exact else 0.05, is_exact)
        assert len(replays) >= 3


globals()[sys.argv[1]](*sys.argv[2:])
print("The scenario has passed.")
