"""The executor to debug a model with: a plain batch loop in the caller's thread, with no scheduler and no reuse."""

import threading
import time
from array import array
from collections.abc import Iterator
from typing import NoReturn

import torch

from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.model_runner import ModelRunner
from autodeploy.engine.output_processor import OutputProcessor
from autodeploy.engine.request import Request
from autodeploy.engine.sampling.sampler import SamplerOutput
from autodeploy.engine.sequence import Chunk
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.errors import OptionError, RankError, RequestError
from autodeploy.executor.base import SHUT_DOWN, OpenRequests

UNASKED_LOGITS_BYTES = 512 * 2**20  # For one call. With a large vocabulary, 2,000 tokens have a gigabyte of logits.


class DemoGenerationExecutor:
    """The `GenerationExecutor` of `DemoLLM`.

    It uses the engine's `ModelRunner` and `OutputProcessor`. In place of the scheduler it has fixed batches, each of
    which runs to its end.
    """

    def __init__(self, loaded_model: LoadedModel) -> None:
        self.config = loaded_model.config
        self.runner: ModelRunner | None = ModelRunner(loaded_model)  # None after `shutdown`.
        self._budget = loaded_model.budget
        self._num_blocks = loaded_model.num_blocks
        self._num_logits = loaded_model.num_logits
        self._requests = OpenRequests()
        self._lock = threading.RLock()  # Held for a whole call, so calls from several threads take turns.

    @property
    def failure(self) -> BaseException | None:
        return self._requests.failure

    @property
    def _is_stopped(self) -> bool:
        return self._requests.stop_reason is not None

    def submit(self, requests: list[Request]) -> None:
        """Runs the requests to their end. An error of the model itself reaches the caller as it is, for a debugger."""
        self._requests.process.check()
        with self._lock, torch.no_grad():
            if self._requests:
                raise RuntimeError("DemoLLM cannot take a request from inside one of its own steps.")
            callers_num_threads = torch.get_num_threads()
            try:
                self._requests.add(requests)
                torch.set_num_threads(self.config.num_threads)
                self._run(requests)
            finally:
                torch.set_num_threads(callers_num_threads)
                self._requests.fail_all()  # Those that an exception or a stop has left open.

    def _run(self, requests: list[Request]) -> None:
        runner = self.runner
        assert runner
        self._ask_for_context_logits(requests)
        output_processor = OutputProcessor(self.config, runner, scheduler=None)
        sequences = []
        for request in requests:
            state = output_processor.add(request)
            sequences += [state.make_sequence() for _ in range(request.params.num_sequences)]
        try:
            for batch in self._batches(sequences, runner):
                self._run_batch(batch, runner, output_processor)
        except RankError as error:
            self.fail(error)
        finally:
            runner.reset()

    def _ask_for_context_logits(self, requests: list[Request]) -> None:
        """Turns on `return_context_logits` for the prompts whose logits fit in `UNASKED_LOGITS_BYTES`."""
        rows_left = UNASKED_LOGITS_BYTES // (4 * self._num_logits)
        for request in requests:
            if len(request.prompt) <= rows_left:
                request.params.return_context_logits = True
                rows_left -= len(request.prompt)

    def _batches(self, sequences: list[SequenceState], runner: ModelRunner) -> Iterator[list[SequenceState]]:
        """Yields one batch at a time. Each sequence gets the blocks for its full length, so none ever runs out."""
        batch: list[SequenceState] = []
        num_used_blocks = 0
        for sequence in sequences:
            num_blocks = -(-sequence.max_length // self.config.cache.block_size)
            is_full = len(batch) == self._budget.sequences or num_used_blocks + num_blocks > self._num_blocks
            if is_full or not runner.lora_slots.has_room(sequence.request):
                yield batch
                runner.reset()
                batch = []
                num_used_blocks = 0
            runner.lora_slots.acquire(sequence.request)
            sequence.state_slot = len(batch)
            sequence.block_table = array("i", range(num_used_blocks, num_used_blocks + num_blocks))
            batch.append(sequence)
            num_used_blocks += num_blocks
        yield batch

    def _run_batch(self, batch: list[SequenceState], runner: ModelRunner, output_processor: OutputProcessor) -> None:
        """Runs the prompts one after another, and then a token for every sequence in each step."""
        for sequence in batch:
            if sequence.finish_reason:  # Its request has failed in another of its sequences.
                continue
            sequence.scheduled_time = time.monotonic()
            runner.add_sequence(sequence)
            self._encode_images(sequence.request, runner, output_processor)
            while not (sequence.finish_reason or sequence.num_generated or self._is_stopped):
                self._step([sequence], runner, output_processor)
        while not self._is_stopped:
            running = [sequence for sequence in batch if not sequence.finish_reason]
            if not running:
                break
            # One that must be computed again runs alone, as its prompt did.
            behind = [
                each for each in running if each.num_tokens > min(each.num_computed_tokens + 1, each.max_valid_tokens)
            ]
            self._step(behind[:1] or running, runner, output_processor)
        for sequence in batch:
            runner.program.forget(sequence.state_slot)

    def _encode_images(self, request: Request, runner: ModelRunner, output_processor: OutputProcessor) -> None:
        if not (request.mm_inputs and runner.vision_encoder):
            return
        try:
            while request.mm_inputs.unencoded_tiles(0) and not self._is_stopped:
                runner.encode_next_tile(request, 0)
        except RequestError as error:
            output_processor.fail(output_processor.requests[request.id], error)
            output_processor.flush()

    def _step(self, sequences: list[SequenceState], runner: ModelRunner, output_processor: OutputProcessor) -> None:
        """Runs one forward pass. It is the place for a breakpoint: see `chunks` and `model_output.logits`."""
        chunks = [self._next_chunk(sequence) for sequence in sequences]
        model_output = runner.forward(chunks)
        output_processor.process_embeddings(model_output.embeddings)
        sampled = runner.sample(model_output)
        if sampled:
            _reraise_keyboard_interrupt(sampled)
            output_processor.process_tokens(sampled)
        output_processor.flush()

    def _next_chunk(self, sequence: SequenceState) -> Chunk[SequenceState]:
        """Returns as many of the sequence's new tokens as a step holds, and counts them as computed."""
        if sequence.num_tokens > sequence.max_valid_tokens:
            sequence.update_rope()
            sequence.logits_from = sequence.num_computed_tokens
            sequence.num_computed_tokens = 0
        start = sequence.num_computed_tokens
        stop = min(sequence.num_tokens, sequence.chunk_limit(self._budget.tokens, self._budget.logit_rows))
        num_logits = max(0, stop - max(start, sequence.logits_from))
        num_sampled = 1 if stop == sequence.num_tokens else 0
        sequence.num_computed_tokens = stop
        sequence.num_pending_tokens += num_sampled
        return Chunk(sequence, start, stop, num_logits, num_sampled)

    def fail(self, error: Exception) -> None:
        """Stops the executor with this error. A loop that is running ends after its step."""
        self._requests.stop(str(error), error)

    def abort(self, request_id: int) -> None:
        """Does nothing: a request has ended before its caller can ask for this."""

    def counters(self) -> None:
        """There is no scheduler to ask."""

    def drain_stats(self, timeout: float | None) -> NoReturn:
        raise OptionError("DemoLLM has no scheduler, so get_stats() is not supported. Use return_perf_metrics, or LLM.")

    def run_when_idle(self, commands: object) -> NoReturn:
        raise OptionError("DemoLLM cannot update weights, sleep or reset a prefix cache. Use LLM.")

    def shutdown(self) -> None:
        self._requests.stop(SHUT_DOWN)
        with self._lock:  # A loop in another thread ends after its step.
            runner = self.runner
            self.runner = None
            if runner:
                runner.close()


def _reraise_keyboard_interrupt(sampled: SamplerOutput) -> None:
    """Raises a Ctrl-C that came inside a logits processor. The sampler has taken it for that request's failure."""
    for error in sampled.failures.values():
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__ from None
