"""Turns a loaded CPU program into the plain data of snapshot.py."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from torch import Tensor

from autodeploy.backends.cpu.library import Fields, Library, ffi
from autodeploy.backends.cpu.program import CpuProgram
from autodeploy.backends.cpu.snapshot import CACHE, Address, ArrayPlace, ProgramSnapshot, pieces_of
from autodeploy.backends.program import StepLimits
from autodeploy.core.packed_matrix import PackedMatrix
from autodeploy.core.values import Values


def can_take_snapshot(program: CpuProgram) -> bool:
    """Whether a step is one native call, over memory that nothing but the kernels writes, with fixed instructions."""
    is_native = len(program.segments) == 1 and program.segments[0].instructions is not None
    is_alone = program.communicator is None and not program.limits.max_adapters
    return is_native and is_alone and program.serves_as_lowered


def take_snapshot(program: CpuProgram) -> tuple[ProgramSnapshot, dict[str, PackedMatrix]]:
    """Returns the snapshot, and the constants that it needs besides `program.packed_matrices`."""
    constants = program.weights.other_constants
    scratch = {f"scratch {index}": block for index, block in enumerate(program.arena.blocks)}
    pieces = pieces_of({**program.packed_matrices, **constants}) | scratch
    if program.caches:
        (pieces[CACHE],) = program.cache_arena.blocks
    addresses = _Addresses(program.library, pieces)

    (segment,) = program.segments
    hidden_states = None
    num_before_head = 0
    if program.head:
        hidden_states = addresses.place_of(program.buffers[program.head["x"]])
        num_before_head = segment.nodes.index(program.head)
    snapshot = ProgramSnapshot(
        limits=StepLimits(**{field.name: getattr(program.limits, field.name) for field in fields(StepLimits)}),
        vocab_size=program.vocab_size,
        weight_bytes=program.weight_bytes,
        block_bytes=program.cache_arena.used // program.limits.num_blocks,
        zeroed_bytes={name: block.nbytes for name, block in scratch.items()},
        instructions=[addresses.in_struct(instruction) for instruction in segment.fields],
        batch=addresses.in_struct(program.batch_fields),
        workspace=addresses.in_struct(program.workspace_fields),
        step_arrays={name: addresses.place_of(array) for name, array in program.indices.items()},
        logits=addresses.place_of(program.buffers[program.output]),
        hidden_states=hidden_states,
        num_before_head=num_before_head,
    )
    return snapshot, constants


class _Addresses:
    """Finds the piece of memory that a pointer points into."""

    def __init__(self, library: Library, pieces: Mapping[str, Values]) -> None:
        self._library = library
        self._pieces = sorted((_number(library.pointer(piece)), piece.nbytes, name) for name, piece in pieces.items())

    def _address_of(self, pointer: Any) -> Address:
        number = _number(pointer)
        start, size, name = self._pieces[bisect_right(self._pieces, number, key=lambda piece: piece[0]) - 1]
        assert start <= number < start + size, "A kernel reads memory that a snapshot does not hold."
        return name, number - start

    def place_of(self, array: Tensor) -> ArrayPlace:
        return ArrayPlace(self._address_of(self._library.pointer(array)), tuple(array.shape), array.stride(0))

    def in_struct(self, struct: Fields) -> dict[str, Any]:
        """Returns the fields with addresses in place of pointers."""
        result: dict[str, Any] = {}
        for name, value in struct.items():
            if isinstance(value, dict):
                result[name] = self.in_struct(value)
            elif not isinstance(value, ffi.CData):
                result[name] = value
            elif value != ffi.NULL:
                result[name] = list(self._address_of(value))
        return result


def _number(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))
