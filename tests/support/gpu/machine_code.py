"""Compiles Triton launches for a GPU that is not there, and reads their machine code.

    with compiling("sm_90") as (gpu, binaries):
        attention.candidates(gpu)["paged_attention"][0](query, cache, batch, scale)  # On CPU tensors. Nothing runs.
    assert binaries[0].main_loop["HGMMA"] and not binaries[0].stack

A process that has imported Triton under TRITON_INTERPRET cannot compile, so tests call `run_script`.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from functools import cached_property
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.support.gpu.fake_gpu import StandInGpu
from tests.support.paths import python_path

# The capability, the multiprocessors, and the shared memory that a thread block may ask for.
DEVICES = {
    "sm_80": ((8, 0), 108, 163 * 1024),  # A100
    "sm_86": ((8, 6), 72, 99 * 1024),  # A10
    "sm_89": ((8, 9), 142, 99 * 1024),  # L40S
    "sm_90": ((9, 0), 132, 227 * 1024),  # H100
}
_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([A-Z0-9_]+)([^;]*);", re.MULTILINE)
_SHORTEST_LOOP = 8  # Instructions. Shorter ones spin on a barrier.


class Binary:
    """One compiled kernel. Opcodes are counted without their modifiers: HGMMA, HMMA, LDGSTS, MUFU."""

    def __init__(self, compiled, options):
        self.name = compiled.name
        self.cubin = compiled.asm["cubin"]
        self.asm = compiled.asm
        self.shared = compiled.metadata.shared
        self.warps = compiled.metadata.num_warps
        self.options = options  # The launch's keyword arguments.

    def __repr__(self):
        return (
            f"<{self.name}: {self.registers} registers, {self.stack} B of stack, {self.shared} B shared,"
            f" loops of {[loop.total() for loop in self.loops]}>"
        )

    def _dump(self, flag):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    @cached_property
    def _resources(self):
        return {name: int(size) for name, size in re.findall(r"\b([A-Z]+):(\d+)", self._dump("-res-usage"))}

    @property
    def registers(self):
        return self._resources["REG"]

    @property
    def stack(self):
        """Bytes for each thread. Spilled registers go there."""
        return self._resources["STACK"] + self._resources["LOCAL"]

    @cached_property
    def sass(self):
        return self._dump("-sass")

    @cached_property
    def _instructions(self):
        return [(int(address, 16), opcode, rest) for address, opcode, rest in _INSTRUCTION.findall(self.sass)]

    def _count(self, first, last):
        return Counter(opcode for address, opcode, _ in self._instructions if first <= address <= last)

    @property
    def opcodes(self):
        return self._count(0, float("inf"))

    @cached_property
    def loops(self):
        """The opcodes of each innermost loop, in the order of the code. `total()` gives a loop's length."""
        # What follows the last exit are rare paths, whose jumps back close no loop.
        end = max(address for address, opcode, _ in self._instructions if opcode == "EXIT")
        jumps = [
            (int(re.findall(r"0x[0-9a-f]+", rest)[-1], 16), address)
            for address, opcode, rest in self._instructions
            if opcode == "BRA" and address < end
        ]
        spans = [span for span in jumps if self._count(*span).total() >= _SHORTEST_LOOP]
        return [
            self._count(first, last)
            for first, last in spans
            if not any(first <= start and stop < last for start, stop in spans)
        ]

    @property
    def main_loop(self):
        """The longest innermost loop. It is empty if the kernel has none."""
        return max(self.loops, key=Counter.total, default=Counter())


class _Driver:
    """Only what Triton asks of a driver on the way to a launch. Its caches tell devices apart by their capability."""

    def __init__(self, capability):
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)


def stand_in(device):
    """A `Gpu` with the properties of one of DEVICES, whose tensors are on the CPU."""
    gpu = StandInGpu()
    gpu.capability, gpu.multiprocessors, gpu.shared_memory = DEVICES[device]
    return gpu


@contextmanager
def compiling(device):
    """Gives a stand-in for the device, and a list. In place of running, each distinct launch adds its `Binary` there.

    A launch that needs more shared memory than the device has fails, as it would on the device.
    """
    assert not triton.knobs.runtime.interpret, "The interpreter is on. Use run_script."
    gpu = stand_in(device)
    binaries = []
    seen = set()
    launch = JITFunction.run
    major, minor = gpu.capability

    def compile_launch(kernel, *args, grid, warmup, **options):
        compiled = launch(kernel, *args, grid=grid, warmup=True, **options)
        assert compiled.metadata.shared <= gpu.shared_memory, (compiled.name, device, compiled.metadata.shared, options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            binaries.append(Binary(compiled, options))

    triton.runtime.driver.set_active(_Driver(10 * major + minor))
    with mock.patch.object(JITFunction, "run", compile_launch):
        yield gpu, binaries


def run_script(path, *arguments):
    """Runs a Python file with the interpreter off, and returns what it prints. Its failure is the test's."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.check_output(
        [sys.executable, path, *arguments], env=environment | {"PYTHONPATH": python_path()}, text=True
    )
