"""The experts that a program chose for each token, and a float32 run that takes the same ones.

Where a router nearly ties, any rounding may tip it, and that moves logprobs by far more than the rounding itself.
Runs are comparable only if they agree on those choices.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.core.step_input import StepInput
from autodeploy.plan import Node


def choice_operand(node: Node) -> str | None:
    """The name of the operand through which a router's choice reaches this op."""
    if node.op == "expert_linear" and node["ids"]:
        return "ids"
    return "weights" if node.op == "mix" else None


def record_choices(program: Program, steps: Sequence[StepInput]) -> list[Tensor]:
    """Those operands, in the order in which the ops run."""
    choices = []

    def observe(node: Node, operand: Callable[[str], Tensor]) -> None:
        if name := choice_operand(node):
            choices.append(operand(name).clone())

    for step in steps:
        program.forward(step, exact=True, observer=observe)
    return choices


class Replay:
    """Hands recorded choices to the tokens whose own experts are other ones. All other tokens keep their weights."""

    def __init__(self, choices: list[Tensor]) -> None:
        self._choices = iter(choices)
        self._ids: Node | None = None
        self._differs: Tensor  # [token, 1], in the layer that is running.
        self.num_choices = self.num_differing = 0

    def amend(self, node: Node, args: dict[str, Any]) -> dict[str, Any]:
        if not (name := choice_operand(node)):
            return args
        own = args[name]
        recorded = next(self._choices)[: len(own)].to(own.dtype)  # The program may have padded the step.
        if name == "ids":
            missed = (recorded.unsqueeze(1) != own.unsqueeze(2)).all(2)
            self._differs = missed.any(1, keepdim=True)
            if node["ids"] is not self._ids:  # A layer's matmuls share their ids.
                self.num_choices += missed.numel()
                self.num_differing += int(missed.sum())
        self._ids = node["ids"]
        return args | {name: recorded.where(self._differs, own)}
