"""One answer in the making: when it stops, and how much of it the caller may see."""

import random
import time
from array import array
from bisect import bisect_left
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autodeploy.config.sampling_params import SamplingParams
from autodeploy.core.outputs import CompletionOutput, EngineOutput, FinishReason, TokenLogprobs
from autodeploy.engine.detokenizer import Detokenizer
from autodeploy.engine.request import Request
from autodeploy.engine.scheduler import Sequence
from autodeploy.engine.structured_output.grammar import GrammarMatcher
from autodeploy.ops.sampling import Settings


class SequenceState(Sequence):
    def __init__(self, request: Request, index: int) -> None:
        params = request.params
        prompt = request.prompt
        self.request = request
        self.index = index
        self.keeps_context_logits = params.return_context_logits and index == 0
        self.scores_prompt = params.prompt_logprobs is not None or self.keeps_context_logits
        super().__init__(list(prompt), request.max_length, 0 if self.scores_prompt else len(prompt) - 1, request.salt)
        if request.mm_inputs:
            self.extra_hash_keys = request.mm_inputs.extra_hash_keys()
            self.spans = request.mm_inputs.spans
        if request.pooling:
            self.logits_from = request.pooling.rows_from
            self.spans = [range(len(prompt))] * request.is_bidirectional
        self.wants_logprobs = params.logprobs is not None or params.num_sequences > params.n
        self._random = (
            None if params.is_greedy else random.Random(None if params.seed is None else f"{params.seed} {index}")
        )
        self._uniforms: list[float] = []
        self.is_greedy = params.is_greedy
        self.settings = array("f", _settings(params)).tobytes()
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.cumulative_logprob = 0.0
        self.logprobs: list[TokenLogprobs] = []
        self.next_logprobs: list[TokenLogprobs] = []  # Those of a token that is yet to be observed.
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.context_logits: list[Tensor] = []
        self.generation_logits: list[Tensor] = []
        self.matcher = request.grammar and GrammarMatcher(request.grammar)
        self._detokenizer = request.decoder and Detokenizer(request.decoder, prompt)
        self._text = ""  # Only what was not sent yet.
        self._text_starts: list[int] = []  # Where the text of each token that was not sent yet starts in `_text`.
        self._num_sent = 0
        self._has_begun = False

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt)

    @property
    def generated(self) -> list[int]:
        return self.token_ids[len(self.request.prompt) :]

    def can_start(self, position: int) -> bool:
        return not (self.request.mm_inputs and self.request.mm_inputs.unencoded_tiles(position))

    def uniform(self, ahead: int = 0) -> float:
        """The random number that picks the next token, or one so far after it. It is 0 where the choice is greedy.

        Each position has its own, so a seed gives the same text in any company, and with any drafts.
        """
        if self._random is None:
            return 0.0
        uniforms = self._uniforms
        position = len(self.token_ids) - len(self.request.prompt) + ahead
        while len(uniforms) <= position:
            uniforms.append(self._random.getrandbits(24) / 2**24)
        return uniforms[position]

    def observe(self, token: int) -> None:
        """Follows up the token that the scheduler has just appended."""
        request = self.request
        keep_stop = self.request.params.include_stop_str_in_output
        if self.next_logprobs:
            self.logprobs.append(logprobs := self.next_logprobs.pop())
            self.cumulative_logprob += logprobs[token].logprob
        start = len(self._text)
        self._text_starts.append(start)
        ends = token in request.final_ids
        if self._detokenizer and (keep_stop or not ends):
            self._text += self._detokenizer.add(token)
        if ends:
            if token in request.stop_ids and not keep_stop:
                self._text_starts.pop()
            self.finish("stop", token if token in request.stop_ids else None)
        elif request.stop_words and self.num_generated > (request.params.min_tokens or 0):
            self._look_for_stop_words(start)
        if self.matcher and not self.finish_reason and self.matcher.matcher.is_stopped():
            self.finish("stop")
        if not self.finish_reason and len(self.token_ids) == self.max_length:
            self.finish("length")

    def finish(self, reason: FinishReason, stop_reason: str | int | None = None) -> None:
        self.finish_reason = reason
        self.stop_reason = stop_reason

    def _look_for_stop_words(self, new_from: int) -> None:
        """A stop string counts as text across token borders, and as tokens, since special ones may have no text."""
        matches = []
        for word, tokens in self.request.stop_words.items():
            if (at := self._text.find(word, max(0, new_from - len(word) + 1))) >= 0:
                matches.append((at + len(word), at, bisect_left(self._text_starts, at), word))
            elif (
                self._spells_special(tokens)
                and len(tokens) <= len(self._text_starts)
                and self.token_ids[-len(tokens) :] == tokens
            ):
                matches.append((len(self._text), self._text_starts[-len(tokens)], -len(tokens), word))
        if matches:
            end, start, first_token, word = min(matches)
            if self.request.params.include_stop_str_in_output:
                self._text = self._text[:end]
            else:
                self._text, self._text_starts = self._text[:start], self._text_starts[:first_token]
            self.finish("stop", word)

    def _spells_special(self, tokens: list[int]) -> bool:
        decoder = self.request.decoder
        return bool(decoder and not self.request.params.ignore_eos and decoder.skipped.intersection(tokens))

    def _visible(self) -> tuple[int, int]:
        """How many unsent characters and tokens can no longer turn out to be part of a stop string."""
        characters = len(self._text)
        tokens = len(self._text_starts)
        if self.finish_reason or not self.request.stop_words:
            return characters, tokens
        for word, spelling in self.request.stop_words.items():
            characters = min(characters, len(self._text) - _overlap(self._text, word))
            if self._spells_special(spelling):
                tokens = min(tokens, max(0, len(self._text_starts) - _overlap(self.token_ids, spelling)))
        if tokens < len(self._text_starts):
            characters = min(characters, self._text_starts[tokens])
        return characters, min(tokens, bisect_left(self._text_starts, characters))

    def is_due(self, stream_interval: int) -> bool:
        """Whether a caller who streams is told of the latest token now."""
        count = self.num_generated
        return self.finish_reason is not None or count == 1 or count % stream_interval == 0

    def take_new(self) -> CompletionOutput:
        """What the caller has not seen yet."""
        request = self.request
        params = self.request.params
        if self.finish_reason and self._detokenizer and not isinstance(self.stop_reason, str):
            self._text += self._detokenizer.flush()
        characters, count = self._visible()
        first = len(request.prompt) + self._num_sent
        new = CompletionOutput(self.index, self._text[:characters], self.token_ids[first : first + count])
        new.finish_reason = self.finish_reason
        new.stop_reason = self.stop_reason
        if self.prompt_logprobs:  # A step in flight may still add to this list, so the caller gets another.
            new.prompt_logprobs = self.prompt_logprobs[:]
            self.prompt_logprobs.clear()
        if self.wants_logprobs:
            new.cumulative_logprob = self.cumulative_logprob
            new.logprobs = self.logprobs[:count] if params.logprobs is not None else []
            del self.logprobs[:count]
        self._text, self._text_starts = self._text[characters:], [at - characters for at in self._text_starts[count:]]
        self._num_sent += count
        if self.generation_logits and self.finish_reason:
            new.generation_logits = torch.stack(self.generation_logits)[: self._num_sent]
        if not params.exclude_input_from_output and not self._has_begun:
            new.token_ids = request.prompt + new.token_ids
            if decoder := request.decoder:
                new.text = (
                    decoder.decode([token for token in request.prompt if token not in decoder.skipped]) + new.text
                )
        self._has_begun = True
        new.text = new.text if params.detokenize else ""
        return new


