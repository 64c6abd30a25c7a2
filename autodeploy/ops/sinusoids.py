"""The cosines and sines of positions, which RoPE rotates by."""

import torch
from torch import Tensor

from autodeploy.core.long_context_rope import LongContextRope
from autodeploy.plan import Plan


def sinusoids(
    positions: Tensor,
    axes: Tensor,
    is_sine: Tensor,
    frequencies: Tensor,
    scales: Tensor,
    shift: int = 0,
    original_length: int | None = None,
    long_frequencies: Tensor | None = None,
    long_scales: Tensor | None = None,
    factor: float | None = None,
    exponents: Tensor | None = None,
) -> Tensor:
    """For each token and column: scale * cos(position * frequency), or the same with the sine.

    Every tensor but `positions` has one entry for each column. Angles are rounded to float32, as the models have them.

    Args:
        positions: [tokens, axes].
        axes: The axis of the positions that a column takes.
        is_sine: 1 for a sine, and 0 for a cosine.
        frequencies: In radians for each position.
        scales: The amplitudes.
        shift: It is added to the positions.
        original_length: If given, the last axis of `positions` is the last position of a token's forward pass. Where
            that pass is longer than this, the token takes `long_frequencies` and `long_scales` (LongRoPE).
        long_frequencies: See `original_length`.
        long_scales: See `original_length`.
        factor: If given, the long frequencies are multiplied by stretch ** exponents (dynamic RoPE), where the stretch
            is 1 + factor * (length / original_length - 1).
        exponents: See `factor`.

    Returns:
        [tokens, columns], in float32.
    """
    if original_length and long_frequencies is not None and long_scales is not None:
        lengths = positions[:, -1:] + 1
        if factor and exponents is not None:
            stretch = 1 + factor * (lengths.double() / original_length - 1).clamp(min=0)
            long_frequencies = (long_frequencies * stretch**exponents).float()
        frequencies = torch.where(lengths > original_length, long_frequencies, frequencies)
        scales = torch.where(lengths > original_length, long_scales, scales)
    angles = (positions.index_select(1, axes) + shift).float() * frequencies
    return torch.where(is_sine != 0, angles.sin(), angles.cos()) * scales


def long_context_rope(plan: Plan) -> LongContextRope | None:
    """Returns how the frequencies of a plan's RoPE depend on the length of a sequence, if they do."""
    for node in plan.runtime_nodes():
        if node.op == "sinusoids" and node["original_length"]:
            return LongContextRope(node["original_length"], is_dynamic=node["factor"] is not None)
    return None
