"""Finds the short convolutions and the scans of recurrent layers."""

from autodeploy.errors import DeploymentError
from autodeploy.graph.nodes import in_place_of, is_fixed, to_rows
from autodeploy.graph.rewrite import Context, rule
from autodeploy.plan import TOKENS, Node


@rule
def match_recurrences(node: Node, context: Context) -> Node | None:
    """Replaces the markers that capture left with "causal_conv" and "scan", and gives each call a state."""
    if node.op == "autodeploy.causal_conv.default":
        state_shape: tuple[int, ...] = (node["weight"].shape[0] - 1, node.width)
    elif node.op == "autodeploy.scan.default":
        state_shape = (node.shape[2], node["key"].shape[3], node.shape[3])
    else:
        return None
    operands = {name: x if is_fixed(x) else to_rows(x) for name, x in node.args.items()}
    if node.shape[:2] != (1, TOKENS) or not all(is_fixed(node[name]) for name in ("weight", "bias", "rates")):
        raise DeploymentError("its recurrent layers do not run over one sequence with fixed weights")
    state = Node("state", (), index=len(context.plan.states))
    context.plan.states.append(state_shape)
    return in_place_of(node, node.op.split(".")[1], **operands, state=state, batch=Node("batch", ()))
