"""Ops that carry a state from each token to the next. `state` is float32, with one entry for each slot."""

from collections.abc import Iterator

import torch
from torch import Tensor

from autodeploy.ops.dense import activate
from autodeploy.ops.state import Batch


def _sequences(state: Tensor, batch: Batch) -> Iterator[tuple[range, Tensor]]:
    """Yields each sequence's rows in this step, and the state that they must update in place.

    A sequence whose `StateRoute` has a tail comes in two parts.
    """
    starts = batch.query_starts.tolist()
    sequences = zip(batch.context_lengths.tolist(), batch.state_slots.tolist(), batch.routes().tolist(), strict=True)
    for index, (length, slot, (source, middle, tail_length)) in enumerate(sequences):
        tokens = range(starts[index], starts[index + 1])
        if not tokens:
            continue
        if length == len(tokens):  # It starts at position 0, so the slot holds another sequence's state.
            state[middle].zero_()
        else:
            state[middle] = state[source]
        num_before_tail = len(tokens) - tail_length
        yield tokens[:num_before_tail], state[middle]
        if tail_length:
            state[slot] = state[middle]
            yield tokens[num_before_tail:], state[slot]


def causal_conv(
    x: Tensor, weight: Tensor, state: Tensor, batch: Batch, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """Depthwise causal convolution: each column's weighted sum over its last tokens.

    `weight` is [taps, width], oldest first. The state is [taps - 1, width]: the inputs before this step.
    """
    outputs = []
    for tokens, before in _sequences(state, batch):
        inputs = torch.cat([before, x[tokens.start : tokens.stop].float()])
        outputs.append((inputs.unfold(0, len(weight), 1) * weight.t()).sum(2))
        before.copy_(inputs[len(tokens) :])
    out = torch.cat(outputs)
    if bias is not None:
        out = out + bias
    return activate(out, activation).to(x.dtype)


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    state: Tensor,
    batch: Batch,
    beta: Tensor | None = None,
    rates: Tensor | None = None,
) -> Tensor:
    """Linear attention, which covers Mamba, Mamba-2 and the delta rule. The state S is [head, key_dim, value_dim].

    For each token: S *= exp(decay), then S += outer(key, value), and the result is query @ S. With `beta`, one for each
    head, the value is first replaced by beta * (value - key @ S). Consecutive heads share a query and a key.

    `decay` has one entry for each head, or for each head and key column. With `rates`, which has the shape of S, it
    has one for each head and value column, and S *= exp(decay * rates).
    """
    _, heads, key_dim, value_dim = state.shape
    query = _per_head(query, heads, key_dim)
    key = _per_head(key, heads, key_dim)
    values = value.float().unflatten(1, (heads, 1, value_dim))
    if rates is None:
        decay = decay.float().unflatten(1, (heads, -1, 1))
    else:
        decay = decay.float().unflatten(1, (heads, 1, value_dim))
    out = torch.empty_like(values)
    for tokens, memory in _sequences(state, batch):
        for t in tokens:
            log_factor = decay[t] if rates is None else decay[t] * rates
            memory *= log_factor.exp()
            written = values[t]
            if beta is not None:
                written = beta[t].float().view(heads, 1, 1) * (written - (key[t] * memory).sum(1, keepdim=True))
            memory += key[t] * written
            out[t] = (query[t] * memory).sum(1, keepdim=True)
    return out.flatten(1).to(value.dtype)


def _per_head(x: Tensor, heads: int, key_dim: int) -> Tensor:
    """Queries or keys as [token, head, key_dim, 1], repeated for the heads that share them."""
    x = x.float().unflatten(1, (-1, key_dim))
    return x.repeat_interleave(heads // x.shape[1], dim=1).unsqueeze(3)
