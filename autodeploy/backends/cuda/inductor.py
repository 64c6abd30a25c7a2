"""Piecewise compilation, for `torch-compile` and `torch-opt`: gives the ops between two attentions to torch.compile."""

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from autodeploy import ops
from autodeploy.ops.collective import COLLECTIVES
from autodeploy.plan import INPUTS, Node, map_nodes

# In PyTorch, experts are picked on the host. Verification reads a router's weights where they enter "mix".
_NEVER_COMPILED = {*INPUTS, *COLLECTIVES, "route", "expert_linear", "mix"}


def with_compiled_pieces(nodes: list[Node], row_dtypes: Mapping[Node, torch.dtype], quantized: set[Node]) -> list[Node]:
    """Replaces each run of ops that need no cache, batch or experts by one call of a compiled function.

    Args:
        nodes: The program's nodes, in the order in which they run.
        row_dtypes: The results that must be made contiguous, and their types.
        quantized: The constants that are quantized weights. Ops on them keep their own kernels too.

    Returns:
        The new nodes. A run becomes one "piece" node, and a "part" node for each of its results that is used later.
    """

    def can_compile(node: Node) -> bool:
        return node.op not in _NEVER_COMPILED and node["batch"] is None and quantized.isdisjoint(node.inputs)

    def replaced(node: Node) -> Node:
        return replacements.get(node, node)

    compiled: dict[str, Callable[..., Any]] = {}  # Weights are inputs, so equal layers share one compilation.
    replacements: dict[Node, Node] = {}
    result = []
    for is_compiled, group in itertools.groupby(nodes, can_compile):
        run = list(group)
        if not is_compiled:
            for node in run:
                replacements[node] = node.but(**map_nodes(node.args, replaced))
                result.append(replacements[node])
            continue
        inputs, outputs = _inputs_and_outputs(run, nodes)
        module = _as_module(run, inputs, outputs, row_dtypes)
        if module.code not in compiled:
            compiled[module.code] = torch.compile(module.forward)
        piece = Node("piece", (), function=compiled[module.code], inputs=[replaced(node) for node in inputs])
        result.append(piece)
        for index, node in enumerate(outputs):
            replacements[node] = Node("part", node.shape, node.dtype, piece=piece, index=index)
            result.append(replacements[node])
    return result


def _inputs_and_outputs(run: list[Node], nodes: list[Node]) -> tuple[list[Node], list[Node]]:
    """The values that a run of the program's nodes reads from outside, and those of its own that are read outside."""
    inside = set(run)
    sources = dict.fromkeys(source for node in run for source in node.inputs)
    inputs = [source for source in sources if source not in inside]
    read_outside = {nodes[-1]}
    for node in nodes:
        if node not in inside:
            read_outside.update(node.inputs)
    return inputs, [node for node in run if node in read_outside]


def _as_module(
    nodes: list[Node], inputs: list[Node], outputs: list[Node], row_dtypes: Mapping[Node, torch.dtype]
) -> fx.GraphModule:
    """An FX module that computes `outputs` from `inputs` with the ops' PyTorch definitions."""
    graph = fx.Graph()
    values = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        args = map_nodes(node.args, values.__getitem__)
        item = args.pop("item", None)
        positional = (args.pop("self"),) if "self" in args else ()
        value = graph.call_function(ops.function_of(node.op), positional, args)
        if item is not None:
            value = graph.call_function(operator.getitem, (value, item))
        if node in row_dtypes:
            value = graph.call_method("to", (value, row_dtypes[node]))
            value = graph.call_method("contiguous", (value,))
        values[node] = value
    graph.output([values[node] for node in outputs])
    return fx.GraphModule(torch.nn.Module(), graph)


# What runs the nodes that `with_compiled_pieces` makes.
PIECE_OPS: dict[str, Callable[..., Any]] = {
    "piece": lambda function, inputs: function(*inputs),
    "part": lambda piece, index: piece[index],
}
