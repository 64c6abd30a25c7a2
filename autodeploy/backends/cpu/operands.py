"""Checks that an op's operands have the sizes that its kernel takes for granted. A stored plan could say anything."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from autodeploy.errors import DeploymentError
from autodeploy.ops.constants import Constants
from autodeploy.ops.dense import ACTIVATIONS
from autodeploy.ops.indexer import selection_width
from autodeploy.plan import INPUTS, Node, Plan

_NEED_ALL_TOKENS = (
    "select_rows",
    "overlay",
    "hidden_output",
    "write_cache",
    "paged_attention",
    "paged_compressed_attention",
    "select_keys",
    "causal_conv",
    "scan",
)


def check_operands(nodes: Collection[Node], plan: Plan, constants: Constants) -> None:
    """Checks the operands of each op that a kernel will run.

    `Constants` sees to it that a constant has the shape of its node, so the shapes of the nodes are enough.

    Args:
        nodes: The nodes that have a kernel.
        plan: The plan that holds them.
        constants: Gives the indices of gathers.

    Raises:
        DeploymentError: An operand does not fit.
    """
    on_logit_rows = plan.on_logit_rows()
    for node in plan.runtime_nodes():
        if node in nodes or node.op == "columns":
            checker = _OperandChecker(node, plan, constants)
            checker.require(node.width > 0, "result")
            checker.require(node["activation"] is None or node["activation"] in ACTIVATIONS, "activation")
            checker.require(node.op not in _NEED_ALL_TOKENS or on_logit_rows.isdisjoint(node.inputs), "rows")
            _CHECKS[node.op](checker)


@dataclass
class _OperandChecker:
    """The checks for one node: some helpers, and then a method for each kind of op."""

    node: Node
    plan: Plan
    constants: Constants

    def require(self, holds: bool, what: str) -> None:
        if not holds:
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in self.node.args.items() if isinstance(x, Node))
            raise DeploymentError(f"the op {self.node.op} {list(self.node.shape)} of {shapes} does not fit its {what}")

    def width(self, name: str) -> int:
        """The width of an operand, which must hold floats."""
        x = self.node[name]
        self.require(isinstance(x, Node) and x.width > 0, name)
        while x.op == "columns":
            x = x["x"]
        self.require(x.op not in INPUTS, name)
        return self.node[name].width

    def needs(self, **widths: int) -> None:
        """Requires these operands, with these widths."""
        for name, width in widths.items():
            self.require(self.width(name) == width, name)

    def may_have(self, **widths: int) -> None:
        """Requires these widths of those operands that are present."""
        self.needs(**{name: width for name, width in widths.items() if self.node[name] is not None})

    def positive_int(self, name: str, most: int, default: int | None = None) -> int:
        value: Any = self.node.args.get(name, default)
        self.require(isinstance(value, int) and 0 < value <= most, name)
        return value

    def quotient(self, whole: int, size: int, what: str) -> int:
        """Returns whole / size, which must be a whole number."""
        self.require(size > 0 and whole % size == 0, what)
        return whole // size

    def shape(self, name: str, axes: int) -> tuple[int, ...]:
        """The shape of a constant operand or of the state, which must have so many axes."""
        shape = self.node[name].shape
        if name == "state":
            shape = self.plan.states[self.node[name]["index"]]
        self.require(len(shape) == axes and min(shape) >= 0, name)
        return shape

    def columns(self) -> None:
        start = self.node["start"]
        stop = self.node["stop"]
        self.require(0 <= start == stop - self.node.width and stop <= self.node["x"].width, "columns")

    def matmul(self) -> None:
        node = self.node
        is_moe = node.op == "expert_linear"
        *experts, outputs, depth = self.shape("weight", 3 if is_moe else 2)
        slots = math.prod(experts)
        if is_moe and node["ids"] is not None:
            slots = self.width("ids")
        halves = 2 if node.op == "gated_linear" or node["gated"] else 1
        self.require(node["weight"].width > 0 and slots * outputs == halves * node.width, "weight")
        self.quotient(outputs, halves, "weight")
        self.require(self.width("x") in (depth, slots * depth), "x")
        self.require(node["bias"] is None or node["bias"].shape == (*experts, outputs), "bias")

    def embedding(self) -> None:
        shape = self.node["table"].shape
        self.require(len(shape) == 2 and shape[1] == self.node.width, "table")
        ids = self.node["ids"]
        if ids.op in ("token_ids", "positions", "token_types"):
            self.require(ids.width == 1, "ids")
        else:
            self.needs(ids=1)

    def norm(self) -> None:
        width = self.node.width
        if self.node["residual"] is not None:
            width = self.quotient(width, 2, "result")
        self.needs(x=width)
        self.may_have(residual=width, weight=width, bias=width)
        self.quotient(width, self.positive_int("group", width), "group")

    def elementwise(self) -> None:
        node = self.node
        self.needs(x=node.width)
        self.require(node["weights"] is None and (node["y"] is not None) == (node.op in ("add", "mul")), "y")
        if node["y"] is not None:
            self.quotient(node.width, self.width("y") * self.positive_int("repeat", node.width, 1), "y")

    def mix(self) -> None:
        self.require(self.node["y"] is None, "y")
        self.needs(x=self.node.width * self.width("weights"))

    def gather(self) -> None:
        width = self.width("x")
        if self.node["y"] is not None:
            width += self.width("y")
        index = self.constants(self.node["index"])
        self.require(index.shape == (self.node.width,) and bool(((index >= 0) & (index < width)).all()), "index")

    def route(self) -> None:
        experts = self.width("logits")
        self.require(self.node.width == 2 * self.positive_int("count", experts), "count")
        self.may_have(bias=experts)
        groups = self.positive_int("groups", experts, 1)
        self.positive_int("kept_groups", groups, 1)
        self.positive_int("group_best", self.quotient(experts, groups, "groups"), 1)

    def conv(self) -> None:
        taps, width = self.shape("weight", 2)
        self.require(width == self.node.width and self.shape("state", 2) == (taps - 1, width), "state")
        self.needs(x=width)
        self.may_have(bias=width)

    def scan(self) -> None:
        heads, key_dim, value_dim = self.shape("state", 3)
        self.require(self.node.width == heads * value_dim, "state")
        self.quotient(heads, self.quotient(self.width("key"), key_dim, "key"), "key")
        self.needs(query=self.width("key"), value=self.node.width)
        self.may_have(beta=heads, rates=heads * key_dim * value_dim)
        if self.node["rates"] is None:
            self.require(self.width("decay") in (heads, heads * key_dim), "decay")
        else:
            self.needs(decay=self.node.width)

    def sinusoids(self) -> None:
        node = self.node
        self.require(node["positions"].op == "positions", "positions")
        self.needs(**dict.fromkeys(("axes", "is_sine", "frequencies", "scales"), node.width))
        self.may_have(exponents=node.width)
        if node["original_length"]:
            self.needs(long_frequencies=node.width, long_scales=node.width)
        axes = self.constants(node["axes"])
        self.require(bool(((axes >= 0) & (axes < node["positions"].width)).all()), "axes")

    def rotation(self, head_dim: int) -> None:
        self.quotient(self.node.width, head_dim, "heads")
        if self.node["cos"] is not None:
            dim = self.width("cos")
            self.require(dim <= head_dim and dim % 2 == 0, "cos")
            self.needs(sin=dim)

    def rope(self) -> None:
        self.needs(x=self.node.width)
        self.rotation(self.positive_int("head_dim", self.node.width))

    def write_cache(self) -> None:
        spec = self.plan.caches[self.node["cache"]["index"]]
        self.needs(query=self.node.width, key=spec.heads * spec.key_dim)
        if spec.value_dim:
            self.needs(value=spec.heads * spec.value_dim)
        self.rotation(spec.key_dim)

    def attention(self) -> None:
        spec = self.plan.caches[self.node["cache"]["index"]]
        heads = self.quotient(self.width("query"), spec.key_dim, "query")
        self.quotient(heads, 1 if self.node["recent"] else spec.heads, "heads")
        self.require(self.node.width == heads * spec.value_dim, "cache")
        self.require(self.node["window"] is None or self.node["window"] > 0, "window")
        self.may_have(sinks=heads, slopes=heads)
        if self.node["biases"] is not None:
            self.quotient(self.width("biases"), heads, "biases")
        if self.node["selected"] is not None:
            self.width("selected")
            self.require(not any(self.node[name] for name in ("window", "softcap", "slopes", "biases")), "selected")

        if self.node.op == "paged_compressed_attention":
            self.require(spec.heads == 2, "cache")
            self.positive_int("recent", 2**62)
            self.positive_int("group", 2**16)
        else:
            self.require(self.node["recent"] is None and self.node["group"] is None, "group")

    def select_keys(self) -> None:
        spec = self.plan.caches[self.node["cache"]["index"]]
        self.may_have(weights=self.quotient(self.width("query"), spec.key_dim, "query"))
        width = self.node.width
        sizes = [self.positive_int(name, width) for name in ("count", "group")]
        self.require(width == selection_width(*sizes), "count")

    def collective(self) -> None:
        widths = self.node["widths"] or [self.node.width]
        self.require(self.width("x") in widths and sum(widths) == self.node.width, "widths")


_CHECKS: dict[str, Callable[[_OperandChecker], None]] = {
    "linear": _OperandChecker.matmul,
    "gated_linear": _OperandChecker.matmul,
    "expert_linear": _OperandChecker.matmul,
    "norm": _OperandChecker.norm,
    "add_norm": _OperandChecker.norm,
    "activate": _OperandChecker.elementwise,
    "clamp": _OperandChecker.elementwise,
    "add": _OperandChecker.elementwise,
    "mul": _OperandChecker.elementwise,
    "overlay": _OperandChecker.elementwise,
    "hidden_output": _OperandChecker.elementwise,
    "select_rows": _OperandChecker.elementwise,
    "all_reduce": _OperandChecker.collective,
    "all_gather": _OperandChecker.collective,
    "columns": _OperandChecker.columns,
    "embedding": _OperandChecker.embedding,
    "mix": _OperandChecker.mix,
    "gather": _OperandChecker.gather,
    "route": _OperandChecker.route,
    "causal_conv": _OperandChecker.conv,
    "scan": _OperandChecker.scan,
    "sinusoids": _OperandChecker.sinusoids,
    "rope": _OperandChecker.rope,
    "write_cache": _OperandChecker.write_cache,
    "paged_compressed_attention": _OperandChecker.attention,
    "select_keys": _OperandChecker.select_keys,
    "paged_attention": _OperandChecker.attention,
}
