"""The intermediate representation: a model as a graph of named ops, with no weights and no Python code.

Capture makes a plan, the passes rewrite it, and a backend runs it.
"""

import enum
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from autodeploy.quantization.kinds import ENCODINGS
from autodeploy.utils.dtypes import dtype_name

TOKENS = -1  # In a shape: the axis that has one entry per token of the step. With k entries per token it is -k.
IRREGULAR = -(2**62)  # In a shape: an axis that grows with the tokens in any other way.


class Varies(enum.IntEnum):
    """What a value depends on. A node varies as much as the most varying of its inputs."""

    NEVER = 0
    WITH_POSITIONS = 1
    WITH_TOKENS = 2


# The ops whose values come from outside the plan, with what each depends on.
INPUTS = {
    "positions": Varies.WITH_POSITIONS,
    "indices": Varies.WITH_POSITIONS,  # 0, 1, 2, ... where positions are something else. Only masks may use them.
    "length": Varies.WITH_POSITIONS,  # A number that follows from the length. Only masks may use it.
    "token_ids": Varies.WITH_TOKENS,
    "token_types": Varies.WITH_TOKENS,
    "batch": Varies.WITH_TOKENS,
    "cache": Varies.WITH_TOKENS,
    "state": Varies.WITH_TOKENS,
    "adapters": Varies.WITH_TOKENS,
}


