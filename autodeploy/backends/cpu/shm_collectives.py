"""Collectives as kernels, for ranks on one host. A step of a split model is then still one native call."""

import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Library, ffi
from autodeploy.ops.collective import Communicator


class ShmCommunicator(Communicator):
    name = "shared memory"

    @staticmethod
    def num_bytes(library: Library, size: int) -> int:
        return (size + 1) * library.c.COUNTER_BYTES + 2 * size * library.c.SLOT_FLOATS * 4

    def __init__(self, library: Library, memory: mmap.mmap, rank: int, size: int) -> None:
        """All ranks map the same `num_bytes`, which start as zeros."""
        self._library = library
        self._rank = rank
        self._size = size
        self._memory = torch.frombuffer(memory, dtype=torch.int32)
        self._counters = self._memory[:: library.c.COUNTER_BYTES // 4][: size + 1].numpy()
        self._widths: dict[tuple[int, ...], Any] = {}

    def fields(self, x: dict[str, Any], widths: Sequence[int]) -> dict[str, Any]:
        """The `ShmCommunicator` of program.h. An all-reduce needs only one width."""
        widths = (*widths,) * (self._size // len(widths))
        array = self._widths.setdefault(widths, ffi.new("int32_t[]", widths))
        memory = self._library.pointer(self._memory)
        return {"x": x, "memory": memory, "widths": array, "rank": self._rank, "size": self._size}

    def _run(self, kernel: int, x: Tensor, widths: Sequence[int]) -> Tensor:
        x = x.float().contiguous()
        pointer = self._library.pointer
        out = x.new_empty(len(x), sum(widths))
        exchange = self.fields({"data": pointer(x), "stride": x.shape[1]}, widths)
        instruction = {"kernel": kernel, "out": [pointer(out), out.shape[1]], "collective": exchange}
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
