"""Chooses each op's kernel at start: the first of its launchers that agrees with its PyTorch definition on the device.

No collective runs here, so ranks stay in step whatever each of them finds.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from triton.compiler.errors import CompilationError

from autodeploy import ops
from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.backends.cuda.self_test.calls import Comparison, KernelCall, Launcher, distinct_calls
from autodeploy.backends.cuda.self_test.row_ops import compare_row_op
from autodeploy.backends.cuda.self_test.stateful_ops import compare_stateful_op
from autodeploy.errors import DeploymentError, describe, is_out_of_memory
from autodeploy.ops.constants import Constants
from autodeploy.plan import Plan

logger = logging.getLogger(__name__)
Candidate = TypeVar("Candidate")

# Their definitions take a kernel's operands and never wait for the device, so they can be the last resort.
_CAPTURABLE = {"activate", "norm", "add_norm", "add", "mul", "gather", "sinusoids", "rope", "route", "mix"}
_SPAN = 32  # Errors are averaged over so many columns of a row, which is no more than a tile.


def first_agreeing(name: str, candidates: Sequence[Candidate], fault: Callable[[Candidate], str | None]) -> Candidate:
    """Returns the first candidate without a fault, and logs one warning if that is not the first of all.

    Args:
        name: What the candidates compute, for messages.
        candidates: The kernels, the preferred one first.
        fault: Runs a candidate, and returns None or what is wrong with it, as in "gives other tokens than its
            definition". Whatever it raises counts as a fault too, except for running out of memory.

    Raises:
        DeploymentError: Every candidate has a fault.
    """
    faults: list[str] = []
    for candidate in candidates:
        try:
            found = fault(candidate)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            found = f"fails to compile or run ({_cause(error)})"
        if found:
            faults.append(found)
            continue
        if faults:
            message = "On this GPU, the kernel for %s %s. A plainer one takes its place, which may be slower."
            logger.warning(message, name, ", and the next one ".join(faults))
        return candidate
    raise DeploymentError(f"No kernel for {name} works on this GPU: the first {', and the next one '.join(faults)}.")


def _cause(error: BaseException) -> str:
    """Describes an error in one line.

    Triton wraps an error once for each function that it is in, and starts each message with the source.
    """
    while isinstance(error, CompilationError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, CompilationError) and error.error_message:
        return f"{type(error).__name__}: {error.error_message.strip().splitlines()[0]}"
    return describe(error)


def choose_kernels(program: CudaProgram, plan: Plan, constants: Constants) -> None:
    """Runs the self-test, and puts the first launcher of each op that passes in `program.functions`.

    Call it before any graph is captured. It does not touch the program's KV cache and recurrent states.

    Args:
        program: The loaded program.
        plan: The plan that it was made from.
        constants: The source of its weights. The definitions get quantized weights from here, as they were read.

    Raises:
        DeploymentError: No launcher of some op works on this GPU.
    """
    calls_by_op = defaultdict(list)
    with program.gpu.active(), torch.no_grad():
        for call in distinct_calls(program, plan, constants):
            calls_by_op[call.node.op].append(call)
        for op, calls in calls_by_op.items():
            launchers = list(program.candidates[op])
            if op in _CAPTURABLE:
                launchers.append(ops.OPS[op])
            program.functions[op] = first_agreeing(op, launchers, partial(_fault, calls))
            if program.functions[op] is ops.OPS[op]:
                program.pytorch_ops.update(node.op for node in program.nodes if node.op == op)


def _fault(calls: list[KernelCall], launcher: Launcher) -> str | None:
    """Says where the launcher first disagrees with its op's definition on these calls, or returns None."""
    precision = calls[0].program.precision
    if getattr(launcher, "rounds_inputs", False):
        # FP8 matmuls give bfloat16, whatever the model's type. They are tested on inputs that FP8 holds exactly.
        precision = torch.bfloat16
    allowed = max(1e-4, 4 * torch.finfo(precision).eps)
    for call in calls:
        compare = compare_stateful_op if call.is_stateful else compare_row_op
        for comparison in compare(call, launcher):
            error = relative_error(comparison)
            if not error <= allowed:  # An error of NaN fails too.
                size = f"a relative error of {error:.2g}, where {allowed:.2g} is allowed"
                return f"disagrees with its PyTorch definition on {comparison.setting} ({size})"
    exact = getattr(launcher, "exact", None)  # It runs during verification, in place of one that rounds.
    if exact:
        return _fault(calls, exact)
    return None


def relative_error(comparison: Comparison) -> float:
    """The largest error of any span of columns in any row, as a root mean square.

    It is relative to that span's own values together with what is usual in its columns. So one large column does not
    hide the others, and a sum that happens to cancel is not held to its own size. A span of zeros gives about 0.7.
    """
    actual = comparison.actual
    expected = comparison.expected.float()
    if actual.shape[1] != expected.shape[1]:
        return torch.inf
    limits = torch.finfo(actual.dtype if actual.is_floating_point() else torch.float32)
    in_range = expected.abs() < min(limits.max / 2, 1e15)  # A model may hold infinities, as in a mask.
    expected = expected.where(in_range, 0)
    squares = _sum_by_span(expected.square())
    usual = squares.mean(0)
    scales = squares + usual + 1e-4 * usual.mean() + _SPAN * max(limits.tiny, 1e-15) ** 2
    errors = []
    for piece in actual.split(len(expected)):
        differences = (piece - expected[: len(piece)]).where(in_range[: len(piece)], 0)
        errors.append((_sum_by_span(differences.square()) / scales[: len(piece)]).max())
    return float(torch.stack(errors).max().sqrt())


def _sum_by_span(x: Tensor) -> Tensor:
    return functional.pad(x, (0, -x.shape[1] % _SPAN)).unflatten(1, (-1, _SPAN)).sum(2)
