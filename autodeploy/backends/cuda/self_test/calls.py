"""Finds the distinct calls that a program makes to its launchers. The self-test checks each of them."""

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
    """What a launcher gave and what the op's definition gave, as matrices. `expected` repeats if it has fewer rows."""

    setting: str  # As in "64 decodes".
    actual: Tensor
    expected: Tensor


@dataclass
class KernelCall:
    """One node of the plan with its operands, among them the program's own weights.

    The self-test replaces the activations by random rows, whose errors are easy to bound.
    """

    program: CudaProgram
    plan: Plan
    constants: Constants
    generator: torch.Generator
    node: Node
    args: dict[str, Any]

    @property
    def is_stateful(self) -> bool:
        """Whether the op has a KV cache or a recurrent state."""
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
        """Calls the launcher with `rows` and `others` in place of the operands of those names.

        The rows get the strides and the alignment of a real step, so that Triton compiles the same variant.
        """
        layouts = self.rows
        laid_out = {name: _with_layout_of(x, layouts[name]) for name, x in rows.items()}
        return launcher(**self.args | laid_out | others)


def _is_rows(node: Node) -> bool:
    return not node.is_constant and node.op != "state"


def _with_layout_of(values: Tensor, like: Tensor) -> Tensor:
    """A copy of `values` with the stride and the offset of `like`. In floats, the gaps hold NaN."""
    stride = max(like.stride(0), like.shape[1])
    offset = like.storage_offset()
    filler = torch.nan if like.is_floating_point() else 0
    memory = like.new_full((offset + len(values) * stride,), filler)
    return memory.as_strided(values.shape, (stride, 1), offset).copy_(values)


def in_float32(rows: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same operands, with those in floating point converted to float32."""
    return {name: x.float() if x.is_floating_point() else x for name, x in rows.items()}


def sizes_up_to(largest: int) -> list[int]:
    """The numbers of rows to test.

    The powers of two and the largest reach every variant of a kernel. The few others end inside a tile.
    """
    sizes = {largest, 3, 37, 301, *(2**power for power in range(largest.bit_length()))}
    return sorted(size for size in sizes if size <= largest)


def distinct_calls(program: CudaProgram, plan: Plan, constants: Constants) -> list[KernelCall]:
    """One call for each op and distinct layout of its operands.

    It walks through a small step to learn the layouts. Zeros stand in for what kernels would give.
    """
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
            values[node] = _zero_result(call)
            if node.op in program.candidates:
                calls.setdefault((node.op, _signature(args)), call)
        else:
            values[node] = program.run_op(node, args)
    return list(calls.values())


def _zero_result(call: KernelCall) -> Tensor:
    """Zeros in the shape and the type of the call's result."""
    node = call.node
    rows = call.rows
    main = next(rows[name] for name in ("x", "value", "query", "logits", "ids", "positions") if name in rows)
    if node.op == "embedding":
        table = call.args["table"]
        dtype = table.dtype if torch.is_tensor(table) else call.program.dtype
    elif node.op in ("route", "sinusoids", "select_keys"):
        dtype = torch.float32
    else:
        dtype = call.program.row_dtypes.get(node, main.dtype)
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
