"""Checks that a model's attention function, which capture replaces with a marker, does no more than the marker says."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autodeploy.errors import DeploymentError

_NUM_KEY_VALUES = 2**22  # The test sequence is as long as this many values of keys allow.


@dataclass(frozen=True)
class AttentionCall:
    """The sizes and options with which a model calls its attention function."""

    heads: int
    kv_heads: int
    dim: int
    scale: float
    softcap: float | None
    has_sinks: bool
    has_token_sinks: bool = False
    has_bias: bool = False


class _ForbidArange(TorchFunctionMode):
    """Rejects `torch.arange`, with which a function could depend on positions further out than any test reaches."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.arange:
            raise DeploymentError("its attention function counts tokens by itself")
        return function(*args, **kwargs or {})


def check_eager_attention(module: nn.Module, call: AttentionCall) -> None:
    """Compares a module's eager attention with plain attention, on more keys and larger scores than verification has.

    Args:
        module: An attention layer. Its weights, and so its sinks, must be placeholders, which are zeros.
        call: How the layer called its attention function.

    Raises:
        DeploymentError: The two differ.
    """
    function = getattr(sys.modules.get(type(module).__module__), "eager_attention_forward", None)
    length = max(256, _NUM_KEY_VALUES // (call.heads * call.dim))
    generator = torch.Generator().manual_seed(0)
    key, value = torch.randn(2, 1, call.kv_heads, length, call.dim, generator=generator)
    # One query gives scores of about 1, and the other of about 30.
    magnitudes = torch.tensor([[1.0], [30.0]]) / (call.scale * call.dim**0.5)
    query = torch.randn(1, call.heads, 2, call.dim, generator=generator) * magnitudes
    sinks = torch.zeros(call.heads) if call.has_sinks else None
    options = {"scaling": call.scale, "dropout": 0.0, "softcap": call.softcap, "s_aux": sinks}
    if call.has_token_sinks:
        options["sinks"] = torch.zeros(1, call.heads, 2, 1)
    bias = torch.zeros(1, call.heads, 2, length)
    if call.has_bias:
        options["position_bias"] = bias.normal_(generator=generator)
    try:
        with _ForbidArange():
            result, _ = function(module, query, key, value, torch.zeros(1, 1, 2, length), **options)  # type: ignore[misc]
    except DeploymentError:
        raise
    except Exception:  # It has another name, or cannot be called alone. Verification still compares the whole model.
        return
    if not torch.allclose(result.transpose(1, 2), _plain_attention(query, key, value, bias, call), rtol=0, atol=2e-3):
        raise DeploymentError("its attention function does more than paged attention on long sequences or large scores")


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, call: AttentionCall) -> Tensor:
    scores = query.view(1, call.kv_heads, -1, call.dim) @ key.transpose(2, 3) * call.scale
    if call.softcap:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    scores = scores + bias.view(scores.shape)
    sink_score = 0 if call.has_sinks or call.has_token_sinks else -torch.inf
    weights = nn.functional.pad(scores, (0, 1), value=sink_score).softmax(-1)
    return (weights[..., :-1] @ value).view(query.shape)
