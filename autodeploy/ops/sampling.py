"""Sampling: choosing a token from logits."""

import torch
from torch import Tensor

_SORTED_AT_ONCE = 16  # Rows. A sort takes many times their own memory.


def cut_offs(logits: Tensor, settings: Tensor) -> Tensor:
    """For each row, a logit below which top-k and then top-p keep no token. Ties stay together."""
    chunks = zip(logits.split(_SORTED_AT_ONCE), settings.split(_SORTED_AT_ONCE), strict=True)
    return torch.cat([_sorted_cut_offs(*chunk) for chunk in chunks])


def _sorted_cut_offs(logits: Tensor, settings: Tensor) -> Tensor:
    temperature, top_k, top_p, _, _ = settings.unsqueeze(-1).unbind(1)
    ranked = logits.float().sort(descending=True).values
    count = logits.shape[1]
    kth = ranked.gather(1, torch.where(top_k > 0, top_k, count).clamp(max=count).long() - 1)
    running = (_apply_temperature(ranked, temperature).exp() * (ranked >= kth)).cumsum(1)
    last = (running < top_p * running[:, -1:]).sum(1, keepdim=True).clamp(max=count - 1)
    return torch.where(top_p < 1, ranked.gather(1, last), kth).squeeze(1)


def _apply_temperature(logits: Tensor, temperature: Tensor) -> Tensor:
    """Shifts each row's largest logit to 0, and divides by the temperature unless that is 0."""
    return (logits - logits.amax(1, keepdim=True)) / torch.where(temperature > 0, temperature, 1)


def token_weights(logits: Tensor, settings: Tensor, by_rank: bool = True) -> Tensor:
    """Probabilities up to a factor, after temperature, top-k, top-p and min-p in that order.

    A caller who knows that no row has a top-k or a top-p saves the sort with `by_rank=False`.
    """
    temperature, _, _, min_p, _ = settings.unsqueeze(-1).unbind(1)
    weights = _apply_temperature(logits.float(), temperature).exp()
    if by_rank:
        weights = weights * (logits >= cut_offs(logits, settings).unsqueeze(1))
    return weights * (weights >= min_p)


def as_drawn_from(logits: Tensor, settings: Tensor, floors: Tensor, tokens: Tensor) -> Tensor:
    """The logits as sampling saw them: after temperature, and -inf for each token that top-k, top-p or min-p drops.

    Args:
        logits: [rows, vocabulary].
        settings: A row of `Settings` for each.
        floors: The rows' `cut_offs`.
        tokens: The sampled tokens, which are always kept.
    """
    temperature, _, _, min_p, _ = settings.unsqueeze(-1).unbind(1)
    scaled = _apply_temperature(logits, temperature)
    weights = scaled.exp()
    kept = (logits >= floors.unsqueeze(1)) & (weights >= min_p) & ((weights > 0) | (temperature == 0))
    kept.scatter_(1, tokens.long().clamp(min=0).unsqueeze(1), True)  # A kernel may round the cut-off differently.
    return scaled.masked_fill_(~kept, -torch.inf)


def sample(logits: Tensor, settings: Tensor | None, by_rank: bool = True) -> Tensor:
    """Samples one token for each row.

    A row takes the token at which the running sum of its weights, in vocabulary order, passes its draw.

    Args:
        logits: [rows, vocabulary].
        settings: A row of `Settings` for each. With None, all rows are greedy.
        by_rank: As in `token_weights`.

    Returns:
        int32 tokens, with -1 where the logits give no distribution.
    """
    peaks, tokens = logits.max(1)
    if settings is not None:
        running = token_weights(logits, settings, by_rank).double().cumsum(1)
        drawn = (running <= settings[:, -1:] * running[:, -1:]).sum(1)
        tokens = torch.where(settings[:, 0] > 0, drawn, tokens)
    return torch.where(peaks.isfinite(), tokens, -1).int()
