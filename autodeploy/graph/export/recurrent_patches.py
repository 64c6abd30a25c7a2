"""Replacements for the state functions of transformers, which all recurrent models share by name and signature.

Each computes its function with a marker for `ops.causal_conv` or `ops.scan`, and with plain ops around it.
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
    """A depthwise causal convolution. Dilation becomes zeros between the taps."""
    taps = functional.pad(weight.unsqueeze(2), (dilation - 1, 0)).flatten(1)[:, dilation - 1 :]
    out = _conv(hidden_states.transpose(1, 2), taps.t(), bias)
    if activation is not None:
        out = ACT2FN[activation](out)
    return out.transpose(1, 2)


def depthwise_conv(x: Tensor, taps: Tensor) -> Tensor:
    """The causal convolution of [batch, tokens, width] with [tap, width], whose oldest tap is first."""
    return _conv(x, taps, None)


def delayed(x: Tensor, distance: int) -> Tensor:
    """Gives each token of [batch, tokens, width] the row of the token so far back, or zeros if there is none."""
    if not distance:
        return x
    return _conv(x, functional.pad(torch.ones(1, x.shape[2]), (0, 0, 0, distance)), None)


def _dynamic_conv(hidden_states: Tensor, static_weight: Tensor, dynamic_weights: Tensor, **_: Any) -> Tensor:
    """A causal convolution to whose weights each token adds its own, for each head. Its taps are the newest first."""
    x = hidden_states.transpose(1, 2)
    heads, taps = dynamic_weights.shape[2:]
    out = _conv(x, static_weight.flip(0), None).unflatten(2, (heads, -1))
    for distance in range(taps):
        out = out + delayed(x, distance).unflatten(2, (heads, -1)) * dynamic_weights[..., distance : distance + 1]
    return out.flatten(2)


def _step_sizes(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    if bias is not None:
        dt = dt + bias
    if softplus:
        dt = functional.softplus(dt)
    return dt


def _as_one_head(x: Tensor) -> Tensor:
    """[batch, dim, tokens] -> [batch, tokens, 1, dim]"""
    return x.transpose(1, 2).unsqueeze(2)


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
    """Mamba's selective scan, as a scan with one head."""
    x = _as_one_head(hidden_states)
    dt = _as_one_head(dt)
    key = _as_one_head(B)
    query = _as_one_head(C)
    dt = _step_sizes(dt, delta_bias, delta_softplus)
    out = _scan(query, key, x * dt, dt, None, A.t().unsqueeze(0))
    if D is not None:
        out = out + x * D
    out = out.squeeze(2).transpose(1, 2)
    if z is not None:
        out = out * functional.silu(z)
    return out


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
    """Mamba 2's chunked scan."""
    dt = _step_sizes(dt, dt_bias, dt_softplus)
    is_within_limit = dt_softplus and tuple(dt_limit) == (0, torch.inf)
    if not is_within_limit:
        dt = dt.clamp(*dt_limit)
    out = _scan(C, B, hidden_states * dt.unsqueeze(3), dt * A, None, None)
    if D is not None:
        out = out + hidden_states * D.unsqueeze(1)
    return out


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    """The gated delta rule."""
    dim = key.shape[3]
    scale = dim**-0.5
    if not use_qk_l2norm_in_kernel:
        return _scan(query * scale, key, value, g, beta, None), None
    # An RMS norm gives sqrt(dim) times the L2-normalized vector, so both get one more factor of `scale`.
    query = functional.rms_norm(query, [dim], eps=1e-6 / dim)
    key = functional.rms_norm(key, [dim], eps=1e-6 / dim)
    return _scan(query * scale**2, key * scale, value, g, beta, None), None


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _causal_conv,
    "dynamic_causal_conv1d_fn": _dynamic_conv,
    "mamba_selective_scan": _mamba,
    "mamba2_chunk_scan": _mamba2,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
}


@contextmanager
def with_recurrence_markers(model: nn.Module) -> Iterator[None]:
    """Makes a model call the replacements on this thread.

    Raises:
        DeploymentError: The model has recurrent layers that use none of these state functions.
    """
    files = {type(module).__module__ for module in model.modules()} & sys.modules.keys()
    found = [(file, name) for file in files for name in _REPLACEMENTS if hasattr(sys.modules[file], name)]
    has_scan_function = any(not name.endswith("causal_conv1d_fn") for _, name in found)
    is_recurrent = any(hasattr(module, "A_log") for module in model.modules())
    if is_recurrent and not has_scan_function:
        # Tracing its loop over the tokens would fail too, but only after minutes and without naming the cause.
        raise DeploymentError("its recurrent layers do not use the state functions of transformers")
    with swapped({(file, name): _REPLACEMENTS[name] for file, name in found}):
        yield
