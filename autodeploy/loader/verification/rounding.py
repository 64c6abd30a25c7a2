"""Holds logits in a narrow type to the error that the type itself causes.

No fixed limit can do that. A trained model has tokens at which it amplifies any rounding tenfold, so a limit that lets
those pass would hide a fault at all others. Each row of logits is therefore judged by what rounding does to that row.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from autodeploy.errors import DeploymentError
from autodeploy.graph import probe

# For `ops.rounding.rounded`. They lie below 1, so that nothing overflows that would not without them.
SCALES = tuple(2 ** -(number / 13) for number in range(1, 13))
_FACTOR = 3  # How many times rounding's own error a logprob may be off. A KL divergence grows with the square.
MAX_RELATIVE_KL = _FACTOR**2
_LEAST_KL = probe.FLOAT32_TOLERANCE**2 / 2  # What logprobs give that are all off by as much as float32 may be.


@dataclass(frozen=True)
class Errors:
    max_logprob_error: float
    relative_kl: float  # The mean over the rows, of each one's KL divergence in units of rounding's own.


def compare(logits: Tensor, exact: Tensor, rounded: Iterable[Tensor], precision: torch.dtype) -> Errors:
    """`exact` is from float32, and `rounded` has the logits of correct runs in the narrow type.

    One such run may happen to spare a sensitive row, so more are drawn for as long as the logits fail.
    """
    errors, divergences = _row_errors(logits, exact)
    tolerance = probe.tolerance(exact, precision)
    # Most rows must meet the fixed limit. Else a type that ruins the model would excuse any fault.
    if not errors.median() <= tolerance:  # It is NaN if any row is.
        raise probe.mismatch(float(errors.max()), tolerance, precision)

    own_errors = []
    own_divergences = []
    fault = DeploymentError('verification failed: values overflow the type, which dtype="float32" avoids')
    for sample in rounded:
        own_error, own_divergence = _row_errors(sample, exact)
        if not own_error.isfinite().all():
            continue
        own_errors.append(own_error)
        own_divergences.append(own_divergence)
        limits = (_FACTOR * torch.stack(own_errors).amax(0)).clamp(min=tolerance)
        row = int((errors / limits).argmax())
        units = torch.stack(own_divergences).mean(0)
        relative_kl = float((divergences / units.clamp(min=max(_LEAST_KL, float(units.median())))).mean())
        if errors[row] > limits[row]:
            fault = probe.mismatch(float(errors[row]), float(limits[row]), precision)
        elif relative_kl > MAX_RELATIVE_KL:
            fault = DeploymentError(
                f"verification failed: the KL divergence from the model's own logprobs is {relative_kl:.3g} times"
                f" what rounding explains, and {MAX_RELATIVE_KL} times is allowed"
            )
        else:
            return Errors(float(errors.max()), relative_kl)
    raise fault


def compare_float32(logits: Tensor, expected: Tensor, own_errors: Iterable[Tensor]) -> float:
    """The largest error of any logprob in float32, if it is allowed.

    A row may amplify even that type's rounding beyond its limit. The limit of such a row grows by as much as it
    amplifies the narrow type's rounding more than the median row does. `own_errors` has `max_errors` of such runs.
    """
    errors = max_errors(logits, expected)
    limits = torch.full_like(errors, probe.FLOAT32_TOLERANCE)
    samples = iter(own_errors if errors.median() <= probe.FLOAT32_TOLERANCE else ())
    while not (errors <= limits).all():
        if (own := next(samples, None)) is None:
            row = int((errors / limits).argmax())
            raise probe.mismatch(float(errors[row]), float(limits[row]), torch.float32)
        if own.isfinite().all():
            amplification = own / own.median().clamp(min=probe.FLOAT32_TOLERANCE)
            limits = limits.maximum(probe.FLOAT32_TOLERANCE * amplification)
    return float(errors.max())


def max_errors(logits: Tensor, exact: Tensor) -> Tensor:
    return _row_errors(logits, exact)[0]


def _row_errors(logits: Tensor, exact: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the largest error of any logprob, and the KL divergence. That is too small for float32's sums."""
    ours, theirs = (probe.logprobs(x, torch.float64) for x in (logits, exact))
    return (ours - theirs).abs().amax(-1), (theirs.exp() * (theirs - ours)).sum(-1).clamp(min=0)
