"""Pooling for embedding models: how the hidden states of a text's tokens become one vector."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.ops.dense import activate

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@dataclass
class Dense:
    """A linear layer that follows the pooling."""

    weight: Tensor
    bias: Tensor | None
    activation: str | None


@dataclass
class Pooling:
    """A model's pooling settings, as sentence-transformers has them. The defaults are for a generative model."""

    modes: tuple[str, ...] = ("mean",)  # Their results lie side by side.
    layers: list[Dense] = field(default_factory=list)
    normalize: bool = True
    dimensions: int | None = None  # The vector is truncated to so many.
    prompts: dict[str, str] = field(default_factory=dict)  # Prefixes of the text, by name.
    default_prompt: str | None = None
    include_prompt: bool = True
    lower_case: bool = False

    def width(self, hidden_size: int) -> int:
        """The size of the vector, before it is truncated to `dimensions`."""
        if self.layers:
            return len(self.layers[-1].weight)
        return hidden_size * len(self.modes)

    def takes(self, hidden_size: int) -> bool:
        """Whether the layers fit hidden states of this size."""
        try:
            return len(self.finish(torch.ones(hidden_size * len(self.modes)))) > 0
        except (RuntimeError, TypeError):
            return False

    def finish(self, pooled: Tensor) -> Tensor:
        """Turns a pooled vector into the embedding: applies the layers, truncates and normalizes."""
        for layer in self.layers:
            pooled = activate(functional.linear(pooled, layer.weight, layer.bias), layer.activation)
        pooled = pooled[: self.dimensions]
        if self.normalize:
            return functional.normalize(pooled, dim=0)
        return pooled


@dataclass
class PoolingState:
    """The pooling of one text in progress. It takes the rows chunk by chunk, and keeps only what its modes need."""

    modes: tuple[str, ...]
    first: int  # The position of the first token that counts.
    length: int
    sums: dict[str, Tensor] = field(default_factory=dict)

    @property
    def rows_from(self) -> int:
        """The first position whose hidden state is needed."""
        if self.modes == ("lasttoken",):
            return self.length - 1
        return self.first

    def add(self, rows: Tensor, stop: int) -> None:
        """Takes in the hidden states of the positions just before `stop`."""
        if not len(rows):
            return
        for mode in self.modes:
            self.sums[mode] = _accumulate(mode, self.sums.get(mode), rows, stop)

    def result(self) -> Tensor:
        """The pooled vector on the host, with the modes side by side."""
        count = self.length - self.first
        weights = count * (self.first + 1 + self.length) / 2
        divisors = {"mean": count, "mean_sqrt_len_tokens": count**0.5, "weightedmean": weights}
        return torch.cat([(self.sums[mode] / divisors.get(mode, 1)).float() for mode in self.modes]).cpu()


def _accumulate(mode: str, before: Tensor | None, rows: Tensor, stop: int) -> Tensor:
    """One mode's running result after these rows. `before` is None for a text's first chunk."""
    if mode == "lasttoken":
        return rows[-1].clone()
    if mode == "cls":
        return rows[0].clone() if before is None else before
    if mode == "max":
        peak = rows.amax(0)
        return peak if before is None else peak.maximum(before)
    if mode == "weightedmean":
        weights = torch.arange(stop - len(rows), stop, device=rows.device).unsqueeze(1) + 1
        rows = rows * weights
    total = rows.sum(0, dtype=torch.float64)
    return total if before is None else total + before
