"""Gives ATen ops one spelling each, drops those that do nothing, and takes the length out of their arguments."""

import torch

from autodeploy.graph.nodes import aten, expand, from_rows, reshape
from autodeploy.ops.layout import ATEN_LAYOUTS
from autodeploy.plan import IRREGULAR, TOKENS, Node

_IDENTITIES = {"alias", "clone", "contiguous", "detach", "lift_fresh_copy"}
_RESHAPES = {"view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_CASTS = {"to", "_to_copy", "type_as"}
_SLICES = {"slice", "narrow", "tensor_split", "split", "split_with_sizes", "chunk", "expand", "expand_as", "repeat"}
_FILLS = {"zeros": 0, "empty": 0, "ones": 1, "full": 0}


class Simplifier:
    def __init__(self, positions: Node) -> None:
        self.positions = positions
        # Over one whole sequence, each token's index is its position.
        self.indices = positions if positions.width == 1 else Node("indices", (TOKENS, 1), torch.int64)

    def __call__(self, node: Node) -> Node:
        if IRREGULAR in node.shape:
            return node
        name = node.op.split(".")[1]
        x = node["self"] or node["input"]
        if name == "arange" and node.shape == (TOKENS,) and _is_length(node["end"]) and not node["start"]:
            return from_rows(self.indices, node.shape, node.dtype)
        if (kind := name.removeprefix("new_").removesuffix("_like")) in _FILLS:
            return self.filled(node, node.args.get("fill_value", _FILLS[kind]))
        if name in ("cat", "concat", "concatenate"):
            parts = [part for part in node["tensors"] if 0 not in part.shape]
            return parts[0] if len(parts) == 1 else aten("cat.default", node, tensors=parts, dim=node["dim"])
        if not isinstance(x, Node):
            return node
        if name == "baddbmm":
            product = aten("bmm.default", node, self=node["batch1"], mat2=node["batch2"])
            product, x = (aten("mul.Tensor", y, self=y, other=node[k]) for y, k in ((product, "alpha"), (x, "beta")))
            return aten("add.Tensor", node, self=product, other=x, alpha=1)
        return self.without_fill(node, name, x) or self.rearranged(node, name, x)

    def filled(self, like: Node, value: float) -> Node:
        if min(like.shape, default=0) >= 0:
            return aten("full.default", like, size=list(like.shape), fill_value=value, dtype=like.dtype)
        options = {"shape": list(like.shape), "value": value, "dtype": like.dtype}
        return Node("filled", like.shape, like.dtype, like=self.positions, **options)

    def without_fill(self, node: Node, name: str, x: Node) -> Node | None:
        """Above all for the padding mask, which is all ones."""
        for kept, fill in ((x, node["other"]), (node["other"], x)) if name in ("mul", "add") else ():
            is_neutral = isinstance(fill, Node) and fill.op == "filled" and fill["value"] == (name == "mul")
            if is_neutral and _is_like(kept, node) and node["alpha"] in (None, 1):
                return kept
        if x.op != "filled" or min(node.shape, default=0) >= 0:
            return None
        if node.op in ATEN_LAYOUTS or name in _RESHAPES or (name in _CASTS and x["value"] in (0, 1)):
            return self.filled(node, x["value"])
        if name == "cumsum" and x["value"] == 1 and x.width == 1 and x.shape[node["dim"]] == TOKENS:
            return aten("add.Tensor", node, self=from_rows(self.indices, node.shape, node.dtype), other=1, alpha=1)
        return None

    def rearranged(self, node: Node, name: str, x: Node) -> Node:
        if name in _IDENTITIES or (name == "dropout" and not (node["train"] and node["p"])):
            return x
        if _is_like(x, node) and name in {*_SLICES, *_RESHAPES, *_CASTS}:
            return x
        if name in _RESHAPES and x.dtype == node.dtype and IRREGULAR not in x.shape:
            return reshape(x, node.shape)
        if name in _CASTS:
            return aten("_to_copy.default", node, self=x, dtype=node.dtype)
        if name in ("expand", "expand_as"):
            if sum(size < 0 for size in x.shape) == sum(size < 0 for size in node.shape):
                return expand(x, node.shape)
            return aten("add.Tensor", node, self=self.filled(node, 0), other=x, alpha=1)
        if name == "copy" and _is_like(node["src"], node):
            return node["src"]
        if name == "slice" and node.shape[dim := node["dim"]] == TOKENS and x.shape[dim] > 0 and node["step"] == 1:
            index = from_rows(self.indices, (TOKENS,))
            if not node["start"]:
                return aten("index_select.default", node, self=x, dim=dim, index=index)
            if not isinstance(node["end"], Node):
                return Node("last_entries", node.shape, node.dtype, x=x, dim=dim, index=index)  # Only for masks.
        return node


def _is_length(value: object) -> bool:
    return isinstance(value, Node) and bool(value["is_whole"])


def _is_like(value: object, node: Node) -> bool:
    return isinstance(value, Node) and (value.shape, value.dtype) == (node.shape, node.dtype)
