"""Works out what a model does to its attention scores, by running that code on a few positions far apart."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.errors import DeploymentError
from autodeploy.graph.nodes import aten, constant, is_learnt
from autodeploy.ops.attention import bias_by_distance, first_visible
from autodeploy.ops.constants import Constants
from autodeploy.ops.layout import ATEN_LAYOUTS
from autodeploy.plan import IRREGULAR, TOKENS, Node, Plan, Varies, in_order, map_nodes, sized

_MASKED_OUT = -9000  # A score this far down has no weight. The oldest models subtract 10,000.
_FARTHEST = 2**22  # float32 still tells neighbouring positions apart.
_HUGE_SCORE = 2.0**50  # A score beside which any bias vanishes.
# Besides element-wise ops, these give the same for a pair of positions whichever other positions are there.
_PAIRWISE = {"_to_copy", "index_select", "index", "where", "masked_fill", "max", "__and__", "__or__", "floor_divide"}


@dataclass
class Mask:
    """What a model does to its attention scores, as the arguments of paged attention."""

    scale: float = 1.0
    window: int | None = None
    chunked: bool = False  # The window does not slide: the sequence is divided into chunks of that length.
    slopes: Node | None = None  # ALiBi's, one for each head.


@dataclass
class _ScoreCode:
    """The nodes between the matmul of queries and keys and the softmax, or the nodes that make a mask."""

    nodes: list[Node]
    constants: dict[Node, Tensor]
    scores: Node | None  # The matmul's result. None for a mask.
    heads: int

    def run(self, positions: list[int], score: float = 0) -> Tensor:
        """Runs the code on these positions, where every query gives `score` to every earlier key.

        Returns:
            The result as [head, query, key], less its diagonal, since a softmax ignores what is added to a whole row.
        """
        count = len(positions)
        given = dict(self.constants)
        if self.scores is not None:
            scores = torch.full((self.heads, count, count), float(score)).tril(-1)
            given[self.scores] = scores.view(sized(self.scores.shape, count))
        result = _evaluate(self.nodes, given, torch.tensor(positions))
        if result.dtype == torch.bool:
            result = torch.where(result, 0.0, -torch.inf)
        result = result.double().reshape(-1, count, count).expand(self.heads, -1, -1)
        return result - result.diagonal(dim1=1, dim2=2).unsqueeze(2)

    def towards_first(self, position: int, score: float = 0) -> Tensor:
        """Returns, for each head, what becomes of the score that this position gives to position 0."""
        return self.run([0, position], score)[:, 1, 0]


def read_mask(root: Node, scores: Node | None, heads: int, plan: Plan) -> Mask:
    """Finds the scale, the window and the ALiBi slopes of an attention.

    Args:
        root: A mask, or what becomes of `scores` before the softmax.
        scores: The matmul of queries and keys. None if `root` is a mask.
        heads: The number of query heads.
        plan: The plan that holds these nodes.

    Raises:
        DeploymentError: The code does anything that paged attention lacks.
    """
    nodes = in_order(root, lambda node: node is scores or node.is_constant)
    if any(node.op == "token_ids" or is_learnt(node) for node in nodes):
        raise DeploymentError("its attention mask depends on the tokens or on weights")
    constants = {node: Constants(plan.tensors)(node) for node in nodes if node.is_constant}
    code = _ScoreCode(nodes, constants, scores, heads)
    limit = min(plan.max_positions or _FARTHEST, _FARTHEST)
    slopes = _find_slopes(code, limit)
    window = _find_window(code, slopes, limit)

    # Those were measured from position 0 alone. They must now explain every pair of the test positions.
    positions = _test_positions(window, limit)
    keys = torch.tensor(positions)
    queries = keys[:, None]
    distance = queries - keys
    head_slopes = slopes.view(-1, 1, 1)
    bias = code.run(positions) + head_slopes * distance  # What ALiBi does not explain.
    if plan.is_two_way:
        if window or slopes.any() or bias.abs().max() > 1e-4:
            raise DeploymentError("its attention is bidirectional, but does not treat all tokens alike")
        return Mask(_find_scale(code, positions, distance > 0))
    rounding = 1e-4 + 1e-6 * head_slopes.abs() * (queries + min(limit, 2**16))
    for chunked in (False, True):
        visible = (distance >= 0) & (keys >= first_visible(keys, window, chunked)[:, None])
        if torch.where(visible, bias.abs() <= rounding, bias < _MASKED_OUT).all():
            mask = Mask(_find_scale(code, positions, visible.tril(-1)), window, chunked)
            if slopes.any():
                mask.slopes = constant(plan, slopes.float())
            return mask
    raise DeploymentError("its attention mask is not causal, a sliding window, chunks or ALiBi")


def read_bias(root: Node, plan: Plan) -> Node:
    """Finds the biases that a model computes for each token, head and distance, and lays out by the pairs of tokens.

    Args:
        root: What it adds to the scores, as [1, head, query, key].
        plan: The plan that holds it.

    Returns:
        The biases as [1, head, query, distance].

    Raises:
        DeploymentError: The bias is of another kind.
    """
    other = root["other"]
    if root.op == "aten.mul.Tensor" and (not isinstance(other, Node) or other.shape[-1:] in ((), (1,))):
        biases = read_bias(root["self"], plan)  # A factor for each query may as well come before the layout.
        return aten("mul.Tensor", biases, self=biases, other=other)
    _, inputs = pairwise_nodes(root)
    sources = [node for node in inputs if node.varies == Varies.WITH_TOKENS]
    if len(sources) == 1 and sources[0].shape[:3] == (*root.shape[:2], TOKENS):
        (biases,) = sources
        nodes = in_order(root, lambda node: node is biases or node.is_constant)
        if not any(map(is_learnt, nodes)):
            positions = torch.tensor(_test_positions(biases.shape[-1], _FARTHEST))
            given = {node: Constants(plan.tensors)(node) for node in nodes if node.is_constant}
            given[biases] = torch.randn(sized(biases.shape, len(positions)), generator=torch.Generator().manual_seed(0))
            if _evaluate(nodes, given, positions).equal(
                bias_by_distance(given[biases], positions[:, None] - positions)
            ):
                return biases
    raise DeploymentError("its attention adds a bias that is not set by the query and the distance")


def pairwise_nodes(root: Node) -> tuple[list[Node], list[Node]]:
    """Returns the nodes up to `root` that have a value for each pair of tokens, and their other inputs."""

    def is_input(node: Node) -> bool:
        return sum(size < 0 for size in node.shape) < 2

    nodes = in_order(root, is_input)
    return [node for node in nodes if not is_input(node)], [node for node in nodes if is_input(node)]


def evaluate_pairs(nodes: list[Node], given: dict[Node, Tensor], tokens: int) -> Tensor:
    """Computes the last of some `pairwise_nodes` for so many tokens, from the values of their inputs."""
    values = dict(given)
    for node in nodes:
        args = map_nodes(node.args, values.__getitem__)
        if node.op == "aten.reshape.default":
            args["shape"] = sized(node.shape, tokens)
        values[node] = ops.run(node, args)
    return values[nodes[-1]]


def _find_slopes(code: _ScoreCode, limit: int) -> Tensor:
    """Returns how much each head's score falls per position of distance."""
    for distance in (min(limit - 1, 1000), 1):  # The longest distance that is still visible rounds least.
        bias = code.towards_first(distance)
        if bias.min() > _MASKED_OUT:
            return -bias / distance
    return torch.zeros(code.heads)