@dataclass
class RequestState:
    """A request that has not ended."""

    request: Request
    sequences: list[SequenceState] = field(default_factory=list)
    num_unfinished: int = 0
    scheduled_time: float | None = None
    first_token_time: float | None = None

    def take_update(self, changed: list[SequenceState]) -> EngineOutput:
        request = self.request
        first = self.sequences[0]
        outputs = [sequence.take_new() for sequence in (changed if request.streaming else self.sequences)]
        update = EngineOutput(
            _best(outputs, request.params.n), not self.num_unfinished, cached_tokens=first.num_cached or 0
        )
        if len(first.context_logits) > 1 and first.num_generated:
            first.context_logits = [torch.cat(first.context_logits)]
        if first.context_logits and first.num_generated:
            update.context_logits = first.context_logits[0]
        return update

    def metrics(self) -> dict[str, float]:
        now = time.monotonic()
        arrival = self.request.arrival_time
        metrics = {"e2e": now - arrival, "request_queue_time": (self.scheduled_time or now) - arrival}
        if self.first_token_time:
            metrics["ttft"] = self.first_token_time - arrival
            if (count := max(sequence.num_generated for sequence in self.sequences)) > 1:
                metrics["tpot"] = (now - self.first_token_time) / (count - 1)
        return metrics


def _settings(params: SamplingParams) -> Settings:
    if params.is_greedy:
        return Settings()
    top_k = min(max(params.top_k or 0, 0), 2**30)
    return Settings(max(params.temperature or 1, 1e-20), top_k, params.top_p or 1, params.min_p or 0)


def _best(outputs: list[CompletionOutput], n: int) -> list[CompletionOutput]:
    if len(outputs) > n:
        outputs = sorted(outputs, key=lambda output: -(output.cumulative_logprob or 0))[:n]
        for index, output in enumerate(outputs):
            output.index = index
    return outputs


def _overlap(items: Items[Any], word: Items[Any]) -> int:
    """The length of the longest end of `items` that starts `word` without completing it."""
    return next((size for size in range(min(len(word) - 1, len(items)), 0, -1) if items[-size:] == word[:size]), 0)
