"""LoRA adapters as the ops see them: for a matrix W, the product becomes gains * (W + up @ down)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from autodeploy.ops.weight_slices import WeightSlice, trace_weight_slices
from autodeploy.plan import Plan


class LoraTarget(NamedTuple):
    """A weight that takes adapters."""

    outputs: int
    inputs: int
    transposed: bool  # It is [inputs, outputs].
    also_embeds: bool  # It is an output head that the embeddings are tied to.


@dataclass
class LoraWeights:
    """All float32."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the adapter's scale in it.
    gains: Tensor | None = None  # [outputs], for DoRA.

    def merged(self, matrix: Tensor) -> Tensor:
        total = torch.addmm(matrix.float(), self.up, self.down)
        return total if self.gains is None else total * self.gains.unsqueeze(1)


@dataclass(eq=False)
class Adapter:
    digest: bytes  # Of its content.
    changes: dict[str, LoraWeights]  # By the names of the weights.

    def for_slices(self, cuts: Sequence[WeightSlice]) -> LoraWeights | None:
        """For a matrix that is made of these cuts. None if it changes none of them."""
        names = [name for name in dict.fromkeys(cut.name for cut in cuts) if name in self.changes]
        if not names:
            return None
        inputs = {cut.name: cut.index[1] for cut in cuts}
        down = torch.cat([self.changes[name].down[:, inputs[name]] for name in names])
        ups = []
        gains = []
        for cut in cuts:
            rows = cut.index[0]
            change = self.changes.get(cut.name)
            blocks = [
                self.changes[x].up[rows] if x == cut.name else torch.zeros(len(rows), len(self.changes[x].down))
                for x in names
            ]
            ups.append(torch.cat(blocks, dim=1))
            gains.append(torch.ones(len(rows)) if change is None or change.gains is None else change.gains[rows])
        has_gains = any(self.changes[name].gains is not None for name in names)
        return LoraWeights(down, torch.cat(ups), torch.cat(gains) if has_gains else None)


def lora_weight_slices(plan: Plan) -> list[list[WeightSlice]]:
    """For each product that takes adapters, by the index of its "adapters" node."""
    products = sorted(
        (node for node in plan.runtime_nodes() if node["adapters"]), key=lambda node: node["adapters"]["index"]
    )
    return [trace_weight_slices(node["weight"], plan.tensors) or [] for node in products]


def adapt(sums: Tensor, x: Tensor, adapters: Mapping[int, LoraWeights], slots: Tensor) -> Tensor:
    """From the sums of a plain product to those with each row's adapter, by its slot."""
    for slot, change in adapters.items():
        rows = (slots == slot).nonzero()[:, 0]
        own = sums[rows].float() + x[rows].float() @ change.down.T @ change.up.T
        sums = sums.index_copy(0, rows, (own if change.gains is None else own * change.gains).to(sums.dtype))
    return sums
