"""Advances the matchers of new and of slow grammars on other threads, so that the engine need not wait for them."""

import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from llguidance import LLExecutor

from autodeploy.engine.sequence_state import SequenceState
from autodeploy.engine.structured_output.grammar import Grammar

# A grammar's bitmasks are timed until enough of them show it to be quick. These bound their average CPU time.
QUICK_SECONDS = 0.0003  # Below it, they join the one call for all quick grammars.
AWAITED_SECONDS = 0.001  # Below it, a step waits a moment for them.
SLOW_SECONDS = 0.005  # Above it, they queue for one thread.
_TRIAL_MASKS = 8
_NEW_MASK_WEIGHT = 0.25
_WAIT_SECONDS = 0.005
_TURN_SECONDS = 0.05  # A grammar with many sequences then lets the next one have the thread.


@dataclass(slots=True)
class _Task:
    """A matcher that needs its next bitmask."""

    sequence: SequenceState
    tokens: list[int]  # All that the sequence has generated.
    has_new_token: bool  # Whether the matcher has yet to take the last of them.
    is_done: bool = False


@dataclass(slots=True)
class _Queue:
    """The tasks of one grammar. They share its lexer, so one job at a time works through them."""

    tasks: deque[_Task] = field(default_factory=deque)
    job: Future[None] | None = None


class _Pool:
    """Threads that work through the queues of grammars."""

    def __init__(self, num_threads: int) -> None:
        self._threads = ThreadPoolExecutor(num_threads, "autodeploy-matcher")
        self._executor = LLExecutor(num_threads)

    def start(self, queue: _Queue) -> None:
        queue.job = self._threads.submit(self._take_turn, queue.tasks)

    def _take_turn(self, tasks: deque[_Task]) -> None:
        end_time = time.monotonic() + _TURN_SECONDS
        while tasks and time.monotonic() < end_time:
            task = tasks.popleft()
            assert task.sequence.matcher
            try:
                self._run(task)
            except Exception as error:
                task.sequence.matcher.error = error
            task.is_done = True
            if task.sequence.matcher.error:  # The engine ends its request, which makes its other tasks needless.
                return

    def _run(self, task: _Task) -> None:
        matcher = task.sequence.matcher
        assert matcher
        if task.sequence.finish_reason:
            return
        if task.has_new_token:
            matcher.consume(task.tokens[-1], self._executor)
        start_time = time.thread_time()
        matcher.compute_bitmask()
        grammar = matcher.grammar
        grammar.mask_seconds += _NEW_MASK_WEIGHT * (time.thread_time() - start_time - grammar.mask_seconds)
        grammar.num_timed_masks += 1
        if matcher.ll_matcher.is_error():
            matcher.recover(task.tokens, self._executor)


class MatcherWorkers:
    """The threads for matchers whose grammar is not known to be quick. Only the engine's thread calls its methods.

    Slow grammars take turns on one thread, so any number of them takes one core, and delays no other grammar.

    Args:
        may_be_late: Whether sequences can sit out steps. If not, `wait_for` waits to the end, and no grammar is quick.
    """

    def __init__(self, may_be_late: bool) -> None:
        self._may_be_late = may_be_late
        self._pool = _Pool(2)
        self._slow_pool = _Pool(1)
        self._queues: dict[Grammar, _Queue] = {}
        self._tasks: dict[SequenceState, _Task] = {}

    def __bool__(self) -> bool:
        return bool(self._queues or self._tasks)

    def add(self, sequence: SequenceState, new_token: int | None = None, after: Future[None] | None = None) -> None:
        """Queues the work for a sequence's next bitmask. Its matcher is pending until that is collected.

        Args:
            sequence: The sequence.
            new_token: A token that is sampled, and that neither the sequence nor its matcher has yet.
            after: A job that is still using the grammar's lexer.
        """
        matcher = sequence.matcher
        assert matcher
        matcher.is_pending = True
        matcher.grammar.is_quick = False
        task = _Task(sequence, sequence.generated_token_ids, has_new_token=new_token is not None)
        if new_token is not None:
            task.tokens.append(new_token)
        self._tasks[sequence] = task
        queue = self._queues.setdefault(matcher.grammar, _Queue())
        queue.tasks.append(task)
        if after:
            queue.job = after

    def wait_for(self, sequences: list[SequenceState]) -> None:
        """Starts the queued work, waits a moment for that of these sequences, and collects those that are done."""
        grammars = {sequence.matcher.grammar for sequence in sequences if sequence.matcher}
        if self._may_be_late:
            self._start_jobs()
            awaited = [grammar for grammar in grammars if grammar.mask_seconds < AWAITED_SECONDS]
            num_tasks = sum(len(self._queues[grammar].tasks) for grammar in awaited if grammar in self._queues)
            wait(self._jobs(awaited), _WAIT_SECONDS + QUICK_SECONDS * num_tasks)
        else:
            while self._queues:
                wait(self._jobs(list(self._queues)))
                self._start_jobs()
        self._collect(sequences)
        self._start_jobs()

    def collect(self, is_idle: bool) -> list[SequenceState]:
        """Returns the unfinished sequences whose matcher is done by now. With `is_idle`, waits a moment for one."""
        self._start_jobs()
        if is_idle and not any(task.is_done for task in self._tasks.values()):
            wait(self._jobs(list(self._queues)), _WAIT_SECONDS, FIRST_COMPLETED)
        return self._collect(list(self._tasks))

    def _collect(self, sequences: list[SequenceState]) -> list[SequenceState]:
        collected = []
        for sequence in sequences:
            if not self._tasks[sequence].is_done:
                continue
            del self._tasks[sequence]
            assert sequence.matcher
            sequence.matcher.is_pending = False
            if sequence.finish_reason:
                sequence.matcher.close()
            else:
                collected.append(sequence)
        return collected

    def _jobs(self, grammars: list[Grammar]) -> list[Future[None]]:
        queues = [self._queues[grammar] for grammar in grammars if grammar in self._queues]
        return [queue.job for queue in queues if queue.job]

    def _start_jobs(self) -> None:
        """Starts a job for each free grammar that has tasks. One with none may have proved to be quick."""
        for grammar, queue in list(self._queues.items()):
            if queue.job and not queue.job.done():
                continue
            if not queue.tasks:
                del self._queues[grammar]
                is_proven = grammar.num_timed_masks >= _TRIAL_MASKS and grammar.mask_seconds < QUICK_SECONDS
                grammar.is_quick = is_proven and self._may_be_late
            elif grammar.mask_seconds > SLOW_SECONDS:
                self._slow_pool.start(queue)
            else:
                self._pool.start(queue)
