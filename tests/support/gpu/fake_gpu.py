"""A stand-in for the GPU, on which Triton's interpreter runs the kernels."""

from contextlib import nullcontext

import pytest
import torch

from autodeploy.backends.cuda.gpu import Gpu

HAS_GPU = torch.cuda.is_available()


def slow(*values, **options):
    """A parameter that is heavy under the interpreter, and always runs on a GPU."""
    return pytest.param(*values, marks=[] if HAS_GPU else [pytest.mark.heavy], **options)


class StandInGpu(Gpu):
    """A replay runs the captured function again. That suits launchers and collectives that a recording cannot see."""

    def __init__(self, device="cpu"):
        self.device = torch.device(device)
        self.multiprocessors = 6
        self.has_bfloat16 = True
        self.capability = (9, 0)
        self.shared_memory = 227 * 1024  # This and the capability are those of an H100.
        self.free = 1 << 30
        self.peak = 1 << 20

    def active(self):
        return nullcontext()

    def pinned(self, tensor):
        return tensor

    def pinned_buffer(self, num_bytes):
        return torch.empty(num_bytes, dtype=torch.uint8)

    def fence(self):
        return lambda: None

    def warm_up(self, function):
        """The interpreter compiles nothing."""

    def capture(self, function):
        return function

    def peak_memory(self, function):
        function()
        return self.peak

    def total_memory(self):
        return 1 << 30

    def free_memory(self):
        return self.free

    def release(self):
        pass


class RecordingGpu(StandInGpu):
    """As on a GPU, a replay runs none of the captured function's Python. See `recording.py`."""

    def capture(self, function):
        from tests.support.gpu.recording import record  # It imports Triton.

        return record(function)


def some_gpu():
    return Gpu("cuda") if HAS_GPU else RecordingGpu()
