"""Speculative decoding must change nothing but the number of steps."""

import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import asdict
from itertools import product
from typing import ClassVar
from uuid import uuid4

import pytest
import torch
import yaml
from pydantic import BaseModel
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from autodeploy import (
    LLM,
    DraftTargetDecodingConfig,
    GuidedDecodingParams,
    LlmArgs,
    LoRARequest,
    NGramDecodingConfig,
    OptionError,
    RequestError,
    SamplingParams,
    platforms,
)
from autodeploy.core.step_costs import StepCosts
from autodeploy.engine.spec_decode.draft_length import choose_lengths
from autodeploy.engine.spec_decode.ngram import NGramIndex
from autodeploy.loader import speculation
from tests.support import adapters, server, tiny, tiny_vision
from tests.support.gpu.fake_gpu import slow, some_gpu

heavy = pytest.mark.heavy
NGRAM = {"decoding_type": "NGram", "max_draft_len": 5}
A, B, C = tiny.tokenizer().encode("abc", add_special_tokens=False)
PROMPTS = [[A, B, C] * 3, *tiny.prompts(1, 70), [A, A, B] * 11]


def only(*token_ids):
    """A bias that leaves so few tokens that the text repeats itself, though not always."""
    return torch.full((tiny.VOCAB,), -torch.inf).index_fill(0, torch.tensor(token_ids), 0)


FEW = {"embedding_bias": only(A, B, C)}
SEEDED = {"temperature": 0.5, "seed": 3}
CASES = {
    "greedy": {},
    "seeded": SEEDED | {"temperature": 0.1, "top_k": 20, "top_p": 0.9},
    "best of": SEEDED | FEW | {"n": 2, "best_of": 3},
    "logprobs": {"logprobs": 3, "prompt_logprobs": 1, "return_generation_logits": True},
    "processed logprobs": SEEDED | FEW | {"logprobs": 2, "logprobs_mode": "processed"},
    "penalties": FEW | {"repetition_penalty": 1.05, "frequency_penalty": 0.1, "presence_penalty": 0.2},
    "bans": {"embedding_bias": only(A, B, C, 1, 2, 3), "bad": ["aaa", "bb"], "no_repeat_ngram_size": 5},
    "stop words": SEEDED | FEW | {"stop": ["aba", "ccc", "bbb"], "min_tokens": 15},
    "stop ids": SEEDED | FEW | {"stop_token_ids": [A, B], "min_tokens": 21, "ignore_eos": False},
    "grammar": FEW | {"guided_decoding": GuidedDecodingParams(regex="(abc|ab|ba){9}c"), "ignore_eos": False},
}


