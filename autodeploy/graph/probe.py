"""Compares a deployment with the model's own code, before it serves."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from autodeploy.core.step_input import StepInput
from autodeploy.errors import CheckpointError, DeploymentError, describe
from autodeploy.graph.lazy_weights import with_streamed_weights

Forward = Callable[[nn.Module, Tensor, Tensor], Tensor]  # (model, input_ids, position_ids) -> logits
Pieces = list[tuple[int, range]]  # Which sequences run in a step, over which positions.

FLOAT32_TOLERANCE = 1e-3  # Of any logprob.
NUM_SEQUENCES = 3
NUM_TOKENS = 56
_SCORED = 2  # Logits are compared for this many tokens at the end of each piece.
NUM_LOGIT_ROWS = _SCORED * NUM_SEQUENCES
_REACH = 256  # The longest window that the probe crosses. More would cost a large model minutes at each start.
NUM_BLOCKS = _REACH // 32 + 1 + NUM_SEQUENCES - 1  # Of 32 tokens or more.


@dataclass
class Probe:
    """Random sequences, of which the first is long, and the steps in which they run."""

    token_ids: list[list[int]]
    steps: list[Pieces]
    position_axes: int
    is_bidirectional: bool = False

    @property
    def scored(self) -> list[tuple[int, int]]:
        """The sequences and positions whose logits are compared."""
        return [(sequence, position) for step in self.steps for sequence, span in step for position in span[-_SCORED:]]


def position_ids(batch: int, length: int, axes: int) -> Tensor:
    """[batch, length], or [axes, batch, length] for a model whose positions have several axes."""
    return torch.arange(length).repeat(*([axes] if axes > 1 else []), batch, 1)


def make_probe(vocab_size: int, max_seq_len: int, axes: int, windows: Iterable[int | None] = ()) -> Probe:
    length = max([69, *(window + 16 for window in windows if window and window <= _REACH)])
    steps = [
        [(0, range(40)), (1, range(5)), (2, range(11))],
        # A prefill goes on across a block, beside a sequence that starts afresh in a used slot, and a decode.
        [(0, range(40, 69)), (1, range(3)), (2, range(11, 12))],
        *([(0, range(start, min(start + NUM_TOKENS, length)))] for start in range(69, length, NUM_TOKENS)),
        *([(s, range(start + n, start + n + 1)) for s, start in enumerate((length, 3, 12))] for n in range(2)),
    ]
    steps = [[(s, span[: max_seq_len - span.start]) for s, span in step if span.start < max_seq_len] for step in steps]
    generator = torch.Generator().manual_seed(0)
    lengths = (length + 2, 14, 14)
    token_ids = [torch.randint(vocab_size, (min(n, max_seq_len),), generator=generator).tolist() for n in lengths]
    return Probe(token_ids, [step for step in steps if step], axes)


def make_bidirectional_probe(vocab_size: int, max_seq_len: int) -> Probe:
    """Whole sequences in one step."""
    generator = torch.Generator().manual_seed(0)
    lengths = [min(length, max_seq_len) for length in (40, 8, 8)]
    token_ids = [torch.randint(vocab_size, (length,), generator=generator).tolist() for length in lengths]
    return Probe(token_ids, [list(enumerate(map(range, lengths)))], 1, is_bidirectional=True)


def run_reference(probe: Probe, model: nn.Module, forward: Forward, read: Callable[[str], Tensor]) -> Tensor:
    """The scored logits of the unmodified module in float32, with no cache. It holds one weight in memory at a time."""
    logits: list[Tensor] = []
    try:
        with with_streamed_weights(model, read):
            for batch in map(torch.tensor, (probe.token_ids[:1], probe.token_ids[1:])):
                logits.extend(forward(model, batch, position_ids(len(batch), batch.shape[1], probe.position_axes)))
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise DeploymentError(f"its own code fails on a plain batch ({describe(error)})") from error
    expected = torch.stack([logits[sequence][position] for sequence, position in probe.scored])
    if expected.float().log_softmax(-1).isnan().any():
        raise CheckpointError(
            "The model's own code gives logits that are not numbers, so its weights are probably damaged."
        )
    return expected


def verify(
    probe: Probe, expected: Tensor, forward: Callable[[StepInput], Tensor], block_size: int, precision: torch.dtype
) -> float:
    """The largest error of any logprob. `precision` is the narrowest type that values pass through."""
    return compare(run_program(probe, forward, block_size), expected, precision)


def run_program(probe: Probe, forward: Callable[[StepInput], Tensor], block_size: int, adapter_slot: int = 0) -> Tensor:
    """The scored logits."""
    return run_steps(make_steps(probe, block_size, adapter_slot), forward)


def make_steps(probe: Probe, block_size: int, adapter_slot: int = 0) -> list[StepInput]:
    num_long = -(-len(probe.token_ids[0]) // block_size)
    block_table = [[*range(num_long + 1, 2, -1), 1], [0], [2]]
    steps = []
    for pieces in probe.steps:
        step = StepInput(block_size)
        for sequence, span in pieces:
            token_ids = probe.token_ids[sequence][span.start : span.stop]
            slots = (sequence, adapter_slot)
            step.add(token_ids, span.start, block_table[sequence], len(span[-_SCORED:]), probe.position_axes, *slots)
            if probe.is_bidirectional:
                step.make_bidirectional()
        steps.append(step)
    return steps


def run_steps(steps: list[StepInput], forward: Callable[[StepInput], Tensor]) -> Tensor:
    return torch.cat([forward(step).to("cpu", copy=True) for step in steps])


def logprobs(logits: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Some models rule tokens out with a huge negative logit, where only the sign matters."""
    return logits.cpu().to(dtype).log_softmax(-1).clamp(min=-100)


def tolerance(expected: Tensor, precision: torch.dtype) -> float:
    """Of any logprob. A logit is a sum of rounded values, so its error grows with the range of the logits."""
    return max(FLOAT32_TOLERANCE, 4 * torch.finfo(precision).eps * float(-logprobs(expected).min()))


def compare(logits: Tensor, expected: Tensor, precision: torch.dtype) -> float:
    """The largest error of any logprob, if it is allowed."""
    error = float((logprobs(logits) - logprobs(expected)).abs().max())
    allowed = tolerance(expected, precision)
    if not error <= allowed:
        raise mismatch(error, allowed, precision)
    return error


def mismatch(error: float, allowed: float, precision: torch.dtype) -> DeploymentError:
    hint = "" if precision == torch.float32 else ' If rounding is the cause, dtype="float32" avoids it.'
    return DeploymentError(
        f"verification failed: logprobs differ from the model's own by {error:.3g}, and {allowed:.3g} is allowed.{hint}"
    )
