"""Ranks that an LLM starts itself."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from autodeploy import LLM, OptionError, RankError, RequestError, SamplingParams
from autodeploy.distributed.control import ControlGroup
from autodeploy.graph.export import capture as capturing
from autodeploy.worker.messages import Weight
from tests.support import tiny, tiny_vision
from tests.support.jobs import launcher, passes, running, scenario, succeeds
from tests.support.paths import EXAMPLES
from tests.support.server import wait_for

heavy = pytest.mark.heavy
ENDLESS = SamplingParams(max_tokens=390, n=50, temperature=1, ignore_eos=True)


def others(llm):
    return [psutil.Process(rank.pid) for rank in llm.report.ranks[1:]]


def assert_gone(processes):
    assert not psutil.wait_procs(processes, timeout=5)[1]


def test_two_ranks_from_a_thread_that_ends_and_then_one_dies(checkpoint, reference, caplog):
    with ThreadPoolExecutor(1) as pool:
        llm = pool.submit(LLM, checkpoint, world_size=2, max_num_tokens=48).result()
    with llm:
        (other,) = others(llm)
        for result in tiny.generate(llm, tiny.prompts(1, 70, 9), max_tokens=8, logprobs=3):
            tiny.assert_follows(reference, result, 1e-3)
        assert "sharded         attention 2, embedding 1, head 1, mlp 2; joined by shared memory" in str(llm.report)
        assert not other.net_connections("inet")
        assert not [c for c in psutil.Process().net_connections("unix") if "autodeploy" in c.laddr and _listens(c)]

        results = [llm.generate_async([1, 2, 3], ENDLESS) for _ in range(3)]
        assert llm.failure is None
        other.kill()
        for result in results:
            with pytest.raises(RequestError, match=r"Rank 1 died \(signal 9") as caught:
                result.result(timeout=10)
            assert caught.value.__cause__ is llm.failure
        with pytest.raises(RankError, match=r"Rank 1 died.*Make a new LLM"):
            llm.generate("again")
        wait_for(lambda: "Rank 1 died" in caplog.text, 10)  # Another thread logs it, after it has told the callers.
    assert caplog.text.count("Rank 1 died") == 1


def test_a_worker_gets_the_weights_that_the_driver_has_quantized(checkpoint, monkeypatch):
    requested = []
    broadcast = ControlGroup.broadcast

    def record(control, message, *ranks, **options):
        if isinstance(message, Weight):
            requested.extend(*ranks)
        return broadcast(control, message, *ranks, **options)

    monkeypatch.setattr(ControlGroup, "broadcast", record)
    with LLM(checkpoint, world_size=2, quantize="int8") as llm:
        assert llm.report.verified
        assert llm.report.quantization_error["kl_divergence"] < 0.05
    assert set(requested) == {1}


def _listens(connection):
    with open("/proc/net/unix") as table:
        return any(line.split()[3] == "00010000" and connection.laddr[1:] in line for line in table)


def test_replicas_answer_as_one_engine_does(checkpoint):
    options = [
        {"logprobs": 2, "prompt_logprobs": 1, "return_context_logits": True, "return_generation_logits": True},
        {"temperature": 0.9, "top_k": torch.tensor(30).numpy()[()], "seed": 1, "n": 2, "stop": ["a"], "bad": "b"},
        {"embedding_bias": [float(token == 7) * 99 for token in range(tiny.VOCAB)], "detokenize": False},
    ]

    def answers(llm):
        prompts = tiny.prompts(20, 20)
        outputs = [r for fields in options for r in tiny.generate(llm, prompts, max_tokens=6, **fields)]
        tensors = [[r.context_logits.tolist(), r.outputs[0].generation_logits.tolist()] for r in outputs[:2]]
        fields = ("text", "token_ids", "logprobs", "prompt_logprobs", "finish_reason", "stop_reason")
        return tensors, [[getattr(output, name) for name in fields] for r in outputs for output in r.outputs]

    with LLM(checkpoint) as single, LLM(checkpoint, tokenizer=tiny.tokenizer(), data_parallel_size=2) as llm:
        assert answers(llm) == answers(single)
        steps = llm.get_stats()
        assert [sum(r["numCompletedRequests"] for r in steps if r["replica"] == n) for n in (0, 1)] == [3, 3]
        for _ in range(2):
            assert tiny.generate(llm, "x", max_tokens=2, logits_processor=tiny.script([5, 6])).outputs[0].token_ids == [
                5,
                6,
            ]

        prompts = tiny.prompts(100, 100, 100, seed=1)
        tiny.generate(llm, prompts, max_tokens=1)
        assert [tiny.generate(llm, [*prompts[i], 1]).cached_tokens for i in (2, 0, 1, 1)] == [96] * 4

        if (child := os.fork()) == 0:
            refusals = 0
            for _ in range(2):
                try:
                    llm.generate_async("x")
                except RuntimeError as error:
                    refusals += "fork" in str(error)
            os._exit(refusals)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2

        streams = [llm.generate_async([1, 2], ENDLESS, streaming=True) for _ in range(2)]
        for stream in streams:
            next(stream).abort()
            assert {output.finish_reason for output in stream.result().outputs} == {"cancelled"}
        processes = others(llm)
        results = [llm.generate_async([1, 2], ENDLESS) for _ in range(2)]
    for result in results:
        with pytest.raises(RequestError, match="shut down"):
            result.result(timeout=10)
    assert_gone(processes)


@heavy
def test_replicas_take_images_and_models_that_fall_back(tmp_path):
    tiny_vision.save(tmp_path, "idefics3")
    prompts = [tiny_vision.chat(tiny_vision.make_image(seed), "What?") for seed in (0, 1)]
    for mode in ("graph", "transformers"):
        with LLM(tmp_path, data_parallel_size=2, mode=mode) as llm:
            for prompt, result in zip(prompts, tiny.generate(llm, prompts, max_tokens=6, logprobs=5), strict=True):
                tiny_vision.Reference(tmp_path).assert_same(prompt, result)
            assert {record["replica"] for record in llm.get_stats()} == {0, 1}


@heavy
def test_the_death_of_a_worker_of_another_replica_fails_all_requests(checkpoint):
    with LLM(checkpoint, world_size=2, data_parallel_size=2) as llm:
        processes = others(llm)
        results = [llm.generate_async([1, 2], ENDLESS) for _ in range(4)]
        processes[2].kill()
        for result in results:
            with pytest.raises(RequestError, match="Rank 3 died"):
                result.result(timeout=10)
        assert_gone(processes)


@heavy
def test_a_frozen_rank_times_out_and_another_llm_goes_on(checkpoint, reference):
    with LLM(checkpoint, world_size=2, rank_timeout=15) as llm, LLM(checkpoint, world_size=2) as second:
        (other,) = others(llm)
        other.suspend()
        with pytest.raises(RequestError, match="Timed out after 15 s of waiting for rank 1"):
            llm.generate_async([1, 2], ENDLESS).result(timeout=60)
        assert_gone([other])
        tiny.assert_follows(reference, tiny.generate(second, [1, 2], logprobs=1), 1e-3)


@heavy
def test_an_llm_that_is_collected_inside_its_own_step_ends_all_the_same(checkpoint):
    llm = LLM(checkpoint, world_size=2)
    processes = others(llm)
    engine = llm._executor._thread
    dropped = threading.Event()
    llm.cycle = llm
    llm.generate_async([1], SamplingParams(logits_processor=lambda *_: (dropped.wait(), gc.collect(), None)[2]))
    del llm
    dropped.set()
    engine.join(30)
    assert not engine.is_alive()
    assert_gone(processes)


@heavy
def test_a_fault_of_the_network_is_not_blamed_on_the_model(checkpoint, monkeypatch):
    monkeypatch.setenv("AUTODEPLOY_CPU_TRANSPORT", "gloo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(RankError, match="absent0"):
        LLM(checkpoint, world_size=2)


def test_a_rank_that_dies_while_the_model_is_captured_stops_the_start(checkpoint, monkeypatch):
    before, capture, reached = set(psutil.Process().children()), capturing.capture, threading.Event()

    def capture_after_a_death(*arguments):
        (other,) = set(psutil.Process().children()) - before
        other.send_signal(signal.SIGHUP)
        time.sleep(1)
        capture(*arguments)
        reached.set()

    monkeypatch.setattr(capturing, "capture", capture_after_a_death)
    with pytest.raises(RankError, match=r"Rank 1 died \(signal 1,"):
        LLM(checkpoint, world_size=2)
    assert not reached.is_set()


def test_a_start_that_fails_leaves_no_rank(tmp_path, checkpoint):
    before = set(psutil.Process().children())
    with pytest.raises(OSError, match="config"):
        LLM(tmp_path, world_size=3)
    with pytest.raises(OptionError, match="cannot split a model over 2 ranks"):
        LLM(checkpoint, world_size=2, mode="transformers")
    assert set(psutil.Process().children()) == before


@heavy
def test_a_factory_of_the_script_needs_no_main_guard(checkpoint):
    passes(launcher("alone", 1), "own_factory", checkpoint)


@heavy
@pytest.mark.parametrize(
    ("victim", "number", "message"),
    [(1, signal.SIGKILL, "Rank 1 died"), (0, signal.SIGINT, "KeyboardInterrupt"), (0, signal.SIGKILL, "")],
)
def test_no_rank_outlives_the_script(checkpoint, victim, number, message):
    with running(*launcher("alone", 1), *scenario("serve", checkpoint)) as job:
        pids = list(map(int, job.line("Ranks:").split()))
        if not message:
            os.kill(pids[1], signal.SIGSTOP)  # It cannot even notice.
        os.kill(pids[victim], number)
        assert job.status(seconds=10) != 0
        assert message in job.output


@heavy
def test_the_dotted_example_and_inspect_on_two_ranks(checkpoint):
    example = [EXAMPLES / "build_and_run_ad.py", "--model", checkpoint, "--args.runtime", "demollm"]
    example += ["--prompt.sp-kwargs.top-k", 1, "--prompt.sp-kwargs.max-tokens", 8, "--args.world-size"]
    alone, split = (succeeds(*launcher("alone", 1), *example, size) for size in (0, 2))
    assert alone.splitlines()[-1] == split.splitlines()[-1]
    assert "all_reduce" in succeeds(*launcher("alone", 1), "-m", "autodeploy", "inspect", checkpoint, "--world-size", 2)
