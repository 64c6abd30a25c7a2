"""What is changed in a model while it is traced: ops that mark attention and the token embeddings, and RoPE."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from autodeploy.errors import DeploymentError

_IMPLEMENTATION = "autodeploy"
# Keywords that reach attention functions and have no bearing on the result of one causal sequence.
_HARMLESS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "is_causal",
    "sliding_window",
    "output_attentions",
    "logits_to_keep",
}

_library = torch.library.Library("autodeploy", "DEF")
_library.define("embedded(Tensor x) -> Tensor")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor allowed, int? span, float scale, float? softcap,"
    " Tensor? sinks) -> Tensor"
)
torch.library.register_fake("autodeploy::embedded", lambda x: torch.empty_like(x), lib=_library)
torch.library.register_fake(
    "autodeploy::attention",  # [batch, heads, tokens, dim] in, [batch, tokens, heads, dim] out.
    lambda query, key, value, *_: query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3]),
    lib=_library,
)


def probe_positions(span: int | None) -> list[int]:
    """Positions whose pairs tell a causal mask, a sliding window of `span` and any other shape apart."""
    edges = [0, 3, 100, 10_000, 1_000_000] + ([span, 2 * span, 3 * span] if span else [])
    return sorted({max(0, edge + offset) for edge in edges for offset in (-1, 0, 1)})


@dataclass
class _Mask:
    """Stands in for the mask. It is no tensor, so a model that edits its mask fails capture and is not misread."""

    allowed: Tensor  # [query, key] over `probe_positions(span)`.
    span: int | None


def _describe_mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    positions, zero = torch.tensor(probe_positions(local_size)), torch.tensor(0)
    return _Mask(mask_function(zero, zero, positions[:, None], positions[None, :]), local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask):
        raise DeploymentError("its attention gets a mask that the model builds by itself")
    if unknown := [
        name for name in options.keys() - _HARMLESS if options[name] is not None and options[name] is not False
    ]:
        raise DeploymentError(f"its attention takes {', '.join(sorted(unknown))}, which paged attention lacks")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    mask = attention_mask
    return torch.ops.autodeploy.attention(query, key, value, mask.allowed, mask.span, scale, softcap, s_aux), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _describe_mask)


@contextmanager
def with_markers(model: nn.Module, embedding: nn.Module | None) -> Iterator[None]:
    with ExitStack() as undo:
        if embedding is not None:
            undo.enter_context(embedding.register_forward_hook(lambda _, __, x: torch.ops.autodeploy.embedded(x)))
        for module in model.modules():
            # Tracing these would fail too, but only after minutes and without naming the cause.
            kinds = getattr(getattr(module, "config", None), "layer_types", None) or ()
            if "linear_attention" in kinds or hasattr(module, "A_log"):
                raise DeploymentError("it has recurrent layers, which are not supported")
            if hasattr(module, "_apply_gate"):
                raise DeploymentError("it is a mixture of experts, which is not supported")
            if isinstance(module, PreTrainedModel):
                undo.callback(setattr, module.config, "_attn_implementation", module.config._attn_implementation)
                module.config._attn_implementation = _IMPLEMENTATION
        yield


@contextmanager
def with_fixed_rope(model: nn.Module) -> Iterator[list[int]]:
    """Holds LongRoPE and dynamic RoPE at the angles of short sequences. Yields the lengths up to which that is exact.

    Past such a length they turn every position by other angles, so all that was cached would be wrong.
    """
    lengths = []
    with ExitStack() as undo:
        for module in cast(Iterator[Any], model.modules()):
            if (kind := getattr(module, "rope_type", None)) in ("longrope", "dynamic") and hasattr(module, "inv_freq"):
                stated = module.config.rope_parameters.get("original_max_position_embeddings")
                lengths.append(stated if kind == "longrope" else module.original_max_seq_len)
                undo.callback(setattr, module, "rope_type", kind)
                module.rope_type = "default"
        yield lengths
