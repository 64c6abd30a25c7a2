"""The limits on a request's lists and texts, and what they cost below them."""

import random
import tracemalloc
import weakref
from array import array
from unittest.mock import Mock

import pytest
import torch

from autodeploy import OptionError, RequestError, SamplingParams
from autodeploy.config import sampling_params as limits
from autodeploy.engine import token_rules
from autodeploy.engine.logit_rows import LogitRows
from autodeploy.engine.request import MAX_SALT_LENGTH, Request
from autodeploy.engine.sampling.logits_processors import _BannedTokens
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.engine.stop_strings import StopStrings
from autodeploy.errors import PromptTooLongError
from autodeploy.ops import logits as logit_ops
from tests.support import tiny


@pytest.mark.parametrize(
    ("name", "make", "limit"),
    [
        ("stop", lambda count: ["a"] * count, limits.MAX_STOP_STRINGS),
        ("stop", lambda count: "a" * count, limits.MAX_WORD_LENGTH),
        ("stop", lambda count: ["a" * 512] * count, limits.MAX_CHARACTERS // 512),
        ("bad", lambda count: ["a"] * count, limits.MAX_BAD_WORDS),
        ("bad", lambda count: ["a" * count], limits.MAX_WORD_LENGTH),
        ("bad", lambda count: ["a" * 512] * count, limits.MAX_CHARACTERS // 512),
        ("stop_token_ids", lambda count: [1] * count, limits.MAX_STOP_TOKEN_IDS),
        ("bad_token_ids", lambda count: (1,) * count, limits.MAX_BAD_TOKEN_IDS),
        ("logits_processor", lambda count: [print] * count, limits.MAX_LOGITS_PROCESSORS),
        ("reasoning_markers", lambda count: ("", "a" * count), limits.MAX_WORD_LENGTH),
        ("no_repeat_ngram_size", int, limits.MAX_NGRAM_SIZE),
    ],
)
def test_a_field_is_taken_up_to_its_limit_and_refused_past_it(name, make, limit):
    SamplingParams(**{name: make(limit)})
    with pytest.raises(OptionError, match=name):
        SamplingParams(**{name: make(limit + 1)})


def test_a_long_list_is_refused_before_its_items_are_read():
    with pytest.raises(OptionError, match="200,000 entries, and may have at most 16,384"):
        SamplingParams(stop_token_ids=[None] * 200_000)


def test_a_long_salt_and_a_long_prompt_are_refused(llm):
    with pytest.raises(RequestError, match="cache_salt"):
        llm.generate("a", cache_salt="s" * (MAX_SALT_LENGTH + 1))
    with pytest.raises(PromptTooLongError, match="Prompt 1"):
        llm.generate([[1], [1] * 400])


def test_logits_that_cannot_fit_in_memory_are_refused(llm, monkeypatch):
    monkeypatch.setattr(llm._builder, "num_logits", 2**40)
    for field in ("return_context_logits", "return_generation_logits"):
        with pytest.raises(RequestError, match="more memory than is free"):
            llm.generate("a", SamplingParams(**{field: True}))


def test_lists_that_many_prompts_share_are_processed_once(llm, monkeypatch):
    rules = llm._builder.rules
    monkeypatch.setattr(rules, "get", Mock(wraps=rules.get))
    monkeypatch.setattr(rules, "_encode", Mock(wraps=rules._encode))
    monkeypatch.setattr(llm._executor, "submit", submit := Mock(wraps=llm._executor.submit))

    def params():
        bias = [0.25] * tiny.VOCAB
        return SamplingParams(max_tokens=1, stop=["one", "two"], bad="three", stop_token_ids=[7], embedding_bias=bias)

    llm.generate([[1]] * 20, params(), use_tqdm=False)
    assert rules.get.call_count == 1
    llm.generate_async([1], params()).result()
    assert rules._encode.call_count == 4  # A bad word has two spellings.
    requests = [request for call in submit.call_args_list for request in call.args[0]]
    for name in ("stop_words", "bad_words", "final_ids", "bias"):
        assert len({id(getattr(request, name)) for request in requests}) == 1


def test_params_that_are_edited_between_or_during_calls_are_obeyed(llm, monkeypatch):
    params = SamplingParams(max_tokens=1, bad_token_ids=[])
    (first,) = llm.generate([1], params).outputs[0].token_ids
    params.bad_token_ids.append(first)
    assert llm.generate([1], params).outputs[0].token_ids != [first]

    def ban_first(prompt, params):
        params.bad_token_ids = [first]
        return prompt, None

    monkeypatch.setattr(llm, "input_processor", ban_first)
    assert llm.generate([1], SamplingParams(max_tokens=1)).outputs[0].token_ids != [first]


def test_the_cache_of_lists_is_bounded_in_bytes():
    rules = token_rules.TokenRulesCache(None, 2**18, frozenset(), frozenset())
    for first in range(50):
        rules.get(SamplingParams(bad_token_ids=list(range(first, first + 2**14))))
    held = sum(key.estimate_bytes() for key in rules._cache)
    assert 1 < len(rules._cache) < 50
    assert token_rules.CACHE_BYTES / 2 < held <= token_rules.CACHE_BYTES


def test_a_bias_is_freed_with_its_last_request():
    rules = token_rules.TokenRulesCache(None, 8, frozenset(), frozenset())
    params = SamplingParams(embedding_bias=[0.5] * 8)
    first = rules.get(params)
    bias = weakref.ref(first.bias)
    assert rules.get(params).bias is bias()
    del first
    assert bias() is None


def test_the_index_of_stop_strings_finds_what_a_plain_search_finds():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("abc", k=rng.randint(1, longest)))

    for _ in range(2000):
        texts = [word(5) for _ in range(rng.randint(1, 6))]
        stops, text = StopStrings(texts, {each: list(each.encode()) for each in texts}), word(8)
        position = rng.randrange(len(text) + 1)
        assert stops.ending_after(text, position) == {
            each for each in texts if each in text[max(0, position - len(each) + 1) :]
        }
        partial = max(size for each in texts for size in range(len(each)) if text.endswith(each[:size]))
        assert stops.partial_text_match(text) == stops.partial_token_match(list(text.encode())) == partial


def answers_without_repeats(prompt, size, count):
    request = Request(0, prompt, SamplingParams(no_repeat_ngram_size=size), 10_000, b"", False, print)
    sequences = [SequenceState(request, index) for index in range(count)]
    return [(sequence.token_ids, _BannedTokens(sequence)) for sequence in sequences]


@pytest.mark.parametrize("size", [1, 2, 3, 6])
@pytest.mark.parametrize("prompt_length", [1, 5, 20])
def test_the_index_of_ngrams_bans_what_a_plain_search_bans(size, prompt_length):
    rng = random.Random(0)
    for tokens, bans in answers_without_repeats(rng.choices(range(2), k=prompt_length), size, 2):
        for _ in range(40):
            bans.add_to(banned := array("i"))
            ngrams = [tokens[start : start + size] for start in range(len(tokens) - size + 1)]
            assert set(banned) == {token for token in range(2) if [*tokens, token][-size:] in ngrams}
            tokens.append(rng.randrange(2))


def test_the_ngrams_of_a_prompt_take_the_same_memory_for_any_size_and_number_of_answers():
    answers = answers_without_repeats(list(range(2000)), limits.MAX_NGRAM_SIZE, 8)
    tracemalloc.start()
    for _, bans in answers:
        bans.add_to(array("i"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2000 * 500


def test_rows_are_scored_a_few_at_a_time_with_the_same_bits(monkeypatch):
    logits = torch.randn(10, 1000, generator=torch.Generator().manual_seed(0))
    table = torch.tensor([[row, 7 * row] for row in range(10)], dtype=torch.int32)
    whole = logit_ops.score(logits, table, torch.empty(0), 3)
    monkeypatch.setattr(logit_ops, "_SCORED_AT_ONCE", 3000)
    monkeypatch.setattr(logit_ops, "_score_rows", score_rows := Mock(wraps=logit_ops._score_rows))
    assert logit_ops.score(logits, table, torch.empty(0), 3).equal(whole)
    assert [len(call.args[0]) for call in score_rows.call_args_list] == [3, 3, 3, 1]


def test_logits_that_were_handed_out_are_not_touched_by_a_late_step():
    rows, logits = LogitRows(), torch.arange(12.0).view(3, 4)
    rows.append(logits[:2])
    rows.append(logits[2])
    taken = rows.take()
    rows.append(-logits)
    assert taken.equal(logits)
