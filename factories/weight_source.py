"""A model as a deployment draws on it: its blueprint, its weights as they are served, and if need be its module."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from autodeploy.errors import CheckpointError
from autodeploy.factories import ExportInfo, ModelFactory, OpenModel
from autodeploy.factories.base import Part
from autodeploy.ops.lora import LoraTarget
from autodeploy.quantization.quantize import quantized
from autodeploy.quantization.quantized_weight import Kind, QuantizedWeight, as_weight
from autodeploy.store.exported_model import ExportedModel
from autodeploy.store.weights import StoredWeights, read_tensor

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")


def stamp(path: str | Path) -> list[int] | None:
    """Changes whenever the file is written, even by a program that sets the time of modification back."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class WeightSource:
    def __init__(
        self,
        factory: ModelFactory,
        quantization: str | None = None,
        blueprint: ExportedModel | None = None,
        stored: StoredWeights | None = None,
        places: Mapping[str, tuple[Path, str]] | None = None,
    ) -> None:
        """Without a blueprint, the module is built at once. `places` has weights that can be read without it."""
        self.factory = factory
        self.stored = stored
        self._places = places or {}
        origin = Path(factory.model)
        files = [x for x in origin.iterdir() if x.suffix in _WEIGHT_SUFFIXES] if origin.is_dir() else [origin]
        self._stamps = {file.absolute(): stamp(file) for file in files}
        self._random_state: Tensor | None = None
        self.blueprint = blueprint or self._outline(quantization)
        self.device = torch.device("cpu")  # Where weights are quantized.
        self.rounding: torch.dtype | None = None  # What those that are not get rounded to.
        self.adaptable: Mapping[str, LoraTarget] = {}
        self._quantized: dict[str, dict[str, Tensor]] = {}

    @cached_property
    def model(self) -> OpenModel:
        if self._random_state is None:
            self._random_state = torch.get_rng_state()
            return self.factory.open_model()
        with torch.random.fork_rng(devices=[]):  # A factory's random weights must come out as they did.
            torch.set_rng_state(self._random_state)
            return self.factory.open_model()

    @cached_property
    def info(self) -> ExportInfo:
        (info,) = self.factory.get_export_infos(self.model.module)
        return info

    def _outline(self, quantization: str | None) -> ExportedModel:
        model = self.model
        info = self.info
        firsts = dict[int, str]()
        names = {name: firsts.setdefault(id(x), name) for name, x in model.module.state_dict(keep_vars=True).items()}
        count = sum(weight.numel() for weight in model.module.parameters())
        return ExportedModel(
            model.dtype, count, info.position_axes, info.max_positions, bool(info.vision), names, quantization
        )

    @property
    def kinds(self) -> Mapping[str, str]:
        """The weights that are served quantized."""
        return self.blueprint.graph.plan["coded"] if self.blueprint.graph else {}

    def read(self, name: str, part: Part | None = None) -> Tensor | QuantizedWeight:
        """As it is served. A quantized weight comes whole."""
        if self.stored and name in self.stored:
            try:
                weight = self.stored.read(name, part)
            except CheckpointError:
                if self.factory.blueprint:
                    raise
                self.stored = None  # Another process has evicted the cache's entry.
                return self.read(name, part)
        elif name in self.kinds:
            weight = self.model.read_coded(name) if name in self.model.kinds else self._quantize(name)
        else:
            weight = self.read_original(name, part)
        is_float = isinstance(weight, Tensor) and weight.is_floating_point()
        return weight.to(self.rounding) if is_float and self.rounding else weight  # type: ignore[arg-type]

    def read_original(self, name: str, part: Part | None = None) -> Tensor:
        """In floats, as the factory has it."""
        if name in self._places:
            return read_tensor(*self._places[name], part)
        if self.stored and self.factory.blueprint:  # An artifact has no others.
            return as_weight(self.stored.read(name, part))
        return self.model.read(name, part)

    def check_unchanged(self) -> None:
        """For whoever reads weights after the start, and needs those that are served."""
        if changed := [file for file, old in self._stamps.items() if stamp(file) != old]:
            raise CheckpointError(f"{str(changed[0])!r} has changed since this LLM loaded it. Make a new LLM first.")

    def _quantize(self, name: str) -> QuantizedWeight:
        assert self.blueprint.graph
        kind = cast(Kind, self.kinds[name])
        transposed = name in self.blueprint.graph.transposed
        if name not in self._quantized:
            weight = self.read_original(name)
            self._quantized[name] = quantized(weight.mT if transposed else weight, kind, self.device).stored()
        return QuantizedWeight.from_stored(kind, self._quantized[name], transposed)

    def release(self) -> None:
        """Drops all that holds weights. They are made again on demand."""
        self._quantized.clear()
        for name in ("model", "info"):
            vars(self).pop(name, None)
