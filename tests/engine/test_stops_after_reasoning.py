"""With `reasoning_markers`, stop strings count only in the answer, however the text is split into tokens."""

import random
import re
from itertools import accumulate, pairwise

import pytest

from autodeploy import SamplingParams
from autodeploy.engine.detokenizer import Decoder
from autodeploy.engine.request import Request
from autodeploy.engine.stop_strings import StopStrings
from autodeploy.engine.text_buffer import TextBuffer

MARKERS = ("<think>", "</think>")


def generate(pieces, prompt="Hi", streams=False, special=(), **fields):
    """The text, the number of tokens and the stop string of a completion whose tokens are these pieces."""
    vocabulary = [prompt, *pieces]
    skipped = frozenset(token for token, piece in enumerate(vocabulary) if piece in special)
    params = SamplingParams(**{"reasoning_markers": MARKERS} | fields)
    request = Request(0, [0], params, 1000, b"", streams, print)
    request.decoder = Decoder(lambda tokens: "".join(vocabulary[token] for token in tokens), skipped, is_fast=True)
    stop_tokens = {text: [vocabulary.index(text)] for text in params.stop if text in special}
    request.stop_words = StopStrings(params.stop, stop_tokens)
    token_ids = [0]
    buffer = TextBuffer(request, token_ids)
    outputs = []
    stop = None
    for token in range(1, len(vocabulary)):
        token_ids.append(token)
        buffer.append(token)
        if token > (params.min_tokens or 0):
            stop = buffer.cut_at_stop_string(request.stop_words)
        if stop:
            break
        if streams:
            outputs.append(buffer.take(False))
    outputs.append(buffer.take(True))
    return "".join(text for text, _ in outputs), sum(count for _, count in outputs), stop


@pytest.mark.parametrize(
    ("prompt", "text", "stop", "expected"),
    [
        ("Hi", "<think>Q: a</think>b Q: c", "Q:", "<think>Q: a</think>b "),
        ("Hi", "\n<think>a\nb</think>\n\nc\nd", "\n", "\n<think>a\nb</think>\n\nc"),
        ("Hi", "<think>a</think>I think so", "think", "<think>a</think>I "),
        ("Hi", "<think>a</think>b>b", ">b", "<think>a</think>b"),
        ("Hi", "<think>Q: never closed", "Q:", "<think>Q: never closed"),
        ("Hi", "a Q: <think>b</think>", "Q:", "a "),
        ("Hi", "\n\n<thinker", "\n", ""),
        ("Hi", "<think>a</think>b", "</think>", "<think>a"),
        ("Hi<think>\n", "Q: a</think>b Q: c", "Q:", "Q: a</think>b "),
        ("Hi<think></think>\n", "<think>Q: a", "Q:", "<think>"),
    ],
)
@pytest.mark.parametrize("streams", [False, True])
def test_where_a_stop_string_counts(prompt, text, stop, expected, streams):
    assert generate(list(text), prompt, streams, stop=[stop])[:2] == (expected, len(expected))


def test_reasoning_that_has_begun_in_the_prompt():
    assert generate(list("Q:</think>aQ:"), stop=["Q:"], reasoning_markers=("", "</think>"))[0] == "Q:</think>a"


def test_markers_may_be_special_tokens_that_have_no_text():
    pieces = ["<think>", "Q:", "</think>", "\n", "a", "Q:", "b"]
    assert generate(pieces, special=MARKERS, stop=["Q:", "\n"]) == ("Q:\na", 5, "Q:")


def test_a_special_token_that_ends_the_turn_also_counts_in_the_reasoning():
    assert generate(["<think>", "a", "<turn>", "b"], special=["<turn>"], stop=["<turn>"]) == ("<think>a", 2, "<turn>")


def by_searching_the_whole_text(pieces, stop, min_tokens, keeps_stop):
    text = "".join(pieces)
    starts = [0, *accumulate(map(len, pieces))]
    reasoning = re.match(r"\s*<think>.*?(</think>\n*|\Z)", text, re.DOTALL)
    answer_start = reasoning.end() if reasoning else 0
    found = text.find(stop, max(answer_start, starts[min_tokens] - len(stop) + 1))
    if found < 0:
        return text, len(pieces), None
    end = found + len(stop) if keeps_stop else found
    return text[:end], sum(start < end for start in starts), stop


def test_random_completions_end_where_a_search_of_the_whole_text_says():
    rng = random.Random(0)
    words = ["<think>", "</think>", "\n", " ", "a", "ab", "<", "</", "<thin"]
    for _ in range(3000):
        text = rng.choice(["", "<think>", "\n<think>"]) + "".join(rng.choices(words, k=8)) + "."
        cuts = [0, *sorted(rng.sample(range(1, len(text)), rng.randrange(3, 9))), len(text)]
        pieces = [text[start:end] for start, end in pairwise(cuts)]
        stop = rng.choice(["\n", "\n\n", "a", "ba", "<", ">a", " <t"])
        min_tokens = rng.choice([0, 0, 1, 3])
        keeps_stop = rng.random() < 0.5
        expected = by_searching_the_whole_text(pieces, stop, min_tokens, keeps_stop)
        fields = {"stop": [stop], "min_tokens": min_tokens, "include_stop_str_in_output": keeps_stop}
        assert generate(pieces, **fields) == expected, (pieces, fields)
        assert generate(pieces, streams=True, **fields) == expected, (pieces, fields)
