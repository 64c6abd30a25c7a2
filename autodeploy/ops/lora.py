"""LoRA adapters as the ops see them: a matrix W becomes gains * (W + up @ down)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.ops.weight_slices import WeightSlice, trace_weight_slices
from autodeploy.plan import Plan


class LoraTarget(NamedTuple):
    """A checkpoint weight that LoRA adapters may change."""

    outputs: int
    inputs: int
    transposed: bool  # It is [inputs, outputs].
    also_embeds: bool  # It is an output head that the embeddings are tied to.


@dataclass
class LoraWeights:
    """One adapter's change to one matrix, in float32. `down` is LoRA's A, and `up` is its B."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the adapter's scale in it.
    gains: Tensor | None = None  # [outputs], for DoRA.

    def merged(self, matrix: Tensor) -> Tensor:
        """The matrix with this change merged into it."""
        total = torch.addmm(matrix.float(), self.up, self.down)
        if self.gains is not None:
            total = total * self.gains.unsqueeze(1)
        return total


@dataclass(eq=False)
class Adapter:
    """A LoRA adapter, loaded."""

    digest: bytes  # Of its content.
    changes: dict[str, LoraWeights]  # By the names of the weights.

    def for_slices(self, slices: Sequence[WeightSlice]) -> LoraWeights | None:
        """The LoRA weights for a fused or sharded matrix, or None if the adapter does not change it.

        The ranks of the checkpoint weights add up: their `down` matrices are stacked, and `up` is block diagonal.

        Args:
            slices: What the matrix is made of, from `trace_weight_slices`.
        """
        inputs = {part.name: part.index[1] for part in slices}
        changes = {name: self.changes[name] for name in inputs if name in self.changes}
        if not changes:
            return None
        down = torch.cat([change.down[:, inputs[name]] for name, change in changes.items()])
        up = torch.cat([_up_rows(part, changes) for part in slices])
        if all(change.gains is None for change in changes.values()):
            return LoraWeights(down, up)
        return LoraWeights(down, up, torch.cat([_gain_rows(part, changes) for part in slices]))


def _up_rows(part: WeightSlice, changes: Mapping[str, LoraWeights]) -> Tensor:
    """The rows of `up` for one slice. They are zero in the columns of all other weights."""
    rows = part.index[0]
    blocks = []
    for name, change in changes.items():
        if name == part.name:
            blocks.append(change.up[rows])
        else:
            blocks.append(torch.zeros(len(rows), len(change.down)))
    return torch.cat(blocks, dim=1)


def _gain_rows(part: WeightSlice, changes: Mapping[str, LoraWeights]) -> Tensor:
    rows = part.index[0]
    change = changes.get(part.name)
    if change is None or change.gains is None:
        return torch.ones(len(rows))
    return change.gains[rows]


def lora_weight_slices(plan: Plan) -> list[list[WeightSlice]]:
    """The weight slices of each matmul that takes LoRA adapters, by the index of its "adapters" node."""
    matmuls = [node for node in plan.runtime_nodes() if node["adapters"]]
    matmuls.sort(key=lambda node: node["adapters"]["index"])
    return [trace_weight_slices(node["weight"], plan.tensors) or [] for node in matmuls]


def apply_lora(out: Tensor, x: Tensor, adapters: Mapping[int, LoraWeights], slots: Tensor) -> Tensor:
    """Adds each row's adapter to the result of a matmul.

    Args:
        out: The base matmul of `x`, before any bias.
        x: The matmul's input.
        adapters: The LoRA weights, by slot.
        slots: Each row's slot.
    """
    for slot, change in adapters.items():
        rows = (slots == slot).nonzero()[:, 0]
        adapted = out[rows].float() + x[rows].float() @ change.down.T @ change.up.T
        if change.gains is not None:
            adapted = adapted * change.gains
        out = out.index_copy(0, rows, adapted.to(out.dtype))
    return out