def _find_window(code: _ScoreCode, slopes: Tensor, limit: int) -> int | None:
    """Returns the first position below `limit` that cannot see position 0, if there is one."""

    def is_beyond(position: int) -> bool:
        return bool(code.towards_first(position)[0] + slopes[0] * position < _MASKED_OUT)

    if not is_beyond(limit - 1):
        return None
    return bisect_left(range(limit), True, 1, key=is_beyond)


def _test_positions(window: int | None, limit: int) -> list[int]:
    """Returns positions of all magnitudes, and those around the first edges of the window."""
    edges = [3**power for power in range(14)]
    edges.append(limit - 2)
    if window:
        edges += [window, 2 * window, 3 * window]
    return sorted({min(max(0, edge + offset), limit - 1) for edge in edges for offset in (-1, 0, 1)})


def _find_scale(code: _ScoreCode, positions: list[int], visible: Tensor) -> float:
    """Returns the factor by which the code multiplies a score, and raises if it does anything else to one."""
    if code.scores is None:
        return 1.0
    factors = [code.run(positions, score)[:, visible] / score for score in (_HUGE_SCORE, -_HUGE_SCORE)]
    factors += [(code.towards_first(1, score) - code.towards_first(1)) / score for score in (30, -1)]
    if not visible.any() or not all(torch.allclose(factor, factors[0][0, 0], rtol=1e-3) for factor in factors):
        raise DeploymentError("its attention scores are not a plain multiple of query times key")
    return float(factors[0][0, 0])


