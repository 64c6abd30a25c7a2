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
    """Each float32 row holds the weights of the `count` best experts, best first, and then their ids.

    `scoring` is "softmax" or "sigmoid". `bias` sways the choice but not the weights. Experts are chosen only from the
    `kept_groups` groups whose `group_best` best scores have the largest sums.
    """
    scores = logits.float().softmax(1) if scoring == "softmax" else logits.float().sigmoid()
    merits = (scores if bias is None else scores + bias).unflatten(1, (groups, -1))
    kept = merits.topk(group_best).values.sum(2).topk(kept_groups).indices
    penalties = torch.full_like(merits[..., 0], -torch.inf).scatter(1, kept, 0)
    ids = (merits + penalties.unsqueeze(2)).flatten(1).topk(count).indices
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
    """One product for each of a row's `ids`, side by side. `weight` is [expert, outputs, inputs].

    A row of `x` holds one input for all of them, or one for each. An id that is no expert's gives zeros. Without `ids`
    every row takes all matrices in order, as heads do. `gated` is as in `gated_linear`.
    """
    count, outputs, depth = weight.shape
    ids = torch.arange(count, device=x.device).expand(len(x), -1) if ids is None else ids
    inputs = x.unflatten(1, (-1, depth)).expand(*ids.shape, depth)
    out = x.new_zeros(*ids.shape, outputs // 2 if gated else outputs)
    function = dense.gated_linear if gated else dense.linear
    for expert in ids.unique().long().tolist():
        if 0 <= expert < count:
            chosen = ids == expert
            own = (
                weight.select(0, ids.new_tensor([expert]).long()).dequantize()[0]
                if isinstance(weight, QuantizedWeight)
                else weight[expert]
            )
            out[chosen] = function(inputs[chosen], own, None if bias is None else bias[expert], activation)
    return out.flatten(1)


def mix(x: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of a row's equal parts."""
    return (x.unflatten(1, (weights.shape[1], -1)) * weights.float().unsqueeze(2)).sum(1).to(x.dtype)
