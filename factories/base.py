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
    if isinstance(outputs, Tensor):
        return outputs
    return outputs[0]


@dataclass
class ExportInfo:
    """How to call the model for export and verification."""

    # (model, input_ids, position_ids) -> logits
    forward: Callable[[nn.Module, Tensor, Tensor], Tensor] = _plain_forward
    embedding: nn.Module | None = None  # The module whose output a step may replace with embeddings of its own.
    position_axes: int = 1  # Above 1, position_ids is [axes, batch, sequence].
    max_positions: int | None = None  # The longest sequence that the model is made for.
    run_piece: RunModuleCall | None = None  # For transformers mode. Without it, `forward` runs with no cache.
    vision: Vision | None = None  # For a model that takes images.
    is_two_way: bool = False  # Attention is bidirectional, as in a model that embeds.
    takes_hidden_states: bool = False  # Each step brings the output of `embedding` whole, as for a draft head.
    takes_token_types: bool = False  # Then `forward` may be given them as a fourth argument, shaped like the ids.
    reference_forward: Callable[..., Tensor] | None = None  # What verification calls, if that is not `forward`.


Part = tuple[int, int, int]  # Of a tensor: an axis, a start and a stop.
_NONE_QUANTIZED: Mapping[str, QuantizedWeight] = {}


def narrowed(tensor: Tensor, part: Part | None) -> Tensor:
    """Returns that part of the tensor as a view, or all of it for None."""
    if part is None:
        return tensor
    axis, start, stop = part
    return tensor.narrow(axis, start, stop - start)


class OpenModel:
    """A module, which need not hold its weights, and the way to read each entry of its state dict."""

    def __init__(
        self,
        module: nn.Module,
        read: Callable[[str], Tensor],
        dtype: torch.dtype,
        read_part: Callable[[str, Part], Tensor] | None = None,
        kinds: Mapping[str, str] | None = None,
        read_coded: Callable[[str], QuantizedWeight] = _NONE_QUANTIZED.__getitem__,
    ) -> None:
        """Wraps a module.

        Args:
            module: The model, which may be on the meta device.
            read: Gives an entry of the state dict by its name. It gives a quantized weight in floats.
            dtype: What most weights are stored in.
            read_part: Gives a part of an entry. Without it, a rank reads a weight whole and keeps its part.
            kinds: The names of the quantized weights, each with its `QuantizedWeight.kind`.
            read_coded: Gives one of those as it is stored.
        """
        self.places: Mapping[str, tuple[Path, str]] = {}  # The safetensors file and key of those stored as they are.
        self.kinds = dict(kinds or {})
        self.read_coded = read_coded
        self.module = module
        self.dtype = dtype
        self._read = read
        self._read_part = read_part

    def read(self, name: str, part: Part | None = None) -> Tensor:
        """Returns an entry of the state dict, or a part of it. A quantized weight comes in floats."""
        if part and self._read_part:
            return self._read_part(name, part)
        return narrowed(self._read(name), part)


def assign_weights(model: OpenModel, dtype_of: Callable[[str, Tensor], torch.dtype], device: torch.device) -> None:
    """Puts the weights into the module, one at a time. Tied weights stay tied.

    Args:
        model: The module, and the way to read its weights.
        dtype_of: Chooses the dtype of a floating-point weight, from its name and the module's placeholder for it.
        device: Where the weights go.
    """
    loaded: dict[int, Tensor] = {}  # By the id of the placeholder, which tied weights share.
    for name, placeholder in model.module.state_dict(keep_vars=True).items():
        if id(placeholder) not in loaded:
            dtype = dtype_of(name, placeholder) if placeholder.is_floating_point() else placeholder.dtype
            weight = model.read(name).to(device, dtype, copy=True)  # The file may be mapped, and change later.
            if isinstance(placeholder, nn.Parameter):
                weight = nn.Parameter(weight, requires_grad=False)
            loaded[id(placeholder)] = weight
        owner, _, attribute = name.rpartition(".")
        setattr(model.module.get_submodule(owner), attribute, loaded[id(placeholder)])