def _evaluate(nodes: list[Node], given: dict[Node, Tensor], positions: Tensor) -> Tensor:
    """Computes the last of `nodes` for a sequence of which only these positions are present."""
    values = dict(given)
    for node in nodes:
        if node in given:
            continue
        if IRREGULAR in node.shape or node.op == "length" or min(node.shape, default=0) < TOKENS:
            raise DeploymentError("its attention mask depends on the length of the sequence")
        values[node] = _evaluate_node(node, map_nodes(node.args, values.__getitem__), positions)
    return values[nodes[-1]]


def _evaluate_node(node: Node, args: dict[str, Any], positions: Tensor) -> Tensor:
    if node.op in ("positions", "indices"):
        return positions.unsqueeze(1).expand(-1, node.width)
    if node.op == "last_entries":
        table: Tensor = args["x"]
        first_entry = table.shape[args["dim"]] - (positions[-1] + 1)
        return table.index_select(args["dim"], first_entry + positions)
    if node.op == "aten.index.Tensor" and node["self"].token_axis is not None:
        indices = _reindex_tokens(args["indices"], node["self"].token_axis, positions)
        return ops.run(node, args | {"indices": indices})
    if node.op == "aten.reshape.default":
        return torch.reshape(args["self"], sized(node.shape, len(positions)))
    if _is_pairwise(node, args):
        return ops.run(node, args)
    raise DeploymentError(f"its attention mask is made with {node.op}, which paged attention cannot follow")


def _reindex_tokens(indices: list[Any], token_axis: int, positions: Tensor) -> list[Any]:
    """Turns the positions in an index into places in `positions`, since only those tokens have entries."""
    if token_axis >= len(indices) or indices[token_axis] is None:
        return indices
    wanted = indices[token_axis]
    places = (wanted.unsqueeze(-1) == positions).int().argmax(-1)
    if not positions[places].equal(wanted):
        raise DeploymentError("its attention mask looks at other tokens than the query and the key")
    return [*indices[:token_axis], places, *indices[token_axis + 1 :]]


def _is_pairwise(node: Node, args: dict[str, Tensor]) -> bool:
    """Whether the op gives the same for a pair of positions, whichever other positions are present."""
    if node.op in ATEN_LAYOUTS:
        return True
    if "." not in node.op:  # One of our own ops.
        return node.varies != Varies.WITH_TOKENS
    name = node.op.split(".")[1]
    if name == "gather":
        return bool(node["self"].shape[node["dim"]] > 0)
    if name == "triu":
        return bool(node["diagonal"] == 1)
    if name == "tril":
        return bool(node["diagonal"] == 0)
    if name == "sum":  # Of padding tokens, of which there are none.
        return not args["self"].any()
    reduces_tokens = not _grows_with_tokens(node) and any(map(_grows_with_tokens, node.inputs))
    if reduces_tokens:
        return False
    return name in _PAIRWISE or torch.Tag.pointwise in ops.function_of(node.op).tags  # type: ignore[attr-defined]


def _grows_with_tokens(node: Node) -> bool:
    return any(size < 0 for size in node.shape)
