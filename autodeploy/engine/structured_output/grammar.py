"""Compiled grammars, and the matcher that follows one answer through one. llguidance is imported on first use."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cachetools import LRUCache

from autodeploy.config.guided_decoding import PROMPT_END_TOKENS, GrammarError, GuidedDecodingParams
from autodeploy.errors import InvalidRequestError, describe

if TYPE_CHECKING:
    from llguidance import LLMatcher

_CACHED_GRAMMARS = 64
_MAX_ITEMS_IN_ROW = 10_000  # An object takes about four for each optional property.
_STACK_BYTES_PER_CHARACTER = 4096
_END_TOKEN = "<|end of grammar|>"
_stack_size_lock = threading.Lock()


class Vocabulary:
    """The tokens as llguidance sees them. Making this holds the GIL, unlike all that is done with it.

    llguidance's end token is one that the model lacks. Its bit in a mask says that the answer is complete, and each
    request can then have end tokens of its own.
    """

    def __init__(self, tokenizer: Any, num_logits: int) -> None:
        try:
            from llguidance import LLTokenizer
        except ImportError as error:
            raise InvalidRequestError(
                f"guided_decoding needs llguidance ({describe(error)}). Run `pip install llguidance`."
            ) from None
        backend = copy(getattr(tokenizer, "backend_tokenizer", None))
        if backend is None:
            raise InvalidRequestError("guided_decoding needs a fast tokenizer, and this LLM has none.")
        added_tokens = {token.content: token_id for token_id, token in backend.get_added_tokens_decoder().items()}
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens([_END_TOKEN])
        self.end_id: int = backend.token_to_id(_END_TOKEN)
        vocab_size = max(num_logits, backend.get_vocab_size())
        try:
            self.ll_tokenizer = LLTokenizer(backend.to_str(), vocab_size, self.end_id)
        except ValueError as error:
            raise InvalidRequestError(
                f"guided_decoding needs a tokenizer that can spell every byte ({describe(error)})."
            ) from None
        # No text matches these, so a grammar must name them by id.
        self.special_tokens = {
            text: token_id for text, token_id in added_tokens.items() if self.ll_tokenizer.is_special_token(token_id)
        }


@dataclass
class Grammar:
    """A compiled grammar, from whose initial matcher each sequence copies its own.

    The copies share its lexer, which learns as it runs. They also share a failure of that lexer.
    """

    lark: str
    vocabulary: Vocabulary
    ll_matcher: "LLMatcher"
    is_shared: bool = False  # Whether several requests have used it.
    has_failed: bool = False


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
        self._cache: LRUCache[str, Grammar] = LRUCache(_CACHED_GRAMMARS)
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
        special_tokens = self._get_vocabulary().special_tokens
        # It needs llguidance, which the vocabulary has found.
        from autodeploy.engine.structured_output.lark import to_lark

        prompt_end = self._tokenizer.backend_tokenizer.decode(prompt[-PROMPT_END_TOKENS:], skip_special_tokens=False)
        try:
            lark = to_lark(params, special_tokens, prompt_end)
            if lark is None:
                return None
            return self.compile_lark(lark)
        except RecursionError:
            reason = "it is nested too deeply"
        except Exception as error:  # pydantic and the converter of GBNF have exception types of their own.
            reason = str(error)[:600].rstrip(".")
        raise GrammarError(f"The structured output constraint cannot be used: {reason}.")

    def compile_lark(self, lark: str) -> Grammar:
        """Compiles a grammar in llguidance's dialect of Lark, or takes it from the cache.

        Raises:
            ValueError: If llguidance rejects it.
        """
        vocabulary = self._get_vocabulary()
        with self._lock:
            cached = self._cache.get(lark)
            if cached and not cached.has_failed:
                cached.is_shared = True
                return cached
        grammar = Grammar(lark, vocabulary, _compile(lark, vocabulary))
        if grammar.ll_matcher.is_error():
            raise ValueError(_describe_error(grammar.ll_matcher))
        with self._lock:
            self._cache[lark] = grammar
        return grammar


def _compile(lark: str, vocabulary: Vocabulary) -> "LLMatcher":
    """Makes a matcher, on a thread with a large stack.

    llguidance recurses along chains of rules. On an ordinary stack a long chain would end the process.
    """
    from llguidance import LLMatcher, LLParserLimits

    def make_matcher() -> LLMatcher:
        limits = LLParserLimits(max_items_in_row=_MAX_ITEMS_IN_ROW, verbose_errors=False)
        matcher = LLMatcher(vocabulary.ll_tokenizer, lark, log_level=0, limits=limits)
        matcher.compute_bitmask()  # The first mask is the slowest, and shows some errors.
        return matcher

    lark.encode()  # Raises for a lone surrogate, with which llguidance would read some other kind of grammar.
    stack_size = min(2**23 + _STACK_BYTES_PER_CHARACTER * len(lark), 2**30)
    with ThreadPoolExecutor(1, "autodeploy-grammar") as pool:
        with _stack_size_lock:
            usual_stack_size = threading.stack_size(stack_size)
            try:
                future = pool.submit(make_matcher)
            finally:
                threading.stack_size(usual_stack_size)
        return future.result()


def _describe_error(matcher: "LLMatcher") -> str:
    """Returns a matcher's error, without its references to the Lark text, which the caller has not written."""
    message = matcher.get_error()
    if message.startswith("NoExtensionBias"):
        return "no answer can go on under it"
    lines = re.sub(r"(?ms)^ *\d+ \| .*|<non-verbose/>|\bat \d+\(\d+\): ", "", message).splitlines()
    return " ".join(line.strip()[:200] for line in lines if line.strip(" ^"))


class GrammarMatcher:
    """The state of one sequence in its grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.ll_matcher = grammar.ll_matcher.deep_copy()
        self._shares_lexer = True

    def recover(self, tokens: list[int]) -> None:
        """Tries to go on after an error. If another request may have caused it, starts over with a lexer of its own.

        Args:
            tokens: All that the sequence has generated.

        Raises:
            InvalidRequestError: If the error is this request's own.
        """
        grammar = self.grammar
        grammar.has_failed = True
        if self._shares_lexer and grammar.is_shared and self.ll_matcher.get_error().startswith("lexer error"):
            self.ll_matcher = _compile(grammar.lark, grammar.vocabulary)
            self._shares_lexer = False
            self.ll_matcher.consume_tokens(tokens)
            self.ll_matcher.compute_bitmask()
        if self.ll_matcher.is_error():
            reason = _describe_error(self.ll_matcher)
            raise InvalidRequestError(f"The structured output constraint failed ({reason}). Simplify it.")
