"""A GPU that does no work, for what the host does: its ops, its time, and which kernels it would compile.

Tensors are on the meta device. A launch takes Triton's real path up to the driver, so the interpreter must be off.
"""

import ctypes
import random
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.runtime.jit import JITFunction

from autodeploy import platforms
from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.backends.cuda.reference import baselines
from autodeploy.factories import weight_source
from autodeploy.loader import quantization_error
from autodeploy.loader.verification.checks import ModelVerifier
from autodeploy.quantization.quantize import quantized
from tests.support.gpu.fake_gpu import StandInGpu
from tests.support.gpu.machine_code import DEVICES, _Driver


class IdleGpu(StandInGpu):
    """A fake H100 that counts its compilations, launches and replays, and runs none of them."""

    def __init__(self, tokens):
        """Every step "samples" some of `tokens`, the earlier ones more often, as words come in a text."""
        super().__init__("meta")
        self.capability, self.multiprocessors, self.shared_memory = DEVICES["sm_90"]
        self.free = 1 << 40
        self.compiled = []
        self.launches = 0
        self.replays = 0
        weights = [1 / rank for rank in range(1, len(tokens) + 1)]
        self._tokens = torch.tensor(random.Random(0).choices(tokens, weights, k=1 << 20), dtype=torch.int32)
        self._num_taken = 0
        self._pinned = ctypes.create_string_buffer(1 << 24)
        self._buffer = torch.empty(1)

    def pinned_buffer(self, num_bytes):
        self._buffer = super().pinned_buffer(num_bytes)
        return self._buffer

    def pinned(self, tensor):
        """A copy into memory that has been used before, as PyTorch's pinned allocator gives it."""
        if tensor.untyped_storage().data_ptr() == self._buffer.data_ptr():
            return tensor
        assert tensor.is_contiguous()
        assert tensor.nbytes <= len(self._pinned)
        ctypes.memmove(self._pinned, tensor.data_ptr(), tensor.nbytes)
        return tensor

    def warm_up(self, function):
        function()

    def capture(self, function):
        function()
        return self._count_replay

    def _count_replay(self):
        self.replays += 1

    def _count_launch(self, *_):
        self.launches += 1

    def compile(self, kernel, key, device):
        self.compiled.append(f"{kernel.__name__} {key}")
        binary = SimpleNamespace(run=self._count_launch, launch_metadata=lambda *_: None, function=0, packed_metadata=0)
        kernel.device_caches[device][0][key] = binary
        return binary

    def download(self, tensor):
        """Tokens, or rows of scores whose columns all differ."""
        if tensor.is_floating_point():
            return torch.arange(tensor.shape[-1], dtype=tensor.dtype).expand(tensor.shape).contiguous()
        start = self._num_taken = (self._num_taken + len(tensor)) % (1 << 19)
        return self._tokens[start : start + len(tensor)]


@contextmanager
def idle_gpu(tokens):
    assert not triton.knobs.runtime.interpret, "The interpreter is on. Use machine_code.run_script."
    gpu = IdleGpu(tokens)
    triton.runtime.driver.set_active(_Driver(90))
    with (
        mock.patch.object(JITFunction, "_do_compile", lambda kernel, key, _, at, *__: gpu.compile(kernel, key, at)),
        mock.patch.object(platforms, "open_gpu", return_value=gpu),
        mock.patch.object(CudaProgram, "download", lambda _, tensor: gpu.download(tensor)),
        mock.patch.object(baselines, "_unrounded", return_value={}),
        mock.patch.object(ModelVerifier, "verify", return_value=0.0),
        mock.patch.object(quantization_error, "measure", return_value={}),
        mock.patch.object(
            weight_source, "quantized", lambda matrix, kind, _, *rest: quantized(matrix, kind, "cpu", *rest)
        ),
    ):
        yield gpu
