"""The reference runs that verification compares a 16-bit program with. On several ranks, all make the same calls."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.backends.cuda.reference import moe_routing
from autodeploy.backends.cuda.reference.float32_program import Float32Program, SimulatedPrecision
from autodeploy.backends.program import Observer
from autodeploy.backends.tf32 import ieee_convolutions, ieee_matmuls
from autodeploy.core.step_input import StepInput
from autodeploy.errors import DeploymentError
from autodeploy.ops.constants import Constants
from autodeploy.ops.lora import Adapter
from autodeploy.plan import Node, map_nodes

_MAX_UNROUNDED_BYTES = 2**30  # On the host. More would come close to a second copy of the weights.
_SINE_TOLERANCE = 1e-4


@dataclass
class DtypeRecordingConstants(Constants):
    """A source of constants that records the type that each has before a program rounds it."""

    dtypes: dict[Node, torch.dtype] = field(default_factory=dict)

    def __call__(self, root: Node) -> Tensor:
        value = super().__call__(root)
        self.dtypes[root] = value.dtype
        return value


class Baselines:
    """Runs a loaded program's plan on the ops' definitions, either in float32 or with simulated rounding.

    Args:
        program: The program to verify.
        constants: The constants that the program has just been loaded from.
    """

    def __init__(self, program: CudaProgram, constants: DtypeRecordingConstants) -> None:
        self._program = program
        self._unrounded = _unrounded(program, constants)
        self._choices: list[Tensor] = []
        self.replay = moe_routing.RoutingReplay([])  # Of the last run.
        self.has_experts = any(map(moe_routing.choice_operand, program.nodes))

    @property
    def is_exact(self) -> bool:
        """Whether the float32 run is free of all rounding that the reference does not share."""
        return self._unrounded is not None

    def record_choices(self, steps: list[StepInput]) -> None:
        """Runs the program itself on these steps, and records the experts that it routes each token to."""
        self._choices = moe_routing.record_choices(self._program, steps)

    def check_rope_angles(self) -> None:
        """Raises `DeploymentError` if the program's cosines and sines are wrong at any magnitude of positions.

        An error in a frequency grows with the position. On the short probe it can hide in the rounding of the logits.
        """
        program = self._program
        last = program.limits.max_seq_len - 1
        positions = torch.tensor([last >> shift for shift in range(last.bit_length() + 1)], device=program.device)
        # A frequency that is computed, as dynamic RoPE's is, may differ in its last bits.
        limits = _SINE_TOLERANCE + 4 * torch.finfo(torch.float32).eps * positions
        for node in program.nodes:
            if node.op != "sinusoids":
                continue
            operands = program.constants | {node["positions"]: positions[:, None].repeat(1, program.position_axes)}
            args = map_nodes(node.args, operands.__getitem__)
            with program.gpu.active():
                errors = (program.run_op(node, args) - ops.run(node, args, None)).abs().amax(-1)
                if not (errors <= limits).all():
                    raise DeploymentError(f"verification failed: RoPE's cosines or sines are off by {errors.max():.3g}")

    def run(
        self,
        steps: list[StepInput],
        adapter: Adapter | None,
        replays: bool,
        scale: float | None,
        observer: Observer | None = None,
    ) -> Tensor:
        """Runs the steps on a cache of their own.

        Args:
            steps: The steps, in order.
            adapter: A LoRA adapter to load in slot 1, or None.
            replays: Whether tokens go to the experts that `record_choices` last recorded.
            scale: None for a run in float32. Otherwise results are rounded as the program's types demand, with this
                scale (see `ops.rounding.rounded`).
            observer: It is called after each op.

        Returns:
            The logits of all steps, on the host.
        """
        program = self._program
        self.replay = moe_routing.RoutingReplay(self._choices)
        amend = self.replay.amend if replays else None
        if scale:
            precision = SimulatedPrecision(program.dtype, program.limits.cache_dtype, scale)
            baseline = Float32Program(program, steps, {}, precision, amend)
        else:
            baseline = Float32Program(program, steps, self._unrounded or {}, amend=amend)
        if adapter:
            baseline.set_adapter(1, adapter)
        matmuls: Any = nullcontext() if scale else ieee_matmuls  # Where TF32 is on, it is part of the rounding.
        with program.gpu.active(), matmuls, ieee_convolutions:
            return torch.cat([baseline.forward(step, observer=observer).cpu() for step in steps])


def _unrounded(program: CudaProgram, constants: DtypeRecordingConstants) -> dict[Node, Tensor] | None:
    """The original values of the constants that the program has rounded, such as a table of sines.

    Returns None if they would take too much memory.
    """
    originals = {}
    num_bytes = 0
    for node, held in program.constants.items():
        # A weight that is shared with another program has not been read, so its type is unknown.
        if isinstance(held, Tensor) and held.dtype not in (node.dtype, constants.dtypes.get(node)):
            value = constants(node).to(node.dtype)
            if not value.equal(held.cpu().to(node.dtype)):
                originals[node] = value.contiguous()
                num_bytes += value.nbytes
            if num_bytes > _MAX_UNROUNDED_BYTES:
                return None
    return originals
