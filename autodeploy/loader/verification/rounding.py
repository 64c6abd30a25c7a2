"""Checks that logits in a narrow dtype are off by no more than that dtype's own rounding explains.

No fixed limit can do that. A trained model has tokens at which it amplifies any rounding tenfold, so a limit that lets
those pass would hide a fault at all others. Each row of logits is therefore judged by what rounding does to that row.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from autodeploy.backends.program import Observer
from autodeploy.errors import DeploymentError
from autodeploy.graph import probe
from autodeploy.plan import Node

# For `ops.rounding.rounded`. They lie below 1, so that nothing overflows that would not without them.
SCALES = tuple(2 ** -(number / 13) for number in range(1, 13))
_FACTOR = 3  # How many times rounding's own error a logprob may be off. A KL divergence grows with the square.
_MAX_EXCESS = 10  # With float32 activations, no row may be off by more times the fixed limit, whatever the cause.
MAX_RELATIVE_KL = _FACTOR**2
_MIN_KL = probe.FLOAT32_TOLERANCE**2 / 2  # What logprobs give that are all off by as much as float32 may be.


@dataclass(frozen=True)
class Errors:
    """How far some logits are from those in float32."""

    max_logprob_error: float
    relative_kl: float  # The mean over the rows, of each one's KL divergence in units of rounding's own.


def compare(logits: Tensor, exact: Tensor, rounded: Iterable[Tensor], precision: torch.dtype) -> Errors:
    """Compares logits in a narrow dtype with those in float32.

    Args:
        logits: What the program gave.
        exact: The same rows, computed in float32.
        rounded: The logits of correct runs in the narrow dtype. One such run may happen to spare a sensitive row, so
            more are drawn for as long as `logits` fail.
        precision: The narrow dtype.

    Raises:
        DeploymentError: The logits are further off than rounding explains.
    """
    errors, divergences = _row_errors(logits, exact)
    tolerance = probe.tolerance(exact, precision)
    # Most rows must meet the fixed limit. Else a type that ruins the model would excuse any fault.
    if not errors.median() <= tolerance:  # It is NaN if any row is.
        raise probe.mismatch(float(errors.max()), tolerance, precision)

    rounding_errors = []
    rounding_divergences = []
    failure = DeploymentError('verification failed: values overflow the type, which dtype="float32" avoids')
    for sample in rounded:
        sample_errors, sample_divergences = _row_errors(sample, exact)
        if not sample_errors.isfinite().all():
            continue
        rounding_errors.append(sample_errors)
        rounding_divergences.append(sample_divergences)
        limits = (_FACTOR * torch.stack(rounding_errors).amax(0)).clamp(min=tolerance)
        row = int((errors / limits).argmax())
        units = torch.stack(rounding_divergences).mean(0)
        units = units.clamp(min=max(_MIN_KL, float(units.median())))
        relative_kl = float((divergences / units).mean())
        if errors[row] > limits[row]:
            failure = probe.mismatch(float(errors[row]), float(limits[row]), precision)
        elif relative_kl > MAX_RELATIVE_KL:
            failure = DeploymentError(
                f"verification failed: the KL divergence from the model's own logprobs is {relative_kl:.3g} times"
                f" what rounding explains, and {MAX_RELATIVE_KL} times is allowed"
            )
        else:
            return Errors(float(errors.max()), relative_kl)
    raise failure


def compare_float32(logits: Tensor, expected: Tensor, rounding_errors: Iterable[Tensor]) -> float:
    """Returns the largest error of any logprob in float32, or raises `DeploymentError` if that is too large.

    A row may amplify even that type's rounding beyond its limit. The limit of such a row grows by as much as it
    amplifies the narrow type's rounding more than the median row does. `rounding_errors` has the `max_errors` of runs
    in the narrow type, and is drawn from only for as long as the logits fail.
    """
    errors = max_errors(logits, expected)
    tolerance = probe.FLOAT32_TOLERANCE
    samples = rounding_errors if errors.median() <= tolerance else ()
    amplifications = (x / x.median().clamp(min=tolerance) for x in samples if x.isfinite().all())
    return _check_rows(errors, tolerance, (tolerance * x for x in amplifications), torch.float32)


def compare_directly(logits: Tensor, expected: Tensor, perturbed: Iterable[Tensor], precision: torch.dtype) -> float:
    """Compares the logits of a program with float32 activations with the model's own.

    The median row must meet the fixed limit. Another row may exceed it, if rounding alone moves that row as far.

    Args:
        logits: What the program gave.
        expected: What the model's own code gave.
        perturbed: The logits of runs of the program under `perturbation`. They are drawn only while `logits` fail.
        precision: The narrowest dtype that values pass through in the program.

    Returns:
        The largest error of any logprob.

    Raises:
        DeploymentError: The logits are further off than rounding explains.
    """
    errors = (probe.logprobs(logits) - probe.logprobs(expected)).abs().amax(-1)
    tolerance = probe.tolerance(expected, precision)
    may_be_rounding = errors.median() <= tolerance and errors.max() <= _MAX_EXCESS * tolerance
    samples = perturbed if may_be_rounding else ()
    wider_limits = (_FACTOR * max_errors(x, logits) for x in samples if x.isfinite().all())
    return _check_rows(errors, tolerance, wider_limits, precision)


def _check_rows(errors: Tensor, tolerance: float, wider_limits: Iterator[Tensor], precision: torch.dtype) -> float:
    """Returns the largest error, or raises. While a row is past its limit, further limits for the rows are drawn."""
    limits = torch.full_like(errors, tolerance)
    while not (errors <= limits).all():
        wider = next(wider_limits, None)
        if wider is None:
            row = int((errors / limits).argmax())
            raise probe.mismatch(float(errors[row]), float(limits[row]), precision)
        limits = limits.maximum(wider)
    return float(errors.max())


def perturbation(precision: torch.dtype, seed: int) -> Observer:
    """Returns an observer that adds one rounding error of `precision` to the residual stream, at each norm."""
    generator = torch.Generator().manual_seed(seed)
    eps = torch.finfo(precision).eps

    def perturb(node: Node, operand: Callable[[str], Tensor]) -> None:
        if node.op != "norm":
            return
        x = operand("x")
        relative_errors = eps * (torch.rand(x.shape, generator=generator) - 0.5)
        x.addcmul_(x, relative_errors.to(x.device))

    return perturb


def max_errors(logits: Tensor, exact: Tensor) -> Tensor:
    """Returns the largest error of any logprob in each row."""
    errors, _ = _row_errors(logits, exact)
    return errors


def _row_errors(logits: Tensor, exact: Tensor) -> tuple[Tensor, Tensor]:
    """Returns, for each row, the largest error of any logprob and the KL divergence."""
    # The divergence is too small for sums in float32.
    actual = probe.logprobs(logits, torch.float64)
    expected = probe.logprobs(exact, torch.float64)
    errors = (actual - expected).abs().amax(-1)
    divergences = (expected.exp() * (expected - actual)).sum(-1).clamp(min=0)
    return errors, divergences
