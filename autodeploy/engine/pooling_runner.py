"""The pass of a step that runs the texts which are being embedded."""

from collections.abc import Iterator, Mapping

from autodeploy.core.outputs import EngineOutput
from autodeploy.core.step_input import StepInput
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.request import Request
from autodeploy.engine.scheduler import Chunk
from autodeploy.engine.sequence import SequenceState
from autodeploy.errors import RequestError


class PoolingRunner:
    def __init__(self, loaded_model: LoadedModel) -> None:
        self._program = loaded_model.program
        self._axes = loaded_model.position_axes
        self._block_size = loaded_model.config.cache.block_size
        self._has_head = not loaded_model.pooling

    def run(
        self, chunks: list[Chunk[SequenceState]], slots: Mapping[Request, int]
    ) -> Iterator[tuple[SequenceState, EngineOutput]]:
        """Yields the texts that are complete, each with its last update. `slots` are those of adapters."""
        step = StepInput(self._block_size, wants_hidden=self._has_head)
        for chunk in chunks:
            text = chunk.sequence
            start = chunk.start
            own_slots = text.state_slot, slots.get(text.request, 0)
            step.add(
                text.token_ids[start : chunk.stop], start, text.block_table, chunk.num_logits, self._axes, *own_slots
            )
            if text.request.is_bidirectional:
                step.make_bidirectional()
        pieces = self._program.forward(step).split([chunk.num_logits for chunk in chunks])
        for chunk, rows in zip(chunks, pieces, strict=True):
            text = chunk.sequence
            pool = chunk.sequence.request.pooling
            assert pool
            pool.add(rows, chunk.stop)
            if chunk.stop < pool.length:
                continue
            if (vector := pool.result()).isfinite().all():
                yield text, EngineOutput(finished=True, cached_tokens=text.num_cached or 0, embedding=vector)
            else:
                overflow = RequestError('The embedding is not finite. If 16 bits overflow, dtype="float32" avoids it.')
                fault = self._program.fault(text.state_slot)
                yield text, EngineOutput(finished=True, error=fault if isinstance(fault, RequestError) else overflow)
