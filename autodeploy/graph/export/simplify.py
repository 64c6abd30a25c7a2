"""Gives ATen ops one spelling each, drops those that do nothing, and takes the length out of their arguments."""

import torch

from autodeploy.graph.nodes import aten, expand, from_rows, reshape
from autodeploy.ops.layout import ATEN_LAYOUTS
from autodeploy.plan import IRREGULAR, TOKENS, Node

_IDENTITIES = {"alias", "clone", "contiguous", "detach", "lift_fresh_copy"}
_RESHAPES = {"view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_CASTS = {"to", "_to_copy", "type_as"}
_SLICES = {"slice", "narrow", "tensor_split", "split", "split_with_sizes", "chunk", "expand", "expand_as", "repeat"}
_FILL_VALUES = {"zeros": 0, "empty": 0, "ones": 1, "full": 0}
_NEUTRAL_VALUES = {"add": 0, "mul": 1}


class Simplifier:
    """Turns a node into a simpler one of the same value. The node's inputs must have been simplified already.

    Args:
        positions: The plan's "positions" input.
    """

    def __init__(self, positions: Node) -> None:
        self._positions = positions
        # Over one whole sequence, each token's index is its position, unless positions have several axes.
        self._indices = positions if positions.width == 1 else Node("indices", (TOKENS, 1), torch.int64)

    def __call__(self, node: Node) -> Node:
        if IRREGULAR in node.shape:
            return node
        name = node.op.split(".")[1]
        if name == "arange" and node.shape == (TOKENS,) and _is_length(node["end"]) and not node["start"]:
            return from_rows(self._indices, node.shape, node.dtype)
        fill = name.removeprefix("new_").removesuffix("_like")
        if fill in _FILL_VALUES:
            return self._filled(node, node.args.get("fill_value", _FILL_VALUES[fill]))
        if name in ("cat", "concat", "concatenate"):
            return _simplify_cat(node)
        x = node["self"] or node["input"]
        if not isinstance(x, Node):
            return node
        if name == "baddbmm":
            return _decompose_baddbmm(node, x)
        simpler = _drop_neutral_operand(node, name, x) or self._fold_fill(node, name, x)
        if simpler:
            return simpler
        return self._simplify_layout(node, name, x)

    def _filled(self, like: Node, value: float) -> Node:
        """Returns a node with the shape and dtype of `like` that has one value everywhere."""
        if _num_token_axes(like) == 0:
            return aten("full.default", like, size=list(like.shape), fill_value=value, dtype=like.dtype)
        options = {"shape": list(like.shape), "value": value, "dtype": like.dtype}
        return Node("filled", like.shape, like.dtype, like=self._positions, **options)

    def _fold_fill(self, node: Node, name: str, x: Node) -> Node | None:
        """Works out an op on a "filled" node. This is above all for the padding mask, which is all ones."""
        if x.op != "filled" or _num_token_axes(node) == 0:
            return None
        if node.op in ATEN_LAYOUTS or name in _RESHAPES or (name in _CASTS and x["value"] in (0, 1)):
            return self._filled(node, x["value"])
        if name == "cumsum" and x["value"] == 1 and x.width == 1 and x.shape[node["dim"]] == TOKENS:
            return aten("add.Tensor", node, self=from_rows(self._indices, node.shape, node.dtype), other=1, alpha=1)
        return None

    def _simplify_layout(self, node: Node, name: str, x: Node) -> Node:
        """Simplifies an op that only copies, moves or casts the values of `x`. Any other op is returned as it is."""
        if _does_nothing(node, name, x):
            return x
        if name in _RESHAPES and x.dtype == node.dtype and IRREGULAR not in x.shape:
            return reshape(x, node.shape)
        if name in _CASTS:
            return aten("_to_copy.default", node, self=x, dtype=node.dtype)
        if name in ("expand", "expand_as"):
            if _num_token_axes(x) == _num_token_axes(node):
                return expand(x, node.shape)
            return aten("add.Tensor", node, self=self._filled(node, 0), other=x, alpha=1)
        if name == "copy" and _is_like(node["src"], node):
            return node["src"]
        if name == "slice":
            return self._simplify_slice(node, x)
        return node

    def _simplify_slice(self, node: Node, x: Node) -> Node:
        """Turns `table[:length]` and `table[-length:]` into lookups by the index of each token."""
        dim = node["dim"]
        if node.shape[dim] != TOKENS or x.shape[dim] <= 0 or node["step"] != 1:
            return node
        index = from_rows(self._indices, (TOKENS,))
        if not node["start"]:
            return aten("index_select.default", node, self=x, dim=dim, index=index)
        if not isinstance(node["end"], Node):
            return Node("last_entries", node.shape, node.dtype, x=x, dim=dim, index=index)  # Only masks may use it.
        return node


def _simplify_cat(node: Node) -> Node:
    parts = [part for part in node["tensors"] if 0 not in part.shape]
    if len(parts) == 1:
        return parts[0]
    return aten("cat.default", node, tensors=parts, dim=node["dim"])


def _decompose_baddbmm(node: Node, x: Node) -> Node:
    """baddbmm(x, a, b) -> alpha * bmm(a, b) + beta * x"""
    matmul = aten("bmm.default", node, self=node["batch1"], mat2=node["batch2"])
    scaled_matmul = aten("mul.Tensor", matmul, self=matmul, other=node["alpha"])
    scaled_x = aten("mul.Tensor", x, self=x, other=node["beta"])
    return aten("add.Tensor", node, self=scaled_matmul, other=scaled_x, alpha=1)


def _drop_neutral_operand(node: Node, name: str, x: Node) -> Node | None:
    """x * ones -> x, and x + zeros -> x"""
    if name not in _NEUTRAL_VALUES or node["alpha"] not in (None, 1):
        return None
    for kept, other in ((x, node["other"]), (node["other"], x)):
        is_neutral = isinstance(other, Node) and other.op == "filled" and other["value"] == _NEUTRAL_VALUES[name]
        if is_neutral and _is_like(kept, node):
            return kept
    return None


def _does_nothing(node: Node, name: str, x: Node) -> bool:
    if name in _IDENTITIES:
        return True
    if name == "dropout":
        return not (node["train"] and node["p"])
    return _is_like(x, node) and name in _SLICES | _RESHAPES | _CASTS


def _num_token_axes(node: Node) -> int:
    return sum(size < 0 for size in node.shape)


def _is_length(value: object) -> bool:
    """Whether it is the length of the sequence itself."""
    return isinstance(value, Node) and bool(value["is_whole"])


def _is_like(value: object, node: Node) -> bool:
    return isinstance(value, Node) and value.shape == node.shape and value.dtype == node.dtype
