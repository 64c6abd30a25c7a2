"""The LoRA weights that the CPU kernels apply."""

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Library, ffi
from autodeploy.backends.cpu.memory import in_panels
from autodeploy.backends.program import Limits, aligned
from autodeploy.ops.lora import Adapter, LoraWeights, lora_weight_slices
from autodeploy.plan import Plan
from autodeploy.utils.dtypes import dtype_name


class LoraTables:
    """For each matmul that takes adapters, a C array of `LoraWeights` with an entry for each slot.

    Instructions point at the arrays, so an adapter is swapped in without lowering anything again.
    """

    def __init__(self, plan: Plan, limits: Limits, library: Library, use_float16: bool = False) -> None:
        """With `use_float16`, LoRA matrices are held in float16 where their values fit it."""
        self._use_float16 = use_float16
        self._library = library
        self._max_tokens = limits.max_tokens
        self._slices = lora_weight_slices(plan)
        gated = [node for node in plan.runtime_nodes() if node.op == "gated_linear" and node["adapters"]]
        self._gated = {node["adapters"]["index"] for node in gated}
        self.tables = [ffi.new("LoraWeights[]", limits.max_adapters + 1) for _ in self._slices]
        self.projections = torch.empty(limits.max_tokens, 0)  # Scratch, as wide as the largest rank so far.
        self._held: dict[tuple[int, int], dict[str, Tensor]] = {}

    def set(self, slot: int, adapter: Adapter) -> None:
        """Puts an adapter in a slot, in place of what the slot held."""
        for index, (table, slices) in enumerate(zip(self.tables, self._slices, strict=True)):
            table[slot].rank = 0
            self._held.pop((index, slot), None)
            change = adapter.for_slices(slices)
            if change is None:
                continue
            rank = len(change.down)
            if rank > self.projections.shape[1]:
                self.projections = torch.empty(self._max_tokens, aligned(rank))
            tensors = self._pack(change, gated=index in self._gated)
            self._held[index, slot] = tensors
            table[slot] = {
                "down": self._library.pointer(tensors["down"]),
                "up": self._library.pointer(tensors["up"]),
                "gains": self._library.pointer(tensors.get("gains")),
                "rank": rank,
                "type": self._library.enum(dtype_name(tensors["down"].dtype)),
            }

    def _pack(self, change: LoraWeights, gated: bool) -> dict[str, Tensor]:
        """The tensors of one change, in the layout of `Panels`."""

        def as_panels(matrix: Tensor, gated: bool) -> Tensor:
            return in_panels(matrix, self._library.panel_width, gated).movedim(-1, -3).contiguous()

        down = as_panels(change.down, gated=False)
        up = as_panels(change.up, gated)
        if self._use_float16 and _fits_float16(down) and _fits_float16(up):
            down = down.half()
            up = up.half()
        tensors = {"down": down, "up": up}
        if change.gains is not None:
            tensors["gains"] = as_panels(change.gains.unsqueeze(1), gated)
        return tensors


def _fits_float16(factor: Tensor) -> bool:
    """Whether the matrix as a whole loses no more than float16's last bit. Values out of its range lose more."""
    return bool((factor.half() - factor).norm() <= factor.norm() / 2**11)
