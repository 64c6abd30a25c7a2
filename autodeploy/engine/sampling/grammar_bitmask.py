"""Bans the tokens that grammars do not allow next. On a GPU the host works these out while the step runs."""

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
from autodeploy.engine.sampling.logits_processors import Failures
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.engine.structured_output.grammar import Vocabulary

_MAX_THREADS = 8


class GrammarBitmask:
    """Masks logits and advances matchers, with one call of llguidance each for all rows of a step."""

    def __init__(self, program: Program) -> None:
        self.program = program
        # Each call has to win the GIL back. On a CPU the kernels have the cores.
        num_threads = 1
        if program.device.type != "cpu":
            num_threads = min(_MAX_THREADS, os.cpu_count() or 1)
        self._executor = LLExecutor(num_threads)
        # A step's tokens are read before the next step is masked, so no copy from this is under way by then.
        self._buffer = torch.empty(0, dtype=torch.uint8)

    def apply(self, logits: Tensor, rows: dict[int, SequenceState]) -> Failures:
        """Masks logits in place.

        Args:
            logits: [row, token].
            rows: The rows to mask, each with its sequence. Every one of those has a matcher.

        Returns:
            The sequences whose grammar has failed.
        """
        sequences = list(rows.values())
        matchers = [sequence.matcher for sequence in sequences if sequence.matcher]
        ll_matchers = [matcher.ll_matcher for matcher in matchers]
        vocabulary = matchers[0].grammar.vocabulary
        bitmask = self._empty_bitmask(len(rows), vocabulary)
        as_int32 = bitmask.numpy().view(numpy.int32)
        fill_next_token_bitmask_par(self._executor, list(zip(ll_matchers, range(len(rows)), strict=True)), as_int32)
        failures: Failures = {}
        if any(map(LLMatcher.is_error, ll_matchers)):
            for index, (sequence, matcher) in enumerate(zip(sequences, matchers, strict=True)):
                if not matcher.ll_matcher.is_error():
                    continue
                if _try_to_recover(sequence, failures):
                    fill_next_token_bitmask(matcher.ll_matcher, as_int32, index)
        _set_end_tokens(bitmask.numpy(), sequences, vocabulary)
        row_indices = self.program.upload_table(array("i", rows), 1).view(-1)
        self.program.logit_kernels.mask(logits, row_indices, self.program.upload(bitmask))
        return failures

    def advance(self, rows: dict[int, SequenceState], tokens: list[int]) -> None:
        """Gives the new tokens of these rows to their matchers.

        A matcher that fails is left stopped and in error, for `SequenceState.process_new_token` to find.
        """
        pairs = []
        for row, sequence in rows.items():
            token = tokens[row]
            if sequence.matcher and token >= 0 and token not in sequence.request.final_ids:
                pairs.append((sequence.matcher.ll_matcher, token))
        if pairs:
            self._executor.consume_token_par(pairs)

    def _empty_bitmask(self, num_rows: int, vocabulary: Vocabulary) -> Tensor:
        """Returns bytes with a bit for each row and token. A row is a whole number of int32."""
        row_bytes = 4 * -(-vocabulary.ll_tokenizer.vocab_size // 32)
        if len(self._buffer) < num_rows * row_bytes:
            self._buffer = self.program.host_buffer(2 * num_rows * row_bytes)
        return self._buffer[: num_rows * row_bytes].view(num_rows, row_bytes)


def _try_to_recover(sequence: SequenceState, failures: Failures) -> bool:
    """Returns whether a sequence's matcher can go on after an error. If not, its request is in `failures`, once."""
    if any(failed.request is sequence.request for failed in failures):
        return False
    assert sequence.matcher
    try:
        sequence.matcher.recover(sequence.generated_token_ids)
    except Exception as error:
        failures[sequence] = error
        return False
    return True


def _set_end_tokens(bitmask: NDArray[numpy.uint8], sequences: list[SequenceState], vocabulary: Vocabulary) -> None:
    """Allows a request's own end tokens where its answer is complete, in place of the grammar's, and nowhere else."""
    byte, bit = divmod(vocabulary.end_id, 8)
    is_complete = ((bitmask[:, byte] >> bit) & 1).tolist()
    _set_bit(bitmask, slice(None), vocabulary.end_id, False)

    # Rows with the same end tokens are set together.
    complete_rows = defaultdict(list)
    incomplete_rows = defaultdict(list)
    for row, sequence in enumerate(sequences):
        if is_complete[row]:
            complete_rows[sequence.request.final_ids].append(row)
        else:
            incomplete_rows[sequence.request.end_ids].append(row)
    for tokens, rows in complete_rows.items():
        for token in tokens:
            _set_bit(bitmask, rows, token, True)
    for tokens, rows in incomplete_rows.items():
        for token in tokens:
            # An end token that is plain text may fit the grammar, and would cut the answer short.
            if not vocabulary.ll_tokenizer.is_special_token(token):
                _set_bit(bitmask, rows, token, False)


def _set_bit(bitmask: NDArray[numpy.uint8], rows: list[int] | slice, token: int, is_allowed: bool) -> None:
    byte, bit = divmod(int(token), 8)
    if is_allowed:
        bitmask[rows, byte] |= 1 << bit
    else:
        bitmask[rows, byte] &= 0xFF ^ (1 << bit)
