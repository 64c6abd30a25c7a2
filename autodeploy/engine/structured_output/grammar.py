"""Compiled guides, and one answer's way through one. llguidance is imported when the first guide needs it."""

import re
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from autodeploy.config.guided_decoding import PROMPT_END_TOKENS, GrammarError, GuidedDecodingParams
from autodeploy.errors import InvalidRequestError, describe

if TYPE_CHECKING:
    from llguidance import LLMatcher

_CACHED_GRAMMARS = 64
_MAX_ITEMS_IN_ROW = 10_000  # An object takes about four for each optional property.
_STACK_BYTES_PER_CHARACTER = 4096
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
        if (backend := copy(getattr(tokenizer, "backend_tokenizer", None))) is None:
            raise InvalidRequestError("guided_decoding needs a fast tokenizer, and this LLM has none.")
        added = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens([name := "<|end of grammar|>"])
        self.end: int = backend.token_to_id(name)
        try:
            self.tokens = LLTokenizer(backend.to_str(), max(num_logits, backend.get_vocab_size()), self.end)
        except ValueError as error:
            raise InvalidRequestError(
                f"guided_decoding needs a tokenizer that can spell every byte ({describe(error)})."
            ) from None
        self.markers = {text: number for text, number in added.items() if self.tokens.is_special_token(number)}


@dataclass
class Grammar:
    """Copies of a matcher share its lexer, which learns as it runs. They also share a failure of that lexer."""

    lark: str
    vocabulary: Vocabulary
    matcher: "LLMatcher"
    is_shared: bool = False
    has_failed: bool = False


class GrammarCompiler:
    """Compiles for any thread, and keeps the grammars that were used last."""

    def __init__(self, tokenizer: Any, num_logits: int, is_expected: bool) -> None:
        self._tokenizer = tokenizer
        self._num_logits = num_logits
        self._vocabulary: Vocabulary | None = None
        self._cache: OrderedDict[str, Grammar] = OrderedDict()
        self._lock = threading.Lock()
        if is_expected:
            with suppress(InvalidRequestError):  # Each guided request will be told.
                self._prepare()

    def _prepare(self) -> Vocabulary:
        with self._lock:
            self._vocabulary = self._vocabulary or Vocabulary(self._tokenizer, self._num_logits)
            return self._vocabulary

    def compile(self, guided: GuidedDecodingParams, prompt: list[int]) -> Grammar | None:
        markers = self._prepare().markers
        from autodeploy.engine.structured_output.lark import to_lark  # It needs llguidance, which `_prepare` has found.

        prompt_end = self._tokenizer.backend_tokenizer.decode(prompt[-PROMPT_END_TOKENS:], skip_special_tokens=False)
        try:
            lark = to_lark(guided, markers, prompt_end)
            return None if lark is None else self.compile_lark(lark)
        except RecursionError:
            raise GrammarError("The guide cannot be used: it is nested too deeply.") from None
        except Exception as error:  # pydantic and the converter of GBNF have kinds of their own.
            raise GrammarError(f"The guide cannot be used: {str(error)[:600].rstrip('.')}.") from None

    def compile_lark(self, lark: str) -> Grammar:
        vocabulary = self._prepare()
        with self._lock:
            if (grammar := self._cache.get(lark)) and not grammar.has_failed:
                self._cache.move_to_end(lark)
                grammar.is_shared = True
                return grammar
        grammar = Grammar(lark, vocabulary, _compile(lark, vocabulary))
        if grammar.matcher.is_error():
            raise ValueError(_reason(grammar.matcher))
        with self._lock:
            self._cache[lark] = grammar
            if len(self._cache) > _CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return grammar


def _compile(lark: str, vocabulary: Vocabulary) -> "LLMatcher":
    """llguidance recurses along chains of rules. On an ordinary stack a long chain would end the process."""
    from llguidance import LLMatcher, LLParserLimits

    def work() -> LLMatcher:
        limits = LLParserLimits(max_items_in_row=_MAX_ITEMS_IN_ROW, verbose_errors=False)
        matcher = LLMatcher(vocabulary.tokens, lark, log_level=0, limits=limits)
        matcher.compute_bitmask()  # The first mask is the slowest, and shows some errors.
        return matcher

    lark.encode()  # llguidance would read text with a lone surrogate as some other kind of grammar.
    with ThreadPoolExecutor(1, "autodeploy-grammar") as pool:
        with _stack_size_lock:
            usual = threading.stack_size(min(2**23 + _STACK_BYTES_PER_CHARACTER * len(lark), 2**30))
            try:
                result = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def _reason(matcher: "LLMatcher") -> str:
    """Without the places in the Lark text, which the caller has not written."""
    if matcher.get_error().startswith("NoExtensionBias"):
        return "no answer can go on under it"
    lines = re.sub(r"(?ms)^ *\d+ \| .*|<non-verbose/>|\bat \d+\(\d+\): ", "", matcher.get_error()).splitlines()
    return " ".join(line.strip()[:200] for line in lines if line.strip(" ^"))


class GrammarMatcher:
    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.matcher = grammar.matcher.deep_copy()
        self._is_shared = True

    def recover(self, tokens: list[int]) -> None:
        """After an error. If another request may have caused it, this one consumes `tokens` with a lexer of its own."""
        grammar = self.grammar
        grammar.has_failed = True
        if self._is_shared and grammar.is_shared and self.matcher.get_error().startswith("lexer error"):
            self.matcher = _compile(grammar.lark, grammar.vocabulary)
            self._is_shared = False
            self.matcher.consume_tokens(tokens)
            self.matcher.compute_bitmask()
        if self.matcher.is_error():
            raise InvalidRequestError(f"The guide failed ({_reason(self.matcher)}). Simplify it.")