class ModelFactory(ABC):
    """A source of models: it builds a module, gives it its weights, and loads its tokenizer.

    A subclass needs only `_build_model` and `_load_checkpoint`. docs/internals/extending.md describes the other hooks.
    """

    blueprint: "ExportedModel | None" = None  # The exported model that an artifact holds. See `is_artifact`.
    tokenizer_class: str | None = None  # In transformers. The compile cache keeps it, as finding it takes a second.
    pooling: Pooling | None = None  # With it, the module gives hidden states in place of logits, and cannot generate.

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
        """Takes the options that describe the model. `LlmArgs.create_factory` passes them.

        Args:
            model: A name on the Hub, a folder, or whatever else the subclass understands.
            model_kwargs: Overrides of the model's config.
            tokenizer: The tokenizer's name or folder, if it is not the model's.
            tokenizer_kwargs: Keywords for loading the tokenizer.
            skip_loading_weights: Whether the module keeps its random weights.
            max_seq_len: The longest sequence, for a model that states no limit of its own.
            **kwargs: Options for other factories, such as `revision`, which are ignored here.
        """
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
        """The tokenizer's name or folder."""
        return self._tokenizer or self.model

    @property
    def source_revision(self) -> str | None:
        """The commit of a checkpoint from the Hub."""
        folder = Path(self.model)
        if folder.parent.name != "snapshots":
            return None
        return folder.name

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
        """Builds a module that maps `input_ids, position_ids`, both [batch, sequence], to logits or `(logits, ...)`."""

    @abstractmethod
    def _load_checkpoint(self, model: nn.Module, device: str) -> None:
        """Loads the checkpoint's weights into a module that `_build_model` has built."""

    def build_model(self, device: str) -> nn.Module:
        """Returns a new module on `device`, in evaluation mode and without the checkpoint's weights."""
        return self._build_model(device).eval()

    def load_or_random_init(self, model: nn.Module, device: str, disable_preload: bool = False) -> None:
        """Gives the module its weights. With `skip_loading_weights` it keeps the random ones that it was built with.

        Args:
            model: A module from `build_model`.
            device: Where the weights go.
            disable_preload: Ignored. It is accepted for code that was written for AutoDeploy's factories.
        """
        if not self.skip_loading_weights:
            self._load_checkpoint(model, device)

    def open_model(self) -> OpenModel:
        """Returns the module for graph mode, with the way to read its weights.

        This default loads the model whole. A factory for big models reads the weights one at a time instead.
        """
        module = self.build_model("cpu")
        self.load_or_random_init(module, "cpu")
        weights = module.state_dict()
        largest = max(weights.values(), key=Tensor.numel)
        return OpenModel(module, weights.__getitem__, largest.dtype)

    def load_model(self, dtype: torch.dtype, device: torch.device) -> nn.Module:
        """Returns a new module that holds all its weights and computes in `dtype`, for transformers mode."""
        model = self.open_model()
        assign_weights(model, lambda name, placeholder: dtype, device)
        return model.module.to(device, dtype)

    def get_export_infos(self, model: nn.Module) -> list[ExportInfo]:
        """Returns how to call the module. The list has one entry, for the text model."""
        return [ExportInfo(max_positions=self.max_seq_len)]

    def prefetch_checkpoint(self, force: bool = False, skip_loading_weights: bool | None = None) -> None:  # noqa: B027
        """Makes the checkpoint's files local."""

    def init_tokenizer(self) -> Any:
        """Returns a transformers tokenizer, or None if prompts are token ids."""
        return None

    def init_processor(self) -> Any:
        """Returns the transformers processor of a model that takes images, or None."""
        return None

    def init_input_processor(self, base: Any) -> Any:
        """Returns what turns a prompt into token ids. `base` is the standard `ADInputProcessor`, to use or to wrap."""
        mixin_hook = getattr(super(), "init_input_processor", None)  # A mixin may come after this class.
        if mixin_hook:
            return mixin_hook(base)
        return base

    def get_eos_token_ids(self) -> list[int]:
        """Returns the ids that end an answer, besides the tokenizer's."""
        return []

    def get_generation_config(self) -> dict[str, Any] | None:
        """Returns the model's sampling defaults, under the keys of generation_config.json. None if they are lost."""
        return {}

    def get_quant_config(self) -> dict[str, Any]:
        """Returns how the checkpoint is quantized, if it is. `open_model` must then name the quantized weights."""
        return {}

    def get_sharding_config(self) -> dict[str, Any]:
        """Returns what the model's authors say about sharding it.

        It is kept for code that was written for AutoDeploy's factories. The engine does not call it.
        """
        return {}

    def get_example_inputs(self) -> dict[str, Tensor]:
        """Returns arguments with which the module can be called.

        It is kept for code that was written for AutoDeploy's factories. The engine does not call it.
        """
        return {"input_ids": torch.zeros(1, 4, dtype=torch.long), "position_ids": torch.arange(4).unsqueeze(0)}

    def get_cache_config_updates(self) -> dict[str, Any]:
        """Returns the model's own defaults for fields of `KvCacheConfig`."""
        return {}


Factory = TypeVar("Factory", bound=type[ModelFactory])


class ModelFactoryRegistry:
    """The factories that `model_factory` can name."""

    _factories: ClassVar[dict[str, type[ModelFactory]]] = {}

    @classmethod
    def register(cls, name: str) -> Callable[[Factory], Factory]:
        """Returns a class decorator that registers a factory under `name`, in place of any that has that name."""

        def add(factory: Factory) -> Factory:
            cls._factories[name] = factory
            return factory

        return add

    @classmethod
    def get(cls, name: str) -> type[ModelFactory]:
        """Returns the factory of that name, or raises `OptionError`."""
        if not cls.has(name):
            raise OptionError(f"Unknown model_factory {name!r}. Registered: {', '.join(cls.entries())}.")
        return cls._factories[name]

    @classmethod
    def has(cls, name: str) -> bool:
        """Returns whether a factory is registered under that name."""
        return name in cls._factories

    @classmethod
    def entries(cls) -> list[str]:
        """Returns the names of all registered factories."""
        return list(cls._factories)
