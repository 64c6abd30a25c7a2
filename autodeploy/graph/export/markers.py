"""Markers: opaque ops that stand for attention, experts and embeddings while a model is traced."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from autodeploy.errors import DeploymentError
from autodeploy.graph.export.attention_check import AttentionCall, check_eager_attention

_IMPLEMENTATION = "autodeploy"
# Keywords that reach attention functions and have no bearing on the result of one causal sequence.
_IGNORED_KEYWORDS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "is_causal",
    "sliding_window",
    "output_attentions",
    "logits_to_keep",
}

_attention_modules: dict[tuple[type, AttentionCall], nn.Module] = {}  # One module for each kind of call in this trace.
_library = torch.library.Library("autodeploy", "DEF")


def marker(signature: str, shape: Callable[..., tuple[int, ...]]) -> Callable[..., Tensor]:
    """Defines an op in `torch.ops.autodeploy` that can be traced but not run. A pass replaces it.

    Args:
        signature: Its name and parameters, in the syntax of `torch.library`. Artifacts hold the name.
        shape: Computes the shape of its result from its arguments.
    """
    name = _library.define(f"{signature} -> Tensor")
    torch.library.register_fake(f"autodeploy::{name}", lambda *args: args[0].new_empty(shape(*args)), lib=_library)
    return getattr(torch.ops.autodeploy, name)


_embedded = marker("embedded(Tensor x)", lambda x: x.shape)
_attend = marker(  # [batch, heads, tokens, dim] in, [batch, tokens, heads, dim] out.
    "attention(Tensor query, Tensor key, Tensor value, Tensor mask, float scale, float? softcap, Tensor? sinks,"
    " Tensor? bias)",
    lambda query, key, value, *_: (query.shape[0], query.shape[2], query.shape[1], value.shape[3]),
)
_expert_linear = marker(
    "expert_linear(Tensor x, Tensor weight, Tensor? bias, Tensor ids)",
    lambda x, weight, bias, ids: (*ids.shape, weight.shape[1]),
)
_mix = marker("mix(Tensor x, Tensor weights, Tensor ids)", lambda x, *_: (x.shape[0], x.shape[2]))


def _mask(*, mask_function: Callable[..., Tensor], q_length: int, **_: Any) -> Tensor:
    """Builds the mask of eager attention as a formula in the positions, from which a pass reads its meaning."""
    positions = torch.arange(q_length)
    zero = torch.tensor(0)
    allowed = mask_function(zero, zero, positions[:, None], positions[None, :])
    return torch.where(allowed, 0.0, torch.finfo(torch.float32).min).expand(1, 1, q_length, q_length)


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
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The attention implementation that transformers calls during the trace."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    has_options = options or any(x is not None for x in (attention_mask, softcap, s_aux, sinks, position_bias))
    if isinstance(query.shape[1], torch.SymInt) and not has_options:
        return _attend_within_tokens(query, key, value, scale), None
    if not isinstance(attention_mask, Tensor):
        raise DeploymentError("its attention gets no mask")
    if options.get("indices") is attention_mask:  # The selection of an indexer stands in for the mask.
        del options["indices"]
    in_use = {name for name, option in options.items() if option is not None and option is not False}
    unknown = in_use - _IGNORED_KEYWORDS
    if unknown:
        raise DeploymentError(f"its attention takes {', '.join(sorted(unknown))}, which paged attention lacks")
    call = AttentionCall(
        heads=query.shape[1],
        kv_heads=key.shape[1],
        dim=query.shape[3],
        scale=scale,
        softcap=softcap,
        has_sinks=s_aux is not None,
        has_token_sinks=sinks is not None,
        has_bias=position_bias is not None,
    )
    _attention_modules.setdefault((type(module), call), module)
    return _attend(
        query, key, value, attention_mask, scale, softcap, s_aux if sinks is None else sinks, position_bias
    ), None


def _attend_within_tokens(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attention whose heads are the tokens, such as that of each token over its own states in earlier layers."""
    weights = ((query.unsqueeze(3) * key.unsqueeze(2)).sum(4) * scale).softmax(3)
    return (weights.unsqueeze(4) * value.unsqueeze(2)).sum(3).transpose(1, 2)


def _experts(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The experts implementation during the trace. It marks the matmuls, and runs the model's code between them."""

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        if module.is_transposed:
            weight = weight.transpose(1, 2)
        return _expert_linear(x, weight, bias, ids).flatten(0, 1)

    if module.has_gate:
        intermediate = module._apply_gate(project(x, "gate_up_proj"))
    else:
        intermediate = module.act_fn(project(x, "up_proj"))
    out = project(intermediate, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        out = module._apply_post_expert_norm(out, ids.flatten())
    return _mix(out.unflatten(0, ids.shape), weights, ids)


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
ExpertsInterface.register(_IMPLEMENTATION, _experts)


@contextmanager
def with_markers(model: nn.Module, embedding: nn.Module | None) -> Iterator[None]:
    """Makes a model call the markers. At the end, it checks each attention function that a marker stood for."""
    with ExitStack() as undo:
        if embedding is not None:
            undo.enter_context(embedding.register_forward_hook(lambda _, __, x: _embedded(x)))
        for module in cast(Iterator[Any], model.modules()):
            if isinstance(module, PreTrainedModel) or hasattr(module, "_apply_gate"):
                for name in ("_attn_implementation", "_experts_implementation"):
                    undo.callback(setattr, module.config, name, getattr(module.config, name))
                    setattr(module.config, name, _IMPLEMENTATION)
        undo.callback(_attention_modules.clear)
        yield
        for (_, call), attention_module in _attention_modules.items():
            check_eager_attention(attention_module, call)
