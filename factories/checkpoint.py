"""Reads a checkpoint's tensors one at a time, under the names that the model uses."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.errors import CheckpointError
from autodeploy.factories.base import Part, narrowed
from autodeploy.factories.formats import QUANTIZED_TENSOR_NAMES, QuantFormat, with_quantized_weights
from autodeploy.factories.formats.stacks import restack_experts
from autodeploy.factories.formats.stored_stacks import take_stacks
from autodeploy.factories.key_mapping import key_renamer, map_keys
from autodeploy.factories.tensor_index import FLOAT_DTYPES, StoredTensor, list_tensors
from autodeploy.quantization.quantized_weight import QuantizedWeight
from autodeploy.store.hub import WeightFiles

logger = logging.getLogger(__name__)

# Earlier releases of transformers saved these buffers.
_OLD_BUFFERS = r"inv_freq$|position_ids$|\.(attn|attention)\.(masked_)?bias$"


class Checkpoint:
    """The weights of one model in a checkpoint's files.

    It checks at once that every weight is there and has the right shape, and reads a weight only when asked to.

    Args:
        files: The files that hold the weights.
        model: The transformers module that the weights are for. It may be on the meta device.
        warn_of_unused: Whether to log a warning about tensors that the model does not use.
        quant_format: The format of the quantized weights, if there are any.
        select: If the model is only a part of the checkpoint: gives the key to use for a tensor of that part, and None
            for any other. Such a part may be in floats although the checkpoint is quantized.

    Attributes:
        dtype: The floating-point type in which most weights are stored.
        locations: The safetensors file and key of each weight that is stored exactly as the model needs it.
        quant_types: The quantization type of each weight that stays quantized.
        dequantized: The weights that are made from quantized tensors in a way that is only possible in floats.

    Raises:
        CheckpointError: A weight is missing, has the wrong shape or is quantized in an unsupported way.
    """

    def __init__(
        self,
        files: WeightFiles,
        model: Any,
        warn_of_unused: bool,
        quant_format: QuantFormat | None = None,
        select: Callable[[str], str | None] | None = None,
    ) -> None:
        self._folder = str(next(iter(files)).parent)
        self._expected = model.state_dict(keep_vars=True)
        self._select = select
        self._find_entries(files, model, quant_format)
        self._resolve_tied_weights(model)
        self._check_complete()

        used = {name: self._entries[name] for name in self._expected}
        self._quantized = {name: entry.quantized for name, entry in used.items() if entry.quantized}
        self.locations = {name: entry.location for name, entry in used.items() if entry.location}
        self.quant_types = {name: quantized.kind for name, quantized in self._quantized.items()}
        self.dequantized = [name for name, entry in used.items() if entry.was_quantized and not entry.quantized]
        if warn_of_unused:
            self._warn_of_unused(model)

    def _find_entries(self, files: WeightFiles, model: Any, quant_format: QuantFormat | None) -> None:
        """Sets `dtype`, and lists the stored tensors under the model's names."""
        stored = list_tensors(files)
        if self._select:
            stored = {new_key: entry for key, entry in stored.items() if (new_key := self._select(key))}
        stacks = {}
        if quant_format:
            stacks = take_stacks(stored, quant_format, self._folder, model, key_renamer(model, self._expected))
            stored = with_quantized_weights(stored, quant_format, self._folder, self._expected)
            if not self._select and not stacks and not any(entry.quantized for entry in stored.values()):
                raise CheckpointError(
                    f"The config in {self._folder!r} says that it is quantized ({quant_format.quant_method}), but no"
                    " tensor is. If the weights are floats, delete quantization_config from config.json, and any"
                    " hf_quant_config.json."
                )
        self.dtype = _main_dtype(stored.values())

        self._entries = map_keys(stored, model) | stacks
        if quant_format:
            restack_experts(self._entries, model)
            self._adapt_quantized_layers(model)

    def read(self, name: str, part: Part | None = None) -> Tensor:
        """Reads an entry of the model's state dict, or a part of it. A quantized weight is returned in floats."""
        entry = self._entries[name]
        if part and entry.read_part:
            tensor = entry.read_part(part)
            # If the shape is wrong, the whole tensor is read below, and its shape goes into the error.
            if tensor.shape == narrowed(self._expected[name], part).shape:
                return tensor
        tensor = entry.read()
        self._check_shape(name, tensor.shape)
        return narrowed(tensor, part)

    def read_quantized(self, name: str) -> QuantizedWeight:
        """Reads one of the weights in `quant_types` without dequantizing it."""
        return self._quantized[name].read()

    def _adapt_quantized_layers(self, model: nn.Module) -> None:
        """Adapts the tensors of GPTQ and AWQ to the model's modules.

        Those libraries replace a module with their own, which has one fixed layout and may add a bias.
        """
        from transformers.pytorch_utils import Conv1D

        for name, entry in list(self._entries.items()):
            owner, _, attribute = name.rpartition(".")
            if name not in self._expected:
                if attribute == "bias":
                    self._drop_added_bias(name, f"{owner}.weight")
            elif entry.quantized and entry.quantized.has_linear_layout:
                module = model.get_submodule(owner)
                if isinstance(module, Conv1D):
                    self._entries[name] = entry.transposed()
                elif not isinstance(module, nn.Linear):
                    raise CheckpointError(
                        f"{name} in {self._folder!r} is quantized, which is not supported for {type(module).__name__}."
                    )

    def _drop_added_bias(self, name: str, weight_name: str) -> None:
        """Drops a bias that a quantizer has added. It must be zero if the model uses that layer."""
        weight = self._entries.get(weight_name)
        if weight and not weight.quantized:
            return
        if not self._entries[name].read().any():
            del self._entries[name]
        elif weight_name in self._expected:
            raise CheckpointError(f"{name} in {self._folder!r} is not zero, but the model has no such bias.")

    def _resolve_tied_weights(self, model: nn.Module) -> None:
        """Finds each tied weight under any of its names. If two are stored and differ, they are untied."""
        tied_names = defaultdict(list)
        for name, tensor in self._expected.items():
            tied_names[id(tensor)].append(name)
        for names in tied_names.values():
            stored_names = [name for name in names if name in self._entries]
            if not stored_names:
                continue
            first = self._entries[stored_names[0]]
            for name in names:
                entry = self._entries.setdefault(name, first)
                if entry is not first and not entry.read().equal(first.read()):
                    owner, _, attribute = name.rpartition(".")
                    untied = nn.Parameter(torch.empty_like(self._expected[name]))
                    setattr(model.get_submodule(owner), attribute, untied)

    def _check_complete(self) -> None:
        missing = []
        for name, tensor in self._expected.items():
            if name in self._entries:
                entry = self._entries[name]
                self._check_shape(name, entry.shape)
                is_plain = entry.shape is not None and not entry.was_quantized
                if is_plain and tensor.is_floating_point() and entry.dtype not in FLOAT_DTYPES:
                    raise CheckpointError(f"{name} in {self._folder!r} is quantized in a way that is not supported.")
            elif isinstance(tensor, nn.Parameter):
                missing.append(name)
            else:  # A buffer keeps the value that the model gave it.
                self._entries[name] = StoredTensor(tensor.detach)
        if missing:
            raise self._missing_weights_error(missing)

    def _missing_weights_error(self, missing: list[str]) -> CheckpointError:
        for key in self.unused_keys():
            if key.rpartition(".")[2] in QUANTIZED_TENSOR_NAMES:
                return CheckpointError(f"{self._folder!r} holds {key}, but its config.json has no quantization_config.")
        examples = ", ".join(missing[:3])
        if len(missing) > 3:
            examples += ", ..."
        return CheckpointError(
            f"The checkpoint in {self._folder!r} lacks {len(missing)} of the weights that its config needs: {examples}."
            " Check that the weights are complete, and that config.json and model_kwargs describe this model."
        )

    def _check_shape(self, name: str, shape: torch.Size | None) -> None:
        if shape is not None and shape != self._expected[name].shape:
            raise CheckpointError(
                f"{name} has the shape {list(shape)} in {self._folder!r}, but the config needs"
                f" {list(self._expected[name].shape)}. Check config.json and model_kwargs."
            )

    def unused_keys(self) -> list[str]:
        """Returns the keys of the stored tensors that the model has no use for, as transformers renames them."""
        return [key for key in self._entries if key not in self._expected]

    def _warn_of_unused(self, model: Any) -> None:
        ignored_by_model = model._keys_to_ignore_on_load_unexpected or ()
        ignored = "|".join([_OLD_BUFFERS, *ignored_by_model])
        unused = [key for key in self.unused_keys() if not re.search(ignored, key)]
        if unused:
            logger.warning("The model does not use %d of the checkpoint's tensors, such as %r.", len(unused), unused[0])


def _main_dtype(entries: Iterable[StoredTensor]) -> torch.dtype:
    """Returns the floating-point type that holds the most numbers."""
    counts: Counter[torch.dtype] = Counter()
    for entry in entries:
        if entry.shape is not None and entry.dtype in FLOAT_DTYPES:
            counts[entry.dtype] += entry.shape.numel()  # type: ignore[index]
    return max(counts, key=counts.__getitem__, default=torch.float32)
