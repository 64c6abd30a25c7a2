"""Keeps TF32 out of work that must be exact in float32. PyTorch's switches for it belong to the whole process."""

import threading
from typing import Any

import torch


class _Ieee:
    """Turns one switch off while any thread is inside."""

    def __init__(self, switch: Any) -> None:
        self._switch = switch
        self._lock = threading.Lock()
        self._inside = 0
        self._was_on = False

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            if self._switch.fp32_precision == "tf32":
                self._switch.fp32_precision = "ieee"
                self._was_on = True

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._was_on and not self._inside:
                self._switch.fp32_precision = "tf32"
                self._was_on = False


ieee_matmuls = _Ieee(torch.backends.cuda.matmul)
ieee_convolutions = _Ieee(torch.backends.cudnn.conv)  # type: ignore[attr-defined]  # cuDNN uses TF32 by default.
