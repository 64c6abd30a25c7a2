"""The canonical ops. Each PyTorch function here defines what the kernels of every backend must compute.

A value that depends on the tokens is a matrix with one row per token; heads lie side by side in a row.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from autodeploy.ops import (
    attention,
    compressed_attention,
    dense,
    hidden_states,
    indexer,
    layout,
    moe,
    recurrent,
    sinusoids,
)
from autodeploy.ops.collective import COLLECTIVES, Communicator
from autodeploy.plan import Node

# Each op by its name, which is the name of its function. Stored plans hold these names and those of the parameters.
OPS: dict[str, Callable[..., torch.Tensor]] = {
    function.__name__: function
    for function in (
        layout.to_rows,
        layout.from_rows,
        layout.filled,
        layout.columns,
        layout.gather,
        layout.select_rows,
        layout.overlay,
        hidden_states.hidden_input,
        hidden_states.hidden_output,
        dense.embedding,
        dense.linear,
        dense.gated_linear,
        dense.norm,
        dense.add_norm,
        dense.activate,
        dense.clamp,
        dense.add,
        dense.mul,
        sinusoids.sinusoids,
        attention.rope,
        attention.write_cache,
        attention.paged_attention,
        compressed_attention.paged_compressed_attention,
        indexer.select_keys,
        moe.route,
        moe.expert_linear,
        moe.mix,
        recurrent.causal_conv,
        recurrent.scan,
    )
}


def function_of(op: str) -> Callable[..., Any]:
    """The PyTorch function for a name from `OPS`, or for an ATen name such as "aten.mul.Tensor"."""
    if op in OPS:
        return OPS[op]
    return operator.attrgetter(op)(torch.ops)


def run(node: Node, args: dict[str, Any], communicator: Communicator | None = None) -> torch.Tensor:
    """Computes one node in PyTorch.

    Args:
        node: The op to run.
        args: The node's arguments, with tensors in place of nodes.
        communicator: Runs the all-reduces and all-gathers, if the model is sharded.
    """
    if node.op in COLLECTIVES:
        return getattr(communicator, node.op)(**args)
    result = function_of(node.op)(**{key: value for key, value in args.items() if key != "item"})
    if "item" in args:  # The op has several results, and the node is one of them.
        return result[args["item"]]
    return result
