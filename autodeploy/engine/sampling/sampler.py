"""From a step's logits to tokens and logprobs. Nothing here waits for the device until the results are read.

The number of ops does not grow with the batch: each kind of work takes all of its rows at once.
"""

from array import array
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import repeat
from typing import TYPE_CHECKING

from torch import Tensor

from autodeploy.backends.program import Program, as_table
from autodeploy.engine.sampling.logits_processors import LogitsProcessors
from autodeploy.engine.sampling.logprobs import Question, Scores
from autodeploy.engine.scheduler import Chunk
from autodeploy.engine.sequence import SequenceState
from autodeploy.errors import RequestError
from autodeploy.ops.sampling import Settings, as_drawn_from

if TYPE_CHECKING:
    from autodeploy.engine.sampling.grammar_bitmask import GrammarBitmask

_NO_DISTRIBUTION = (
    "The logits give no token to choose: the request bans them all, or they are not finite."
    ' If it bans none, values may have overflowed 16 bits; dtype="float32" avoids that.'
)


@dataclass
class Sampled:
    """What a step gave. It is on its way to the host until `read` is called."""

    program: Program
    sequences: list[SequenceState] = field(default_factory=list)  # Those that get a token, in the order of `tokens`.
    tokens: Tensor = field(init=False)  # On the device, for the next step.
    host_tokens: Tensor = field(init=False)
    wait: Callable[[], None] = field(init=False)
    failures: dict[SequenceState, Exception] = field(default_factory=dict)
    scores: list[Scores] = field(default_factory=list)
    # Gives the new tokens to the grammars, and returns the sequences whose grammar has failed.
    advance_guides: Callable[[list[int]], dict[SequenceState, Exception]] | None = None
    # Logits that requests have asked for: pieces along the first axis, and the list that each is to join.
    kept_logits: list[tuple[Tensor, list[list[Tensor]]]] = field(default_factory=list)

    def read(self) -> list[int]:
        """Waits, gives the sequences their logprobs and logits, and returns the tokens. `failures` is then whole."""
        self.wait()
        tokens = self.host_tokens.tolist()
        if -1 in tokens:
            for sequence, token in zip(self.sequences, tokens, strict=True):
                if token == -1 and sequence not in self.failures:
                    fault = self.program.fault(sequence.state_slot)
                    self.failures[sequence] = fault or RequestError(_NO_DISTRIBUTION)
        if self.advance_guides:
            self.failures = self.advance_guides(tokens) | self.failures
        for scores in self.scores:
            scores.deliver(tokens)
        for pieces, receivers in self.kept_logits:
            for piece, receiver in zip(pieces, receivers, strict=True):
                receiver.append(piece.clone())  # Out of pinned memory.
        return tokens


