"""Keeps experts quantized where a checkpoint holds each alone and the model has one weight for all."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from autodeploy.factories.tensor_index import FLOATS, Quantized, Stored
from autodeploy.quantization.quantized_weight import QuantizedWeight

_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


def restack(entries: dict[str, Stored], model: nn.Module) -> None:
    """Quantizers turn the experts of any model into plain MLPs, under names that transformers may not know."""
    for prefix, module in model.named_modules():
        weights = {
            name: x for name, x in module.named_parameters(recurse=False) if name in _PROJECTIONS and x.ndim == 3
        }
        keys = {
            name: [[f"{prefix}.{expert}.{part}.weight" for expert in range(len(x))] for part in _PROJECTIONS[name]]
            for name, x in weights.items()
        }
        every_key = [key for parts in keys.values() for own in parts for key in own]
        is_usable = (key in entries and (entries[key].quantized or entries[key].dtype in FLOATS) for key in every_key)
        if not all(is_usable) or not getattr(module, "is_concatenated", True):
            continue
        parts = {name: [[entries.pop(key) for key in own] for own in keys[name]] for name in weights}
        transposed = getattr(module, "is_transposed", not all(fills(parts[x], weights[x].shape) for x in weights))
        for name, weight in weights.items():
            if fills(parts[name], weight.mT.shape if transposed else weight.shape):
                stack = _stack(parts[name])
                entries[f"{prefix}.{name}"] = stack.transposed() if transposed else stack


def fills(parts: list[list[Stored]], shape: torch.Size) -> bool:
    """Whether [projection][expert] matrices make a stack of this shape, each with an equal share of its outputs."""
    return len(shape) == 3 and all(x.shape == (shape[1] / len(parts), shape[2]) for own in parts for x in own)


def _stack(parts: list[list[Stored]]) -> Stored:
    def read() -> Tensor:
        return torch.stack([torch.cat([x.read() for x in own]) for own in zip(*parts, strict=True)])

    return Stored(read, quantized=stacked(parts), was_quantized=any(x.quantized for own in parts for x in own))


def stacked(parts: list[list[Stored]]) -> Quantized | None:
    """`parts` is [projection][expert]. An expert's projections follow each other along its outputs.

    None unless all have one kind and group their inputs alike, since a stack has one list of groups.
    """
    experts = [[entry.quantized for entry in own if entry.quantized] for own in zip(*parts, strict=True)]
    matrices = [x for own in experts for x in own]
    if len(matrices) < len(parts) * len(experts) or len({x.kind for x in matrices}) > 1:
        return None
    if any(x.is_reordered for x in matrices):
        groups = matrices[0].read().groups
        if not all(x.read().groups.equal(groups) for x in matrices[1:]):
            return None

    def read() -> QuantizedWeight:
        return QuantizedWeight.concat(
            [_as_stack(QuantizedWeight.concat([x.read() for x in own])) for own in experts], dim=0
        )

    return Quantized(matrices[0].kind, read)


def _as_stack(matrix: QuantizedWeight) -> QuantizedWeight:
    zeros = None if matrix.zeros is None else matrix.zeros[None]
    return replace(matrix, codes=matrix.codes[None], scales=matrix.scales[None], zeros=zeros)
