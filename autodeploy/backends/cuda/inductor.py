"""For `torch-compile` and `torch-opt`: hands the ops between two attentions to torch.compile."""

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
_OUTSIDE = {*INPUTS, *COLLECTIVES, "route", "expert_linear", "mix"}


def with_compiled_pieces(steps: list[Node], row_dtypes: Mapping[Node, torch.dtype], packed: set[Node]) -> list[Node]:
    """The same steps, with each run of ops that need no cache, batch or experts as one "piece" and its "parts".

    Ops on the `packed` constants keep their own kernels too.
    """

    def can_compile(node: Node) -> bool:
        return node.op not in _OUTSIDE and node["batch"] is None and packed.isdisjoint(node.inputs)

    compiled: dict[str, Callable[..., Any]] = {}  # Weights are inputs, so equal layers share one compilation.
    renamed: dict[Node, Node] = {}
    result = []
    for is_plain, group in itertools.groupby(steps, can_compile):
        nodes = list(group)
        if not is_plain:
            for node in nodes:
                renamed[node] = node.but(**map_nodes(node.args, lambda x: renamed.get(x, x)))
                result.append(renamed[node])
            continue
        inside = set(nodes)
        inputs = list(dict.fromkeys(x for node in nodes for x in node.inputs if x not in inside))
        needed = {steps[-1], *(x for node in steps if node not in inside for x in node.inputs)}
        outputs = [node for node in nodes if node in needed]
        module = _as_module(nodes, inputs, outputs, row_dtypes)
        if module.code not in compiled:
            compiled[module.code] = torch.compile(module.forward)
        result.append(
            piece := Node("piece", (), function=compiled[module.code], inputs=[renamed.get(x, x) for x in inputs])
        )
        for index, node in enumerate(outputs):
            renamed[node] = Node("part", node.shape, node.dtype, piece=piece, index=index)
            result.append(renamed[node])
    return result


def _as_module(
    nodes: list[Node], inputs: list[Node], outputs: list[Node], row_dtypes: Mapping[Node, torch.dtype]
) -> fx.GraphModule:
    graph = fx.Graph()
    values = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        args = map_nodes(node.args, values.__getitem__)
        item = args.pop("item", None)
        value = graph.call_function(ops.function_of(node.op), (args.pop("self"),) if "self" in args else (), args)
        if item is not None:
            value = graph.call_function(operator.getitem, (value, item))
        if node in row_dtypes:
            value = graph.call_method("contiguous", (graph.call_method("to", (value, row_dtypes[node])),))
        values[node] = value
    graph.output([values[node] for node in outputs])
    return fx.GraphModule(torch.nn.Module(), graph)


PIECE_OPS: dict[str, Callable[..., Any]] = {
    "piece": lambda function, inputs: function(*inputs),
    "part": lambda piece, index: piece[index],
}
