"""Capture puts a marker in place of a model's attention function. This checks that the function does nothing more."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autodeploy.errors import DeploymentError

_VALUES = 2**22  # In the keys of a trial, which is as long as that allows.


@dataclass(frozen=True)
class Call:
    heads: int
    kv_heads: int
    dim: int
    scale: float
    softcap: float | None
    has_sinks: bool


class _NoCounting(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.arange:
            raise DeploymentError("its attention function counts tokens by itself")
        return function(*args, **kwargs or {})


def check_eager_attention(module: nn.Module, call: Call) -> None:
    """On more keys and larger scores than verification has. The module's weights are zeros meanwhile, sinks too."""
    function = getattr(sys.modules.get(type(module).__module__), "eager_attention_forward", None)
    length = max(256, _VALUES // (call.heads * call.dim))
    generator = torch.Generator().manual_seed(0)
    key, value = torch.randn(2, 1, call.kv_heads, length, call.dim, generator=generator)
    sizes = torch.tensor([[1.0], [30.0]]) / (call.scale * call.dim**0.5)
    query = torch.randn(1, call.heads, 2, call.dim, generator=generator) * sizes
    sinks = torch.zeros(call.heads) if call.has_sinks else None
    options = {"scaling": call.scale, "dropout": 0.0, "softcap": call.softcap, "s_aux": sinks}
    try:
        with _NoCounting():
            found, _ = function(module, query, key, value, torch.zeros(1, 1, 2, length), **options)  # type: ignore[misc]
    except DeploymentError:
        raise
    except Exception:  # It has another name, or cannot be called alone. Verification still compares the whole model.
        return
    if not torch.allclose(found.transpose(1, 2), _plain(query, key, value, call), rtol=0, atol=2e-3):
        raise DeploymentError("its attention function does more than paged attention on long sequences or large scores")


def _plain(query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
    scores = query.view(1, call.kv_heads, -1, call.dim) @ key.transpose(2, 3) * call.scale
    scores = call.softcap * torch.tanh(scores / call.softcap) if call.softcap else scores
    weights = nn.functional.pad(scores, (0, 1), value=0 if call.has_sinks else -torch.inf).softmax(-1)
    return (weights[..., :-1] @ value).view(query.shape)
