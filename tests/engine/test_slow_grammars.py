"""A slow bitmask delays only its own request, and changes no answer."""

import random
import threading
import time

import pytest

from autodeploy import LLM, GuidedDecodingParams, SamplingParams
from autodeploy.engine.sampling import grammar_bitmask, matcher_workers
from autodeploy.engine.sequence import Sequence
from autodeploy.engine.structured_output.grammar import GrammarMatcher
from tests.support import tiny

AMBIGUOUS = "root ::= e\ne ::= e e | [a-z ]"
FREE = SamplingParams(max_tokens=30, ignore_eos=True)


def guided(constraint, **options):
    options = {"max_tokens": 30, "min_tokens": 30, "temperature": 1, "seed": 0} | options
    return SamplingParams(guided_decoding=GuidedDecodingParams(**constraint), **options)


def answer(llm, params):
    return llm.generate("Hi", params, use_tqdm=False).outputs[0]


@pytest.fixture
def gate():
    """Its `has_blocked` is set once a thread waits for it."""
    event = threading.Event()
    event.has_blocked = threading.Event()
    yield event
    event.set()


def test_other_requests_run_while_many_slow_grammars_wait(llm, gate, monkeypatch):
    compute = GrammarMatcher.compute_bitmask

    def compute_slowly(self):
        if "slow" in self.grammar.lark and self.grammar.num_timed_masks:
            gate.has_blocked.set()
            gate.wait(60)
        compute(self)
        if "slow" in self.grammar.lark:
            self.grammar.mask_seconds = 1.0

    monkeypatch.setattr(GrammarMatcher, "compute_bitmask", compute_slowly)
    slow = [llm.generate_async("Hi", guided({"regex": f"(slow{number}){{4}}"})) for number in range(5)]
    assert gate.has_blocked.wait(60)
    assert len(answer(llm, FREE).token_ids) == 30
    assert answer(llm, guided({"regex": "(ab){10}"})).text == "ab" * 10
    assert not any(result.finished for result in slow)
    slow[0].abort()
    assert slow[0].result().outputs[0].finish_reason == "cancelled"
    gate.set()
    assert [result.result().outputs[0].text for result in slow[1:]] == [f"slow{number}" * 4 for number in range(1, 5)]


def test_other_requests_run_when_a_quick_grammar_turns_slow(llm, gate, monkeypatch):
    params = guided({"regex": "[c-k]{25}"})
    expected = answer(llm, params).text
    fill = grammar_bitmask.fill_next_token_bitmask_par

    def fill_slowly(*arguments):
        if not gate.has_blocked.is_set():
            gate.has_blocked.set()
            gate.wait(60)
        fill(*arguments)

    monkeypatch.setattr(grammar_bitmask, "fill_next_token_bitmask_par", fill_slowly)
    slow = llm.generate_async("Hi", params)
    assert gate.has_blocked.wait(60)
    assert len(answer(llm, FREE).token_ids) == 30
    assert answer(llm, guided({"regex": "(ba){10}"})).text == "ba" * 10
    assert not slow.finished
    gate.set()
    assert slow.result().outputs[0].text == expected


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"disable_overlap_scheduler": False}),
        ("llama", {"speculative_config": {"decoding_type": "NGram", "max_draft_len": 3}}),
        pytest.param("llama", {}, marks=pytest.mark.heavy),
        pytest.param("mamba", {"disable_overlap_scheduler": False}, marks=pytest.mark.heavy),
    ],
)
def test_late_bitmasks_change_no_answer(checkpoint, tmp_path, monkeypatch, family, options):
    requests = [
        guided({"grammar": AMBIGUOUS}, logprobs=2, prompt_logprobs=1, repetition_penalty=1.3),
        guided({"regex": "(abc){10}"}),  # It is complete at its last token.
        guided({"regex": "(xy){40}"}),  # It is cut.
        guided({"regex": "([ab]{3},){5}"}, n=3, logprobs=0, logprobs_mode="processed"),
        guided({"regex": "[ab]+"}, min_tokens=0, stop="aaab"),
        FREE,
    ]
    prompts = tiny.prompts(*[25] * len(requests))
    generator = random.Random(0)
    calls = []

    def sometimes_late(function):
        return lambda *arguments: (time.sleep(generator.choice([0, 0, 0.004])), function(*arguments))[1]

    def counted(function):
        return lambda self: (calls.append(function.__name__), function(self))[1]

    def run():
        results = llm.generate(prompts, requests, use_tqdm=False)
        names = ("text", "token_ids", "finish_reason", "logprobs", "prompt_logprobs")
        return [[getattr(output, name) for name in names] for result in results for output in result.outputs]

    cache = {"max_tokens": 256}
    if family == "mamba":
        checkpoint = tiny.save(tmp_path, family, state_size=4)
    with LLM(checkpoint, max_seq_len=64, kv_cache_config=cache, **options) as llm:
        with monkeypatch.context() as patient:
            patient.setattr(matcher_workers, "_WAIT_SECONDS", 1)
            patient.setattr(matcher_workers, "AWAITED_SECONDS", 60)
            patient.setattr(grammar_bitmask, "_GIVE_UP_SECONDS", 60)
            expected = run()
        assert [row[2] for row in expected[1:3]] == ["stop", "length"]
        monkeypatch.setattr(matcher_workers, "_WAIT_SECONDS", 0)
        monkeypatch.setattr(grammar_bitmask, "_GIVE_UP_SECONDS", 0)
        monkeypatch.setattr(GrammarMatcher, "compute_bitmask", sometimes_late(GrammarMatcher.compute_bitmask))
        fill = sometimes_late(grammar_bitmask.fill_next_token_bitmask_par)
        monkeypatch.setattr(grammar_bitmask, "fill_next_token_bitmask_par", fill)
        for name in ("hold", "drop_held_token"):
            monkeypatch.setattr(Sequence, name, counted(getattr(Sequence, name)))
        for _ in range(20):
            assert run() == expected
            if "drop_held_token" in calls or family == "mamba":  # A held sequence was preempted.
                break
        else:
            pytest.fail("No held sequence was preempted.")
        assert "hold" in calls
