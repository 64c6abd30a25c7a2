"""Records the experts that a program routes each token to, so that a float32 run can take the same ones.

Where two experts nearly tie, any rounding may tip the router, and that moves logprobs by far more than the rounding
itself. Runs are comparable only if they agree on those choices.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.core.step_input import StepInput
from autodeploy.plan import Node


def choice_operand(node: Node) -> str | None:
    """The name of the operand through which a router's choice reaches this op, or None if none does."""
    if node.op == "expert_linear" and node["ids"]:
        return "ids"
    if node.op == "mix":
        return "weights"
    return None


def record_choices(program: Program, steps: Sequence[StepInput]) -> list[Tensor]:
    """Runs the steps, and returns each operand that holds a router's choice, in the order in which the ops run."""
    choices = []

    def observe(node: Node, operand: Callable[[str], Tensor]) -> None:
        name = choice_operand(node)
        if name:
            choices.append(operand(name).clone())

    for step in steps:
        program.forward(step, exact=True, observer=observe)
    return choices


class RoutingReplay:
    """Makes a run follow recorded routing choices, and counts how many differ from its own.

    Only the tokens whose own experts differ get the recorded experts and routing weights. All others keep their own.
    """

    def __init__(self, choices: list[Tensor]) -> None:
        self._choices = iter(choices)
        self._ids: Node | None = None
        self._differs: Tensor  # [token, 1], in the layer that is running.
        self.num_choices = 0
        self.num_differing = 0

    def amend(self, node: Node, args: dict[str, Any]) -> dict[str, Any]:
        """Returns the operands of an op, with the recorded choice put in where the run's own differs."""
        name = choice_operand(node)
        if not name:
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
