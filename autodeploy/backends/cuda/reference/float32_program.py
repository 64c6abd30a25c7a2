"""Runs a loaded program's plan on its own weights in float32, on the ops' definitions and with a cache of its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.backends.cuda.reference.float32_matrix import Float32Matrix
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.core.step_input import StepInput
from autodeploy.ops.rounding import rounded
from autodeploy.ops.weight_slices import matrix_of
from autodeploy.plan import Node, Varies, in_order

# The ops whose results any 16-bit implementation of a model holds in its own type.
_ROUNDED_OPS = {"embedding", "linear", "gated_linear", "expert_linear", "mix", "norm", "add_norm", "activate", "add"}
_ROUNDED_OPS |= {"mul", "rope", "write_cache", "paged_attention", "causal_conv", "scan", "all_reduce"}
_ROUNDED_OPS |= {"paged_compressed_attention", "hidden_input"}


@dataclass(frozen=True)
class SimulatedPrecision:
    """How a float32 run rounds to imitate a 16-bit one: each result as `ops.rounding.rounded` does, and the cache."""

    dtype: torch.dtype
    cache_dtype: torch.dtype
    scale: float


class Float32Program(PyTorchProgram):
    """Runs the plan of a `CudaProgram` on the ops' definitions, in float32.

    It shares that program's weights, and neither reads nor changes its KV cache, recurrent states and adapters.

    Args:
        program: The loaded program.
        steps: The steps that it must have room for in its own cache.
        unrounded: Constants, on any device, to use in place of the program's.
        rounding: The precision to simulate, or None for plain float32.
        amend: A function that may change the operands of an op before it runs.
    """

    def __init__(
        self,
        program: CudaProgram,
        steps: Sequence[StepInput],
        unrounded: Mapping[Node, Tensor],
        rounding: SimulatedPrecision | None = None,
        amend: Callable[[Node, dict[str, Any]], dict[str, Any]] | None = None,
    ) -> None:
        vars(self).update(vars(program))
        self._amend = amend
        self.nodes, self.last_used = self._as_planned
        self.constants = program.constants | dict(unrounded)
        self.adapters = [{} for _ in self.lora_slices]
        self.rounding = rounding
        self._rounded = _rounded_nodes(self.nodes)

        num_blocks = 1 + max(block_id for step in steps for block_id in step.block_table)
        cache_dtype = rounding.cache_dtype if rounding else torch.float32
        self.caches = self.new_caches(replace(program.limits, num_blocks=num_blocks, cache_dtype=cache_dtype))
        num_slots = 1 + max(slot for step in steps for slot in step.used_state_slots)
        self.states = [state.new_zeros(num_slots, *state.shape[1:]) for state in program.states]

    def run_op(self, node: Node, args: dict[str, Any]) -> Tensor:
        if self._amend:
            args = self._amend(node, args)
        args = {name: self._widened(node, name, value) for name, value in args.items()}
        result = ops.run(node, args, self.communicator)
        if self.rounding and node in self._rounded:
            return rounded(result, self.rounding.dtype, self.rounding.scale)
        return result

    def _widened(self, node: Node, name: str, value: Any) -> Any:
        """The operand `name` of a node in the plan's own type, if it is a constant that the program holds narrower."""
        source = node[name]
        if not isinstance(source, Node) or not source.is_constant:
            return value
        if isinstance(value, Tensor):
            value = value.to(self.device)
        if source is matrix_of(node) and source.dtype.is_floating_point:
            dequantized_dtype = self.rounding.dtype if self.rounding else torch.float32
            return Float32Matrix(value, value.shape, dequantized_dtype)
        return value.to(source.dtype)


def _rounded_nodes(nodes: list[Node]) -> set[Node]:
    """The nodes whose results are rounded to simulate 16 bits.

    What depends on positions alone stays exact, and so does the arithmetic on the ids of experts.
    """
    expert_ids: set[Node] = set()
    for node in nodes:
        if node.op == "expert_linear" and node["ids"]:
            expert_ids.update(in_order(node["ids"], lambda source: source.op not in ("add", "mul")))
    varying = {node for node in nodes if node.varies == Varies.WITH_TOKENS and node.dtype == torch.float32}
    return {node for node in varying - expert_ids if node.op in _ROUNDED_OPS}
