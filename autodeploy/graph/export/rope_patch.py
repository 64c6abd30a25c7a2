"""Makes LongRoPE and dynamic RoPE traceable, whose frequencies depend on the length of a sequence.

Their modules are run at a few lengths before the trace. What they compute there becomes the operands of a marker.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autodeploy.core.long_context_rope import LongContextRope
from autodeploy.graph.export.markers import marker

_LONGEST = 2**22

_sinusoids = marker(
    "sinusoids(Tensor frequencies, Tensor scales, Tensor is_sine, Tensor positions, int? original_length,"
    " Tensor? long_frequencies, Tensor? long_scales, float? factor, Tensor? exponents)",
    lambda frequencies, scales, is_sine, positions, *_: (*positions.shape, frequencies.shape[0]),
)


@dataclass(frozen=True)
class Rotary:
    """A module that computes LongRoPE or dynamic RoPE, for one kind of layer if it serves several."""

    module: Any
    layer_type: str | None
    rope: LongContextRope
    factor: float | None  # Of dynamic RoPE.


class _Waves(NamedTuple):
    """The columns of a rotary module's result at one length."""

    frequencies: Tensor
    scales: Tensor


class _AngleWatcher(TorchFunctionMode):
    """Notes the angles whose cosine is taken."""

    angles: Tensor

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.cos, Tensor.cos):
            self.angles = args[0]
        return function(*args, **kwargs or {})


def find_rotaries(model: nn.Module) -> list[Rotary]:
    """Returns the model's LongRoPE and dynamic RoPE."""
    rotaries = []
    for module in cast(Iterator[Any], model.modules()):
        types = getattr(module, "rope_type", None)
        for layer_type, rope_type in (types if isinstance(types, dict) else {None: types}).items():
            if rope_type not in ("longrope", "dynamic") or not any(
                name.endswith("inv_freq") for name in module._buffers
            ):
                continue
            parameters = module.config.rope_parameters
            if layer_type:
                parameters = parameters[layer_type]
            if rope_type == "dynamic":
                rope = LongContextRope(module.original_max_seq_len, is_dynamic=True)
                rotaries.append(Rotary(module, layer_type, rope, float(parameters.get("factor") or 1)))
            else:
                rope = LongContextRope(parameters["original_max_position_embeddings"], is_dynamic=False)
                rotaries.append(Rotary(module, layer_type, rope, None))
    return rotaries


@contextmanager
def with_rope_markers(model: nn.Module, keeps_short: bool) -> Iterator[list[int]]:
    """Makes the model's LongRoPE and dynamic RoPE call the marker. What that cannot stand for stays short.

    Yields:
        For each RoPE that keeps its short frequencies, the length up to which those are right.
    """
    rotaries = find_rotaries(model)
    operands = []
    if not keeps_short and len({rotary.rope for rotary in rotaries}) == 1:
        operands = [_measure(rotary) for rotary in rotaries]
    with ExitStack() as undo:
        if operands and all(operands):
            for rotary, own in zip(rotaries, operands, strict=True):
                forward = partial(_forward, rotary.module.forward, rotary.layer_type, own)
                undo.enter_context(_attribute(rotary.module, "forward", forward))
            yield []
            return
        for rotary in rotaries:
            types = rotary.module.rope_type | {rotary.layer_type: "default"} if rotary.layer_type else "default"
            undo.enter_context(_attribute(rotary.module, "rope_type", types))
        yield [rotary.rope.original_length for rotary in rotaries]


@contextmanager
def _attribute(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """Gives a module an attribute for a while. Unlike `setattr` alone, it leaves no copy of a method behind."""
    own = vars(module)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def _forward(
    original: Callable[..., Any],
    own_layer_type: str | None,
    operands: Any,
    x: Tensor,
    position_ids: Tensor,
    layer_type: str | None = None,
) -> Any:
    """Stands for the `forward` of a rotary module."""
    if layer_type != own_layer_type:
        return original(x, position_ids, layer_type)
    short, kinds, long = operands
    return tuple(_sinusoids(*short, is_sine, position_ids, *long) for is_sine in kinds)


def _measure(rotary: Rotary) -> tuple[_Waves, list[Tensor], list[Any]] | None:
    """Returns the marker's operands in three groups, or None if the module does what the marker cannot stand for."""
    original_length = rotary.rope.original_length
    if rotary.factor is not None and rotary.factor <= 1:  # The model ends at its original length anyway.
        return None
    lengths = (2, original_length, original_length + 1, 3 * original_length, max(_LONGEST, 4 * original_length))
    try:
        found = [_waves_at(rotary, length) for length in lengths]
    except (AttributeError, TypeError, ValueError, IndexError, RuntimeError):  # It is not called as the usual ones are.
        return None
    short = found[0]
    long = found[-1]
    expected = [short, short, long, long, long]
    exponents = None
    if rotary.factor:
        stretches = [1 + rotary.factor * max(0, length / original_length - 1) for length in lengths]
        ratios = long.frequencies.double() / short.frequencies
        exponents = (ratios.log() / torch.tensor(stretches[-1], dtype=torch.double).log()).float()
        expected = [_Waves(short.frequencies * stretch**exponents, short.scales) for stretch in stretches]
        long = short
    if not all(_agree(*pair, tolerance=2e-6) for pair in zip(found, expected, strict=True)):
        return None
    kinds = [torch.full(short.scales.shape, is_sine) for is_sine in (0, 1)]
    if exponents is None and _agree(short, long, tolerance=0):
        return short, kinds, [None] * 5
    return short, kinds, [original_length, *long, rotary.factor, exponents]


def _waves_at(rotary: Rotary, length: int) -> _Waves:
    """Runs a copy of the module, since dynamic RoPE remembers the longest sequence.

    Raises:
        ValueError: Its result is not the cosines and the sines of multiples of the positions.
    """
    positions = torch.tensor([[0, 1, length // 3, length - 1]])
    options = {"layer_type": rotary.layer_type} if rotary.layer_type else {}
    with _AngleWatcher() as watcher:
        cos, sin = copy.deepcopy(rotary.module)(torch.zeros(1), positions, **options)
    waves = _Waves(watcher.angles[0, 1].clone(), cos[0, 0].clone())
    angles = positions.unsqueeze(2) * waves.frequencies
    for found, expected in ((cos, angles.cos()), (sin, angles.sin())):
        if found.shape != expected.shape or not torch.allclose(found, expected * waves.scales, rtol=0, atol=1e-6):
            raise ValueError("These are no sinusoids.")
    return waves


def _agree(first: _Waves, second: _Waves, tolerance: float) -> bool:
    return all(torch.allclose(*pair, rtol=tolerance, atol=0) for pair in zip(first, second, strict=True))
