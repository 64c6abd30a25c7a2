"""From a step's logits to tokens and logprobs. Nothing here waits for the device until the results are read.

The number of ops does not grow with the batch: each kind of work takes all of its rows at once.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from autodeploy.backends.program import Program
from autodeploy.core.step_input import future_token_id, future_token_ids
from autodeploy.engine.logit_rows import LogitRows
from autodeploy.engine.request import Request
from autodeploy.engine.sampling.logits_processors import Failures, LogitsProcessors
from autodeploy.engine.sampling.logprobs import LogprobQuery, PendingLogprobs, compute_logprobs
from autodeploy.engine.sampling_state import settings_array, settings_table
from autodeploy.engine.sequence import Chunk
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.errors import InvalidRequestError, RequestError

if TYPE_CHECKING:
    from torch import Tensor

    from autodeploy.engine.sampling.grammar_bitmask import GrammarBitmask

_NO_TOKEN = -1  # What the sampling kernel gives for a row with no finite logit.
_NO_TOKEN_MESSAGE = (
    "The logits give no token to choose: the request bans them all, or they are not finite."
    ' If it bans none, values may have overflowed 16 bits; dtype="float32" avoids that.'
)


@dataclass
class SamplerOutput:
    """The tokens and logprobs of one step. They are on their way to the host until `read` is called."""

    program: Program
    sequences: list[SequenceState] = field(default_factory=list)  # Those that get a token, in the order of `tokens`.
    tokens: Tensor = field(init=False)  # On the device, for the next step.
    host_tokens: Tensor = field(init=False)
    wait: Callable[[], None] = field(init=False)
    failures: Failures = field(default_factory=dict)  # It is complete after `read`.
    logprobs: list[PendingLogprobs] = field(default_factory=list)
    advance_matchers: Callable[[list[int]], None] | None = None  # Gives the new tokens to the grammar matchers.
    # Logits that requests have asked for: pieces along the first axis, and what each is appended to.
    returned_logits: list[tuple[Tensor, list[LogitRows]]] = field(default_factory=list)

    def read(self) -> list[int]:
        """Waits for the device, gives the sequences their logprobs and logits, and returns the tokens."""
        self.wait()
        tokens = self.host_tokens.tolist()
        if _NO_TOKEN in tokens:
            self._fail_rows_without_token(tokens)
        if self.advance_matchers:
            self.advance_matchers(tokens)
        for logprobs in self.logprobs:
            logprobs.deliver(tokens)
        for pieces, receivers in self.returned_logits:
            for piece, receiver in zip(pieces, receivers, strict=True):
                receiver.append(piece)
        return tokens

    def _fail_rows_without_token(self, tokens: list[int]) -> None:
        for sequence, token in zip(self.sequences, tokens, strict=True):
            if token == _NO_TOKEN and sequence not in self.failures:
                fault = self.program.fault(sequence.state_slot)
                self.failures[sequence] = fault or _no_token_error(sequence.request)


def _no_token_error(request: Request) -> RequestError:
    """Blames the request if it has rules that can rule out every token. A server then answers 400, and not 500."""
    if request.bias is not None or request.bad_words:
        return InvalidRequestError(_NO_TOKEN_MESSAGE)
    return RequestError(_NO_TOKEN_MESSAGE)


class Sampler:
    """Samples the next tokens of a step, with each request's logits processors, grammar and logprobs.

    Args:
        program: The model.
        may_hold: Whether a sequence whose bitmask is late can sit out steps.
    """

    def __init__(self, program: Program, may_hold: bool) -> None:
        self.program = program
        self.grammar_bitmask: GrammarBitmask | None = None  # Made for the first sequence with a grammar.
        self._may_hold = may_hold
        self._processors = LogitsProcessors(program)
        # The sequences that use each feature. While one of these is empty, no step looks through its rows for it.
        self._raw_top_counts: dict[SequenceState, int] = {}  # How many of the likeliest tokens each wants logprobs of.
        self._processed_top_counts: dict[SequenceState, int] = {}
        self._returning_logits: set[SequenceState] = set()
        self._constrained: set[SequenceState] = set()
        self._needing_tensors: set[SequenceState] = set()

    def add(self, sequence: SequenceState) -> None:
        """Registers a sequence before its first step."""
        self._processors.add(sequence)
        params = sequence.request.params
        if sequence.request.needs_tensors:
            self._needing_tensors.add(sequence)
        if sequence.wants_logprobs:
            top_counts = self._raw_top_counts if params.logprobs_mode == "raw" else self._processed_top_counts
            top_counts[sequence] = params.logprobs or 0
        if params.return_generation_logits:
            self._returning_logits.add(sequence)
        if sequence.matcher:
            # Only structured output needs llguidance.
            from autodeploy.engine.sampling.grammar_bitmask import GrammarBitmask

            self.grammar_bitmask = self.grammar_bitmask or GrammarBitmask(self.program, self._may_hold)
            self._constrained.add(sequence)

    def remove(self, sequence: SequenceState) -> None:
        self._processors.remove(sequence)
        self._raw_top_counts.pop(sequence, None)
        self._processed_top_counts.pop(sequence, None)
        self._returning_logits.discard(sequence)
        self._constrained.discard(sequence)
        self._needing_tensors.discard(sequence)
        if self.grammar_bitmask:
            self.grammar_bitmask.remove(sequence)

    def sample(
        self, logits: Tensor, chunks: list[Chunk[SequenceState]], only: Container[SequenceState] | None = None
    ) -> SamplerOutput:
        """Samples one token for each sequence, from the row before its remaining draft tokens.

        All earlier tokens of these sequences must be on the host by now. Ended and held sequences are skipped.

        Args:
            logits: [row, token], with `num_logits` rows for each chunk. They may be edited in place.
            chunks: What the step has computed.
            only: If given, other sequences are skipped too.
        """
        program = self.program
        if program.gives_arrays and not self._needing_tensors:
            return self._sample_array(logits, chunks, only)
        logits = program.as_tensor(logits)
        output = SamplerOutput(program)
        with program.active():
            if self._constrained and self.grammar_bitmask:
                self.grammar_bitmask.prepare(logits, chunks, only)
            rows, raw_queries = self._select_rows(output, logits, chunks, only)
            raw_queries += _new_token_queries(output.sequences, rows, self._raw_top_counts)
            if self._returning_logits:
                self._return_generation_logits(output, logits, rows)

            processed = self._process_logits(output, logits, rows, keep_raw=bool(raw_queries))
            settings = settings_table([sequence.sampling for sequence in output.sequences])
            output.tokens = program.sample(processed, settings)

            if raw_queries:
                output.logprobs += compute_logprobs(program, logits, output.tokens, raw_queries)
            if self._processed_top_counts:
                output.logprobs += self._processed_logprobs(output, processed, settings)
            output.host_tokens = program.download(output.tokens)
            output.wait = program.fence()
        return output

    def _sample_array(
        self, logits: Any, chunks: list[Chunk[SequenceState]], only: Container[SequenceState] | None
    ) -> SamplerOutput:
        """Samples from a NumPy array, for sequences that need nothing else. It does without PyTorch."""
        output = SamplerOutput(self.program)
        rows, _ = self._select_rows(output, logits, chunks, only)
        if len(rows) < len(logits):
            logits = logits.take(rows, axis=0)
        settings: Any = settings_array([sequence.sampling for sequence in output.sequences])
        output.tokens = output.host_tokens = self.program.sample(logits, settings)
        output.wait = self.program.fence()
        return output

    def _select_rows(
        self,
        output: SamplerOutput,
        logits: Tensor,
        chunks: list[Chunk[SequenceState]],
        only: Container[SequenceState] | None,
    ) -> tuple[array[int], list[LogprobQuery]]:
        """Fills `output.sequences`. Returns the row that each samples from, and the queries for prompt logprobs."""
        sequences = output.sequences
        rows = array("i")
        prompt_queries: list[LogprobQuery] = []
        end_row = 0
        for chunk in chunks:
            sequence = chunk.sequence
            end_row += chunk.num_logits
            if sequence.finish_reason or sequence.is_held or (only is not None and sequence not in only):
                continue
            if sequence.wants_prompt_logits and chunk.num_logits and chunk.stop <= sequence.num_prompt_tokens:
                first_row = end_row - chunk.num_logits
                if sequence.wants_context_logits:
                    self._return_context_logits(output, sequence, logits[first_row:end_row])
                prompt_queries += _prompt_queries(chunk, first_row, future_token_id(len(sequences)))
            if chunk.num_sampled:
                rows.append(end_row - 1 - len(sequence.draft_token_ids))
                sequences.append(sequence)
        return rows, prompt_queries

    def _process_logits(self, output: SamplerOutput, logits: Tensor, rows: array[int], keep_raw: bool) -> Tensor:
        """Returns the rows to sample from, after processors and grammars. With `keep_raw`, `logits` stay unchanged."""
        constrained: dict[int, SequenceState] = {}
        if self._constrained:
            constrained = {row: sequence for row, sequence in enumerate(output.sequences) if sequence.matcher}
        if len(rows) < logits.shape[0]:
            logits = self._gather(logits, rows)
        elif keep_raw and (self._processors or constrained):
            logits = logits.clone()
        if self._processors:
            output.failures = self._processors(logits, output.sequences)
        if constrained and self.grammar_bitmask:  # Last, so that no processor can lift a ban.
            self.grammar_bitmask.apply(logits, constrained)
            output.advance_matchers = partial(self.grammar_bitmask.advance, constrained)
        return logits

    def _processed_logprobs(
        self, output: SamplerOutput, logits: Tensor, settings: Tensor | None
    ) -> list[PendingLogprobs]:
        """Starts the logprobs under the distribution that was sampled from, for `logprobs_mode="processed"`."""
        program = self.program
        queries = _new_token_queries(output.sequences, range(len(output.sequences)), self._processed_top_counts)
        if not queries:
            return []
        tokens = output.tokens
        if len(queries) < len(output.sequences):
            rows = array("i", [query[0] for query in queries])
            logits = self._gather(logits, rows)
            tokens = self._gather(tokens, rows)
            if settings is not None:
                settings = settings[rows.tolist()]
            queries = [(row, token, count, receiver) for row, (_, token, count, receiver) in enumerate(queries)]
        if settings is not None:
            from autodeploy.ops.sampling import as_drawn_from  # It imports PyTorch.

            settings = program.upload(settings)
            logits = as_drawn_from(logits, settings, program.logit_kernels.cut_offs(logits, settings), tokens)
        return compute_logprobs(program, logits, output.tokens, queries)

    def _return_context_logits(self, output: SamplerOutput, sequence: SequenceState, logits: Tensor) -> None:
        piece = self.program.download(logits.clone())  # On a CPU, a download is no copy.
        output.returned_logits.append((piece.unsqueeze(0), [sequence.context_logits]))

    def _return_generation_logits(self, output: SamplerOutput, logits: Tensor, rows: array[int]) -> None:
        wanted_rows = array("i")
        receivers = []
        for row, sequence in zip(rows, output.sequences, strict=True):
            if sequence in self._returning_logits:
                wanted_rows.append(row)
                receivers.append(sequence.generation_logits)
        if receivers:
            pieces = self.program.download(self._gather(logits, wanted_rows))
            output.returned_logits.append((pieces, receivers))

    def _gather(self, tensor: Tensor, rows: array[int]) -> Tensor:
        return tensor.index_select(0, self.program.upload_table(rows, 1).view(-1))


def _prompt_queries(chunk: Chunk[SequenceState], first_row: int, new_token_id: int) -> list[LogprobQuery]:
    """Returns the queries for a chunk's prompt logprobs.

    The row of each position scores the token after it. For the prompt's last position that is the first new token,
    for which `new_token_id` stands.
    """
    sequence = chunk.sequence
    request = sequence.request
    top_count = request.params.prompt_logprobs
    if top_count is None:
        return []
    next_tokens = request.prompt[chunk.stop - chunk.num_logits + 1 : chunk.stop + 1]
    if chunk.num_sampled:
        next_tokens.append(new_token_id)
    return [(row, token, top_count, sequence.prompt_logprobs) for row, token in enumerate(next_tokens, first_row)]


def _new_token_queries(
    sequences: list[SequenceState], rows: Sequence[int], top_counts: dict[SequenceState, int]
) -> list[LogprobQuery]:
    """Returns the queries for the new tokens of those sequences that are in `top_counts`."""
    if not top_counts:
        return []
    columns = zip(rows, future_token_ids(len(rows)), map(top_counts.get, sequences), sequences, strict=True)
    return [(row, token, count, sequence.next_logprobs) for row, token, count, sequence in columns if count is not None]
