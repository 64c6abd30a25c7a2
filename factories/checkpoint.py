"""Reads a checkpoint's tensors one at a time, under the names that the model uses."""

import copy
import logging
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.errors import CheckpointError
from autodeploy.factories.base import Part, narrowed
from autodeploy.factories.formats import MARKS, Format, with_quantized_weights
from autodeploy.factories.formats.stacks import fills, restack, stacked
from autodeploy.factories.tensor_index import FLOATS, Stored, list_file
from autodeploy.quantization.quantized_weight import QuantizedWeight

logger = logging.getLogger(__name__)

_OLD_BUFFERS = r"inv_freq$|position_ids$|\.(attn|attention)\.(masked_)?bias$"  # Earlier releases saved these.


class Checkpoint:
    """Checks at once that every weight of the model is there and has its shape. Reads none until it is asked."""

    def __init__(self, files: list[Path], model: Any, warn_of_unused: bool, layout: Format | None = None) -> None:
        """`layout` is that of the quantized weights, if there are any."""
        self._folder = str(files[0].parent)
        self._expected = model.state_dict(keep_vars=True)
        stored = {key: entry for path in files for key, entry in list_file(path).items()}
        stored = with_quantized_weights(stored, layout, self._folder, self._expected) if layout else stored
        sizes: Counter[torch.dtype] = Counter()
        for entry in stored.values():
            if entry.shape is not None and entry.dtype in FLOATS:
                sizes[entry.dtype] += entry.shape.numel()  # type: ignore[index]
        self.dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)
        self._entries = _renamed(stored, model)
        if layout:
            restack(self._entries, model)
            self._fit_quantized(model)
        self._follow_ties(model)
        self._check_complete()
        entries = {name: self._entries[name] for name in self._expected}
        self._quantized = {name: entry.quantized for name, entry in entries.items() if entry.quantized}
        self.places = {name: entry.place for name, entry in entries.items() if entry.place}
        self.kinds = {name: quantized.kind for name, quantized in self._quantized.items()}
        # These are made from quantized tensors, in a way that only floats can follow.
        self.widened = [name for name, entry in entries.items() if entry.was_quantized and not entry.quantized]
        ignored = "|".join([_OLD_BUFFERS, *(model._keys_to_ignore_on_load_unexpected or ())])
        unused = [key for key in self._entries if key not in self._expected and not re.search(ignored, key)]
        if unused and warn_of_unused:
            logger.warning("The model does not use %d of the checkpoint's tensors, such as %r.", len(unused), unused[0])

    def read(self, name: str, part: Part | None = None) -> Tensor:
        entry = self._entries[name]
        if part and entry.read_part:
            tensor = entry.read_part(part)
            if tensor.shape == narrowed(self._expected[name], part).shape:  # Else the whole shows what is wrong.
                return tensor
        tensor = entry.read()
        self._check_shape(name, tensor.shape)
        return narrowed(tensor, part)

    def read_coded(self, name: str) -> QuantizedWeight:
        return self._quantized[name].read()

    def _fit_quantized(self, model: nn.Module) -> None:
        """GPTQ and AWQ replace a module by their own, which has one layout and may have a bias that it lacks."""
        from transformers.pytorch_utils import Conv1D

        for name, entry in list(self._entries.items()):
            owner, _, attribute = name.rpartition(".")
            weight = self._entries.get(f"{owner}.weight")
            if attribute == "bias" and name not in self._expected and not (weight and not weight.quantized):
                if not entry.read().any():
                    del self._entries[name]
                elif f"{owner}.weight" in self._expected:
                    raise CheckpointError(f"{name} in {self._folder!r} is not zero, but the model has no such bias.")
            elif name in self._expected and entry.quantized and entry.quantized.is_of_product:
                module = model.get_submodule(owner)
                if isinstance(module, Conv1D):
                    self._entries[name] = entry.transposed()
                elif not isinstance(module, nn.Linear):
                    raise CheckpointError(
                        f"{name} in {self._folder!r} is quantized, which is not supported for {type(module).__name__}."
                    )

    def _follow_ties(self, model: nn.Module) -> None:
        """A tied weight may be stored under either name. If both are stored and differ, the tie is undone."""
        groups = defaultdict(list)
        for name, tensor in self._expected.items():
            groups[id(tensor)].append(name)
        for names in groups.values():
            first = next((self._entries[name] for name in names if name in self._entries), None)
            for name in names if first else ():
                assert first is not None
                entry = self._entries.setdefault(name, first)
                if entry is not first and not entry.read().equal(first.read()):
                    owner, _, attribute = name.rpartition(".")
                    setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(self._expected[name])))

    def _check_complete(self) -> None:
        missing = []
        for name, tensor in self._expected.items():
            if name in self._entries:
                entry = self._entries[name]
                self._check_shape(name, entry.shape)
                is_plain = entry.shape is not None and not entry.was_quantized
                if is_plain and tensor.is_floating_point() and entry.dtype not in FLOATS:
                    raise CheckpointError(f"{name} in {self._folder!r} is quantized in a way that is not supported.")
            elif isinstance(tensor, nn.Parameter):
                missing.append(name)
            else:  # A buffer keeps the value that the model gave it.
                self._entries[name] = Stored(tensor.detach)
        unused = (key for key in self._entries if key not in self._expected)
        marked = next((key for key in unused if key.rpartition(".")[2] in MARKS), None)
        if missing and marked:
            raise CheckpointError(f"{self._folder!r} holds {marked}, but its config.json has no quantization_config.")
        if missing:
            raise CheckpointError(
                f"The checkpoint in {self._folder!r} lacks {len(missing)} of the weights that its config needs:"
                f" {', '.join(missing[:3])}{', ...' if missing[3:] else ''}. Check config.json (an output head"
                " is shared only with tie_word_embeddings) and model_kwargs."
            )

    def _check_shape(self, name: str, shape: torch.Size | None) -> None:
        if shape is not None and shape != self._expected[name].shape:
            raise CheckpointError(
                f"{name} has the shape {list(shape)} in {self._folder!r}, but the config needs"
                f" {list(self._expected[name].shape)}. Check config.json and model_kwargs."
            )


