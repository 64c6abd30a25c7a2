"""PyTorch, imported on first use. A model that starts from a snapshot needs it only for some kinds of request."""

import importlib
import sys
from typing import TYPE_CHECKING, Any


class _LazyTorch:
    def __getattr__(self, name: str) -> Any:
        value = getattr(importlib.import_module("torch"), name)
        setattr(self, name, value)  # Later uses, some of them in every step, do not come here.
        return value


if TYPE_CHECKING:
    import torch
else:
    torch = _LazyTorch()


def is_torch_imported() -> bool:
    """Whether PyTorch is imported. If not, no value is a tensor."""
    return "torch" in sys.modules


def set_up_thread(num_threads: int | None) -> None:
    """Turns gradients off for this thread, and gives its ops `num_threads` threads, unless that is None."""
    torch.set_grad_enabled(False)
    if num_threads and torch.get_num_threads() != num_threads:
        torch.set_num_threads(num_threads)
