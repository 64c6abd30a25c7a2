"""Works out what a model does to its attention scores, by running that code on a few positions far apart."""

from bisect import bisect_left
from dataclasses import dataclass

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.errors import DeploymentError
from autodeploy.graph.nodes import constant, is_learnt
from autodeploy.ops.attention import first_visible
from autodeploy.ops.constants import Constants
from autodeploy.ops.layout import ATEN_LAYOUTS
from autodeploy.plan import IRREGULAR, TOKENS, Node, Plan, Varies, in_order, map_nodes, sized

_HIDDEN = -9000  # A score this far down has no weight. The oldest models subtract 10,000.
_FARTHEST = 2**22  # float32 still tells neighbouring positions apart.
_HUGE = 2.0**50  # A score beside which any bias vanishes.
# Besides element-wise ops, these give the same for a pair of positions whichever other positions are there.
_BY_PAIR = {"_to_copy", "index_select", "index", "where", "masked_fill", "max", "__and__", "__or__", "floor_divide"}


@dataclass
class Mask:
    scale: float = 1.0
    window: int | None = None
    chunked: bool = False
    slopes: Node | None = None


@dataclass
class _Code:
    """What a model does between the product of queries and keys and the softmax, or how it makes a mask."""

    nodes: list[Node]
    constants: dict[Node, Tensor]
    scores: Node | None
    heads: int

    def __call__(self, positions: list[int], score: float = 0) -> Tensor:
        """[head, query, key], less the diagonal, to which a softmax is blind. All earlier keys come in with `score`."""
        count = len(positions)
        given = dict(self.constants)
        if self.scores is not None:
            given[self.scores] = (
                torch.full((self.heads, count, count), float(score)).tril(-1).view(sized(self.scores.shape, count))
            )
        result = _evaluate(self.nodes, given, torch.tensor(positions))
        if result.dtype == torch.bool:
            result = torch.where(result, 0.0, -torch.inf)
        result = result.double().reshape(-1, count, count).expand(self.heads, -1, -1)
        return result - result.diagonal(dim1=1, dim2=2).unsqueeze(2)

    def towards_first(self, position: int, score: float = 0) -> Tensor:
        """For each head, what becomes of the score that this position gives to position 0."""
        return self([0, position], score)[:, 1, 0]


def read_mask(root: Node, scores: Node | None, heads: int, plan: Plan) -> Mask:
    """`root` is a mask, or what becomes of `scores` before the softmax. Refuses all that paged attention lacks."""
    nodes = in_order(root, lambda node: node is scores or node.is_constant)
    for node in nodes:
        if node.op == "token_ids" or is_learnt(node):
            raise DeploymentError("its attention mask depends on the tokens or on weights")
    code = _Code(nodes, {node: Constants(plan.tensors)(node) for node in nodes if node.is_constant}, scores, heads)
    limit = min(plan.max_positions or _FARTHEST, _FARTHEST)
    # The longest way that is still visible rounds least.
    steps = ((code.towards_first(way), way) for way in (min(limit - 1, 1000), 1))
    slopes = next((-step / way for step, way in steps if step.min() > _HIDDEN), torch.zeros(heads))

    def is_beyond(position: int) -> bool:
        return bool(code.towards_first(position)[0] + slopes[0] * position < _HIDDEN)

    window = bisect_left(range(limit), True, 1, key=is_beyond) if is_beyond(limit - 1) else None
    edges = [*(3**n for n in range(14)), limit - 2, *(window * n for n in (1, 2, 3) if window)]
    positions = sorted({min(max(0, edge + offset), limit - 1) for edge in edges for offset in (-1, 0, 1)})
    at = torch.tensor(positions)
    slopes = slopes.view(-1, 1, 1)
    distance = at[:, None] - at
    rounding = 1e-4 + 1e-6 * slopes.abs() * (at[:, None] + min(limit, 2**16))
    found = code(positions) + slopes * distance
    if plan.is_two_way:
        if window or slopes.any() or found.abs().max() > 1e-4:
            raise DeploymentError("its attention looks both ways, but not alike at all tokens")
        return Mask(1.0 if scores is None else _scale(code, positions, distance > 0))
    for chunked in (False, True):
        visible = (distance >= 0) & (at >= first_visible(at, window, chunked)[:, None])
        if torch.where(visible, found.abs() <= rounding, found < _HIDDEN).all():
            scale = 1.0 if scores is None else _scale(code, positions, visible.tril(-1))
            return Mask(scale, window, chunked, constant(plan, slopes.flatten().float()) if slopes.any() else None)
    raise DeploymentError("its attention mask is not causal, a sliding window, chunks or ALiBi")


def _scale(code: _Code, positions: list[int], visible: Tensor) -> float:
    """The factor by which a score grows on its way, if that is all that happens to it."""
    factors = [code(positions, score)[:, visible] / score for score in (_HUGE, -_HUGE)]
    factors += [(code.towards_first(1, score) - code.towards_first(1)) / score for score in (30, -1)]
    if not visible.any() or not all(torch.allclose(factor, factors[0][0, 0], rtol=1e-3) for factor in factors):
        raise DeploymentError("its attention scores are not a plain multiple of query times key")
    return float(factors[0][0, 0])


def _evaluate(nodes: list[Node], given: dict[Node, Tensor], positions: Tensor) -> Tensor:
    values = dict(given)
    for node in (node for node in nodes if node not in given):
        if IRREGULAR in node.shape or node.op == "length" or min(node.shape, default=0) < TOKENS:
            raise DeploymentError("its attention mask depends on the length of the sequence")
        args = map_nodes(node.args, values.__getitem__)
        if node.op in ("positions", "indices"):
            values[node] = positions.unsqueeze(1).expand(-1, node.width)
        elif node.op == "last_entries":
            values[node] = args["x"].index_select(
                args["dim"], positions - positions[-1] - 1 + args["x"].shape[args["dim"]]
            )
        elif node.op == "aten.index.Tensor" and (axis := node["self"].token_axis) is not None:
            indices = list(args["indices"])  # Entries for tokens are there only for these positions.
            if axis < len(indices) and indices[axis] is not None:
                indices[axis] = (indices[axis].unsqueeze(-1) == positions).int().argmax(-1)
                if not positions[indices[axis]].equal(args["indices"][axis]):
                    raise DeploymentError("its attention mask looks at other tokens than the query and the key")
            values[node] = ops.run(node, args | {"indices": indices})
        elif node.op == "aten.reshape.default":
            values[node] = args["self"].reshape(sized(node.shape, len(positions)))
        elif _works_by_pair(node, args):
            values[node] = ops.run(node, args)
        else:
            raise DeploymentError(f"its attention mask is made with {node.op}, which paged attention cannot follow")
    return values[nodes[-1]]


def _works_by_pair(node: Node, args: dict[str, Tensor]) -> bool:
    if "." not in node.op or node.op in ATEN_LAYOUTS:
        return node.varies != Varies.WITH_TOKENS or "." in node.op
    name = node.op.split(".")[1]
    if name in ("triu", "tril"):
        return node["diagonal"] == (name == "triu")
    if name == "sum":  # Of padding tokens, of which there are none.
        return not args["self"].any()
    keeps_tokens = min(node.shape, default=0) < 0 or all(min(x.shape, default=0) >= 0 for x in node.inputs)
    return keeps_tokens and (name in _BY_PAIR or torch.Tag.pointwise in ops.function_of(node.op).tags)  # type: ignore[attr-defined]
