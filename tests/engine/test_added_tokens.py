"""Structured output whose text is, or may hold, an added token of the tokenizer."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from autodeploy import GuidedDecodingParams
from autodeploy.engine.structured_output.grammar import GrammarCompiler, GrammarMatcher
from tests.support import tiny

SPECIAL = ["<filename>", "[INST]"]
ORDINARY = ["<think>", "<｜tool calls｜>", "plain word"]


def with_added_tokens(tokenizer):
    tokenizer.add_tokens([AddedToken(text, special=text in SPECIAL, rstrip=True) for text in ORDINARY[:1] + SPECIAL])
    tokenizer.add_tokens([AddedToken(text, rstrip=True, normalized=False) for text in ORDINARY[1:]])
    return tokenizer


def byte_level():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    return with_added_tokens(tokenizer)


def sentencepiece(is_unigram):
    pieces = ["<unk>", "<filename>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE(dict(zip(pieces, range(len(pieces)), strict=True)), [], unk_token="<unk>", byte_fallback=True)
    if is_unigram:
        model = models.Unigram([(piece, -1.0) for piece in pieces], 0, True)
    core = Tokenizer(model)
    core.normalizer = normalizers.Replace(" ", "▁")
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return with_added_tokens(PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>"))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(byte_level, id="byte level"),
        pytest.param(lambda: sentencepiece(False), id="byte fallback"),
        pytest.param(lambda: sentencepiece(True), id="unigram"),
        pytest.param(
            lambda: with_added_tokens(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")),
            id="SmolLM2",
            marks=pytest.mark.heavy,
        ),
    ],
)
def tokenizer(request):
    tokenizer = request.param()
    tokenizer.grammars = GrammarCompiler(tokenizer, len(tokenizer), is_expected=True)
    return tokenizer


def matcher_for(tokenizer, constraint):
    return GrammarMatcher(tokenizer.grammars.compile(GuidedDecodingParams(**constraint), [])).ll_matcher


def tagged(part):
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": part})}


def written(tokenizer, constraint, skip_special_tokens=True):
    """The text of the answer that always takes the allowed token with the highest id."""
    matcher = matcher_for(tokenizer, constraint)
    tokens = []
    while not matcher.is_stopped():
        tokens.append(matcher.compute_logit_bias().rindex(200))
        assert matcher.consume_token(tokens[-1]), matcher.get_error()
    return tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)


@pytest.mark.parametrize("token", SPECIAL + ORDINARY)
def test_fixed_text_may_be_an_added_token(tokenizer, token):
    text = f"a{token} b"
    pattern = text.replace("[", r"\[")
    quoted = json.dumps(text, ensure_ascii=False)
    for constraint in (
        {"regex": pattern},
        {"grammar": f"root ::= {quoted}"},
        {"grammar": f"start: {quoted} // {token}"},
        tagged({"type": "regex", "pattern": pattern}),
    ):
        assert written(tokenizer, constraint) == text
    assert written(tokenizer, {"regex": f"{pattern}1|{pattern}2"}) in (text + "1", text + "2")
    assert json.loads(written(tokenizer, {"json": {"enum": [token, token + "!"]}})) in (token, token + "!")
    closed = {"type": "object", "properties": {token: {"const": text}}, "additionalProperties": False}
    assert json.loads(written(tokenizer, {"json": closed | {"required": [token]}})) == {token: text}
    assert written(tokenizer, tagged({"type": "const_string", "value": text}), skip_special_tokens=False) == text


def test_fixed_text_is_not_normalized(tokenizer):
    assert written(tokenizer, {"regex": "ae\u0301 and on"}) == "ae\u0301 and on"


@pytest.mark.parametrize("constraint", [{"regex": '".*"'}, {"json": {"type": "string"}}, tagged({"type": "any_text"})])
def test_free_text_may_hold_the_added_tokens_that_are_not_special(tokenizer, constraint):
    matcher = matcher_for(tokenizer, constraint)
    assert matcher.consume_tokens(tokenizer.encode('"a', add_special_tokens=False))
    bias = matcher.compute_logit_bias()
    assert [token for token in SPECIAL + ORDINARY if bias[tokenizer.convert_tokens_to_ids(token)]] == ORDINARY


@pytest.mark.parametrize("token", ["<think>", "<filename>"])
def test_a_tag_and_a_lark_grammar_name_the_token_itself(tokenizer, token):
    token_id = tokenizer.convert_tokens_to_ids(token)
    tag = tagged({"type": "const_string", "value": token})
    for constraint in tag, {"grammar": f"start: {token}"}:
        bias = matcher_for(tokenizer, constraint).compute_logit_bias()
        assert (bias.index(200), bias.count(200)) == (token_id, 1)
    assert tokenizer.grammars.compile(GuidedDecodingParams(**tag), []).tag_tokens == {token_id}
