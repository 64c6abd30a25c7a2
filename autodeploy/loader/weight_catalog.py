"""The weights that a loaded model serves: their names and shapes, which are fused, and how to read the originals."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from autodeploy.backends.plan_weights import PlanWeights
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Report
from autodeploy.errors import CheckpointError
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.factories.weight_source import WeightSource
from autodeploy.loader import planning
from autodeploy.loader.compile_cache import CompileCacheEntry
from autodeploy.loader.opening import open_model
from autodeploy.plan import Plan, in_order
from autodeploy.quantization.quantized_weight import QuantizedWeight
from autodeploy.utils.tensors import release_freed

Weight = Tensor | QuantizedWeight
Group = frozenset[str]  # Weights that go into the same constants, such as Q, K and V. They are written together.


class WeightCatalog:
    """What an update has to know about a loaded model. Tied weights go by the first of their names.

    Args:
        args: The options that the model was loaded with.
        source: Its weights, as they were then.
        takes_images: Whether its vision encoder is served.

    Attributes:
        plans: The plan of each rank. There is none in transformers mode.
        placeholders: For each weight that is served, a tensor on the meta device with its shape.
        groups: The group of each weight of the program.
        encoder_names: The entries of the state dict that the vision encoder reads, in graph mode.
    """

    def __init__(self, args: LlmArgs, source: WeightSource, takes_images: bool) -> None:
        self.args = args
        self.source = replace(source, keeps_quantized=source.is_calibrated)
        self.names = source.exported.names
        self.plans: list[Plan] = []
        graph = source.exported.graph
        self.encoder_names: list[str] = []
        if graph:
            self.plans = planning.shard(args, source.exported, args.tensor_parallel_size, Report(args.model)).plans
            nodes = [node for node in in_order(graph.new_plan().output) if node.op == "weight"]
            self.placeholders = {x["name"]: torch.empty(x.shape, dtype=x.dtype, device="meta") for x in nodes}
            self.groups = _merged(names for plan in self.plans for names in PlanWeights(plan).names.values())
            if takes_images:
                self._add_encoder()
        else:
            state_dict = self.module.state_dict()
            self.placeholders = {name: state_dict[name].to("meta") for name in self.names.values()}
            self.groups = {name: Group([name]) for name in self.placeholders}
        self._stored_dtypes: dict[str, torch.dtype] = {}

    def _add_encoder(self) -> None:
        (info,) = self.source.factory.get_export_infos(self.module)
        assert info.vision
        for name, tensor in self.module.state_dict().items():
            if name.rpartition(".")[0] in info.vision.encoder_parts:
                self.encoder_names.append(name)
                self.placeholders[self.names[name]] = tensor.to("meta")

    @cached_property
    def module(self) -> nn.Module:
        """The model's module, without weights."""
        return self.source.factory.build_model("meta")

    def is_unused(self, key: str) -> bool:
        """Whether loading skips a key that the module lacks, such as an old buffer's or one of an MTP layer."""
        patterns = getattr(self.module, "_keys_to_ignore_on_load_unexpected", None) or ()
        return any(re.search(pattern, key) for pattern in patterns) or key in self._unused_keys

    @cached_property
    def _unused_keys(self) -> set[str]:
        factory = self.source.factory
        if not isinstance(factory, AutoModelForCausalLMFactory):
            return set()
        try:
            return factory.unused_keys(self.module)
        except CheckpointError:  # The trainer has removed it.
            return set()

    def read(self, names: Iterable[str]) -> dict[str, Weight]:
        """Returns these weights as they were loaded.

        Raises:
            CheckpointError: The checkpoint has changed since.
        """
        self.source.check_unchanged()
        return {name: self.source.read(name) for name in names}

    def release(self) -> None:
        """Drops the modules, which hold all weights if they come from a user's factory, and the scratch of updates."""
        self.source.release()
        vars(self).pop("module", None)
        release_freed()

    def stored_dtype(self, name: str) -> torch.dtype | None:
        """Returns the type that a weight has in the checkpoint, or None if that has been overwritten."""
        if name not in self._stored_dtypes:
            try:
                self.source.check_unchanged()
            except CheckpointError:
                return None
            first_row = (0, 0, 1) if self.placeholders[name].ndim else None
            self._stored_dtypes[name] = self.source.read_original(name, first_row).dtype
        return self._stored_dtypes[name]


def open_cached_source(args: LlmArgs) -> WeightSource | None:
    """Opens the weights of a model that has started from a snapshot. None if its graph has left the compile cache."""
    factory = args.create_factory()
    factory.prefetch_checkpoint()
    source = open_model(args, factory, CompileCacheEntry(args, factory))
    if source.exported.graph is None:
        return None
    rounding = getattr(torch, args.dtype) if args.dtype in ("float16", "bfloat16") else None
    return WeightSource(source, source.exported, source.stored, torch.device("cpu"), rounding)


def _merged(sets: Iterable[set[str]]) -> dict[str, Group]:
    """Joins the sets that overlap, and returns the one that each name ends up in."""
    groups: dict[str, Group] = {}
    for names in sets:
        group = Group(names).union(*(groups.get(name, ()) for name in names))
        groups |= dict.fromkeys(group, group)
    return groups
