"""The probe: a few random sequences on which a program is compared with the model's own code before it serves."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from autodeploy.core.long_context_rope import LongContextRope, with_last_positions
from autodeploy.core.step_input import StateRoute, StepInput
from autodeploy.errors import CheckpointError, DeploymentError, describe
from autodeploy.graph.lazy_weights import Weight, with_streamed_weights
from autodeploy.quantization.quantized_weight import QuantizedWeight
from autodeploy.quantization.weight_kernels import WeightKernels

Forward = Callable[..., Tensor]  # (model, input_ids, position_ids) -> logits. Some take the token types too.
Chunks = list[tuple[int, range]]  # Which sequences run in a step, over which positions.

FLOAT32_TOLERANCE = 1e-3  # Of any logprob.
_SCORED_PER_CHUNK = 2  # Logits are compared for this many tokens at the end of each chunk.
_ROLLED_BACK_TOKENS = 2
_LONGEST_WINDOW = 256  # The probe crosses sliding windows up to this. More would cost a large model minutes per start.

# What a program must have room for, to run a probe.
NUM_SEQUENCES = 3
NUM_TOKENS = 56
NUM_LOGIT_ROWS = _SCORED_PER_CHUNK * NUM_SEQUENCES
NUM_BLOCKS = _LONGEST_WINDOW // 32 + 1 + NUM_SEQUENCES - 1  # Of 32 tokens or more.


@dataclass
class Probe:
    """Random sequences, of which the first is long, and the steps in which they run."""

    token_ids: list[list[int]]
    steps: list[Chunks]
    position_axes: int
    is_bidirectional: bool = False
    rope: LongContextRope | None = None
    has_token_types: bool = False  # A token's type is then the lowest bit of its id.
    hidden_input_width: int = 0  # Of the `stand_in_states` that each step brings, if the model takes hidden states.

    @property
    def rope_length(self) -> int:
        """If RoPE depends on the length: a long one, whose frequencies the first sequence takes. Otherwise 0."""
        return 2 * self.rope.original_length if self.rope else 0

    @property
    def step_axes(self) -> int:
        """The number of axes of a position in a program's step."""
        return 2 if self.rope_length else self.position_axes

    @property
    def scored(self) -> list[tuple[int, int]]:
        """The sequences and positions whose logits are compared, in the order in which the steps give them."""
        scored = []
        for step in self.steps:
            for sequence, span in step:
                scored += [(sequence, position) for position in span[-_SCORED_PER_CHUNK:]]
        return scored

    def add_hidden_states(self, step: StepInput) -> None:
        """Gives a step the hidden states that the model's own code takes for its tokens, if it takes any."""
        if self.hidden_input_width:
            step.hidden_states = stand_in_states(torch.tensor(step.token_ids), self.hidden_input_width)


def position_ids(batch: int, length: int, axes: int) -> Tensor:
    """Returns 0, 1, 2, ... as [batch, length], or as [axes, batch, length] where positions have several axes."""
    positions = torch.arange(length)
    if axes > 1:
        return positions.repeat(axes, batch, 1)
    return positions.repeat(batch, 1)


def stand_in_states(token_ids: Tensor, width: int) -> Tensor:
    """Returns made-up hidden states, [..., width], on which a draft head is verified without its target."""
    columns = torch.arange(1, width + 1)
    return ((token_ids.unsqueeze(-1) + columns) * columns % 1009).float().sin()


