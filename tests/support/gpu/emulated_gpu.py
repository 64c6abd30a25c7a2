"""Runs whole models on the CUDA backend without a GPU, in a GPU's types and at the speed of PyTorch on a CPU.

Each launcher is replaced by its op's definition, on widened operands and rounded once. So this shows what the types do
to a real model, and nothing about the Triton kernels, which the interpreter runs too slowly for that.

    with emulated_gpu.emulation():
        LLM(model, device="cuda", mode="graph", world_size=2)

Ranks that an LLM starts are emulated too. Under a launcher, every rank enters `emulation` before its first LLM.
"""

import os
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this on import.

from autodeploy import ops, platforms
from autodeploy.backends.cuda import encoder_kernels, program
from autodeploy.backends.cuda.kernels.quantized import GpuQuantizedWeight
from autodeploy.distributed import job, placement
from autodeploy.executor import rank_main
from autodeploy.ops.lora import LoraWeights
from tests.support.gpu.fake_gpu import HAS_GPU, StandInGpu

_MATRICES = ("weight", "table")  # A definition widens no more of these than it uses.


class EmulatedGpu(StandInGpu):
    """A fake GPU with enough free memory for a real model."""

    def __init__(self):
        super().__init__()
        self.free = 8 << 30  # The cache takes memory only as it is written.

    def peak_memory(self, function):
        """The largest step would take minutes."""
        return self.peak


class EmulatedLoraTables:
    """Adapters as the definitions take them, rounded as the device holds them."""

    def __init__(self, slices, limits, device, dtype):
        self.slices = slices
        self.dtype = dtype
        self.tables = [{} for _ in slices]

    def set(self, slot, adapter):
        for table, slices in zip(self.tables, self.slices, strict=True):
            table.pop(slot, None)
            lora = adapter.for_slices(slices)
            if lora:
                down, up = (x.to(self.dtype).float() for x in (lora.down, lora.up))
                table[slot] = LoraWeights(down, up, lora.gains)


def launch(op, dtype, /, **operands):
    """A test may put a faulty function in place of this one."""
    operands = {name: x.unpack() if isinstance(x, GpuQuantizedWeight) else x for name, x in operands.items()}
    if op == "embedding":
        rows = ops.OPS[op](**operands)
        return rows if torch.is_tensor(operands["table"]) else rows.to(dtype)
    like = next((operands[name] for name in ("x", "value", "query") if name in operands), None)
    widened = {
        name: x.float() if torch.is_tensor(x) and x.is_floating_point() and name not in _MATRICES else x
        for name, x in operands.items()
    }
    result = ops.OPS[op](**widened)
    return result if like is None or op == "select_keys" else result.to(like.dtype)


def _launch(op, dtype, /, **operands):
    return launch(op, dtype, **operands)


@contextmanager
def emulation():
    """Inside, device="cuda" is an emulated GPU, and each rank has one."""
    real_candidates = program.candidates
    real_spawn = job.SpawnedJob._spawn

    def candidates(gpu, dtype, *options, **named_options):
        real = real_candidates(gpu, dtype, *options, **named_options)
        return real | {op: [partial(_launch, op, dtype)] for op in real if op in ops.OPS}

    def devices(args, hosts):
        return ["cpu" if args.device == "cpu" else f"cuda:{index}" for index in range(len(hosts))]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platforms, "open_gpu", lambda *_: EmulatedGpu())
        patch.setattr(placement, "_devices", devices)
        patch.setattr(program, "candidates", candidates)
        patch.setattr(encoder_kernels, "candidates", candidates)
        patch.setattr(program, "LoraTables", EmulatedLoraTables)
        patch.setattr(job.SpawnedJob, "_spawn", lambda self, _, rendezvous: real_spawn(self, __name__, rendezvous))
        yield


def gpus_or_emulation(count=1):
    """The real thing, where the machine has a GPU."""
    if HAS_GPU and torch.cuda.device_count() < count:
        pytest.skip(f"It needs {count} GPUs.")
    return nullcontext() if HAS_GPU else emulation()


if __name__ == "__main__":
    with emulation():
        job.serve_spawned(rank_main.serve)
