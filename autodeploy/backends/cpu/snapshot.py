"""A CPU program as plain data, and the program that runs from that data without PyTorch.

A snapshot holds the structs of program.h. In place of each pointer it has an `Address`: the name of a piece of memory,
and an offset in it. The pieces are the packed matrices, the other constants, and memory that starts out as zeros.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy
from numpy.typing import NDArray

from autodeploy.backends.cpu.library import Library, ffi
from autodeploy.backends.cpu.native_step import NativeStep
from autodeploy.backends.cpu.sampler import CpuSampler
from autodeploy.backends.program import Observer, Program, StepLimits
from autodeploy.core.packed_matrix import PackedMatrix
from autodeploy.core.step_input import StepInput
from autodeploy.core.values import Values
from autodeploy.utils.lazy_torch import set_up_thread, torch
from autodeploy.utils.pages import discard_pages, zeroed_pages

if TYPE_CHECKING:
    from torch import Tensor

    from autodeploy.backends.cpu.held_weights import HeldWeights
    from autodeploy.backends.plan_weights import WeightReader
    from autodeploy.plan import Plan

Address = tuple[str, int]
CACHE = "cache"  # The name of the KV cache's memory.


@dataclass(frozen=True)
class ArrayPlace:
    """Where a vector or a matrix of int32 or float32 lies."""

    address: Address
    shape: tuple[int, ...]
    stride: int  # Entries from one row to the next.


@dataclass(frozen=True)
class ProgramSnapshot:
    """A program in which every op has a kernel. In its structs, a list is an `Address`, and a missing pointer null."""

    limits: StepLimits
    vocab_size: int
    weight_bytes: int
    block_bytes: int  # Of the KV cache.
    zeroed_bytes: dict[str, int]  # The size of each piece of scratch memory.
    instructions: list[dict[str, Any]]
    batch: dict[str, Any]
    workspace: dict[str, Any]
    step_arrays: dict[str, ArrayPlace]
    logits: ArrayPlace
    hidden_states: ArrayPlace | None  # The input of the output head, if the plan has one.
    num_before_head: int  # Instructions.


def pieces_of(matrices: Mapping[str, PackedMatrix]) -> dict[str, Values]:
    """The arrays of these matrices, by the names that addresses use."""
    return {f"{key}/{name}": array for key, matrix in matrices.items() for name, array in matrix.arrays.items()}


class SnapshotProgram(Program):
    """Runs a snapshot. It gives NumPy arrays in place of tensors, and `sample` takes either.

    Args:
        snapshot: What `take_snapshot` gave for this same build of the kernels. No kernel checks its pointers.
        matrices: The packed matrices and the constants that it points to.
        library: The build of the kernels.
        num_blocks: The size of the KV cache, which need not be the snapshot's.
    """

    gives_arrays = True

    def __init__(
        self, snapshot: ProgramSnapshot, matrices: Mapping[str, PackedMatrix], library: Library, num_blocks: int
    ) -> None:
        self.kernels = library.name
        self.weight_bytes = snapshot.weight_bytes
        self.pytorch_ops = Counter()
        self._library = library
        self._threads = snapshot.workspace["threads"]
        self._matrices = matrices
        self._max_seq_len = snapshot.limits.max_seq_len
        self._held_weights: HeldWeights | None = None  # It needs the plan.
        self._scratch = [*snapshot.zeroed_bytes, CACHE]
        self._memory: dict[str, Any] = pieces_of(matrices)
        for name, size in (snapshot.zeroed_bytes | {CACHE: num_blocks * snapshot.block_bytes}).items():
            self._memory[name] = numpy.frombuffer(zeroed_pages(size + 1), numpy.uint8)
        self._starts = {name: ffi.cast("char *", library.pointer(piece)) for name, piece in self._memory.items()}

        self._instructions = ffi.new("Instruction[]", [self._with_pointers(each) for each in snapshot.instructions])
        self._before_head = self._instructions[0 : snapshot.num_before_head]
        self._step = NativeStep(
            {name: self._array(place, numpy.int32).data for name, place in snapshot.step_arrays.items()},
            self._with_pointers(snapshot.batch),
            self._with_pointers(snapshot.workspace),
            replace(snapshot.limits, num_blocks=num_blocks),
            snapshot.vocab_size,
        )
        self._all_logits = self._array(snapshot.logits, numpy.float32)
        self._logits = self._all_logits[:0]  # The same object for steps of one size, so that the sampler is reused.
        self._hidden_states = None
        if snapshot.hidden_states:
            self._hidden_states = self._array(snapshot.hidden_states, numpy.float32)
        self._sampler: CpuSampler | None = None

    def _with_pointers(self, fields: dict[str, Any]) -> dict[str, Any]:
        struct = {}
        for name, value in fields.items():
            if isinstance(value, dict):
                struct[name] = self._with_pointers(value)
            elif isinstance(value, list):
                piece, offset = value
                struct[name] = ffi.cast("void *", self._starts[piece] + offset)
            else:
                struct[name] = value
        return struct

    def _array(self, place: ArrayPlace, dtype: type) -> NDArray[Any]:
        piece, offset = place.address
        strides = (4 * place.stride, 4)[: len(place.shape)]
        return numpy.ndarray(place.shape, dtype, self._memory[piece], offset, strides)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cpu")

    def forward(
        self, step: StepInput, sampled: Values | None = None, *, exact: bool = False, observer: Observer | None = None
    ) -> Any:
        assert not exact, "Only verification asks for this, and it needs the plan."
        assert not observer
        self._step.stage(step, sampled)
        num_rows = len(step.logit_rows)
        if step.wants_hidden:
            assert self._hidden_states is not None
            self._library.replay(self._before_head, self._step.batch, self._step.workspace)
            return self.as_tensor(self._hidden_states[:num_rows])
        self._library.replay(self._instructions, self._step.batch, self._step.workspace)
        if num_rows != len(self._logits):
            self._logits = self._all_logits[:num_rows]
        return self._logits

    def sample(self, logits: Values, settings: Values | None) -> Any:
        if self._sampler is None or self._sampler.logits is not logits:
            self._sampler = CpuSampler(logits, self._library, self._step.workspace)
        return self._sampler.run(settings)

    def attach_plan(self, plan: Plan) -> None:
        """Takes the plan that the snapshot was taken of. Only with that can it write or free its weights."""
        from autodeploy.backends.cpu.held_weights import HeldWeights  # These import PyTorch.
        from autodeploy.backends.plan_weights import PlanWeights

        self._held_weights = HeldWeights(self._library, PlanWeights(plan, self._max_seq_len), self._matrices, {})

    def write_weights(self, names: Collection[str], read: WeightReader) -> None:
        assert self._held_weights
        set_up_thread(self._threads)
        self._held_weights.write(names, read)

    def sleep(self, keeps_weights: bool) -> None:
        for name in self._scratch:
            discard_pages(self._library.address(self._memory[name]), self._memory[name].nbytes)
        if not keeps_weights:
            assert self._held_weights
            self._held_weights.discard()

    def profile(self, step: StepInput) -> dict[str, float]:
        raise NotImplementedError("A snapshot does not name its ops.")

    def as_tensor(self, values: Values) -> Tensor:
        set_up_thread(self._threads)
        return torch.as_tensor(values)
