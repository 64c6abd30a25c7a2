"""Verification of a mixture of experts, where rounding alone can send a token to another expert.

A router's near tie moves logprobs by far more than rounding does. So after a mismatch the reference runs again, and
takes the program's choice for those few tokens. The comparison then has to hold at the usual tolerance.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autodeploy.backends.program import Observer
from autodeploy.errors import DeploymentError
from autodeploy.factories.model_source import ModelSource
from autodeploy.plan import Node

_SAME_TOKEN = 0.1  # Inputs of a layer that lie closer than this share of their length belong to one token.
_TIES_PER_EPS = 20  # The share of choices that may differ, in units of the precision's rounding error.
_MIN_SHARE_OF_TIES = 0.002  # That share in the finest precision.


class _Routing(NamedTuple):
    """What one layer's router did, with a row for each token."""

    inputs: Tensor
    expert_ids: Tensor
    weights: Tensor


def verify_with_ties(
    check: Callable[[Tensor, Observer | None], float],
    expected: Tensor,
    run_reference: Callable[[], Tensor],
    precision: torch.dtype,
    source: ModelSource,
) -> float:
    """Runs a check, and repeats it against a reference that follows the program's routing if it fails.

    Args:
        check: Runs the program under an observer and compares it with some logits. It returns the error or raises.
        expected: The logits of the model's own code.
        run_reference: Computes those again.
        precision: The narrowest dtype that the program's values pass through.
        source: The holder of the module that `run_reference` runs.

    Returns:
        The largest error of any logprob.
    """
    try:
        return check(expected, None)
    except DeploymentError:
        experts_modules = _experts_modules(source)
        if not experts_modules:
            raise

    recorder = _RoutingRecorder()
    with suppress(DeploymentError):
        check(expected, recorder.observe)
    follower = _RoutingFollower(recorder.layers())
    with ExitStack() as undo:
        if follower.layers:
            for module in experts_modules:
                undo.enter_context(module.register_forward_pre_hook(follower.reroute, with_kwargs=True))
        expected = run_reference()
    check_share_of_ties(follower.num_differing, follower.num_choices, precision)
    return check(expected, None)


def check_share_of_ties(num_differing: int, num_choices: int, precision: torch.dtype) -> None:
    """Raises `DeploymentError` if more choices of experts differ than near ties can explain."""
    allowed_share = max(_MIN_SHARE_OF_TIES, _TIES_PER_EPS * torch.finfo(precision).eps)
    if num_differing > max(1, allowed_share * num_choices):
        raise DeploymentError(
            f"verification failed: {num_differing} of {num_choices} choices of experts differ from its own"
        )


def _experts_modules(source: ModelSource) -> list[nn.Module]:
    """Returns the submodules that hold a layer's experts, as transformers builds them."""
    if not source.factory.can_build_model:
        return []
    return [module for module in source.model.module.modules() if hasattr(module, "_apply_gate")]


class _RoutingRecorder:
    """Observes a program's ops, and keeps the routing of each MoE layer."""

    def __init__(self) -> None:
        self._calls: dict[Node, list[_Routing]] = {}  # By the layer's `mix` op.
        self._routed: tuple[Tensor, Tensor] | None = None  # The inputs and expert ids of the layer that is running.

    def observe(self, node: Node, operand: Callable[[str], Tensor]) -> None:
        def copy_of(name: str) -> Tensor:
            return operand(name).to("cpu", torch.float32, copy=True)

        if node.op == "expert_linear" and node["ids"] and self._routed is None:
            self._routed = (copy_of("x"), copy_of("ids").long())
        elif node.op == "mix":
            assert self._routed
            inputs, expert_ids = self._routed
            self._calls.setdefault(node, []).append(_Routing(inputs, expert_ids, copy_of("weights")))
            self._routed = None

    def layers(self) -> list[_Routing]:
        """Returns each layer's routing over all steps."""
        return [
            _Routing(
                inputs=torch.cat([call.inputs for call in calls]),
                expert_ids=torch.cat([call.expert_ids for call in calls]),
                weights=torch.cat([call.weights for call in calls]),
            )
            for calls in self._calls.values()
        ]


class _RoutingFollower:
    """Makes the reference take the program's experts for the tokens where the two differ, and counts those."""

    def __init__(self, layers: list[_Routing]) -> None:
        self.layers = layers
        self.num_choices = 0
        self.num_differing = 0
        self._num_calls = 0

    def reroute(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The forward pre-hook of an experts module."""
        operands = list(args) + list(kwargs.values())
        inputs, expert_ids, weights = operands
        program = self.layers[self._num_calls % len(self.layers)]
        self._num_calls += 1

        # The two run the tokens in different orders, so a token is found by its input to the layer.
        distances = torch.cdist(inputs, program.inputs)
        gaps, nearest = distances.min(1)
        is_found = (gaps < _SAME_TOKEN * inputs.norm(dim=1)) & (gaps <= distances.amin(0)[nearest])
        program_ids = program.expert_ids[nearest]
        is_missed = (program_ids.unsqueeze(1) != expert_ids.unsqueeze(2)).all(2) & is_found.unsqueeze(1)
        self.num_choices += int(is_found.sum()) * expert_ids.shape[1]
        self.num_differing += int(is_missed.sum())

        is_tie = is_missed.any(1, keepdim=True)
        new_ids = program_ids.where(is_tie, expert_ids)
        new_weights = program.weights[nearest].where(is_tie, weights)
        return (inputs, new_ids, new_weights), {}
