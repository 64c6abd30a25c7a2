"""A model as start-up opens it: from its checkpoint, from the compile cache, or from an artifact.

The three differ in how much is known without running the model's own code, and in where the weights are read from.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch import Tensor

from autodeploy.errors import CheckpointError
from autodeploy.factories import ExportInfo, ModelFactory, OpenModel
from autodeploy.factories.artifact import ArtifactFactory
from autodeploy.factories.base import Part
from autodeploy.quantization.quantized_weight import as_weight
from autodeploy.store import gguf_files, hub
from autodeploy.store.exported_model import ExportedGraph, ExportedModel
from autodeploy.store.weights import StoredWeights, read_tensor
from autodeploy.utils.files import stamp

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")


class ModelSource:
    """An opened model. Its module is built when something first needs it, which a stored model often never does."""

    origin: ClassVar[Literal["capture", "cache", "artifact"]]  # Where the graph comes from.
    exported: ExportedModel  # It has a graph only if one was stored.
    stored: StoredWeights | None = None  # The weights that were stored in the form in which they are served.
    known_graph: ExportedGraph | None = None  # Of other weights with the same architecture. It has no logits.

    def __init__(self, factory: ModelFactory) -> None:
        self.factory = factory
        self._stamps = {file.absolute(): stamp(file) for file in _weight_files(Path(factory.model))}
        self._random_state: Tensor | None = None
        self._model: OpenModel | None = None
        self._export_info: ExportInfo | None = None

    @property
    def model(self) -> OpenModel:
        """The module, and the way to read its weights."""
        if self._model is None:
            self._model = self._open_model()
        return self._model

    @property
    def export_info(self) -> ExportInfo:
        """How to call the module."""
        if self._export_info is None:
            (self._export_info,) = self.factory.get_export_infos(self.model.module)
        return self._export_info

    @property
    def runs_module(self) -> bool:
        """Whether graph mode has to run the model's own code: to export it, or to verify images."""
        return self.exported.graph is None or self.exported.has_vision

    def read_original(self, name: str, part: Part | None = None) -> Tensor:
        """Returns a weight, or a part of it, in floats and as the factory has it."""
        return self.model.read(name, part)

    def check_stored(self) -> None:
        """Raises `CheckpointError` if the weights of an artifact do not match their checksums."""

    def check_unchanged(self) -> None:
        """Raises `CheckpointError` if a file of weights has been written since the model was opened."""
        for file, old_stamp in self._stamps.items():
            if stamp(file) != old_stamp:
                raise CheckpointError(f"{str(file)!r} has changed since this LLM loaded it. Make a new LLM first.")

    def release(self) -> None:
        """Drops the module, which may hold weights. It is built again on demand."""
        self._model = None
        self._export_info = None

    def _open_model(self) -> OpenModel:
        if self._random_state is None:
            self._random_state = torch.get_rng_state()
            return self.factory.open_model()
        with torch.random.fork_rng(devices=[]):  # A factory's random weights must come out as they did the first time.
            torch.set_rng_state(self._random_state)
            return self.factory.open_model()


class CheckpointSource(ModelSource):
    """A model of which nothing is stored yet, so its module is built at once."""

    origin = "capture"

    def __init__(self, factory: ModelFactory, quantization: str | None) -> None:
        super().__init__(factory)
        module = self.model.module
        info = self.export_info
        first_names: dict[int, str] = {}  # Tied weights are one object.
        names = {}
        for name, weight in module.state_dict(keep_vars=True).items():
            names[name] = first_names.setdefault(id(weight), name)
        self.exported = ExportedModel(
            dtype=self.model.dtype,
            num_weights=sum(weight.numel() for weight in module.parameters()),
            position_axes=info.position_axes,
            max_positions=info.max_positions,
            has_vision=bool(info.vision),
            names=names,
            quantization=quantization,
        )


class CachedSource(ModelSource):
    """A checkpoint whose graph, and whatever weights were quantized at load, come from the compile cache."""

    origin = "cache"

    def __init__(
        self,
        factory: ModelFactory,
        exported: ExportedModel,
        stored: StoredWeights,
        locations: Mapping[str, tuple[Path, str]],
    ) -> None:
        """`locations` has the file and key of each weight that can be read without building the module."""
        super().__init__(factory)
        self.exported = exported
        self.stored = stored
        self._locations = locations

    def read_original(self, name: str, part: Part | None = None) -> Tensor:
        if name not in self._locations:
            return super().read_original(name, part)
        file, key = self._locations[name]
        return read_tensor(file, key, part)


class ArtifactSource(ModelSource):
    """An artifact. The weights that it stores are the only ones that it has."""

    origin = "artifact"
    stored: StoredWeights

    def __init__(self, factory: ModelFactory) -> None:
        assert isinstance(factory, ArtifactFactory)
        super().__init__(factory)
        self.exported = factory.blueprint
        self.stored = factory.weights

    def check_stored(self) -> None:
        self.stored.check()

    def read_original(self, name: str, part: Part | None = None) -> Tensor:
        return as_weight(self.stored.read(name, part))


def _weight_files(checkpoint: Path) -> list[Path]:
    if not checkpoint.is_dir():
        return gguf_files.parts_of(checkpoint)
    files = [file for file in checkpoint.iterdir() if file.suffix in _WEIGHT_SUFFIXES]
    return files + hub.nested_weight_files(checkpoint)
