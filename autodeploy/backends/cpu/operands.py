"""Checks that an op's operands have the sizes that its kernel takes for granted. A stored plan could say anything."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from autodeploy.errors import DeploymentError
from autodeploy.ops.constants import Constants
from autodeploy.ops.dense import ACTIVATIONS
from autodeploy.ops.weight_slices import MATMUL_OPS
from autodeploy.plan import INPUTS, Node, Plan

_OF_WHOLE_STEPS = ("select_rows", "overlay", "write_cache", "paged_attention", "causal_conv", "scan")


def check_operands(nodes: Collection[Node], plan: Plan, constants: Constants) -> None:
    """`nodes` are the steps that have a kernel. `Constants` sees to it that a constant has the shape of its node."""
    on_logit_rows = plan.on_logit_rows()
    for node in plan.runtime_nodes():
        if node in nodes or node.op == "columns":
            op = _Op(node, plan, constants)
            op.require(node.width > 0, "result")
            op.require(node["activation"] is None or node["activation"] in ACTIVATIONS, "activation")
            op.require(node.op not in _OF_WHOLE_STEPS or on_logit_rows.isdisjoint(node.inputs), "rows")
            _RULES[node.op](op)


@dataclass
class _Op:
    node: Node
    plan: Plan
    constants: Constants

    def require(self, holds: bool, what: str) -> None:
        if not holds:
            shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in self.node.args.items() if isinstance(x, Node))
            raise DeploymentError(f"the op {self.node.op} {list(self.node.shape)} of {shapes} does not fit its {what}")

    def width(self, name: str) -> int:
        """Of an operand that holds floats."""
        x = self.node[name]
        self.require(isinstance(x, Node) and x.width > 0, name)
        while x.op == "columns":
            x = x["x"]
        self.require(x.op not in INPUTS, name)
        return self.node[name].width

    def needs(self, **widths: int) -> None:
        for name, width in widths.items():
            self.require(self.width(name) == width, name)

    def may_have(self, **widths: int) -> None:
        self.needs(**{name: width for name, width in widths.items() if self.node[name] is not None})

    def number(self, name: str, most: int, default: int | None = None) -> int:
        value: Any = self.node.args.get(name, default)
        self.require(isinstance(value, int) and 0 < value <= most, name)
        return value

    def parts(self, whole: int, size: int, what: str) -> int:
        self.require(size > 0 and whole % size == 0, what)
        return whole // size

    def shape(self, name: str, axes: int) -> tuple[int, ...]:
        shape = self.plan.states[self.node[name]["index"]] if name == "state" else self.node[name].shape
        self.require(len(shape) == axes and min(shape) >= 0, name)
        return shape

    def columns(self) -> None:
        start = self.node["start"]
        stop = self.node["stop"]
        self.require(0 <= start == stop - self.node.width and stop <= self.node["x"].width, "columns")

    def product(self) -> None:
        node = self.node
        is_of_experts = self.node.op == "expert_linear"
        *experts, outputs, depth = self.shape("weight", 3 if is_of_experts else 2)
        slots = self.width("ids") if is_of_experts and node["ids"] is not None else math.prod(experts)
        halves = 2 if node.op == "gated_linear" or node["gated"] else 1
        self.require(node["weight"].width > 0 and slots * outputs == halves * node.width, "weight")
        self.parts(outputs, halves, "weight")
        self.require(self.width("x") in (depth, slots * depth), "x")
        self.require(node["bias"] is None or node["bias"].shape == (*experts, outputs), "bias")

    def embedding(self) -> None:
        node = self.node
        ids = self.node["ids"]
        self.require(len(shape := node["table"].shape) == 2 and shape[1] == node.width, "table")
        self.require((ids.width if ids.op in ("token_ids", "positions") else self.width("ids")) == 1, "ids")

    def norm(self) -> None:
        width = self.parts(self.node.width, 1 if self.node["residual"] is None else 2, "result")
        self.needs(x=width)
        self.may_have(residual=width, weight=width, bias=width)
        self.parts(width, self.number("group", width), "group")

    def elementwise(self) -> None:
        node = self.node
        self.needs(x=node.width)
        self.require(node["weights"] is None and (node["y"] is not None) == (node.op in ("add", "mul")), "y")
        if node["y"] is not None:
            self.parts(node.width, self.width("y") * self.number("repeat", node.width, 1), "y")

    def mix(self) -> None:
        self.require(self.node["y"] is None, "y")
        self.needs(x=self.node.width * self.width("weights"))

    def gather(self) -> None:
        width = self.width("x") + (0 if self.node["y"] is None else self.width("y"))
        index = self.constants(self.node["index"])
        self.require(index.shape == (self.node.width,) and bool(((index >= 0) & (index < width)).all()), "index")

    def route(self) -> None:
        experts = self.width("logits")
        self.require(self.node.width == 2 * self.number("count", experts), "count")
        self.may_have(bias=experts)
        groups = self.number("groups", experts, 1)
        self.number("kept_groups", groups, 1)
        self.number("group_best", self.parts(experts, groups, "groups"), 1)

    def conv(self) -> None:
        taps, width = self.shape("weight", 2)
        self.require(width == self.node.width and self.shape("state", 2) == (taps - 1, width), "state")
        self.needs(x=width)
        self.may_have(bias=width)

    def scan(self) -> None:
        heads, key_dim, value_dim = self.shape("state", 3)
        self.require(self.node.width == heads * value_dim, "state")
        self.parts(heads, self.parts(self.width("key"), key_dim, "key"), "key")
        self.needs(query=self.width("key"), value=self.node.width)
        self.may_have(beta=heads, rates=heads * key_dim * value_dim)
        decays = (heads, heads * key_dim) if self.node["rates"] is None else (self.node.width,)
        self.require(self.width("decay") in decays, "decay")

    def rotation(self, head_dim: int) -> None:
        self.parts(self.node.width, head_dim, "heads")
        if self.node["cos"] is not None:
            self.require((dim := self.width("cos")) <= head_dim and dim % 2 == 0, "cos")
            self.needs(sin=dim)

    def rope(self) -> None:
        self.needs(x=self.node.width)
        self.rotation(self.number("head_dim", self.node.width))

    def write_cache(self) -> None:
        spec = self.plan.caches[self.node["cache"]["index"]]
        self.needs(query=self.node.width, key=spec.heads * spec.key_dim, value=spec.heads * spec.value_dim)
        self.rotation(spec.key_dim)

    def attention(self) -> None:
        spec = self.plan.caches[self.node["cache"]["index"]]
        heads = self.parts(self.width("query"), spec.key_dim, "query")
        self.parts(heads, spec.heads, "heads")
        self.require(self.node.width == heads * spec.value_dim, "cache")
        self.require(self.node["window"] is None or self.node["window"] > 0, "window")
        self.may_have(sinks=heads, slopes=heads)

    def collective(self) -> None:
        widths = self.node["widths"] or [self.node.width]
        self.require(self.width("x") in widths and sum(widths) == self.node.width, "widths")


_RULES: dict[str, Callable[[_Op], None]] = {
    **dict.fromkeys(MATMUL_OPS, _Op.product),
    **dict.fromkeys(("norm", "add_norm"), _Op.norm),
    **dict.fromkeys(("activate", "clamp", "add", "mul", "overlay", "select_rows"), _Op.elementwise),
    **dict.fromkeys(("all_reduce", "all_gather"), _Op.collective),
    "columns": _Op.columns,
    "embedding": _Op.embedding,
    "mix": _Op.mix,
    "gather": _Op.gather,
    "route": _Op.route,
    "causal_conv": _Op.conv,
    "scan": _Op.scan,
    "rope": _Op.rope,
    "write_cache": _Op.write_cache,
    "paged_attention": _Op.attention,
}
