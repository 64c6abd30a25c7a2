"""Keeps experts quantized where a checkpoint stores each alone and the model has one stacked weight for all.

Throughout, `parts` holds the stored matrices as [projection][expert].
"""

from itertools import chain

import torch
from torch import Tensor, nn

from autodeploy.factories.tensor_index import FLOAT_DTYPES, StoredQuantized, StoredTensor
from autodeploy.quantization.quantized_weight import QuantizedWeight

# Each stacked weight, with the projections of one expert that it holds.
_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


def restack_experts(entries: dict[str, StoredTensor], model: nn.Module) -> None:
    """Replaces the entries of single experts with the stacked weights that the model has.

    Quantizers turn the experts of any model into plain MLPs, under names that transformers may not know.
    """
    for prefix, module in model.named_modules():
        if getattr(module, "is_concatenated", True):
            _restack_module(entries, prefix, module)


def _restack_module(entries: dict[str, StoredTensor], prefix: str, module: nn.Module) -> None:
    weights = {}
    keys = {}  # For each weight: [projection][expert].
    for name, weight in module.named_parameters(recurse=False):
        if name in _PROJECTIONS and weight.ndim == 3:
            weights[name] = weight
            keys[name] = [_expert_keys(prefix, projection, len(weight)) for projection in _PROJECTIONS[name]]
    for projections in keys.values():
        if not all(_can_stack(entries.get(key)) for key in chain.from_iterable(projections)):
            return

    parts = {}
    for name, projections in keys.items():
        parts[name] = [[entries.pop(key) for key in projection] for projection in projections]
    fits_untransposed = all(fills_stack(parts[name], weight.shape) for name, weight in weights.items())
    is_transposed = getattr(module, "is_transposed", not fits_untransposed)
    for name, weight in weights.items():
        shape = weight.mT.shape if is_transposed else weight.shape
        if fills_stack(parts[name], shape):
            stack = _stack(parts[name])
            entries[f"{prefix}.{name}"] = stack.transposed() if is_transposed else stack


def _expert_keys(prefix: str, projection: str, num_experts: int) -> list[str]:
    return [f"{prefix}.{expert}.{projection}.weight" for expert in range(num_experts)]


def _can_stack(entry: StoredTensor | None) -> bool:
    return entry is not None and (entry.quantized is not None or entry.dtype in FLOAT_DTYPES)


def fills_stack(parts: list[list[StoredTensor]], shape: torch.Size) -> bool:
    """Returns whether the matrices make a stack of this shape, each with an equal share of an expert's outputs."""
    if len(shape) != 3:
        return False
    _, outputs, inputs = shape
    return all(entry.shape == (outputs / len(parts), inputs) for entry in chain.from_iterable(parts))


def _stack(parts: list[list[StoredTensor]]) -> StoredTensor:
    def read() -> Tensor:
        experts = []
        for projections in zip(*parts, strict=True):
            experts.append(torch.cat([entry.read() for entry in projections]))
        return torch.stack(experts)

    was_quantized = any(entry.quantized for entry in chain.from_iterable(parts))
    return StoredTensor(read, quantized=stack_quantized(parts), was_quantized=was_quantized)


def stack_quantized(parts: list[list[StoredTensor]]) -> StoredQuantized | None:
    """Stacks quantized experts without dequantizing them. An expert's projections are concatenated along its outputs.

    Returns:
        None unless all matrices have one quantization type and group their inputs alike, since a stack has one list
        of groups.
    """
    experts = []
    for projections in zip(*parts, strict=True):
        experts.append([entry.quantized for entry in projections if entry.quantized])
    matrices = list(chain.from_iterable(experts))
    are_all_quantized = len(matrices) == len(parts) * len(experts)
    if not are_all_quantized or len({matrix.kind for matrix in matrices}) > 1:
        return None
    if any(matrix.is_reordered for matrix in matrices):
        groups = matrices[0].read().groups
        if not all(matrix.read().groups.equal(groups) for matrix in matrices[1:]):
            return None

    def read() -> QuantizedWeight:
        stacks = []
        for projections in experts:
            expert = QuantizedWeight.concat([matrix.read() for matrix in projections])
            stacks.append(expert.map_rows(lambda x: x[None]))
        return QuantizedWeight.concat(stacks, dim=0)

    return StoredQuantized(matrices[0].kind, read)
