"""Rearranges stored tensors without reading them. Quantized ones stay quantized where that is possible."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from autodeploy.factories.tensor_index import StoredTensor
from autodeploy.quantization.quantized_weight import QuantizedWeight


def selected(entry: StoredTensor, dim: int, index: torch.Tensor) -> StoredTensor:
    """Picks entries of one axis, as `torch.index_select` does."""
    shape = _resized(entry, dim, len(index))
    quantized = entry.quantized
    if quantized:
        result = replace(quantized, read=lambda: _with_groups_in_order(quantized.read().select(dim, index)))
        return StoredTensor.from_quantized(result, *shape)
    return replace(
        entry, read=lambda: entry.read().index_select(dim, index), shape=shape, read_part=None, location=None
    )


def _with_groups_in_order(weight: QuantizedWeight) -> QuantizedWeight:
    """Numbers the groups as the inputs come, so that a kernel need not reorder those."""
    old_numbers, groups = weight.groups.unique_consecutive(return_inverse=True)
    if groups.equal(weight.groups):
        return weight
    fields: dict[str, Any] = {name: x.index_select(-1, old_numbers) for name, x in weight.group_fields.items()}
    return replace(weight, groups=groups, **fields)


def interleaved(entry: StoredTensor, dim: int) -> StoredTensor:
    """Takes turns between the first and the second half of one axis."""
    assert entry.shape
    halves = torch.arange(entry.shape[dim]).view(2, -1)
    return selected(entry, dim, halves.T.flatten())


def concatenated(entries: Sequence[StoredTensor], dim: int) -> StoredTensor:
    """Joins tensors of one shape along any axis but that of the inputs. Unless they are of one kind, it has floats."""
    first = entries[0]
    assert first.shape
    shape = _resized(first, dim, first.shape[dim] * len(entries))
    parts = [entry.quantized for entry in entries if entry.quantized]
    if len(parts) == len(entries) and len({part.kind for part in parts}) == 1:
        result = replace(parts[0], read=lambda: QuantizedWeight.concat([part.read() for part in parts], dim))
        return StoredTensor.from_quantized(result, *shape)
    return StoredTensor(
        lambda: torch.cat([entry.read() for entry in entries], dim),
        shape,
        first.dtype,
        was_quantized=any(entry.was_quantized for entry in entries),
    )


def _resized(entry: StoredTensor, dim: int, size: int) -> torch.Size:
    sizes = list(entry.shape or ())
    sizes[dim] = size
    return torch.Size(sizes)
