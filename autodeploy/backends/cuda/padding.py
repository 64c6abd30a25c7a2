"""Pads a step to one of the shapes that have a CUDA graph."""

from array import array
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from autodeploy.backends.program import Limits
from autodeploy.core.step_input import StepInput
from autodeploy.ops.state import INDEX_FIELDS

# A larger step keeps the device busy for longer than the host needs to launch it op by op, so padding would only cost.
_MAX_MIXED = 2048
_MIXED_TOKENS = (
    8,
    *range(16, 64, 16),
    *range(64, 256, 32),
    *range(256, 1024, 64),
    *range(1024, _MAX_MIXED, 128),
)


class StepShape(NamedTuple):
    """All that a launch may depend on. As many tokens as sequences means that each sequence has one."""

    tokens: int
    sequences: int
    logit_rows: int

    @classmethod
    def of_decodes(cls, count: int) -> Self:
        return cls(count, count, count)

    @classmethod
    def of_mixed(cls, tokens: int, limits: Limits) -> Self:
        """It has room for any step of up to so many tokens, and for a sequence of padding."""
        sequences = min(tokens, limits.max_sequences) + 1
        return cls(tokens, sequences + (sequences == tokens), min(tokens, limits.max_logit_rows))

    @property
    def only_decodes(self) -> bool:
        return self.tokens == self.sequences


def mixed_shapes(limits: Limits) -> list[StepShape]:
    """From 512 tokens on, padding adds at most an eighth."""
    most = min(limits.max_tokens, _MAX_MIXED)
    return [StepShape.of_mixed(tokens, limits) for tokens in (*(size for size in _MIXED_TOKENS if size < most), most)]


@dataclass(frozen=True)
class Padding:
    """Its tokens live on a block and in a state slot of their own."""

    block_id: int
    state_slot: int
    position_axes: int

    def fill(self, step: StepInput, shape: StepShape) -> StepInput:
        """A copy of the step, which has no horizons. They would move the fields that follow them."""
        fields: dict[str, Any] = {name: getattr(step, name)[:] for name in INDEX_FIELDS} | {"horizons": array("i")}
        step, count = replace(step, **fields), shape.tokens - len(step.token_ids)
        if not shape.only_decodes:
            self._add_sequences(step, count, shape.sequences - len(step.context_lengths))
            step.logit_rows += _filled(0, shape.logit_rows - len(step.logit_rows))
        elif count:
            zeros = [0] * count
            block_table = [array("i", [self.block_id])] * count
            state_slots = [self.state_slot] * count
            step.add_decodes(zeros, zeros, block_table, self.position_axes, state_slots, zeros)
        return step

    def _add_sequences(self, step: StepInput, tokens: int, sequences: int) -> None:
        """The first has all the tokens, and the others are empty.

        Its blocks are all the same one, and its positions all 0, so it may be longer than a real sequence.
        """
        size = step.block_size
        num_blocks = tokens // step.block_size + 1
        step.token_ids += _filled(0, tokens)
        step.positions += _filled(0, tokens * self.position_axes)
        step.slots += (array("i", range(self.block_id * size, (self.block_id + 1) * size)) * num_blocks)[:tokens]
        step.adapter_slots += _filled(0, tokens)
        step.query_starts += _filled(len(step.token_ids), sequences)
        step.context_lengths += _filled(tokens, 1) + _filled(0, sequences - 1)
        step.state_slots += _filled(self.state_slot, sequences)
        step.block_table_starts += _filled(len(step.block_table), sequences)
        step.block_table += _filled(self.block_id, num_blocks)


def _filled(value: int, count: int) -> "array[int]":
    return array("i", [value]) * count
