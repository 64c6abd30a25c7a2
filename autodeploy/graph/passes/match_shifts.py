"""Finds the causal convolutions and the delays that a model writes out by padding its sequence."""

import torch

from autodeploy.graph.nodes import constant, from_rows, full, is_activations, is_fixed, reshape, to_rows, transposed
from autodeploy.graph.rewrite import Context, rule
from autodeploy.plan import TOKENS, Node, Plan, rows


@rule
def match_shifts(node: Node, context: Context) -> Node | None:
    """Turns conv1d(pad(x)), also with several convolutions, and cat([first, x[:-1]]) into "causal_conv"."""
    if not is_activations(node):
        return None
    found = None
    if node.op == "aten.conv1d.default" and node.shape == (1, node.width, TOKENS):
        found = _padded(node, context.plan)
    elif node.op == "aten.cat.default" and node.shape == (1, TOKENS, node.width) and node["dim"] in (1, -2):
        found = _delayed_by_one(node["tensors"], context.plan)
    if found is None:
        return None
    x, padding = found
    return from_rows(rows("add", x.width, x=x, y=padding), node.shape)


def _padded(node: Node, plan: Plan) -> tuple[Node, Node] | None:
    """Splits a sequence of [1, channel, padding and tokens] in two, since a state starts with zeros.

    Returns:
        The rows of the tokens less the value of the padding, and that value.
    """
    if node.op == "aten.pad.default":
        x = node["self"]
        is_zeros_in_front = node["mode"] == "constant" and not node["value"] and list(node["pad"][1:]) == [0]
        return (to_rows(x), full(x.width, 0)) if is_zeros_in_front and x.shape == (1, x.width, TOKENS) else None
    if node.op != "aten.conv1d.default" or not (is_fixed(node["weight"]) and is_fixed(node["bias"])):
        return None
    if [list(node[name]) for name in ("stride", "padding", "dilation")] != [[1], [0], [1]]:
        return None
    source = _padded(node["input"], plan)
    if source is None:
        return None
    x, padding = source
    outputs, _, taps = node["weight"].shape
    column = reshape(padding, (1, x.width, 1))
    window = Node("aten.cat.default", (1, x.width, taps), tensors=[column] * taps, dim=2)
    new_padding = Node(node.op, (1, outputs, 1), **node.args | {"input": window})
    return _convolve(x, node["weight"], node["groups"], plan), reshape(new_padding, (outputs,))


def _convolve(x: Node, weight: Node, groups: int, plan: Plan) -> Node:
    """The causal convolution with a weight of [outputs, inputs of a group, taps]."""
    outputs, inputs, taps = weight.shape
    if groups == outputs == x.width:
        return _causal_conv(x, transposed(reshape(weight, (outputs, taps))), plan)
    total = None
    for tap in range(taps):
        matrix = Node("aten.select.int", (outputs, inputs), self=weight, dim=2, index=tap)
        matrices = reshape(matrix, (groups, outputs // groups, inputs))
        term = rows("expert_linear", outputs, x=_delay(x, taps - 1 - tap, plan), weight=matrices)
        total = term if total is None else rows("add", outputs, x=total, y=term)
    assert total
    return total


def _delayed_by_one(parts: list[Node], plan: Plan) -> tuple[Node, Node] | None:
    """Returns what `_padded` does, for the parts of cat([first, x[:, :-1]])."""
    if len(parts) != 2 or not is_fixed(parts[0]) or parts[1].op != "aten.slice.Tensor":
        return None
    first, rest = parts
    if rest["dim"] not in (1, -2) or rest["start"] or rest["end"] != -1 or rest["step"] != 1:
        return None
    padding = reshape(first, (first.width,))
    negated = Node("aten.neg.default", padding.shape, self=padding)
    return _delay(rows("add", first.width, x=to_rows(rest["self"]), y=negated), 1, plan), padding


def _delay(x: Node, distance: int, plan: Plan) -> Node:
    if not distance:
        return x
    taps = torch.zeros(distance + 1, x.width)
    taps[0] = 1
    return _causal_conv(x, constant(plan, taps), plan)


def _causal_conv(x: Node, taps: Node, plan: Plan) -> Node:
    state = Node("state", (), index=len(plan.states))
    plan.states.append((taps.shape[0] - 1, x.width))
    return rows("causal_conv", x.width, x=x, weight=taps, bias=None, state=state, batch=Node("batch", ()))
