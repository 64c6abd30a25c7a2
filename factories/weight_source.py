"""Reads a model's weights in the form in which they are served."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import cast

import torch
from torch import Tensor

from autodeploy.errors import CheckpointError
from autodeploy.factories.base import ModelFactory, Part
from autodeploy.factories.model_source import ModelSource
from autodeploy.ops.lora import LoraTarget
from autodeploy.quantization.gptq import InputStatistics, quantized_with_feedback
from autodeploy.quantization.quantize import quantized
from autodeploy.quantization.quantized_weight import Kind, QuantizedWeight
from autodeploy.quantization.weight_kernels import WeightKernels
from autodeploy.store.exported_model import ExportedModel
from autodeploy.store.weights import StoredWeights

_QUANTIZED_AT_ONCE = 2**28  # Weights.


@dataclass(frozen=True, eq=False)
class WeightSource:
    """An opened model, with all that decides how its weights are quantized and rounded.

    It outlives start-up: LoRA adapters are read against it, and artifacts are written from it.
    """

    model_source: ModelSource
    exported: ExportedModel  # Its graph, if it has one, names the quantized weights.
    stored: StoredWeights | None  # Weights that are stored as they are served, and so need no work.
    device: torch.device  # Where weights are quantized.
    rounding: torch.dtype | None  # What the other weights are rounded to, if anything.
    lora_targets: Mapping[str, LoraTarget] = field(default_factory=dict)  # The weights that an adapter may change.
    # Whether a weight that has been quantized stays in memory after it is read. If not, a second read repeats the work.
    keeps_quantized: bool = True
    is_calibrated: bool = False  # Its weights were quantized with error feedback, which a read cannot repeat.
    _quantized: dict[str, dict[str, Tensor]] = field(default_factory=dict, repr=False)

    @property
    def factory(self) -> ModelFactory:
        return self.model_source.factory

    @property
    def quant_types(self) -> Mapping[str, str]:
        """The weights that are served quantized, each with its type."""
        if self.exported.graph is None:
            return {}
        return self.exported.graph.plan["coded"]

    def read(self, name: str, part: Part | None = None) -> Tensor | QuantizedWeight:
        """Returns a weight as it is served.

        Args:
            name: Its name in the module's state dict.
            part: The slice that is wanted. A quantized weight comes whole all the same.
        """
        weight = self._read_stored(name, part)
        if weight is None:
            weight = self._read_from_model(name, part)
        if self.rounding and isinstance(weight, Tensor) and weight.is_floating_point():
            return weight.to(self.rounding)
        return weight

    def read_original(self, name: str, part: Part | None = None) -> Tensor:
        """Returns a weight, or a part of it, in floats and as the factory has it."""
        return self.model_source.read_original(name, part)

    def check_unchanged(self) -> None:
        """Raises `CheckpointError` if a read after start-up might not give the weights that are being served."""
        self.model_source.check_unchanged()

    def release(self) -> None:
        """Drops all weights that can be made again on demand."""
        if not self.is_calibrated:
            self._quantized.clear()
        self.model_source.release()

    def _read_stored(self, name: str, part: Part | None) -> Tensor | QuantizedWeight | None:
        if self.stored is None or name not in self.stored:
            return None
        try:
            return self.stored.read(name, part)
        except CheckpointError:
            if self.factory.is_artifact:
                raise
            return None  # Another process has evicted the entry from the compile cache.

    def _read_from_model(self, name: str, part: Part | None) -> Tensor | QuantizedWeight:
        if name not in self.quant_types:
            return self.read_original(name, part)
        model = self.model_source.model
        if name in model.kinds:  # The checkpoint holds it quantized.
            return model.read_coded(name)
        assert self.exported.graph
        if name not in self._quantized:
            self.quantize(name)
        tensors = self._quantized[name]
        if not self.keeps_quantized:
            del self._quantized[name]
        quant_type = cast(Kind, self.quant_types[name])
        is_transposed = name in self.exported.graph.transposed
        return QuantizedWeight.from_stored(quant_type, tensors, is_transposed, self.kernels.unpack_nibbles)

    def quantize(self, name: str, inputs: InputStatistics | None = None) -> None:
        """Quantizes a weight, for `read` to return. With `inputs`, that is done with error feedback."""
        graph = self.exported.graph
        assert graph
        round_with = self.kernels.round_groups

        def read_matrix(part: Part | None = None) -> Tensor:
            weight = self.read_original(name, part)
            return weight.mT if name in graph.transposed else weight

        if inputs:
            result = quantized_with_feedback(read_matrix(), inputs, round_with)
        else:
            quant_type = cast(Kind, self.quant_types[name])
            input_scales = graph.input_scales.get(name)
            parts = [None] if name in graph.transposed else self._row_ranges(name)
            result = QuantizedWeight.concat(
                [quantized(read_matrix(part), quant_type, self.device, input_scales, round_with) for part in parts]
            )
        self._quantized[name] = result.stored(self.kernels.pack_nibbles)

    def _row_ranges(self, name: str) -> Sequence[Part | None]:
        """Splits a large matrix, such as the embeddings, so that it is never in memory whole beside its codes."""
        weight = attrgetter(name)(self.model_source.model.module)
        if weight.ndim != 2 or weight.numel() <= _QUANTIZED_AT_ONCE:
            return [None]
        height, depth = weight.shape
        step = max(1, _QUANTIZED_AT_ONCE // depth)
        return [(0, start, min(start + step, height)) for start in range(0, height, step)]

    @cached_property
    def kernels(self) -> WeightKernels:
        """The fastest ways to quantize on `device`, and to run the model's own code on the host."""
        if self.device.type != "cpu" or not self.quant_types:
            return WeightKernels()
        from autodeploy.backends.cpu.quantize import fastest_kernels  # A GPU machine need not load the C kernels.

        return fastest_kernels()
