"""Every field of `SamplingParams` is obeyed or refused."""

from dataclasses import fields

import pytest
import torch
from transformers import ByT5Tokenizer

from autodeploy import GuidedDecodingParams, OptionError, SamplingParams
from autodeploy.engine.detokenizer import Decoder
from tests.support import tiny
from tests.support.tiny import BOS, EOS, TURN, VOCAB

A, B, C = tiny.tokenizer().encode("abc", add_special_tokens=False)


def logits_of(**scores):
    """Makes the model's choice the same at every step: "a" is a little likelier than "b", and that than "c"."""
    by_token = {A: 0.2, B: 0.1, C: 0.0} | {{"eos": EOS, "turn": TURN}[name]: score for name, score in scores.items()}

    def set_logits(request_id, logits, *_):
        logits.fill_(-torch.inf)
        for token, score in by_token.items():
            logits[..., token] = score

    return {"logits_processor": set_logits}


def text(result):
    return result.outputs[0].text


def tokens(result):
    return result.outputs[0].token_ids


def letters(result):
    return "".join(sorted(set(text(result))))


def num_scores(steps):
    return {len(step) for step in steps}


def is_certain(result):
    return result.outputs[0].logprobs[0][A].logprob == 0


def shape(tensor):
    return None if tensor is None else tuple(tensor.shape)


SAMPLED = {"temperature": 1, "seed": 0, "max_tokens": 40}
ONLY_C = [float(token == C) for token in range(VOCAB)]
# For each field: its value, the other fields, what to look at, and what that is without the field and with it.
# The prompt is "<s>ba".
OBEYED = {
    "max_tokens": (2, {}, text, "aaaa", "aa"),
    "min_tokens": (2, logits_of(eos=1), text, "", "aa"),
    "n": (3, SAMPLED, lambda result: len(result.outputs), 1, 3),
    "best_of": (3, SAMPLED, lambda result: result.outputs[0].cumulative_logprob is None, True, False),
    "temperature": (1, {"seed": 0, "max_tokens": 40}, letters, "a", "abc"),
    "top_k": (2, SAMPLED, letters, "abc", "ab"),
    "top_p": (0.5, SAMPLED, letters, "abc", "ab"),
    "min_p": (0.85, SAMPLED, letters, "abc", "ab"),
    "repetition_penalty": (2, logits_of(turn=0.15) | {"max_tokens": 1}, tokens, [A], [TURN]),
    "presence_penalty": (1, {}, text, "aaaa", "caaa"),
    "frequency_penalty": (1, {}, text, "aaaa", "cabc"),
    "prompt_ignore_length": (2, {"presence_penalty": 1}, text, "caaa", "bcaa"),
    "no_repeat_ngram_size": (2, {}, text, "aaaa", "abbc"),
    "bad": (["aa"], {}, text, "aaaa", "baba"),
    "bad_token_ids": ([A], {}, text, "aaaa", "bbbb"),
    "embedding_bias": (ONLY_C, {}, text, "aaaa", "cccc"),
    "logits_processor": (logits_of(turn=1)["logits_processor"], {}, tokens, [A] * 4, [TURN] * 4),
    "guided_decoding": (GuidedDecodingParams(regex="cb+"), {}, text, "aaaa", "cbbb"),
    "end_id": (A, {}, tokens, [A] * 4, [A]),
    "stop": ("aa", {}, text, "aaaa", ""),
    "stop_token_ids": ([A], {}, tokens, [A] * 4, []),
    "ignore_eos": (True, logits_of(eos=1), tokens, [EOS], [EOS] * 4),
    "include_stop_str_in_output": (True, {"stop": "aa"}, text, "", "aa"),
    "reasoning_markers": (("", "never"), {"stop": "aa"}, text, "", "aaaa"),
    "logprobs": (VOCAB, {}, lambda result: num_scores(result.outputs[0].logprobs), set(), {VOCAB}),
    "prompt_logprobs": (0, {}, lambda result: len(result.outputs[0].prompt_logprobs), 0, 3),
    "logprobs_mode": ("processed", {"logprobs": 0, "bad_token_ids": [B, C]}, is_certain, False, True),
    "return_context_logits": (True, {}, lambda result: shape(result.context_logits), None, (3, VOCAB)),
    "return_generation_logits": (True, {}, lambda result: shape(result.outputs[0].generation_logits), None, (4, VOCAB)),
    "return_perf_metrics": (True, {}, lambda result: "ttft" in result.metrics_dict, False, True),
    "exclude_input_from_output": (False, {}, text, "aaaa", "baaaaa"),
    "add_special_tokens": (False, {}, lambda result: result.prompt_token_ids, [BOS, B, A], [B, A]),
    "truncate_prompt_tokens": (1, {}, lambda result: result.prompt_token_ids, [BOS, B, A], [A]),
    "detokenize": (False, {}, text, "aaaa", ""),
    "skip_special_tokens": (False, logits_of(turn=1) | {"max_tokens": 1}, text, "", "<turn>"),
}
REFUSED = {
    "use_beam_search": True,
    "length_penalty": 2.0,
    "early_stopping": 2,
    "beam_search_diversity_rate": 0.5,
    "beam_width_array": [2, 4],
    "top_p_min": 0.5,
    "top_p_decay": 0.5,
    "top_p_reset_ids": 3,
    "return_encoder_output": True,
    "apply_batched_logits_processor": True,
    "lookahead_config": object(),
    "additional_model_outputs": ["hidden_states"],
}
WITH_THEIR_OWN_TEST = {"seed", "pad_id", "priority", "spaces_between_special_tokens"}


def generate(llm, prompt="ba", **params):
    return llm.generate(prompt, SamplingParams(**{"max_tokens": 4} | logits_of() | params), use_tqdm=False)


def test_every_field_has_a_case():
    assert sorted([*OBEYED, *REFUSED, *WITH_THEIR_OWN_TEST]) == sorted(field.name for field in fields(SamplingParams))


@pytest.mark.parametrize("name", OBEYED)
def test_a_field_is_obeyed(llm, name):
    value, others, observe, without_it, with_it = OBEYED[name]
    assert observe(generate(llm, **others)) == without_it
    assert observe(generate(llm, **others | {name: value})) == with_it


@pytest.mark.parametrize("name", REFUSED)
def test_a_field_is_refused_by_its_name(name):
    with pytest.raises(OptionError, match=f"{name} is not supported"):
        SamplingParams(**{name: REFUSED[name]})


def test_a_seed_decides_the_text(llm):
    first, again, other = (text(generate(llm, **SAMPLED | {"seed": seed})) for seed in (1, 1, 2))
    assert first == again != other


def test_pad_id_has_nothing_to_pad(llm):
    outputs = generate(llm, **SAMPLED, n=4, stop_token_ids=[C], pad_id=TURN).outputs
    assert len({output.length for output in outputs}) > 1
    assert not any(TURN in output.token_ids for output in outputs)


def test_a_python_tokenizer_is_told_about_spaces_between_special_tokens(monkeypatch):
    tokenizer = ByT5Tokenizer()
    monkeypatch.setattr(tokenizer, "decode", lambda token_ids, **options: options["spaces_between_special_tokens"])
    decoder = Decoder.from_tokenizer(tokenizer)
    for value in (False, True):
        assert decoder.for_request(SamplingParams(spaces_between_special_tokens=value)).decode([1]) is value


@pytest.mark.parametrize("name", [field.name for field in fields(SamplingParams) if isinstance(field.default, bool)])
def test_a_switch_takes_no_text(name):
    with pytest.raises(OptionError, match=name):
        SamplingParams(**{name: "false"})
