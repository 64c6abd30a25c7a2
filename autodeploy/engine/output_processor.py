"""Turns a step's results into outputs for the callers."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from autodeploy.config.engine_config import EngineConfig
from autodeploy.core.outputs import EngineOutput
from autodeploy.engine.model_runner import ModelRunner
from autodeploy.engine.pooling_runner import EmbeddingResult
from autodeploy.engine.request import Request
from autodeploy.engine.request_state import RequestState
from autodeploy.engine.sampling.sampler import SamplerOutput
from autodeploy.engine.scheduler import Scheduler
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.errors import as_request_error


class OutputProcessor:
    """Keeps the open requests: it appends their tokens, ends them, and queues their outputs until `flush`.

    Args:
        config: The engine's options.
        runner: Is told when a sequence or a request ends.
        scheduler: Gets back the blocks of a sequence that ends. `DemoLLM` has none, and frees whole batches.
    """

    def __init__(self, config: EngineConfig, runner: ModelRunner, scheduler: Scheduler[SequenceState] | None) -> None:
        self._stream_interval = config.stream_interval
        self._return_perf_metrics = config.return_perf_metrics
        self._runner = runner
        self._scheduler = scheduler
        self._queued: list[tuple[Request, EngineOutput]] = []
        self.requests: dict[int, RequestState] = {}
        self.begun_parallel_requests: dict[int, RequestState] = {}  # Those with several answers, and a first token.
        self.num_completed_requests = 0
        self.num_accepted_draft_tokens = 0

    def add(self, request: Request) -> RequestState:
        """Opens a request. Its state has no sequences yet."""
        state = RequestState(request)
        self.requests[request.id] = state
        return state

    def process_tokens(self, sampled: SamplerOutput) -> None:
        """Waits for the sampled tokens, and appends each to its sequence. A sequence that has ended takes none."""
        tokens = sampled.read()
        requests = self.requests
        for sequence, error in sampled.failures.items():
            if not sequence.finish_reason:
                self.fail(requests[sequence.request.id], error)
        for sequence, token in zip(sampled.sequences, tokens, strict=True):
            if sequence.finish_reason:
                continue
            request = sequence.request
            state = requests[request.id]
            try:  # As `fail_on_error`, without its cost for every token.
                if sequence.draft_token_ids and sequence.draft_token_ids[0] == token:
                    sequence.accept_draft_token()
                    self.num_accepted_draft_tokens += 1
                else:
                    sequence.commit_tokens([token])
                sequence.process_new_token(token)
                if state.first_token_time is None:
                    state.first_token_time = time.monotonic()
                    if request.params.num_sequences > 1:
                        self.begun_parallel_requests[request.id] = state
                if sequence.finish_reason:
                    self._free_sequence(state, sequence)
                if not state.num_unfinished or (request.streaming and sequence.should_stream(self._stream_interval)):
                    self._queue_output(state, state.take_output([sequence]))
            except Exception as error:
                self.fail(state, error)

    def process_late_matchers(self, sequences: list[SequenceState]) -> None:
        """Checks the stop conditions that had to wait for the matchers of these sequences."""
        for sequence in sequences:
            if sequence.finish_reason or not sequence.matcher:
                continue
            state = self.requests[sequence.request.id]
            with self.fail_on_error(state):
                sequence.check_matcher(sequence.matcher)
                if sequence.finish_reason:
                    self._free_sequence(state, sequence)
                    if not state.num_unfinished or state.request.streaming:
                        self._queue_output(state, state.take_output([sequence]))

    def process_embeddings(self, embeddings: list[EmbeddingResult]) -> None:
        """Ends the requests whose embedding is complete."""
        for sequence, output in embeddings:
            state = self.requests[sequence.request.id]
            sequence.finish("stop")
            self._free_sequence(state, sequence)
            self._queue_output(state, output)

    def abort(self, request_id: int) -> None:
        """Ends a request with what it has generated, if it is still open."""
        state = self.requests.get(request_id)
        if state is None:
            return
        with self.fail_on_error(state):
            cancelled = self._cancel_sequences(state)
            self._queue_output(state, state.take_output(cancelled))

    def fail(self, state: RequestState, error: Exception) -> None:
        """Ends an open request with an error."""
        self._cancel_sequences(state)
        self._queue_output(state, EngineOutput(finished=True, error=as_request_error(error, "The request")))

    @contextmanager
    def fail_on_error(self, state: RequestState) -> Iterator[None]:
        """Makes an exception in the block fail this request, and no other."""
        try:
            yield
        except Exception as error:
            self.fail(state, error)

    def flush(self) -> None:
        """Sends the queued outputs to their callers."""
        queued = self._queued
        self._queued = []
        for request, output in queued:
            request.send(output)

    def _cancel_sequences(self, state: RequestState) -> list[SequenceState]:
        """Ends the request's unfinished sequences, and returns them."""
        unfinished = [sequence for sequence in state.sequences if not sequence.finish_reason]
        for sequence in unfinished:
            sequence.finish("cancelled")
            self._free_sequence(state, sequence)
        state.num_unfinished = 0
        return unfinished

    def _free_sequence(self, state: RequestState, sequence: SequenceState) -> None:
        if self._scheduler:
            if sequence in self._scheduler.running:  # Otherwise the state slot is not its own.
                self._runner.program.forget(sequence.state_slot)
            self._scheduler.remove(sequence)
        self._runner.remove_sequence(sequence)
        state.num_unfinished -= 1

    def _queue_output(self, state: RequestState, output: EngineOutput) -> None:
        """Queues an output. A final one also closes the request."""
        request = state.request
        if output.finished:
            del self.requests[request.id]
            self.begun_parallel_requests.pop(request.id, None)
            self._runner.lora_slots.release(request)
            self.num_completed_requests += 1
            if request.params.return_perf_metrics or self._return_perf_metrics:
                output.metrics = state.metrics()
        self._queued.append((request, output))