@contextmanager
def speculating(model, config, **options):
    """With draft tokens that cost next to nothing, where a measurement would vary from run to run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speculation, "measure_costs", lambda *_: StepCosts(0.001, 0.001))
        llm = LLM(model, speculative_config=config, **options)
    with llm:
        yield llm


def drafted_by(model):
    return DraftTargetDecodingConfig(speculative_model=model, max_draft_len=5)


def save_sibling(checkpoint, folder):
    """A model that often agrees with the checkpoint."""
    model = tiny.reference(checkpoint)
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.06 * parameter.std() * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def sibling(checkpoint, tmp_path_factory):
    return save_sibling(checkpoint, tmp_path_factory.mktemp("sibling"))


@pytest.fixture(scope="module")
def plain(checkpoint):
    with LLM(checkpoint) as llm:
        yield llm


@pytest.fixture(scope="module", params=["NGram", "DraftTarget", "Suffix"])
def speculative(request, checkpoint, sibling):
    config = drafted_by(sibling) if request.param == "DraftTarget" else NGRAM | {"decoding_type": request.param}
    with speculating(checkpoint, config, max_num_tokens=48, kv_cache_config={"max_tokens": 416}) as llm:
        yield llm


def answers(llm, prompts=PROMPTS, **params):
    llm.get_stats(0)
    sampling = SamplingParams(**{"max_tokens": 40, "ignore_eos": True} | params)
    # With a new salt, no test's drafts depend on the answers in another test.
    results = llm.generate(prompts, sampling, use_tqdm=False, cache_salt=uuid4().hex)
    outputs = [asdict(output) for result in results for output in result.outputs]
    return [{name: x.tolist() if torch.is_tensor(x) else x for name, x in output.items()} for output in outputs]


def totals(llm):
    """The tokens that were drafted and accepted since the stats were last read."""
    records = [record["specDecodingStats"] for record in llm.get_stats(0)]
    return sum(r["numDraftTokens"] for r in records), sum(r["numAcceptedTokens"] for r in records)


def assert_some_draft_tokens_were_accepted(llm):
    drafted, accepted = totals(llm)
    assert 0 < accepted < drafted


@pytest.mark.parametrize("case", CASES)
def test_answers_are_those_of_plain_decoding_to_the_bit(speculative, plain, case):
    assert answers(speculative, **CASES[case]) == answers(plain, **CASES[case])
    assert_some_draft_tokens_were_accepted(speculative)


def test_sampling_keeps_the_models_distribution(speculative, reference):
    prompt, count, expected = [A, B, A, B, B, A, A, B], 1000, {}
    for text in product((A, B), repeat=4):
        logits = tiny.logits_of(reference, [*prompt, *text[:-1]])[-4:] + only(A, B)
        expected[text] = count * (logits / 3).softmax(-1)[range(4), list(text)].prod().item()
    outputs = answers(speculative, [prompt], n=count, seed=0, max_tokens=4, temperature=3, embedding_bias=only(A, B))
    assert totals(speculative)[0] > count / 2
    seen = Counter(tuple(output["token_ids"]) for output in outputs)
    assert min(expected.values()) > 5
    # The 99.9th percentile of chi-squared with 15 degrees of freedom.
    assert sum((seen[text] - mean) ** 2 / mean for text, mean in expected.items()) < 37.7


def test_a_stream_gives_the_same_pieces(speculative, plain):
    def pieces(llm):
        result = llm.generate_async(PROMPTS[0], SamplingParams(max_tokens=30, ignore_eos=True, **FEW), streaming=True)
        return "".join(step.outputs[0].text_diff for step in result), result.outputs[0].token_ids

    speculative.get_stats(0)
    assert pieces(speculative) == pieces(plain)
    assert totals(speculative)[0]


def test_a_logits_processor_sees_each_true_history_once(speculative, plain):
    def histories(llm):
        seen = []
        answers(llm, logits_processor=lambda _, logits, history, *rest: seen.append(history[0]))
        return sorted(seen)

    assert histories(speculative) == histories(plain)
    assert_some_draft_tokens_were_accepted(speculative)


def test_a_request_that_fails_inside_its_draft_fails_alone(speculative, plain):
    def fail_at(length):
        return SamplingParams(
            max_tokens=40, logits_processor=lambda _, x, history, *rest: x / (1 / (length - len(history[0])))
        )

    params = [*map(fail_at, range(30, 36)), SamplingParams(max_tokens=40, ignore_eos=True)]
    *failed, good = speculative.generate([PROMPTS[0]] * 7, params, use_tqdm=False, return_errors=True)
    assert all(isinstance(error, RequestError) for error in failed)
    assert good.outputs[0].token_ids == answers(plain)[0]["token_ids"]


def test_preemption_and_prefix_reuse_lose_no_token_and_no_block(speculative, plain):
    prompts = [*tiny.prompts(60, 90, 31, 64, 33, seed=2), *PROMPTS] * 2
    assert answers(speculative, prompts, max_tokens=70) == answers(plain, prompts, max_tokens=70)
    steps = speculative.get_stats(0)
    assert any(step["inflightBatchingStats"]["numPausedRequests"] for step in steps)
    assert any(step["specDecodingStats"]["numAcceptedTokens"] for step in steps)
    assert steps[-1]["kvCacheStats"]["usedNumBlocks"] == 0


def test_stats_account_for_every_token(speculative):
    answers(speculative, PROMPTS[:1])
    steps = speculative.get_stats(0)
    assert len(steps) < 40
    assert len(steps) + sum(step["specDecodingStats"]["numAcceptedTokens"] for step in steps) == 40
    assert sum(step["inflightBatchingStats"]["numCtxTokens"] for step in steps) == len(PROMPTS[0])
    for record in (step["specDecodingStats"] for step in steps if step["specDecodingStats"]["numDraftTokens"]):
        assert record["numDraftTokens"] <= 5
        assert record["acceptanceRate"] == record["numAcceptedTokens"] / record["numDraftTokens"]
        assert record["acceptanceLength"] == record["numAcceptedTokens"] + 1
    assert "drafts of up to 5 tokens" in str(speculative.report)


def test_a_model_that_drafts_for_itself_is_always_right(tmp_path):
    """So its own cache is sound: across blocks, behind a window, from a reused prefix and after a preemption."""
    checkpoint = tiny.save(tmp_path, "mistral")
    options = {"max_num_tokens": 24, "kv_cache_config": {"max_tokens": 256}}
    with speculating(checkpoint, drafted_by(checkpoint), **options) as llm:
        for params in ({}, SEEDED):
            answers(llm, tiny.prompts(100, 5, 64, 90, 33) * 2, max_tokens=70, **params)
            drafted, accepted = totals(llm)
            assert accepted == drafted > 400
        for result in tiny.generate(llm, PROMPTS, max_tokens=70, logprobs=2):
            tiny.assert_follows(tiny.reference(checkpoint), result, 1e-3)
    assert "verified" in llm.report.speculation
    assert llm.report.memory["draft_weights"] == llm.report.memory["weights"]


def test_a_draft_model_that_is_wrong_or_too_short_is_seldom_asked(checkpoint, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(speculation, "measure_costs", lambda *_: StepCosts(0.1, 0.3))
    stranger = tiny.save(tmp_path, "gpt2", vocab_size=270, max_position_embeddings=200, num_hidden_layers=1)
    with LLM(checkpoint, speculative_config=drafted_by(stranger)) as llm:
        assert answers(llm, PROMPTS[:1], max_tokens=250) == answers(plain, PROMPTS[:1], max_tokens=250)
        lengths = [step["specDecodingStats"]["numDraftTokens"] for step in llm.get_stats(0)]
    assert lengths[1] > 1
    assert 0 < sum(lengths[20:]) < 20
    assert not any(lengths[200:])


@heavy
def test_a_draft_model_stops_where_its_rope_changes_frequencies(tmp_path):
    model = tiny.save(tmp_path, "phi3-longrope")  # That is after 128 tokens.
    with speculating(model, drafted_by(model)) as llm:
        answers(llm, tiny.prompts(110))
        drafted, accepted = totals(llm)
    assert 0 < accepted == drafted < 128 - 110


def test_max_concurrency_turns_drafts_off_and_costs_are_measured(checkpoint):
    with LLM(checkpoint, speculative_config=NGRAM | {"max_concurrency": 1}) as llm:
        answers(llm, PROMPTS[:1] * 2, embedding_bias=only(A))
        assert totals(llm) == (0, 0)
        answers(llm, PROMPTS[:1], embedding_bias=only(A))
        assert totals(llm)[1] > 15
    assert llm.args.disable_overlap_scheduler


def test_drafts_get_longer_with_acceptance_and_shorter_with_load():
    def length(rate, sequences=1, draft_step=0.0):
        return choose_lengths(dict.fromkeys(range(sequences), [rate] * 16), StepCosts(0.1, draft_step), 1000).get(0, 0)

    assert 0 == length(0.05) < length(0.3) < length(0.7) < length(0.9) < length(1) == 16
    assert length(0.8) > length(0.8, sequences=4) > length(0.8, sequences=16) > length(0.8, sequences=64) == 0
    assert length(0.8) > length(0.8, draft_step=0.2) > length(0.8, draft_step=0.9) == 0
    assert choose_lengths({"unsure": [0.5] * 4, "sure": [0.9] * 4, "none": []}, StepCosts(0.01), 3) == {
        "sure": 2,
        "unsure": 1,
    }


@pytest.mark.parametrize("uses_oldest", [True, False])
def test_the_index_finds_the_longest_match_however_it_was_built(uses_oldest):
    rng = random.Random(0)
    for _ in range(200):
        text = [rng.randrange(5) for _ in range(rng.randint(1, 40))] + [5, rng.randrange(5), rng.randrange(5)]
        tokens = text[: rng.randint(1, len(text))]
        index = NGramIndex(tokens, 2, uses_oldest)
        tokens += text[len(tokens) :]
        index.catch_up()
        for size in (2, 1):
            if ends := [at for at in range(size, len(text)) if text[at - size : at] == text[-size:]]:
                break
        assert bool(index.acceptance_rates(1)) == bool(ends)
        if size == 2 and ends:
            assert index.draft_tokens(1) == [text[ends[0 if uses_oldest else -1]]]


def test_the_index_stays_with_a_passage_and_learns_without_drafts():
    passage = [1, 2, 3, 4, 9, 1, 2, 3, 5, 6]
    tokens = [*passage, 9]
    index = NGramIndex(tokens, 2, True)
    first = index.acceptance_rates(1)
    tokens += [1, 2, 3]
    index.catch_up()
    assert index.draft_tokens(12) == [5, 6, 9, 1, 2, 3, 5, 6, 9, 1, 2, 3]
    tokens += [token for fresh in range(100, 120) for token in (fresh, 4)]
    index.catch_up()
    assert index.acceptance_rates(1)[0] < first[0] / 2


@pytest.mark.parametrize("device", [slow("cuda")])
def test_cuda_checks_drafts_in_its_graphs(device, tmp_path, monkeypatch):
    gpu, replays = some_gpu(), []
    capture = gpu.capture

    def counting(function):
        replay = capture(function)
        return lambda: (replays.append(len(function.args[0].token_ids)), replay())

    monkeypatch.setattr(platforms, "open_gpu", lambda *_: gpu)
    monkeypatch.setattr(gpu, "capture", counting)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    checkpoint = tiny.save(tmp_path, num_hidden_layers=1, **sizes)
    with speculating(checkpoint, drafted_by(checkpoint), device=device, max_num_tokens=40, max_batch_size=8) as llm:
        replays.clear()
        result = tiny.generate(llm, tiny.prompts(28)[0], max_tokens=10, logprobs=3)
        assert totals(llm) == (7, 7)
    assert replays[:2] == [32, 32]  # The prompt, in both models.
    assert replays[2:] == [1, 1, 1, 1, 8, 2, 1, 4]  # The draft model's steps, and the target's of 6 and of 3 tokens.
    tiny.assert_follows(tiny.reference(checkpoint), result, 1e-3)


class UpstreamsConfig(BaseModel):
    decoding_type: ClassVar[str] = "Draft_Target"
    max_draft_len: int | None = None
    speculative_model_dir: str | None = None
    load_format: str | None = None


@pytest.mark.parametrize(
    ("stated", "meant"),
    [
        (NGramDecodingConfig(max_draft_len=3, is_keep_all=True, is_public_pool=True), NGRAM | {"max_draft_len": 3}),
        ({"decoding_type": "AUTO", "prompt_lookup_num_tokens": 5, "max_total_draft_tokens": None}, NGRAM),
        (DraftTargetDecodingConfig(speculative_model="m"), {"decoding_type": "DraftTarget", "speculative_model": "m"}),
        (UpstreamsConfig(speculative_model_dir="m"), {"decoding_type": "DraftTarget", "speculative_model": "m"}),
    ],
)
def test_upstreams_spellings_are_obeyed_and_reach_other_ranks(stated, meant):
    args = LlmArgs.from_data(LlmArgs(model="x", speculative_config=stated).to_data())
    assert args.speculative_config.model_dump(exclude_unset=True) == meant


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"speculative_config": {"decoding_type": "Medusa"}},
            "decoding_type='Medusa'.*'NGram', 'DraftTarget', 'Suffix', 'MTP' or 'Eagle3'",
        ),
        ({"speculative_config": {"decoding_type": "DraftTarget"}}, "needs speculative_model"),
        ({"speculative_config": NGRAM | {"speculative_model": "m"}}, "speculative_model needs"),
        ({"speculative_config": {"decoding_type": "Suffix", "is_use_oldest": False}}, "is_use_oldest needs"),
        ({"speculative_config": NGRAM | {"max_draft_len": 0}}, "max_draft_len"),
        ({"speculative_config": NGRAM | {"max_draft_length": 2}}, "Did you mean 'max_draft_len'"),
        ({"speculative_config": NGRAM | {"prompt_lookup_num_tokens": 2}}, "max_draft_len is also set"),
        ({"speculative_config": NGRAM | {"max_total_draft_tokens": 9}}, "max_total_draft_tokens"),
        ({"speculative_config": NGRAM | {"load_format": "dummy"}}, "load_format"),
        ({"mode": "transformers"}, 'speculative_config does not work with mode="transformers"'),
        ({"runtime": "demollm"}, "speculative_config does not work with DemoLLM"),
        ({"disable_overlap_scheduler": False}, "speculative_config does not work with disable_overlap_scheduler"),
    ],
)
def test_what_cannot_work_is_refused_by_name(checkpoint, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(checkpoint, **{"speculative_config": NGRAM} | options)


def test_another_vocabulary_is_refused(checkpoint, tmp_path):
    other = tiny.save(tmp_path, vocab_size=300, num_hidden_layers=1)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate("abcdefg")}, "a"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(other)
    with pytest.raises(OptionError, match=r"speculative_model.*vocabulary.*token 0 is 'a' in the one and '!'"):
        LLM(checkpoint, speculative_config=drafted_by(other))
    with pytest.raises(OptionError, match=r"speculative_model.*vocabulary of 300 tokens.*one of 261"):
        LLM(checkpoint, speculative_config=drafted_by(other), skip_tokenizer_init=True)


@heavy
@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])  # With attention both ways, and with several axes.
def test_images_with_a_draft_model_that_knows_only_text(family, checkpoint, tmp_path):
    tiny_vision.save(tmp_path, family)
    prompts = [tiny_vision.chat(tiny_vision.make_image(seed), "What?") for seed in (0, 1)]
    params = {"guided_decoding": GuidedDecodingParams(regex="[ab]+"), "logprobs": 2, "max_tokens": 20}
    with LLM(tmp_path) as llm:
        expected = [output["token_ids"] for output in answers(llm, prompts, **params)]
    for config in (drafted_by(checkpoint), NGRAM):
        with speculating(tmp_path, config) as llm:
            assert [output["token_ids"] for output in answers(llm, prompts, **params)] == expected
            drafted, accepted = totals(llm)
        assert drafted
    assert accepted


@heavy
def test_a_model_does_not_fall_back_to_its_own_code(tmp_path, monkeypatch):
    monkeypatch.setattr("autodeploy.factories.vision.Vision.deepstack_layers", [])  # So no graph can take an image.
    tiny_vision.save(tmp_path, "qwen3_vl")
    with pytest.raises(OptionError, match=r"cannot run in graph mode.*speculative_config needs graph mode"):
        LLM(tmp_path, speculative_config=NGRAM)


@heavy
@pytest.mark.parametrize("ranks", [{"world_size": 2}, {"data_parallel_size": 2}], ids=str)
def test_ranks_and_replicas(checkpoint, sibling, reference, ranks):
    with speculating(checkpoint, drafted_by(sibling), **ranks) as llm:
        for prompt in PROMPTS:  # The other replica measures its costs, and drafts at any cost only for a lone request.
            tiny.assert_follows(reference, tiny.generate(llm, [prompt], max_tokens=40, logprobs=2)[0], 1e-3)
        steps = [step for step in llm.get_stats() if step["specDecodingStats"]["numDraftTokens"]]
    assert len({step.get("replica") for step in steps}) == ranks.get("data_parallel_size", 1)


@heavy
def test_the_server_takes_it_from_a_file_and_shows_the_acceptance(checkpoint, sibling, plain, tmp_path):
    config = {"decoding_type": "DraftTarget", "max_draft_len": 3, "speculative_model_dir": str(sibling)}
    (tmp_path / "options.yaml").write_text(yaml.safe_dump({"speculative_config": config}))
    with server.process(checkpoint, "--config", tmp_path / "options.yaml") as served:
        request = {"model": str(checkpoint), "prompt": PROMPTS[0], "max_tokens": 40, "ignore_eos": True}
        chunks = served.stream("/v1/completions", temperature=0, **request)
        steps = served.http.get("/metrics").json()
    assert "".join(choice["text"] for chunk in chunks for choice in chunk["choices"]) == answers(plain)[0]["text"]
    assert any(step["specDecodingStats"]["acceptanceRate"] for step in steps)


@heavy
def test_adapters_and_quantized_weights(checkpoint, sibling, tmp_path):
    options = {"enable_lora": True, "quantize": "int8", "kv_cache_config": {"dtype": "int8"}}
    requests = [None, LoRARequest("a", 1, adapters.save(tmp_path, checkpoint))] * 2
    params = SamplingParams(max_tokens=40, logprobs=2, ignore_eos=True, **FEW)

    def outputs(llm):
        return [asdict(x.outputs[0]) for x in llm.generate(PROMPTS, params, use_tqdm=False, lora_request=requests)]

    with LLM(checkpoint, **options) as llm:
        expected = outputs(llm)
    for config in (NGRAM, drafted_by(sibling)):
        with speculating(checkpoint, config, **options) as llm:
            assert outputs(llm) == expected
            assert_some_draft_tokens_were_accepted(llm)
