"""The runs that a program in a narrow type is compared with. On several ranks, all make the same calls."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.backends.cuda.reference import moe_routing
from autodeploy.backends.cuda.reference.float32_program import Float32Program, SimulatedPrecision
from autodeploy.backends.program import Observer
from autodeploy.backends.tf32 import ieee_convolutions, ieee_matmuls
from autodeploy.core.step_input import StepInput
from autodeploy.ops.constants import Constants
from autodeploy.ops.lora import Adapter
from autodeploy.plan import Node

_MAX_UNROUNDED_BYTES = 2**30  # On the host. More would come close to a second copy of the weights.


@dataclass
class DtypeRecordingConstants(Constants):
    """Notes the type that each constant has before a program rounds it."""

    dtypes: dict[Node, torch.dtype] = field(default_factory=dict)

    def __call__(self, root: Node) -> Tensor:
        value = super().__call__(root)
        self.dtypes[root] = value.dtype
        return value


class Baselines:
    def __init__(self, program: CudaProgram, constants: DtypeRecordingConstants) -> None:
        """`constants` are those that the program has just been loaded from."""
        self._program = program
        self._unrounded = _unrounded(program, constants)
        self._choices: list[Tensor] = []
        self.replay = moe_routing.Replay([])  # Of the last run.
        self.has_experts = any(map(moe_routing.choice_operand, program.nodes))

    @property
    def is_exact(self) -> bool:
        """Whether the float32 run is free of all rounding that the reference does not share."""
        return self._unrounded is not None

    def record_choices(self, steps: list[StepInput]) -> None:
        self._choices = moe_routing.record_choices(self._program, steps)

    def run(
        self,
        steps: list[StepInput],
        adapter: Adapter | None,
        replays: bool,
        scale: float | None,
        observer: Observer | None = None,
    ) -> Tensor:
        """The logits in float32 or, with a `scale`, rounded as the program's types demand. The adapter takes slot 1.

        With `replays`, tokens go to the experts that were last recorded.
        """
        program = self._program
        self.replay = moe_routing.Replay(self._choices)
        amend = self.replay.amend if replays else None
        if scale:
            rounding = SimulatedPrecision(program.dtype, program.limits.cache_dtype, scale)
            widened = Float32Program(program, steps, {}, rounding, amend)
        else:
            widened = Float32Program(program, steps, self._unrounded or {}, amend=amend)
        if adapter:
            widened.set_adapter(1, adapter)
        matmuls: Any = nullcontext() if scale else ieee_matmuls  # Where TF32 is on, it is part of the rounding.
        with program.gpu.active(), matmuls, ieee_convolutions:
            return torch.cat([widened.forward(step, observer=observer).cpu() for step in steps])


def _unrounded(program: CudaProgram, constants: DtypeRecordingConstants) -> dict[Node, Tensor] | None:
    """The constants that the program has rounded, such as a table of sines, as they were. None if they are too many."""
    kept = {}
    num_bytes = 0
    for node, held in program.constants.items():
        if isinstance(held, Tensor) and held.dtype not in (node.dtype, constants.dtypes[node]):
            value = constants(node).to(node.dtype)
            if not value.equal(held.cpu().to(node.dtype)):
                kept[node] = value.contiguous()
                num_bytes += value.nbytes
            if num_bytes > _MAX_UNROUNDED_BYTES:
                return None
    return kept
