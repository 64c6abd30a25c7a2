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
from autodeploy.backends.cuda.self_test.row_ops import row_outcomes
from autodeploy.backends.cuda.self_test.stateful_ops import step_outcomes
from autodeploy.errors import DeploymentError, describe, is_out_of_memory
from autodeploy.ops.constants import Constants
from autodeploy.plan import Plan

logger = logging.getLogger(__name__)
Candidate = TypeVar("Candidate")

# Their definitions take a kernel's operands and never wait for the device, so they can be the last resort.
_CAPTURABLE = {"activate", "norm", "add_norm", "add", "mul", "gather", "rope", "route", "mix"}
_SPAN = 32  # Errors are averaged over so many columns of a row, which is no more than a tile.


def first_agreeing(name: str, candidates: Sequence[Candidate], fault: Callable[[Candidate], str | None]) -> Candidate:
    """The first candidate without a fault, with one warning if that is not the first of all.

    `fault` runs a candidate and says what is wrong with it, as in "gives other tokens than its definition". Whatever it
    raises counts as a fault too, but for running out of memory.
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
    """Triton wraps an error once for each function that it is in, and starts each message with the source."""
    while isinstance(error, CompilationError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, CompilationError) and error.error_message:
        return f"{type(error).__name__}: {error.error_message.strip().splitlines()[0]}"
    return describe(error)


def choose_kernels(program: CudaProgram, plan: Plan, constants: Constants) -> None:
    """Settles `program.functions`, before anything is captured. The program's cache and states are not touched."""
    calls = defaultdict(list)
    with program.gpu.active(), torch.no_grad():
        for call in distinct_calls(program, plan, constants):
            calls[call.node.op].append(call)
        for op, own in calls.items():
            launchers = [*program.candidates[op], *([ops.OPS[op]] if op in _CAPTURABLE else [])]
            program.functions[op] = first_agreeing(op, launchers, partial(_fault, own))
            if program.functions[op] is ops.OPS[op]:
                program.pytorch_ops.update(node.op for node in program.nodes if node.op == op)


def _fault(calls: list[KernelCall], launcher: Launcher) -> str | None:
    # FP8 matmuls give bfloat16, whatever the model's type. Their trials use inputs that FP8 holds exactly.
    precision = torch.bfloat16 if getattr(launcher, "rounds_inputs", False) else calls[0].program.precision
    allowed = max(1e-4, 4 * torch.finfo(precision).eps)
    for call in calls:
        outcomes = step_outcomes if call.keeps_something else row_outcomes
        for outcome in outcomes(call, launcher):
            if not (error := relative_error(outcome)) <= allowed:
                size = f"a relative error of {error:.2g}, where {allowed:.2g} is allowed"
                return f"disagrees with its PyTorch definition on {outcome.setting} ({size})"
    exact = getattr(launcher, "exact", None)  # It runs during verification, in place of one that rounds.
    return _fault(calls, exact) if exact else None


def relative_error(outcome: Comparison) -> float:
    """The largest error of any span of columns in any row, as a root mean square.

    It is relative to that span's own values together with what is usual in its columns. So one large column does not
    hide the others, and a sum that happens to cancel is not held to its own size. A span of zeros gives about 0.7.
    """
    actual = outcome.actual
    expected = outcome.expected.float()
    if actual.shape[1] != expected.shape[1]:
        return torch.inf
    limits = torch.finfo(actual.dtype if actual.is_floating_point() else torch.float32)
    in_range = expected.abs() < min(limits.max / 2, 1e15)  # A model may hold infinities, as in a mask.
    expected = expected.where(in_range, 0)
    squares = _by_span(expected.square())
    usual = squares.mean(0)
    scales = squares + usual + 1e-4 * usual.mean() + _SPAN * max(limits.tiny, 1e-15) ** 2
    errors = []
    for piece in actual.split(len(expected)):
        differences = (piece - expected[: len(piece)]).where(in_range[: len(piece)], 0)
        errors.append((_by_span(differences.square()) / scales[: len(piece)]).max())
    return float(torch.stack(errors).max().sqrt())


def _by_span(x: Tensor) -> Tensor:
    return functional.pad(x, (0, -x.shape[1] % _SPAN)).unflatten(1, (-1, _SPAN)).sum(2)
