"""All-reduce and all-gather through shared memory, for ranks on one host."""

import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Fields, Library, ffi
from autodeploy.ops.collective import Communicator


class ShmCommunicator(Communicator):
    """Collectives as C kernels, so that a step of a sharded model is still one native call."""

    name = "shared memory"

    @staticmethod
    def num_bytes(library: Library, size: int) -> int:
        """The size of the shared memory for `size` ranks."""
        return (size + 1) * library.c.COUNTER_BYTES + 2 * size * library.c.SLOT_FLOATS * 4

    def __init__(self, library: Library, memory: mmap.mmap, rank: int, size: int) -> None:
        """All ranks map the same `memory`, which has `num_bytes` bytes and starts as zeros."""
        self._library = library
        self._rank = rank
        self._size = size
        self._memory = torch.frombuffer(memory, dtype=torch.int32)
        self._counters = self._memory[:: library.c.COUNTER_BYTES // 4][: size + 1].numpy()
        self._widths: dict[tuple[int, ...], Any] = {}

    def fields(self, x: Fields, widths: Sequence[int]) -> Fields:
        """The `Collective` of program.h for the `Rows` in `x`. An all-reduce needs only one width."""
        widths = tuple(widths) * (self._size // len(widths))
        array = self._widths.setdefault(widths, ffi.new("int32_t[]", widths))
        memory = self._library.pointer(self._memory)
        return {"x": x, "memory": memory, "widths": array, "rank": self._rank, "size": self._size}

    def _run(self, kernel: int, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Runs one collective on its own, for a caller that is not a `CpuProgram`."""
        x = x.float().contiguous()
        pointer = self._library.pointer
        out = x.new_empty(len(x), sum(widths))
        operands = self.fields({"data": pointer(x), "stride": x.shape[1]}, widths)
        instruction = {"kernel": kernel, "out": [pointer(out), out.shape[1]], "collective": operands}
        batch = ffi.new("Batch *", [len(x)])
        workspace = ffi.new("Workspace *", {"threads": 1})
        self._library.replay(ffi.new("Instruction[]", [instruction]), batch, workspace)
        return out

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._run(self._library.c.ALL_REDUCE, x, [x.shape[1]])

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return self._run(self._library.c.ALL_GATHER, x, widths)

    def absent(self) -> list[int]:
        rounds = self._counters[:-1] - self._counters[self._rank]  # The counters wrap around.
        return [rank for rank in range(self._size) if rounds[rank] < rounds.max()]

    def abort(self) -> None:
        self._counters[-1] = 1
