"""The cache of grammars is bounded in bytes, and keeps none that has failed."""

import gc
import weakref

import psutil
import pytest
from llguidance import LLExecutor

from autodeploy import GuidedDecodingParams
from autodeploy.config.guided_decoding import GrammarError
from autodeploy.engine.structured_output import grammar
from autodeploy.engine.structured_output.grammar import GrammarCompiler, GrammarMatcher
from tests.support import tiny

TOKENIZER = tiny.tokenizer()
EXECUTOR = LLExecutor(1)


@pytest.fixture
def compiled(monkeypatch):
    monkeypatch.setattr(grammar, "CACHE_BYTES", 16 * 2**20)
    grammars = GrammarCompiler(TOKENIZER, len(TOKENIZER), is_expected=True)
    return lambda pattern: grammars.compile(GuidedDecodingParams(regex=pattern), [])


def follow(compiled_grammar, text):
    """Does to a matcher what the engine does for an answer, and returns its error."""
    matcher = GrammarMatcher(compiled_grammar)
    tokens = TOKENIZER.encode(text, add_special_tokens=False)
    for token in tokens:
        matcher.consume(token, EXECUTOR)
        matcher.compute_bitmask()
    if matcher.ll_matcher.is_error():
        matcher.recover(tokens, EXECUTOR)
    matcher.close()
    return matcher.error


def test_the_grammars_that_were_used_last_are_kept(compiled):
    old, used = compiled("old"), compiled("used")
    assert all(compiled(f"x{number}") and compiled("used") is used for number in range(40))
    assert compiled("old") is not old


def test_a_large_grammar_counts_for_more(compiled):
    small = compiled("small")
    for count in range(10, 14):
        compiled(f"(a{{1000}}){{{count}}}")
    assert compiled("small") is not small


def test_a_lexer_that_outgrows_the_cache_leaves_it(compiled):
    pattern = "[ab]*a[ab]{40}"
    first = compiled(pattern)
    assert follow(first, "ab") is None
    assert compiled(pattern) is first
    assert follow(first, f"{7**3000:b}".replace("0", "a").replace("1", "b")) is None
    assert compiled(pattern) is not first


def test_a_grammar_that_fails_in_an_answer_is_freed(compiled):
    failing = compiled("b|c(a{1000}){1000}")
    assert "too many expressions" in str(follow(failing, "ca"))
    assert failing.ll_matcher.is_error()  # It holds no lexer.
    reference = weakref.ref(failing)
    del failing
    assert reference() is None


@pytest.mark.heavy
def test_memory_is_flat_over_failing_and_succeeding_grammars(compiled):
    def run(counts):
        for count in counts:
            with pytest.raises(GrammarError, match="too many expressions"):
                compiled(f"((a{{1000}}){{1000}}){{{count}}}")
            assert follow(compiled(f"b|c(a{{1000}}){{{count}}}"), "ca")
            assert follow(compiled(f"(a{{{count}}}){{100}}"), "a") is None
        gc.collect()
        return psutil.Process().memory_info().rss

    before = run(range(990, 993))
    assert run(range(993, 1000)) - before < 64 * 2**20  # One such lexer has 180 MiB.
