"""Pads a step to one of the shapes that have a CUDA graph."""

from array import array
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from autodeploy.backends.program import Limits
from autodeploy.core.step_input import StepInput
from autodeploy.ops.state import INDEX_FIELDS

# A larger step keeps the device busy for longer than the host needs to launch it op by op, so padding would only cost.
_MAX_MIXED_TOKENS = 2048
_MIXED_BUCKETS = (
    8,
    *range(16, 64, 16),
    *range(64, 256, 32),
    *range(256, 1024, 64),
    *range(1024, _MAX_MIXED_TOKENS, 128),
)


class StepShape(NamedTuple):
    """The sizes of a step, which are all that a kernel launch in a CUDA graph may depend on.

    As many tokens as sequences means that each sequence has one token.
    """

    tokens: int
    sequences: int
    logit_rows: int

    @classmethod
    def of_decodes(cls, count: int) -> Self:
        """The shape of a step of `count` decodes."""
        return cls(count, count, count)

    @classmethod
    def of_mixed(cls, tokens: int, limits: Limits) -> Self:
        """A shape with room for any step of up to so many tokens, and for one sequence of padding."""
        sequences = min(tokens, limits.max_sequences) + 1
        if sequences == tokens:  # That would be a step of decodes.
            sequences += 1
        return cls(tokens, sequences, min(tokens, limits.max_logit_rows))

    @property
    def only_decodes(self) -> bool:
        return self.tokens == self.sequences


def mixed_shapes(limits: Limits) -> list[StepShape]:
    """The shapes of the graphs for steps with prompts. From 512 tokens on, padding adds at most an eighth."""
    largest = min(limits.max_tokens, _MAX_MIXED_TOKENS)
    sizes = [size for size in _MIXED_BUCKETS if size < largest]
    sizes.append(largest)
    return [StepShape.of_mixed(size, limits) for size in sizes]


@dataclass(frozen=True)
class Padding:
    """Pads steps with tokens that have a KV block and a state slot of their own, so they disturb no request."""

    block_id: int
    state_slot: int
    position_axes: int
    has_states: bool = False  # Then a graph reads a state route for every sequence.

    def fill(self, step: StepInput, shape: StepShape) -> StepInput:
        """Returns the step with this shape, as a copy if that changes it.

        The result has no horizons, since they would move the fields that follow them in the staging buffer.
        """
        if shape.only_decodes and len(step.token_ids) == shape.tokens and not (step.horizons or self.has_states):
            return step
        fields: dict[str, Any] = {name: getattr(step, name)[:] for name in INDEX_FIELDS}
        fields["horizons"] = array("i")
        step = replace(step, **fields)
        count = shape.tokens - len(step.token_ids)
        if not shape.only_decodes:
            self._add_sequences(step, count, shape.sequences - len(step.context_lengths))
            step.logit_rows += _filled(0, shape.logit_rows - len(step.logit_rows))
        elif count:
            zeros = [0] * count
            block_tables = [array("i", [self.block_id])] * count
            state_slots = [self.state_slot] * count
            step.add_decodes(zeros, zeros, block_tables, self.position_axes, state_slots, zeros)
        if self.has_states:
            step.fill_state_routes()
        return step

    def _add_sequences(self, step: StepInput, tokens: int, sequences: int) -> None:
        """Adds sequences of padding. The first has all the tokens, and the others are empty.

        Its blocks are all the same one, and its positions all 0, so it may be longer than a real sequence.
        """
        size = step.block_size
        num_blocks = tokens // size + 1
        block_slots = array("i", range(self.block_id * size, (self.block_id + 1) * size))
        step.token_ids += _filled(0, tokens)
        step.positions += _filled(0, tokens * self.position_axes)
        step.slots += (block_slots * num_blocks)[:tokens]
        step.adapter_slots += _filled(0, tokens)
        step.query_starts += _filled(len(step.token_ids), sequences)
        step.context_lengths += _filled(tokens, 1) + _filled(0, sequences - 1)
        step.state_slots += _filled(self.state_slot, sequences)
        step.block_table_starts += _filled(len(step.block_table), sequences)
        step.block_table += _filled(self.block_id, num_blocks)


def _filled(value: int, count: int) -> "array[int]":
    return array("i", [value]) * count