def make_probe(vocab_size: int, max_seq_len: int, axes: int, windows: Iterable[int | None] = ()) -> Probe:
    """Makes the probe of a causal model. It covers batched prefill, chunked prefill and decode.

    Args:
        vocab_size: All token ids are below this.
        max_seq_len: No sequence is longer than this.
        axes: The number of axes of a position.
        windows: The sliding window of each layer. The first sequence outgrows those that are not too long.
    """
    prompt_len = 69
    for window in windows:
        if window and window <= _LONGEST_WINDOW:
            prompt_len = max(prompt_len, window + 16)
    steps = [
        [(0, range(40)), (1, range(5)), (2, range(11))],
        # A prefill goes on across a block, beside a sequence that starts afresh in a used slot, and a decode.
        [(0, range(40, 69)), (1, range(3)), (2, range(11, 12))],
    ]
    for start in range(69, prompt_len, NUM_TOKENS):
        steps.append([(0, range(start, min(start + NUM_TOKENS, prompt_len)))])
    for decoded in range(2):
        positions = (prompt_len + decoded, 3 + decoded, 12 + decoded)
        steps.append([(sequence, range(position, position + 1)) for sequence, position in enumerate(positions)])
    lengths = [min(length, max_seq_len) for length in (prompt_len + 2, 14, 14)]
    return Probe(_random_sequences(vocab_size, lengths), _truncate(steps, max_seq_len), axes)


def make_bidirectional_probe(vocab_size: int, max_seq_len: int) -> Probe:
    """Makes the probe of an encoder, which has whole sequences in one step. The arguments are as in `make_probe`."""
    lengths = [min(length, max_seq_len) for length in (40, 8, 8)]
    step = [(sequence, range(length)) for sequence, length in enumerate(lengths)]
    return Probe(_random_sequences(vocab_size, lengths), [step], position_axes=1, is_bidirectional=True)


def _random_sequences(vocab_size: int, lengths: list[int]) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(vocab_size, (length,), generator=generator).tolist() for length in lengths]


def _truncate(steps: list[Chunks], max_seq_len: int) -> list[Chunks]:
    """Drops the positions from `max_seq_len` on, and the steps that are then empty."""
    truncated = []
    for step in steps:
        chunks = [(sequence, span[: max_seq_len - span.start]) for sequence, span in step if span.start < max_seq_len]
        if chunks:
            truncated.append(chunks)
    return truncated


def run_reference(
    probe: Probe,
    model: nn.Module,
    forward: Forward,
    read: Callable[[str], Weight],
    multiply_quantized: Callable[[Tensor, QuantizedWeight], Tensor | None] | None = None,
) -> Tensor:
    """Runs the unmodified module in float32, with no cache. It holds one weight in memory at a time.

    Args:
        probe: The sequences to run.
        model: The module. It need not hold weights.
        forward: Calls the module.
        read: Returns a weight by its name.
        multiply_quantized: That of `WeightKernels`.

    Returns:
        One row of logits for each entry of `probe.scored`.

    Raises:
        DeploymentError: The module fails.
        CheckpointError: Its logits are not numbers.
    """
    logits: list[Tensor] = []
    try:
        with with_streamed_weights(model, read, kernels=WeightKernels(multiply_quantized=multiply_quantized)):
            for sequences in (probe.token_ids[:1], probe.token_ids[1:]):  # The short sequences have one length.
                batch = torch.tensor(sequences)
                positions = position_ids(len(batch), batch.shape[1], probe.position_axes)
                if probe.rope_length and not logits:  # One more token, far out, sets the frequencies of all.
                    batch = functional.pad(batch, (0, 1))
                    positions = functional.pad(positions, (0, 1), value=probe.rope_length - 1)
                token_types = [batch % 2] if probe.has_token_types else []
                logits.extend(forward(model, batch, positions, *token_types))
    except DeploymentError:
        raise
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
    """Runs the probe with `run_program`, and judges the result with `compare`."""
    return compare(run_program(probe, forward, block_size), expected, precision)


def run_program(probe: Probe, forward: Callable[[StepInput], Tensor], block_size: int, adapter_slot: int = 0) -> Tensor:
    """Runs the steps of `make_steps` through a program's `forward`, and returns the logits of `probe.scored`."""
    return run_steps(make_steps(probe, block_size, adapter_slot), forward)


