"""Finds the distinct calls that a program makes to its launchers, for the trials at start."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.backends.pytorch import input_value
from autodeploy.core.step_input import StepInput
from autodeploy.ops.collective import COLLECTIVES
from autodeploy.ops.constants import Constants
from autodeploy.ops.state import Batch
from autodeploy.plan import INPUTS, Node, Plan, map_nodes

Launcher = Callable[..., Tensor]


class Comparison(NamedTuple):
    """What a launcher gave and what its definition gave, as matrices. `expected` repeats if it has fewer rows."""

    setting: str  # As in "64 decodes".
    actual: Tensor
    expected: Tensor


@dataclass
class KernelCall:
    """One node, with the program's own weights. Trials give it random rows, whose errors are easy to bound."""

    program: CudaProgram
    plan: Plan
    constants: Constants
    generator: torch.Generator
    node: Node
    args: dict[str, Any]

    @property
    def keeps_something(self) -> bool:
        return "cache" in self.args or "state" in self.args

    @property
    def rows(self) -> dict[str, Tensor]:
        """The operands that have a row for each token. Only their layout counts."""
        return {name: x for name, x in self.args.items() if torch.is_tensor(x) and _is_rows(self.node[name])}

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.program.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.program.device)

    def launch(self, launcher: Launcher, rows: dict[str, Tensor], **others: Any) -> Tensor:
        """With the strides and the alignment of a real step, for which Triton compiles the same code."""
        layouts = self.rows
        return launcher(**self.args | {name: _laid_out(x, layouts[name]) for name, x in rows.items()} | others)


def _is_rows(node: Node) -> bool:
    return not node.is_constant and node.op != "state"


def _laid_out(values: Tensor, like: Tensor) -> Tensor:
    stride = max(like.stride(0), like.shape[1])
    offset = like.storage_offset()
    memory = like.new_full((offset + len(values) * stride,), torch.nan if like.is_floating_point() else 0)
    return memory.as_strided(values.shape, (stride, 1), offset).copy_(values)


def widened(rows: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.float() if x.is_floating_point() else x for name, x in rows.items()}


def sizes_up_to(most: int) -> list[int]:
    """The powers of two and the largest, which reach every variant of a kernel, and a few that end inside a tile."""
    sizes = {most, 3, 37, 301, *(2**power for power in range(most.bit_length()))}
    return sorted(size for size in sizes if size <= most)


def distinct_calls(program: CudaProgram, plan: Plan, constants: Constants) -> list[KernelCall]:
    """Walks through a small step to learn the layout of all operands. Zeros stand in for what kernels would give."""
    step = StepInput(program.limits.block_size)
    step.add([0, 0], 0, [0], 1, program.position_axes)
    batch = program.staging.batch(step)
    generator = torch.Generator(program.device).manual_seed(0)
    values: dict[Node, Any] = dict(program.constants)
    calls: dict[Hashable, KernelCall] = {}
    for node in plan.runtime_nodes():
        if node.op in INPUTS:
            held: dict[str, Any] = {"cache": program.caches, "state": program.states, "adapters": program.adapters}
            values[node] = input_value(node, batch, **held)
            continue
        args = map_nodes(node.args, values.__getitem__)
        if node.op in program.candidates or node.op in COLLECTIVES or "cache" in args:
            call = KernelCall(program, plan, constants, generator, node, args)
            values[node] = _zeros(call)
            if node.op in program.candidates:
                calls.setdefault((node.op, _signature(args)), call)
        else:
            values[node] = program.run_op(node, args)
    return list(calls.values())


def _zeros(call: KernelCall) -> Tensor:
    node = call.node
    rows = call.rows
    main = next(rows[name] for name in ("x", "value", "query", "logits", "ids") if name in rows)
    if node.op == "embedding":
        dtype = call.args["table"].dtype if torch.is_tensor(call.args["table"]) else call.program.dtype
    else:
        dtype = torch.float32 if node.op == "route" else call.program.row_dtypes.get(node, main.dtype)
    return main.new_zeros(len(main), node.width, dtype=dtype)


def _signature(value: Any) -> Hashable:
    """All that a launcher may choose a variant by. The layers of a model mostly share it."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.storage_offset() * value.itemsize % 16
    if isinstance(value, Batch):
        return None
    if is_dataclass(value):
        return tuple(_signature(getattr(value, field.name)) for field in fields(value))
    if isinstance(value, dict):
        return tuple((name, _signature(item)) for name, item in value.items())
    return repr(value)
