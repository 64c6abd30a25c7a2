"""A request as the engine takes it: checked against the loaded model, with every option made concrete."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from autodeploy.config.sampling_params import FEW_LOGPROBS, MAX_LOGPROBS, SamplingParams
from autodeploy.core.outputs import EngineOutput
from autodeploy.core.report import size_text
from autodeploy.engine.bad_words import BadWords
from autodeploy.engine.detokenizer import Decoder
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.multimodal.inputs import MultimodalInputs
from autodeploy.engine.ngrams import NGrams
from autodeploy.engine.sampling_defaults import SamplingDefaults
from autodeploy.engine.stop_strings import StopStrings
from autodeploy.engine.structured_output.grammar import Grammar, GrammarCompiler
from autodeploy.engine.token_rules import TokenRules, TokenRulesCache, check_ids
from autodeploy.errors import InvalidRequestError, PromptTooLongError
from autodeploy.utils.resources import available_memory

if TYPE_CHECKING:
    from torch import Tensor

    from autodeploy.ops.lora import Adapter
    from autodeploy.ops.pooling import PoolingState

MAX_SEQUENCES = 1024  # For n and best_of.
MAX_SALT_LENGTH = 4096
_FEW_LOGITS_BYTES = 256 * 2**20  # Up to this, a request for logits is not compared with the free memory.
# These start the salt of a request with an adapter, and of an embedding. No UTF-8 text starts with either byte.
_ADAPTER_SALT = b"\xff"
_EMBEDDING_SALT = b"\xfe"


@dataclass(eq=False)
class Request:
    """One prompt to complete or to embed. `RequestBuilder` makes it."""

    id: int
    prompt: list[int]
    params: SamplingParams
    max_length: int  # Of the prompt and the answer together.
    salt: bytes  # Only requests with the same salt share cached blocks.
    streaming: bool
    send: Callable[[EngineOutput], None]  # Takes its outputs, on the engine's thread.
    decoder: Decoder | None = None  # None where no text is needed.
    end_ids: frozenset[int] = frozenset()  # End-of-sequence tokens.
    stop_ids: frozenset[int] = frozenset()
    stop_words: StopStrings | None = None
    bad_words: BadWords | None = None
    bias: Tensor | None = None
    mm_inputs: MultimodalInputs | None = None
    grammar: Grammar | None = None
    adapter: Adapter | None = None
    pooling: PoolingState | None = None  # With it, the request ends with an embedding of its prompt.
    is_bidirectional: bool = False
    token_types: list[int] | None = None  # Of a pair of texts, for a bidirectional model.
    arrival_time: float = field(default_factory=time.monotonic)

    @cached_property
    def final_ids(self) -> frozenset[int]:
        """The tokens that end an answer: end-of-sequence tokens and stop tokens."""
        return self.end_ids | self.stop_ids

    @cached_property
    def needs_tensors(self) -> bool:
        """Whether more is done with its logits than to sample from them as they are."""
        params = self.params
        is_scored = params.logprobs is not None or params.prompt_logprobs is not None or params.num_sequences > params.n
        is_returned = params.return_context_logits or params.return_generation_logits
        is_banned = params.min_tokens or params.no_repeat_ngram_size or self.bad_words or self.grammar
        is_edited = params.logits_processor or self.bias is not None or self.has_penalties
        return bool(is_scored or is_returned or is_banned or is_edited)

    @property
    def has_penalties(self) -> bool:
        params = self.params
        return bool(params.repetition_penalty not in (None, 1) or params.presence_penalty or params.frequency_penalty)

    @cached_property
    def prompt_ngrams(self) -> NGrams:
        """The prompt's n-grams of `no_repeat_ngram_size`, which all answers share."""
        assert self.params.no_repeat_ngram_size
        ngrams = NGrams(self.params.no_repeat_ngram_size)
        ngrams.add(self.prompt, 0)
        return ngrams

    @cached_property
    def prompt_text(self) -> str:
        """The prompt as it is put before each answer, unless `exclude_input_from_output` is set."""
        if self.decoder is None:
            return ""
        return self.decoder.decode([token for token in self.prompt if token not in self.decoder.skipped])


