"""The step loop: schedule, run the model, sample, and tell the callers."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, groupby

import torch

from autodeploy.core.outputs import EngineOutput
from autodeploy.core.step_input import StepInput
from autodeploy.engine.block_pool import BlockPool
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.lora_slots import LoraSlots
from autodeploy.engine.pooling_runner import PoolingRunner
from autodeploy.engine.request import Request
from autodeploy.engine.sampling.sampler import Sampled, Sampler
from autodeploy.engine.scheduler import Chunk, Scheduler
from autodeploy.engine.sequence import RequestState, SequenceState
from autodeploy.engine.spec_decode.runner import DraftRunner
from autodeploy.engine.spec_decode.speculator import Speculator
from autodeploy.engine.stats import DraftStats, StepStats
from autodeploy.errors import as_request_error


def _is_plain_decode(chunk: Chunk[SequenceState]) -> bool:
    """Just the last token that the sequence has generated. Most chunks are such, so they are packed in bulk."""
    request = chunk.sequence.request
    return (
        chunk.stop - chunk.start == chunk.num_sampled == 1
        and chunk.start >= len(request.prompt)
        and not request.mm_inputs
    )


class Engine:
    """Belongs to one thread."""

    def __init__(self, loaded_model: LoadedModel) -> None:
        config = self.config = loaded_model.config
        self.program = loaded_model.program
        self.position_axes = loaded_model.position_axes
        self.scheduler = Scheduler[SequenceState](
            BlockPool(loaded_model.num_blocks),
            config.cache.block_size,
            loaded_model.budget,
            reuse=config.cache.enable_block_reuse,
            chunked=config.enable_chunked_prefill,
            window=loaded_model.window,
            spare_ratio=config.spare_blocks_ratio,
        )
        self.sampler = Sampler(self.program)
        self.speculator = Speculator(loaded_model) if config.speculative_config else None
        self._runner = DraftRunner(loaded_model) if self.speculator else self.program
        self.adapters = LoraSlots(config.max_loras)
        self.tower = loaded_model.vision_encoder
        self.embedder = PoolingRunner(loaded_model)
        self.requests: dict[int, RequestState] = {}
        self.stats: deque[StepStats] = deque(maxlen=1000)
        self._in_flight: Sampled | None = None
        self._outbox: list[tuple[Request, EngineOutput]] = []
        self._num_steps = self._num_completed = self._num_accepted = 0

    @property
    def has_work(self) -> bool:
        return bool(self.requests or self._in_flight)

    def add(self, request: Request) -> None:
        entry = self.requests[request.id] = RequestState(request)
        with self._alone(entry):
            if request.mm_inputs and self.tower:
                self.tower.fill_from_cache(request.mm_inputs.tiles)
            for index in range(request.params.num_sequences):
                entry.sequences.append(sequence := SequenceState(request, index))
                entry.num_unfinished += 1
                self.sampler.add(sequence)
            if request.adapter:
                self.adapters.waiting[request] = None
            else:
                self._start(entry)
        self._send()

    def _start(self, entry: RequestState) -> None:
        for sequence in entry.sequences:
            self.scheduler.add(sequence)

    def _start_adapted(self) -> None:
        while request := self.adapters.next_ready():
            with self._alone(entry := self.requests[request.id]):
                self.adapters.take(request, self.program)
                self._start(entry)

    def abort(self, request_id: int) -> None:
        """Ends a request now with what it has, if it is still open."""
        if entry := self.requests.get(request_id):
            with self._alone(entry):
                self._post(entry, self._cancel(entry))
        self._send()

    @contextmanager
    def _alone(self, entry: RequestState) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(entry, error)

    def close(self) -> None:
        """Drops all that holds memory on the device."""
        self._in_flight, self.sampler, self.tower = None, Sampler(self.program), None
        if self.speculator:
            self.speculator.proposer.close()
        self.program.close()

    def step(self) -> None:
        """With overlap, this step is on the device before the host reads the tokens of the one before."""
        began = time.monotonic()
        num_preempted = self.scheduler.num_preempted
        self._start_adapted()
        draft_seconds = self.speculator.draft(self.scheduler) if self.speculator else 0.0
        chunks = scheduled = self.scheduler.schedule()
        if slots := self.adapters.slots:  # Rows with one adapter then share its tiles.
            chunks.sort(key=lambda chunk: slots.get(chunk.sequence.request, 0))
        if texts := [chunk for chunk in chunks if chunk.sequence.request.pooling]:
            self._embed(texts)
            chunks = [chunk for chunk in chunks if not chunk.sequence.request.pooling]
        if chunks:
            step, sampled = self._pack(chunks, began)
            logits = self._runner.forward(step, sampled)
        self._collect()
        if chunks:
            self._in_flight = self.sampler.sample(logits, chunks)
        if self.config.disable_overlap_scheduler:
            self._collect()
        if self.speculator and chunks:
            self._check_drafts(logits, chunks)
        if self.config.enable_iter_perf_stats:
            self._record(scheduled, began, self.scheduler.num_preempted - num_preempted, draft_seconds)
        self._send()
        if self.scheduler.stalled:
            self._encode(*self.scheduler.stalled)

    def _embed(self, chunks: list[Chunk[SequenceState]]) -> None:
        for sequence, update in self.embedder.run(chunks, self.adapters.slots):
            self._retire(entry := self.requests[sequence.request.id], sequence)
            self._close(entry, update)

    def _check_drafts(self, logits: torch.Tensor, chunks: list[Chunk[SequenceState]]) -> None:
        """Samples a further row of each sequence whose last token was the one guessed.

        A row is thus sampled only once all before it is certain, exactly as it would be in a step of its own.
        """
        confirmed = {chunk.sequence for chunk in chunks}
        while confirmed := {each for each in confirmed if each.num_pending and not each.finish_reason}:
            self._in_flight = self.sampler.sample(logits, chunks, confirmed)
            self._collect()

    def _encode(self, sequence: SequenceState, position: int) -> None:
        """One tile between two steps, so that the other requests keep moving."""
        if (entry := self.requests.get(sequence.request.id)) and (media := entry.request.mm_inputs) and self.tower:
            try:
                self.tower.encode_next(media.unencoded_tiles(position))
            except Exception as error:
                self._fail(entry, as_request_error(error, "The vision tower"))
                self._send()

    def _pack(self, chunks: list[Chunk[SequenceState]], now: float) -> tuple[StepInput, torch.Tensor | None]:
        """The step's input, and the tensor that holds those of its tokens which the host does not know yet."""
        step = StepInput(self.scheduler.block_size)
        in_flight = self._in_flight
        pending = dict(zip(in_flight.sequences, count(-1, -1), strict=False)) if in_flight else {}
        adapter_slots = self.adapters.slots
        axes = self.position_axes
        for is_decode, run in groupby(chunks, _is_plain_decode):
            if is_decode:
                self._pack_decodes(step, [chunk.sequence for chunk in run], pending)
                continue
            for chunk in run:
                sequence = chunk.sequence
                token_ids = sequence.token_ids[chunk.start : chunk.stop] + sequence.draft or [pending[sequence]]
                slots = sequence.state_slot, adapter_slots.get(sequence.request, 0)
                step.add(token_ids, chunk.start, sequence.block_table, chunk.num_logits, axes, *slots)
                if sequence.request.mm_inputs:
                    sequence.request.mm_inputs.add_to_step(step)
                entry = self.requests[sequence.request.id]
                entry.scheduled_time = entry.scheduled_time or now
        return step, in_flight.tokens if in_flight and pending else None

    def _pack_decodes(self, step: StepInput, sequences: list[SequenceState], pending: dict[SequenceState, int]) -> None:
        adapter_slots = self.adapters.slots
        step.add_decodes(
            [pending.get(each) or each.token_ids[-1] for each in sequences],
            [each.num_computed - 1 for each in sequences],
            [each.block_table for each in sequences],
            self.position_axes,
            [each.state_slot for each in sequences],
            [adapter_slots.get(each.request, 0) for each in sequences] if adapter_slots else [0] * len(sequences),
        )

    def _collect(self) -> None:
        sampled = self._in_flight
        self._in_flight = None
        if sampled is None:
            return
        tokens = sampled.read()
        for sequence, error in sampled.failures.items():
            if not sequence.finish_reason:
                self._fail(self.requests[sequence.request.id], error)
        for sequence, token in zip(sampled.sequences, tokens, strict=True):
            if not sequence.finish_reason:
                entry = self.requests[sequence.request.id]
                try:
                    self._take(entry, sequence, token)
                except Exception as error:  # As `_alone` does, without its cost for every token.
                    self._fail(entry, error)

    def _take(self, entry: RequestState, sequence: SequenceState, token: int) -> None:
        if sequence.draft and sequence.draft[0] == token:
            self.scheduler.confirm(sequence)
            self._num_accepted += 1
        else:
            self.scheduler.commit(sequence, [token])
        sequence.observe(token)
        entry.first_token_time = entry.first_token_time or time.monotonic()
        if sequence.finish_reason:
            self._retire(entry, sequence)
        if not entry.num_unfinished or (entry.request.streaming and sequence.is_due(self.config.stream_interval)):
            self._post(entry, [sequence])

    def _retire(self, entry: RequestState, sequence: SequenceState) -> None:
        if sequence in self.scheduler.running:
            self.program.forget(sequence.state_slot)
        self.scheduler.remove(sequence)
        self.sampler.remove(sequence)
        if self.speculator:
            self.speculator.proposer.remove(sequence)
        entry.num_unfinished -= 1

    def _cancel(self, entry: RequestState) -> list[SequenceState]:
        unfinished = [sequence for sequence in entry.sequences if not sequence.finish_reason]
        for sequence in unfinished:
            sequence.finish("cancelled")
            self._retire(entry, sequence)
        return unfinished

    def _fail(self, entry: RequestState, error: Exception) -> None:
        self._cancel(entry)
        self._close(entry, EngineOutput(finished=True, error=as_request_error(error, "The request")))

    def _close(self, entry: RequestState, update: EngineOutput) -> None:
        del self.requests[entry.request.id]
        self.adapters.release(entry.request)
        self._num_completed += 1
        if entry.request.params.return_perf_metrics or self.config.return_perf_metrics:
            update.metrics = entry.metrics()
        self._outbox.append((entry.request, update))

    def _post(self, entry: RequestState, changed: list[SequenceState]) -> None:
        update = entry.take_update(changed)
        if update.finished:
            self._close(entry, update)
        else:
            self._outbox.append((entry.request, update))

    def _send(self) -> None:
        """Last in a step, so that a caller who sees its request end also finds that step's stats."""
        outbox = self._outbox
        self._outbox = []
        for request, update in outbox:
            request.send(update)

    def _record(
        self, chunks: list[Chunk[SequenceState]], began: float, num_preempted: int, draft_seconds: float
    ) -> None:
        scheduler = self.scheduler
        pool = self.scheduler.pool
        prefills = [
            c.stop - c.start
            for c in chunks
            if c.start < len(c.sequence.request.prompt) or c.stop - c.start > max(1, c.num_sampled)
        ]
        drafts = [chunk.num_sampled - 1 for chunk in chunks if chunk.num_sampled > 1]
        self._num_steps += 1
        self.stats.append(
            StepStats(
                *(self._num_steps, time.time(), time.monotonic() - began),
                *(len(scheduler.running), len(scheduler.waiting), self._num_completed, scheduler.budget.sequences),
                *(len(chunks), len(prefills), sum(prefills), num_preempted),
                *(
                    pool.num_blocks,
                    pool.num_free,
                    scheduler.block_size,
                    scheduler.num_reused_blocks,
                    scheduler.num_missed_blocks,
                ),
                DraftStats(len(drafts), sum(drafts), self._num_accepted, draft_seconds) if self.speculator else None,
            )
        )
        self._num_completed = self._num_accepted = 0
