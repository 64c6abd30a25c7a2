"""Traces a model over one row of tokens, and reads the trace into a plan."""

import io
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any
from warnings import catch_warnings

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from autodeploy.errors import DeploymentError, describe
from autodeploy.graph.hollow import with_placeholders
from autodeploy.graph.markers import with_fixed_rope, with_markers
from autodeploy.graph.nodes import from_rows, reshape
from autodeploy.plan import TOKENS, Node, Plan, in_order

Forward = Callable[[nn.Module, Tensor, Tensor], Tensor]  # (model, input_ids, position_ids) -> logits

_EXAMPLE_TOKENS = 7  # With one token, the trace would hold for one token only.
_OTHER_SIZE = -2  # In a shape: an axis that grows with the tokens in some other way.
_IDENTITIES = {"alias", "clone", "contiguous", "detach", "detach_", "lift_fresh_copy"}
_RESHAPES = {"view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}
_CASTS = {"to", "_to_copy", "type_as"}
_PLACEMENT = {"device", "layout", "pin_memory", "memory_format"}


class _Traced(nn.Module):
    def __init__(self, model: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.model, self.call = model, forward

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        return self.call(self.model, input_ids, position_ids)


def position_ids(batch: int, length: int, axes: int) -> Tensor:
    """[batch, length], or [axes, batch, length] for a model whose positions have several axes."""
    return torch.arange(length).repeat(*([axes] if axes > 1 else []), batch, 1)


def capture(model: nn.Module, forward: Forward, embedding: nn.Module | None = None, position_axes: int = 1) -> Plan:
    """The plan of `forward`, in float32. It reads no weight."""
    example = torch.zeros(1, _EXAMPLE_TOKENS, dtype=torch.long), position_ids(1, _EXAMPLE_TOKENS, position_axes)
    dynamic = [{tensor.ndim - 1: Dim.DYNAMIC} for tensor in example]
    with (
        with_placeholders(model) as weight_names,
        with_markers(model, embedding),
        with_fixed_rope(model) as lengths,
        torch.no_grad(),
        _tracing_quietly(),
    ):
        program = torch.export.export(_Traced(model, forward), example, dynamic_shapes=dynamic, strict=False)
        if _writes_in_place(program):
            program = program.run_decompositions({})
        plan = _Reader(program, weight_names).read(lengths)
    for node in in_order(plan.output):
        if _OTHER_SIZE in node.shape or node.shape.count(TOKENS) > 1 or any(x.op == "size" for x in node.inputs):
            raise DeploymentError(f"its op {node.op} depends on the length of the sequence")
    return plan


@contextmanager
def _tracing_quietly() -> Iterator[None]:
    """Turns a failure into one line. The tracer's warnings and graph dumps are nothing that a user can act on."""
    printed = io.StringIO()
    try:
        with catch_warnings(action="ignore"), redirect_stderr(printed):
            yield
    except DeploymentError:
        raise
    except GuardOnDataDependentSymNode as error:
        raise DeploymentError("its code branches on the values in a tensor, so it cannot be traced") from error
    except Exception as error:
        raise DeploymentError(f"torch.export cannot trace it ({describe(error)})") from error
    print(printed.getvalue(), end="", file=sys.stderr)  # Other threads may have written there.


def _writes_in_place(program: ExportedProgram) -> bool:
    modules = [module for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)]
    schemas = [getattr(node.target, "_schema", None) for module in modules for node in module.graph.nodes]
    return any(schema and schema.is_mutable and schema.name != "aten::detach_" for schema in schemas)


class _Reader:
    """Copies the traced graph. On the way it drops ops that do nothing, and merges nodes that are the same."""

    def __init__(self, program: ExportedProgram, weight_names: dict[int, str]) -> None:
        self.program, self.weight_names = program, weight_names
        self.tensors: dict[str, Tensor] = {}
        self.known: dict[Any, Node] = {}
        *self.lifted, ids, positions = program.graph.find_nodes(op="placeholder", sort=False)
        self.lengths = {ids.meta["val"].shape[-1].node.expr, positions.meta["val"].shape[-1].node.expr}
        shape = self.shape_of(positions.meta["val"])
        self.positions = Node("positions", (TOKENS, shape[0] if len(shape) == 3 else 1), torch.int64)
        self.inputs = [
            from_rows(Node("token_ids", (TOKENS, 1), torch.int64), (1, TOKENS)),
            from_rows(self.positions, shape),
        ]

    def read(self, known_limits: list[int]) -> Plan:
        specs = self.program.graph_signature.input_specs
        sources = [self.source(str(spec.target)) for spec in specs[: len(self.lifted)]]
        logits = self.read_graph(self.program.graph_module, [*sources, *self.inputs])[-1]
        # A branch on the length shows as a bound: the trace holds for sequences up to it.
        bounds = [bound.upper for size, bound in self.program.range_constraints.items() if size in self.lengths]
        limit = min((int(bound) for bound in bounds + known_limits if bound < 2**31), default=None)
        return Plan(logits, self.tensors, max_positions=limit)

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
        if not isinstance(result, Tensor | list | tuple):  # A size or an assertion. Only dead code may use one.
            is_length = isinstance(result, torch.SymInt) and result.node.expr in self.lengths
            return Node("size", (), is_length=is_length)
        if not isinstance(target, torch._ops.OpOverload):
            raise DeploymentError(f"it uses {target.__name__}, which is no plain PyTorch op")
        parameters = target._schema.arguments
        named = {parameter.name: parameter.default_value for parameter in parameters if parameter.has_default_value()}
        named |= {parameter.name: arg for parameter, arg in zip(parameters, args, strict=False)} | kwargs
        named = {name: value for name, value in named.items() if name not in _PLACEMENT}
        if isinstance(result, Tensor):
            return self.shared(self.simplified(Node(str(target), self.shape_of(result), result.dtype, **named)))
        return [
            self.shared(Node(str(target), self.shape_of(item), item.dtype, **named, item=index))
            for index, item in enumerate(result)
        ]

    def simplified(self, node: Node) -> Node:
        name, x = node.op.split(".")[1], node["self"] or node["input"]
        if name == "arange" and node.shape == (TOKENS,) and self.positions.width == 1:
            counts_tokens = isinstance(node["end"], Node) and node["end"]["is_length"] and not node["start"]
            if counts_tokens:  # Over one whole sequence, that is each token's position.
                return from_rows(self.positions, node.shape, node.dtype)
        if not isinstance(x, Node):
            return node
        unchanged = (x.shape, x.dtype) == (node.shape, node.dtype)
        if name in _IDENTITIES or (name == "dropout" and not (node["train"] and node["p"])):
            return x
        if unchanged and name in {"slice", "expand", *_RESHAPES, *_CASTS}:
            return x
        if name in _RESHAPES and x.dtype == node.dtype:
            return reshape(x, node.shape)
        if name in _CASTS:
            return Node("aten._to_copy.default", node.shape, node.dtype, self=x, dtype=node.dtype)
        if name == "expand" and TOKENS in x.shape:
            return node.but(size=list(node.shape))
        return node

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        def size_of(size: Any) -> int:
            if isinstance(size, int) or size.node.expr.is_number:
                return int(size)
            return TOKENS if size.node.expr in self.lengths else _OTHER_SIZE

        return tuple(size_of(size) for size in tensor.shape)

    def shared(self, node: Node) -> Node:
        def frozen(value: Any) -> Any:
            return tuple(map(frozen, value)) if isinstance(value, list | tuple) else (type(value), value)

        return self.known.setdefault((node.op, node.shape, frozen(list(node.args.items()))), node)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.equal(second)
