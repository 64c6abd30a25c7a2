"""Applies transformers' own mapping from the keys of a checkpoint to the names in a model's state dict.

Most tensors are only renamed. Others are converted, as when each expert is stored alone and the model stacks them.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autodeploy.errors import CheckpointError
from autodeploy.factories.base import Part, narrowed
from autodeploy.factories.formats.stacks import fills_stack, stack_quantized
from autodeploy.factories.tensor_index import CODE_DTYPES, StoredTensor


def map_keys(stored: dict[str, StoredTensor], model: Any) -> dict[str, StoredTensor]:
    """Returns a checkpoint's tensors under the model's names. A conversion runs only when its result is read.

    Raises:
        CheckpointError: A tensor that must be converted is quantized in an unknown way.
    """
    from transformers import core_model_loading as loading

    mapping = _conversions(model)
    expected = model.state_dict()
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]

    entries = {}
    # The keys that each conversion reads: by the name of its first result, and then by the pattern that they match.
    to_convert: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            entries[key] = stored[key]
        elif pattern is None or name not in expected:
            entries[name] = stored[key]
        else:
            to_convert[name][pattern].append(key)

    for first_name, keys_by_pattern in to_convert.items():
        first_pattern = next(iter(keys_by_pattern))
        converter = next(entry for entry in converters if first_pattern in entry.source_patterns)
        conversion = _Conversion(model, converter, first_name, keys_by_pattern, stored)
        entries |= conversion.results(expected[first_name].shape)
    return entries


def key_renamer(model: Any, expected: Mapping[str, Any]) -> Callable[[str], str]:
    """Returns a function that renames a key as transformers does for this model, without any conversion of tensors.

    Args:
        model: A transformers module.
        expected: Has the names of its state dict as keys. They decide whether the base model's prefix is added or cut.
    """
    from transformers import core_model_loading as loading

    renamings = [entry for entry in _conversions(model) if isinstance(entry, loading.WeightRenaming)]
    state_dict = dict(expected)

    def rename(key: str) -> str:
        name, _ = loading.rename_source_key(key, renamings, [], model.base_model_prefix, state_dict)
        return name

    return rename


def _conversions(model: Any) -> list[Any]:
    """Returns the model's renamings and converters. Those of an MTP layer come from its main model, and are noted."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)


@dataclass
class _Conversion:
    """One of transformers' converters, with the stored tensors that it reads."""

    model: Any
    converter: Any
    first_name: str  # The name of its first result.
    keys_by_pattern: dict[str, list[str]]
    stored: dict[str, StoredTensor]

    def results(self, shape: torch.Size) -> dict[str, StoredTensor]:
        """Returns an entry for each tensor that the conversion makes. `shape` is that of the first."""
        self._check_sources()
        converter = self.converter
        parts = []  # [projection][expert]
        for pattern in converter.source_patterns:
            if pattern in self.keys_by_pattern:
                parts.append([self.stored[key] for key in self.keys_by_pattern[pattern]])
        was_quantized = any(entry.quantized for projection in parts for entry in projection)

        is_stack = _only_stacks(converter) and all(len(keys) == shape[0] for keys in self.keys_by_pattern.values())
        joins_outputs = is_stack and all(operation.dim == 1 for operation in converter.operations[1:])
        quantized = None
        if joins_outputs and fills_stack(parts, shape):
            quantized = stack_quantized(parts)

        entries = {}
        for pattern in converter.target_patterns:
            name = self.first_name.replace(converter.target_patterns[0], pattern)
            entries[name] = StoredTensor(partial(self._read, name), quantized=quantized, was_quantized=was_quantized)
            if is_stack:
                entries[name].read_part = partial(self._read_part_of_stack, name)
        return entries

    def _check_sources(self) -> None:
        for keys in self.keys_by_pattern.values():
            for key in keys:
                if _lacks_scales(self.stored[key]):
                    raise CheckpointError(f"{key} is quantized in a way that is not supported.")

    def _read(self, name: str, experts: slice = slice(None)) -> Tensor:
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.keys_by_pattern.items():
            for key in keys[experts]:
                converter.add_tensor(self.first_name, key, pattern, self.stored[key].read)
        result = converter.convert(self.first_name, model=self.model, config=self.model.config)[name]
        return result[0] if isinstance(result, list) else result

    def _read_part_of_stack(self, name: str, part: Part) -> Tensor:
        axis, start, stop = part
        if axis == 0:  # Only these experts need to be read.
            return self._read(name, slice(start, stop))
        return narrowed(self._read(name), part)


def _lacks_scales(entry: StoredTensor) -> bool:
    return entry.dtype in (None, *CODE_DTYPES) and not entry.quantized


def _only_stacks(converter: Any) -> bool:
    """Returns whether each entry of the result's first axis is made from stored tensors of its own, as an expert is."""
    from transformers.core_model_loading import Concatenate, MergeModulelist

    first, *rest = converter.operations
    if type(first) is not MergeModulelist or first.dim != 0:
        return False
    return all(type(operation) is Concatenate and operation.dim > 0 for operation in rest)
