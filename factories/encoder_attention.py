"""The attention implementation through which a vision encoder of transformers reaches our kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "autodeploy_encoder"
ATTRIBUTE = "autodeploy_attend"  # Of a module that uses this implementation. It holds an `Attend`.

# (query, key, value, scale) -> the attention of each query over all keys. The tensors are [token, head, dim].
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]

_MASKED_OUT = -9000  # A score this far down has no weight.
_POSITION_INPUTS = {"position_ids", "cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k"}  # Only FlashAttention reads these.


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Runs on the kernel if all queries of an image see the same keys, and otherwise on PyTorch's SDPA."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    has_more_inputs = any(isinstance(options[name], Tensor) for name in options.keys() - _POSITION_INPUTS)
    is_plain = not has_more_inputs and query.ndim == 4
    visible = None
    if attention_mask is None:
        is_plain &= not is_causal
    else:
        visible = _visible_keys(attention_mask, len(key), key.shape[2])
        is_plain &= visible is not None
    if not is_plain:
        options |= {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)

    attend: Attend = getattr(module, ATTRIBUTE)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    outputs = []
    for index in range(len(query)):
        queries, keys, values = (x[index].transpose(0, 1) for x in (query, key, value))
        if visible is not None:
            keys = keys[visible[index]]
            values = values[visible[index]]
        outputs.append(attend(queries, keys, values, scale))
    if len(outputs) == 1:  # `stack` would copy it.
        return outputs[0].unsqueeze(0), None
    return torch.stack(outputs), None


def _visible_keys(mask: Tensor, batch_size: int, num_keys: int) -> Tensor | None:
    """Returns [image, key] for a mask that only hides padding from all queries, and None for any other."""
    if mask.ndim != 4 or mask.shape[3] != num_keys:
        return None
    first_row = mask[:, :1, :1]
    if not mask.equal(first_row.expand_as(mask)):
        return None
    visible = first_row[:, 0, 0]
    if mask.is_floating_point():
        if not ((visible == 0) | (visible < _MASKED_OUT)).all():
            return None
        visible = visible == 0
    if not visible.any(1).all():
        return None
    return visible.expand(batch_size, num_keys)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
