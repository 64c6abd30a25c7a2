"""Finds the cosines and sines of the positions. A step computes those that it needs, so they take no table."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from autodeploy.errors import DeploymentError
from autodeploy.graph.nodes import aten, constant, from_rows, is_in_row_layout, is_learnt, is_rows, to_rows
from autodeploy.graph.rewrite import Context, evaluate, rewrite
from autodeploy.ops.constants import Constants
from autodeploy.ops.sinusoids import long_context_rope, sinusoids
from autodeploy.plan import TOKENS, Node, Plan, Varies, in_order, map_nodes, rows

# The ops that take angles, each with that operand, and with whether each of its parts is a sine.
_TRIGONOMETRY = {
    "aten.cos.default": ("self", [0]),
    "aten.sin.default": ("self", [1]),
    "aten.polar.default": ("angle", [0, 1]),
}
_TEST_POSITIONS = torch.tensor([3**power + offset for power in range(15) for offset in (0, 1)])

_Columns = dict[str, Tensor]  # The operands of the op that have an entry for each column.


def match_sinusoids(plan: Plan) -> int:
    """Turns columns of scale * cos(position * frequency), or of the sine, into "sinusoids", however they are laid out.

    Raises:
        DeploymentError: The model's LongRoPE or dynamic RoPE gets other positions than those of the tokens.
    """
    rewrite(plan, _from_marker)
    nodes = plan.runtime_nodes()
    positions = next((node for node in nodes if node.op == "positions"), None)
    if positions is None:
        return 0

    @cache
    def matched(source: Node) -> Node | None:
        try:
            return _as_sinusoids(to_rows(source), positions, plan)
        except (RuntimeError, IndexError):  # Such as a lookup in a table, which ends before the test positions do.
            return None

    def replace(node: Node) -> Node:
        if node.varies != Varies.WITH_POSITIONS or not is_rows(node):
            return node
        new = matched(node["x"] if node.op == "to_rows" else node)
        if new is None:
            return node
        return new if is_in_row_layout(node) else from_rows(new, node.shape)

    for node in nodes:
        if node.varies == Varies.WITH_TOKENS:
            node.args = map_nodes(node.args, replace)
    return sum(node.op == "sinusoids" for node in plan.runtime_nodes())


def add_last_positions(plan: Plan) -> int:
    """Gives the positions a second axis if the frequencies depend on the length. `LongContextRope` describes it."""
    if not long_context_rope(plan):
        return 0
    both = Node("positions", (TOKENS, 2), torch.int64)
    nodes = plan.runtime_nodes()
    (positions,) = (node for node in nodes if node.op == "positions")
    first = aten("narrow.default", positions, self=from_rows(both, both.shape), dim=1, start=0, length=1)
    for node in nodes:
        new = both if node.op == "sinusoids" else to_rows(first)
        node.args = map_nodes(node.args, lambda x, new=new: new if x is positions else x)  # type: ignore[misc]
    return 1


def _from_marker(node: Node, context: Context) -> Node | None:
    if node.op != "autodeploy.sinusoids.default":
        return None
    positions = node["positions"]
    if positions.op != "from_rows" or positions["x"].op != "positions" or positions.width != 1:
        raise DeploymentError("its RoPE depends on the length, and is computed from other positions than the tokens'")
    axes = constant(context.plan, torch.zeros(node.width, dtype=torch.long))
    return from_rows(
        rows("sinusoids", node.width, **node.args | {"positions": positions["x"], "axes": axes}), node.shape
    )


def _as_sinusoids(root: Node, positions: Node, plan: Plan) -> Node | None:
    """Returns the op that gives the same as `root`, which is in row layout, at positions of all magnitudes."""
    nodes = in_order(root, lambda node: node.is_constant)
    leaves = [node for node in nodes if not node.is_constant and (node.op in _TRIGONOMETRY or node.op == "sinusoids")]
    if not leaves or any(is_learnt(node) or node.op in ("indices", "length", "last_entries") for node in nodes):
        return None
    constants = {node: Constants(plan.tensors)(node) for node in nodes if node.is_constant}
    shift = _find_shift(leaves[0], positions, constants)
    parts = [_columns_of(leaf, positions, constants, shift) for leaf in leaves]
    if any(part.keys() != parts[0].keys() for part in parts):
        return None

    # Ones in place of the cosines and sines show the factor of each column, and numbers show where it comes from.
    widths = [len(part["axes"]) for part in parts]
    first_token = constants | {positions: torch.zeros(1, positions.width, dtype=torch.long)}

    def run_on(values: Tensor) -> Tensor:
        given = {leaf: _as_value(leaf, own) for leaf, own in zip(leaves, values.split(widths), strict=True)}
        return evaluate(root, first_token | given)[0]

    factors = run_on(torch.ones(sum(widths)))
    index = (run_on(torch.arange(float(sum(widths)))) / factors).nan_to_num(0).round().long()
    columns = {name: torch.cat([part[name] for part in parts])[index] for name in parts[0]}
    for name in columns.keys() & {"scales", "long_scales"}:
        columns[name] = columns[name] * factors

    settings = {"shift": shift} | {name: leaves[0][name] for name in ("original_length", "factor")}
    far = torch.stack([_TEST_POSITIONS.roll(axis) for axis in range(positions.width)], dim=1)
    expected = evaluate(root, constants | {positions: far})
    arguments: dict[str, Any] = columns | settings
    if not torch.allclose(sinusoids(far, **arguments), expected, rtol=0, atol=1e-6):
        return None
    operands = {name: constant(plan, tensor) for name, tensor in columns.items()}
    return rows("sinusoids", root.width, positions=positions, **operands, **settings)


def _find_shift(leaf: Node, positions: Node, constants: dict[Node, Tensor]) -> int:
    """Returns the number that is added to the positions before they become angles."""
    if leaf.op == "sinusoids":
        return 0
    angles = to_rows(leaf[_TRIGONOMETRY[leaf.op][0]])
    at_0, at_1 = evaluate(
        angles, constants | {positions: torch.arange(2).unsqueeze(1).expand(-1, positions.width)}
    ).sum(1)
    return int((at_0 / (at_1 - at_0)).nan_to_num(0, 0, 0).round())


def _columns_of(leaf: Node, positions: Node, constants: dict[Node, Tensor], shift: int) -> _Columns:
    """Describes the columns of a cosine or a sine. A complex value has its real parts and then its imaginary parts."""
    if leaf.op == "sinusoids":
        return {name: constants[x] for name, x in leaf.args.items() if isinstance(x, Node) and x.is_constant}
    operand, kinds = _TRIGONOMETRY[leaf.op]
    unit_steps = torch.eye(positions.width, dtype=torch.long) - shift
    by_axis = evaluate(to_rows(leaf[operand]), constants | {positions: unit_steps}).repeat(1, len(kinds))
    return {
        "axes": by_axis.abs().argmax(0),
        "is_sine": torch.tensor(kinds).repeat_interleave(leaf.width),
        "frequencies": by_axis.sum(0).float(),
        "scales": torch.ones(by_axis.shape[1]),
    }


def _as_value(leaf: Node, columns: Tensor) -> Tensor:
    """Returns the value of a leaf for one token that has these columns."""
    if leaf.dtype.is_complex:
        columns = torch.complex(*columns.chunk(2))
    return columns.view([abs(size) for size in leaf.shape])
