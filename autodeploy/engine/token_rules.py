"""Checks and tokenizes the lists of a `SamplingParams`, once for all the requests that have the same ones."""

from __future__ import annotations

import threading
from array import array
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import numpy
from cachetools import LRUCache

from autodeploy.config.sampling_params import SamplingParams, as_list
from autodeploy.engine.bad_words import BadWords
from autodeploy.engine.stop_strings import StopStrings
from autodeploy.errors import InvalidRequestError
from autodeploy.utils.lazy_torch import torch

if TYPE_CHECKING:
    from torch import Tensor

CACHE_BYTES = 64 * 2**20  # Open requests keep their own rules besides.
# Generous estimates of what the cache holds for each.
_BYTES_PER_ENTRY = 2048
_BYTES_PER_TEXT = 1024
_BYTES_PER_CHARACTER = 128
_BYTES_PER_TOKEN_ID = 128


@dataclass(frozen=True)
class TokenRules:
    """Which tokens end an answer, are banned or are biased. Requests share it, so nothing in it may be changed."""

    end_ids: frozenset[int]
    stop_ids: frozenset[int]
    final_ids: frozenset[int]
    stop_words: StopStrings | None
    bad_words: BadWords | None
    bias: Tensor | None = None


class _Key(NamedTuple):
    """The fields of `SamplingParams` that the rules are made from, except for the bias."""

    end_id: int | None
    ignore_eos: bool
    stop: tuple[str, ...]
    bad: tuple[str, ...]
    stop_token_ids: tuple[int, ...]
    bad_token_ids: tuple[int, ...]

    def estimate_bytes(self) -> int:
        texts = self.stop + self.bad
        text_bytes = _BYTES_PER_TEXT * len(texts) + _BYTES_PER_CHARACTER * sum(map(len, texts))
        id_bytes = _BYTES_PER_TOKEN_ID * (len(self.stop_token_ids) + len(self.bad_token_ids))
        return _BYTES_PER_ENTRY + text_bytes + id_bytes


class _Entry(NamedTuple):
    rules: TokenRules
    num_bytes: int


class TokenRulesCache:
    """Makes the `TokenRules` of requests, and keeps the latest. Any thread may call it.

    Args:
        tokenizer: The model's tokenizer, or None.
        num_logits: The model's number of logits.
        end_ids: Its end-of-sequence tokens.
        special_ids: The tokens that `skip_special_tokens` leaves out of the text.
    """

    def __init__(self, tokenizer: Any, num_logits: int, end_ids: frozenset[int], special_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._num_logits = num_logits
        self._end_ids = end_ids
        self._special_ids = special_ids
        self._cache: LRUCache[_Key, _Entry] = LRUCache(CACHE_BYTES, getsizeof=lambda entry: entry.num_bytes)
        # A bias is as large as the vocabulary and quick to make, so it is kept only while some request has it.
        self._biases: WeakValueDictionary[bytes, Tensor] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get(self, params: SamplingParams) -> TokenRules:
        """Returns the rules that these params ask for.

        Raises:
            InvalidRequestError: If a list does not fit the model. The message names the field.
        """
        rules = self._without_bias(params)
        if params.embedding_bias is None:
            return rules
        data = self._bias_bytes(params.embedding_bias)
        with self._lock:
            bias = self._biases.get(data)
            if bias is None:
                bias = torch.from_numpy(numpy.frombuffer(data, numpy.float32).copy())
                self._biases[data] = bias
        return replace(rules, bias=bias)

    def _without_bias(self, params: SamplingParams) -> TokenRules:
        key = _Key(
            end_id=params.end_id,
            ignore_eos=bool(params.ignore_eos),
            stop=tuple(as_list(params.stop)),
            bad=tuple(as_list(params.bad)),
            stop_token_ids=tuple(as_list(params.stop_token_ids)),
            bad_token_ids=tuple(as_list(params.bad_token_ids)),
        )
        with self._lock:
            entry = self._cache.get(key)
        if entry:
            return entry.rules
        entry = _Entry(self._make_rules(key), key.estimate_bytes())
        if entry.num_bytes <= CACHE_BYTES:
            with self._lock:
                self._cache[key] = entry
        return entry.rules

    def _make_rules(self, key: _Key) -> TokenRules:
        end_ids = self._end_ids
        if key.end_id is not None:
            end_ids = frozenset({key.end_id} - {-1})  # -1 means that there is none.
        stop_ids = frozenset(key.stop_token_ids)
        check_ids("end_id", end_ids, self._num_logits)
        check_ids("stop_token_ids", stop_ids, self._num_logits)
        if key.ignore_eos:
            end_ids = frozenset()
            stop_ids = frozenset()
        return TokenRules(end_ids, stop_ids, end_ids | stop_ids, self._stop_words(key), self._bad_words(key))

    def _stop_words(self, key: _Key) -> StopStrings | None:
        if not key.stop:
            return None
        encoded = {text: self._encode("stop", text) for text in key.stop}
        with_special = {text: ids for text, ids in encoded.items() if not self._special_ids.isdisjoint(ids)}
        return StopStrings(list(encoded), with_special)

    def _bad_words(self, key: _Key) -> BadWords | None:
        check_ids("bad_token_ids", key.bad_token_ids, self._num_logits)
        banned = set(key.bad_token_ids)
        runs = []
        for word in key.bad:
            for spelling in _spellings(word):
                token_ids = self._encode("bad", spelling)
                if not token_ids or token_ids[-1] >= self._num_logits:
                    continue
                if len(token_ids) == 1:
                    banned.update(token_ids)
                else:
                    runs.append(token_ids)
        if not (banned or runs):
            return None
        return BadWords(array("i", banned), runs)

    def _encode(self, name: str, text: str) -> list[int]:
        if self._tokenizer is None:
            raise InvalidRequestError(f"{name} needs a tokenizer. Use {name}_token_ids instead.")
        try:
            return self._tokenizer.encode(text.encode().decode(), add_special_tokens=False)
        except UnicodeEncodeError:
            raise InvalidRequestError(f"{name} has a lone surrogate in {text!r}.") from None

    def _bias_bytes(self, values: Any) -> bytes:
        try:
            if len(values) == self._num_logits:
                if isinstance(values, torch.Tensor):
                    values = values.detach().float().cpu().numpy()
                bias = numpy.asarray(values, numpy.float32)
                if bias.ndim == 1 and (bias < numpy.inf).all():
                    return bias.tobytes()
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
        raise InvalidRequestError(
            f"embedding_bias must hold {self._num_logits} numbers, one per token, none NaN or +inf."
        )


def check_ids(name: str, ids: Collection[int], limit: int) -> None:
    """Raises an `InvalidRequestError` that starts with `name`, unless all ids are from 0 to below `limit`."""
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < limit:
            raise InvalidRequestError(f"{name} has the token id {token}, outside the vocabulary (0 to {limit - 1}).")


def _spellings(word: str) -> set[str]:
    """Returns a word with and without a leading space. In running text it mostly has one, and so other tokens."""
    if not word.strip():
        return {word}
    bare = word.lstrip(" ")
    return {word, bare, " " + bare}
