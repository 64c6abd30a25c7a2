"""What requests do to their logits before a token is drawn. Each kind of edit takes all of a step's rows at once."""

from array import array
from collections import Counter

import numpy
import torch
from torch import Tensor

from autodeploy.backends.program import Program, aligned
from autodeploy.config.sampling_params import as_list
from autodeploy.engine.sequence import SequenceState
from autodeploy.errors import RequestError, as_request_error


class LogitsProcessors:
    """It follows the tokens as they come, so a step costs the host the same however long the texts are."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._penalties = _Penalties(program)
        self._processed: set[SequenceState] = set()
        self._biases: dict[SequenceState, Tensor] = {}
        self._bans: dict[SequenceState, _Bans] = {}

    def __bool__(self) -> bool:
        return bool(self._processed or self._biases or self._penalties.histories or self._bans)

    def add(self, sequence: SequenceState) -> None:
        request = sequence.request
        params = sequence.request.params
        if params.logits_processor:
            self._processed.add(sequence)
        if request.bias is not None:
            self._biases[sequence] = self._program.upload(request.bias)
        if params.repetition_penalty not in (None, 1) or params.presence_penalty or params.frequency_penalty:
            self._penalties.histories[sequence] = _History(sequence)
        if params.min_tokens or params.no_repeat_ngram_size or request.bad_words:
            self._bans[sequence] = _Bans(sequence)

    def remove(self, sequence: SequenceState) -> None:
        self._processed.discard(sequence)
        self._biases.pop(sequence, None)
        self._penalties.remove(sequence)
        self._bans.pop(sequence, None)

    def __call__(self, logits: Tensor, sequences: list[SequenceState]) -> dict[SequenceState, RequestError]:
        """Edits a row for each sequence in place: the caller's processors, then the bias, the penalties and the bans.

        Returns the sequences whose processors have failed.
        """
        failures = {}
        for row, sequence in enumerate(sequences if self._processed else ()):
            try:
                if sequence in self._processed:
                    _run_processors(sequence, logits[row])
            except BaseException as error:  # On this thread even a SystemExit or a cancellation is the processor's own.
                failures[sequence] = as_request_error(error, "The request's logits_processor")
        if self._biases:
            self._add_biases(logits, sequences)
        if self._penalties.histories:
            self._penalties(logits, sequences)
        if self._bans:
            self._ban(logits, sequences)
        return failures

    def _add_biases(self, logits: Tensor, sequences: list[SequenceState]) -> None:
        if rows := array("i", [row for row, sequence in enumerate(sequences) if sequence in self._biases]):
            biases = torch.stack([self._biases[sequences[row]] for row in rows])
            logits.index_add_(0, self._program.upload_table(rows, 1).view(-1), biases)

    def _ban(self, logits: Tensor, sequences: list[SequenceState]) -> None:
        tokens = array("i")
        counts = []
        for sequence in sequences:
            before = len(tokens)
            if bans := self._bans.get(sequence):
                bans.add_to(tokens)
            counts.append(len(tokens) - before)
        pairs = numpy.stack([numpy.repeat(numpy.arange(len(counts)), counts), tokens])
        pairs = pairs.compress(pairs[1] < logits.shape[1], axis=1)  # A prompt may hold tokens that have no logit.
        if pairs.size:
            rows, columns = self._program.upload(torch.from_numpy(pairs))
            logits.index_put_((rows, columns), logits.new_full((), -torch.inf))


def _run_processors(sequence: SequenceState, logits: Tensor) -> None:
    view = logits.view(1, 1, -1)
    stream = torch.cuda.current_stream(logits.device).cuda_stream if logits.is_cuda else None
    for processor in as_list(sequence.request.params.logits_processor):
        result = processor(sequence.request.id, view, [list(sequence.token_ids)], stream, None)
        if result is not None and result is not view:
            view.copy_(torch.as_tensor(result))


class _History:
    """How often each token of one sequence has occurred. One in the ignored start of the prompt counts as 0."""

    def __init__(self, sequence: SequenceState) -> None:
        params = sequence.request.params
        penalties = params.repetition_penalty or 1, params.presence_penalty or 0, params.frequency_penalty or 0
        self.token_ids = sequence.token_ids
        self.penalties = array("f", penalties)
        self.num_ignored = max(0, min(params.prompt_ignore_length or 0, len(sequence.request.prompt)))
        self.slot: int | None = None  # Of the table on the device, from its first token on.
        self.num_seen = 0
        self.entries: dict[int, int] = {}  # Where each token is in `counts`, and in the slot.
        self.counts: list[int] = []

    def count_all(self, width: int, changes: "array[int]") -> None:
        counts = dict.fromkeys(self.token_ids[: self.num_ignored], 0) | Counter(self.token_ids[self.num_ignored :])
        if max(counts) >= width:
            counts = {token: count for token, count in counts.items() if token < width}
        self.entries = dict(zip(counts, range(len(counts)), strict=True))
        self.counts = list(counts.values())
        columns = numpy.full(len(counts), self.slot), numpy.arange(len(counts)), list(counts), self.counts
        changes.frombytes(numpy.column_stack(columns).astype(numpy.int32).tobytes())


class _Penalties:
    """The counts stay on the device. A step sends the one entry of each row that its last token has changed."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.histories: dict[SequenceState, _History] = {}
        self._seen = torch.empty(0, 0, 2, dtype=torch.int32, device=program.device)  # As `ops.logits.penalize` has it.
        self._free_slots: list[int] = []
        self._num_slots = 0

    def remove(self, sequence: SequenceState) -> None:
        if (history := self.histories.pop(sequence, None)) and history.slot is not None:
            self._free_slots.append(history.slot)

    def __call__(self, logits: Tensor, sequences: list[SequenceState]) -> None:
        changes = array("i")
        table = array("i")
        penalties = array("f")
        for row, history in enumerate(map(self.histories.get, sequences)):
            if history is None:
                continue
            token_ids = history.token_ids
            counts = history.counts
            if history.slot is not None and len(token_ids) == history.num_seen + 1:
                entry = history.entries.setdefault(token_ids[-1], len(counts))
                if entry == len(counts):
                    counts.append(0)
                counts[entry] += 1
                changes.fromlist([history.slot, entry, token_ids[-1], counts[entry]])
            else:
                history.slot = self._take_slot() if history.slot is None else history.slot
                history.count_all(logits.shape[1], changes)
            history.num_seen = len(token_ids)
            if history.counts:
                table.fromlist([row, history.slot, len(history.counts)])
                penalties += history.penalties
        if not table:
            return
        program = self._program
        longest = max(table[2::3])
        self._make_room(longest)
        slots, entries, pairs = program.upload_table(changes, 4).split([1, 1, 2], 1)
        self._seen.index_put_((slots, entries), pairs.unsqueeze(1))
        operands = program.upload_table(table, 3), program.upload_table(penalties, 3)
        program.logit_kernels.penalize(logits, self._seen[:, :longest], *operands)

    def _take_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        self._num_slots += 1
        return self._num_slots - 1

    def _make_room(self, num_entries: int) -> None:
        old = self._seen
        slots, entries, _ = old.shape
        if self._num_slots > slots or num_entries > entries:
            new_slots = slots if self._num_slots <= slots else aligned(self._num_slots)
            new_entries = entries if num_entries <= entries else aligned(num_entries + num_entries // 2, 256)
            self._seen = old.new_empty(new_slots, new_entries, 2)
            self._seen[:slots, :entries] = old


class _Bans:
    """The tokens that one sequence may not take next."""

    def __init__(self, sequence: SequenceState) -> None:
        request = sequence.request
        self._token_ids = sequence.token_ids
        self._ngram_size = request.params.no_repeat_ngram_size
        self._shortest = len(request.prompt) + (request.params.min_tokens or 0)
        self._endings = array("i", request.final_ids)
        # By the length of a run of tokens: what may not follow each such run.
        self._workers: dict[int, dict[tuple[int, ...], array[int]]] = {}
        for *run, token in request.bad_words:
            self._workers.setdefault(len(run), {}).setdefault(tuple(run), array("i")).append(token)
        self._ngrams: set[tuple[int, ...]] = set()
        self._num_seen = 0

    def add_to(self, banned: "array[int]") -> None:
        token_ids = self._token_ids
        if self._ngram_size:
            self._ban_repeats(self._ngram_size)
        for length, workers in self._workers.items():
            if tokens := workers.get(tuple(token_ids[-length:]) if length else ()):
                banned += tokens
        if len(token_ids) < self._shortest:
            banned += self._endings

    def _ban_repeats(self, size: int) -> None:
        token_ids = self._token_ids
        workers = self._workers.setdefault(size - 1, {})
        for stop in range(max(size, self._num_seen + 1), len(token_ids) + 1):
            if (ngram := tuple(token_ids[stop - size : stop])) not in self._ngrams:
                self._ngrams.add(ngram)
                workers.setdefault(ngram[:-1], array("i")).append(ngram[-1])
        self._num_seen = len(token_ids)
