"""What ops get beside their operands: the layout of the step, and a layer's cache."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy
import torch
from torch import Tensor

from autodeploy.core.step_input import ROUTE_WIDTH, StepInput


@dataclass
class Batch:
    """The fields of a `StepInput`, as int32 tensors on the device."""

    token_ids: Tensor
    positions: Tensor
    token_types: Tensor
    slots: Tensor
    adapter_slots: Tensor
    horizons: Tensor
    query_starts: Tensor
    context_lengths: Tensor
    state_slots: Tensor
    state_routes: Tensor
    block_table_starts: Tensor
    block_table: Tensor
    logit_rows: Tensor
    embedding_rows: Tensor
    embeddings: Tensor | None = None
    hidden_states: Tensor | None = None

    @classmethod
    def of(cls, step: StepInput, device: torch.device) -> Self:
        """Copies a step's arrays to the device."""
        arrays = {name: torch.from_numpy(numpy.array(getattr(step, name), numpy.int32)) for name in INDEX_FIELDS}
        embeddings = None if step.embeddings is None else step.embeddings.to(device)
        hidden_states = None if step.hidden_states is None else step.hidden_states.to(device)
        indices = {name: values.to(device) for name, values in arrays.items()}
        return cls(**indices, embeddings=embeddings, hidden_states=hidden_states)

    def of_group(self, group: int) -> Self:
        """The batch for the layers of one group, where `LayerGroups.spread` has made the step."""
        slots = self.slots.view(-1, len(self.token_ids))[group]
        table_starts = self.block_table_starts.view(-1, len(self.context_lengths))[group]
        # Copies, because Triton compiles another variant of a kernel for a view that is not aligned.
        return replace(self, slots=slots.clone(), block_table_starts=table_starts.clone())

    def routes(self) -> Tensor:
        """The `StateRoute` of each sequence as a row, whether or not the step has named them."""
        if len(self.state_routes):
            return self.state_routes.view(-1, ROUTE_WIDTH)
        return torch.stack([self.state_slots, self.state_slots, torch.zeros_like(self.state_slots)], dim=1)


INDEX_FIELDS = tuple(field.name for field in fields(Batch) if field.name not in ("embeddings", "hidden_states"))


@dataclass
class PagedCache:
    """One layer's paged KV cache.

    Keys and values are [block, head, offset in the block, dim], with the strides that suit the backend.
    """

    keys: Tensor
    values: Tensor
    # If those are int8: [block, head, offset in the block], what a code of 1 stands for.
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    group: int = 0  # With `LayerGroups`, the layer's. Its blocks are then pages, which other groups use as well.

    @property
    def stored_heads(self) -> int:
        """The heads that a block has room for. They are more than the layer's own if it shares a larger one's pages."""
        return self.keys.stride(0) // self.keys.shape[2:].numel()
