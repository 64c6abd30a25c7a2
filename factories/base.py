"""The contract between the engine and a source of models."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from autodeploy.core.module_call import RunModuleCall
from autodeploy.errors import OptionError
from autodeploy.factories.vision import Vision
from autodeploy.ops.pooling import Pooling
from autodeploy.quantization.quantized_weight import QuantizedWeight
from autodeploy.utils.packages import top_package

if TYPE_CHECKING:
    from autodeploy.store.exported_model import ExportedModel


def _plain_forward(model: nn.Module, input_ids: Tensor, position_ids: Tensor) -> Tensor:
    outputs = model(input_ids, position_ids)
    return outputs if isinstance(outputs, Tensor) else outputs[0]


@dataclass
class ExportInfo:
    """How to call the model for capture and verification."""

    forward: Callable[[nn.Module, Tensor, Tensor], Tensor] = (
        _plain_forward  # (model, input_ids, position_ids) -> logits
    )
    embedding: nn.Module | None = None  # The module whose output a step may replace with embeddings of its own.
    position_axes: int = 1  # Above 1, position_ids is [axes, batch, sequence].
    max_positions: int | None = None  # The longest sequence that the model is made for.
    run_piece: RunModuleCall | None = None  # For transformers mode. Without it, `forward` runs with no cache.
    vision: Vision | None = None  # For a model that takes images.
    is_two_way: bool = False  # For a model that embeds: each token sees all of its text.


Part = tuple[int, int, int]  # Of a tensor: an axis, a start and a stop.
_NONE_CODED: Mapping[str, QuantizedWeight] = {}


def narrowed(tensor: Tensor, part: Part | None) -> Tensor:
    return tensor if part is None else tensor.narrow(part[0], part[1], part[2] - part[1])


class OpenModel:
    """A module, which need not hold its weights, and the way to read each entry of its state dict."""

    def __init__(
        self,
        module: nn.Module,
        read: Callable[[str], Tensor],
        dtype: torch.dtype,
        read_part: Callable[[str, Part], Tensor] | None = None,
        kinds: Mapping[str, str] | None = None,
        read_coded: Callable[[str], QuantizedWeight] = _NONE_CODED.__getitem__,
    ) -> None:
        """Most weights are stored in `dtype`. Without `read_part`, a rank reads a weight whole and keeps its part.

        `kinds` names the quantized ones, each with its `QuantizedWeight.kind`. `read` gives those in floats.
        """
        self.places: Mapping[str, tuple[Path, str]] = {}  # The safetensors file and key of those stored as they are.
        self.kinds = dict(kinds or {})
        self.read_coded = read_coded
        self.module = module
        self.dtype = dtype
        self._read = read
        self._read_part = read_part

    def read(self, name: str, part: Part | None = None) -> Tensor:
        return self._read_part(name, part) if part and self._read_part else narrowed(self._read(name), part)


def assign_weights(model: OpenModel, dtype_of: Callable[[str, Tensor], torch.dtype], device: torch.device) -> None:
    """Puts the weights into the module, one at a time. `dtype_of` is asked for the floating ones. Ties are kept."""
    entries = model.module.state_dict(keep_vars=True)
    made = dict[int, Tensor]()
    for name, like in entries.items():
        if id(like) not in made:
            dtype = dtype_of(name, like) if like.is_floating_point() else like.dtype
            weight = model.read(name).to(device, dtype, copy=True)  # The file may be mapped, and change later.
            made[id(like)] = nn.Parameter(weight, requires_grad=False) if isinstance(like, nn.Parameter) else weight
        owner, _, attribute = name.rpartition(".")
        setattr(model.module.get_submodule(owner), attribute, made[id(like)])


class ModelFactory(ABC):
    """A subclass needs only `_build_model` and `_load_checkpoint`. docs/extending.md has the rest."""

    blueprint: "ExportedModel | None" = None  # An artifact has one.
    tokenizer_class: str | None = None  # In transformers. The cache keeps it, since finding it takes a second.
    pooling: Pooling | None = None  # With it, the module gives hidden states in place of logits, and only embeds.

    def __init__(
        self,
        model: str,
        model_kwargs: dict[str, Any] | None = None,
        tokenizer: str | None = None,
        tokenizer_kwargs: dict[str, Any] | None = None,
        skip_loading_weights: bool = False,
        max_seq_len: int = 512,
        **kwargs: Any,
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self.model_kwargs = copy.deepcopy(model_kwargs or {})
        self.tokenizer_kwargs = copy.deepcopy(tokenizer_kwargs or {})
        self.skip_loading_weights = skip_loading_weights
        self.max_seq_len = max_seq_len

    @property
    def model(self) -> str:
        """The checkpoint's name, or its folder once it is fetched."""
        return self._model

    @property
    def tokenizer(self) -> str:
        return self._tokenizer or self.model

    @property
    def source_revision(self) -> str | None:
        """The commit of a checkpoint from the Hub."""
        folder = Path(self.model)
        return folder.name if folder.parent.name == "snapshots" else None

    @property
    def has_config(self) -> bool:
        """Whether the folder has the config.json that the module is built from."""
        return Path(self.model, "config.json").is_file()

    @property
    def vocab_size_padded(self) -> int | None:
        """The width of the logits, where the factory knows it before the model is built."""
        return None

    @property
    def is_artifact(self) -> bool:
        """Whether the model is an artifact, which holds its graph and its weights as they are served."""
        return self.blueprint is not None

    @property
    def is_builtin(self) -> bool:
        """Whether the factory's class is one of this package's. A user's subclass of one is not.

        Only then is the model settled by the options and the files, so that another process can open it too.
        """
        return top_package(type(self).__module__) == "autodeploy"

    @property
    def is_cacheable(self) -> bool:
        """Whether the model's graph may go in the compile cache, whose key covers no code of the user's."""
        return self.is_builtin and not self.is_artifact

    @property
    def can_build_model(self) -> bool:
        """Whether the module can be built. An artifact of a model with its own code holds only the graph."""
        return not self.is_artifact or self.has_config

    @abstractmethod
    def _build_model(self, device: str) -> nn.Module:
        """A module that maps `input_ids, position_ids`, both [batch, sequence], to outputs that start with logits."""

    @abstractmethod
    def _load_checkpoint(self, model: nn.Module, device: str) -> None: ...

    def build_model(self, device: str) -> nn.Module:
        return self._build_model(device).eval()

    def load_or_random_init(self, model: nn.Module, device: str, disable_preload: bool = False) -> None:
        """Gives the module its weights. With `skip_loading_weights` it keeps the random ones that it was built with."""
        if not self.skip_loading_weights:
            self._load_checkpoint(model, device)

    def open_model(self) -> OpenModel:
        """The model to deploy. This one is loaded whole; a factory for big models reads weights one at a time."""
        module = self.build_model("cpu")
        self.load_or_random_init(module, "cpu")
        weights = module.state_dict()
        return OpenModel(module, weights.__getitem__, max(weights.values(), key=Tensor.numel).dtype)

    def load_model(self, dtype: torch.dtype, device: torch.device) -> nn.Module:
        """A new module that holds all its weights and computes in `dtype`, for transformers mode."""
        model = self.open_model()
        assign_weights(model, lambda name, like: dtype, device)
        return model.module.to(device, dtype)

    def get_export_infos(self, model: nn.Module) -> list[ExportInfo]:
        """One entry, for the text model."""
        return [ExportInfo(max_positions=self.max_seq_len)]

    def prefetch_checkpoint(self, force: bool = False, skip_loading_weights: bool | None = None) -> None:  # noqa: B027
        """Makes the checkpoint's files local."""

    def init_tokenizer(self) -> Any:
        return None

    def init_processor(self) -> Any:
        return None

    def init_input_processor(self, base: Any) -> Any:
        """Returns what turns a prompt into token ids. `base` is the standard `ADInputProcessor`, to use or to wrap."""
        return base

    def get_eos_token_ids(self) -> list[int]:
        """Ids that end an answer, besides the tokenizer's."""
        return []

    def get_quant_config(self) -> dict[str, Any]:
        """How the checkpoint is quantized. `open_model` must then name the quantized weights."""
        return {}

    def get_sharding_config(self) -> dict[str, Any]:
        """What the model's authors say about splitting it. It is for callers: the engine does not read it."""
        return {}

    def get_example_inputs(self) -> dict[str, Tensor]:
        """Arguments with which the module can be called."""
        return {"input_ids": torch.zeros(1, 4, dtype=torch.long), "position_ids": torch.arange(4).unsqueeze(0)}

    def get_cache_config_updates(self) -> dict[str, Any]:
        """The model's own defaults for fields of `KvCacheConfig`."""
        return {}


Factory = TypeVar("Factory", bound=type[ModelFactory])


class ModelFactoryRegistry:
    """The factories that `model_factory` can name."""

    _factories: ClassVar[dict[str, type[ModelFactory]]] = {}

    @classmethod
    def register(cls, name: str) -> Callable[[Factory], Factory]:
        def add(factory: Factory) -> Factory:
            cls._factories[name] = factory
            return factory

        return add

    @classmethod
    def get(cls, name: str) -> type[ModelFactory]:
        if not cls.has(name):
            raise OptionError(f"Unknown model_factory {name!r}. Registered: {', '.join(cls.entries())}.")
        return cls._factories[name]

    @classmethod
    def has(cls, name: str) -> bool:
        return name in cls._factories

    @classmethod
    def entries(cls) -> list[str]:
        return list(cls._factories)
