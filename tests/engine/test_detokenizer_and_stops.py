"""Output text: decoding while streaming, and stops. The model is made to say a script."""

import json
import random
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from autodeploy import LLM, RequestError, SamplingParams
from autodeploy.engine.detokenizer import Decoder, Detokenizer
from tests.support import tiny
from tests.support.tiny import EOS, TURN

ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


def ids(llm, text):
    return llm.tokenizer.encode(text, add_special_tokens=False)


def say(llm, script, **params):
    """The final output and the streamed pieces, which must add up to the unstreamed answer."""
    script = ids(llm, script) if isinstance(script, str) else script

    def start(streaming):
        options = {"max_tokens": len(script), "logprobs": 0, "logits_processor": tiny.script(script)} | params
        return llm.generate_async("Say:", SamplingParams(**options), streaming=streaming)

    whole = start(False).result().outputs[0]
    steps = [(r.outputs[0].text_diff, r.outputs[0].token_ids_diff, r.outputs[0].logprobs_diff) for r in start(True)]
    assert "".join(step[0] for step in steps) == whole.text
    assert [token for step in steps for token in step[1]] == whole.token_ids
    assert [entry for step in steps for entry in step[2]] == whole.logprobs
    return whole, [step[0] for step in steps]


def test_a_character_that_spans_tokens_is_sent_whole(llm):
    output, pieces = say(llm, "a😀日本é")
    assert [piece for piece in pieces if piece] == ["a", "😀", "日", "本", "é"]
    assert output.finish_reason == "length"


def test_any_bytes_decode_as_the_tokenizer_decodes_them(llm):
    rng = random.Random(0)
    for _ in range(200):
        script = [
            token
            for _ in range(12)
            for token in rng.choice([ids(llm, rng.choice("a 😀日\ufffd")), [rng.randrange(259)]])
        ]
        detokenizer = Detokenizer(Decoder.from_tokenizer(llm.tokenizer), ids(llm, "😀日"))
        text = "".join(map(detokenizer.add, script)) + detokenizer.flush()
        assert text == llm.tokenizer.decode(script, skip_special_tokens=True)


FALLBACK = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]


@pytest.mark.parametrize(
    ("stages", "remembers"),
    [
        (decoders.ByteLevel(), True),
        (decoders.Metaspace(), True),
        (decoders.Sequence(FALLBACK), True),
        (decoders.Sequence([*FALLBACK, decoders.Strip(" ", 1, 0)]), True),
        (decoders.WordPiece(), False),
        (decoders.CTC(), False),
        (None, False),
    ],
)
def test_remembered_texts_are_those_that_decoding_gives(stages, remembers):
    pieces = ["▁is", "▁", "a", "##b", ".", "Ġa", "æ", "Ĺ", "¥", "Ĺ¥a", "<0xE6>", "<0x97>", "<0xA5>", "<0x41>", "<s>"]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    core.decoder, rng = stages, random.Random(0)
    decoder = Decoder.from_tokenizer(PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>"))
    for _ in range(300):
        script, prompt = (rng.choices(range(len(pieces) + 1), k=count) for count in (20, rng.randrange(3)))
        quick, plain = Detokenizer(decoder, prompt), Detokenizer(replace(decoder, texts=None), prompt)
        assert [*map(quick.add, script), quick.flush()] == [*map(plain.add, script), plain.flush()]
    assert bool(decoder.texts) == remembers


def test_sentencepiece_keeps_its_spaces_and_byte_fallback():
    pieces = ["▁is", "▁Paris", "▁", "<0xE6>", "<0x97>", "<0xA5>", "<s>"]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    detokenizer = Detokenizer(
        Decoder.from_tokenizer(PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")), [6, 0]
    )
    assert list(map(detokenizer.add, [1, 6, 1, 2, 3, 4, 5, 3, 4, 5, 0])) == [
        " Paris",
        "",
        " Paris",
        " ",
        "",
        "",
        "日",
        "",
        "",
        "日",
        " is",
    ]


def test_no_part_of_a_stop_string_is_sent(llm):
    output, _ = say(llm, ALPHABET, stop=["DEFGH", "XYZ"])
    assert (output.text, output.token_ids) == ("ABC", ids(llm, "ABC"))
    assert (output.finish_reason, output.stop_reason) == ("stop", "DEFGH")


@pytest.mark.parametrize(
    ("script", "params", "text", "reason"),
    [
        (ALPHABET, {"stop": "DEFGH", "include_stop_str_in_output": True}, "ABCDEFGH", "DEFGH"),
        (ALPHABET, {"stop": ["DEFx", "YZ!"]}, ALPHABET, None),
        (ALPHABET, {"stop": ["BCDE", "CD"]}, "AB", "CD"),
        ("aaab!", {"stop": "aab"}, "a", "aab"),
        ("a.b.c.", {"stop": ".", "min_tokens": 2}, "a.b", "."),
        ("a😀b日c", {"stop": "日"}, "a😀b", "日"),
        ("ab<turn>cd", {"stop": "<turn>"}, "ab", "<turn>"),
        ("ab<turn>cd", {"stop": "b<turn>c"}, "a", "b<turn>c"),
        ("ab<turn>cd", {}, "abcd", None),
        ("ab<turn>cd", {"skip_special_tokens": False}, "ab<turn>cd", None),
        ("ab<turn>cd", {"stop_token_ids": [TURN]}, "ab", TURN),
        ("ab<turn>c</s>d", {"stop_token_ids": [TURN], "ignore_eos": True}, "abcd", None),
        ("ab</s>c<turn>d", {"end_id": TURN}, "abc", None),
        (ALPHABET, {"stop": "D", "detokenize": False}, "", "D"),
        ("ab", {"exclude_input_from_output": False}, "Say:ab", None),
    ],
)
def test_stops_and_text_options(llm, script, params, text, reason):
    output, _ = say(llm, script, **params)
    assert (output.text, output.stop_reason) == (text, reason)


def test_a_stop_id_is_cut_unless_it_is_asked_for(llm):
    (c,) = ids(llm, "C")
    assert say(llm, ALPHABET, stop_token_ids=[c])[0].token_ids == ids(llm, "AB")
    kept, _ = say(llm, ALPHABET, stop_token_ids=[c], include_stop_str_in_output=True)
    assert (kept.text, kept.token_ids) == ("ABC", ids(llm, "ABC"))


def test_every_eos_id_of_the_checkpoint_stops_and_so_does_the_tokenizers(editable_checkpoint):
    (editable_checkpoint / "generation_config.json").write_text(json.dumps({"eos_token_id": [TURN, 260]}))
    with LLM(editable_checkpoint, stream_interval=4) as llm:
        for end in (TURN, 260, EOS):
            output, _ = say(llm, [40, end, 41])
            assert (output.token_ids, output.finish_reason, output.stop_reason) == ([40, end], "stop", None)
            assert say(llm, [40, end, 41], ignore_eos=True)[0].token_ids == [40, end, 41]
        assert say(llm, ALPHABET[:10])[1] == ["A", "BCD", "EFGH", "IJ"]


def test_a_tokenizer_that_cannot_decode_an_id_fails_that_request_alone(tmp_path):
    with LLM(tiny.save(tmp_path, vocab_size=448), tokenizer=ByT5Tokenizer()) as llm:
        params = [SamplingParams(max_tokens=2, logits_processor=tiny.script([100, last])) for last in (440, 101)]
        failed, fine = llm.generate(["a", "b"], params, return_errors=True)
    assert isinstance(failed, RequestError)
    assert fine.outputs[0].text == "ab"
