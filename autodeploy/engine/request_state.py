"""The engine's record of a request that has not ended."""

import time
from dataclasses import dataclass, field

import torch

from autodeploy.core.outputs import CompletionOutput, EngineOutput
from autodeploy.engine.request import Request
from autodeploy.engine.sequence_state import SequenceState


@dataclass
class RequestState:
    """An open request, with one sequence for each of its `n` or `best_of` answers."""

    request: Request
    sequences: list[SequenceState] = field(default_factory=list)
    num_unfinished: int = 0
    first_token_time: float | None = None

    def create_sequences(self) -> None:
        self.sequences = [SequenceState(self.request, index) for index in range(self.request.params.num_sequences)]
        self.num_unfinished = len(self.sequences)

    def take_output(self, changed: list[SequenceState]) -> EngineOutput:
        """Returns what the caller has not seen yet: of the `changed` sequences if it streams, and else of all."""
        request = self.request
        first = self.sequences[0]
        sequences = changed if request.streaming else self.sequences
        completions = [sequence.take_output() for sequence in sequences]
        if len(completions) > request.params.n:
            completions = _best_of(completions, request.params.n)
        output = EngineOutput(completions, not self.num_unfinished, cached_tokens=first.num_cached_tokens or 0)
        if first.context_logits and first.num_generated:  # By then all chunks of the prompt have given theirs.
            if len(first.context_logits) > 1:
                first.context_logits = [torch.cat(first.context_logits)]
            output.context_logits = first.context_logits[0]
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
