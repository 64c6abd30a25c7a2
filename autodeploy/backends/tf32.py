"""Keeps TF32 out of work that must be exact in float32. PyTorch's switches for it belong to the whole process."""

import threading
from typing import Any

import torch


class _Tf32Off:
    """A context that turns one of PyTorch's TF32 switches off for as long as any thread is inside it."""

    def __init__(self, switch: Any) -> None:
        self._switch = switch
        self._lock = threading.Lock()
        self._num_inside = 0
        self._was_on = False

    def __enter__(self) -> None:
        with self._lock:
            self._num_inside += 1
            if self._switch.fp32_precision == "tf32":
                self._switch.fp32_precision = "ieee"
                self._was_on = True

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._num_inside -= 1
            if self._was_on and not self._num_inside:
                self._switch.fp32_precision = "tf32"
                self._was_on = False


ieee_matmuls = _Tf32Off(torch.backends.cuda.matmul)
ieee_convolutions = _Tf32Off(torch.backends.cudnn.conv)  # type: ignore[attr-defined]  # cuDNN uses TF32 by default.
