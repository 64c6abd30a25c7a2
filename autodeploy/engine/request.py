"""A request as the engine takes it: checked against the loaded model, with every option made concrete."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from autodeploy.config.sampling_params import FEW_LOGPROBS, MAX_LOGPROBS, SamplingParams, as_list
from autodeploy.core.outputs import EngineOutput
from autodeploy.engine.detokenizer import Decoder
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.multimodal.inputs import MultimodalInputs
from autodeploy.engine.structured_output.grammar import Grammar, GrammarCompiler
from autodeploy.errors import InvalidRequestError, PromptTooLongError
from autodeploy.ops.lora import Adapter
from autodeploy.ops.pooling import PoolingState

MAX_SEQUENCES = 1024  # For n and best_of.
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
    stop_words: dict[str, list[int]] = field(default_factory=dict)  # Each stop string, with its tokens.
    bad_words: list[list[int]] = field(default_factory=list)
    bias: Tensor | None = None
    mm_inputs: MultimodalInputs | None = None
    grammar: Grammar | None = None
    adapter: Adapter | None = None
    pooling: PoolingState | None = None  # With it, the request ends with an embedding of its prompt.
    is_bidirectional: bool = False
    arrival_time: float = field(default_factory=time.monotonic)

    @cached_property
    def final_ids(self) -> frozenset[int]:
        """The tokens that end an answer: end-of-sequence tokens and stop tokens."""
        return self.end_ids | self.stop_ids


class RequestBuilder:
    """Checks a caller's arguments, and makes a `Request` of them.

    It runs in the caller's thread, so that a bad request never reaches the engine.

    Args:
        loaded_model: The model, with its limits.
        tokenizer: Its tokenizer, or None.
        eos_token_ids: Its end-of-sequence tokens, besides the tokenizer's.
    """

    def __init__(self, loaded_model: LoadedModel, tokenizer: Any, eos_token_ids: Iterable[int]) -> None:
        config = loaded_model.config
        self.config = config
        self.tokenizer = tokenizer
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

        Raises:
            InvalidRequestError: If the model cannot serve it. The message names the argument.
        """
        if self.pooling:
            raise InvalidRequestError(f"{self.config.model!r} only embeds, and cannot generate. Use embed().")
        self._check_ids("The prompt", prompt, self.vocab_size)
        max_length = self._max_length(len(prompt), params)
        self._check_options(params, cache_salt, streaming)
        self._check_logprobs(params, {"prompt_logprobs": len(prompt), "logprobs": max_length - len(prompt)})

        salt = (cache_salt or "").encode(errors="surrogatepass")
        request = Request(request_id, list(prompt), params, max_length, salt, streaming, send, adapter=adapter)
        if adapter:
            request.salt = _ADAPTER_SALT + adapter.digest + salt
        if self.decoder and (params.detokenize or params.stop):
            request.decoder = self.decoder.for_request(params)
        request.end_ids, request.stop_ids = self._end_and_stop_ids(params)
        request.bad_words = self._bad_words(params)
        request.stop_words = {word: self._encode("stop", word) for word in as_list(params.stop)}
        request.bias = self._bias(params.embedding_bias)
        if multimodal_data:
            request.mm_inputs = self.multimodal.build_inputs(prompt, multimodal_data, salt)
        if params.guided_decoding:
            request.grammar = self.grammars.compile(params.guided_decoding, prompt)
        return request

    def build_embedding(
        self,
        request_id: int,
        prompt: list[int],
        pooling: PoolingState,
        send: Callable[[EngineOutput], None],
        adapter: Adapter | None,
    ) -> Request:
        """Makes a request that embeds its prompt by `pooling`. The other arguments are those of `build`."""
        if not prompt:
            raise InvalidRequestError("The text is empty. It needs at least one token.")
        self._check_ids("The text", prompt, self.vocab_size)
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

    def _end_and_stop_ids(self, params: SamplingParams) -> tuple[frozenset[int], frozenset[int]]:
        end_ids = self.end_ids
        if params.end_id is not None:
            end_ids = frozenset({params.end_id} - {-1})  # -1 means that there is none.
        stop_ids = as_list(params.stop_token_ids)
        self._check_ids("end_id", end_ids, self.num_logits)
        self._check_ids("stop_token_ids", stop_ids, self.num_logits)
        if params.ignore_eos:
            return frozenset(), frozenset()
        return end_ids, frozenset(stop_ids)

    def _bad_words(self, params: SamplingParams) -> list[list[int]]:
        """Returns the runs of tokens that the answer may not contain."""
        bad_ids = as_list(params.bad_token_ids)
        self._check_ids("bad_token_ids", bad_ids, self.num_logits)
        bad_words = []
        for word in as_list(params.bad):
            for spelling in _spellings(word):
                token_ids = self._encode("bad", spelling)
                if token_ids and token_ids[-1] < self.num_logits:
                    bad_words.append(token_ids)
        return bad_words + [[token] for token in bad_ids]

    def _check_options(self, params: SamplingParams, cache_salt: Any, streaming: bool) -> None:
        if not isinstance(cache_salt, str | None):
            raise InvalidRequestError(f"cache_salt must be a string, not {type(cache_salt).__name__}.")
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

    @staticmethod
    def _check_ids(name: str, ids: Iterable[int], limit: int) -> None:
        for token in ids:
            if not 0 <= token < limit:
                raise InvalidRequestError(
                    f"{name} has the token id {token}, outside the vocabulary (0 to {limit - 1})."
                )

    def _encode(self, name: str, text: str) -> list[int]:
        if self.tokenizer is None:
            raise InvalidRequestError(f"{name} needs a tokenizer. Use {name}_token_ids instead.")
        try:
            return self.tokenizer.encode(text.encode().decode(), add_special_tokens=False)
        except UnicodeEncodeError:
            raise InvalidRequestError(f"{name} has a lone surrogate in {text!r}.") from None

    def _bias(self, values: Any) -> Tensor | None:
        if values is None:
            return None
        try:
            bias = torch.as_tensor(values, dtype=torch.float32, device="cpu").detach().clone()
            if bias.shape == (self.num_logits,) and (bias < torch.inf).all():
                return bias
        except (TypeError, ValueError, RuntimeError):
            pass
        raise InvalidRequestError(
            f"embedding_bias must hold {self.num_logits} numbers, one per token, none NaN or +inf."
        )


def _max_embedding_tokens(loaded_model: LoadedModel) -> int:
    """Returns the length of the longest text that can be embedded."""
    config = loaded_model.config
    cache_tokens = loaded_model.num_blocks * config.cache.block_size
    limit = min(config.max_seq_len, config.max_input_len, cache_tokens - 1)
    if not config.enable_chunked_prefill:
        limit = min(limit, config.max_num_tokens)
    return limit


def _spellings(word: str) -> set[str]:
    """Returns a word with and without a leading space. In running text it mostly has one, and so other tokens."""
    if not word.strip():
        return {word}
    bare = word.lstrip(" ")
    return {word, bare, " " + bare}
