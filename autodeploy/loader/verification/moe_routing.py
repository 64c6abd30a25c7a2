"""Verification of a mixture of experts, where rounding alone can hand a token to another expert.

A router's near tie moves logprobs by far more than rounding does. So after a mismatch the reference runs again, and
takes the deployment's choice for those few tokens. The comparison then has to hold at the usual tolerance.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autodeploy.backends.program import Observer
from autodeploy.errors import DeploymentError
from autodeploy.factories.weight_source import WeightSource
from autodeploy.plan import Node

_SAME_TOKEN = 0.1  # Inputs of a layer that lie closer than this share of their length belong to one token.
_TIES_PER_EPS = 20  # The share of choices that may differ, in units of the precision's rounding error.
_FEWEST_TIES = 0.002


class _Choices(NamedTuple):
    """One layer's, with a row for each token."""

    x: Tensor
    ids: Tensor
    weights: Tensor


def verify_with_ties(
    check: Callable[[Tensor, Observer | None], float],
    expected: Tensor,
    run_reference: Callable[[], Tensor],
    precision: torch.dtype,
    source: WeightSource,
) -> float:
    """`check` runs the program against what the reference gave, with an observer, and returns the error or raises."""
    try:
        return check(expected, None)
    except DeploymentError:
        if source.factory.blueprint and not source.factory.has_config:
            raise
        if not (modules := [module for module in source.model.module.modules() if hasattr(module, "_apply_gate")]):
            raise
    layers: dict[Node, list[_Choices]] = {}
    with suppress(DeploymentError):
        check(expected, _recorder(layers))
    with _following(
        modules, [_Choices(*map(torch.cat, zip(*calls, strict=True))) for calls in layers.values()], precision
    ):
        expected = run_reference()
    return check(expected, None)


def _recorder(layers: dict[Node, list[_Choices]]) -> Observer:
    """An observer that adds each call's choices to `layers`."""
    routed: list[Tensor] = []

    def observe(node: Node, operand: Callable[[str], Tensor]) -> None:
        if node.op == "expert_linear" and node["ids"] and not routed:
            routed.extend(operand(name).to("cpu", torch.float32, copy=True) for name in ("x", "ids"))
        elif node.op == "mix":
            weights = operand("weights").to("cpu", torch.float32, copy=True)
            layers.setdefault(node, []).append(_Choices(routed[0], routed[1].long(), weights))
            routed.clear()

    return observe


@contextmanager
def _following(modules: list[nn.Module], layers: list[_Choices], precision: torch.dtype) -> Iterator[None]:
    calls = compared = differing = 0

    def follow(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal calls, compared, differing
        (x, ids, weights), ours = (*args, *kwargs.values()), layers[calls % len(layers)]
        distances = torch.cdist(x, ours.x)
        gaps, nearest = distances.min(1)
        is_known = (gaps < _SAME_TOKEN * x.norm(dim=1)) & (gaps <= distances.amin(0)[nearest])
        missed = (ours.ids[nearest].unsqueeze(1) != ids.unsqueeze(2)).all(2) & is_known.unsqueeze(1)
        calls = calls + 1
        compared = compared + int(is_known.sum()) * ids.shape[1]
        differing = differing + int(missed.sum())
        is_tie = missed.any(1, keepdim=True)
        return (x, ours.ids[nearest].where(is_tie, ids), ours.weights[nearest].where(is_tie, weights)), {}

    with ExitStack() as undo:
        for module in modules if layers else ():
            undo.enter_context(module.register_forward_pre_hook(follow, with_kwargs=True))
        yield
    check_share_of_ties(differing, compared, precision)


def check_share_of_ties(differing: int, compared: int, precision: torch.dtype) -> None:
    allowed = max(_FEWEST_TIES, _TIES_PER_EPS * torch.finfo(precision).eps)
    if differing > max(1, allowed * compared):
        raise DeploymentError(f"verification failed: {differing} of {compared} choices of experts differ from its own")
