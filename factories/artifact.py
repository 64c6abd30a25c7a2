"""The factory for artifacts. It runs no code from the folder, and needs no network."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save_file
from torch import Tensor, nn

from autodeploy.errors import CheckpointError, DeploymentError, OptionError, describe
from autodeploy.factories import hub
from autodeploy.factories.base import ExportInfo, ModelFactory, OpenModel, Part, narrowed
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.factories.image_text import AutoModelForImageTextToTextFactory
from autodeploy.factories.sentence_transformers import SentenceTransformerFactory
from autodeploy.ops.pooling import Dense, Pooling
from autodeploy.quantization.quantized_weight import QuantizedWeight
from autodeploy.store.exported_model import ExportedModel
from autodeploy.store.folder import Folder
from autodeploy.store.weights import StoredWeights
from autodeploy.utils.gc import gc_paused

_SETTINGS = "factory.json"
_DENSE = "pooling.safetensors"


class ArtifactFactory(AutoModelForCausalLMFactory):
    """The module is built only for what the plan does not cover: images, transformers mode, a new reference."""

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
        self.pooling = self._settings["pooling"] and _read_pooling(folder, self._settings["pooling"])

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
        pass

    def init_tokenizer(self) -> Any:
        with gc_paused():
            import transformers

        folder = self.folder.path
        trust = bool(self._tokenizer and self._trusts_tokenizer)
        name = "AutoTokenizer"
        if self._tokenizer or self.tokenizer_revision:
            folder = hub.fetch(self._tokenizer or self._model, self.tokenizer_revision, False, trust)
        elif "tokenizer_config.json" not in self.folder.files:
            raise CheckpointError(
                f"The artifact {self._model!r} has no tokenizer. Name one with tokenizer=..., or pass"
                " skip_tokenizer_init=True and send token ids."
            )
        else:  # To find the same class, AutoTokenizer would import for seconds.
            saved = str(self.folder.json("tokenizer_config.json").get("tokenizer_class"))
            name = saved if "Tokenizer" in saved and hasattr(transformers, saved) else name
        try:
            options = self.tokenizer_kwargs | {"trust_remote_code": trust}
            return getattr(transformers, name).from_pretrained(folder, **options)
        except Exception as error:
            raise CheckpointError(f"No tokenizer loads from {str(folder)!r} ({describe(error)}).") from error

    def get_eos_token_ids(self) -> list[int]:
        return self._settings["eos_token_ids"]

    def get_cache_config_updates(self) -> dict[str, Any]:
        return self._settings["cache_config"]

    def get_quant_config(self) -> dict[str, Any]:
        return {"quant_method": self.blueprint.quantization} if self.blueprint.quantization else {}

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
        names = self.blueprint.names
        firsts = dict[int, str]()
        entries = module.state_dict(keep_vars=True)
        if lacking := sorted(entries.keys() - names.keys()):
            raise DeploymentError(
                f"This release of transformers builds the model with {lacking[0]}, which the artifact {self._model!r}"
                " lacks. Build the artifact again."
            )
        for name, like in entries.items():
            if firsts.setdefault(id(like), names[name]) != names[name]:  # The checkpoint had undone this tie.
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(like)))

        def read(name: str, part: Part | None = None) -> Tensor:
            weight = self.weights.read(names[name], part)
            return narrowed(weight.weight(), part) if isinstance(weight, QuantizedWeight) else weight

        return OpenModel(module, read, self.blueprint.dtype, read, self.weights.quant_types, self.weights.read)  # type: ignore[arg-type]


class _WithImages(ArtifactFactory, AutoModelForImageTextToTextFactory):
    pass


class _ForEmbeddings(ArtifactFactory, SentenceTransformerFactory):
    pass


FACTORIES = {kind.auto_class: kind for kind in (ArtifactFactory, _WithImages, _ForEmbeddings)}


def open_artifact(**options: Any) -> ArtifactFactory:
    folder = Folder(Path(options["model"]).expanduser().absolute())
    with folder.reading(_SETTINGS):
        kind = FACTORIES[folder.json(_SETTINGS)["kind"] or ArtifactFactory.auto_class]
    return kind(folder, **options)


def write_settings(folder: Path, kind: str | None, factory: ModelFactory) -> None:
    """`kind` is the `auto_class` that builds the module from the folder's config.json, if one does."""
    settings = {"eos_token_ids": factory.get_eos_token_ids(), "cache_config": factory.get_cache_config_updates()}
    pooling = factory.pooling and _write_pooling(folder, factory.pooling)
    (folder / _SETTINGS).write_text(json.dumps({"kind": kind, **settings, "pooling": pooling}))


def _write_pooling(folder: Path, pooling: Pooling) -> dict[str, Any]:
    layers = {f"{number}.{name}": x for number, layer in enumerate(pooling.layers) for name, x in vars(layer).items()}
    save_file({name: x for name, x in layers.items() if isinstance(x, Tensor)}, folder / _DENSE)
    return vars(pooling) | {"layers": [layer.activation for layer in pooling.layers]}


def _read_pooling(folder: Folder, fields: dict[str, Any]) -> Pooling:
    with folder.reading(_DENSE):
        held = load(folder.checked(_DENSE).read_bytes())
        layers = [Dense(held[f"{n}.weight"], held.get(f"{n}.bias"), name) for n, name in enumerate(fields["layers"])]
        return replace(Pooling(**fields), modes=tuple(fields["modes"]), layers=layers)