def make_steps(probe: Probe, block_size: int, adapter_slot: int = 0, rolls_back: bool = False) -> list[StepInput]:
    """Turns the probe into the inputs of a program.

    Args:
        probe: The sequences and their steps.
        block_size: The number of tokens in a block of the KV cache.
        adapter_slot: The LoRA slot of every sequence. 0 is no adapter.
        rolls_back: Whether the long sequence's second chunk starts from a recurrent state inside its first. That takes
            one more state slot.
    """
    # The blocks of the long sequence are out of order, so a kernel that ignores the block table fails.
    num_long_blocks = math.ceil(len(probe.token_ids[0]) / block_size)
    block_tables = [[*range(num_long_blocks + 1, 2, -1), 1], [0], [2]]
    steps: list[StepInput] = []
    for chunks in probe.steps:
        step = StepInput(block_size)
        for sequence, span in chunks:
            start = span.start
            route = StateRoute(sequence, sequence, 0)
            if rolls_back and sequence == 0 and len(steps) == 0 and len(span) > _ROLLED_BACK_TOKENS:
                route = StateRoute(0, NUM_SEQUENCES, _ROLLED_BACK_TOKENS)
            elif rolls_back and sequence == 0 and len(steps) == 1 and start > _ROLLED_BACK_TOKENS:
                route = StateRoute(NUM_SEQUENCES, 0, 0)
                start -= _ROLLED_BACK_TOKENS
            if rolls_back:
                step.state_routes.extend(route)
            step.add(
                probe.token_ids[sequence][start : span.stop],
                start,
                block_tables[sequence],
                num_logits=min(len(span), _SCORED_PER_CHUNK),
                axes=probe.step_axes,
                state_slot=sequence,
                adapter_slot=adapter_slot,
            )
            if probe.rope_length and sequence == 0:
                step.set_positions(with_last_positions(range(start, span.stop), probe.rope_length))
            if probe.has_token_types:
                step.set_token_types([token % 2 for token in probe.token_ids[sequence][start : span.stop]])
            if probe.is_bidirectional:
                step.make_bidirectional()
        probe.add_hidden_states(step)
        steps.append(step)
    return steps


def run_steps(steps: list[StepInput], forward: Callable[[StepInput], Tensor]) -> Tensor:
    """Runs the steps in turn, and returns all their logits on the CPU."""
    return torch.cat([forward(step).to("cpu", copy=True) for step in steps])


def logprobs(logits: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns logprobs with a floor. Some models rule tokens out with a huge negative logit of any size."""
    return logits.cpu().to(dtype).log_softmax(-1).clamp(min=-100)


def tolerance(expected: Tensor, precision: torch.dtype) -> float:
    """Returns the error that any logprob may have. The arguments are as in `compare`.

    A logit is a sum of rounded values, so its error grows with the range of the logits.
    """
    logit_range = float(-logprobs(expected).min())
    return max(FLOAT32_TOLERANCE, 4 * torch.finfo(precision).eps * logit_range)


def compare(logits: Tensor, expected: Tensor, precision: torch.dtype) -> float:
    """Checks a program's logits against the reference.

    Args:
        logits: The program's logits.
        expected: Those of the model's own code.
        precision: The narrowest dtype that values pass through in the program.

    Returns:
        The largest error of any logprob.

    Raises:
        DeploymentError: That error is above the tolerance, or is NaN.
    """
    error = float((logprobs(logits) - logprobs(expected)).abs().max())
    allowed = tolerance(expected, precision)
    if not error <= allowed:
        raise mismatch(error, allowed, precision)
    return error


def mismatch(error: float, allowed: float, precision: torch.dtype) -> DeploymentError:
    """Returns the exception for a failed verification."""
    message = f"verification failed: logprobs differ from the model's own by {error:.3g}, and {allowed:.3g} is allowed."
    if precision != torch.float32:
        message += ' If rounding is the cause, dtype="float32" avoids it.'
    return DeploymentError(message)
