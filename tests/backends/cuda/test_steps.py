"""What a step on a GPU asks of the host: graphs for mixed steps, a fixed number of ops, and nothing to compile.

Run as a script, it counts those on an idle GPU.
"""

import json
import logging
import random
import sys
import threading
from contextlib import contextmanager
from functools import cache

import pytest
import torch

from autodeploy import LLM, GuidedDecodingParams, SamplingParams
from autodeploy.backends.cuda import gpu as gpu_module
from autodeploy.backends.cuda import graphs
from autodeploy.backends.cuda.kernels import dense
from autodeploy.backends.cuda.padding import StepShape, mixed_shapes
from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.backends.program import Limits
from autodeploy.core.step_input import StepInput
from autodeploy.engine.core import Engine
from autodeploy.engine.request import RequestBuilder
from tests.support import tiny, zoo_models
from tests.support.gpu import machine_code
from tests.support.gpu.engines import COMPACT, PROMPTS, SMALL, Recorder, deployed
from tests.support.gpu.fake_gpu import HAS_GPU, RecordingGpu, slow
from tests.support.paths import DATA

SAMPLING = {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "seed": 1}
# The options of each request, and the most ops and launches that a decode step may take outside its graph.
BUDGETS = {
    "greedy": ({}, 12),
    "sampling": (SAMPLING, 16),
    "penalties": ({"repetition_penalty": 1.2, "presence_penalty": 1, "frequency_penalty": 1}, 28),
    "bias and bans": ({"embedding_bias": [0.5] * tiny.VOCAB, "bad_token_ids": [7], "no_repeat_ngram_size": 2}, 28),
    "logprobs": ({"logprobs": 5}, 18),
    "processed logprobs": (SAMPLING | {"logprobs": 5, "logprobs_mode": "processed"}, 52),
    "structured output": ({"guided_decoding": GuidedDecodingParams(regex="a*")}, 20),
}
BATCHES = (2, 64, 200)


@cache
def counted(*arguments):
    return json.loads(machine_code.run_script(__file__, *map(str, arguments)).splitlines()[-1])


@pytest.mark.parametrize("name", BUDGETS)
def test_the_ops_of_a_step_do_not_grow_with_the_batch(checkpoint, name):
    decoding, mixed = counted("ops", checkpoint)[name]
    assert len(set(decoding)) == len(set(mixed)) == 1
    assert 5 < decoding[0] <= BUDGETS[name][1]
    assert mixed[0] <= BUDGETS[name][1] + 6  # The new request's row is new to the penalties, and has a bias to upload.


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mixtral", COMPACT),
        slow("llama", {"compile_backend": "torch-simple"}),
        slow("ct-fp8-tensor", {}),
        slow("llama", {"quantize": "int8", "max_batch_size": 19}),
        *(slow(name, {}) for name in ("llama", "deepseek_v3", "gpt_oss", "mamba", "mamba2", "qwen3_next")),
    ],
    ids=str,
)
def test_nothing_compiles_after_the_start(saved, model_type, options):
    folder = DATA / "quantized" / model_type if "fp8" in model_type else saved(model_type)
    at_start, later = counted("compiles", folder, json.dumps(options))
    assert at_start > 10
    assert later == []


def add(engine, builder, prompt, **params):
    add.count = getattr(add, "count", 0) + 1
    engine.add(builder.build(add.count, prompt, SamplingParams(**params), None, False, lambda _: None))


def count_ops(gpu, folder):
    """For each kind of request and each batch: the ops of a decode step, and of one that also starts a prompt."""
    loaded_model = deployed(folder, max_num_tokens=1024, max_batch_size=256, max_seq_len=64)
    builder = RequestBuilder(loaded_model, tiny.tokenizer(), [])
    counts = {}

    def count_step(engine):
        launches = gpu.launches
        replays = gpu.replays
        with Recorder() as recorder:
            engine.step()
        assert gpu.replays == replays + 1
        return len(recorder.calls) + gpu.launches - launches

    for name, (params, _) in BUDGETS.items():
        counts[name] = [], []
        for batch in BATCHES:
            engine = Engine(loaded_model)
            for number in range(batch + 1):
                add(engine, builder, [1, 2, 3], max_tokens=30 if number else 1, ignore_eos=True, **params)
            for _ in range(3):
                engine.step()
            counts[name][0].append(count_step(engine))
            add(engine, builder, [4] * 20, ignore_eos=True, **params)
            counts[name][1].append(count_step(engine))
            assert len(engine.requests) == batch + 1
    return counts