class RequestBuilder:
    """Checks a caller's arguments, and makes a `Request` of them.

    It runs in the caller's thread, so that a bad request never reaches the engine.

    Args:
        loaded_model: The model, with its limits.
        tokenizer: Its tokenizer, or None.
        eos_token_ids: Its end-of-sequence tokens, besides the tokenizer's.
        defaults: What requests take for the sampling fields that they leave unset.
    """

    def __init__(
        self,
        loaded_model: LoadedModel,
        tokenizer: Any,
        eos_token_ids: Iterable[int],
        defaults: SamplingDefaults | None = None,
    ) -> None:
        config = loaded_model.config
        self.config = config
        self.tokenizer = tokenizer
        self.defaults = defaults or SamplingDefaults()
        self.vocab_size = loaded_model.vocab_size
        self.num_logits = loaded_model.num_logits
        self.multimodal = loaded_model.multimodal
        self.is_bidirectional = loaded_model.is_two_way
        self.pooling = loaded_model.pooling
        self.hidden_size = loaded_model.hidden_size
        self.max_embedding_tokens = _max_embedding_tokens(loaded_model)
        ids = {*eos_token_ids, getattr(tokenizer, "eos_token_id", None)}
        self.end_ids = frozenset(token for token in ids if token is not None and 0 <= token < self.num_logits)
        self.decoder = None if tokenizer is None else Decoder.from_tokenizer(tokenizer)
        special_ids = self.decoder.skipped if self.decoder else frozenset()
        self.rules = TokenRulesCache(tokenizer, self.num_logits, self.end_ids, special_ids)
        self.grammars = GrammarCompiler(tokenizer, self.num_logits, is_expected=bool(config.guided_decoding_backend))

    def build(
        self,
        request_id: int,
        prompt: list[int],
        params: SamplingParams,
        cache_salt: str | None,
        streaming: bool,
        send: Callable[[EngineOutput], None],
        multimodal_data: dict[str, Tensor] | None = None,
        adapter: Adapter | None = None,
        rules: TokenRules | None = None,
    ) -> Request:
        """Makes a request that generates.

        Args:
            request_id: An id that no open request has.
            prompt: The prompt's tokens.
            params: How to sample, and when to stop.
            cache_salt: Keeps the request's cached blocks apart from those with another salt.
            streaming: Whether the caller gets outputs before the end.
            send: Takes the outputs.
            multimodal_data: The tensors that the model's processor made of the prompt's images.
            adapter: The LoRA adapter to use.
            rules: What `self.rules` gives for `params`, if the caller has that already.

        Raises:
            InvalidRequestError: If the model cannot serve it. The message names the argument.
        """
        if self.pooling and self.pooling.head:
            raise InvalidRequestError(f"{self.config.model!r} cannot generate. Use classify(), score() or rerank().")
        if self.pooling:
            raise InvalidRequestError(f"{self.config.model!r} only embeds, and cannot generate. Use embed().")
        check_ids("The prompt", prompt, self.vocab_size)
        max_length = self._max_length(len(prompt), params)
        self._check_options(params, cache_salt, streaming)
        self._check_logprobs(params, {"prompt_logprobs": len(prompt), "logprobs": max_length - len(prompt)})
        self._check_logits(params, len(prompt))
        rules = rules or self.rules.get(params)

        salt = (cache_salt or "").encode(errors="surrogatepass")
        request = Request(request_id, list(prompt), params, max_length, salt, streaming, send, adapter=adapter)
        if adapter:
            request.salt = _ADAPTER_SALT + adapter.digest + salt
        if self.decoder and (params.detokenize or params.stop):
            request.decoder = self.decoder.for_request(params)
        request.end_ids = rules.end_ids
        request.stop_ids = rules.stop_ids
        request.final_ids = rules.final_ids
        request.stop_words = rules.stop_words
        request.bad_words = rules.bad_words
        request.bias = rules.bias
        if multimodal_data:
            request.mm_inputs = self.multimodal.build_inputs(prompt, multimodal_data, salt)
        if params.guided_decoding:
            request.grammar = self.grammars.compile(params.guided_decoding, prompt)
        if request.needs_tensors:
            importlib.import_module("torch")  # After a start from a snapshot, the engine's thread must not wait for it.
        return request

    def build_embedding(
        self,
        request_id: int,
        prompt: list[int],
        pooling: PoolingState,
        send: Callable[[EngineOutput], None],
        adapter: Adapter | None,
        token_types: list[int] | None = None,
    ) -> Request:
        """Makes a request that pools its prompt's rows by `pooling`. The other arguments are those of `Request`."""
        if not prompt:
            raise InvalidRequestError("The text is empty. It needs at least one token.")
        check_ids("The text", prompt, self.vocab_size)
        # Embeddings run in a pass of their own, so they must not find blocks that the other pass has yet to fill.
        salt = _EMBEDDING_SALT
        if adapter:
            salt += adapter.digest
        return Request(
            id=request_id,
            prompt=prompt,
            params=SamplingParams(),
            max_length=len(prompt) + 1,
            salt=salt,
            streaming=False,
            send=send,
            adapter=adapter,
            pooling=pooling,
            is_bidirectional=self.is_bidirectional,
            token_types=token_types,
        )

    def _max_length(self, prompt_length: int, params: SamplingParams) -> int:
        """Checks the prompt's length, and returns the most tokens that it and its answer may have together."""
        config = self.config
        if not prompt_length:
            raise InvalidRequestError("The prompt is empty. It needs at least one token.")
        limits = {
            f"max_seq_len={config.max_seq_len}": config.max_seq_len - (params.min_tokens or 1),
            f"max_input_len={config.max_input_len}": config.max_input_len,
        }
        if not config.enable_chunked_prefill:
            limits[f"max_num_tokens={config.max_num_tokens} without chunked prefill"] = config.max_num_tokens
        for name, limit in limits.items():
            if prompt_length > limit:
                raise PromptTooLongError(
                    f"The prompt has {prompt_length} tokens, and {name} leaves room for {max(limit, 0)}."
                    " Shorten it, set truncate_prompt_tokens, or raise that limit."
                )
        return min(config.max_seq_len, prompt_length + (params.max_tokens or config.max_seq_len))

    def _check_options(self, params: SamplingParams, cache_salt: Any, streaming: bool) -> None:
        if not isinstance(cache_salt, str | None):
            raise InvalidRequestError(f"cache_salt must be a string, not {type(cache_salt).__name__}.")
        if cache_salt and len(cache_salt) > MAX_SALT_LENGTH:
            raise InvalidRequestError(f"cache_salt may have at most {MAX_SALT_LENGTH:,} characters.")
        if params.priority and self.config.scheduling_policy != "priority":
            raise InvalidRequestError('SamplingParams.priority needs an LLM with scheduling_policy="priority".')
        if streaming and params.num_sequences > params.n:
            raise InvalidRequestError(
                "best_of above n cannot stream, because the best answers are known only at the end."
            )
        if params.num_sequences > MAX_SEQUENCES:
            raise InvalidRequestError(f"n and best_of may be at most {MAX_SEQUENCES}. Send several requests.")

    def _check_logprobs(self, params: SamplingParams, lengths: dict[str, int]) -> None:
        for name, length in lengths.items():
            top = getattr(params, name) or 0
            if top > self.num_logits:
                raise InvalidRequestError(f"{name} asks for more than the vocabulary's {self.num_logits} tokens.")
            if top > FEW_LOGPROBS and top * length * params.num_sequences > MAX_LOGPROBS:
                raise InvalidRequestError(
                    f"{name}={top} for {length} tokens could give over {MAX_LOGPROBS:,} entries. Ask for fewer, or for"
                    " tensors with return_context_logits or return_generation_logits."
                )

    def _check_logits(self, params: SamplingParams, prompt_length: int) -> None:
        """Refuses a request whose logits are sure to take more memory than there is."""
        num_rows = 0
        if params.return_context_logits:
            num_rows += prompt_length
        if params.return_generation_logits:
            num_rows += params.num_sequences * (params.min_tokens or 1)
        num_bytes = 4 * self.num_logits * num_rows
        if num_bytes > _FEW_LOGITS_BYTES and num_bytes > available_memory():
            raise InvalidRequestError(
                f"The logits of {num_rows} tokens take {size_text(num_bytes)}, which is more memory than is free."
                " In place of return_context_logits and return_generation_logits, use prompt_logprobs and logprobs."
            )


def _max_embedding_tokens(loaded_model: LoadedModel) -> int:
    """Returns the length of the longest text that can be embedded."""
    config = loaded_model.config
    cache_tokens = loaded_model.num_blocks * config.cache.block_size
    limit = min(config.max_seq_len, config.max_input_len, cache_tokens - 1)
    if not config.enable_chunked_prefill:
        limit = min(limit, config.max_num_tokens)
    return limit
