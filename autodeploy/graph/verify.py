"""Compares a deployment with the model's own code, before it serves."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from autodeploy.errors import DeploymentError, describe
from autodeploy.graph.capture import Forward, position_ids
from autodeploy.graph.hollow import with_streamed_weights
from autodeploy.step import StepInput

# How many tokens each probe sequence gets in each step: packed prefills, a prefill split in two that crosses a page
# beside decodes, then decodes alone.
_STEPS = ((19, 5, 11), (17, 1, 1), (1, 1, 1), (1, 1, 1))
_SCORED = 2  # Logits are compared for this many tokens at the end of each piece.
NUM_SEQUENCES = len(_STEPS[0])
NUM_TOKENS = max(map(sum, _STEPS))
NUM_LOGIT_ROWS = _SCORED * NUM_SEQUENCES
NUM_PAGES = NUM_SEQUENCES + 1  # Of 32 tokens or more.


@dataclass
class Probe:
    """Random sequences, and the model's own logprobs at the positions that are compared."""

    token_ids: list[list[int]]
    pieces: list[list[tuple[int, range]]]  # For each step: which sequences run, over which positions.
    logprobs: Tensor
    position_axes: int


def run_reference(
    model: nn.Module, forward: Forward, read: Callable[[str], Tensor], vocab_size: int, max_seq_len: int, axes: int
) -> Probe:
    """One pass of the unmodified module in float32, with no cache. It holds one weight in memory at a time."""
    lengths, pieces = [0] * NUM_SEQUENCES, []
    for counts in _STEPS:
        spans = [range(start, min(start + count, max_seq_len)) for start, count in zip(lengths, counts, strict=True)]
        lengths = [span.stop for span in spans]
        if any(spans):
            pieces.append([(sequence, span) for sequence, span in enumerate(spans) if span])
    token_ids = torch.randint(vocab_size, (NUM_SEQUENCES, max(lengths)), generator=torch.Generator().manual_seed(0))
    try:
        with with_streamed_weights(model, read):
            logits = forward(model, token_ids, position_ids(NUM_SEQUENCES, max(lengths), axes))
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise DeploymentError(f"its own code fails on a plain batch ({describe(error)})") from error
    rows = [logits[sequence, position] for step in pieces for sequence, span in step for position in span[-_SCORED:]]
    logprobs = torch.stack(rows).float().log_softmax(-1)
    if logprobs.isnan().any():
        raise DeploymentError("its own code gives logits that are not numbers, so the weights are probably damaged")
    return Probe(token_ids.tolist(), pieces, logprobs, axes)


def verify(probe: Probe, forward: Callable[[StepInput], Tensor], page_size: int, precision: torch.dtype) -> float:
    """The largest error of any logprob. `precision` is the narrowest type that values pass through."""
    pages, outputs = [[3, 1], [0], [2]], []
    for pieces in probe.pieces:
        step = StepInput(page_size)
        for sequence, span in pieces:
            token_ids = probe.token_ids[sequence][span.start : span.stop]
            step.add(token_ids, span.start, pages[sequence], len(span[-_SCORED:]), probe.position_axes, sequence)
        outputs.append(forward(step).float().log_softmax(-1).cpu())
    # Some models rule tokens out with a huge negative logit, where only the sign matters.
    ours, theirs = torch.cat(outputs).clamp(min=-100), probe.logprobs.clamp(min=-100)
    error = float((ours - theirs).abs().max())
    # A logit is a sum of rounded values, so its error grows with the range of the logits.
    tolerance = max(1e-3, 4 * torch.finfo(precision).eps * float(-theirs.min()))
    if not error <= tolerance:
        hint = "" if precision == torch.float32 else ' If rounding is the cause, dtype="float32" avoids it.'
        raise DeploymentError(
            f"verification failed: logprobs differ from the model's own by {error:.3g},"
            f" and {tolerance:.3g} is allowed.{hint}"
        )
    return error
