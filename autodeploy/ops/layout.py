"""Ops that move values and compute nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autodeploy.ops.state import Batch
from autodeploy.plan import TOKENS

# ATen ops whose result is a selection of the values of `self`, whatever those are.
ATEN_LAYOUTS = frozenset(
    f"aten.{name}"
    for name in (
        *("reshape.default", "transpose.int", "t.default", "permute.default", "expand.default", "repeat.default"),
        *("slice.Tensor", "select.int", "narrow.default", "split.Tensor", "split_with_sizes.default"),
        *("chunk.default", "unbind.int"),
    )
)
ATEN_JOINS = frozenset({"aten.cat.default", "aten.stack.default"})


def to_rows(x: Tensor, axis: int) -> Tensor:
    """One row per entry of `axis`, holding the other axes in their order."""
    return x.movedim(axis, 0).unsqueeze(-1).flatten(1)


def from_rows(x: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The inverse of `to_rows`, for a shape with TOKENS on one axis."""
    others = [size for size in shape if size != TOKENS]
    return x.to(dtype).reshape(x.shape[0], *others).movedim(0, list(shape).index(TOKENS))


def columns(x: Tensor, start: int, stop: int) -> Tensor:
    return x[:, start:stop]


def select_rows(x: Tensor, batch: Batch) -> Tensor:
    """Keeps the tokens whose logits are wanted."""
    return x.index_select(0, batch.logit_rows)


def overlay(x: Tensor, batch: Batch) -> Tensor:
    """Puts the embeddings that came with the step in place of their tokens' own."""
    if batch.embeddings is None:
        return x
    return x.index_copy(0, batch.embedding_rows.long(), batch.embeddings.to(x.dtype))
