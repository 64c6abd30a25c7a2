"""Bans the tokens that guides do not allow next. On a GPU the host works these out while the step runs."""

import os
from array import array
from collections import defaultdict

import numpy
import torch
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray
from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.engine.sequence import SequenceState
from autodeploy.engine.structured_output.grammar import GrammarMatcher, Vocabulary
from autodeploy.errors import RequestError

Failures = dict[SequenceState, Exception]


class GrammarBitmask:
    """Masks logits and advances matchers, with one call of llguidance each for all rows of a step."""

    def __init__(self, program: Program) -> None:
        self.program = program
        # Each call has to win the GIL back. On a CPU the kernels have the cores.
        self._pool = LLExecutor(1 if program.device.type == "cpu" else min(8, os.cpu_count() or 1))
        # A step's tokens are read before the next step is masked, so no copy from this is under way by then.
        self._buffer = torch.empty(0, dtype=torch.uint8)

    def mask(self, logits: Tensor, rows: dict[int, SequenceState]) -> Failures:
        """Edits these rows in place, and returns the sequences whose guide has failed."""
        sequences = list(rows.values())
        guides = [sequence.matcher for sequence in sequences if sequence.matcher]
        matchers = [guide.matcher for guide in guides]
        vocabulary = guides[0].grammar.vocabulary
        masks = self._empty_masks(len(rows), vocabulary)
        words = masks.numpy().view(numpy.int32)
        fill_next_token_bitmask_par(self._pool, list(zip(matchers, range(len(rows)), strict=True)), words)
        failures: Failures = {}
        if any(map(LLMatcher.is_error, matchers)):
            for at, (sequence, guide) in enumerate(zip(sequences, guides, strict=True)):
                if guide.matcher.is_error() and _recover(sequence, guide, sequence.generated, failures):
                    fill_next_token_bitmask(guide.matcher, words, at)
        _place_ends(masks.numpy(), sequences, vocabulary)
        index = self.program.upload_table(array("i", rows), 1).view(-1)
        self.program.logit_kernels.mask(logits, index, self.program.upload(masks))
        return failures

    def advance(self, rows: dict[int, SequenceState], tokens: list[int]) -> Failures:
        """Gives these rows' new tokens to their matchers, and returns the sequences whose guide has failed."""
        pairs = []
        sequences = []
        for row, sequence in rows.items():
            token = tokens[row]
            if sequence.matcher and token >= 0 and token not in sequence.request.final_ids:
                pairs.append((sequence.matcher.matcher, token))
                sequences.append(sequence)
        consumed = self._pool.consume_token_par(pairs) if pairs else []
        failures: Failures = {}
        if not all(consumed):
            for sequence, (_, token), is_consumed in zip(sequences, pairs, consumed, strict=True):
                if sequence.matcher and not is_consumed:
                    _recover(sequence, sequence.matcher, [*sequence.generated, token], failures)
        return failures

    def _empty_masks(self, num_rows: int, vocabulary: Vocabulary) -> Tensor:
        row_bytes = 4 * -(-vocabulary.tokens.vocab_size // 32)
        if len(self._buffer) < num_rows * row_bytes:
            self._buffer = self.program.host_buffer(2 * num_rows * row_bytes)
        return self._buffer[: num_rows * row_bytes].view(num_rows, row_bytes)


def _recover(sequence: SequenceState, guide: GrammarMatcher, tokens: list[int], failures: Failures) -> bool:
    """Whether the matcher can go on after an error. If not, its request is in `failures`, once."""
    if any(other.request is sequence.request for other in failures):
        return False
    try:
        guide.recover(tokens)
    except RequestError as error:
        failures[sequence] = error
        return False
    return True


def _place_ends(masks: NDArray[numpy.uint8], sequences: list[SequenceState], vocabulary: Vocabulary) -> None:
    """Allows a request's own end tokens where its answer is complete, in place of the grammar's, and nowhere else."""
    is_complete = masks[:, vocabulary.end // 8] >> vocabulary.end % 8 & 1
    _set(masks, slice(None), vocabulary.end, False)
    by_ends = defaultdict(list)
    for at, (sequence, complete) in enumerate(zip(sequences, is_complete.tolist(), strict=True)):
        request = sequence.request
        by_ends[request.final_ids if complete else request.end_ids, complete].append(at)
    for (tokens, complete), rows in by_ends.items():
        for token in tokens:
            if complete or not vocabulary.tokens.is_special_token(token):  # As text, it may fit inside an answer.
                _set(masks, rows, token, bool(complete))


def _set(masks: NDArray[numpy.uint8], rows: list[int] | slice, token: int, is_allowed: bool) -> None:
    byte, bit = divmod(int(token), 8)
    masks[rows, byte] = masks[rows, byte] & (0xFF ^ 1 << bit) | is_allowed << bit
