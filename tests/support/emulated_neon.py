"""The NEON kernels on an x86 machine: each call is carried, with all memory that it can reach, to qemu and back."""

import ctypes
import struct
import subprocess
from pathlib import Path

import torch

from autodeploy.backends.cpu import build
from autodeploy.backends.cpu.library import Library, ffi

TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64")
# Any word that equals a region's address is taken for a pointer, so this one must be no likely number either.
NO_ADDRESS = 0x7ABC << 48


class EmulatedNeon(Library):
    """A `Library` that runs a NEON build under qemu. It remembers each tensor that it gave a pointer to."""

    def __init__(self, name, folder, host):
        self.name = name
        self.c = host.c
        self.panel_width = 8
        self.program = folder / "neon"
        self.tensors = {}
        sources = [Path(__file__).with_suffix(".c"), *build.SOURCES.glob("*.c")]
        flags = [*build.FLAGS, *build.SET_FLAGS[name], "-fopenmp", "-static", f"-I{build.SOURCES}"]
        subprocess.run([TOOLS[0], *flags, *sources, "-lm", "-o", self.program], check=True)

    def pointer(self, tensor):
        if tensor is not None:
            tensor = torch.as_tensor(tensor)
            size = max(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            storage = tensor.untyped_storage()
            stop = min(tensor.data_ptr() + size * tensor.itemsize, storage.data_ptr() + storage.nbytes())
            self.tensors[tensor.data_ptr(), stop] = tensor
        return super().pointer(tensor)

    def replay(self, instructions, batch, workspace, seconds=None):
        spans = []
        for start, stop in sorted(self.tensors):
            if spans and start <= spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], stop)
            else:
                spans.append([start, stop])
        regions = [(NO_ADDRESS, 1, bytes(ffi.buffer(argument))) for argument in (instructions, batch, workspace)]
        regions += [(start, 0, ctypes.string_at(start, stop - start)) for start, stop in spans]
        tables = [x.linear.adapters for x in instructions if x.kernel == self.c.LINEAR and x.linear.adapters]
        size = (max(batch.adapter_slots[0 : batch.num_tokens]) + 1) * ffi.sizeof("LoraWeights") if tables else 0
        regions += [(int(ffi.cast("size_t", table)), 1, bytes(ffi.buffer(table, size))) for table in tables]
        message = b"".join(struct.pack("3Q", address, len(data), flag) + data for address, flag, data in regions)
        message = struct.pack("Q", len(regions)) + message
        answer = subprocess.run([TOOLS[1], self.program], input=message, stdout=subprocess.PIPE, check=True).stdout
        for start, stop in spans:
            ctypes.memmove(start, answer, stop - start)
            answer = answer[stop - start :]
