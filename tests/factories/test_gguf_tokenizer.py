"""The tokenizer in a GGUF file. LLAMA_CPP_SOURCE names llama.cpp's tree, for its real vocabularies."""

import os
import unicodedata
from pathlib import Path

import pytest

from autodeploy import CheckpointError, LlmArgs
from autodeploy.factories.gguf.file import GgufFile
from autodeploy.factories.gguf.tokenizer import Vocabulary
from tests.scripts.make_gguf import FOLDER
from tests.support import gguf_models

REAL = ["deepseek-coder", "gpt-2", "llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"]
REAL.append("gemma-4")
SEPARATOR = "\n__ggml_vocab_test__\n"
PIECES = {"<unk>": 2, "<s>": 3, "</s>": 3, "<0xC3>": 6, "<0xA9>": 6, "<|end|>": 3, "<think>": 4}  # With their types.
PIECES |= dict.fromkeys(["▁", "a", "b", "c", "bc", "ab", "▁a"], 1)
SENTENCEPIECE = {
    "model": "llama",
    "tokens": list(PIECES),
    "token_type": list(PIECES.values()),
    "scores": [-float(index) for index in range(len(PIECES))],
    "bos_token_id": 1,
    "eos_token_id": 2,
    "add_bos_token": None,
}


def vocabulary(folder, further=None, **keys):
    metadata = gguf_models.tokenizer_metadata() | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Vocabulary(GgufFile([gguf_models.write(folder / "a.gguf", metadata | (further or {}))]))


def tokenizer(folder, further=None, strips=False, **keys):
    return vocabulary(folder, further, **keys).tokenizer(strips, {})


@pytest.mark.heavy
@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="needs llama.cpp's vocabularies")
@pytest.mark.parametrize("name", REAL)
def test_real_vocabularies_give_the_tokens_that_llama_cpp_expects(name):
    path = Path(os.environ["LLAMA_CPP_SOURCE"], "models", f"ggml-vocab-{name}.gguf")
    ours = Vocabulary(GgufFile([path])).tokenizer(False, {})
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        expected = list(map(int, line.split()))
        assert ours.decode(expected) == text
        if unicodedata.is_normalized("NFC", text):  # llama.cpp leaves out the normalizer that Qwen's tokenizer has.
            assert ours.encode(text, add_special_tokens=False) == expected


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M| aB|  | 12345|./|\n|x"),
        ("smollm", "I|'|M| aB|   |1|2|3|4|5|./|\n|x"),
        ("llama-bpe", "I|'M| aB|  | |123|45|./\n|x"),
        ("qwen2", "I|'M| aB|  | |1|2|3|4|5|./\n|x"),
        ("tekken", "I|'M| a|B|  | |1|2|3|4|5|./\n|x"),
        ("gpt-4o", "I'M| a|B|  | |123|45|./\n|x"),
    ],
)
def test_a_text_is_split_as_the_pre_tokenizers_name_says(tmp_path, name, words):
    text = words.replace("|", "")
    pieces = tokenizer(tmp_path, pre=name).backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in pieces] == words.split("|")


def test_llama_3_takes_a_whole_word_that_no_merge_makes_and_adds_bos_unasked(tmp_path):
    keys = {"tokens": ["a", "b", "ab", "<s>"], "token_type": [1, 1, 1, 3], "bos_token_id": 3, "add_bos_token": None}
    assert tokenizer(tmp_path, pre="llama-bpe", **keys).encode("ab") == [3, 2]
    assert tokenizer(tmp_path, pre="dbrx", **keys).encode("ab") == [0, 1]
    assert tokenizer(tmp_path, pre="llama-bpe", **keys | {"add_bos_token": False}).encode("ab") == [2]


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    ours = tokenizer(tmp_path, **SENTENCEPIECE)
    ids = ours.encode("abc é<think>")
    assert ours.convert_ids_to_tokens(ids) == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>", "<think>"]
    assert ours.decode(ids, skip_special_tokens=True) == "abc é<think>"
    assert ours.tokenize("<|end|>  a") == ["<|end|>", "▁", "▁", "▁a"]
    assert tokenizer(tmp_path, strips=True, **SENTENCEPIECE).tokenize("<|end|>  a")[1:] == ["▁a"]
    ours = tokenizer(tmp_path, add_space_prefix=False, add_eos_token=True, **SENTENCEPIECE)
    assert ours.convert_ids_to_tokens(ours.encode("ab")) == ["<s>", "ab", "</s>"]


def test_the_tokens_that_end_a_turn_end_an_answer(tmp_path):
    def ends(*tokens, **keys):
        types = [1, *[3] * len(tokens)]
        return vocabulary(tmp_path, tokens=["</s>", *tokens], token_type=types, eos_token_id=1, **keys).eos_token_ids()

    assert ends("<e>", "<|end|>", "<a>", "<b>", eot_token_id=4) == [1, 4, 2]
    assert ends("<|return|>", "<|end|>", "<|call|>") == [1, 3]


def test_named_chat_templates_are_kept(tmp_path):
    ours = tokenizer(tmp_path, {"tokenizer.chat_template": "A", "tokenizer.chat_template.tool_use": "B"})
    assert ours.chat_template == {"default": "A", "tool_use": "B"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "kimi-k2"}, "the pre-tokenizer 'kimi-k2'"),
        ({"pre": None}, "the pre-tokenizer None"),
        ({"model": "rwkv"}, "of the kind 'rwkv'"),
        ({"merges": ["a zz"]}, "a damaged tokenizer"),
        ({"tokens": None, "token_type": None}, "has no tokenizer"),
    ],
)
def test_an_unknown_tokenizer_is_refused_and_not_guessed(tmp_path, keys, message):
    with pytest.raises(CheckpointError, match=f"{message}.*Name a tokenizer"):
        tokenizer(tmp_path, **keys)


def test_another_tokenizer_can_be_named(checkpoint):
    factory = LlmArgs(model=FOLDER / "llama.gguf", tokenizer=checkpoint).create_factory()
    assert len(factory.init_tokenizer().encode("ab")) == 3


def test_without_real_scores_the_ids_give_the_order_of_merges(tmp_path):
    keys = SENTENCEPIECE | {"scores": [-1000.0] * len(PIECES), "add_space_prefix": False}
    assert tokenizer(tmp_path, **keys).tokenize("abc") == ["a", "bc"]


@pytest.mark.parametrize("marker", ["<end_of_turn>", "<turn|>", "<|im_end|>"])
def test_a_turn_marker_is_one_token_and_ends_an_answer_whatever_its_type(tmp_path, marker):
    keys = SENTENCEPIECE | {"tokens": [*list(PIECES)[:-1], marker]}
    template = {"tokenizer.chat_template": "{{ messages[0].content }}" + marker}
    assert tokenizer(tmp_path, template, **keys).encode(marker, add_special_tokens=False) == [len(PIECES) - 1]
    assert len(PIECES) - 1 in vocabulary(tmp_path, template, **keys).eos_token_ids()


def test_the_html_tag_for_struck_text_ends_no_answer(tmp_path):
    keys = SENTENCEPIECE | {"eos_token_id": 5}
    assert 2 in vocabulary(tmp_path, **keys).eos_token_ids()
    keys["token_type"] = [4 if token == "</s>" else kind for token, kind in PIECES.items()]
    assert 2 not in vocabulary(tmp_path, **keys).eos_token_ids()
