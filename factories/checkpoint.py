"""Reads a checkpoint's tensors one at a time, under the names that the model uses."""

import copy
import logging
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor, nn

from autodeploy.errors import CheckpointError
from autodeploy.factories.base import Part, narrowed
from autodeploy.factories.hub import damaged

logger = logging.getLogger(__name__)

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OLD_BUFFERS = r"inv_freq$|position_ids$|\.(attn|attention)\.(masked_)?bias$"  # Earlier releases saved these.


@dataclass
class _Stored:
    read: Callable[[], Tensor]
    shape: torch.Size | None = None  # Unknown for a tensor that is made from others.
    dtype: torch.dtype | None = None
    read_part: Callable[[Part], Tensor] | None = None


def _read_safetensor(path: Path, key: str, part: Part | None = None) -> Tensor:
    # Opened anew each time: pages of a file that stayed mapped would count as this process's memory.
    with safe_open(path, "pt") as file:
        if part is None:
            return file.get_tensor(key)
        dim, start, stop = part
        return file.get_slice(key)[(*[slice(None)] * dim, slice(start, stop))]


def _list_file(path: Path) -> dict[str, _Stored]:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                readers = {key: partial(_read_safetensor, path, key) for key in slices}
                return {
                    key: _Stored(readers[key], torch.Size(s.get_shape()), _FLOATS.get(s.get_dtype()), readers[key])
                    for key, s in slices.items()
                }
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
        return {key: _Stored(tensor.detach, tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
    except Exception as error:  # The unpickler raises many types.
        raise damaged(path, error) from None


class Checkpoint:
    """Checks at once that every weight of the model is there and has its shape. Reads none until it is asked."""

    def __init__(self, files: list[Path], model: Any, warn_of_unused: bool) -> None:
        stored = {key: entry for path in files for key, entry in _list_file(path).items()}
        sizes: Counter[torch.dtype] = Counter()
        for entry in stored.values():
            if entry.shape is not None and entry.dtype in _FLOATS.values():
                sizes[entry.dtype] += entry.shape.numel()  # type: ignore[index]
        self.dtype = max(sizes, key=sizes.__getitem__, default=torch.float32)
        self._folder, self._expected = str(files[0].parent), model.state_dict(keep_vars=True)
        self._entries = _renamed(stored, model)
        self._follow_ties(model)
        self._check_complete()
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
                if entry.shape is not None and tensor.is_floating_point() and entry.dtype not in _FLOATS.values():
                    raise CheckpointError(f"{name} in {self._folder!r} is quantized, which is not supported.")
            elif isinstance(tensor, nn.Parameter):
                missing.append(name)
            else:  # A buffer keeps the value that the model gave it.
                self._entries[name] = _Stored(tensor.detach)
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


def _renamed(stored: dict[str, _Stored], model: Any) -> dict[str, _Stored]:
    """Applies transformers' own mapping from the keys of checkpoints to the keys of models."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    mapping, expected = get_model_conversion_mapping(model), model.state_dict()
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    entries = {}
    sources: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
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
        for target in converter.target_patterns:
            name = first.replace(converter.target_patterns[0], target)
            read_part = partial(convert_part, converter, first, name) if is_stack else None
            entries[name] = _Stored(partial(convert, converter, first, name), read_part=read_part)
    return entries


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
        count, generator = like.numel(), torch.Generator().manual_seed(seeds[id(like)])
        bound = like.shape[-1] ** -0.5 if like.ndim > 1 else 0.1
        stretch = torch.empty(min(count, 262_139)).uniform_(-bound, bound, generator=generator)
        stretch += like.ndim <= 1 and name.endswith("weight")
        return stretch.to(dtype).repeat(-(-count // max(1, len(stretch))))[:count].view(like.shape)

    return read
