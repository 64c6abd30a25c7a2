"""The whole CUDA backend: on a GPU, or else with a stand-in for it and the kernels under Triton's interpreter."""

import logging
import weakref
from functools import partial

import pytest
import torch

from autodeploy import LLM, DeploymentError, LlmArgs, OptionError, SamplingParams, platforms
from autodeploy.backends.cuda.padding import StepShape
from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.engine.core import Engine
from autodeploy.engine.multimodal import encoder as vision_encoder
from autodeploy.engine.request import RequestBuilder
from autodeploy.factories import weight_source
from autodeploy.loader import quantization_error
from autodeploy.loader.verification.logits import LogitsVerifier
from autodeploy.quantization.quantize import quantized
from autodeploy.worker.tp_group import TensorParallelGroup
from tests.support import tiny, tiny_vision, zoo_models
from tests.support.gpu.engines import COMPACT, PROMPTS, SMALL, SMALLEST, Recorder, count_replays, deployed
from tests.support.gpu.fake_gpu import HAS_GPU, slow

# Experts, latent attention, each kind of scan with and without a paged cache, ALiBi, sinks and chunked windows.
MECHANISMS = ["mixtral", "deepseek_v3", "mamba", "mamba2", "qwen3_next", "bloom", "gpt_oss", "llama4_text"]


INTERPRETED_FAMILIES = ["llama", *(pytest.param(x, marks=pytest.mark.heavy) for x in ("gemma2", "gpt2", "cohere"))]


@pytest.mark.parametrize("family", tiny.FAMILIES if HAS_GPU else INTERPRETED_FAMILIES)
def test_families_give_the_reference_tokens_through_graphs_and_overlap(gpu, family, tmp_path, monkeypatch):
    replays = count_replays(monkeypatch, gpu)
    with LLM(tiny.save(tmp_path, family), **SMALL) as llm:
        results = tiny.generate(llm, PROMPTS, max_tokens=4, logprobs=5)
    assert (llm.report.backend, llm.report.kernels, llm.args.disable_overlap_scheduler) == ("cuda", "triton", False)
    assert family == "cohere" or not llm.report.pytorch_ops
    assert replays[2:] == [4, 4, 2]  # After verification's two: three decodes padded to four, until the first ends.
    for result in results:
        tiny.assert_follows(tiny.reference(tmp_path), result, 1e-3)


@pytest.mark.parametrize("dtype", [slow(torch.float16), *([torch.bfloat16] if HAS_GPU else [])], ids=str)
def test_16_bits_stay_near_the_reference(gpu, dtype, tmp_path):
    with LLM(tiny.save(tmp_path, "qwen3", dtype), **SMALL) as llm:
        results = tiny.generate(llm, PROMPTS, max_tokens=3, logprobs=5)
    assert llm.report.weight_dtype == llm.report.kv_cache_dtype == str(dtype).removeprefix("torch.")
    for result in results:
        tiny.assert_follows(tiny.reference(tmp_path), result, 16 * torch.finfo(dtype).eps, same_tokens=False)


@pytest.mark.parametrize(
    ("model_type", "dtype", "backend"),
    [
        pytest.param("least mamba", "float32", "torch-cudagraph", marks=zoo_models.needs_state_functions),
        *(slow(name, dtype, "torch-cudagraph") for name in MECHANISMS for dtype in ("float32", "float16")),
        *(slow(name, "float32", "torch-opt") for name in SMALLEST),
    ],
)
def test_mechanisms_follow_the_reference(gpu, saved, monkeypatch, request, model_type, dtype, backend):
    if not HAS_GPU:
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    replays = count_replays(monkeypatch, gpu)
    folder = saved(model_type)
    with LLM(folder, skip_tokenizer_init=True, dtype=dtype, compile_backend=backend, **SMALL) as llm:
        replays.clear()
        results = tiny.generate(llm, tiny.prompts(1, 27, 5), max_tokens=4, logprobs=5)
    assert (llm.report.pytorch_ops, replays) == ({}, [4, 4, 2])
    if (model_type, dtype) == ("qwen3_next", "float16"):
        reason = "It passes verification, but amplifies rounding: transformers' own float16 is 0.089 off its float32."
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    for result in results:
        tolerance = 1e-3 if dtype == "float32" else 16 * torch.finfo(torch.float16).eps
        tiny.assert_follows(tiny.reference(folder), result, tolerance, same_tokens=dtype == "float32")


