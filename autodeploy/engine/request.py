"""A request as the engine takes it: checked against the deployment, with every option made concrete."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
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
from autodeploy.errors import InvalidRequestError
from autodeploy.ops.lora import Adapter
from autodeploy.ops.pooling import PoolingState

MAX_SEQUENCES = 1024  # For n and best_of.


@dataclass(eq=False)
class Request:
    id: int
    prompt: list[int]
    params: SamplingParams
    max_length: int
    salt: bytes
    streaming: bool
    send: Callable[[EngineOutput], None]
    decoder: Decoder | None = None  # None where no text is needed.
    end_ids: frozenset[int] = frozenset()
    stop_ids: frozenset[int] = frozenset()
    stop_words: dict[str, list[int]] = field(default_factory=dict)  # Each with the tokens that spell it.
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
    """Runs in the caller's thread, so that a bad request never reaches the engine."""

    def __init__(self, loaded_model: LoadedModel, tokenizer: Any, eos_token_ids: Iterable[int]) -> None:
        self.config = loaded_model.config
        self.tokenizer = tokenizer
        self.vocab_size = loaded_model.vocab_size
        self.num_logits = loaded_model.num_logits
        self.lay_out = loaded_model.multimodal.build_inputs
        self.is_two_way = loaded_model.is_two_way
        self.pooling = loaded_model.pooling
        self.hidden_size = loaded_model.hidden_size
        capacity = loaded_model.num_blocks * self.config.cache.block_size
        whole = self.config.max_num_tokens if not self.config.enable_chunked_prefill else None
        self.longest_embedded = min(
            filter(None, (self.config.max_seq_len, self.config.max_input_len, whole, capacity - 1))
        )
        ids = {*eos_token_ids, getattr(tokenizer, "eos_token_id", None)}
        self.end_ids = frozenset(token for token in ids if token is not None and 0 <= token < self.num_logits)
        self.decoder = None if tokenizer is None else Decoder.from_tokenizer(tokenizer)
        self.grammars = GrammarCompiler(
            tokenizer, self.num_logits, is_expected=bool(self.config.guided_decoding_backend)
        )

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
        if self.pooling:
            raise InvalidRequestError(f"{self.config.model!r} only embeds, and cannot generate. Use embed().")
        self._check_ids("The prompt", prompt, self.vocab_size)
        max_length = self._max_length(len(prompt), params)
        self._check_options(params, cache_salt, streaming)
        self._check_logprobs(params, {"prompt_logprobs": len(prompt), "logprobs": max_length - len(prompt)})
        end_ids = self.end_ids if params.end_id is None else frozenset({params.end_id} - {-1})
        stop_ids = as_list(params.stop_token_ids)
        bad_ids = as_list(params.bad_token_ids)
        for name, ids in (("end_id", end_ids), ("stop_token_ids", stop_ids), ("bad_token_ids", bad_ids)):
            self._check_ids(name, ids, self.num_logits)
        bad_words = [self._encode("bad", form) for word in as_list(params.bad) for form in _spellings(word)]
        needs_text = self.decoder is not None and (params.detokenize or params.stop)
        salt = (cache_salt or "").encode(errors="surrogatepass")
        return Request(
            adapter=adapter,
            id=request_id,
            prompt=list(prompt),
            params=params,
            max_length=max_length,
            salt=b"\xff" + adapter.digest + salt if adapter else salt,  # No text starts with that byte.
            streaming=streaming,
            send=send,
            decoder=self.decoder.for_request(params) if self.decoder and needs_text else None,
            end_ids=frozenset() if params.ignore_eos else end_ids,
            stop_ids=frozenset(() if params.ignore_eos else stop_ids),
            stop_words={word: self._encode("stop", word) for word in as_list(params.stop)},
            bad_words=[word for word in bad_words if word and word[-1] < self.num_logits] + [[t] for t in bad_ids],
            bias=self._bias(params.embedding_bias),
            mm_inputs=self.lay_out(prompt, multimodal_data, salt) if multimodal_data else None,
            grammar=self.grammars.compile(params.guided_decoding, prompt) if params.guided_decoding else None,
        )

    def build_embedding(
        self,
        request_id: int,
        prompt: list[int],
        pool: PoolingState,
        send: Callable[[EngineOutput], None],
        adapter: Adapter | None,
    ) -> Request:
        if not prompt:
            raise InvalidRequestError("The text is empty. It needs at least one token.")
        self._check_ids("The text", prompt, self.vocab_size)
        # Embeddings run in a pass of their own, so they must not find blocks that the other pass has yet to fill.
        salt = b"\xfe" + (adapter.digest if adapter else b"")
        request = Request(request_id, prompt, SamplingParams(), len(prompt) + 1, salt, False, send)
        return replace(request, adapter=adapter, pooling=pool, is_bidirectional=self.is_two_way)

    def _max_length(self, length: int, params: SamplingParams) -> int:
        config = self.config
        if not length:
            raise InvalidRequestError("The prompt is empty. It needs at least one token.")
        limits = {
            f"max_seq_len={config.max_seq_len}": config.max_seq_len - (params.min_tokens or 1),
            f"max_input_len={config.max_input_len}": config.max_input_len,
            f"max_num_tokens={config.max_num_tokens} without chunked prefill": length
            if config.enable_chunked_prefill
            else config.max_num_tokens,
        }
        for name, limit in limits.items():
            if length > limit:
                raise InvalidRequestError(
                    f"The prompt has {length} tokens, and {name} leaves room for {max(limit, 0)}."
                    " Shorten it, set truncate_prompt_tokens, or raise that limit."
                )
        return min(config.max_seq_len, length + (params.max_tokens or config.max_seq_len))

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
        if (wrong := next((token for token in ids if not 0 <= token < limit), None)) is not None:
            raise InvalidRequestError(f"{name} has the token id {wrong}, outside the vocabulary (0 to {limit - 1}).")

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


def _spellings(word: str) -> set[str]:
    """In running text a word mostly follows a space, and is then spelt with other tokens."""
    bare = word.lstrip(" ")
    return {word, bare, " " + bare} if word.strip() else {word}
