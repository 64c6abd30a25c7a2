"""Finds sparse attention whose choice of keys is not settled by their scores.

`topk` breaks a tie by the length of the row, so a token then attends to other keys once more tokens follow. That needs
a tie at the very cut, which a probe meets only by luck. Equal scores anywhere in a row show that it can happen.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _TopKWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.widths: set[int] = set()
        self.tied_widths: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.topk, Tensor.topk):
            named = dict(zip(("input", "k", "dim"), args, strict=False)) | (kwargs or {})
            scores = named["input"].movedim(named.get("dim", -1), -1).sort().values
            self.widths.add(scores.shape[-1])
            is_tied = (scores[..., 1:] == scores[..., :-1]) & (scores[..., 1:].float().abs() < 6e4)  # Or masked.
            if named["k"] < scores.shape[-1] and is_tied.any():
                self.tied_widths.add(scores.shape[-1])
        return function(*args, **kwargs or {})


def passes_and_ties(run: Callable[[list[int]], Tensor], sequences: list[list[int]]) -> tuple[list[Tensor], bool]:
    """The result for each sequence, and whether a top-k over the tokens of the first, which is longest, met ties."""
    with _TopKWatcher() as long:
        results = [run(sequences[0])]
    with _TopKWatcher() as short:
        results += map(run, sequences[1:])
    return results, bool(long.tied_widths - short.widths)  # A router's top-k has one width at any length.
