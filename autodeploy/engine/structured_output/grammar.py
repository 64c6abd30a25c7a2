"""Compiled grammars, and the matcher that follows one answer through one. llguidance is imported on first use."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from autodeploy.config.guided_decoding import PROMPT_END_TOKENS, GrammarError, GuidedDecodingParams
from autodeploy.engine.structured_output.vocabulary import Vocabulary
from autodeploy.errors import InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

CACHE_BYTES = 128 * 2**20
_MAX_ITEMS_IN_ROW = 10_000  # An object takes about four for each optional property.
_STACK_BYTES_PER_CHARACTER = 4096
_NO_SUCH_TOKEN = 2**32 - 2
# llguidance does not report a grammar's memory. It is estimated from the text, and from these counts of its work.
_BASE_BYTES = 2**19
_BYTES_PER_CHARACTER = 200
_BYTES_PER_COUNT = {"lexer_cost": 100, "definitive_bytes": 400}
_WORK_LIMIT = re.compile("^(lexer |fuel exhausted|initial lexer|grammar size|Too many items)")
_LENIENT_ADVICE = (
    '. To ignore what cannot be enforced, put "x-guidance": {"lenient": true} at the top of the schema, or send a tool'
    " without strict"
)
_stack_size_lock = threading.Lock()


class Grammar:
    """A compiled grammar, from whose initial matcher each sequence copies its own.

    The copies share its lexer, which grows as it runs and serves one thread at a time. They also share a failure of
    that lexer.

    Args:
        lark: The grammar, in llguidance's dialect of Lark.
        vocabulary: The model's tokens.
        cache: The cache that is told when it grows or fails.
        key: Its key there, which is the grammar before any rewriting.

    Raises:
        ValueError: If llguidance rejects the grammar.
    """

    def __init__(self, lark: str, vocabulary: Vocabulary, cache: "GrammarCache | None" = None, key: str = "") -> None:
        self.key = key
        self.lark = lark
        self.vocabulary = vocabulary
        self.cache = cache
        self.ll_matcher, self.first_bitmask = _compile(lark, vocabulary)
        self.num_bytes = _estimate_bytes(lark, self.ll_matcher.deep_copy())
        self.num_matchers = 0
        self.has_failed = False
        # `MatcherWorkers` keeps these. They decide on which thread a bitmask is computed, and never what it is.
        self.mask_seconds = 0.0  # A moving average.
        self.num_timed_masks = 0
        self.is_quick = False  # Whether its bitmasks take little time, and no worker is using its lexer.

    @cached_property
    def tag_tokens(self) -> frozenset[int]:
        """The added tokens in the fixed strings of a structural tag."""
        from autodeploy.engine.structured_output.lark import tag_tokens

        return tag_tokens(self.lark)


class GrammarCache:
    """The grammars that were used last and have not failed, up to `CACHE_BYTES`. Any thread may use it."""

    def __init__(self) -> None:
        self._grammars: LRUCache[str, Grammar] = LRUCache(CACHE_BYTES, getsizeof=attrgetter("num_bytes"))
        self._lock = threading.Lock()

    def get(self, key: str) -> Grammar | None:
        with self._lock:
            return self._grammars.get(key)

    def update(self, grammar: Grammar) -> None:
        """Stores a grammar with its present size, or drops it if it has failed or is too large."""
        with self._lock:
            if not grammar.has_failed and grammar.num_bytes <= self._grammars.maxsize:
                self._grammars[grammar.key] = grammar
            elif self._grammars.get(grammar.key) is grammar:
                del self._grammars[grammar.key]


class GrammarCompiler:
    """Compiles structured output constraints, from any thread, and caches the grammars that were used last.

    Args:
        tokenizer: The model's tokenizer, or None.
        num_logits: The model's number of logits.
        is_expected: Whether to prepare the vocabulary now, and not at the first request that needs it.
    """

    def __init__(self, tokenizer: Any, num_logits: int, is_expected: bool) -> None:
        self._tokenizer = tokenizer
        self._num_logits = num_logits
        self._vocabulary: Vocabulary | None = None
        self._cache = GrammarCache()
        self._lock = threading.Lock()
        if is_expected:
            with suppress(InvalidRequestError):  # Each request with a constraint will get this error.
                self._get_vocabulary()

    def _get_vocabulary(self) -> Vocabulary:
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(self._tokenizer, self._num_logits)
            return self._vocabulary

    def compile(self, params: GuidedDecodingParams, prompt: list[int]) -> Grammar | None:
        """Compiles a request's constraint.

        Args:
            params: The constraint.
            prompt: The request's prompt, whose end may have begun a block of reasoning.

        Returns:
            The grammar, or None if `params` constrains nothing.

        Raises:
            GrammarError: If the constraint is invalid or too large.
            InvalidRequestError: If llguidance or a suitable tokenizer is missing.
        """
        markers = self._get_vocabulary().markers
        # It needs llguidance, which the vocabulary has found.
        from autodeploy.engine.structured_output.lark import Reading, to_lark

        prompt_end = self._tokenizer.backend_tokenizer.decode(prompt[-PROMPT_END_TOKENS:], skip_special_tokens=False)

        def write(is_rewritten: bool, is_lenient: bool | None) -> str | None:
            return to_lark(params, markers, prompt_end, Reading(is_rewritten, is_lenient))

        try:
            key = write(False, None)
            if key is None:
                return None
            if params.grammar is not None:  # It has one reading.
                return self.compile_lark(key)
            return self._cache.get(key) or self._compile_best_reading(key, write)
        except RecursionError:
            reason = "it is nested too deeply"
        except Exception as error:  # pydantic and the converter of GBNF have exception types of their own.
            reason = str(error)[:800].rstrip(".")
        raise GrammarError(f"The structured output constraint cannot be used: {reason}.")

    def _compile_best_reading(self, key: str, write: Callable[[bool, bool | None], str | None]) -> Grammar:
        """Compiles a constraint as it is written, or else rewritten, or else as leniently as its schemas ask."""
        vocabulary = self._get_vocabulary()
        reasons: dict[str, str] = {}  # Why each grammar has failed, so that none is tried twice.

        def attempt(is_rewritten: bool, is_lenient: bool | None) -> Grammar | str:
            lark = ""
            try:
                lark = write(is_rewritten, is_lenient) or ""
                return reasons.get(lark) or Grammar(lark, vocabulary, self._cache, key)
            except Exception as error:  # An invalid schema can trip the rewriter in any way.
                return reasons.setdefault(lark or str(error), str(error)[:500].rstrip("."))

        result = attempt(False, False)
        if isinstance(result, str) and not _WORK_LIMIT.search(result):
            result = attempt(True, None)
            if isinstance(result, str):
                lenient = attempt(False, None)
                if isinstance(lenient, Grammar):
                    result = lenient
            # The advice is given only where it works.
            if isinstance(result, str) and any(isinstance(attempt(flag, True), Grammar) for flag in (False, True)):
                result += _LENIENT_ADVICE
        if isinstance(result, str):
            raise ValueError(result)
        self._cache.update(result)
        return result

    def compile_lark(self, lark: str) -> Grammar:
        """Compiles a grammar in llguidance's dialect of Lark, or takes it from the cache.

        Raises:
            ValueError: If llguidance rejects it.
        """
        grammar = self._cache.get(lark)
        if grammar is None:
            grammar = Grammar(lark, self._get_vocabulary(), self._cache, lark)
            self._cache.update(grammar)
        return grammar


def _compile(lark: str, vocabulary: Vocabulary) -> tuple["LLMatcher", bytes]:
    """Makes a matcher and its first bitmask, within llguidance's limits on work, on a thread with a large stack.

    llguidance recurses along chains of rules. On an ordinary stack a long chain would end the process.
    """
    from llguidance import LLMatcher, LLParserLimits

    def make_matcher() -> tuple[LLMatcher, bytes]:
        limits = LLParserLimits(max_items_in_row=_MAX_ITEMS_IN_ROW)
        matcher = LLMatcher(vocabulary.ll_tokenizer, lark, log_level=0, limits=limits)
        bitmask = matcher.compute_bitmask()
        allowed = int.from_bytes(bitmask, "little")
        if allowed.bit_count() == 1:  # Working out a long fixed text can exhaust the lexer, which only a token shows.
            trial = matcher.deep_copy()
            if not trial.consume_token(allowed.bit_length() - 1):
                return trial, bitmask
        return matcher, bitmask

    lark.encode()  # Raises for a lone surrogate, with which llguidance would read some other kind of grammar.
    stack_size = min(2**23 + _STACK_BYTES_PER_CHARACTER * len(lark), 2**30)
    with ThreadPoolExecutor(1, "autodeploy-grammar") as pool:
        with _stack_size_lock:
            usual_stack_size = threading.stack_size(stack_size)
            try:
                future = pool.submit(make_matcher)
            finally:
                threading.stack_size(usual_stack_size)
        matcher, bitmask = future.result()
    if matcher.is_error():
        raise ValueError(_describe_error(matcher))
    return matcher, bitmask


def _estimate_bytes(lark: str, matcher: "LLMatcher") -> int:
    """Estimates a grammar's memory. This ends the matcher, because only an error shows the counts of its work."""
    matcher.consume_token(_NO_SUCH_TOKEN)
    state = matcher.get_error().partition("</state>")[0]
    num_bytes = _BASE_BYTES + _BYTES_PER_CHARACTER * len(lark)
    for name, count in re.findall(r'(?m)^  "(\w+)": (\d+)', state):
        num_bytes += _BYTES_PER_COUNT.get(name, 0) * int(count)
    return num_bytes


