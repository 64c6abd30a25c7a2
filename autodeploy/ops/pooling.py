"""Pooling: how the rows that a model gives for a text's tokens become an embedding, or the logits of labels."""

from dataclasses import dataclass, field
from typing import Any, Literal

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
class Head:
    """What the outputs of a classifier or a reranker mean. The head's layers themselves are part of the model."""

    labels: list[str]
    reads: Literal["first", "last", "all"]  # The tokens whose logits are the result.
    columns: list[int]  # Where each label's logit lies in a token's row.
    subtracted_column: int | None = None  # A reranker's logit for "no".
    label_activation: str | None = None  # "softmax", or a key of `ACTIVATIONS`. It gives the labels' probabilities.
    score_activation: str | None = None  # It gives the score of a pair.
    pad_token_id: int | None = None  # The last token that is read is the last that is not this one.
    num_token_types: int = 1
    uses_chat_template: bool | None = None  # For a pair. None is yes, if the template shows both texts.
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def start(self, token_ids: list[int]) -> "PoolingState":
        """Returns the pooling that picks a text's logits out of its rows."""
        position = 0
        if self.reads == "last":
            position = self.last_position(token_ids)
        columns = self.columns if self.subtracted_column is None else [*self.columns, self.subtracted_column]
        mode = "all" if self.reads == "all" else "cls"
        return PoolingState((mode,), position, len(token_ids), columns=columns)

    def last_position(self, token_ids: list[int]) -> int:
        """Returns the position of the last token that is no padding, or 0 if all are."""
        positions = reversed(range(len(token_ids)))
        return next((position for position in positions if token_ids[position] != self.pad_token_id), 0)

    def finish(self, pooled: Tensor, activation: str | None) -> Tensor:
        """Turns the result of that pooling into a value for each label, or into a row of them for each token."""
        logits = pooled
        if self.subtracted_column is not None:
            logits = pooled[..., :-1] - pooled[..., -1:]
        if activation == "softmax":
            return logits.softmax(-1)
        return activate(logits, activation)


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
    head: Head | None = None  # With it, the model scores texts and does not embed them.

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

    modes: tuple[str, ...]  # Of `MODES`, or only "all", which keeps a row for each token.
    first: int  # The position of the first token that counts.
    length: int
    sums: dict[str, Tensor] = field(default_factory=dict)
    columns: list[int] | None = None  # Only these values of a row are kept.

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
        if self.columns:
            rows = rows[:, self.columns]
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
    if mode == "all":
        return rows.clone() if before is None else torch.cat([before, rows])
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
