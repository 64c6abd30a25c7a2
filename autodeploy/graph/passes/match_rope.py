"""Finds rotary position embedding (RoPE) on its way into attention, however the model writes it.

Such code is a polynomial in x, cos and sin, so agreeing with our op on random values shows that it is our op.
"""

import itertools
from collections.abc import Iterator

import torch

from autodeploy.graph.nodes import from_rows, gather, to_rows
from autodeploy.graph.rewrite import evaluate, random_value, regions, substitute
from autodeploy.ops.constants import Constants
from autodeploy.ops.layout import ATEN_JOINS, ATEN_LAYOUTS
from autodeploy.plan import Node, Plan, Varies, in_order, rows

_MATMULS = {f"aten.{name}.default" for name in ("linear", "addmm", "matmul", "mm")}
_ROPE_OPS = {f"aten.{name}.Tensor" for name in ("add", "sub", "mul")} | ATEN_LAYOUTS | ATEN_JOINS
_ROPE_OPS |= {f"aten.{name}.default" for name in ("neg", "view_as_complex", "view_as_real")}


def match_rope(plan: Plan) -> int:
    """Turns x * cos + rotate(x) * sin into "rope". It searches from each query and key back to their matmuls."""
    replacements: dict[Node, Node] = {}
    seen: set[Node] = set()
    stack = []
    for node in plan.runtime_nodes():
        if node.op in ("attention", "compressed_attention", "indexer"):
            stack += [node["query"]["x"], node["key"]["x"]]
    while stack:
        root = stack.pop()
        if root in seen or root.varies != Varies.WITH_TOKENS or root.token_axis is None:
            continue
        seen.add(root)
        rope = _as_rope(root, plan)
        if rope:
            replacements[root] = rope
        elif root.op not in _MATMULS:
            stack += root.inputs
    substitute(plan, replacements)
    return len(replacements)


def _as_rope(root: Node, plan: Plan) -> Node | None:
    generator = torch.Generator().manual_seed(0)
    for x, angles in regions(root, lambda node: node.op in _ROPE_OPS):
        if x.width != root.width or x.dtype != torch.float32 or len(angles) not in (1, 2):
            continue
        if any(angle.varies != Varies.WITH_POSITIONS or angle.token_axis is None for angle in angles):
            continue
        values = {node: random_value(node, 2, generator) for node in (x, *angles)}
        expected = evaluate(root, values)
        scratch = Plan(root)  # It takes the constants of the candidates, most of which are thrown away.
        for candidate in _candidates(x, angles, root.shape[-1], scratch):
            new = from_rows(candidate, root.shape)
            new_nodes = in_order(new, values.__contains__)
            constants = {node: Constants(scratch.tensors)(node) for node in new_nodes if node.is_constant}
            if torch.allclose(evaluate(new, values | constants), expected, atol=1e-6):
                plan.tensors.update({node["name"]: value for node, value in constants.items()})
                return new
    return None


def _candidates(x: Node, angles: list[Node], head_dim: int, plan: Plan) -> Iterator[Node]:
    """Yields a "rope" node for each known layout. `angles` are cos and sin in either order, or one complex value."""
    if len(angles) == 1 and angles[0].dtype.is_complex:
        angles = [Node(f"aten.{part}.default", angles[0].shape, self=angles[0]) for part in ("real", "imag")]
    width = angles[0].width
    if len(angles) != 2 or angles[1].width != width or head_dim % 2 or any(a.dtype != torch.float32 for a in angles):
        return
    columns = torch.arange(width)
    source = to_rows(x)
    evens_then_odds = torch.arange(x.width).view(-1, head_dim // 2, 2).transpose(1, 2).flatten()
    deinterleaved = gather(plan, [source], evens_then_odds)
    layouts = [  # The operand, the columns of cos and sin, and whether the two values of a pair are neighbours.
        (source, columns, False),
        (source, columns, True),
        # A pair shares one cos and sin.
        (source, columns.repeat(2), False),
        (source, columns.repeat_interleave(2), True),
        # Pairs go in as neighbours, and come out in the two halves of the head.
        (deinterleaved, columns.repeat(2), False),
    ]
    for (operand, index, interleaved), pair in itertools.product(layouts, itertools.permutations(angles)):
        if len(index) <= head_dim and len(index) % 2 == 0:
            cos = gather(plan, [to_rows(pair[0])], index)
            sin = gather(plan, [to_rows(pair[1])], index)
            yield rows("rope", x.width, x=operand, cos=cos, sin=sin, head_dim=head_dim, interleaved=interleaved)
