"""A matrix in the layout of the CPU kernels, as plain data."""

from dataclasses import dataclass

from autodeploy.core.values import Values


@dataclass(frozen=True)
class PackedMatrix:
    """The members of a `Panels` of the CPU backend's program.h, by their names there."""

    sizes: dict[str, int]
    arrays: dict[str, Values]  # What its pointers point to.

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())
