"""Ops that move values and compute nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autodeploy.ops.state import Batch
from autodeploy.plan import sized

# ATen ops whose result is a selection of the values of `self`, whatever those are.
ATEN_LAYOUTS = frozenset(
    {
        "aten.chunk.default",
        "aten.expand.default",
        "aten.narrow.default",
        "aten.permute.default",
        "aten.repeat.default",
        "aten.repeat_interleave.self_int",
        "aten.reshape.default",
        "aten.select.int",
        "aten.slice.Tensor",
        "aten.split.Tensor",
        "aten.split_with_sizes.default",
        "aten.t.default",
        "aten.transpose.int",
        "aten.unbind.int",
    }
)
# ATen ops that put the values of several tensors together.
ATEN_JOINS = frozenset(f"aten.{name}.default" for name in ("cat", "stack", "slice_scatter", "select_scatter"))


def to_rows(x: Tensor, axis: int, per_token: int = 1) -> Tensor:
    """Reshapes `x` to one row for each token.

    Each token has `per_token` entries of `axis`. A row holds all other axes in their order.
    """
    return x.unflatten(axis, (-1, per_token)).movedim(axis, 0).flatten(1)


def from_rows(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The inverse of `to_rows`, for a shape as nodes have them."""
    axis = next(axis for axis, size in enumerate(shape) if size < 0)
    return x.to(dtype).reshape(x.shape[0], *map(abs, shape)).movedim(0, axis).flatten(axis, axis + 1)


def filled(like: Tensor, shape: Sequence[int], value: float, dtype: torch.dtype) -> Tensor:
    """A tensor full of one value, sized for as many tokens as `like` has rows."""
    return like.new_full(sized(shape, len(like)), value, dtype=dtype)


def columns(x: Tensor, start: int, stop: int) -> Tensor:
    """A view of a range of columns."""
    return x[:, start:stop]


def gather(x: Tensor, y: Tensor | None, index: Tensor) -> Tensor:
    """Picks columns of `x` by index, or of `x` and `y` side by side."""
    if y is not None:
        x = torch.cat([x, y.to(x.dtype)], dim=1)
    return x.index_select(1, index)


def select_rows(x: Tensor, batch: Batch) -> Tensor:
    """Keeps the tokens whose logits are wanted."""
    return x.index_select(0, batch.logit_rows)


def overlay(x: Tensor, batch: Batch) -> Tensor:
    """Replaces the rows of those tokens whose embeddings came with the step, such as an image's."""
    if batch.embeddings is None:
        return x
    return x.index_copy(0, batch.embedding_rows.long(), batch.embeddings.to(x.dtype))
