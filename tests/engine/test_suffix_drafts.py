"""Suffix drafts: what they find, whose answers they draw on, and when they are on by default."""

import random

import pytest

from autodeploy import LLM, SamplingParams
from autodeploy.core.step_costs import StepCosts
from autodeploy.engine.spec_decode.answer_history import AnswerHistory
from autodeploy.engine.spec_decode.suffix import OwnMatch
from autodeploy.loader import speculation
from tests.support import tiny, zoo_models


def longest_match(text):
    sizes = range(2, len(text))
    return max((n for n in sizes for at in range(n, len(text)) if text[at - n : at] == text[-n:]), default=0)


def test_the_own_match_is_the_longest_however_the_text_grew():
    rng = random.Random(0)
    for _ in range(300):
        text = rng.choices([0, 1, 0xD800, 200_000], k=rng.randint(1, 32))
        tokens = text[: rng.randint(1, len(text))]
        match = OwnMatch(tokens)
        while len(tokens) < len(text):
            tokens += text[len(tokens) :][: rng.randint(1, 3)]
            match.catch_up()
        length = longest_match(text)
        assert match.length == length
        if length:
            followers = [text[at] for at in range(length, len(text)) if text[at - length : at] == text[-length:]]
            assert match.draft_tokens(1)[0] in followers


def test_the_history_continues_an_answer_to_its_end_and_never_gives_a_prompt():
    history = AnswerHistory()
    history.add(1, list(range(40)), num_prompt_tokens=20)
    history.add(1, list(range(100, 140)), num_prompt_tokens=1)
    position, length = history.find(1, list(range(20)))
    assert (history.read(1, position, 50), length) == (list(range(20, 40)), 8)
    position, length = history.find(1, [7, 30, 31, 32])
    assert (history.read(1, position, 2), length) == ([33, 34], 3)
    for tail in ([14, 15, 16], [37, 38, 39], [31, 32], [0, 31, 32]):
        assert history.find(1, tail) == (0, 0)


def test_an_owner_never_reads_another_owners_tokens_while_the_ring_wraps():
    rng = random.Random(0)
    history = AnswerHistory(capacity=64)
    found = []
    for _ in range(2000):
        owner = rng.choice([1, 3])
        # Both owners' answers have the same n-grams, between tokens that tell whose they are.
        history.add(owner, rng.choices([8, 8, 8, 9, owner], k=rng.randint(1, 80)), rng.randint(1, 3))
        position, length = history.find(owner, rng.choices([8, 9], k=8))
        if length:
            found.append((owner, position))
        for earlier_owner, earlier_position in found[-10:]:
            assert set(history.read(earlier_owner, earlier_position, 16)) <= {8, 9, earlier_owner}
    assert len(found) > 500


@pytest.fixture
def _cheap_rows(monkeypatch):
    monkeypatch.setattr(speculation, "measure_costs", lambda *_: StepCosts(0.01))


@pytest.mark.usefixtures("_cheap_rows")
def test_a_repeated_answer_takes_few_steps_only_under_the_same_salt(checkpoint):
    params = SamplingParams(max_tokens=60, temperature=5, seed=1, ignore_eos=True)
    with LLM(checkpoint, auto_speculation=True, device="cpu") as llm:
        results = []
        steps = []
        for salt in ("a", "a", "b", None):
            results.append(llm.generate(tiny.prompts(10)[0], params, use_tqdm=False, cache_salt=salt))
            steps.append(len(llm.get_stats(0)))
    assert steps == [60, 5, 60, 60]
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "transformers"},
        {"runtime": "demollm"},
        {"disable_overlap_scheduler": False},
        {"attn_backend": "torch"},
        {"compile_backend": "torch-simple"},
    ],
    ids=str,
)
def test_auto_speculation_stays_off_where_drafts_fail_or_change_results(checkpoint, options):
    with LLM(checkpoint, auto_speculation=True, device="cpu", **options) as llm:
        assert llm.report.speculation is None


@zoo_models.needs_state_functions
def test_auto_speculation_is_on_for_a_recurrent_model(tmp_path):
    checkpoint = tiny.save(tmp_path, "mamba", hidden_size=16, num_hidden_layers=1, state_size=4)
    with LLM(checkpoint, auto_speculation=True) as llm:
        assert "matches in the request" in llm.report.speculation
