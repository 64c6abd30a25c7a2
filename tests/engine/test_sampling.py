import sys
from collections import Counter

import numpy
import pytest
import torch
import transformers

from autodeploy import OptionError, RequestError, SamplingParams
from autodeploy.core.sampling_settings import Settings
from autodeploy.ops.sampling import token_weights
from tests.support import tiny
from tests.support.tiny import EOS, VOCAB, generate

(PROMPT,) = tiny.prompts(12)


def tokens(llm, prompt=PROMPT, **params):
    return generate(llm, prompt, **params).outputs[0].token_ids


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"), [(0.7, 0, 1, 0), (1, 5, 1, 0), (1.3, 40, 0.6, 0), (2, 0, 0.9, 0.3)]
)
def test_the_filters_are_those_of_transformers(temperature, top_k, top_p, min_p):
    logits = torch.randn(20, 300, generator=torch.Generator().manual_seed(0)) * 2
    expected = transformers.TopKLogitsWarper(top_k or 300)(None, logits / temperature)
    expected = transformers.MinPLogitsWarper(min_p)(None, transformers.TopPLogitsWarper(top_p)(None, expected))
    weights = token_weights(logits, torch.tensor([Settings(temperature, top_k, top_p, min_p)] * 20))
    if not top_k and top_p == 1:
        assert token_weights(logits, torch.tensor([Settings(temperature, 0, 1, min_p)] * 20), by_rank=False).equal(
            weights
        )
    torch.testing.assert_close(weights / weights.sum(1, keepdim=True), expected.softmax(1))


def test_draws_follow_the_distribution(llm, reference):
    outputs = generate(llm, PROMPT, max_tokens=1, n=1000, temperature=0.8, top_k=6, seed=0).outputs
    values, ids = (tiny.logits_of(reference, PROMPT)[-1] / 0.8).topk(6)
    counts = Counter(output.token_ids[0] for output in outputs)
    assert set(counts) == set(ids.tolist())
    chi_square = sum(
        (counts[i] - mean) ** 2 / mean for i, mean in zip(ids.tolist(), 1000 * values.softmax(0), strict=True)
    )
    assert chi_square < 20.5  # 5 degrees of freedom, p = 0.001.


def test_a_seed_gives_the_same_tokens_beside_an_unseeded_request(llm):
    seeded, free = (SamplingParams(temperature=1, seed=seed, ignore_eos=True) for seed in (42, None))
    together = [result.outputs[0].token_ids for result in llm.generate([PROMPT] * 3, [free, seeded, free])]
    assert together[1] == tokens(llm, temperature=1, seed=42) != tokens(llm, temperature=1, seed=-42)
    assert together[0] != together[2]


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 1e-6},
        {"temperature": 1e-300},
        {"top_p": 1e-6},
        {"top_p": 0},
        {"top_k": 1},
        {"temperature": 1, "min_p": 1},
    ],
)
def test_extreme_settings_are_greedy(llm, params):
    assert tokens(llm, **params) == tokens(llm)


@pytest.mark.parametrize("top_k", [0, -1, 10**12])
def test_top_k_can_be_off(llm, top_k):
    assert tokens(llm, top_k=top_k, seed=1) == tokens(llm, temperature=1, seed=1)


def test_best_of_returns_the_likeliest(llm):
    every = generate(llm, PROMPT, max_tokens=5, n=5, temperature=1, seed=3, logprobs=0).outputs
    best = generate(llm, PROMPT, max_tokens=5, n=2, best_of=5, temperature=1, seed=3).outputs
    assert len({tuple(output.token_ids) for output in every}) == 5
    assert all(output.cumulative_logprob == sum(tiny.chosen_logprobs(output)) for output in every)
    ranked = sorted(every, key=lambda output: -output.cumulative_logprob)
    assert [(o.index, o.token_ids, o.logprobs) for o in best] == [(i, ranked[i].token_ids, []) for i in range(2)]
    with pytest.raises(RequestError, match="cannot stream"):
        llm.generate_async(PROMPT, SamplingParams(best_of=2, temperature=1), streaming=True)


