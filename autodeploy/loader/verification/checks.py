"""Verifies a program on the probe: as it is, and with a LoRA adapter."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.factories.weight_source import WeightSource
from autodeploy.graph import probe
from autodeploy.graph.hidden_states import find_layers
from autodeploy.graph.lazy_weights import Weight
from autodeploy.loader.verification.hidden_states import HiddenStateReference, check_hidden_states
from autodeploy.loader.verification.logits import ADAPTER_SLOT, LogitsVerifier
from autodeploy.ops.lora import Adapter, LoraTarget, LoraWeights
from autodeploy.quantization.quantized_weight import as_weight
from autodeploy.store.exported_model import ExportedGraph
from autodeploy.utils.dtypes import dtype_name

# The keys of `ExportedGraph.expected`, which are stored. Each names the weights that the logits were computed with.
_SERVED = "served"  # Quantized and rounded, as the program has them.
_FLOAT = "float"  # As the checkpoint has them, for a model that is quantized at load and has no sample of text.
_ADAPTED = "adapted"  # The served weights, with the test adapter merged in.
_HIDDEN = "hidden"  # With their layer ids after it: hidden states in place of logits, from the served weights.


class ModelVerifier:
    """Holds the logits of the model's own code for the probe, and compares a program with them.

    Attributes:
        graph: The model's graph with those logits in it. Once that is stored, a later start need not run the module.
    """

    def __init__(self, weights: WeightSource, check_ranks: Callable[[], None], layer_ids: Sequence[int] = ()) -> None:
        """Runs the module for whatever logits were not stored.

        Args:
            weights: The model.
            check_ranks: Raises if a rank has been lost.
            layer_ids: The hidden states that the program gives too.
        """
        self._layer_ids = layer_ids
        self._hidden_key = " ".join([_HIDDEN, *map(str, layer_ids)])
        self._weights = weights
        self._check_ranks = check_ranks
        graph = _without_stale_logits(weights)
        self._probe = graph.probe
        self._lora_targets: dict[str, LoraTarget] = {}
        if weights.lora_targets:
            self._lora_targets = {name: weights.lora_targets[name] for name in graph.adapted}
        self._adapter = _make_test_adapter(self._lora_targets)

        expected = dict(graph.expected)
        if not (expected or graph.sample) and weights.quant_types and not weights.model_source.model.kinds:
            expected[_FLOAT] = self._run_module(weights.read_original)
        if layer_ids and self._hidden_key not in expected:
            layers = find_layers(graph.new_plan())
            reference = HiddenStateReference(weights.model_source.export_info.forward, layers, layer_ids)
            rows = self._run_module(weights.read, reference)
            expected[self._hidden_key] = rows[:, : reference.width]
            expected.setdefault(_SERVED, rows[:, reference.width :])
        if _SERVED not in expected:
            expected[_SERVED] = self._run_module(weights.read)
        if self._lora_targets and _ADAPTED not in expected:
            expected[_ADAPTED] = self._run_module(self._read_adapted)
        self.graph = replace(graph, expected=expected)

    def verify(self, verifier: LogitsVerifier, block_size: int, rolls_back: bool = False) -> float:
        """Returns the largest error of any logprob, or raises `DeploymentError` if that is too large.

        With `rolls_back`, the probe also goes on from a recurrent state that was set aside, as requests will.
        """
        steps = probe.make_steps(self._probe, block_size, rolls_back=rolls_back)
        error = verifier.check(steps, self.graph.expected[_SERVED], partial(self._run_module, self._weights.read))
        if not self._lora_targets:
            return error
        steps = probe.make_steps(self._probe, block_size, ADAPTER_SLOT)
        run_adapted = partial(self._run_module, self._read_adapted)
        return max(error, verifier.check(steps, self.graph.expected[_ADAPTED], run_adapted, self._adapter))

    def verify_hidden_states(self, program: Program, block_size: int) -> None:
        """Raises `DeploymentError` if the program gives hidden states, and they are not the model's own."""
        if self._layer_ids:
            steps = probe.make_steps(self._probe, block_size)
            check_hidden_states(program, steps, self.graph.expected[self._hidden_key], self._layer_ids)

    def _run_module(self, read: Callable[[str], Weight], forward: probe.Forward | None = None) -> Tensor:
        def checked_read(name: str) -> Weight:
            self._check_ranks()
            return read(name)

        source = self._weights.model_source
        forward = forward or source.export_info.reference_forward or source.export_info.forward
        multiply = self._weights.kernels.multiply_quantized
        return probe.run_reference(self._probe, source.model.module, forward, checked_read, multiply)

    def _read_adapted(self, name: str) -> Weight:
        change = self._adapter.changes.get(name)
        if change is None:
            return self._weights.read(name)
        weight = as_weight(self._weights.read(name))
        if self._lora_targets[name].transposed:
            return change.merged(weight.T).T
        return change.merged(weight)


def _without_stale_logits(weights: WeightSource) -> ExportedGraph:
    """Returns the graph without the stored logits that were computed for another rounding or other LoRA targets."""
    exported = weights.exported
    graph = exported.graph
    assert graph
    expected = dict(graph.expected)

    rounding = None
    if weights.rounding not in (None, torch.float32, exported.dtype):
        rounding = dtype_name(weights.rounding)
    if rounding != graph.rounding:
        expected = {key: logits for key, logits in expected.items() if key == _FLOAT}

    adapted = graph.adapted
    has_adapted_logits = _ADAPTED in expected and weights.lora_targets.keys() >= set(adapted)
    if weights.lora_targets and not has_adapted_logits:
        expected.pop(_ADAPTED, None)
        # The reference cannot adapt one use of a tied weight alone.
        tied = {first_name for name, first_name in exported.names.items() if name != first_name}
        adapted = [name for name in weights.lora_targets if name not in tied]
    return replace(graph, expected=expected, rounding=rounding, adapted=adapted)


def _make_test_adapter(targets: Mapping[str, LoraTarget]) -> Adapter:
    """Returns an adapter of rank 2 that changes every target.

    Its values come from a formula, which must never change: the logits that are stored for it must hold on any machine.
    """
    changes = {}
    for name, target in targets.items():
        down = _pseudo_random(f"{name} down", 2, target.inputs) / target.inputs**0.5
        up = _pseudo_random(f"{name} up", target.outputs, 2) / 10
        gains = 1 + _pseudo_random(f"{name} gains", target.outputs) / 20
        changes[name] = LoraWeights(down, up, gains)
    return Adapter(b"verification", changes)


def _pseudo_random(seed: str, *shape: int) -> Tensor:
    offset = zlib.crc32(seed.encode()) % 1000
    indices = torch.arange(torch.Size(shape).numel(), dtype=torch.float64) + offset
    return indices.square().sin().float().view(shape)
