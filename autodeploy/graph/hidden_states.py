"""Makes hidden states outputs or inputs of a plan.

A state is named by a *layer id*: i is what goes into decoder layer i, the number of layers is what comes out of the
last one, and `AFTER_NORM` is what goes into the LM head. The states are found in the canonical plan, by the names of
the weights. So a stored graph can give any of them, and verification checks that they are the right ones.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from autodeploy.errors import DeploymentError
from autodeploy.graph.nodes import from_rows
from autodeploy.graph.rewrite import Context, rewrite
from autodeploy.plan import Node, Plan, Varies, in_order, map_nodes, rows

AFTER_NORM = -1
_NUMBERED = re.compile(r"(?P<path>.+?)\.(?P<index>\d+)\.")


class Layers(NamedTuple):
    """A model's list of decoder layers."""

    path: str  # In the module, as in "model.layers".
    length: int


def find_layers(plan: Plan) -> Layers:
    """Returns the list of submodules that has most of the plan's weights."""
    names = [node["name"] for node in in_order(plan.output) if node.op == "weight"]
    matches = [match for match in map(_NUMBERED.match, names) if match]
    if not matches:
        raise DeploymentError("it has no list of layers whose hidden states could be read")
    ((path, _),) = Counter(match["path"] for match in matches).most_common(1)
    return Layers(path, 1 + max(int(match["index"]) for match in matches if match["path"] == path))


def add_outputs(plan: Plan, layer_ids: Sequence[int]) -> None:
    """Makes a canonical plan give these hidden states, side by side in this order.

    Raises:
        DeploymentError: One of them is not in the plan.
    """
    context = Context(plan)
    layers = find_layers(plan)
    outputs = {}
    start = 0
    for layer_id in layer_ids:
        state = _find_state(context, layers, layer_id)
        if state in outputs:
            raise DeploymentError(f"its hidden state {layer_id} cannot be told from another")
        outputs[state] = rows("hidden_output", state.width, x=state, batch=Node("batch", ()), start=start)
        start += state.width
    for node in context.order:
        node.args = map_nodes(node.args, lambda x: outputs.get(x, x))


def _find_state(context: Context, layers: Layers, layer_id: int) -> Node:
    if layer_id in (AFTER_NORM, layers.length):
        reader = context.plan.head
    else:
        prefix = f"{layers.path}.{layer_id}."
        reader = next((node for node in context.order if _applies_weight(node, prefix)), None)
    if reader is None or reader["x"] is None:
        raise DeploymentError(f"its hidden state {layer_id} cannot be found in its graph")
    if layer_id == AFTER_NORM:
        return reader["x"]
    return _before_norm(reader, context)


def _applies_weight(node: Node, prefix: str) -> bool:
    """Whether it combines the tokens' values with a weight whose name has this prefix."""
    if node.varies != Varies.WITH_TOKENS:
        return False
    sources = [source for x in node.inputs if x.is_constant for source in in_order(x)]
    return any(source.op == "weight" and source["name"].startswith(prefix) for source in sources)


def _before_norm(reader: Node, context: Context) -> Node:
    """Returns the residual stream that an op reads, which may be through a norm with its scale and bias."""
    node = reader
    while node.op != "norm":
        node = node["x"]
        is_affine = node.op in ("add", "mul") and node["y"].is_constant
        is_residual = any(user.op == "add" and not user["y"].is_constant for user in context.users[node])
        if is_residual or not (is_affine or node.op == "norm"):
            return node
    return node["x"]


def take_as_input(plan: Plan) -> None:
    """Has each step bring the value that `capture` has marked as its `embedding`. Call it before any pass."""

    def replace(node: Node, context: Context) -> Node | None:
        if node.op != "autodeploy.embedded.default":
            return None
        given = rows("hidden_input", node.width, batch=Node("batch", ()))
        given.args["width"] = node.width
        return from_rows(given, node.shape)

    rewrite(plan, replace)
