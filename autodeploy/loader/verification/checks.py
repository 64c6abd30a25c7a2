"""Holds a program against the module on the probe: as it is, with an adapter, and for the cost of quantizing."""

import zlib
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.errors import DeploymentError
from autodeploy.factories.weight_source import WeightSource
from autodeploy.graph import probe as verify
from autodeploy.loader.verification.logits import LogitsVerifier
from autodeploy.ops.lora import Adapter, LoraTarget, LoraWeights
from autodeploy.quantization.quantized_weight import as_weight
from autodeploy.utils.dtypes import dtype_name

_SERVED = "served"
_FLOAT = "float"
_ADAPTED = "adapted"


class ModelVerifier:
    def __init__(
        self, source: WeightSource, adaptable: Mapping[str, LoraTarget], check_ranks: Callable[[], None]
    ) -> None:
        """Runs the module for whatever logits the blueprint lacks."""
        assert source.blueprint.graph
        self._source = source
        self._graph = source.blueprint.graph
        self._check_ranks = check_ranks
        names = source.blueprint.names
        tied = {first for name, first in names.items() if name != first}  # The reference cannot adapt one use alone.
        graph = self._graph
        expected = self._graph.expected
        is_narrower = source.rounding not in (None, torch.float32, source.blueprint.dtype)
        rounding = dtype_name(source.rounding) if source.rounding and is_narrower else None
        if rounding != graph.rounding:
            graph.rounding = rounding
            for key in expected.keys() - {_FLOAT}:
                del expected[key]
        if adaptable and not (_ADAPTED in expected and adaptable.keys() >= set(graph.adapted)):
            expected.pop(_ADAPTED, None)
            graph.adapted = [name for name in adaptable if name not in tied]
        self._adaptable = {name: adaptable[name] for name in graph.adapted if adaptable}
        self._adapter = _trial_adapter(self._adaptable)
        self._runs = {_SERVED: partial(self._run, self._read_served)}
        self._runs |= {_ADAPTED: partial(self._run, self._read_adapted)} if self._adaptable else {}
        if not expected and source.kinds and not source.model.kinds:
            expected[_FLOAT] = self._run(source.read_original)
        expected |= {key: run() for key, run in self._runs.items() if key not in expected}

    def _run(self, read: Callable[[str], Tensor]) -> Tensor:
        def checked(name: str) -> Tensor:
            self._check_ranks()
            return read(name)

        return verify.run_reference(self._graph.probe, self._source.model.module, self._source.info.forward, checked)

    def _read_served(self, name: str) -> Tensor:
        return as_weight(self._source.read(name))

    def _read_adapted(self, name: str) -> Tensor:
        weight = self._read_served(name)
        change = self._adapter.changes.get(name)
        if change is None:
            return weight
        return change.merged(weight.T).T if self._adaptable[name].transposed else change.merged(weight)

    def verify(self, verifier: LogitsVerifier, block_size: int) -> float:
        """The largest error of any logprob."""
        errors = []
        for slot, (key, run) in enumerate(self._runs.items()):
            steps = verify.make_steps(self._graph.probe, block_size, slot)
            errors.append(verifier.check(steps, self._graph.expected[key], run, self._adapter if slot else None))
        return max(errors)

    def quantization_error(self, program: Program, block_size: int) -> dict[str, float]:
        """Of the program as it serves, against the float model. For a quantized checkpoint, that has its values."""
        floats = self._graph.expected.get(_FLOAT, self._graph.expected[_SERVED])
        logits = verify.run_program(self._graph.probe, program.forward, block_size)
        if (logits.isfinite() != floats.isfinite()).any():  # Only this run has the kernels that round their inputs.
            raise DeploymentError("verification failed: with rounded activations, some logits are not finite")
        ours = verify.logprobs(logits)
        theirs = verify.logprobs(floats)
        return {
            "kl_divergence": max(0, float((theirs.exp() * (theirs - ours)).sum(-1).mean())),
            "mean_logprob_error": float((ours - theirs).abs().mean()),
            "max_logprob_error": float((ours - theirs).abs().max()),
            "same_top_token": float((ours.argmax(-1) == theirs.argmax(-1)).float().mean()),
        }


def _trial_adapter(matrices: Mapping[str, LoraTarget]) -> Adapter:
    """Its values come from a formula, since the logits that are stored for it must hold on any machine."""

    def waves(name: str, *shape: int) -> Tensor:
        places = torch.arange(torch.Size(shape).numel(), dtype=torch.float64) + zlib.crc32(name.encode()) % 1000
        return places.square().sin().float().view(shape)

    changes = {
        name: LoraWeights(
            waves(f"{name} down", 2, matrix.inputs) / matrix.inputs**0.5,
            waves(f"{name} up", matrix.outputs, 2) / 10,
            1 + waves(f"{name} gains", matrix.outputs) / 20,
        )
        for name, matrix in matrices.items()
    }
    return Adapter(b"trial", changes)
