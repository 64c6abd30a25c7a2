"""Runs the float32 baselines, against which a GPU's kernels are verified, on all ranks of a tensor-parallel group."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from autodeploy.backends.program import Observer
from autodeploy.core.step_input import StepInput
from autodeploy.ops.lora import Adapter
from autodeploy.worker import messages
from autodeploy.worker.tp_group import TensorParallelGroup

if TYPE_CHECKING:
    from autodeploy.backends.cuda.reference.baselines import Baselines


class GroupBaselines:
    """The `Baselines` of all ranks of a group. Its methods do what those of that class do, on all ranks at once."""

    def __init__(self, tp_group: TensorParallelGroup, device: torch.device, own: "Baselines") -> None:
        self._tp_group = tp_group
        self._device = device
        self._own: Baselines | None = own

    @property
    def own(self) -> "Baselines":
        """The driver's."""
        assert self._own, "They have been closed."
        return self._own

    def run(
        self,
        steps: list[StepInput],
        adapter: Adapter | None,
        replays: bool = False,
        scale: float | None = None,
        observer: Observer | None = None,
    ) -> Tensor:
        command = messages.RunBaseline(steps, adapter, replays, scale)
        run_here = partial(self.own.run, steps, adapter, replays, scale, observer)
        logits, _ = self._tp_group.run_on_all(self._device, command, messages.Done, run_here)
        return logits

    def is_exact(self) -> bool:
        command = messages.DescribeBaselines()
        is_exact, replies = self._tp_group.run_on_all(
            self._device, command, messages.BaselineInfo, lambda: self.own.is_exact
        )
        return is_exact and all(reply.is_exact for reply in replies)

    def record_choices(self, steps: list[StepInput]) -> None:
        command = messages.RecordExpertChoices(steps)
        self._tp_group.run_on_all(self._device, command, messages.Done, partial(self.own.record_choices, steps))

    def close(self) -> None:
        """Frees what all ranks have kept for verification."""
        control = self._tp_group.control
        self._own = None
        if control.connections:  # A group that has been closed has none.
            control.broadcast(messages.DropBaselines())
