"""Overwrites or frees the weights that the CPU kernels read, at the addresses that their instructions hold."""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Library
from autodeploy.backends.cpu.memory import Arena
from autodeploy.backends.cpu.weights import FLOAT_TYPES, USES, CpuWeights, Use, constant_key, digest_of
from autodeploy.backends.plan_weights import PlanWeights, WeightReader
from autodeploy.core.packed_matrix import PackedMatrix
from autodeploy.core.values import Values
from autodeploy.errors import DeploymentError
from autodeploy.ops.constants import Constants
from autodeploy.plan import Node
from autodeploy.utils.pages import discard_pages

_MAX_PADDING = 64  # Bytes between two arrays that lie side by side, in an arena or in a file.


class HeldWeights:
    """The constants of a CPU program, whether it has packed them itself or mapped them from the compile cache.

    Args:
        library: The build of the kernels.
        plan_weights: Of the plan that the program was lowered from.
        held: All constants that the kernels read, by `constant_key`.
        in_pytorch: The constants that ops in PyTorch read, which are small and stay in memory.
    """

    def __init__(
        self,
        library: Library,
        plan_weights: PlanWeights,
        held: Mapping[str, PackedMatrix],
        in_pytorch: Mapping[Node, Tensor],
    ) -> None:
        self._in_pytorch = in_pytorch
        self._library = library
        self._plan_weights = plan_weights
        self._held = held
        self._on_own_pages: set[str] = set()

    @cached_property
    def _keys(self) -> dict[Node, dict[str, Use]]:
        """For each operand that is made from weights, the forms in which the kernels read it."""
        keys = {}
        for node in self._plan_weights.names:
            digest = digest_of(node)
            keys[node] = {key: use for use in USES if (key := constant_key(digest, use)) in self._held}
            if not keys[node] and node not in self._in_pytorch:
                raise DeploymentError("the program does not hold a weight that its plan names")
        return keys

    def write(self, names: Collection[str], read: WeightReader) -> None:
        """Computes again the constants that these weights go into."""
        constants = self._plan_weights.constants(read)
        nodes = self._plan_weights.made_from(names)
        targets = {key: (node, use) for node in nodes for key, use in self._keys[node].items()}
        # A mapped file is private, so a write would not reach it. But its copy would be in small pages, which are slow.
        if not targets.keys() <= self._on_own_pages:
            self._discard(set(targets))
        for key, (node, use) in targets.items():
            held = self._held[key]
            if _InPlace(self._library, constants, held).lay_out(node, use).sizes != held.sizes:
                raise _layout_error()
        for node in self._in_pytorch.keys() & nodes:
            self._in_pytorch[node].copy_(constants(node))

    def discard(self) -> None:
        """Returns the memory of all weights to the system."""
        self._discard({key for keys in self._keys.values() for key in keys})

    def _discard(self, keys: set[str]) -> None:
        """Neighbours go as one range, so that the huge pages which they share go too."""
        spans = sorted(
            (self._library.address(array), array.nbytes, key in keys)
            for key, matrix in self._held.items()
            for array in matrix.arrays.values()
        )
        start = stop = 0
        for address, size, is_discarded in spans:
            if not is_discarded or address > stop + _MAX_PADDING:
                discard_pages(start, stop - start)
                start = stop = address if is_discarded else 0
            if is_discarded:
                stop = address + size
        discard_pages(start, stop - start)
        self._on_own_pages |= keys


class _InPlace(CpuWeights):
    """Lays one constant out in the memory, and in the type, that it has now."""

    def __init__(self, library: Library, constants: Constants, held: PackedMatrix) -> None:
        held_type = held.sizes.get("type")
        super().__init__(library, constants, use_int16=held_type == library.c.PACKED)
        self.arena = _SameArrays(held.arrays.values())
        dtypes = {library.enum(name): dtype for dtype, name in FLOAT_TYPES.items()}
        self._dtype = dtypes.get(held_type, torch.bfloat16)  # type: ignore[arg-type]

    def read_floats(self, node: Node) -> Tensor:
        return super().read_floats(node).to(self._dtype)


class _SameArrays(Arena):
    """Hands out existing arrays, in the order in which an arena once gave them."""

    def __init__(self, arrays: Iterable[Values]) -> None:
        self._arrays = iter(arrays)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        array = next(self._arrays, None)
        if array is None or array.nbytes != math.prod(shape) * dtype.itemsize:
            raise _layout_error()
        return torch.as_tensor(array).view(-1).view(torch.uint8).view(dtype).view(shape)


def _layout_error() -> DeploymentError:
    return DeploymentError("a new weight does not have the layout of the one that it replaces")
