"""The engine's record of a request that has not ended."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from autodeploy.core.outputs import CompletionOutput, EngineOutput
from autodeploy.engine.request import Request
from autodeploy.engine.sequence_state import SequenceState

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class RequestState:
    """An open request, with a sequence for each of its `n` or `best_of` answers that has been needed so far."""

    request: Request
    sequences: list[SequenceState] = field(default_factory=list)
    suspended: list[SequenceState] = field(default_factory=list)  # Those that have left their slots to other requests.
    num_unfinished: int = 0  # It includes the answers that have no sequence yet.
    first_token_time: float | None = None
    context_logits: Tensor | None = None

    def __post_init__(self) -> None:
        self.num_unfinished = self.request.params.num_sequences

    @property
    def num_unmade(self) -> int:
        return self.request.params.num_sequences - len(self.sequences)

    def make_sequence(self) -> SequenceState:
        """Makes the sequence of the next answer."""
        prompt_scores = self.sequences[0].prompt_logprobs if self.sequences else None
        sequence = SequenceState(self.request, len(self.sequences), prompt_scores)
        self.sequences.append(sequence)
        return sequence

    def take_output(self, changed: list[SequenceState]) -> EngineOutput:
        """Returns what the caller has not seen yet: of the `changed` sequences if it streams, and else of all."""
        request = self.request
        first = self.sequences[0]
        sequences = changed if request.streaming else self.sequences
        completions = [sequence.take_output() for sequence in sequences]
        is_finished = not self.num_unfinished
        if is_finished:  # After an abort, some answers may never have begun.
            unmade = range(len(self.sequences), request.params.n)
            completions += [CompletionOutput(index, finish_reason="cancelled") for index in unmade]
        if len(completions) > request.params.n:
            completions = _best_of(completions, request.params.n)
        output = EngineOutput(completions, is_finished, cached_tokens=first.num_cached_tokens or 0)
        if request.params.return_context_logits:
            if first.context_logits and first.num_generated:  # By then all chunks of the prompt have given theirs.
                self.context_logits = first.context_logits.take()
            output.context_logits = self.context_logits
        return output

    def metrics(self) -> dict[str, float]:
        """Returns the request's latencies in seconds, under TensorRT-LLM's names."""
        now = time.monotonic()
        arrival_time = self.request.arrival_time
        scheduled_times = [sequence.scheduled_time for sequence in self.sequences if sequence.scheduled_time]
        metrics = {"e2e": now - arrival_time, "request_queue_time": min(scheduled_times, default=now) - arrival_time}
        if self.first_token_time:
            metrics["ttft"] = self.first_token_time - arrival_time
            num_generated = max(sequence.num_generated for sequence in self.sequences)
            if num_generated > 1:
                metrics["tpot"] = (now - self.first_token_time) / (num_generated - 1)
        return metrics


def _best_of(completions: list[CompletionOutput], n: int) -> list[CompletionOutput]:
    """Returns the `n` likeliest completions, numbered anew."""
    best = sorted(completions, key=lambda completion: -(completion.cumulative_logprob or 0))[:n]
    for index, completion in enumerate(best):
        completion.index = index
    return best
