"""Checks a trainer's tensors, and copies them to the host in the form in which they are served."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from autodeploy.errors import CheckpointError, OptionError, describe, suggestion
from autodeploy.factories.key_mapping import map_keys
from autodeploy.factories.tensor_index import FLOAT_DTYPES, StoredTensor
from autodeploy.loader.weight_catalog import Weight, WeightCatalog
from autodeploy.quantization.quantize import GROUP_SIZE, quantized
from autodeploy.quantization.quantized_weight import Kind, QuantizedWeight, as_weight
from autodeploy.utils.dtypes import dtype_name
from autodeploy.utils.tensors import empty_bytes

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


@torch.no_grad()
def stage_update(catalog: WeightCatalog, named_tensors: NamedTensors) -> dict[str, Weight]:
    """Returns the new weights of the program, which share no memory with the caller's tensors.

    Each tensor is copied before the next is asked for, so a generator may reuse its buffer.

    Raises:
        OptionError: A name, shape, type or value is wrong, or the weight cannot be updated.
    """
    update = _Update(catalog)
    under_other_keys = {}
    is_empty = True
    for name, tensor in _pairs(named_tensors):
        is_empty = False
        if _is_as_in_module(catalog, name, tensor):
            update.add(name, tensor)
        else:
            under_other_keys[name] = tensor.to("cpu", copy=True)
    if is_empty:
        raise OptionError("The update has no tensors. If it is a generator, it may have been used up.")
    for name, tensor in _under_module_names(catalog, under_other_keys):
        update.add(name, tensor)
    return update.finish()


def encoder_weights(catalog: WeightCatalog, kept: Mapping[str, Weight], new: Mapping[str, Weight]) -> dict[str, Tensor]:
    """Returns all weights of the vision encoder after an update, or none if that leaves them as they are.

    A trainer often sends a frozen encoder along, and loading one takes seconds.

    Args:
        catalog: The model.
        kept: The weights of earlier updates that have changed the encoder.
        new: The weights of this update.

    Raises:
        CheckpointError: A weight is in neither, and the checkpoint has changed.
    """

    def current(name: str) -> Tensor:
        return as_weight(kept[name] if name in kept else catalog.read([name])[name])

    first_names = {name: catalog.names[name] for name in catalog.encoder_names}
    given = {name: as_weight(new[name]) for name in first_names.values() if name in new}
    with suppress(CheckpointError):
        if all(tensor.equal(current(name).to(tensor.dtype)) for name, tensor in given.items()):
            return {}
    return {name: given[first] if first in given else current(first) for name, first in first_names.items()}


def _pairs(named_tensors: Any) -> Iterator[tuple[str, Tensor]]:
    expected = "update_weights takes a state dict, or pairs of a name and a tensor"
    if isinstance(named_tensors, Mapping):
        named_tensors = named_tensors.items()
    if isinstance(named_tensors, str | bytes | Tensor) or not isinstance(named_tensors, Iterable):
        raise OptionError(f"{expected}, not a {type(named_tensors).__name__}.")
    for pair in named_tensors:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise OptionError(f"{expected}. It got a {type(pair).__name__} in place of such a pair.")
        name, tensor = pair
        if not isinstance(tensor, Tensor):
            raise OptionError(f"{name!r:.200} must be a torch.Tensor, not a {type(tensor).__name__}.")
        if hasattr(tensor, "full_tensor"):
            raise OptionError(f"{name!r:.200} is a DTensor. Pass its full_tensor().")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise OptionError(f"{name!r:.200} must be a dense tensor with values, and not a sparse or a meta one.")
        yield name, tensor.detach()


def _is_as_in_module(catalog: WeightCatalog, name: str, tensor: Tensor) -> bool:
    """Whether a tensor needs no conversion. Some checkpoints hold a weight under the module's name, but transposed."""
    if name not in catalog.names:
        return False
    placeholder = catalog.placeholders.get(catalog.names[name])
    return placeholder is None or placeholder.shape == tensor.shape


