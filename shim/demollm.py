"""The executor to debug a model with: a plain batch loop in the caller's thread, with no scheduler and no reuse."""

import os
import threading
import time
from array import array
from collections.abc import Iterator
from typing import NoReturn

import torch

from autodeploy.core.outputs import EngineOutput
from autodeploy.core.step_input import StepInput
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.lora_slots import LoraSlots
from autodeploy.engine.pooling_runner import PoolingRunner
from autodeploy.engine.request import Request
from autodeploy.engine.sampling.sampler import Sampler
from autodeploy.engine.scheduler import Chunk
from autodeploy.engine.sequence import RequestState, SequenceState
from autodeploy.errors import OptionError, RankError, RequestError, as_request_error

UNASKED_LOGITS_BYTES = 512 * 2**20  # For one call. With a large vocabulary, 2,000 tokens have a gigabyte of logits.


class DemoGenerationExecutor:
    def __init__(self, loaded_model: LoadedModel) -> None:
        self.loaded_model = loaded_model
        self.config = loaded_model.config
        self._open: dict[int, RequestState] = {}  # Each of these is owed a final update.
        self._adapters = LoraSlots(self.config.max_loras)
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._stopped: str | None = None  # Why no more requests are taken.
        self.failure: BaseException | None = None

    def submit(self, requests: list[Request]) -> None:
        """Returns when all have ended. An error of the model itself reaches the caller as it is, for a debugger."""
        if os.getpid() != self._pid:
            raise RuntimeError("An LLM does not survive a fork. Make it in the process that uses it.")
        with self._lock, torch.no_grad():
            if self._stopped:
                raise (RankError if self.failure else RuntimeError)(f"{self._stopped} Make a new LLM.")
            if self._open:
                raise RuntimeError("DemoLLM cannot take a request from inside one of its own steps.")
            callers_threads = torch.get_num_threads()
            try:
                torch.set_num_threads(self.config.num_threads)
                for batch in self._batches(self._admit(requests)):
                    self._run(batch)
            except RankError as error:
                self.fail(error)
                for entry in list(self._open.values()):
                    self._fail(entry, error)
            finally:
                torch.set_num_threads(callers_threads)
                self._adapters.release_all()
                unfinished = self._open
                self._open = {}
                for entry in unfinished.values():
                    entry.request.send(
                        EngineOutput(finished=True, error=RequestError(self._stopped or "It was cut short."))
                    )

    def _admit(self, requests: list[Request]) -> list[SequenceState]:
        room = UNASKED_LOGITS_BYTES // (4 * self.loaded_model.num_logits)
        for request in requests:
            if len(request.prompt) <= room:
                request.params.return_context_logits, room = True, room - len(request.prompt)
            sequences = [SequenceState(request, index) for index in range(request.params.num_sequences)]
            self._open[request.id] = RequestState(request, sequences, len(sequences))
        return [sequence for entry in self._open.values() for sequence in entry.sequences]

    def _batches(self, sequences: list[SequenceState]) -> Iterator[list[SequenceState]]:
        """Each sequence gets the blocks for its full length at once, so none ever runs out."""
        batch = list[SequenceState]()
        used = 0
        for sequence in sequences:
            count = -(-sequence.max_length // self.config.cache.block_size)
            is_full = len(batch) == self.loaded_model.budget.sequences or used + count > self.loaded_model.num_blocks
            if is_full or not self._adapters.has_room(sequence.request):
                yield batch
                batch = []
                used = 0
                self._adapters.release_all()
            self._adapters.take(sequence.request, self.loaded_model.program)
            sequence.state_slot = len(batch)
            sequence.block_table = array("i", range(used, used + count))
            batch.append(sequence)
            used += count
        yield batch

    def _run(self, batch: list[SequenceState]) -> None:
        """The prompts one after another, and then a token for every sequence in each step."""
        sampler = Sampler(self.loaded_model.program)
        for sequence in batch:
            if entry := self._open.get(sequence.request.id):
                entry.scheduled_time = entry.scheduled_time or time.monotonic()
                self._encode_images(entry)
                sampler.add(sequence)
            while not (sequence.finish_reason or sequence.num_generated or self._stopped):
                self._step([sequence], sampler)
        while not self._stopped and (running := [sequence for sequence in batch if not sequence.finish_reason]):
            self._step(running, sampler)
        for sequence in batch:
            sampler.program.forget(sequence.state_slot)

    def _encode_images(self, entry: RequestState) -> None:
        media = entry.request.mm_inputs
        tower = self.loaded_model.vision_encoder
        try:
            while media and tower and not self._stopped and (tiles := media.unencoded_tiles(0)):
                tower.encode_next(tiles)
        except Exception as error:
            self._fail(entry, as_request_error(error, "The vision tower"))

    def _step(self, sequences: list[SequenceState], sampler: Sampler) -> None:
        step = StepInput(self.config.cache.block_size)
        chunks = [self._pack(sequence, step) for sequence in sequences]
        if sequences[0].request.pooling:  # It ends with its prompt, so it runs alone.
            for sequence, update in PoolingRunner(self.loaded_model).run(chunks, self._adapters.slots):
                sequence.finish("stop")
                self._send(self._open[sequence.request.id], update)
            return
        logits = self.loaded_model.program.forward(step)
        sampled = sampler.sample(logits, chunks)
        tokens = sampled.read()
        for sequence, error in sampled.failures.items():
            if isinstance(error.__cause__, KeyboardInterrupt):  # Ctrl-C came inside a logits processor.
                raise error.__cause__ from None
            if entry := self._open.get(sequence.request.id):
                self._fail(entry, error)
        for sequence, token in zip(sampled.sequences, tokens, strict=True):
            if entry := self._open.get(sequence.request.id):
                try:
                    self._take(entry, sequence, token)
                except Exception as error:
                    self._fail(entry, error)

    def _pack(self, sequence: SequenceState, step: StepInput) -> Chunk[SequenceState]:
        """Adds as many of the sequence's new tokens as a step holds, without cutting through an image's span."""
        budget = self.loaded_model.budget
        axes = self.loaded_model.position_axes
        start = sequence.num_computed
        length = len(sequence.token_ids)
        first_logit = max(start, sequence.logits_from)
        stop = min(length, start + budget.tokens, first_logit + budget.logit_rows)
        if span := sequence.span_across(start + 1) or sequence.span_across(stop):
            stop = span.stop
        sequence.num_computed = stop
        num_logits = max(0, stop - first_logit)
        slots = sequence.state_slot, self._adapters.slots.get(sequence.request, 0)
        step.add(sequence.token_ids[start:stop], start, sequence.block_table, num_logits, axes, *slots)
        if sequence.request.mm_inputs:
            sequence.request.mm_inputs.add_to_step(step)
        return Chunk(sequence, start, stop, num_logits, num_sampled=int(stop == length))

    def _take(self, entry: RequestState, sequence: SequenceState, token: int) -> None:
        sequence.token_ids.append(token)
        sequence.observe(token)
        entry.first_token_time = entry.first_token_time or time.monotonic()
        entry.num_unfinished -= sequence.finish_reason is not None
        if not entry.num_unfinished or (entry.request.streaming and sequence.is_due(self.config.stream_interval)):
            self._send(entry, entry.take_update([sequence]))

    def _fail(self, entry: RequestState, error: Exception) -> None:
        for sequence in entry.sequences:
            sequence.finish("cancelled")
        self._send(entry, EngineOutput(finished=True, error=as_request_error(error, "The request")))

    def _send(self, entry: RequestState, update: EngineOutput) -> None:
        if update.finished:
            del self._open[entry.request.id]
            if entry.request.params.return_perf_metrics or self.config.return_perf_metrics:
                update.metrics = entry.metrics()
        entry.request.send(update)

    def fail(self, error: Exception) -> None:
        self._stopped = str(error)
        self.failure = error

    def abort(self, request_id: int) -> None:
        """A request has ended before its caller can ask for this."""

    def drain_stats(self, timeout: float | None) -> NoReturn:
        raise OptionError("DemoLLM has no scheduler, so get_stats() is not supported. Use return_perf_metrics, or LLM.")

    def shutdown(self) -> None:
        self._stopped = self._stopped or "The LLM was shut down."
        with self._lock:  # A loop in another thread ends after its step.
            if loaded_model := vars(self).pop("loaded_model", None):
                loaded_model.program.close()
