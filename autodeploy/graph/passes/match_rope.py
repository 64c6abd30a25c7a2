"""Finds rotary position embedding, on its way into attention and however it is spelt.

Such code is a polynomial in x, cos and sin, so agreeing with our op on random values proves that it is our op.
"""

import itertools
from collections.abc import Iterator

import torch

from autodeploy.graph.nodes import from_rows, gather, to_rows
from autodeploy.graph.rewrite import evaluate, random_value, regions, substitute
from autodeploy.ops.constants import Constants
from autodeploy.ops.layout import ATEN_JOINS, ATEN_LAYOUTS
from autodeploy.plan import Node, Plan, Varies, in_order, rows

_SOURCES = {f"aten.{name}.default" for name in ("linear", "addmm", "matmul", "mm")}  # Of queries and keys.
_ROPE_OPS = {f"aten.{name}.Tensor" for name in ("add", "sub", "mul")} | ATEN_LAYOUTS | ATEN_JOINS
_ROPE_OPS |= {f"aten.{name}.default" for name in ("neg", "view_as_complex", "view_as_real")}


def match_rope(plan: Plan) -> int:
    """x * cos + partner(x) * sin, between the product that makes a query or key and its attention."""
    found: dict[Node, Node] = {}
    seen: set[Node] = set()
    stack = [node[name]["x"] for node in plan.runtime_nodes() if node.op == "attention" for name in ("query", "key")]
    while stack:
        if (root := stack.pop()) not in seen and root.varies == Varies.WITH_TOKENS and root.token_axis is not None:
            seen.add(root)
            if turned := _as_rope(root, plan):
                found[root] = turned
            elif root.op not in _SOURCES:
                stack += root.inputs
    substitute(plan, found)
    return len(found)


def _as_rope(root: Node, plan: Plan) -> Node | None:
    generator = torch.Generator().manual_seed(0)
    for x, angles in regions(root, lambda node: node.op in _ROPE_OPS):
        if x.width != root.width or x.dtype != torch.float32 or len(angles) not in (1, 2):
            continue
        if any(angle.varies != Varies.WITH_POSITIONS or angle.token_axis is None for angle in angles):
            continue
        values = {node: random_value(node, 2, generator) for node in (x, *angles)}
        expected = evaluate(root, values)
        trial = Plan(root)
        for candidate in _spellings(x, angles, root.shape[-1], trial):
            new = from_rows(candidate, root.shape)
            tables = {
                node: Constants(trial.tensors)(node) for node in in_order(new, values.__contains__) if node.is_constant
            }
            if torch.allclose(evaluate(new, values | tables), expected, atol=1e-6):
                plan.tensors.update({node["name"]: value for node, value in tables.items()})
                return new
    return None


def _spellings(x: Node, angles: list[Node], head_dim: int, plan: Plan) -> Iterator[Node]:
    """Pairs are neighbours or halves, or neighbours that come out as halves. A pair may share one cos and sin."""
    if len(angles) == 1 and angles[0].dtype.is_complex:
        angles = [Node(f"aten.{part}.default", angles[0].shape, self=angles[0]) for part in ("real", "imag")]
    width = angles[0].width
    if len(angles) != 2 or angles[1].width != width or head_dim % 2 or any(a.dtype != torch.float32 for a in angles):
        return
    columns = torch.arange(width)
    source = to_rows(x)
    halved = gather(plan, [source], torch.arange(x.width).view(-1, head_dim // 2, 2).transpose(1, 2).flatten())
    forms = [(source, columns, False), (source, columns, True), (source, columns.repeat(2), False)]
    forms += [(source, columns.repeat_interleave(2), True), (halved, columns.repeat(2), False)]
    for (operand, index, interleaved), pair in itertools.product(forms, itertools.permutations(angles)):
        if len(index) <= head_dim and len(index) % 2 == 0:
            cos, sin = (gather(plan, [to_rows(angle)], index) for angle in pair)
            yield rows("rope", x.width, x=operand, cos=cos, sin=sin, head_dim=head_dim, interleaved=interleaved)
