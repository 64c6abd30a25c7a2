"""Decides when each of a request's `n` or `best_of` sequences enters the scheduler."""

from autodeploy.config.engine_config import EngineConfig
from autodeploy.engine.model_runner import ModelRunner
from autodeploy.engine.output_processor import OutputProcessor
from autodeploy.engine.request_state import RequestState
from autodeploy.engine.scheduler import Scheduler
from autodeploy.engine.sequence_state import SequenceState


class ParallelSampling:
    """Makes a request's sequences as there is room for them, and passes them to the scheduler.

    The first sequence scores the prompt for all, so with `prompt_logprobs` the others wait for it. Under the fair
    policy, a request keeps more than half of the batch only while no other request needs those slots.
    """

    def __init__(
        self,
        config: EngineConfig,
        scheduler: Scheduler[SequenceState],
        runner: ModelRunner,
        output_processor: OutputProcessor,
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._output_processor = output_processor
        self._share = scheduler.budget.sequences  # The slots that a request never has to give up.
        if config.scheduling_policy == "fair":
            self._share -= self._share // 2

    def enqueue(self, state: RequestState) -> None:
        """Queues a new request, whose first sequence is made already."""
        params = state.request.params
        self._scheduler.add(state.sequences[0])
        if params.num_sequences > 1 and params.prompt_logprobs is None:
            self._add(state, self._surplus_slots(state), at_front=False)

    def rebalance(self) -> None:
        """Adds and suspends sequences of the requests that have begun to generate. Call it before each step."""
        for state in list(self._output_processor.begun_parallel_requests.values()):
            if state.num_unmade or state.suspended or state.num_unfinished > self._share:
                with self._output_processor.fail_on_error(state):
                    self._rebalance(state)

    def _rebalance(self, state: RequestState) -> None:
        # One may have ended with a token that was in flight.
        state.suspended = [sequence for sequence in state.suspended if not sequence.finish_reason]
        num_slots = self._surplus_slots(state)
        if num_slots > 0:
            self._add(state, num_slots, at_front=True)
        elif num_slots < 0:
            self._suspend(state, -num_slots)

    def _surplus_slots(self, state: RequestState) -> int:
        """Returns how many more sequences the request may have in the scheduler. It is negative for too many."""
        scheduler = self._scheduler
        num_own = state.num_unfinished - state.num_unmade - len(state.suspended)
        num_unwanted = scheduler.budget.sequences - len(scheduler.running) - len(scheduler.waiting)
        return max(self._share - num_own, num_unwanted)

    def _add(self, state: RequestState, count: int, at_front: bool) -> None:
        sequences: list[SequenceState] = []
        while len(sequences) < count and state.suspended:
            sequences.append(state.suspended.pop())
        while len(sequences) < count and state.num_unmade:
            sequence = state.make_sequence()
            self._runner.add_sequence(sequence)
            self._scheduler.copy_block_hashes(state.sequences[0], sequence)
            sequences.append(sequence)
        if at_front:
            sequences.reverse()
        for sequence in sequences:
            self._scheduler.add(sequence, at_front)

    def _suspend(self, state: RequestState, count: int) -> None:
        """Takes the request's youngest sequences out of the scheduler."""
        scheduler = self._scheduler
        scheduled = [each for each in state.sequences if each in scheduler.running or each in scheduler.waiting]
        for sequence in reversed(scheduled[-count:]):
            scheduler.suspend(sequence)
            state.suspended.append(sequence)