@pytest.mark.parametrize(
    ("options", "has_graphs"),
    [
        ({"compile_backend": "torch-simple", "disable_overlap_scheduler": True}, False),
        ({"attn_backend": "torch"}, False),
        pytest.param({"compile_backend": "torch-opt"}, True, marks=pytest.mark.heavy),
        pytest.param({"compile_backend": "torch-compile"}, False, marks=pytest.mark.heavy),
    ],
    ids=str,
)
def test_the_other_backends_give_the_same_tokens(gpu, checkpoint, reference, monkeypatch, options, has_graphs):
    replays = count_replays(monkeypatch, gpu)
    compiled = []
    real_compile = torch.compile
    # On a CPU, Inductor's C++ takes minutes. The heavy case runs it; the other stops after the same tracing.
    backend = "aot_eager" if has_graphs and not HAS_GPU else "inductor"
    monkeypatch.setattr(torch, "compile", lambda f, **kw: compiled.append(f) or real_compile(f, backend=backend, **kw))
    with LLM(checkpoint, **SMALL | options) as llm:
        for result in tiny.generate(llm, PROMPTS, max_tokens=3, logprobs=5):
            tiny.assert_follows(reference, result, 1e-3)
    assert bool(replays) == has_graphs
    assert bool(compiled) == (options.get("compile_backend") in ("torch-opt", "torch-compile"))
    assert ("paged_attention" in llm.report.pytorch_ops) == ("attn_backend" in options)


@pytest.mark.heavy
def test_embeddings_give_what_they_give_on_the_cpu(gpu, checkpoint, tmp_path):
    from tests.support.sentence_models import save_sentences

    encoder, _ = save_sentences(tmp_path, "bert", ["mean"])
    for model in (checkpoint, encoder):
        with LLM(model, **SMALL) as llm, LLM(model) as on_cpu:
            assert (llm.report.backend, on_cpu.report.backend) == ("cuda", "cpu")
            torch.testing.assert_close(llm.embed(PROMPTS), on_cpu.embed(PROMPTS), atol=1e-4, rtol=0)


@pytest.mark.heavy
def test_scores_are_what_they_are_on_the_cpu(gpu, tmp_path):
    from tests.support import scoring_models

    scoring_models.save(tmp_path, num_hidden_layers=1)
    documents = ["A cat.", "x"]
    with LLM(tmp_path, **SMALL) as llm, LLM(tmp_path) as on_cpu:
        assert (llm.report.backend, on_cpu.report.backend) == ("cuda", "cpu")
        torch.testing.assert_close(llm.score("Who?", documents), on_cpu.score("Who?", documents), atol=1e-4, rtol=0)
        assert llm.classify([5]).probs == pytest.approx(on_cpu.classify([5]).probs, abs=1e-4)


def test_sampling_options_give_what_they_give_on_the_cpu(gpu, checkpoint):
    params = [
        SamplingParams(
            max_tokens=5, temperature=0.8, top_k=20, top_p=0.9, seed=1, logprobs=2, logprobs_mode="processed"
        ),
        SamplingParams(max_tokens=4, repetition_penalty=1.5, bad_token_ids=[5], prompt_logprobs=0),
        SamplingParams(max_tokens=3, return_context_logits=True, return_generation_logits=True),
    ]
    with LLM(checkpoint, **SMALL) as llm, LLM(checkpoint, compile_backend="torch-simple") as cpu:
        ours = llm.generate(PROMPTS, params)
        theirs = cpu.generate(PROMPTS, params)
    assert [r.outputs[0].token_ids for r in ours] == [r.outputs[0].token_ids for r in theirs]
    assert tiny.chosen_logprobs(ours[0].outputs[0]) == pytest.approx(
        tiny.chosen_logprobs(theirs[0].outputs[0]), abs=1e-3
    )
    assert len(ours[1].outputs[0].prompt_logprobs) == len(PROMPTS[1])
    torch.testing.assert_close(ours[2].context_logits, theirs[2].context_logits, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        ours[2].outputs[0].generation_logits, theirs[2].outputs[0].generation_logits, atol=1e-3, rtol=0
    )


