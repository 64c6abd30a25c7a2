"""Assigns memory to a plan's activations, once, before any step runs."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from torch import Tensor

from autodeploy.backends.cpu.memory import Arena
from autodeploy.backends.program import Limits
from autodeploy.plan import INPUTS, Node, Plan


def allocate_buffers(
    plan: Plan,
    native: Collection[Node],
    inputs: Mapping[str, Tensor],
    fixed: Mapping[Node, Tensor],
    limits: Limits,
    arena: Arena,
) -> dict[Node, Tensor]:
    """Gives a buffer to each value that a kernel reads or writes. Values that are not alive together share one.

    Args:
        plan: The graph.
        native: The nodes that run as C kernels.
        inputs: The arrays that each step is copied into, by the name of their input node.
        fixed: The nodes that have a buffer already, which no other may share.
        limits: Has the number of rows of a buffer.
        arena: The memory.
    """
    nodes = plan.runtime_nodes()
    on_logit_rows = plan.on_logit_rows()
    output = _owner(plan.output)
    needs_buffer = {output, *fixed}
    for node in native:
        needs_buffer.update(_owner(x) for x in (node, *node.inputs) if x.shape and not x.is_constant)
    last_use = {_owner(x): node for node in nodes for x in node.inputs}

    buffers: dict[Node, Tensor] = {}
    free: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
    for node in nodes:
        if _owner(node) in needs_buffer:
            if node.op in INPUTS:
                buffers[node] = inputs[node.op].view(-1, 1)
            elif node in fixed:
                buffers[node] = fixed[node]
            elif node.op == "columns":
                buffers[node] = buffers[node["x"]][:, node["start"] : node["stop"]]
            else:
                num_rows = limits.max_logit_rows if node in on_logit_rows else limits.max_tokens
                shape = (num_rows, node.width)
                buffers[node] = free[shape].pop() if free[shape] else arena.take(shape)
        for x in dict.fromkeys(map(_owner, node.inputs)):
            if last_use[x] is node and x in buffers and x.op not in INPUTS and x is not output and x not in fixed:
                free[tuple(buffers[x].shape)].append(buffers[x])
    return buffers


def _owner(node: Node) -> Node:
    """The node that owns this one's memory. A "columns" node is a view of its input."""
    while node.op == "columns":
        node = node["x"]
    return node
