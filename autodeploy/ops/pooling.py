"""How the hidden states of a text's tokens become one vector, as plain data."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from autodeploy.ops.dense import activate

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@dataclass
class Dense:
    weight: Tensor
    bias: Tensor | None
    activation: str | None


@dataclass
class Pooling:
    """The default is that for a model which generates."""

    modes: tuple[str, ...] = ("mean",)  # Their results lie side by side.
    layers: list[Dense] = field(default_factory=list)
    normalize: bool = True
    dimensions: int | None = None  # The vector is cut to so many.
    prompts: dict[str, str] = field(default_factory=dict)  # Prefixes of the text, by name.
    default_prompt: str | None = None
    include_prompt: bool = True
    lower_case: bool = False

    def width(self, hidden_size: int) -> int:
        return len(self.layers[-1].weight) if self.layers else hidden_size * len(self.modes)

    def takes(self, hidden_size: int) -> bool:
        try:
            return len(self.finish(torch.ones(hidden_size * len(self.modes)))) > 0
        except (RuntimeError, TypeError):
            return False

    def finish(self, pooled: Tensor) -> Tensor:
        for layer in self.layers:
            pooled = activate(functional.linear(pooled, layer.weight, layer.bias), layer.activation)
        pooled = pooled[: self.dimensions]
        return functional.normalize(pooled, dim=0) if self.normalize else pooled


@dataclass
class PoolingState:
    """What the engine does for one text. It takes the rows piece by piece, and keeps only what its modes need."""

    modes: tuple[str, ...]
    first: int  # The position of the first token that counts.
    length: int
    sums: dict[str, Tensor] = field(default_factory=dict)

    @property
    def rows_from(self) -> int:
        return self.length - 1 if self.modes == ("lasttoken",) else self.first

    def add(self, rows: Tensor, stop: int) -> None:
        """The rows of the positions before `stop`."""
        for mode in self.modes if len(rows) else ():
            before = self.sums.get(mode)
            if mode in ("cls", "lasttoken"):
                self.sums[mode] = (
                    rows[-1].clone() if mode == "lasttoken" else rows[0].clone() if before is None else before
                )
            elif mode == "max":
                self.sums[mode] = rows.amax(0) if before is None else rows.amax(0).maximum(before)
            else:
                places = torch.arange(stop - len(rows), stop, device=rows.device).unsqueeze(1) + 1
                total = (rows * places if mode == "weightedmean" else rows).sum(0, dtype=torch.float64)
                self.sums[mode] = total if before is None else total + before

    def result(self) -> Tensor:
        count = self.length - self.first
        weights = count * (self.first + 1 + self.length) / 2
        divisors = {"mean": count, "mean_sqrt_len_tokens": count**0.5, "weightedmean": weights}
        return torch.cat([(self.sums[mode] / divisors.get(mode, 1)).float() for mode in self.modes]).cpu()