def _under_module_names(catalog: WeightCatalog, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields tensors that have a checkpoint's keys as transformers would load them: renamed, or experts stacked."""
    entries = {key: StoredTensor(tensor.detach, tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
    if entries and catalog.source.factory.can_build_model and hasattr(catalog.module, "base_model_prefix"):
        try:
            entries = map_keys(entries, catalog.module)
        except CheckpointError as error:
            raise OptionError(str(error)) from None
        entries = {key: x for key, x in entries.items() if key in catalog.names or not catalog.is_unused(key)}
    for name, entry in entries.items():
        if name not in catalog.names:
            hint = suggestion(name[:200], catalog.names) or " Use the names of its state_dict()."
            raise OptionError(f"The model has no weight {name!r:.200}.{hint}")
        try:
            tensor = entry.read()
        except Exception as error:
            raise OptionError(f"The tensors that make up {name} do not fit together ({describe(error)}).") from error
        yield name, tensor


class _Update:
    """The tensors of one update so far."""

    def __init__(self, catalog: WeightCatalog) -> None:
        self._catalog = catalog
        self._source = catalog.source
        self._tensors: dict[str, Tensor] = {}

    def add(self, given_name: str, tensor: Tensor) -> None:
        catalog = self._catalog
        name = catalog.names[given_name]
        if name not in catalog.placeholders:  # Nothing that is served reads it.
            return
        placeholder = catalog.placeholders[name]
        if tensor.shape != placeholder.shape:
            raise OptionError(
                f"{given_name} has the shape {list(tensor.shape)}, but the model needs {list(placeholder.shape)}."
                " Pass each weight whole, even if it is split over ranks."
            )
        if not placeholder.is_floating_point():  # The kernels may use it as an index.
            self._check_unchanged(name, tensor)
            return
        if tensor.dtype not in FLOAT_DTYPES:
            raise OptionError(f"{given_name} is {dtype_name(tensor.dtype)}. Pass it in float32, bfloat16 or float16.")
        copy = _on_host(tensor, self._dtype_for(name, tensor))
        if name in self._tensors:
            if not copy.equal(self._tensors[name].to(copy.dtype)):
                raise OptionError(f"{given_name} is given twice, or is tied to another weight, with different values.")
            return
        if not _is_finite(copy):
            raise OptionError(f"{given_name} has values that are NaN, or infinite in {dtype_name(copy.dtype)}.")
        self._tensors[name] = copy

    def _check_unchanged(self, name: str, tensor: Tensor) -> None:
        loaded = as_weight(self._catalog.read([name])[name])
        if not tensor.to(loaded).equal(loaded):
            raise OptionError(f"{name} does not hold floats, so it cannot be updated. Leave it out, or make a new LLM.")

    def _dtype_for(self, name: str, tensor: Tensor) -> torch.dtype:
        """Returns the type that the option `dtype` names, or else the one that the checkpoint has the weight in."""
        catalog = self._catalog
        if catalog.args.dtype == "auto":
            if tensor.dtype == self._source.exported.dtype:
                return tensor.dtype
            return catalog.stored_dtype(name) or tensor.dtype
        if not catalog.plans or name in self._source.quant_types:  # The module, or the quantizer, rounds it.
            return tensor.dtype
        if self._source.rounding is None and catalog.args.dtype == "float32":
            self._check_fits_held_type(name, tensor)
        return self._source.rounding or tensor.dtype

    def _check_fits_held_type(self, name: str, tensor: Tensor) -> None:
        """The CPU kernels hold a matrix in the checkpoint's type even with dtype="float32", which rounds nothing."""
        if tensor.ndim < 2 or self._catalog.args.compile_backend == "torch-simple":
            return
        held = self._catalog.stored_dtype(name) or self._source.exported.dtype
        if held.itemsize < 4 and held != tensor.dtype and not tensor.to(held).to(tensor.dtype).equal(tensor):
            raise OptionError(
                f'{name} would be rounded to the checkpoint\'s {dtype_name(held)}, which dtype="float32" rules out.'
                " Start from a checkpoint that is saved in float32, or round the tensor yourself."
            )

    def finish(self) -> dict[str, Weight]:
        """Quantizes the weights that are served so, and frees their floats one by one."""
        weights: dict[str, Weight] = {}
        for name in list(self._tensors):
            tensor = self._tensors.pop(name)
            weights[name] = self._quantized(name, tensor) if name in self._source.quant_types else tensor
        return weights

    def _quantized(self, name: str, tensor: Tensor) -> QuantizedWeight:
        """Quantizes a weight as start-up has, with the input scales that were measured then."""
        source = self._source
        graph = source.exported.graph
        assert graph
        kind = cast(Kind, source.quant_types[name])
        method = source.exported.quantization
        if method not in ("int8", "int4") or kind not in GROUP_SIZE:
            raise OptionError(
                f"{name} cannot be updated, because the checkpoint came quantized ({method}). Start from one in"
                ' floats, with quantize="int8" or "int4".'
            )
        if source.is_calibrated and kind == "int4_nl":
            raise OptionError(f"{name} cannot be updated, because calibration_text has rounded it. Leave that unset.")
        input_scales = graph.input_scales.get(name)
        if source.factory.is_artifact and kind == "int4_nl":  # It may have been built with `calibration_text`.
            input_scales = cast(QuantizedWeight, source.read(name)).input_scales
        is_transposed = name in graph.transposed
        matrix = tensor.mT if is_transposed else tensor
        try:
            weight = quantized(matrix, kind, source.device, input_scales, source.kernels.round_groups)
        except CheckpointError:
            raise OptionError(f"{name} has values that are too large to quantize.") from None
        return replace(weight, transposed=is_transposed)


def _on_host(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return empty_bytes(tensor.numel() * dtype.itemsize).view(dtype).view(tensor.shape).copy_(tensor)


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.numel() or all(bound.isfinite() for bound in tensor.aminmax())
