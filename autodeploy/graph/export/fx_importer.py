"""Reads what torch.export traced into a plan."""

import operator
import re
from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from autodeploy.errors import DeploymentError
from autodeploy.graph.export.simplify import Simplifier
from autodeploy.graph.nodes import from_rows, identity_of
from autodeploy.plan import IRREGULAR, TOKENS, Node, Plan, in_order

_PLACEMENT = {"device", "layout", "pin_memory", "memory_format"}
_SHORTEST_LIMIT = 64  # A model that could run no more tokens than this is better served by its own code.


def writes_through_views(program: ExportedProgram) -> bool:
    """Whether an op changes a tensor whose memory another shares. Other ops in place are read as their plain forms."""

    def is_view(node: fx.Node) -> bool:
        source: Any = node.args[0] if node.target is operator.getitem else node
        schema = getattr(source.target, "_schema", None)
        return not schema or (not schema.is_mutable and any(result.alias_info for result in schema.returns))

    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            schema = getattr(node.target, "_schema", None)
            if schema and schema.is_mutable and schema.name != "aten::detach_":
                changed = node.args[0]
                if not _plain_form(node.target) or any(map(is_view, [changed, *changed.users])):
                    return True
    return False


def _plain_form(op: Any) -> Any:
    name, overload = op.__name__.split(".")
    return getattr(getattr(torch.ops.aten, name[:-1], None), overload, None) if name.endswith("_") else None


class Reader:
    """Copies the traced graph. On the way it simplifies each node, and merges nodes that are the same."""

    def __init__(self, program: ExportedProgram, weight_names: dict[int, str]) -> None:
        self.program = program
        self.weight_names = weight_names
        self.tensors: dict[str, Tensor] = {}
        self.known: dict[Any, Node] = {}
        self.limits: list[tuple[Node, int]] = []  # Nodes that are right only up to some length.
        *self.lifted, ids, positions = program.graph.find_nodes(op="placeholder", sort=False)
        self.lengths = {ids.meta["val"].shape[-1].node.expr, positions.meta["val"].shape[-1].node.expr}
        shape = self.shape_of(positions.meta["val"])
        source = Node("positions", (TOKENS, shape[0] if len(shape) == 3 else 1), torch.int64)
        self.simplifier = Simplifier(source)
        self.inputs = [from_rows(Node("token_ids", (TOKENS, 1), torch.int64), (1, TOKENS)), from_rows(source, shape)]

    def read(self, known_limits: list[int]) -> Plan:
        specs = self.program.graph_signature.input_specs
        sources = [self.source(str(spec.target)) for spec in specs[: len(self.lifted)]]
        logits = self.read_graph(self.program.graph_module, [*sources, *self.inputs])[-1]
        # A branch on the length shows as a bound: the trace holds for sequences up to it.
        bounds = [bound.upper for size, bound in self.program.range_constraints.items() if size in self.lengths]
        used = set(in_order(logits))
        bounds += known_limits + [limit for node, limit in self.limits if node in used]
        bounds += [x["self"].shape[x["dim"]] for x in used if x.op == "aten.index_select.default" and _by_position(x)]
        return Plan(logits, self.tensors, max_positions=min((int(n) for n in bounds if n < 2**31), default=None))

    def source(self, target: str) -> Node:
        value = self.program.state_dict.get(target)
        value = self.program.constants[target] if value is None else value
        assert isinstance(value, Tensor)
        if name := self.weight_names.get(id(value)):
            return self.shared(Node("weight", tuple(value.shape), value.dtype, name=name))
        name = next((name for name, known in self.tensors.items() if _same(known, value)), target)
        self.tensors[name] = value.detach()
        return self.shared(Node("tensor", tuple(value.shape), value.dtype, name=name))

    def read_graph(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        values: dict[fx.Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder", sort=False), inputs, strict=True)
        )
        for node in module.graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op == "call_function":
                values[node] = self.read_call(node.target, list(args), dict(kwargs), node.meta.get("val"))
        return args[0]  # The last node is the output.

    def read_call(self, target: Any, args: list[Any], kwargs: dict[str, Any], result: Any) -> Any:
        if target is operator.getitem:
            return args[0][args[1]]
        if target.__name__ in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            body = next(index for index, arg in enumerate(args) if isinstance(arg, fx.GraphModule))
            return self.read_graph(args[body], args[body + 1 :])
        if isinstance(result, int | torch.SymInt) and (size := self.size_of(result)) >= 0:
            return size
        if not isinstance(result, Tensor | list | tuple):  # A size or an assertion.
            return Node("length", (), is_whole=isinstance(result, torch.SymInt) and self.size_of(result) == TOKENS)
        if not isinstance(target, torch._ops.OpOverload):
            raise DeploymentError(f"it uses {target.__name__}, which is no plain PyTorch op")
        target = _plain_form(target) if target._schema.is_mutable else target
        parameters = target._schema.arguments
        named = {parameter.name: parameter.default_value for parameter in parameters if parameter.has_default_value()}
        named |= {parameter.name: arg for parameter, arg in zip(parameters, args, strict=False)} | kwargs
        named = {name: value for name, value in named.items() if name not in _PLACEMENT}

        def read(value: Tensor, **item: int) -> Node:
            sizes = [self.size_while_short(size) for size in value.shape]
            node = Node(str(target), tuple(size for size, _ in sizes), value.dtype, **named, **item)
            node = self.shared(self.simplifier(node))
            self.limits += [(node, limit) for _, limit in sizes if limit]
            return node

        return read(result) if isinstance(result, Tensor) else [read(x, item=item) for item, x in enumerate(result)]

    def size_of(self, size: Any) -> int:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        factor, rest = size.node.expr.as_coeff_Mul()
        return TOKENS * int(factor) if rest in self.lengths and factor.is_Integer and factor > 0 else IRREGULAR

    def size_while_short(self, size: Any) -> tuple[int, int | None]:
        """A size such as min(T, 2048), as it is for short sequences, and the length up to which it is that."""
        if self.size_of(size) != IRREGULAR or not re.fullmatch(r"([-+*,() \d]|Min|Max|s\d+)*", str(size.node.expr)):
            return self.size_of(size), None

        def at(length: int) -> int:
            return int(size.node.expr.subs(dict.fromkeys(self.lengths, length)))

        is_fixed = at(1) == at(2)
        end = bisect_left(range(2**31 + 1), True, 1, key=lambda length: at(length) != (at(1) if is_fixed else length))
        return (at(1) if is_fixed else TOKENS, end - 1) if end > _SHORTEST_LIMIT else (IRREGULAR, None)

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(map(self.size_of, tensor.shape))

    def shared(self, node: Node) -> Node:
        return self.known.setdefault(identity_of(node), node)


def _by_position(lookup: Node) -> bool:
    return lookup["index"].op == "from_rows" and lookup["index"]["x"].op in ("positions", "indices")


def _same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.equal(second)