@pytest.mark.parametrize(
    "params", [{"repetition_penalty": 1.7}, {"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 2}]
)
def test_repetition_controls_match_transformers(llm, reference, params):
    expected = reference.generate(
        torch.tensor([PROMPT]), do_sample=False, max_new_tokens=90, eos_token_id=-1, pad_token_id=0, **params
    )
    assert tokens(llm, max_tokens=90, **params) == expected[0, len(PROMPT) :].tolist() != tokens(llm, max_tokens=90)


@pytest.mark.parametrize("ignored", [0, 5, 99])
def test_presence_and_frequency_penalties(llm, reference, ignored):
    prompt = PROMPT * 2
    params = {"presence_penalty": 0.4, "frequency_penalty": -0.3, "prompt_ignore_length": ignored}
    output = generate(llm, prompt, max_tokens=8, logprobs=VOCAB, logprobs_mode="processed", **params).outputs[0]
    for step, logprobs in enumerate(output.logprobs):
        counts = torch.tensor(prompt[ignored:] + output.token_ids[:step], dtype=torch.long).bincount(minlength=VOCAB)
        logits = tiny.logits_of(reference, prompt + output.token_ids[:step])[-1] - 0.4 * (counts > 0) + 0.3 * counts
        assert [logprobs[token].logprob for token in range(VOCAB)] == pytest.approx(
            logits.log_softmax(0).tolist(), abs=1e-4
        )


def bias_for(*token_ids):
    bias = torch.zeros(VOCAB)
    bias[list(token_ids)] = 100 * torch.arange(len(token_ids), 0.0, -1)
    return bias


def test_bias_changes_the_token_but_not_its_raw_logprob(llm, reference):
    output = generate(llm, PROMPT, max_tokens=1, embedding_bias=bias_for(9), logprobs=2).outputs[0]
    expected = tiny.logits_of(reference, PROMPT)[-1].log_softmax(0)
    ranks = {
        token: rank
        for rank, token in enumerate(expected.argsort(descending=True).tolist(), 1)
        if rank < 3 or token == 9
    }
    assert output.token_ids == [9]
    assert {token: entry.rank for token, entry in output.logprobs[0].items()} == ranks
    assert output.logprobs[0][9].logprob == pytest.approx(float(expected[9]), abs=1e-4)


def test_processed_logprobs_are_those_drawn_from(llm, reference):
    output = generate(
        llm, PROMPT, max_tokens=1, temperature=0.5, top_k=3, logprobs=3, logprobs_mode="processed"
    ).outputs[0]
    expected = (tiny.logits_of(reference, PROMPT)[-1].topk(3).values / 0.5).log_softmax(0)
    assert [entry.logprob for entry in output.logprobs[0].values()] == pytest.approx(expected.tolist(), abs=1e-4)


def test_min_tokens_holds_off_the_end(llm):
    output = generate(
        llm, PROMPT, embedding_bias=bias_for(EOS, 5, 6), stop_token_ids=[5], min_tokens=3, ignore_eos=False
    ).outputs[0]
    assert (output.token_ids, output.finish_reason, output.stop_reason) == ([6, 6, 6, EOS], "stop", None)


def test_bad_words_and_ids_are_never_completed(llm):
    a, b, c = llm.tokenizer.encode("abc", add_special_tokens=False)
    assert (
        generate(llm, PROMPT, max_tokens=6, embedding_bias=bias_for(c, a, b), bad="aaa", bad_token_ids=[c])
        .outputs[0]
        .text
        == "aabaab"
    )


def test_a_logits_processor_sees_the_history_and_edits_in_place(llm):
    seen = []

    def count_up(request_id, logits, token_ids, stream, client):
        seen.append((request_id, token_ids))
        logits[..., token_ids[0][-1] + 1] = 1e4

    result = generate(llm, [10, 20], max_tokens=3, logits_processor=count_up)
    assert result.outputs[0].token_ids == [21, 22, 23]
    assert seen == [(result.request_id, [[10, 20, 21, 22][:length]]) for length in (2, 3, 4)]


@pytest.mark.parametrize(
    ("params", "reason"),
    [
        ({"logits_processor": lambda *_: 1 / 0}, "logits_processor failed .ZeroDivisionError"),
        (
            {"logits_processor": lambda _, logits, *__: logits.fill_(torch.nan), "temperature": 1, "logprobs": 1},
            "no token",
        ),
        ({"logits_processor": lambda *_: sys.exit(3)}, "logits_processor failed .SystemExit"),
        ({"bad_token_ids": list(range(VOCAB))}, "bans them all"),
    ],
)
def test_a_request_that_fails_while_running_fails_alone(llm, params, reason):
    fine = SamplingParams(ignore_eos=True)
    first, failed, last = llm.generate([PROMPT] * 3, [fine, SamplingParams(**params), fine], return_errors=True)
    assert first.outputs[0].token_ids == last.outputs[0].token_ids == tokens(llm)
    with pytest.raises(RequestError, match=reason):
        raise failed


def test_prompt_logprobs_and_logits_survive_chunking_and_a_cached_prefix(llm, reference):
    (prompt,) = tiny.prompts(150)
    generate(llm, prompt, max_tokens=1)
    result = generate(
        llm, prompt, max_tokens=3, prompt_logprobs=1, return_context_logits=True, return_generation_logits=True
    )
    output = result.outputs[0]
    expected = tiny.logits_of(reference, prompt + output.token_ids[:-1])
    torch.testing.assert_close(result.context_logits, expected[:150], atol=1e-4, rtol=0)
    torch.testing.assert_close(output.generation_logits, expected[149:], atol=1e-4, rtol=0)
    for entry, row, target in zip(
        output.prompt_logprobs, expected[:150].log_softmax(1), prompt[1:] + output.token_ids[:1], strict=True
    ):
        assert entry.keys() == {target, int(row.argmax())}
        assert entry[target].logprob == pytest.approx(float(row[target]), abs=1e-4)


@pytest.mark.parametrize(
    "params",
    [
        *({"max_tokens": value} for value in (0, -1, 2.5, "8")),
        *({"temperature": value} for value in (-1, float("nan"), float("inf"))),
        *({"top_p": 1.5}, {"top_k": -2}, {"min_p": 2}, {"repetition_penalty": 0}, {"truncate_prompt_tokens": 0}),
        *(
            {"n": 0},
            {"n": 2},
            {"best_of": 1, "n": 2},
            {"min_tokens": 33},
            {"logprobs": -1},
            {"logprobs_mode": "cooked"},
        ),
        *({"stop": ""}, {"stop": [3]}, {"stop_token_ids": ["a"]}, {"logits_processor": 3}),
        *(
            {"use_beam_search": True},
            {"length_penalty": 2.0},
            {"top_p_decay": 0.5},
            {"guided_decoding": {"regex": "a"}},
        ),
    ],
    ids=str,
)
def test_bad_or_unsupported_values_are_refused_by_name(params):
    with pytest.raises(OptionError, match=rf"\b{next(iter(params))}\b"):
        SamplingParams(**params)


@pytest.mark.parametrize(
    "params",
    [
        {"stop_token_ids": [VOCAB]},
        {"bad_token_ids": [-1]},
        {"end_id": VOCAB},
        {"embedding_bias": [0.0]},
        {"logprobs": VOCAB + 1},
    ],
    ids=str,
)
def test_values_that_do_not_fit_the_vocabulary_are_refused_by_name(llm, params):
    with pytest.raises(RequestError, match=next(iter(params))):
        llm.generate(PROMPT, SamplingParams(**params))


def test_numbers_of_any_type_and_size_are_taken_at_their_value(llm):
    assert len(set(tokens(llm, presence_penalty=10**20, max_tokens=numpy.uint8(60)))) == 60
    assert generate(llm, PROMPT, truncate_prompt_tokens=numpy.uint32(2)).prompt_token_ids == PROMPT[-2:]


def test_banning_a_line_break_does_not_ban_the_space(llm):
    space, a = llm.tokenizer.encode(" a", add_special_tokens=False)
    assert tokens(llm, max_tokens=2, bad="\n", embedding_bias=bias_for(space)) == [space, space]
    assert a not in tokens(llm, bad=" a", embedding_bias=bias_for(a))


def test_a_flood_of_logprobs_is_refused(llm):
    with pytest.raises(RequestError, match="return_context_logits"):
        generate(llm, [1] * 300, prompt_logprobs=VOCAB, n=10, temperature=1)
