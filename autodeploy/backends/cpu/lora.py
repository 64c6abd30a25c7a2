"""The adapters that the products of a replay plan can apply, by slot."""

from typing import Any

import torch
from torch import Tensor

from autodeploy.backends.cpu.library import Library, ffi
from autodeploy.backends.cpu.memory import in_panels
from autodeploy.backends.program import Limits, aligned
from autodeploy.ops.lora import Adapter, lora_weight_slices
from autodeploy.plan import Plan


class AdapterTables:
    def __init__(self, plan: Plan, limits: Limits, library: Library, may_narrow: bool = False) -> None:
        """`may_narrow` has factors held in float16, where their values suit it."""
        self._may_narrow = may_narrow
        self._library = library
        self._max_tokens = limits.max_tokens
        self._cuts = lora_weight_slices(plan)
        self._gated = {
            node["adapters"]["index"] for node in plan.runtime_nodes() if node.op == "gated_linear" and node["adapters"]
        }
        self.tables = [ffi.new("LoraWeights[]", limits.max_adapters + 1) for _ in self._cuts]  # By product.
        self.projections = torch.empty(limits.max_tokens, 0)  # Scratch, as wide as the largest rank so far.
        self._held: dict[tuple[int, int], dict[str, Tensor]] = {}

    def set(self, slot: int, adapter: Adapter) -> None:
        width = self._library.panel_width

        def packed(matrix: Tensor, gated: bool) -> Tensor:
            return in_panels(matrix, width, gated).movedim(-1, -3).contiguous()

        for index, (table, cuts) in enumerate(zip(self.tables, self._cuts, strict=True)):
            table[slot].rank = 0
            self._held.pop((index, slot), None)
            if not (change := adapter.for_slices(cuts)):
                continue
            rank = len(change.down)
            gated = index in self._gated
            if rank > self.projections.shape[1]:
                self.projections = torch.empty(self._max_tokens, aligned(rank))
            held = self._held[index, slot] = {"down": packed(change.down, False), "up": packed(change.up, gated)}
            is_narrow = self._may_narrow and all(map(_suits_float16, held.values()))
            if is_narrow:
                held |= {name: factor.half() for name, factor in held.items()}
            if change.gains is not None:
                held["gains"] = packed(change.gains.unsqueeze(1), gated)
            fields: dict[str, Any] = {name: self._library.pointer(held.get(name)) for name in ("down", "up", "gains")}
            table[slot] = fields | {
                "rank": rank,
                "type": self._library.c.FLOAT16 if is_narrow else self._library.c.FLOAT32,
            }


def _suits_float16(factor: Tensor) -> bool:
    """Whether it loses no more than that type's last bit, as a whole. Values out of its range do."""
    return bool((factor.half() - factor).norm() <= factor.norm() / 2**11)
