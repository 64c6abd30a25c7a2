"""The weights in a stored folder, under the names of the module's state dict."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from autodeploy.quantization.quantized_weight import BITS, QuantizedWeight
from autodeploy.store.folder import Folder

_INDEX = "weights.json"
_FILE_BYTES = 1 << 30  # So much is in memory while it is written.


def read_tensor(path: Path, key: str, part: tuple[int, int, int] | None = None) -> Tensor:
    """`part` is an axis, a start and a stop."""
    # Opened anew each time: pages of a file that stayed mapped would count as this process's memory.
    with safe_open(path, "pt") as file:
        if part is None:
            return file.get_tensor(key)
        dim, start, stop = part
        return file.get_slice(key)[(*[slice(None)] * dim, slice(start, stop))]


def write_weights(folder: Path, weights: Iterable[tuple[str, Tensor | QuantizedWeight]]) -> None:
    index: dict[str, dict[str, Any]] = {}
    held: dict[str, Tensor] = {}
    number = size = 0
    for name, weight in weights:
        index[name] = {"file": (file := f"weights-{number:05}.safetensors")}
        if isinstance(weight, QuantizedWeight):
            fields = weight.stored()
            index[name] |= {"kind": weight.kind, "transposed": weight.transposed, "fields": list(fields)}
            tensors = {f"{name}:{field}": tensor for field, tensor in fields.items()}
        else:
            tensors = {name: weight}
        held |= {key: x.detach().clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
        if (size := size + sum(x.nbytes for x in tensors.values())) >= _FILE_BYTES:
            save_file(held, folder / file)
            held = {}
            number = number + 1
            size = 0
    if held:
        save_file(held, folder / file)
    (folder / _INDEX).write_text(json.dumps(index))


class StoredWeights:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        with folder.reading(_INDEX):
            self._index: dict[str, dict[str, Any]] = folder.json(_INDEX)
            self.quant_types = {name: entry["kind"] for name, entry in self._index.items() if "kind" in entry}
            self._files = {entry["file"]: folder.files[entry["file"]] for entry in self._index.values()}

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def check(self) -> None:
        """Reads every file through."""
        for name in self._files:
            self._folder.checked(name)

    def read(self, name: str, part: tuple[int, int, int] | None = None) -> Tensor | QuantizedWeight:
        """A quantized weight comes whole."""
        with self._folder.reading(_INDEX):
            entry = self._index[name]
        with self._folder.reading(entry["file"]):
            path = self._folder.path / entry["file"]
            if name not in self.quant_types:
                return read_tensor(path, name, part)
            fields = {field: read_tensor(path, f"{name}:{field}") for field in entry["fields"]}
            return _checked(name, QuantizedWeight.from_stored(entry["kind"], fields, entry["transposed"]))


def _checked(name: str, coded: QuantizedWeight) -> QuantizedWeight:
    """The kernels' layout is made from these, and `groups` decides which inputs they read."""
    codes = coded.codes
    scales = coded.scales
    groups = coded.groups
    zeros = coded.zeros
    if not (
        coded.kind in BITS
        and codes.dtype == torch.int8
        and scales.is_floating_point()
        and scales.shape[:-1] == codes.shape[:-1]
        and (zeros is None or (zeros.shape, zeros.dtype) == (scales.shape, torch.int16))
        and groups.shape == codes.shape[-1:]
        and 0 <= groups.min() <= groups.max() < scales.shape[-1]
    ):
        raise ValueError(f"the codes, scales, zeros and groups of {name} do not fit one another")
    return coded
