"""Mixture of experts: choosing a few of many matrices for each token, applying them, and summing the results."""

import torch
from torch import Tensor

from autodeploy.ops import dense
from autodeploy.quantization.quantized_weight import QuantizedWeight


def route(
    logits: Tensor,
    count: int,
    scoring: str,
    normalised: bool,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int = 1,
    group_best: int = 1,
    eps: float = 1e-20,
) -> Tensor:
    """Chooses the top-k experts of each token.

    Args:
        logits: The router's output, [tokens, experts].
        count: The number of experts for each token.
        scoring: "softmax" or "sigmoid".
        normalised: The chosen weights are divided by their sum plus `eps`.
        scale: Multiplies the weights, last of all.
        bias: Is added to the scores for the choice, but not to the weights.
        groups: The experts form so many groups of one size.
        kept_groups: Experts are chosen only from so many of the best groups.
        group_best: A group is ranked by the sum of so many of its best scores.
        eps: See `normalised`.

    Returns:
        Float32 rows with the weights of the chosen experts, best first, and then their ids.
    """
    logits = logits.float()
    scores = logits.softmax(1) if scoring == "softmax" else logits.sigmoid()
    biased = scores if bias is None else scores + bias
    biased = biased.unflatten(1, (groups, -1))
    kept = biased.topk(group_best).values.sum(2).topk(kept_groups).indices
    penalties = torch.full_like(biased[..., 0], -torch.inf).scatter(1, kept, 0)
    ids = (biased + penalties.unsqueeze(2)).flatten(1).topk(count).indices
    weights = scores.gather(1, ids)
    if normalised:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    return torch.cat([weights * scale, ids.float()], dim=1)


def expert_linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    ids: Tensor | None = None,
    activation: str | None = None,
    gated: bool = False,
) -> Tensor:
    """Applies the chosen experts to each token: one matmul for each of a row's `ids`, side by side.

    Args:
        x: A row holds one input for all of its experts, or one for each.
        weight: [expert, outputs, inputs].
        bias: [expert, outputs].
        ids: Each row's experts. An id that is no expert's gives zeros. Without `ids`, every row takes all matrices in
            order, as attention heads do.
        activation: As in `linear`.
        gated: Each expert is a `gated_linear`.
    """
    count, outputs, depth = weight.shape
    if ids is None:
        ids = torch.arange(count, device=x.device).expand(len(x), -1)
    inputs = x.unflatten(1, (-1, depth)).expand(*ids.shape, depth)
    out = x.new_zeros(*ids.shape, outputs // 2 if gated else outputs)
    function = dense.gated_linear if gated else dense.linear
    for expert in ids.unique().long().tolist():
        if not 0 <= expert < count:
            continue
        if isinstance(weight, QuantizedWeight):
            matrix = weight.select(0, ids.new_tensor([expert]).long()).dequantize()[0]
        else:
            matrix = weight[expert]
        expert_bias = None if bias is None else bias[expert]
        chosen = ids == expert
        out[chosen] = function(inputs[chosen], matrix, expert_bias, activation)
    return out.flatten(1)


def mix(x: Tensor, weights: Tensor) -> Tensor:
    """Sums each token's expert outputs, which are the equal parts of its row, with the router's weights."""
    return (x.unflatten(1, (weights.shape[1], -1)) * weights.float().unsqueeze(2)).sum(1).to(x.dtype)
