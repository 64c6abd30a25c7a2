"""The ops through which hidden states leave one plan and enter another, as from a target model to its draft head."""

import torch
from torch import Tensor

from autodeploy.ops.state import Batch
from autodeploy.plan import Node


def hidden_input(batch: Batch, width: int) -> Tensor:
    """The hidden states that came with the step. A step without any, which is only run to be measured, gets zeros."""
    if batch.hidden_states is None:
        return torch.zeros(len(batch.token_ids), width, device=batch.token_ids.device)
    return batch.hidden_states


def hidden_output(x: Tensor, batch: Batch, start: int) -> Tensor:
    """Passes `x` on. The program also keeps it for all tokens, in its `hidden_states` from the column `start` on."""
    return x


def input_width(nodes: list[Node]) -> int:
    """Returns the width of the hidden states that a plan with these nodes takes, or 0."""
    return next((node.width for node in nodes if node.op == "hidden_input"), 0)


def output_width(nodes: list[Node]) -> int:
    """Returns the width of all the hidden states that a plan with these nodes gives, or 0."""
    return sum(node.width for node in nodes if node.op == "hidden_output")