def count_compiles(gpu, folder, options):
    """Requests of every length and kind arrive in bursts, so that steps have all sizes, with and without graphs."""
    options = {"max_num_tokens": 3000, "max_batch_size": 256, "dtype": "bfloat16"} | json.loads(options)
    loaded_model = deployed(folder, **options)
    at_start = len(gpu.compiled)
    generator = random.Random(0)
    longest = loaded_model.report.max_seq_len - 30
    engine = Engine(loaded_model)
    builder = RequestBuilder(loaded_model, None, [])
    kinds = [{}, SAMPLING | {"logprobs": 1, "logprobs_mode": "processed"}, {"presence_penalty": 1, "logprobs": 16}]
    for burst in (1, 1, 2, 3, 7, 16, 1, 40, 100, 2, 300):
        for _ in range(burst):
            prompt = generator.choices(range(loaded_model.vocab_size), k=round(longest ** generator.random()))
            params = generator.choice([*kinds, *[{"prompt_logprobs": 0}] * (burst < 20)])
            add(engine, builder, prompt, max_tokens=generator.randint(1, 25), ignore_eos=True, **params)
        while engine.has_work:
            engine.step()
    return at_start, gpu.compiled[at_start:]


@pytest.mark.parametrize(
    "model_type",
    [
        "least mixtral",
        pytest.param("least mamba", marks=zoo_models.needs_state_functions),
        *map(slow, ("deepseek_v3", "gpt_oss", "mamba2", "qwen3_next")),
    ],
)
def test_mixed_steps_replay_and_follow_the_reference(gpu, saved, model_type, monkeypatch):
    with LLM(saved(model_type), skip_tokenizer_init=True, dtype="float32", **SMALL) as llm:
        monkeypatch.setattr(CudaProgram, "compute", None)  # Only graphs can go on.
        results = tiny.generate(llm, tiny.prompts(2, 25, 3, 1, 6), max_tokens=2, logprobs=5)
    for result in results:
        tiny.assert_follows(tiny.reference(saved(model_type)), result, 1e-3)


def test_every_launch_is_on_the_models_own_device(stand_in, checkpoint, monkeypatch):
    """Triton launches on the thread's current device, which is the first unless someone says otherwise."""
    entered = []
    outside = []

    @contextmanager
    def active():
        entered.append(True)
        yield
        entered.pop()

    monkeypatch.setattr(stand_in, "active", active)
    monkeypatch.setattr(type(dense._norm_kernel), "run", lambda kernel, *_, **__: outside.append(not entered))
    monkeypatch.setattr(CudaProgram, "download", lambda _, tensor: torch.zeros(tensor.shape, dtype=tensor.dtype))
    stand_in.device = torch.device("meta")
    loaded_model = deployed(checkpoint)
    engine = Engine(loaded_model)
    builder = RequestBuilder(loaded_model, tiny.tokenizer(), [])
    for name in ("penalties", "processed logprobs", "structured output"):
        add(engine, builder, [1, 2], **BUDGETS[name][0])
    outside.clear()
    engine.step()
    assert len(outside) > 5
    assert not any(outside)


def test_buckets_pad_little_and_hold_any_step():
    limits = Limits(8192, 256, 384, 4096, 100, 32, torch.bfloat16)
    table = graphs.CudaGraphs(dict.fromkeys(mixed_shapes(limits)))
    for tokens in range(2, 2050):
        step = StepInput(32)
        step.add([0] * tokens, 0, [0] * 65, 1)
        if tokens > 2048:
            assert table.shape_for(step) is None
            continue
        shape = table.shape_for(step)
        assert tokens <= shape.tokens < (tokens * 9 / 8 if tokens > 512 else tokens + 64)
        assert shape.sequences > min(tokens, 256)
        assert not shape.only_decodes
    assert not StepShape.of_mixed(257, limits).only_decodes


