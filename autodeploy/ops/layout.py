"""Ops that move values and compute nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autodeploy.ops.state import Batch
from autodeploy.plan import sized

# ATen ops whose result is a selection of the values of `self`, whatever those are.
ATEN_LAYOUTS = frozenset(
    f"aten.{name}"
    for name in (
        *("reshape.default", "transpose.int", "t.default", "permute.default", "expand.default", "repeat.default"),
        *("slice.Tensor", "select.int", "narrow.default", "split.Tensor", "split_with_sizes.default"),
        *("chunk.default", "unbind.int", "repeat_interleave.self_int"),
    )
)
ATEN_JOINS = frozenset(f"aten.{name}.default" for name in ("cat", "stack", "slice_scatter", "select_scatter"))


def to_rows(x: Tensor, axis: int, per_token: int = 1) -> Tensor:
    """One row for each token, which has `per_token` entries of `axis`. It holds all other axes in their order."""
    return x.unflatten(axis, (-1, per_token)).movedim(axis, 0).flatten(1)


def from_rows(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The inverse of `to_rows`, for a shape as nodes have them."""
    axis = next(axis for axis, size in enumerate(shape) if size < 0)
    return x.to(dtype).reshape(x.shape[0], *map(abs, shape)).movedim(0, axis).flatten(axis, axis + 1)


def filled(like: Tensor, shape: Sequence[int], value: float, dtype: torch.dtype) -> Tensor:
    """One value, for as many tokens as `like` has rows."""
    return like.new_full(sized(shape, len(like)), value, dtype=dtype)


def columns(x: Tensor, start: int, stop: int) -> Tensor:
    return x[:, start:stop]


def gather(x: Tensor, y: Tensor | None, index: Tensor) -> Tensor:
    """Any columns of `x`, or of `x` and `y` side by side."""
    return (x if y is None else torch.cat([x, y.to(x.dtype)], dim=1)).index_select(1, index)


def select_rows(x: Tensor, batch: Batch) -> Tensor:
    """Keeps the tokens whose logits are wanted."""
    return x.index_select(0, batch.logit_rows)


def overlay(x: Tensor, batch: Batch) -> Tensor:
    """Puts the embeddings that came with the step in place of their tokens' own."""
    if batch.embeddings is None:
        return x
    return x.index_copy(0, batch.embedding_rows.long(), batch.embeddings.to(x.dtype))
