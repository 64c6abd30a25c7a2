"""Penalties, masks and logprobs for a step's logits. Each op takes all rows, and an int32 table that says which."""

import torch
from torch import Tensor

from autodeploy.core.sampling_settings import FEW_TOP

_MASKED_AT_ONCE = 32  # Rows. A mask is spread out to the size of its logits.
_SCORED_AT_ONCE = 2**22  # Logits. Scoring makes several copies of them.


def penalize(logits: Tensor, seen: Tensor, table: Tensor, max_entries: int) -> None:
    """Updates one entry of `seen` for each row, and then applies the repetition, presence and frequency penalties.

    Args:
        logits: [rows, vocabulary]. They are edited in place.
        seen: [slot, entry, (token, count)], with each token at most once in a slot. A token with a count of 0 gets only
            the repetition penalty.
        table: Nine columns for each row to penalize. The first three are its index in `logits`, its slot, and its
            number of entries. The next are the entry to update, its token and its count. The last are the bits of the
            three penalties in float32, in the order above.
        max_entries: No row has more entries.
    """
    rows, slots, lengths, updated = table[:, :4, None].unbind(1)
    seen[slots, updated] = table[:, None, 4:6]
    repetition, presence, frequency = table[:, 6:, None].view(torch.float32).unbind(1)
    entries = torch.arange(max_entries, device=seen.device).minimum(lengths - 1)  # A short row repeats its last.
    tokens, counts = seen[slots, entries].unbind(2)
    values = logits[rows, tokens]
    values = torch.where(values > 0, values / repetition, values * repetition)
    logits[rows, tokens] = values - presence * (counts > 0) - frequency * counts


def mask(logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
    """Bans tokens in place. `allowed` has uint8 bytes for each of `rows`, with a bit for each token, lowest first."""
    bits = torch.arange(256, device=logits.device).unsqueeze(1) >> torch.arange(8, device=logits.device) & 1
    biases = torch.where(bits > 0, 0.0, -torch.inf).float()  # For each value of a byte.
    for chunk, masks in zip(rows.long().split(_MASKED_AT_ONCE), allowed.split(_MASKED_AT_ONCE), strict=True):
        bias = biases.index_select(0, masks.flatten().int()).view(len(chunk), -1)
        logits.index_add_(0, chunk, bias[:, : logits.shape[1]])


def score(logits: Tensor, table: Tensor, sampled: Tensor, top: int) -> Tensor:
    """Computes logprobs and ranks of tokens.

    Args:
        logits: [rows, vocabulary].
        table: Pairs of a row of `logits` and a token, where the token -1 - i stands for `sampled[i]`.
        sampled: The tokens that this step sampled.
        top: How many of the likeliest tokens to report.

    Returns:
        For each pair: the token's logprob and rank, the `top` highest logprobs, and their tokens. Float32 holds those
        integers exactly, so one copy takes it all to the host.
    """
    rows, tokens = table.unbind(1)
    if len(sampled):
        tokens = torch.where(tokens < 0, sampled[(-1 - tokens).clamp(min=0)], tokens)
    num_rows = max(1, _SCORED_AT_ONCE // logits.shape[1])
    parts = zip(rows.split(num_rows), tokens.split(num_rows), strict=True)
    return torch.cat([_score_rows(logits.index_select(0, part), part_tokens, top) for part, part_tokens in parts])


def _score_rows(logits: Tensor, tokens: Tensor, top: int) -> Tensor:
    width = logits.shape[1]
    chosen = tokens.long().clamp(0, width - 1).unsqueeze(1)
    ranks = (logits > logits.gather(1, chosen)).sum(1, keepdim=True, dtype=torch.int32) + 1
    # The order of ties depends on how many are asked for, and must not depend on the other rows' requests.
    num_ranked = min(max(top, FEW_TOP), width) if top else 0
    best = logits.topk(num_ranked).indices[:, :top]
    logprobs = logits.log_softmax(1)
    return torch.cat([logprobs.gather(1, chosen), ranks.float(), logprobs.gather(1, best), best.float()], 1)
