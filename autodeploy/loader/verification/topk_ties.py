"""Finds sparse attention whose choice of keys is not settled by their scores.

`topk` breaks a tie by the length of the row, so a token then attends to other keys once more tokens follow. That needs
a tie exactly at rank k, which a probe meets only by luck. Equal scores anywhere in a row show that it can happen.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MASKED = 6e4  # A score of this size or more stands for a key that is masked out.


class _TopKWatcher(TorchFunctionMode):
    """Notes the widths of the rows that `topk` is called on, and of those among them that hold equal scores."""

    def __init__(self) -> None:
        super().__init__()
        self.widths: set[int] = set()
        self.tied_widths: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.topk, Tensor.topk):
            named = dict(zip(("input", "k", "dim"), args, strict=False)) | kwargs
            self._note(named["input"], named["k"], named.get("dim", -1))
        return function(*args, **kwargs)

    def _note(self, scores: Tensor, k: int, dim: int) -> None:
        ordered = scores.movedim(dim, -1).sort().values
        width = ordered.shape[-1]
        self.widths.add(width)
        is_tied = (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:].float().abs() < _MASKED)
        if k < width and is_tied.any():
            self.tied_widths.add(width)


def run_and_find_ties(run: Callable[[list[int]], Tensor], sequences: list[list[int]]) -> tuple[list[Tensor], bool]:
    """Runs each sequence, of which the first must be the longest.

    Returns:
        The result for each sequence, and whether a top-k over the tokens of the first met ties.
    """
    with _TopKWatcher() as long:
        results = [run(sequences[0])]
    with _TopKWatcher() as short:
        results += [run(sequence) for sequence in sequences[1:]]
    return results, bool(long.tied_widths - short.widths)  # A router's top-k has one width at any length.
