"""Which constants of a plan are computed from which of the model's weights."""

from collections.abc import Callable, Collection
from functools import cached_property

from torch import Tensor

from autodeploy.ops.constants import Constants
from autodeploy.plan import Node, Plan, in_order
from autodeploy.quantization.quantized_weight import QuantizedWeight

WeightReader = Callable[..., Tensor | QuantizedWeight]  # Takes a weight's name, and optionally the part of it to read.


class PlanWeights:
    """What a program needs to compute some of its constants again, from new weights.

    Args:
        plan: The program's plan.
        max_positions: The rows of its tables of positions.
    """

    def __init__(self, plan: Plan, max_positions: int = 0) -> None:
        self._plan = plan
        self._max_positions = max_positions

    @cached_property
    def names(self) -> dict[Node, set[str]]:
        """The weights behind each constant operand that has any."""
        operands = dict.fromkeys(x for node in self._plan.runtime_nodes() for x in node.inputs if x.is_constant)
        names = {x: {node["name"] for node in in_order(x) if node.op == "weight"} for x in operands}
        return {x: own for x, own in names.items() if own}

    def made_from(self, names: Collection[str]) -> list[Node]:
        """Returns the constant operands that any of these weights goes into."""
        return [node for node, own in self.names.items() if not own.isdisjoint(names)]

    def constants(self, read: WeightReader) -> Constants:
        """Returns what computes the plan's constants from the weights that `read` gives."""
        return Constants(self._plan.tensors, read, self._max_positions, self._plan.coded)
