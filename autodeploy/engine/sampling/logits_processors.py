"""What requests do to their logits before a token is sampled. Each kind of edit takes all of a step's rows at once."""

from __future__ import annotations

from array import array
from typing import TYPE_CHECKING

import numpy

from autodeploy.backends.program import Program
from autodeploy.config.sampling_params import as_list
from autodeploy.engine.ngrams import NGrams
from autodeploy.engine.sampling.penalties import Penalties
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.errors import as_request_error
from autodeploy.utils.lazy_torch import torch

if TYPE_CHECKING:
    from torch import Tensor

# The sequences that have failed in a step, each with its error.
Failures = dict[SequenceState, Exception]


class LogitsProcessors:
    """Applies the callers' own processors, the logit bias, the penalties and the bans, in that order.

    It follows the tokens as they come, so a step costs the host the same however long the texts are. It is false
    while no sequence uses any of them.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._with_custom_processors: set[SequenceState] = set()
        self._biases: dict[SequenceState, Tensor] = {}
        self._penalties = Penalties(program)
        self._bans: dict[SequenceState, _BannedTokens] = {}

    def __bool__(self) -> bool:
        return bool(self._with_custom_processors or self._biases or self._penalties.token_counts or self._bans)

    def add(self, sequence: SequenceState) -> None:
        request = sequence.request
        params = request.params
        if params.logits_processor:
            self._with_custom_processors.add(sequence)
        if request.bias is not None:
            self._biases[sequence] = self._program.upload(request.bias)
        if request.has_penalties:
            self._penalties.add(sequence)
        if params.min_tokens or params.no_repeat_ngram_size or request.bad_words:
            self._bans[sequence] = _BannedTokens(sequence)

    def remove(self, sequence: SequenceState) -> None:
        self._with_custom_processors.discard(sequence)
        self._biases.pop(sequence, None)
        self._penalties.remove(sequence)
        self._bans.pop(sequence, None)

    def __call__(self, logits: Tensor, sequences: list[SequenceState]) -> Failures:
        """Edits one row for each sequence in place, and returns the sequences whose own processor has failed."""
        failures: Failures = {}
        if self._with_custom_processors:
            failures = self._apply_custom_processors(logits, sequences)
        if self._biases:
            self._apply_biases(logits, sequences)
        if self._penalties.token_counts:
            self._penalties.apply(logits, sequences)
        if self._bans:
            self._apply_bans(logits, sequences)
        return failures

    def _apply_custom_processors(self, logits: Tensor, sequences: list[SequenceState]) -> Failures:
        failures: Failures = {}
        for row, sequence in enumerate(sequences):
            if sequence not in self._with_custom_processors:
                continue
            try:
                _call_processors(sequence, logits[row])
            except BaseException as error:  # On this thread even a SystemExit or a cancellation is the processor's own.
                failures[sequence] = as_request_error(error, "The request's logits_processor")
        return failures

    def _apply_biases(self, logits: Tensor, sequences: list[SequenceState]) -> None:
        rows = array("i", [row for row, sequence in enumerate(sequences) if sequence in self._biases])
        if rows:
            biases = torch.stack([self._biases[sequences[row]] for row in rows])
            logits.index_add_(0, self._program.upload_table(rows, 1).view(-1), biases)

    def _apply_bans(self, logits: Tensor, sequences: list[SequenceState]) -> None:
        tokens = array("i")
        counts = []
        for sequence in sequences:
            num_before = len(tokens)
            bans = self._bans.get(sequence)
            if bans:
                bans.add_to(tokens)
            counts.append(len(tokens) - num_before)
        row_of_each_token = numpy.repeat(numpy.arange(len(counts)), counts)
        pairs = numpy.stack([row_of_each_token, tokens])
        pairs = pairs.compress(pairs[1] < logits.shape[1], axis=1)  # A prompt may hold tokens that have no logit.
        if pairs.size:
            rows, columns = self._program.upload(torch.from_numpy(pairs))
            logits.index_put_((rows, columns), logits.new_full((), -torch.inf))


def _call_processors(sequence: SequenceState, logits: Tensor) -> None:
    """Calls a request's processors on one row, with TensorRT-LLM's arguments. Each may edit it or return another."""
    view = logits.view(1, 1, -1)
    stream = None
    if logits.is_cuda:
        stream = torch.cuda.current_stream(logits.device).cuda_stream
    for processor in as_list(sequence.request.params.logits_processor):
        result = processor(sequence.request.id, view, [list(sequence.token_ids)], stream, None)
        if result is not None and result is not view:
            view.copy_(torch.as_tensor(result))


class _BannedTokens:
    """The tokens that one sequence may not take next, by its bad words, `no_repeat_ngram_size` and `min_tokens`."""

    def __init__(self, sequence: SequenceState) -> None:
        request = sequence.request
        self._token_ids = sequence.token_ids
        self._request = request
        ngram_size = request.params.no_repeat_ngram_size
        self._answer_ngrams = NGrams(ngram_size) if ngram_size else None  # Those that end after the prompt.
        self._min_length = len(request.prompt) + (request.params.min_tokens or 0)
        self._final_ids = array("i", request.final_ids if request.params.min_tokens else ())
        self._bad_words = request.bad_words
        self._num_seen_tokens = len(request.prompt)

    def add_to(self, banned: array[int]) -> None:
        """Appends the tokens that are banned now."""
        token_ids = self._token_ids
        ngrams = self._answer_ngrams
        if ngrams:
            ngrams.add(token_ids, self._num_seen_tokens)
            self._num_seen_tokens = len(token_ids)
            key = ngrams.key_at_end(token_ids)
            banned.extend(self._request.prompt_ngrams.last_tokens(key))
            banned.extend(ngrams.last_tokens(key))
        if self._bad_words:
            self._bad_words.add_to(banned, token_ids)
        if len(token_ids) < self._min_length:
            banned += self._final_ids
