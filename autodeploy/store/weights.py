"""The weights in a stored folder, under their names in the module's state dict."""

import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from autodeploy.quantization.quantized_weight import BITS, QuantizedWeight
from autodeploy.store.folder import Folder
from autodeploy.store.schemas import WeightEntry, WeightIndex

_INDEX_FILE = "weights.json"
_FILE_BYTES = 1 << 30  # A file is closed at this size, because all of it is in memory while it is written.
_INTEGER_FIELDS = {"zeros": torch.int16, "sub_scales": torch.int8, "sub_mins": torch.int8}


def read_tensor(path: Path, key: str, part: tuple[int, int, int] | None = None) -> Tensor:
    """Reads one tensor of a safetensors file.

    Args:
        path: The file.
        key: The tensor's name in it.
        part: An axis, a start and a stop, to read only that slice.
    """
    # The file is opened anew each time: pages of a file that stayed mapped would count as this process's memory.
    with safe_open(path, "pt") as file:
        if part is None:
            return file.get_tensor(key)
        dim, start, stop = part
        index = (slice(None),) * dim + (slice(start, stop),)
        return file.get_slice(key)[index]


def write_weights(folder: Path, weights: Iterable[tuple[str, Tensor | QuantizedWeight]]) -> None:
    """Writes weights into numbered safetensors files, and writes their index.

    Args:
        folder: An existing folder.
        weights: Each weight with its name. They are taken one at a time, so a generator keeps memory low.
    """
    index: dict[str, WeightEntry] = {}
    pending: dict[str, Tensor] = {}
    pending_bytes = 0
    num_files = 0
    for name, weight in weights:
        file = f"weights-{num_files:05}.safetensors"
        index[name], tensors = _stored_form(name, weight, file)
        for key, tensor in tensors.items():
            pending[key] = tensor.detach().clone(memory_format=torch.contiguous_format)
            pending_bytes += tensor.nbytes
        if pending_bytes >= _FILE_BYTES:
            save_file(pending, folder / file)
            pending = {}
            pending_bytes = 0
            num_files += 1
    if pending:
        save_file(pending, folder / file)
    content = WeightIndex(index).model_dump(exclude_none=True)
    (folder / _INDEX_FILE).write_text(json.dumps(content))


def _stored_form(name: str, weight: Tensor | QuantizedWeight, file: str) -> tuple[WeightEntry, dict[str, Tensor]]:
    """Returns a weight's entry in the index, and its tensors by their keys in the file."""
    if not isinstance(weight, QuantizedWeight):
        return WeightEntry(file=file), {name: weight}
    fields = weight.stored()
    entry = WeightEntry(file=file, kind=weight.kind, transposed=weight.transposed, fields=list(fields))
    return entry, {f"{name}:{field}": tensor for field, tensor in fields.items()}


class StoredWeights:
    """Reads the weights of a stored folder one at a time.

    Args:
        folder: An artifact, or an entry of the compile cache.

    Raises:
        CheckpointError: The index is damaged.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        with folder.reading(_INDEX_FILE):
            self._index = WeightIndex.model_validate(folder.json(_INDEX_FILE)).root
            self._files = list(dict.fromkeys(entry.file for entry in self._index.values()))
            for file in self._files:
                if file not in folder.files:
                    raise ValueError(f"it names {file!r}, which the manifest does not list")
        # The quantization type of each quantized weight.
        self.quant_types: dict[str, str] = {
            name: entry.kind for name, entry in self._index.items() if entry.kind is not None
        }

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def check(self) -> None:
        """Compares every file of weights with its checksum, which `read` does not."""
        for name in self._files:
            self._folder.checked(name)

    def read(self, name: str, part: tuple[int, int, int] | None = None) -> Tensor | QuantizedWeight:
        """Reads one weight.

        Args:
            name: Its name in the state dict.
            part: An axis, a start and a stop, to read only that slice. A quantized weight always comes whole.

        Raises:
            CheckpointError: The weight is missing or damaged.
        """
        with self._folder.reading(_INDEX_FILE):
            entry = self._index[name]
        with self._folder.reading(entry.file):
            path = self._folder.path / entry.file
            if entry.kind is None:
                return read_tensor(path, name, part)
            assert entry.fields is not None
            assert entry.transposed is not None
            fields = {field: read_tensor(path, f"{name}:{field}") for field in entry.fields}
            weight = QuantizedWeight.from_stored(entry.kind, fields, entry.transposed)
            if not _is_consistent(weight):
                raise ValueError(f"the codes, scales, zeros and groups of {name} do not fit one another")
            return weight


def _is_consistent(weight: QuantizedWeight) -> bool:
    """Whether its tensors fit together. The kernels' layout is made from them, and `groups` picks what they read."""
    codes = weight.codes
    scales = weight.scales
    if weight.kind not in BITS or codes.dtype != torch.int8:
        return False
    if scales.shape[:-1] != codes.shape[:-1]:
        return False
    for name, field in weight.group_fields.items():
        has_its_type = field.dtype == _INTEGER_FIELDS[name] if name in _INTEGER_FIELDS else field.is_floating_point()
        if field.shape != scales.shape or not has_its_type:
            return False
    input_scales = weight.input_scales
    if input_scales is not None and (input_scales.shape != codes.shape[1:] or input_scales.dtype != torch.float32):
        return False
    if weight.groups.shape != codes.shape[-1:]:
        return False
    return bool(0 <= weight.groups.min() <= weight.groups.max() < scales.shape[-1])
