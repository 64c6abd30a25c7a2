"""Runs a classifier so that each token gets the logits that the head would give if it read that token.

A graph has a row for each token, and no op that picks a token out of a text. So the engine picks the row, and only that
row runs through the head.
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autodeploy.core.module_call import ModuleCall
from autodeploy.errors import DeploymentError
from autodeploy.factories.pooling_factory import module_inputs
from autodeploy.ops.pooling import Head

_TOLERANCE = 1e-3  # Between two runs of the same float32 code, whose matmuls have other shapes.


class _LogitsFoundError(Exception):
    """Ends a run of the module before it picks a token. A decoder with no pad token cannot do that in a batch."""


def for_each_token(
    head: Head, model: Any, input_ids: Tensor, position_ids: Tensor, token_types: Tensor | None = None
) -> Tensor:
    """Returns [batch, token, values]: the logits of the labels, and then the normalized hidden state.

    The hidden state is there for verification, which compares logprobs. Those of a single logit are always 0.
    """
    found: dict[str, Tensor] = {}

    def keep_hidden_states(module: nn.Module, inputs: Any, output: Any) -> None:
        found["hidden"] = output[0]
        if head.reads == "first":  # Each token becomes the first of a text of its own.
            output["last_hidden_state"] = output[0].flatten(0, 1).unsqueeze(1)

    def keep_logits(module: nn.Module, inputs: Any, output: Tensor) -> None:
        found["logits"] = output
        if not torch.compiler.is_exporting():  # No exception may pass the tracer, and the plan drops the rest anyway.
            raise _LogitsFoundError

    body, last_layer = _find_parts(model, len(head.labels))
    with (
        body.register_forward_hook(keep_hidden_states),
        last_layer.register_forward_hook(keep_logits),
        suppress(_LogitsFoundError),
    ):
        _call(model, input_ids, position_ids, token_types)
    if len(found) < 2 or found["logits"].numel() != input_ids.numel() * len(head.labels):
        raise _not_one_token()
    hidden = functional.layer_norm(found["hidden"], found["hidden"].shape[-1:])
    return torch.cat([found["logits"].view(*input_ids.shape, -1), hidden], dim=-1)


def checked(
    head: Head, model: nn.Module, input_ids: Tensor, position_ids: Tensor, token_types: Tensor | None = None
) -> Tensor:
    """Returns the result of `for_each_token`, once the unmodified module has given the same for the first text."""
    rows = for_each_token(head, model, input_ids, position_ids, token_types)
    first_types = None if token_types is None else token_types[:1]
    expected = _call(model, input_ids[:1], position_ids[:1], first_types).logits[0]
    pooling = head.start(input_ids[0].tolist())
    pooling.add(rows[0, pooling.rows_from :], pooling.length)
    logits = pooling.result()
    if logits.shape != expected.shape or not logits.allclose(expected, _TOLERANCE, _TOLERANCE, equal_nan=True):
        raise _not_one_token()
    return rows


def run_unmodified(takes_token_types: bool, model: nn.Module, call: ModuleCall) -> tuple[Tensor, None]:
    """Runs a whole text for transformers mode. Every token gets the logits of the text, however the head pools."""
    input_ids = call.input_ids
    inputs = call.inputs if takes_token_types else {}
    logits = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), **inputs).logits
    if logits.ndim == 2:
        logits = logits.unsqueeze(1).expand(*input_ids.shape, -1)
    return logits, None


def _call(model: nn.Module, input_ids: Tensor, position_ids: Tensor, token_types: Tensor | None) -> Any:
    inputs = module_inputs(model, input_ids, position_ids)
    if token_types is not None:
        inputs["token_type_ids"] = token_types
    return model(**inputs)


def _find_parts(model: Any, num_labels: int) -> tuple[nn.Module, nn.Module]:
    """Returns the module that gives the last hidden states, and the layer that gives the logits."""
    body = model.base_model
    if getattr(body, "pooler", None) is not None:  # It is the start of the head, although it lies in the base model.
        body = getattr(body, "encoder", None)
    layers = [part for part in model.modules() if isinstance(part, nn.Linear) and part.out_features == num_labels]
    if body is None or not layers:
        raise _not_one_token()
    return body, layers[-1]


def _not_one_token() -> DeploymentError:
    return DeploymentError("its head's logits are not a function of one token's hidden state")
