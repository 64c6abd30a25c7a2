"""The canonical ops. Each PyTorch function here defines what the kernels of every backend must compute.

A value that depends on the tokens is a matrix with one row per token; heads lie side by side in a row.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from autodeploy.ops import attention, dense, layout, moe, recurrent
from autodeploy.ops.collective import COLLECTIVES, Communicator
from autodeploy.plan import Node

OPS: dict[str, Callable[..., torch.Tensor]] = {
    function.__name__: function
    for function in (
        *(layout.to_rows, layout.from_rows, layout.filled, layout.columns, layout.gather),
        *(layout.select_rows, layout.overlay),
        *(dense.embedding, dense.linear, dense.gated_linear, dense.norm, dense.add_norm),
        *(dense.activate, dense.clamp, dense.add, dense.mul),
        *(attention.rope, attention.write_cache, attention.paged_attention),
        *(moe.route, moe.expert_linear, moe.mix),
        *(recurrent.causal_conv, recurrent.scan),
    )
}


def function_of(op: str) -> Callable[..., Any]:
    return OPS.get(op) or operator.attrgetter(op)(torch.ops)


def run(node: Node, args: dict[str, Any], communicator: Communicator | None = None) -> torch.Tensor:
    """Computes a node in PyTorch, from its arguments with tensors in place of nodes."""
    if node.op in COLLECTIVES:
        return getattr(communicator, node.op)(**args)
    result = function_of(node.op)(**{key: value for key, value in args.items() if key != "item"})
    return result[args["item"]] if "item" in args else result
