"""Reads quantized experts that a checkpoint stores stacked, as one tensor for each projection.

The scales lie beside such a tensor, under its name with a suffix. Each expert is read as a layer of its own, so the
formats need no code for stacks.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from math import prod

import torch
from torch import Tensor, nn

from autodeploy.factories.formats.layer import QuantFormat, QuantizedLayer
from autodeploy.factories.formats.stacks import stack_quantized
from autodeploy.factories.tensor_index import StoredTensor

# Each suffix, with the name that such a tensor has in a layer. Those for activations have none, and are dropped.
_SUFFIXES = {
    "": "weight",
    "_blocks": "weight",
    "_scales": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
    "_input_scale": None,
    "_activation_scale": None,
}
_KEY = re.compile(rf"(?P<stack>.*\.(gate_up|gate|up|down)_proj)(?P<suffix>{'|'.join(_SUFFIXES)})")


def take_stacks(
    stored: dict[str, StoredTensor],
    quant_format: QuantFormat,
    folder: str,
    model: nn.Module,
    rename: Callable[[str], str],
) -> dict[str, StoredTensor]:
    """Removes the tensors of quantized stacks from `stored`, and returns the stacks under the model's names.

    Args:
        stored: The checkpoint's tensors, by key.
        quant_format: The format of the quantized layers.
        folder: The checkpoint's folder, for error messages.
        model: The module that the weights are for.
        rename: Gives the model's name for a key.

    Raises:
        CheckpointError: A stack does not match the format or the model.
    """
    suffixes = defaultdict(list)
    for match in filter(None, map(_KEY.fullmatch, stored)):
        suffixes[match["stack"]].append(match["suffix"])
    parameters = dict(model.named_parameters())
    stacks = {}
    for key, found in suffixes.items():
        name = rename(key)
        has_scales = any(str(_SUFFIXES[suffix]).startswith("weight_scale") for suffix in found)
        if not has_scales or name not in parameters or parameters[name].ndim != 3:
            continue
        taken = {_SUFFIXES[suffix]: stored.pop(key + suffix) for suffix in found}
        tensors = {role: entry for role, entry in taken.items() if role}
        is_transposed = _is_transposed(model.get_submodule(name.rpartition(".")[0]))
        stack = _Stack(f"{key}.", folder, tensors, parameters[name].shape, is_transposed)
        stacks[name] = stack.entry(quant_format)
    return stacks


def _is_transposed(experts: nn.Module) -> bool:
    """Returns whether a module's stacks are [experts, inputs, outputs]."""
    if hasattr(experts, "is_transposed"):
        return bool(experts.is_transposed)
    shapes = {name: weight.shape for name, weight in experts.named_parameters(recurse=False)}
    if "gate_up_proj" not in shapes or "down_proj" not in shapes:
        return False
    return shapes["gate_up_proj"][1] != 2 * shapes["down_proj"][2]


class _Stack:
    """The stored tensors for one stacked weight of the model, which has the given shape."""

    def __init__(
        self, prefix: str, folder: str, tensors: dict[str, StoredTensor], shape: torch.Size, is_transposed: bool
    ) -> None:
        self._prefix = prefix
        self._folder = folder
        self._tensors = tensors
        self._shape = shape
        self._is_transposed = is_transposed
        self._whole = QuantizedLayer(prefix, folder, tensors)
        self._has_inputs_first = self._find_order()

    def _find_order(self) -> bool:
        """Returns whether the inputs are the first axis of an expert's stored matrices."""
        stored_shape = self._whole.shape("weight")
        if len(stored_shape) == 4:  # [experts, outputs, groups, bytes]
            return False
        is_like_module = stored_shape[1:] == self._shape[1:] or stored_shape[1:] != self._shape[:0:-1]
        is_packed = self._whole.dtype("weight") != torch.float8_e4m3fn
        return self._is_transposed == (is_like_module or is_packed)

    def entry(self, quant_format: QuantFormat) -> StoredTensor:
        num_experts = self._shape[0]
        for entry in self._tensors.values():
            shape = list(entry.shape or ())
            if prod(shape) > 1 and shape[0] != num_experts:
                raise self._whole.shape_error()
        experts = []
        for expert in range(num_experts):
            tensors = {name: self._of_expert(entry, expert) for name, entry in self._tensors.items()}
            layer = QuantizedLayer(self._prefix, self._folder, tensors)
            experts.append(quant_format.weight(layer))
            layer.check_all_used()
        quantized = stack_quantized([experts])
        assert quantized
        stack = StoredTensor.from_quantized(quantized, num_experts, *experts[0].shape or ())
        return stack.transposed() if self._is_transposed else stack

    def _of_expert(self, entry: StoredTensor, expert: int) -> StoredTensor:
        """Returns one expert's share of a tensor, with a matrix as [outputs, inputs]. All share a single number."""
        if not entry.shape or prod(entry.shape) == 1:
            return entry

        def as_matrix(share: Tensor) -> Tensor:
            if share.ndim == 3:
                return share.flatten(1)
            return share.T if share.ndim == 2 and self._has_inputs_first else share

        def read() -> Tensor:
            share = entry.read_part((0, expert, expert + 1))[0] if entry.read_part else entry.read()[expert]
            return as_matrix(share)

        return StoredTensor(read, as_matrix(torch.empty(entry.shape[1:], device="meta")).shape, entry.dtype)
