"""The factory for artifacts. It runs no code from the folder, and needs no network."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn

from autodeploy.errors import CheckpointError, DeploymentError, OptionError, describe
from autodeploy.factories.base import ExportInfo, ModelFactory, OpenModel, Part, narrowed
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.factories.classification import SequenceClassificationFactory, TokenClassificationFactory
from autodeploy.factories.image_text import AutoModelForImageTextToTextFactory
from autodeploy.factories.sentence_transformers import SentenceTransformerFactory
from autodeploy.ops.pooling import Dense, Head, Pooling
from autodeploy.quantization.quantized_weight import QuantizedWeight
from autodeploy.store import hub
from autodeploy.store.exported_model import ExportedModel
from autodeploy.store.folder import Folder
from autodeploy.store.weights import StoredWeights
from autodeploy.utils.gc import gc_paused

_SETTINGS = "factory.json"
_GENERATION = "generation_config.json"
_DENSE = "pooling.safetensors"


class ArtifactFactory(AutoModelForCausalLMFactory):
    """The factory of an artifact, which holds a model's graph, weights, tokenizer and settings.

    The module is built only for what the graph does not cover: images, transformers mode, or new reference logits.
    """

    blueprint: ExportedModel

    def __init__(self, folder: Folder, **options: Any) -> None:
        self._trusts_tokenizer = options.pop("trust_remote_code")
        super().__init__(**options)
        for name in ("model_kwargs", "skip_loading_weights", "revision"):
            if options[name]:
                raise OptionError(f"{name} cannot change the artifact {self._model!r}. Give it when you build one.")
        for name in folder.files:
            if not name.endswith(".safetensors"):  # Those are checked by whoever reads them all.
                folder.checked(name)
        self.folder = folder
        self._settings = folder.json(_SETTINGS)
        self.blueprint = ExportedModel.read(folder)
        self.weights = StoredWeights(folder)
        if self._settings["pooling"]:
            self.pooling = _read_pooling(folder, self._settings["pooling"])

    @property
    def model(self) -> str:
        return str(self.folder.path)

    @property
    def source_revision(self) -> str | None:
        return self.folder.manifest.get("revision")

    @property
    def has_config(self) -> bool:
        return bool(self._settings["kind"])

    def prefetch_checkpoint(self, force: bool = False, skip_loading_weights: bool | None = None) -> None:
        """Does nothing, as an artifact is local."""

    def init_tokenizer(self) -> Any:
        with gc_paused():
            import transformers

        folder = self.folder.path
        trust = bool(self._tokenizer and self._trusts_tokenizer)
        class_name = "AutoTokenizer"
        if self._tokenizer or self.tokenizer_revision:
            folder = hub.fetch(self._tokenizer or self._model, self.tokenizer_revision, False, trust)
        elif "tokenizer_config.json" not in self.folder.files:
            raise CheckpointError(
                f"The artifact {self._model!r} has no tokenizer. Name one with tokenizer=..., or pass"
                " skip_tokenizer_init=True and send token ids."
            )
        else:  # To find the same class, AutoTokenizer would import for seconds.
            saved_name = str(self.folder.json("tokenizer_config.json").get("tokenizer_class"))
            if "Tokenizer" in saved_name and hasattr(transformers, saved_name):
                class_name = saved_name
        try:
            options = self.tokenizer_kwargs | {"trust_remote_code": trust}
            return getattr(transformers, class_name).from_pretrained(folder, **options)
        except Exception as error:
            raise CheckpointError(f"No tokenizer loads from {str(folder)!r} ({describe(error)}).") from error

    def get_eos_token_ids(self) -> list[int]:
        return self._settings["eos_token_ids"]

    def get_generation_config(self) -> dict[str, Any] | None:
        return self.folder.json(_GENERATION) if _GENERATION in self.folder.files else None

    def get_cache_config_updates(self) -> dict[str, Any]:
        return self._settings["cache_config"]

    def get_quant_config(self) -> dict[str, Any]:
        if not self.blueprint.quantization:
            return {}
        return {"quant_method": self.blueprint.quantization}

    def _build_model(self, device: str, dtype: torch.dtype = torch.float32) -> nn.Module:
        if not self.has_config:
            raise OptionError(
                f"These options need the code of the model, which the artifact {self._model!r} does not hold. Start it"
                " with the mode, dtype and enable_lora that it was built with."
            )
        return super()._build_model(device, dtype)

    def get_export_infos(self, model: Any) -> list[ExportInfo]:
        return [replace(info, max_positions=self.blueprint.max_positions) for info in super().get_export_infos(model)]

    def _open(self, module: nn.Module) -> OpenModel:
        stored_names = self.blueprint.names
        state_dict = module.state_dict(keep_vars=True)
        missing = sorted(state_dict.keys() - stored_names.keys())
        if missing:
            raise DeploymentError(
                f"This release of transformers builds the model with {missing[0]}, which the artifact {self._model!r}"
                " lacks. Build the artifact again."
            )
        first_names: dict[int, str] = {}  # Tied weights are one object.
        for name, placeholder in state_dict.items():
            first_name = first_names.setdefault(id(placeholder), stored_names[name])
            if first_name != stored_names[name]:  # The checkpoint had undone this tie.
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(placeholder)))

        def read(name: str, part: Part | None = None) -> Tensor:
            weight = self.weights.read(stored_names[name], part)
            if isinstance(weight, QuantizedWeight):
                return narrowed(weight.weight(), part)
            return weight

        return OpenModel(module, read, self.blueprint.dtype, read, self.weights.quant_types, self.weights.read)  # type: ignore[arg-type]


class _WithImages(ArtifactFactory, AutoModelForImageTextToTextFactory):
    """An artifact whose module and processor are built as those of an image-text checkpoint."""


class _ForEmbeddings(ArtifactFactory, SentenceTransformerFactory):
    """An artifact whose module is built as that of a sentence-transformers checkpoint."""


class _ForSequenceClassification(ArtifactFactory, SequenceClassificationFactory):
    """An artifact whose module is built as that of a classifier of texts, or of a cross-encoder."""


class _ForTokenClassification(ArtifactFactory, TokenClassificationFactory):
    """An artifact whose module is built as that of a classifier of tokens."""


# By the transformers class that builds the module, which an artifact stores as its "kind".
FACTORIES = {
    factory.auto_class: factory
    for factory in (ArtifactFactory, _WithImages, _ForEmbeddings, _ForSequenceClassification, _ForTokenClassification)
}


def open_artifact(**options: Any) -> ArtifactFactory:
    """Returns the factory for the artifact in `options["model"]`. The options are those of `ModelFactory`."""
    folder = Folder(Path(options["model"]).expanduser().absolute())
    with folder.reading(_SETTINGS):
        auto_class = folder.json(_SETTINGS)["kind"] or ArtifactFactory.auto_class
        factory = FACTORIES[auto_class]
    return factory(folder, **options)


def write_settings(folder: Path, auto_class: str | None, factory: ModelFactory) -> None:
    """Writes what `ArtifactFactory` needs to answer as `factory` does.

    Args:
        folder: The artifact that is being written.
        auto_class: The transformers class that builds the module from the folder's config.json, if one does.
        factory: The factory that the model was loaded from.
    """
    settings: dict[str, Any] = {
        "kind": auto_class,
        "eos_token_ids": factory.get_eos_token_ids(),
        "cache_config": factory.get_cache_config_updates(),
        "pooling": None,
    }
    if factory.pooling:
        settings["pooling"] = _write_pooling(folder, factory.pooling)
    (folder / _SETTINGS).write_text(json.dumps(settings))
    generation_config = factory.get_generation_config()
    if generation_config is not None:
        (folder / _GENERATION).write_text(json.dumps(generation_config))


def _write_pooling(folder: Path, pooling: Pooling) -> dict[str, Any]:
    """Writes the weights of the dense layers, and returns the rest of the pooling as JSON data."""
    tensors = {}
    for index, layer in enumerate(pooling.layers):
        tensors[f"{index}.weight"] = layer.weight
        if layer.bias is not None:
            tensors[f"{index}.bias"] = layer.bias
    save_file(tensors, folder / _DENSE)
    head = asdict(pooling.head) if pooling.head else None
    return vars(pooling) | {"layers": [layer.activation for layer in pooling.layers], "head": head}


def _read_pooling(folder: Folder, fields: dict[str, Any]) -> Pooling:
    with folder.reading(_DENSE):
        tensors = load(folder.checked(_DENSE).read_bytes())
        layers = []
        for index, activation in enumerate(fields["layers"]):
            layers.append(Dense(tensors[f"{index}.weight"], tensors.get(f"{index}.bias"), activation))
        head = Head(**fields["head"]) if fields.get("head") else None
        return replace(Pooling(**fields), modes=tuple(fields["modes"]), layers=layers, head=head)
