"""Joins the outputs of a request that runs again to those that its caller already has.

The request is repeated from its start, with the same seed. On the CPU kernels it then makes the same tokens in any
batch, and the state of its grammar, penalties, stop strings and detokenizer is rebuilt with them.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from autodeploy.core.outputs import CompletionOutput, EngineOutput
from autodeploy.errors import RequestError


@dataclass
class _Extent:
    """How much there is of an answer."""

    tokens: int = 0
    characters: int = 0
    logprobs: int = 0
    prompt_logprobs: int = 0
    has_ended: bool = False

    def after(self, output: CompletionOutput) -> "_Extent":
        return _Extent(
            self.tokens + len(output.token_ids),
            self.characters + len(output.text),
            self.logprobs + len(output.logprobs),
            self.prompt_logprobs + len(output.prompt_logprobs),
            output.finish_reason is not None,
        )


@dataclass
class _Answer:
    """One answer: what the caller has of it, and how far the current attempt has come."""

    token_ids: list[int] = field(default_factory=list)
    delivered: _Extent = field(default_factory=_Extent)
    received: _Extent = field(default_factory=_Extent)

    def take_new(self, output: CompletionOutput) -> CompletionOutput | None:
        """Returns the part of an output that the caller lacks, if there is one."""
        start = self.received
        known = self.delivered
        end = self.received = start.after(output)
        if start != known:
            self._check(output, start, end)
            is_behind = end.tokens < known.tokens or end.characters < known.characters
            if is_behind or known.has_ended or end == known:
                return None
            output = replace(
                output,
                token_ids=output.token_ids[known.tokens - start.tokens :],
                text=output.text[known.characters - start.characters :],
                logprobs=output.logprobs[known.logprobs - start.logprobs :],
                prompt_logprobs=output.prompt_logprobs[known.prompt_logprobs - start.prompt_logprobs :],
            )
        self.token_ids += output.token_ids
        self.delivered = end
        return output

    def _check(self, output: CompletionOutput, start: _Extent, end: _Extent) -> None:
        expected = self.token_ids[start.tokens : end.tokens]
        ends_early = end.has_ended and end.tokens < len(self.token_ids)
        if ends_early or output.token_ids[: len(expected)] != expected:
            raise RequestError(
                "The replica that was writing this answer was lost, and another one gives different tokens, as a GPU"
                " may. Send the request again."
            )


class Replay:
    """What the caller of one request has got so far."""

    def __init__(self) -> None:
        self._answers: dict[int, _Answer] = defaultdict(_Answer)
        self._cached_tokens: int | None = None

    def restart(self) -> None:
        """Says that the next outputs are those of a new attempt."""
        for answer in self._answers.values():
            answer.received = _Extent()

    def take_new(self, output: EngineOutput) -> EngineOutput | None:
        """Returns the part of an output that the caller lacks, or None if it has all of it.

        Raises:
            RequestError: If this attempt contradicts what the caller has.
        """
        parts = [self._answers[part.index].take_new(part) for part in output.outputs]
        new_parts = [part for part in parts if part]
        if not (new_parts or output.finished):
            return None
        if self._cached_tokens is None:
            self._cached_tokens = output.cached_tokens
        return replace(output, outputs=new_parts, cached_tokens=self._cached_tokens)

    def cancelled(self, num_answers: int) -> EngineOutput:
        """Returns the output that ends an aborted request."""
        unfinished = [index for index in range(num_answers) if not self._answers[index].delivered.has_ended]
        outputs = [CompletionOutput(index, finish_reason="cancelled") for index in unfinished]
        return EngineOutput(outputs, finished=True, cached_tokens=self._cached_tokens or 0)