def started(loaded_model, prompts, params):
    engine = Engine(loaded_model)
    builder = RequestBuilder(loaded_model, None, [])
    for number, prompt in enumerate(prompts):
        engine.add(builder.build(number, prompt, params, None, False, lambda update: None))
    return engine


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        pytest.param("least mamba", {}, marks=zoo_models.needs_state_functions),
        ("least mixtral", {}),
        *(slow(x, {}) for x in MECHANISMS),
        ("mixtral", COMPACT),
    ],
)
def test_a_decode_step_has_no_host_read_and_no_shape_that_depends_on_data(
    stand_in, saved, monkeypatch, model_type, options
):
    """Tensors on the meta device have no values, so a read of one, or an op whose shape needs them, raises."""
    stand_in.device = torch.device("meta")
    recordings = []
    monkeypatch.setattr(CudaProgram, "download", lambda _, tensor: torch.zeros(tensor.shape, dtype=tensor.dtype))
    monkeypatch.setattr(
        weight_source, "quantized", lambda matrix, kind, _, *rest: quantized(matrix, kind, "cpu", *rest)
    )  # On the host.
    monkeypatch.setattr(quantization_error, "measure", lambda *_: {})
    loaded_model = deployed(saved(model_type), max_num_tokens=400, **options)
    graph = loaded_model.program.graphs.replays[StepShape.of_decodes(4)]

    def recorded():
        stand_in.launches.clear()
        with Recorder() as recorder:
            graph()
        recordings.append((recorder.calls, list(stand_in.launches)))

    loaded_model.program.graphs.replays[StepShape.of_decodes(4)] = recorded
    params = SamplingParams(
        temperature=1, top_k=9, top_p=0.9, logprobs=2, logprobs_mode="processed", presence_penalty=1
    )
    for lengths in ((1, 2, 3), (200, 70, 31, 5)):
        engine = started(loaded_model, tiny.prompts(*lengths), params)
        engine.step()
        with Recorder() as recorder:
            engine.step()
        assert (recorder.uploads, len(engine.requests)) == (1, len(lengths))
    assert recordings[0] == recordings[1]
    assert len(recordings[0][1]) >= (5 if model_type in SMALLEST else 10)


def test_the_meta_device_does_notice_a_host_read(stand_in, checkpoint):
    stand_in.device = torch.device("meta")
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        deployed(checkpoint, attn_backend="torch")


@pytest.mark.parametrize(("disabled", "expected"), [(None, "F FW FW W"), (True, "FW FW FW")])
def test_the_next_step_is_launched_before_the_host_waits(stand_in, checkpoint, monkeypatch, disabled, expected):
    loaded_model = deployed(checkpoint, disable_overlap_scheduler=disabled)
    events = []
    monkeypatch.setattr(stand_in, "fence", lambda: partial(events.append, "W"))
    monkeypatch.setattr(CudaProgram, "forward", lambda *_: events.append("F") or torch.zeros(1, tiny.VOCAB))
    engine = started(loaded_model, [[1, 2]], SamplingParams(max_tokens=3, repetition_penalty=2))
    while engine.has_work:
        engine.step()
        events.append(" ")
    assert "".join(events).strip() == expected


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"max_batch_size": 20}, [1, 2, 4, 8, 16, 20]),
        ({"cuda_graph_batch_sizes": [3, 99]}, [3, 4]),
        ({"cuda_graph_config": {"max_batch_size": 2}}, [1, 2]),
    ],
)
def test_graph_sizes(stand_in, checkpoint, options, sizes):
    shapes = deployed(checkpoint, **options).program.graphs.replays
    assert sorted(shape.tokens for shape in shapes if shape.only_decodes) == sizes