def _describe_error(matcher: "LLMatcher") -> str:
    """Returns a matcher's error, without its references to the Lark text, which the caller has not written."""
    message = matcher.get_error().partition("\n<state>")[0]
    if message.startswith("NoExtensionBias"):
        return "no answer can go on under it"
    lines = re.sub(r"(?ms)^ *\d+ \| .*|\bat \d+\(\d+\): ", "", message).splitlines()
    return " ".join(line.strip()[:200] for line in lines if line.strip(" ^"))


class GrammarMatcher:
    """The state of one sequence in its grammar. While it `is_pending`, the rest belongs to a worker's thread."""

    def __init__(self, grammar: Grammar) -> None:
        grammar.num_matchers += 1
        self.grammar = grammar
        self.bitmask: bytes | None = grammar.first_bitmask  # That of the next token, if it was computed ahead.
        self.is_pending = False
        self.is_complete = False  # Whether the grammar allows nothing more.
        self.error: Exception | None = None

    @cached_property
    def ll_matcher(self) -> "LLMatcher":
        return self.grammar.ll_matcher.deep_copy()

    def consume(self, token: int, executor: "LLExecutor") -> None:
        """Takes the next token, without the GIL. llguidance releases that only for two matchers or more."""
        filler = self.grammar.vocabulary.failed_matcher.deep_copy()
        executor.consume_token_par([(self.ll_matcher, token), (filler, token)])

    def compute_bitmask(self) -> None:
        self.is_complete = self.ll_matcher.is_stopped() and not self.ll_matcher.is_error()
        self.bitmask = self.ll_matcher.compute_bitmask()

    def recover(self, tokens: list[int], executor: "LLExecutor") -> None:
        """Handles an error. If another sequence may have caused it, does all again with a lexer of its own.

        Args:
            tokens: All that the sequence has generated.
            executor: As for `consume`.
        """
        grammar = self.grammar
        grammar.has_failed = True
        if grammar.cache:
            grammar.cache.update(grammar)
        if self.ll_matcher.get_error().startswith("lexer error"):
            grammar.ll_matcher = self.ll_matcher.deep_copy()  # Frees the lexer, though requests hold the grammar.
            if grammar.num_matchers > 1:
                self._replay(tokens, executor)
        if self.ll_matcher.is_error():
            reason = _describe_error(self.ll_matcher)
            self.error = InvalidRequestError(f"The structured output constraint failed ({reason}). Simplify it.")

    def _replay(self, tokens: list[int], executor: "LLExecutor") -> None:
        """Repeats each bitmask too, so that the lexer meets its limits exactly where it would for this answer alone."""
        self.grammar = Grammar(self.grammar.lark, self.grammar.vocabulary)
        self.ll_matcher = self.grammar.ll_matcher
        for token in tokens:
            self.consume(token, executor)
            self.compute_bitmask()

    def close(self) -> None:
        """Frees the state of a sequence that has ended, and tells the cache how far the lexer has grown."""
        grammar = self.grammar
        if "ll_matcher" not in vars(self):
            return
        grammar.num_bytes = max(grammar.num_bytes, _estimate_bytes(grammar.lark, self.ll_matcher))
        if grammar.cache:
            grammar.cache.update(grammar)
