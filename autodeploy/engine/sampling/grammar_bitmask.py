"""Bans the tokens that grammars do not allow next. On a GPU the host works these out while the step runs.

No bitmask is computed on the engine's thread. If one is late, its sequence is held: its row of logits is kept, it sits
out steps, and a later step samples from that row. So the clock decides when a token is sampled, and never which.
"""

import os
import threading
import time
from array import array
from collections import defaultdict
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor

import numpy
import torch
from cachetools import LRUCache, cached
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray
from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.engine.sampling.matcher_workers import QUICK_SECONDS, MatcherWorkers
from autodeploy.engine.sequence import Chunk
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.engine.structured_output.vocabulary import Vocabulary

_MAX_THREADS = 8
# How much longer than `QUICK_SECONDS` for each row the call for the quick grammars may take, before they are timed
# again, and before the step goes on without them.
_RETIME_SECONDS = 0.002
_GIVE_UP_SECONDS = 0.02


class GrammarBitmask:
    """Masks logits and advances matchers. The rows with quick grammars share one call of llguidance for each.

    Args:
        program: The model.
        may_hold: Whether sequences can sit out steps. If not, a step waits for all of its bitmasks.
    """

    def __init__(self, program: Program, may_hold: bool) -> None:
        self.program = program
        self.workers = MatcherWorkers(may_hold)
        self._held_logits: dict[SequenceState, Tensor] = {}
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Takes new threads and a new buffer. A call that is still running keeps the old ones."""
        # Each call has to win the GIL back. On a CPU the kernels have the cores.
        num_threads = 1
        if self.program.device.type != "cpu":
            num_threads = min(_MAX_THREADS, os.cpu_count() or 1)
        self._executor = LLExecutor(num_threads)
        self._thread = ThreadPoolExecutor(1, "autodeploy-bitmask")
        # A step's tokens are read before the next step is masked, so no copy from this is under way by then.
        self._buffer = torch.empty(0, 0, dtype=torch.uint8)
        # The rows of it that `prepare` leaves for `apply`, and the same as an array.
        self._bitmask = self._buffer
        self._bits = self._buffer.numpy()

    def prepare(
        self, logits: Tensor, chunks: list[Chunk[SequenceState]], only: Container[SequenceState] | None
    ) -> None:
        """Gets the bitmasks of the sequences that are about to be sampled, and holds those whose bitmask is late.

        The arguments are those of `Sampler.sample`.
        """
        sequences = [chunk.sequence for chunk in chunks if chunk.num_sampled]
        sequences = [each for each in sequences if each.matcher and not each.finish_reason]
        if only is not None:
            sequences = [each for each in sequences if each in only]
        while sequences and not self._fill_bitmask(sequences):
            self._hold({each for each in sequences if each.matcher and each.matcher.is_pending}, logits, chunks)
            sequences = [each for each in sequences if not each.is_held]

    def _fill_bitmask(self, sequences: list[SequenceState]) -> bool:
        """Writes a row of `_bitmask` for each sequence. Returns False if a matcher is pending, and so has none."""
        rows = []
        ready = []
        for row, sequence in enumerate(sequences):
            matcher = sequence.matcher
            assert matcher
            if matcher.is_pending:
                continue
            if matcher.bitmask is not None:
                ready.append((matcher, row))
            elif matcher.grammar.is_quick:
                rows.append((matcher.ll_matcher, row))
            else:
                self.workers.add(sequence)
        if len(rows) + len(ready) < len(sequences):
            return False
        assert matcher
        self._resize_bitmask(len(sequences), matcher.grammar.vocabulary)
        bitmask = self._bits
        if rows and not self._compute_quick_rows(bitmask, rows, sequences):
            return False
        for matcher, row in ready:
            assert matcher.bitmask
            # llguidance keeps a spare bit, which takes a word of its own if the tokens fill all the others.
            bitmask[row] = numpy.frombuffer(matcher.bitmask, numpy.uint8, count=bitmask.shape[1])
            matcher.bitmask = None
        return True

    def _compute_quick_rows(
        self, bitmask: NDArray[numpy.uint8], rows: list[tuple[LLMatcher, int]], sequences: list[SequenceState]
    ) -> bool:
        """Computes these rows in one call. If it is late or a matcher fails, the workers take over: returns False."""
        usual_seconds = QUICK_SECONDS * len(rows)
        start_time = time.monotonic()
        job = self._thread.submit(fill_next_token_bitmask_par, self._executor, rows, bitmask.view(numpy.int32))
        try:
            job.result(usual_seconds + _GIVE_UP_SECONDS)
        except TimeoutError:
            self._start_afresh()
            for _, row in rows:
                _time_again(sequences[row])
                self.workers.add(sequences[row], after=job)
            return False
        if time.monotonic() - start_time > usual_seconds + _RETIME_SECONDS:
            for _, row in rows:
                _time_again(sequences[row])
        failed_rows = [row for ll_matcher, row in rows if ll_matcher.is_error()]
        if not failed_rows:
            return True
        for _, row in rows:
            matcher = sequences[row].matcher
            assert matcher
            matcher.bitmask = bitmask[row].tobytes()
        for row in failed_rows:
            self.workers.add(sequences[row])
        return False

    def _hold(self, late: set[SequenceState], logits: Tensor, chunks: list[Chunk[SequenceState]]) -> None:
        end_row = 0
        for chunk in chunks:
            end_row += chunk.num_logits
            sequence = chunk.sequence
            if sequence in late:
                self._held_logits[sequence] = logits[end_row - 1 - len(sequence.draft_token_ids)].clone()
                sequence.hold()

    def resume(self) -> dict[SequenceState, Tensor]:
        """Returns the held sequences whose bitmask has come, each with its row of logits. They must be sampled now."""
        resumed = {}
        for sequence in list(self._held_logits):
            assert sequence.matcher
            if not sequence.is_held:  # It was preempted, and its logits will be computed again.
                del self._held_logits[sequence]
            elif not sequence.matcher.is_pending:
                resumed[sequence] = self._held_logits.pop(sequence)
                sequence.is_held = False
        return resumed

    def apply(self, logits: Tensor, rows: dict[int, SequenceState]) -> None:
        """Masks logits in place.

        Args:
            logits: [row, token].
            rows: The rows to mask, each with its sequence. They are those that `prepare` has not held.
        """
        sequences = list(rows.values())
        assert sequences[0].matcher
        assert len(sequences) == len(self._bits)
        _set_end_tokens(self._bits, sequences, sequences[0].matcher.grammar.vocabulary)
        row_indices = self.program.upload_indices(array("i", list(rows)))
        self.program.logit_kernels.mask(logits, row_indices, self.program.upload(self._bitmask))

    def advance(self, rows: dict[int, SequenceState], tokens: list[int]) -> None:
        """Gives the new tokens of these rows to their matchers. Those that are late are left pending."""
        quick = []
        pairs = []
        others = []
        for row, sequence in rows.items():
            token = tokens[row]
            matcher = sequence.matcher
            if not matcher or token < 0 or sequence.finish_reason or token in sequence.request.final_ids:
                continue
            if matcher.grammar.is_quick:
                quick.append(sequence)
                pairs.append((matcher.ll_matcher, token))
            else:
                self.workers.add(sequence, token)
                others.append(sequence)
        if pairs:  # A token takes a small part of the time that its bitmask has taken.
            self._executor.consume_token_par(pairs)
        for sequence, (ll_matcher, token) in zip(quick, pairs, strict=True):
            if not ll_matcher.is_stopped():
                continue
            assert sequence.matcher
            if ll_matcher.is_error():
                self.workers.add(sequence, token)
                others.append(sequence)
            else:
                sequence.matcher.is_complete = True
        if others:
            self.workers.wait_for(others)

    def remove(self, sequence: SequenceState) -> None:
        """Drops what is kept for a sequence that has ended."""
        self._held_logits.pop(sequence, None)
        if sequence.matcher and not sequence.matcher.is_pending:
            sequence.matcher.close()

    def _resize_bitmask(self, num_rows: int, vocabulary: Vocabulary) -> None:
        """Gives `_bitmask` a bit for each row and token. A row is a whole number of int32."""
        row_bytes = 4 * -(-vocabulary.ll_tokenizer.vocab_size // 32)
        if self._bits.shape == (num_rows, row_bytes):
            return
        max_rows, old_row_bytes = self._buffer.shape
        if max_rows < num_rows or old_row_bytes != row_bytes:
            self._buffer = self.program.host_buffer(2 * num_rows * row_bytes).view(-1, row_bytes)
        self._bitmask = self._buffer[:num_rows]
        self._bits = self._bitmask.numpy()


def _time_again(sequence: SequenceState) -> None:
    assert sequence.matcher
    sequence.matcher.grammar.is_quick = False
    sequence.matcher.grammar.num_timed_masks = 0


def _set_end_tokens(bitmask: NDArray[numpy.uint8], sequences: list[SequenceState], vocabulary: Vocabulary) -> None:
    """Allows a request's own end tokens where its answer is complete, in place of the grammar's, and nowhere else."""
    byte, bit = divmod(vocabulary.end_id, 8)
    is_complete = ((bitmask[:, byte] >> bit) & 1).tolist()
    bitmask[:, byte] &= 0xFF ^ (1 << bit)

    # Rows with the same end tokens are set together.
    complete_rows = defaultdict(list)
    incomplete_rows = defaultdict(list)
    for row, sequence in enumerate(sequences):
        if is_complete[row]:
            complete_rows[sequence.request.final_ids].append(row)
        else:
            incomplete_rows[sequence.request.end_ids].append(row)
    for tokens, rows in complete_rows.items():
        if tokens:
            columns, bits = _bits_of(tokens)
            bitmask[numpy.array(rows)[:, None], columns] |= bits
    for tokens, rows in incomplete_rows.items():
        for token in tokens:
            # An end token that is plain text may fit the grammar, and would cut the answer short.
            if not vocabulary.ll_tokenizer.is_special_token(token):
                byte, bit = divmod(int(token), 8)
                bitmask[rows, byte] &= 0xFF ^ (1 << bit)


@cached(LRUCache(2**25, getsizeof=lambda result: 500 + 700 * len(result[0])), lock=threading.Lock())
def _bits_of(tokens: frozenset[int]) -> tuple[NDArray[numpy.intp], NDArray[numpy.uint8]]:
    """Returns the bytes of a row in which these tokens lie, and their bits in each."""
    is_listed = numpy.zeros(max(tokens) + 1, bool)
    is_listed[list(tokens)] = True
    row = numpy.packbits(is_listed, bitorder="little")
    columns = row.nonzero()[0]
    return columns, row[columns]