class Sampler:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._editors = LogitsProcessors(program)
        # While these are empty, no step looks through its rows for them.
        self._raw_tops: dict[SequenceState, int] = {}  # How many of the likeliest tokens each wants logprobs of.
        self._processed_tops: dict[SequenceState, int] = {}
        self._keeping_logits: set[SequenceState] = set()
        self._guided: set[SequenceState] = set()

    @cached_property
    def _masker(self) -> "GrammarBitmask":
        from autodeploy.engine.sampling.grammar_bitmask import (
            GrammarBitmask,  # Only structured output needs llguidance.
        )

        return GrammarBitmask(self.program)

    def add(self, sequence: SequenceState) -> None:
        self._editors.add(sequence)
        params = sequence.request.params
        if sequence.wants_logprobs:
            tops = self._raw_tops if params.logprobs_mode == "raw" else self._processed_tops
            tops[sequence] = params.logprobs or 0
        if params.return_generation_logits:
            self._keeping_logits.add(sequence)
        if sequence.matcher:
            self._guided.add(sequence)

    def remove(self, sequence: SequenceState) -> None:
        self._editors.remove(sequence)
        self._raw_tops.pop(sequence, None)
        self._processed_tops.pop(sequence, None)
        self._keeping_logits.discard(sequence)
        self._guided.discard(sequence)

    def sample(
        self, logits: Tensor, chunks: list[Chunk[SequenceState]], only: Container[SequenceState] | None = None
    ) -> Sampled:
        """One token for each sequence, from the row before what is left of its draft.

        All earlier tokens of these sequences must be known by now. Those that have ended are passed over.
        """
        with self.program.active():
            return self._sample(logits, chunks, only)

    def _sample(
        self, logits: Tensor, chunks: list[Chunk[SequenceState]], only: Container[SequenceState] | None
    ) -> Sampled:
        program = self.program
        sampled = Sampled(self.program)
        rows = array("i")
        end = 0
        sequences = sampled.sequences
        raw = list[Question]()
        for chunk in chunks:
            sequence = chunk.sequence
            end = end + chunk.num_logits
            if sequence.finish_reason or (only is not None and sequence not in only):
                continue
            if sequence.scores_prompt and chunk.num_logits and chunk.stop <= len(sequence.request.prompt):
                raw += self._ask_of_prompt(sampled, chunk, logits, end)
            if chunk.num_sampled:
                rows.append(end - 1 - len(sequence.draft))
                sequences.append(sequence)
        raw += _ask_of_tokens(sequences, rows, self._raw_tops)
        if self._keeping_logits:
            self._keep_logits(sampled, logits, rows)
        guided = {row: each for row, each in enumerate(sequences) if each.matcher} if self._guided else {}
        drawn = logits if len(rows) == end else self._select(logits, rows)
        if drawn is logits and raw and (self._editors or guided):
            drawn = logits.clone()
        if self._editors:
            sampled.failures |= self._editors(drawn, sequences)
        if guided:  # Last, so that no edit can lift a ban.
            sampled.failures = self._masker.mask(drawn, guided) | sampled.failures
            sampled.advance_guides = partial(self._masker.advance, guided)
        settings = settings_table(sequences)
        tokens = sampled.tokens = program.sample(drawn, settings)
        sampled.scores = Scores.grouped(program, logits, tokens, raw)
        if processed := _ask_of_tokens(sequences, range(len(rows)), self._processed_tops):
            final = self._as_drawn_from(drawn, settings, tokens, array("i", [row for row, *_ in processed]))
            processed = [(row, token, top, receiver) for row, (_, token, top, receiver) in enumerate(processed)]
            sampled.scores += Scores.grouped(program, final, tokens, processed)
        sampled.host_tokens = program.download(tokens)
        sampled.wait = program.fence()
        return sampled

    def _select(self, tensor: Tensor, rows: "array[int]") -> Tensor:
        return tensor.index_select(0, self.program.upload_table(rows, 1).view(-1))

    def _ask_of_prompt(self, sampled: Sampled, chunk: Chunk[SequenceState], logits: Tensor, end: int) -> list[Question]:
        """The row of each prompt position scores the token after it. For the last that is the first new token."""
        sequence = chunk.sequence
        request = chunk.sequence.request
        start = end - chunk.num_logits
        if sequence.keeps_context_logits:
            piece = self.program.download(logits[start:end].clone())  # On a CPU, a download is no copy.
            sampled.kept_logits.append((piece.unsqueeze(0), [sequence.context_logits]))
        if (top := request.params.prompt_logprobs) is None:
            return []
        targets = request.prompt[chunk.stop - chunk.num_logits + 1 : chunk.stop + 1]
        if chunk.num_sampled:
            targets.append(-1 - len(sampled.sequences))
        return [(row, token, top, sequence.prompt_logprobs) for row, token in enumerate(targets, start)]

    def _keep_logits(self, sampled: Sampled, logits: Tensor, rows: "array[int]") -> None:
        pairs = zip(rows, sampled.sequences, strict=True)
        if kept := {row: each.generation_logits for row, each in pairs if each in self._keeping_logits}:
            pieces = self.program.download(self._select(logits, array("i", kept)))
            sampled.kept_logits.append((pieces, list(kept.values())))

    def _as_drawn_from(self, edited: Tensor, settings: Tensor | None, tokens: Tensor, rows: "array[int]") -> Tensor:
        if len(rows) < len(edited):
            edited = self._select(edited, rows)
            tokens = self._select(tokens, rows)
            settings = None if settings is None else settings[rows.tolist()]
        if settings is None:
            return edited
        settings = self.program.upload(settings)
        return as_drawn_from(edited, settings, self.program.logit_kernels.cut_offs(edited, settings), tokens)


def _ask_of_tokens(
    sequences: list[SequenceState], rows: Sequence[int], tops: dict[SequenceState, int]
) -> list[Question]:
    """For the new tokens of those sequences that are in `tops`."""
    if not tops:
        return []
    tokens = range(-1, -1 - len(rows), -1)
    columns = zip(rows, tokens, map(tops.get, sequences), sequences, strict=True)
    return [(row, token, top, each.next_logprobs) for row, token, top, each in columns if top is not None]


def settings_table(sequences: list[SequenceState], aheads: Sequence[int] = ()) -> Tensor | None:
    """A row of `Settings` for the next token of each, or for one so far ahead of that. None if all are greedy."""
    if all(sequence.is_greedy for sequence in sequences):
        return None
    table = array("f", b"".join([sequence.settings for sequence in sequences]))
    width = len(Settings._fields)
    uniforms = map(SequenceState.uniform, sequences, aheads or repeat(0))
    table[width - 1 :: width] = array("f", list(uniforms))
    return as_table(table, width)