def test_a_failed_capture_costs_the_graphs_and_not_the_plan(gpu, checkpoint, reference, monkeypatch, caplog):
    """On a GPU, waiting for the device makes the driver give the capture up, which is the hardest to unwind."""
    compute = CudaProgram.compute
    capture = gpu.capture
    shapes = []

    def faulty_capture(function):
        shapes.append(function)
        return capture(function if len(shapes) < 2 else lambda: (function(), function.args[0].token_ids[0].item()))

    monkeypatch.setattr(gpu, "capture", faulty_capture)
    with caplog.at_level(logging.WARNING, "autodeploy"), LLM(checkpoint, **SMALL | {"mode": "auto"}) as llm:
        steps = []
        monkeypatch.setattr(CudaProgram, "compute", lambda *args: steps.append(compute(*args)))
        tiny.assert_follows(reference, tiny.generate(llm, PROMPTS[0], max_tokens=2, logprobs=5), 1e-3)
    assert (llm.report.mode, len(shapes), len(steps)) == ("graph", 2, 2)
    assert caplog.text.count("Capturing a CUDA graph failed") == 1
    if HAS_GPU:
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        assert torch.rand(1, device="cuda").item() < 1


def test_all_ranks_drop_their_graphs_when_one_fails(caplog):
    from tests.support.ranks import ThreadCommunicator, together

    class Failing(RecordingGpu):
        def capture(self, shape):
            if threading.current_thread() is threads[1] and shape.tokens == 2:
                raise RuntimeError("invalidated")
            return lambda: None

    def run(rank):
        threads[rank] = threading.current_thread()
        return graphs.capture(Failing(), communicator[rank], map(StepShape.of_decodes, (1, 2, 4)), lambda shape: shape)

    communicator = ThreadCommunicator.group(2)
    threads = [None, None]
    assert list(together(communicator, run)) == [{}, {}]
    assert "invalidated" in caplog.text
    assert "on another rank" in caplog.text


def test_each_gpu_captures_on_a_stream_of_its_own(monkeypatch):
    class Stream:
        device = "cuda:0"

    pool = [Stream() for _ in range(32)]
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: pool.append(pool.pop(0)) or pool[-1])
    monkeypatch.setattr(gpu_module, "_taken_streams", set())
    monkeypatch.setattr(gpu_module, "_free_streams", [])
    gpus = [RecordingGpu() for _ in range(33)]
    for each in gpus:
        each.device = Stream.device
    streams = [each._capture_stream for each in gpus[:2]]
    pool.append(pool.pop(0))  # Another user of the pool takes a turn.
    streams += [each._capture_stream for each in gpus[2:32]]
    assert len(set(streams)) == 32
    with pytest.raises(RuntimeError, match="hold all 32 streams"):
        _ = gpus[32]._capture_stream
    del gpus[5]
    assert gpus[-1]._capture_stream is streams[5]


@pytest.mark.skipif(HAS_GPU, reason="It tests the stand-in.")
def test_a_recording_freezes_what_a_graph_would():
    held = {"x": torch.ones(2), "factor": 2}
    first = held["x"]
    out = torch.zeros(2)
    replay = RecordingGpu().capture(lambda: out.copy_(held["x"] * held["factor"] + 1))
    held.update(x=torch.full((2,), 9.0), factor=7)
    first.fill_(3)
    replay()
    assert out.tolist() == [7, 7]
    with pytest.raises(RuntimeError, match="capturing"):
        RecordingGpu().capture(lambda: first.sum().item())


if __name__ == "__main__":
    from tests.support.gpu.idle_gpu import idle_gpu

    letter = tiny.tokenizer().encode("a", add_special_tokens=False)
    with idle_gpu(letter) as idle, torch.no_grad():
        print(json.dumps({"ops": count_ops, "compiles": count_compiles}[sys.argv[1]](idle, *sys.argv[2:])))
