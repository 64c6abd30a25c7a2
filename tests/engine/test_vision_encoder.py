"""The vision encoder on the kernels: its attention, its verification, and how it shares the device with the steps."""

import logging

import pytest
import torch
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from autodeploy import LLM, SamplingParams
from autodeploy.backends.cpu import encoder_kernels
from autodeploy.backends.cpu.encoder_kernels import CpuEncoderKernels
from autodeploy.backends.cpu.select import select_library
from autodeploy.backends.encoder_kernels import EncoderKernels
from autodeploy.engine import encoder_turns
from autodeploy.engine.multimodal.encoder import VisionEncoder
from autodeploy.factories import encoder_attention
from autodeploy.utils.time_slices import SlicedCall, pause_point
from tests.scripts import zoo_vision
from tests.support import tiny, tiny_vision, zoo_vision_models
from tests.support.tiny_vision import chat, make_image


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vision.save(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, num_threads=1) as llm:
        yield llm


def test_a_sliced_call_pauses_only_when_its_time_is_up_and_ends_when_it_is_dropped():
    events = []

    def work():
        try:
            for number in range(3):
                events.append(number)
                pause_point()
        finally:
            events.append("ended")
        return "result"

    call = SlicedCall(work)
    assert (call.run_for(0), events) == (None, [0])
    pause_point()  # This is outside the call.
    assert (call.run_for(3600), events) == ("result", [0, 1, 2, "ended"])
    events.clear()
    SlicedCall(work).run_for(0)
    assert events == [0, "ended"]


def padding(*lengths):
    return (torch.arange(150) < torch.tensor(lengths)[:, None])[:, None, None].expand(-1, 1, 110, -1)


@pytest.mark.parametrize("use_int16", [False, True])
@pytest.mark.parametrize(
    ("mask", "is_causal", "num_kernel_calls"),
    [
        (None, False, 2),
        (padding(150, 7), False, 2),
        (torch.where(padding(70, 130), 0, -torch.inf), False, 2),
        (torch.where(padding(70, 130), 0, -1.0), False, 0),
        (padding(150, 150).tril(), False, 0),
        (None, True, 0),
    ],
    ids=["no mask", "padding", "padding in floats", "a bias", "a mask for each query", "causal"],
)
def test_attention_is_that_of_sdpa_and_runs_on_the_kernel_where_it_can(mask, is_causal, num_kernel_calls, use_int16):
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(2, 110, 4, 18, generator=generator).transpose(1, 2)
    key, value = torch.randn(2, 2, 2, 150, 18, generator=generator)
    kernels = CpuEncoderKernels(select_library(), 2, use_int16)
    calls = []
    module = nn.Module()
    module.num_key_value_groups = 2
    setattr(module, encoder_attention.ATTRIBUTE, lambda *args: calls.append(args) or kernels.attend(*args))
    options = {"scaling": 0.3, "is_causal": is_causal}
    found, _ = encoder_attention._attention(module, query, key, value, mask, **options)
    expected, _ = sdpa_attention_forward(module, query, key, value, mask, **options)
    assert (found - expected).abs().max() < (2e-3 if use_int16 else 1e-5)
    assert len(calls) == num_kernel_calls


def test_features_are_bit_identical_in_any_chunks_and_on_any_threads(folder, llm, monkeypatch):
    monkeypatch.setattr(encoder_kernels, "_MAX_ROWS", 5)
    prompt = chat(make_image(0), "?")
    with LLM(folder, num_threads=2) as other:
        assert other.report.vision_kernels
        first, second = (tiny.generate(each, prompt, max_tokens=1, return_context_logits=True) for each in (llm, other))
    assert first.context_logits.equal(second.context_logits)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda result: result * 1.01, "its features differ from the module's own by"),
        (lambda result: 1 / 0, "it fails on ours (ZeroDivisionError"),
    ],
    ids=["wrong", "failing"],
)
def test_a_fault_of_the_kernels_leaves_the_encoder_to_pytorch_and_says_why(folder, monkeypatch, caplog, fault, reason):
    attend = EncoderKernels.attend
    monkeypatch.setattr(EncoderKernels, "attend", lambda *args: fault(attend(*args)))
    prompt = chat(make_image(1), "?")
    with caplog.at_level(logging.WARNING), LLM(folder, mode="graph", num_threads=1) as llm:
        tiny_vision.Reference(folder).assert_same(prompt, tiny.generate(llm, prompt, max_tokens=2, logprobs=5))
    assert not llm.report.vision_kernels
    assert reason in llm.report.vision_fallback_reason
    assert reason in str(llm.report)
    assert reason in caplog.text


@pytest.fixture
def turns_taken(monkeypatch):
    """Makes the encoder pause wherever it can, and lists whether it was left inside a tile after each turn."""
    paused, encode_next = [], VisionEncoder.encode_next

    def shortest_turn(self, tiles, seconds):
        assert seconds > 0
        encode_next(self, tiles, 0)
        paused.append(self.is_paused)

    monkeypatch.setattr(VisionEncoder, "encode_next", shortest_turn)
    return paused


def test_a_stream_gets_a_token_at_each_pause_inside_a_tile_and_between_small_chunks(folder, llm, turns_taken):
    turns_at_token = []
    params = SamplingParams(
        max_tokens=150, ignore_eos=True, logits_processor=lambda *_: turns_at_token.append(len(turns_taken))
    )
    prompt = chat(make_image(2), "?")
    llm.get_stats(0)
    _, result = llm.generate(["Hi", prompt], [params, SamplingParams(max_tokens=2, logprobs=5)], use_tqdm=False)
    tiny_vision.Reference(folder).assert_same(prompt, result)
    assert turns_taken == [True] * (len(turns_taken) - 1) + [False]
    assert len(turns_taken) > 10
    assert set(turns_at_token) >= set(range(1, len(turns_taken) + 1))
    prompt_tokens = [step["inflightBatchingStats"]["numCtxTokens"] for step in llm.get_stats(0)]
    assert max(prompt_tokens) == encoder_turns._CPU_PROMPT_TOKENS < len(result.prompt_token_ids)


def test_a_tile_is_given_up_when_its_request_is_aborted(folder, llm, turns_taken):
    requests = []

    def abort_inside_the_tile(*_):
        if len(turns_taken) >= 3 and requests:
            requests.pop().abort()

    params = SamplingParams(max_tokens=400, ignore_eos=True, logits_processor=abort_inside_the_tile)
    stream = llm.generate_async("Hi", params)
    requests.append(aborted := llm.generate_async(chat(make_image(3)), SamplingParams(max_tokens=1)))
    assert aborted.result().outputs[0].length == 0
    stream.abort()
    stream.result()
    assert all(turns_taken)
    prompt = chat(make_image(4), "?")
    tiny_vision.Reference(folder).assert_same(prompt, tiny.generate(llm, prompt, max_tokens=2, logprobs=5))


@pytest.mark.heavy
def test_the_zoo_builds_a_type_and_sees_a_wrong_answer(tmp_path):
    cases = zoo_vision_models.build("qwen2_vl", tmp_path)
    result = zoo_vision.check("qwen2_vl", tmp_path, cases, num_threads=1)
    assert (result.fault, result.mode, result.encoder) == (None, "graph", "kernels")
    cases[1]["logprobs"] += 2e-3
    assert "logprobs are off by 0.002" in zoo_vision.check("qwen2_vl", tmp_path, cases, mode="transformers").fault
