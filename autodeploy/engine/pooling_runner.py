"""The forward pass for the texts that are being embedded or scored."""

from array import array
from itertools import chain
from typing import NamedTuple

from autodeploy.core.outputs import EngineOutput
from autodeploy.engine.input_builder import InputBuilder
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.sequence import Chunk
from autodeploy.engine.sequence_state import SequenceState
from autodeploy.errors import RequestError


class EmbeddingResult(NamedTuple):
    """A text that is complete, and its final output: an embedding or an error."""

    sequence: SequenceState
    output: EngineOutput


class PoolingRunner:
    """Computes hidden states for a step's pooling chunks, in a forward pass of their own, and pools them."""

    def __init__(self, loaded_model: LoadedModel, input_builder: InputBuilder) -> None:
        self._program = loaded_model.program
        self._input_builder = input_builder
        self._has_output_head = not loaded_model.pooling

    def run(self, chunks: list[Chunk[SequenceState]]) -> list[EmbeddingResult]:
        """Runs the chunks, and returns the results of the texts that they complete."""
        if not chunks:
            return []
        step = self._input_builder.build(chunks)
        step.wants_hidden = self._has_output_head
        wanted = [_wanted_rows(chunk, stop) for chunk, stop in zip(chunks, step.query_starts[1:], strict=True)]
        step.logit_rows = array("i", chain.from_iterable(wanted))
        hidden_states = self._program.forward(step).split([len(rows) for rows in wanted])
        results = []
        for chunk, rows in zip(chunks, hidden_states, strict=True):
            sequence = chunk.sequence
            pooling = sequence.request.pooling
            assert pooling
            pooling.add(rows, chunk.stop)
            if chunk.stop < pooling.length:
                continue
            embedding = pooling.result()
            if embedding.isfinite().all():
                output = EngineOutput(finished=True, cached_tokens=sequence.num_cached_tokens or 0, embedding=embedding)
            else:
                output = EngineOutput(finished=True, error=self._why_not_finite(sequence))
            results.append(EmbeddingResult(sequence, output))
        return results

    def _why_not_finite(self, sequence: SequenceState) -> RequestError:
        fault = self._program.fault(sequence.state_slot)
        if isinstance(fault, RequestError):
            return fault
        return RequestError('The result is not finite. If 16 bits overflow, dtype="float32" avoids it.')


def _wanted_rows(chunk: Chunk[SequenceState], stop: int) -> range:
    """Returns the step's rows that a chunk's pooling reads. The others end at the last attention."""
    rows = range(stop - chunk.num_logits, stop)
    pooling = chunk.sequence.request.pooling
    if pooling and pooling.modes == ("cls",):
        return rows[:1]
    return rows