def _renamed(stored: dict[str, Stored], model: Any) -> dict[str, Stored]:
    """Applies transformers' own mapping from the keys of checkpoints to the keys of models."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    mapping = get_model_conversion_mapping(model)
    expected = model.state_dict()
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    entries = {}
    sources: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name = key
            pattern = None
        if pattern is None or name not in expected:
            entries[name] = stored[key]
        else:
            sources[name][pattern].append(key)

    def convert(converter: Any, first: str, wanted: str, experts: slice = slice(None)) -> Tensor:
        converter = copy.deepcopy(converter)
        for pattern, keys in sources[first].items():
            for key in keys[experts]:
                converter.add_tensor(first, key, pattern, stored[key].read)
        result = converter.convert(first, model=model, config=model.config)[wanted]
        return result[0] if isinstance(result, list) else result

    def convert_part(converter: Any, first: str, wanted: str, part: Part) -> Tensor:
        if part[0] == 0:
            return convert(converter, first, wanted, slice(*part[1:]))
        return narrowed(convert(converter, first, wanted), part)

    for first, by_pattern in sources.items():
        converter = next(entry for entry in converters if next(iter(by_pattern)) in entry.source_patterns)
        is_stack = _only_stacks(converter) and all(len(keys) == len(expected[first]) for keys in by_pattern.values())
        parts = [[stored[key] for key in by_pattern[x]] for x in converter.source_patterns if x in by_pattern]
        if odd := [key for keys in by_pattern.values() for key in keys if _lacks_scales(stored[key])]:
            raise CheckpointError(f"{odd[0]} is quantized in a way that is not supported.")
        was_quantized = any(entry.quantized for own in parts for entry in own)
        joins_outputs = is_stack and all(operation.dim == 1 for operation in converter.operations[1:])
        quantized = stacked(parts) if joins_outputs and fills(parts, expected[first].shape) else None
        for target in converter.target_patterns:
            name = first.replace(converter.target_patterns[0], target)
            read_part = partial(convert_part, converter, first, name) if is_stack else None
            entries[name] = Stored(
                partial(convert, converter, first, name), None, None, read_part, quantized, was_quantized
            )
    return entries


def _lacks_scales(entry: Stored) -> bool:
    return entry.dtype in (None, torch.int8, torch.float8_e4m3fn) and not entry.quantized


def _only_stacks(converter: Any) -> bool:
    """Whether each entry of the result's first axis is made from stored tensors of its own, as an expert is."""
    from transformers.core_model_loading import Concatenate, MergeModulelist

    stack, *rest = converter.operations
    return type(stack) is MergeModulelist and stack.dim == 0 and all(type(x) is Concatenate and x.dim > 0 for x in rest)


def random_weights(model: nn.Module, dtype: torch.dtype) -> Callable[[str], Tensor]:
    """Stands in for a checkpoint. A weight is the same each time it is read, and keeps activations near unit size."""
    expected = model.state_dict(keep_vars=True)
    seeds = {id(tensor): zlib.crc32(name.encode()) for name, tensor in expected.items()}

    def read(name: str) -> Tensor:
        like = expected[name]
        if not isinstance(like, nn.Parameter):
            return like
        # Drawing billions of numbers would take minutes, so a big weight repeats a stretch of prime length.
        count = like.numel()
        generator = torch.Generator().manual_seed(seeds[id(like)])
        bound = like.shape[-1] ** -0.5 if like.ndim > 1 else 0.1
        stretch = torch.empty(min(count, 262_139)).uniform_(-bound, bound, generator=generator)
        stretch += like.ndim <= 1 and name.endswith("weight")
        return stretch.to(dtype).repeat(-(-count // max(1, len(stretch))))[:count].view(like.shape)

    return read
