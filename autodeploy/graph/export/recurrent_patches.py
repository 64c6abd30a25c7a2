"""Stand-ins for the state functions of transformers, which all recurrent models share by name and signature.

Each spells its function with a marker for `ops.causal_conv` or `ops.scan`, and with plain ops around it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from autodeploy.errors import DeploymentError
from autodeploy.graph.export.markers import marker
from autodeploy.graph.state_functions import swapped

_conv = marker("causal_conv(Tensor x, Tensor weight, Tensor? bias)", lambda x, *_: x.shape)
_scan = marker(  # Query, key and value are [batch, tokens, heads, dim].
    "scan(Tensor query, Tensor key, Tensor value, Tensor decay, Tensor? beta, Tensor? rates)",
    lambda query, key, value, *_: value.shape,
)


def _causal_conv(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    taps = functional.pad(weight.unsqueeze(2), (dilation - 1, 0)).flatten(1)[:, dilation - 1 :]
    out = _conv(hidden_states.transpose(1, 2), taps.t(), bias)
    return (out if activation is None else ACT2FN[activation](out)).transpose(1, 2)


def _step_sizes(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias
    return functional.softplus(dt) if softplus else dt


def _mamba(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    x, dt, key, query = (tensor.transpose(1, 2).unsqueeze(2) for tensor in (hidden_states, dt, B, C))
    dt = _step_sizes(dt, delta_bias, delta_softplus)
    out = _scan(query, key, x * dt, dt, None, A.t().unsqueeze(0))
    out = (out if D is None else out + x * D).squeeze(2).transpose(1, 2)
    return out if z is None else out * functional.silu(z)


def _mamba2(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    dt = _step_sizes(dt, dt_bias, dt_softplus)
    if not (dt_softplus and tuple(dt_limit) == (0, torch.inf)):
        dt = dt.clamp(*dt_limit)
    out = _scan(C, B, hidden_states * dt.unsqueeze(3), dt * A, None, None)
    return out if D is None else out + hidden_states * D.unsqueeze(1)


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    dim = key.shape[3]
    scale = key.shape[3] ** -0.5
    if not use_qk_l2norm_in_kernel:
        return _scan(query * scale, key, value, g, beta, None), None
    query, key = (functional.rms_norm(x, [dim], eps=1e-6 / dim) for x in (query, key))  # sqrt(dim) times too long.
    return _scan(query * scale**2, key * scale, value, g, beta, None), None


_STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _causal_conv,
    "mamba_selective_scan": _mamba,
    "mamba2_chunk_scan": _mamba2,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
}


@contextmanager
def with_recurrence_markers(model: nn.Module) -> Iterator[None]:
    files = {type(module).__module__ for module in model.modules()} & sys.modules.keys()
    found = [(file, name) for file in files for name in _STAND_INS if hasattr(sys.modules[file], name)]
    scanning = {file for file, name in found if name != "causal_conv1d_fn"}
    if any(hasattr(module, "A_log") for module in model.modules()) and not scanning:
        # Tracing its loop over the tokens would fail too, but only after minutes and without naming the cause.
        raise DeploymentError("its recurrent layers do not use the state functions of transformers")
    with swapped({(file, name): _STAND_INS[name] for file, name in found}):
        yield