def map_nodes(value: Any, change: Callable[["Node"], Any]) -> Any:
    """Returns a copy of nested arguments, with `change` applied to each node in them."""
    if isinstance(value, Node):
        return change(value)
    if isinstance(value, dict):
        return {key: map_nodes(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_nodes(item, change) for item in value]
    return value


class Node:
    """One value of a plan: the result of an op on some arguments. `node["name"]` is an argument, or None.

    A node without inputs is a source: one of `INPUTS`, "weight" (from the checkpoint), "tensor" (from `Plan.tensors`)
    or "all_positions". A weight with `part=[dim, start, stop]` is that slice of the checkpoint's weight.

    Args:
        op: An ATen name such as "aten.mul.Tensor", a name from `autodeploy.ops`, or a source.
        shape: The shape of the result, in which a negative size stands for tokens. See `TOKENS`.
        dtype: The dtype of the result.
        **args: The op's arguments by name: nodes, plain values, or lists of those. Where the op has several results,
            `item` says which of them this node is.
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
        """The nodes among its arguments."""
        found: list[Node] = []
        map_nodes(self.args, found.append)
        return found

    @property
    def is_constant(self) -> bool:
        """Whether it is the same in every step, so that it is computed once, at load."""
        return self.varies == Varies.NEVER

    @property
    def width(self) -> int:
        """The number of values for each token. For a value with no token axis, the number of all its values."""
        return math.prod(map(abs, self.shape))

    @property
    def token_axis(self) -> int | None:
        """The axis along which the tokens lie, if there is exactly one."""
        axes = [axis for axis, size in enumerate(self.shape) if size < 0]
        if len(axes) != 1 or IRREGULAR in self.shape:
            return None
        return axes[0]

    def but(self, /, **args: Any) -> "Node":
        """Returns a new node of the same op, with these arguments changed."""
        return Node(self.op, self.shape, self.dtype, **self.args | args)


def sized(shape: Sequence[int], tokens: int) -> list[int]:
    """Returns the actual shape that a node's shape has in a step of so many tokens."""
    return [-size * tokens if size < 0 else size for size in shape]


def rows(op: str, width: int, /, **args: Any) -> Node:
    """Returns a node of a canonical op, whose result is a float32 matrix with one row for each token.

    Args:
        op: A name in `autodeploy.ops.OPS`.
        width: The number of columns.
        **args: The arguments of the op's function.
    """
    return Node(op, (TOKENS, width), **args)


def in_order(root: Node, stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Returns `root` and every node that it needs, in topological order: inputs first.

    Args:
        root: The last node of the result.
        stop: A node that it accepts is listed, but the walk does not go on to that node's inputs.
    """

    def visit(node: Node) -> tuple[Node, Iterator[Node]]:
        inputs = () if stop(node) else node.inputs
        return node, iter(inputs)

    order = []
    seen = {root}
    stack = [visit(root)]
    while stack:
        node, inputs = stack[-1]
        child = next((x for x in inputs if x not in seen), None)
        if child is None:
            order.append(node)
            stack.pop()
        else:
            seen.add(child)
            stack.append(visit(child))
    return order


@dataclass(frozen=True)
class CacheSpec:
    """The shape of the KV cache of one attention layer."""

    heads: int
    key_dim: int
    value_dim: int
    window: int | None = None


class LatentSpec(CacheSpec):
    """A KV cache in which each value is the front of its key, as in latent attention, so only keys need memory."""


@dataclass
class Plan:
    """A model's graph, which is `output` and all that it needs, and the data that its nodes refer to."""

    output: Node
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)  # Constants that no checkpoint holds.
    caches: list[CacheSpec] = field(default_factory=list)
    max_positions: int | None = None  # Set where the captured code is right only up to some length.
    states: list[tuple[int, ...]] = field(default_factory=list)  # What each recurrent op keeps for one sequence.
    coded: dict[str, str] = field(default_factory=dict)  # The quantized weights, each with its quantization type.
    is_two_way: bool = False  # Its attention is bidirectional, so a step must hold whole sequences, and say so.

    @property
    def window(self) -> int | None:
        """The longest sliding window of any layer, if every layer has one."""
        windows = [spec.window or 0 for spec in self.caches]
        if not windows or not all(windows):
            return None
        return max(windows)

    @property
    def state_bytes(self) -> int:
        """The size of the recurrent states of one sequence. States are float32."""
        return 4 * sum(map(math.prod, self.states))

    @property
    def table_bytes(self) -> int:
        """The size of one position in the tables that are computed for the longest sequence."""
        tables = {node["table"] for node in self.runtime_nodes() if node.op == "embedding"}
        return 4 * sum(table.width for table in tables if table.token_axis is not None)

    def weight_bytes(self, dtype: torch.dtype, without: Collection[str] = ()) -> int:
        """Estimates the memory of the weights that the plan holds. Tied weights count once.

        Args:
            dtype: The dtype of the weights that are not quantized.
            without: The names of weights to leave out.
        """

        def bytes_per_value(weight: Node) -> float:
            if weight["name"] in without:
                return 0
            if weight["name"] not in self.coded:
                return dtype.itemsize
            encoding = ENCODINGS[self.coded[weight["name"]]]
            return (encoding.bits + encoding.scale_bits) / 8

        constants = {x for node in self.runtime_nodes() for x in node.inputs if x.is_constant}
        held_bytes = 0.0
        all_weights = set[Node]()
        for constant in constants:
            weights = [x for x in in_order(constant) if x.op == "weight"]
            all_weights.update(weights)
            count = sum(weight.width for weight in weights)
            if constant.token_axis is None:
                count = min(count, constant.width)  # It may keep less than it reads.
            held_bytes += count * max(map(bytes_per_value, weights), default=0)
        read_bytes = sum(weight.width * bytes_per_value(weight) for weight in all_weights)
        return int(min(held_bytes, read_bytes))

    @property
    def head(self) -> Node | None:
        """The matmul that gives the logits. They may yet be scaled, capped or all-gathered."""
        tail = in_order(self.output, lambda node: node.op == "linear" or node.is_constant)
        matmuls = [node for node in tail if node.op == "linear"]
        return matmuls[0] if len(matmuls) == 1 else None

    @property
    def position_axes(self) -> int:
        """How many numbers make up the position of a token. M-RoPE has three."""
        return max((node.width for node in self.runtime_nodes() if node.op == "positions"), default=1)

    @property
    def takes_token_types(self) -> bool:
        """Whether it reads the step's `token_types`."""
        return any(node.op == "token_types" for node in self.runtime_nodes())

    @property
    def vocab_size(self) -> int | None:
        """The number of ids that every table of token embeddings has. A rank's shard of a table takes any id."""
        lookups = [node for node in self.runtime_nodes() if node.op == "embedding" and node["ids"].op == "token_ids"]
        return min((node["table"].shape[0] for node in lookups if node["first"] is None), default=None)

    def runtime_nodes(self) -> list[Node]:
        """Returns the nodes that change from step to step, in the order in which they run."""
        return [node for node in in_order(self.output, lambda node: node.is_constant) if not node.is_constant]

    steps = runtime_nodes  # The name in release 0.1.0.

    def compact_caches(self) -> list[CacheSpec]:
        """Returns `caches`, with a `LatentSpec` in place of each that can be one."""
        specs = list(self.caches)
        for node in self.runtime_nodes():
            if node.op != "write_cache" or node["cos"] is not None or node["value"] is None:
                continue
            index = node["cache"]["index"]
            spec = specs[index]
            if spec.heads != 1 or spec.value_dim >= spec.key_dim:
                continue
            front_of_key = self._origins(node["key"])[: spec.value_dim]
            if front_of_key == self._origins(node["value"]):
                specs[index] = LatentSpec(spec.heads, spec.key_dim, spec.value_dim, spec.window)
        return specs

    def _origins(self, node: Node) -> list[tuple[Node, int]]:
        """Returns, for each column, the node that computes it and its column there."""
        if node.op == "columns":
            return self._origins(node["x"])[node["start"] : node["stop"]]
        if node.op == "gather" and node["index"].op == "tensor":
            joined = self._origins(node["x"])
            if node["y"]:
                joined += self._origins(node["y"])
            return [joined[column] for column in self.tensors[node["index"]["name"]].tolist()]
        return [(node, column) for column in range(node.width)]

    def on_logit_rows(self) -> set[Node]:
        """Returns the nodes that have a row only for the tokens whose logits are wanted."""
        nodes = set[Node]()
        for node in self.runtime_nodes():
            if node.op == "select_rows" or nodes.intersection(node.inputs):
                nodes.add(node)
        return nodes

    def used_tensors(self) -> dict[str, torch.Tensor]:
        """Returns the entries of `tensors` that some node still refers to."""
        return {node["name"]: self.tensors[node["name"]] for node in in_order(self.output) if node.op == "tensor"}

    def to_data(self) -> dict[str, Any]:
        """Returns everything but `tensors`, as values that JSON can hold.

        Artifacts store the result, so its keys are fixed: `store.schemas.PlanRecord` is their schema.
        """
        numbers = {node: number for number, node in enumerate(in_order(self.output))}

        def encode(value: Any) -> Any:
            if isinstance(value, Node):
                return {"node": numbers[value]}
            if isinstance(value, torch.dtype):
                return {"dtype": dtype_name(value)}
            if isinstance(value, list | tuple):
                return [encode(item) for item in value]
            return value

        nodes = []
        for node in numbers:
            args = {name: encode(value) for name, value in node.args.items()}
            nodes.append([node.op, node.shape, encode(node.dtype), args])
        caches = [
            {"heads": spec.heads, "key_dim": spec.key_dim, "value_dim": spec.value_dim, "window": spec.window}
            for spec in self.caches
        ]
        return {
            "nodes": nodes,
            "caches": caches,
            "max_positions": self.max_positions,
            "states": self.states,
            "coded": self.coded,
            "is_two_way": self.is_two_way,
        }

    @classmethod
    def from_data(cls, data: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Self:
        """Builds a plan again.

        Args:
            data: The result of `to_data`, which may have been through JSON.
            tensors: The plan's `tensors`.
        """
        nodes: list[Node] = []
        dtypes = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}

        def decode(value: Any) -> Any:
            if isinstance(value, dict):
                if "node" in value:
                    return nodes[value["node"]]
                return dtypes[value["dtype"]]
            if isinstance(value, list):
                return [decode(item) for item in value]
            return value

        for op, shape, dtype, encoded_args in data["nodes"]:
            args = {name: decode(value) for name, value in encoded_args.items()}
            nodes.append(Node(op, shape, decode(dtype), **args))
        caches = [
            CacheSpec(spec["heads"], spec["key_dim"], spec["value_dim"], spec.get("window")) for spec in data["caches"]
        ]
        return cls(
            output=nodes[-1],
            tensors=tensors,
            caches=caches,
            max_positions=data["max_positions"],
            states=[tuple(shape) for shape in data["states"]],
            coded=data["coded"],
            is_two_way=data["is_two_way"],
        )
