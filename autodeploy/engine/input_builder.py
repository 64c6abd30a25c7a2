"""Packs a step's chunks into the input of one forward pass."""

import time
from collections.abc import Mapping, Sequence

from autodeploy.core.long_context_rope import with_last_positions
from autodeploy.core.step_input import StepInput, future_token_ids
from autodeploy.engine.request import Request
from autodeploy.engine.sequence import Chunk, S
from autodeploy.engine.sequence_state import SequenceState


def add_state_routes(step: StepInput, chunks: list[Chunk[S]]) -> None:
    """Gives a step the state routes of its chunks. Either all of them have one, or none."""
    for chunk in chunks:
        route = chunk.sequence.state_route
        if route is None:
            return
        step.state_routes.extend(route)


class InputBuilder:
    """Makes the `StepInput` for a list of chunks.

    Args:
        block_size: Tokens in a block of the KV cache.
        position_axes: Position ids for each token.
        lora_slots: The slot of each request that has an adapter. Its owner keeps it up to date.
    """

    def __init__(self, block_size: int, position_axes: int, lora_slots: Mapping[Request, int]) -> None:
        self._block_size = block_size
        self._position_axes = position_axes
        self._lora_slots = lora_slots

    def build(self, chunks: list[Chunk[SequenceState]], in_flight: Sequence[SequenceState] = ()) -> StepInput:
        """Packs the chunks in their order.

        Args:
            chunks: What to compute.
            in_flight: The sequences whose last token is still on the device, in the order of those tokens.
        """
        step = StepInput(self._block_size)
        future_ids = dict(zip(in_flight, future_token_ids(len(in_flight)), strict=True))
        # Most chunks are just the last token that a sequence has generated. Runs of those are packed in bulk.
        decodes: list[SequenceState] = []
        for chunk in chunks:
            sequence = chunk.sequence
            is_one_token = chunk.stop - chunk.start == chunk.num_sampled == 1
            if is_one_token and chunk.start >= sequence.num_prompt_tokens and not sequence.request.mm_inputs:
                decodes.append(sequence)
                continue
            if decodes:
                self._add_decodes(step, decodes, future_ids)
                decodes = []
            self._add_chunk(step, chunk, future_ids)
        if decodes:
            self._add_decodes(step, decodes, future_ids)
        add_state_routes(step, chunks)
        if chunks[0].sequence.pages:
            step.pages.frombytes(b"".join([chunk.sequence.pages for chunk in chunks]))
        return step

    def _add_chunk(self, step: StepInput, chunk: Chunk[SequenceState], future_ids: dict[SequenceState, int]) -> None:
        sequence = chunk.sequence
        request = sequence.request
        token_ids = sequence.token_ids[chunk.start : chunk.stop] + sequence.draft_token_ids
        if not token_ids:  # Its only token is in flight.
            token_ids = [future_ids[sequence]]
        step.add(
            token_ids,
            chunk.start,
            sequence.block_table,
            chunk.num_logits,
            axes=self._position_axes,
            state_slot=sequence.state_slot,
            adapter_slot=self._lora_slots.get(request, 0),
        )
        if chunk.start < sequence.rope_length:
            step.set_positions(with_last_positions(range(chunk.start, chunk.stop), sequence.rope_length))
        if request.mm_inputs:
            request.mm_inputs.add_to_step(step)
        if request.is_bidirectional:
            step.make_bidirectional()
        if request.token_types:
            step.set_token_types(request.token_types[chunk.start : chunk.stop])
        if sequence.scheduled_time is None:
            sequence.scheduled_time = time.monotonic()

    def _add_decodes(
        self, step: StepInput, sequences: list[SequenceState], future_ids: dict[SequenceState, int]
    ) -> None:
        if self._lora_slots:
            adapter_slots = [self._lora_slots.get(sequence.request, 0) for sequence in sequences]
        else:
            adapter_slots = [0] * len(sequences)
        step.add_decodes(
            token_ids=[future_ids.get(sequence, sequence.token_ids[-1]) for sequence in sequences],
            positions=[sequence.num_computed_tokens - 1 for sequence in sequences],
            block_tables=[sequence.block_table for sequence in sequences],
            axes=self._position_axes,
            state_slots=[sequence.state_slot for sequence in sequences],
            adapter_slots=adapter_slots,
        )
