"""Verifies that the hidden states which a program gives are those of the layers that were asked for."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.backends.program import Program
from autodeploy.core.step_input import StepInput
from autodeploy.errors import DeploymentError
from autodeploy.graph.hidden_states import AFTER_NORM, Layers
from autodeploy.graph.probe import FLOAT32_TOLERANCE, Forward

_TOLERANCE_PER_EPS = 16  # Of a state's relative error, in units of the precision's rounding error.


class HiddenStateReference:
    """Calls the model's own code so that each row of its result has some hidden states before the logits.

    Attributes:
        width: How many columns those states took in the last call.
    """

    def __init__(self, forward: Forward, layers: Layers, layer_ids: Sequence[int]) -> None:
        self.width = 0
        self._forward = forward
        self._layers = layers
        self._layer_ids = layer_ids

    def __call__(self, model: Any, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        states: dict[int, Tensor] = {}

        def keep_input(layer_id: int, module: nn.Module, args: Any, kwargs: Any) -> None:
            states[layer_id] = args[0] if args else kwargs["hidden_states"]

        def keep_output(layer_id: int, module: nn.Module, args: Any, output: Any) -> None:
            states[layer_id] = output if isinstance(output, Tensor) else output[0]

        layers = model.get_submodule(self._layers.path)
        with ExitStack() as hooks:
            for layer_id in self._layer_ids:
                if layer_id == self._layers.length:
                    hooks.enter_context(layers[layer_id - 1].register_forward_hook(partial(keep_output, layer_id)))
                    continue
                reader = model.get_output_embeddings() if layer_id == AFTER_NORM else layers[layer_id]
                hooks.enter_context(reader.register_forward_pre_hook(partial(keep_input, layer_id), with_kwargs=True))
            logits = self._forward(model, input_ids, position_ids)
        if any(states[layer_id].shape[:-1] != input_ids.shape for layer_id in self._layer_ids):
            raise DeploymentError("its layers pass on more than one hidden state for each token")
        self.width = sum(state.shape[-1] for state in states.values())
        return torch.cat([*(states[layer_id] for layer_id in self._layer_ids), logits], dim=-1)


def check_hidden_states(program: Program, steps: list[StepInput], expected: Tensor, layer_ids: Sequence[int]) -> None:
    """Compares the hidden states of the steps' `logit_rows` with those of the model's own code.

    The logits have shown that the layers compute the right values. So this need only tell one state from another, and
    goes by the median row, which no near tie between experts moves.

    Raises:
        DeploymentError: A state is another, or has another width.
    """
    rows = []
    for step in steps:
        program.forward(step, exact=True)
        rows.append(program.hidden_states[: len(step.token_ids)].cpu()[step.logit_rows.tolist()].float())
    actual = torch.cat(rows)
    if actual.shape != expected.shape:
        raise DeploymentError("verification failed: its hidden states have another width than the model's own")
    allowed = max(FLOAT32_TOLERANCE, _TOLERANCE_PER_EPS * torch.finfo(program.precision).eps)
    count = len(layer_ids)
    for layer_id, state, reference in zip(layer_ids, actual.chunk(count, 1), expected.chunk(count, 1), strict=True):
        error = float(((state - reference).norm(dim=1) / reference.norm(dim=1)).median())
        if not error <= allowed:
            raise DeploymentError(
                f"verification failed: its hidden state {layer_id} differs from the model's own by {error:.1%}, and"
                f" {allowed:.1%} is allowed"
            )