def test_without_padding_only_exact_sizes_replay(stand_in, checkpoint, monkeypatch):
    replays = count_replays(monkeypatch, stand_in)
    loaded_model = deployed(checkpoint, cuda_graph_config={"enable_padding": False})
    for count in (3, 2):
        started(loaded_model, [[1]] * count, SamplingParams()).step()
    assert replays == [2]


def test_the_kv_cache_is_a_share_of_what_the_measured_steps_leave(stand_in, checkpoint):
    stand_in.free = 3_000_000
    stand_in.peak = 1_000_000
    report = deployed(checkpoint, kv_cache_config={"free_gpu_memory_fraction": 0.5}).report
    assert 450_000 < report.memory["kv_cache"] <= 500_000  # One peak for a full step, and one that the graphs keep.
    stand_in.peak = 1_500_000
    with pytest.raises(DeploymentError, match=r"left for the KV cache\. Lower max_num_tokens"):
        deployed(checkpoint)


def test_the_kv_cache_leaves_room_for_the_vision_encoder(stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(LogitsVerifier, "check", lambda *_: 0.0)
    stand_in.free = vision_encoder.CACHE_BYTES + 4_000_000
    stand_in.peak = 1_000_000
    options = SMALL | {"kv_cache_config": {"free_gpu_memory_fraction": 0.1}}
    with LLM(tiny_vision.save(tmp_path, "llava"), **options) as llm:
        assert llm.report.takes_images
    assert 50_000 < llm.report.memory["kv_cache"] <= 100_000  # A peak each for a step, graphs and the encoder.


@pytest.mark.parametrize(
    ("call", "setting"), [("peak_memory", "max_num_tokens"), ("capture", "kv_cache_config.free_gpu_memory_fraction")]
)
def test_running_out_of_memory_names_the_setting_to_lower(stand_in, checkpoint, monkeypatch, call, setting):
    def fail(function):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(stand_in, call, fail)
    with pytest.raises(DeploymentError, match=f"Memory ran out .* Lower {setting}"):
        deployed(checkpoint)


def test_shutdown_gives_the_memory_back(gpu, checkpoint, monkeypatch):
    def tensors_on_the_device():
        gpu.release()
        return torch.cuda.memory_allocated() if HAS_GPU else sum(tensor() is not None for tensor in watched)

    watched = []
    real = CudaProgram.new_caches

    def watching(*args):
        caches = real(*args)
        watched.extend(weakref.ref(cache.keys) for cache in caches)
        return caches

    monkeypatch.setattr(CudaProgram, "new_caches", watching)
    llm = LLM(checkpoint, **SMALL)
    tiny.generate(llm, [1], max_tokens=2)
    held = tensors_on_the_device()
    llm.shutdown()
    assert held - tensors_on_the_device() >= (
        llm.report.memory["weights"] + llm.report.memory["kv_cache"] / 2 if HAS_GPU else 2
    )
    assert not any(tensor() is not None for tensor in watched)


def test_cuda_is_chosen_when_it_is_there_and_upstreams_names_select_triton(stand_in, checkpoint, monkeypatch, caplog):
    args = LlmArgs(model=checkpoint, device="auto", attn_backend="flashinfer")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with caplog.at_level(logging.INFO, "autodeploy"):
        platform = platforms.choose_platform(args, torch.bfloat16, {}, TensorParallelGroup.alone(args).placements[0])
    assert (platform.name, platform.cache_dtype, platform.max_batch_size) == ("cuda", torch.bfloat16, 256)
    assert "'flashinfer' selects the Triton kernel" in caplog.text


def test_a_gpu_that_is_not_there(checkpoint):
    with pytest.raises(OptionError, match="device='cuda:99', but PyTorch sees"):
        LLM(checkpoint, device="cuda:99")
