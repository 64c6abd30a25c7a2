"""A model as plain data: a graph of named ops, with no weights and no Python code.

Capture makes a plan, the passes rewrite it, and a backend runs it.
"""

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch

from autodeploy.quantization.quantized_weight import BITS

TOKENS = -1  # In a shape: the axis that has one entry per token of the step. With k entries per token it is -k.
IRREGULAR = -(2**62)  # In a shape: an axis that grows with the tokens in any other way.


class Varies(enum.IntEnum):
    """What a value depends on. A node varies as much as the most varying of its inputs."""

    NEVER = 0
    WITH_POSITIONS = 1
    WITH_TOKENS = 2


INPUTS = {
    "positions": Varies.WITH_POSITIONS,
    "indices": Varies.WITH_POSITIONS,  # 0, 1, 2, ... where positions are something else. Only masks may use them.
    "length": Varies.WITH_POSITIONS,  # A number that follows from the length. Only masks may use it.
    "token_ids": Varies.WITH_TOKENS,
    "batch": Varies.WITH_TOKENS,
    "cache": Varies.WITH_TOKENS,
    "state": Varies.WITH_TOKENS,
    "adapters": Varies.WITH_TOKENS,
}


def map_nodes(value: Any, change: Callable[["Node"], Any]) -> Any:
    """A copy of nested arguments, with `change` applied to each node in them."""
    if isinstance(value, Node):
        return change(value)
    if isinstance(value, dict):
        return {key: map_nodes(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_nodes(item, change) for item in value]
    return value


class Node:
    """One value. `op` is an ATen name such as "aten.mul.Tensor", a name from `autodeploy.ops`, or a source.

    The sources are the INPUTS, "weight" (from the checkpoint), "tensor" (from `Plan.tensors`) and "all_positions".
    A weight with `part=[dim, start, stop]` is that stretch of the checkpoint's.
    Where an op has several results, the argument `item` says which one this is.
    """

    __slots__ = ("args", "dtype", "op", "shape", "varies")

    def __init__(self, op: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32, /, **args: Any) -> None:
        self.op = op
        self.shape = tuple(shape)
        self.dtype = dtype
        self.args = args
        self.varies: Varies = max((node.varies for node in self.inputs), default=INPUTS.get(op, Varies.NEVER))

    def __getitem__(self, name: str) -> Any:
        return self.args.get(name)

    def __repr__(self) -> str:
        return f"<{self.op} {list(self.shape)}>"

    @property
    def inputs(self) -> list["Node"]:
        found: list[Node] = []
        map_nodes(self.args, found.append)
        return found

    @property
    def is_constant(self) -> bool:
        return self.varies == Varies.NEVER

    @property
    def width(self) -> int:
        """The number of values for each token."""
        return math.prod(map(abs, self.shape))

    @property
    def token_axis(self) -> int | None:
        """The axis along which the tokens lie, if there is exactly one."""
        axes = [axis for axis, size in enumerate(self.shape) if size < 0]
        return axes[0] if len(axes) == 1 and IRREGULAR not in self.shape else None

    def but(self, /, **args: Any) -> "Node":
        """The same op, with some arguments changed."""
        return Node(self.op, self.shape, self.dtype, **self.args | args)


def sized(shape: Sequence[int], tokens: int) -> list[int]:
    """A node's shape in a step of so many tokens."""
    return [-size * tokens if size < 0 else size for size in shape]


def rows(op: str, width: int, /, **args: Any) -> Node:
    """A canonical op."""
    return Node(op, (TOKENS, width), **args)


def in_order(root: Node, stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """`root` and all that it needs, inputs first. The inputs of a node that `stop` accepts are left out."""

    def visit(node: Node) -> tuple[Node, Iterator[Node]]:
        return node, iter(() if stop(node) else node.inputs)

    order = []
    seen = {root}
    stack = [visit(root)]
    while stack:
        child = next((node for node in stack[-1][1] if node not in seen), None)
        if child is None:
            order.append(stack.pop()[0])
        else:
            seen.add(child)
            stack.append(visit(child))
    return order


@dataclass(frozen=True)
class CacheSpec:
    """What one attention call keeps between steps."""

    heads: int
    key_dim: int
    value_dim: int
    window: int | None = None


class LatentSpec(CacheSpec):
    """Each value is the front of its key, as in latent attention, so only the keys need memory."""


@dataclass
class Plan:
    output: Node
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)  # Constants that no checkpoint holds.
    caches: list[CacheSpec] = field(default_factory=list)
    max_positions: int | None = None  # Where the captured code holds only up to some length.
    states: list[tuple[int, ...]] = field(default_factory=list)  # What each recurrent op keeps for one sequence.
    coded: dict[str, str] = field(default_factory=dict)  # The weights that are quantized, each with its kind.
    is_two_way: bool = False  # Its attention sees whole sequences, so a step must hold them whole, and say so.

    @property
    def window(self) -> int | None:
        """How far back the farthest-seeing layer looks, if all are bounded."""
        windows = [spec.window or 0 for spec in self.caches]
        return max(windows) if windows and all(windows) else None

    @property
    def state_bytes(self) -> int:
        """For one sequence. States are float32."""
        return 4 * sum(map(math.prod, self.states))

    @property
    def table_bytes(self) -> int:
        """For one position, in the tables that are worked out for the longest sequence."""
        tables = {node["table"] for node in self.runtime_nodes() if node.op == "embedding"}
        return 4 * sum(table.width for table in tables if table.token_axis is not None)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """About what it holds of the checkpoint, with floats in `dtype`. Tied weights count once."""

        def size(weight: Node) -> float:
            return (BITS[self.coded[weight["name"]]] + 0.5) / 8 if weight["name"] in self.coded else dtype.itemsize

        held = 0.0
        read = set[Node]()
        for root in {x for node in self.runtime_nodes() for x in node.inputs if x.is_constant}:
            read.update(weights := [x for x in in_order(root) if x.op == "weight"])
            count = sum(weight.width for weight in weights)
            count = count if root.token_axis is not None else min(count, root.width)  # It may keep less than it reads.
            held += count * max(map(size, weights), default=0)
        return int(min(held, sum(weight.width * size(weight) for weight in read)))

    @property
    def head(self) -> Node | None:
        """The product that gives the logits. They may yet be scaled, capped or gathered."""
        tail = in_order(self.output, lambda node: node.op == "linear" or node.is_constant)
        products = [node for node in tail if node.op == "linear"]
        return products[0] if len(products) == 1 else None

    @property
    def position_axes(self) -> int:
        return max((node.width for node in self.runtime_nodes() if node.op == "positions"), default=1)

    @property
    def vocab_size(self) -> int | None:
        """The number of ids that every table of token embeddings has. A rank's part of a table takes any id."""
        lookups = [node for node in self.runtime_nodes() if node.op == "embedding" and node["ids"].op == "token_ids"]
        return min((node["table"].shape[0] for node in lookups if node["first"] is None), default=None)

    def runtime_nodes(self) -> list[Node]:
        """The nodes that change from step to step, in the order in which they run."""
        return [node for node in in_order(self.output, lambda node: node.is_constant) if not node.is_constant]

    steps = runtime_nodes  # The name in release 0.1.0.

    def compact_caches(self) -> list[CacheSpec]:
        """`caches`, with a `LatentSpec` for each that can be one."""
        specs = list(self.caches)
        for node in self.runtime_nodes():
            if node.op == "write_cache" and node["cos"] is None:
                spec = specs[index := node["cache"]["index"]]
                can_be = spec.heads == 1 and spec.value_dim < spec.key_dim
                if can_be and self._origins(node["key"])[: spec.value_dim] == self._origins(node["value"]):
                    specs[index] = LatentSpec(**asdict(spec))
        return specs

    def _origins(self, node: Node) -> list[tuple[Node, int]]:
        """For each column, the node that computes it, and its column there."""
        if node.op == "columns":
            return self._origins(node["x"])[node["start"] : node["stop"]]
        if node.op == "gather" and node["index"].op == "tensor":
            joined = [origin for x in (node["x"], node["y"]) if x for origin in self._origins(x)]
            return [joined[column] for column in self.tensors[node["index"]["name"]].tolist()]
        return [(node, column) for column in range(node.width)]

    def on_logit_rows(self) -> set[Node]:
        """The steps that have a row only for the tokens whose logits are wanted."""
        nodes = set[Node]()
        for node in self.runtime_nodes():
            if node.op == "select_rows" or nodes.intersection(node.inputs):
                nodes.add(node)
        return nodes

    def used_tensors(self) -> dict[str, torch.Tensor]:
        return {node["name"]: self.tensors[node["name"]] for node in in_order(self.output) if node.op == "tensor"}

    def to_data(self) -> dict[str, Any]:
        """All but `tensors`, as values that JSON can hold."""
        numbers = {node: number for number, node in enumerate(in_order(self.output))}

        def encode(value: Any) -> Any:
            if isinstance(value, Node):
                return {"node": numbers[value]}
            if isinstance(value, torch.dtype):
                return {"dtype": str(value).removeprefix("torch.")}
            return [encode(item) for item in value] if isinstance(value, list | tuple) else value

        nodes = [
            [node.op, node.shape, encode(node.dtype), {name: encode(value) for name, value in node.args.items()}]
            for node in numbers
        ]
        caches = [asdict(spec) for spec in self.caches]
        rest = {"max_positions": self.max_positions, "states": self.states, "coded": self.coded}
        rest["is_two_way"] = self.is_two_way
        return {"nodes": nodes, "caches": caches, **rest}

    @classmethod
    def from_data(cls, data: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Self:
        nodes: list[Node] = []
        dtypes = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}

        def decode(value: Any) -> Any:
            if isinstance(value, dict):
                return nodes[value["node"]] if "node" in value else dtypes[value["dtype"]]
            return [decode(item) for item in value] if isinstance(value, list) else value

        for op, shape, dtype, args in data["nodes"]:
            nodes.append(Node(op, shape, decode(dtype), **{name: decode(value) for name, value in args.items()}))
        caches = [CacheSpec(**spec) for spec in data["caches"]]
        rest = {name: data[name] for name in ("max_positions", "coded", "is_two_way")}
        return cls(nodes[-1], tensors, caches, states=list(map(tuple, data["states"])), **rest)
