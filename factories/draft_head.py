"""What the factories of draft heads share. A draft head proposes tokens from its target model's hidden states."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.errors import OptionError
from autodeploy.factories.base import ExportInfo, ModelFactory, OpenModel, Part
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.factories.checkpoint import Checkpoint
from autodeploy.factories.random_weights import random_weights
from autodeploy.graph.probe import stand_in_states
from autodeploy.quantization.quantized_weight import QuantizedWeight

_OWN = "draft_head."  # The names of a head's own weights start with this.

RunHead = Callable[[Any, Tensor, Tensor, Tensor], Tensor]  # (head, input_ids, position_ids, hidden_states) -> logits


class _StandInStates(nn.Module):
    """Gives the hidden states that a head is verified on. In its plan, each step brings them instead."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, input_ids: Tensor) -> Tensor:
        return stand_in_states(input_ids, self.width)


class HeadModule(nn.Module):
    """A draft head as a model of token ids and positions, which is what start-up captures and verifies.

    Args:
        head: The head's layers.
        run: Calls them.
        lm_head: The layer that gives its logits.
        input_width: The width of the hidden states that it takes.
        target: The target model. Its submodules that are also the head's keep their names, so that the two programs
            can share those weights.
    """

    def __init__(self, head: nn.Module, run: RunHead, lm_head: nn.Module, input_width: int, target: nn.Module) -> None:
        super().__init__()
        own_modules = set(head.modules())
        for path, module in target.named_modules():
            if module in own_modules and next(module.parameters(recurse=False), None) is not None:
                self._add_at(path, module)
        self.draft_head = head
        self.stand_in_states = _StandInStates(input_width)
        self._run = run
        self.get_output_embeddings = lambda: lm_head

    def _add_at(self, path: str, module: nn.Module) -> None:
        *parents, name = path.split(".")
        owner: nn.Module = self
        for parent in parents:
            if not hasattr(owner, parent):
                owner.add_module(parent, nn.Module())
            owner = owner.get_submodule(parent)
        owner.add_module(name, module)

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        return self._run(self.draft_head, input_ids, position_ids, self.stand_in_states(input_ids))


def is_borrowed(name: str) -> bool:
    """Whether a weight in a head's plan is the target's."""
    return not name.startswith(_OWN)


class DraftHeadFactory(ModelFactory):
    """The factory of a draft head. Making one checks the configs, and needs no weights.

    Attributes:
        target: The factory of the model that it drafts for.
        target_layer_ids: The target's hidden states that it reads, as `graph.hidden_states` names them.
        own_layer_id: Its own hidden state, which it reads for each further token of a draft.
    """

    target_layer_ids: tuple[int, ...]
    own_layer_id: int

    def __init__(self, name: str, target: ModelFactory, skip_loading_weights: bool) -> None:
        super().__init__(name, skip_loading_weights=skip_loading_weights)
        if not isinstance(target, AutoModelForCausalLMFactory) or not target.can_build_model:
            raise OptionError("It needs a target that transformers can build. Use another decoding_type.")
        self.target = target

    @property
    def is_cacheable(self) -> bool:
        return self.target.is_builtin

    @abstractmethod
    def _build_head(self, target_module: Any) -> HeadModule:
        """Builds the head on the meta device."""

    @abstractmethod
    def _open_checkpoint(self, head: Any, target_module: Any) -> Checkpoint:
        """Matches the stored tensors to the head, from which the target's submodules have been taken out."""

    def token_ids(self) -> Tensor | None:
        """Returns the target's token for each of the head's logits, or None if the two have the same."""
        return None

    def _build_model(self, device: str) -> nn.Module:
        return self._build_head(self.target.build_model("meta"))

    def _load_checkpoint(self, model: nn.Module, device: str) -> None:
        read = self.open_model().read
        model.load_state_dict({name: read(name) for name in model.state_dict()}, assign=True)
        model.to(device)

    def open_model(self) -> OpenModel:
        target = self.target.open_model()
        module = self._build_head(target.module).eval()
        first_names: dict[int, str] = {}  # Tied weights are one object, and the target's names come first.
        weights = module.state_dict(keep_vars=True)
        names = {name: first_names.setdefault(id(weight), name) for name, weight in weights.items()}
        own = self._open_own(module.draft_head, target)

        def locate(name: str) -> tuple[OpenModel, str]:
            if is_borrowed(names[name]):
                return target, names[name]
            return own, names[name].removeprefix(_OWN)

        def read(name: str, part: Part | None = None) -> Tensor:
            source, source_name = locate(name)
            return source.read(source_name, part)

        def read_coded(name: str) -> QuantizedWeight:
            source, source_name = locate(name)
            return source.read_coded(source_name)

        located = {name: locate(name) for name in names}
        kinds = {name: source.kinds[key] for name, (source, key) in located.items() if key in source.kinds}
        return OpenModel(module, read, target.dtype, read, kinds, read_coded)

    def _open_own(self, head: nn.Module, target: OpenModel) -> OpenModel:
        if self.skip_loading_weights:
            return OpenModel(head, random_weights(head, target.dtype), target.dtype)
        target_modules = set(target.module.modules())
        borrowed = {name: module for name, module in head.named_children() if module in target_modules}
        _set_children(head, dict.fromkeys(borrowed))
        checkpoint = self._open_checkpoint(head, target.module)
        _set_children(head, borrowed)

        def read(name: str, part: Part | None = None) -> Tensor:
            return _in_type_of_target(checkpoint.read(name, part), target.dtype)

        return OpenModel(head, read, target.dtype, read, checkpoint.quant_types, checkpoint.read_quantized)

    def get_cache_config_updates(self) -> dict[str, Any]:
        """Returns the target's, since the two must have blocks of one size."""
        return self.target.get_cache_config_updates()

    def get_export_infos(self, model: Any) -> list[ExportInfo]:
        return [ExportInfo(embedding=model.stand_in_states, takes_hidden_states=True)]


def _set_children(module: nn.Module, children: Mapping[str, nn.Module | None]) -> None:
    for name, child in children.items():
        setattr(module, name, child)


def _in_type_of_target(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Heads are often saved in float32, as they were trained. Their matrices would then take twice the time to read."""
    if weight.is_floating_point() and weight.ndim > 1:
        return weight.to(dtype)
    return weight
