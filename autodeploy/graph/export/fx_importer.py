"""Imports the FX graph that torch.export traced as a plan."""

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

_PLACEMENT_ARGS = {"device", "layout", "pin_memory", "memory_format"}  # The backend decides these.
_SHORTEST_LIMIT = 64  # A model that could run no more tokens than this is better served by its own code.


def writes_through_views(program: ExportedProgram) -> bool:
    """Whether an op changes a tensor that shares its memory with another.

    The program must then be functionalized first. Any other in-place op is simply imported as its out-of-place form.
    """
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule) and any(map(_writes_through_view, module.graph.nodes)):
            return True
    return False


def _writes_through_view(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    if not schema or not schema.is_mutable or schema.name == "aten::detach_":
        return False
    if not _out_of_place_form(node.target):
        return True
    changed: Any = node.args[0]
    return any(map(_may_be_view, [changed, *changed.users]))


def _may_be_view(node: fx.Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    schema = getattr(source.target, "_schema", None)
    if not schema:
        return True
    return not schema.is_mutable and any(result.alias_info for result in schema.returns)


def _out_of_place_form(op: Any) -> Any:
    """Returns `aten.add.Tensor` for `aten.add_.Tensor`, and so on, or None."""
    name, overload = op.__name__.split(".")
    if not name.endswith("_"):
        return None
    return getattr(getattr(torch.ops.aten, name[:-1], None), overload, None)


class FxImporter:
    """Copies a traced graph into a plan. On the way it simplifies each node, and merges nodes that are the same.

    Args:
        program: The trace. Its own inputs are the token ids, the positions and, if there are three, the token types.
        weight_names: The name of each weight, by the `id` of its placeholder.
    """

    def __init__(self, program: ExportedProgram, weight_names: dict[int, str]) -> None:
        self._program = program
        self._weight_names = weight_names
        self._tensors: dict[str, Tensor] = {}
        self._nodes_by_identity: dict[Any, Node] = {}
        self._length_limits: list[tuple[Node, int]] = []  # Nodes that are right only up to some length.

        placeholders = program.graph.find_nodes(op="placeholder", sort=False)
        self._num_lifted_tensors = len(placeholders) - len(program.graph_signature.user_inputs)
        ids, positions, *token_types = placeholders[self._num_lifted_tensors :]
        self._length_symbols = {x.meta["val"].shape[-1].node.expr for x in (ids, positions, *token_types)}
        positions_shape = tuple(map(self._import_size, positions.meta["val"].shape))
        position_axes = positions_shape[0] if len(positions_shape) == 3 else 1
        positions_input = Node("positions", (TOKENS, position_axes), torch.int64)
        ids_input = Node("token_ids", (TOKENS, 1), torch.int64)
        self._simplify = Simplifier(positions_input)
        self._inputs = [from_rows(ids_input, (1, TOKENS)), from_rows(positions_input, positions_shape)]
        if token_types:
            self._inputs.append(from_rows(Node("token_types", (TOKENS, 1), torch.int64), (1, TOKENS)))

    def import_plan(self, known_limits: list[int]) -> Plan:
        """Returns the plan. `known_limits` are lengths beyond which the caller knows the trace to be wrong."""
        specs = self._program.graph_signature.input_specs[: self._num_lifted_tensors]
        sources = [self._import_tensor(str(spec.target)) for spec in specs]
        logits = self._import_graph(self._program.graph_module, [*sources, *self._inputs])[-1]
        return Plan(logits, self._tensors, max_positions=self._max_positions(logits, known_limits))

    def _max_positions(self, logits: Node, known_limits: list[int]) -> int | None:
        """Returns the length of the longest sequence for which the trace holds, if there is such a limit."""
        limits = list(known_limits)
        # A branch on the length shows as a bound: the trace holds for sequences up to it.
        for symbol, bounds in self._program.range_constraints.items():
            if symbol in self._length_symbols:
                limits.append(bounds.upper)
        used = set(in_order(logits))
        limits += [limit for node, limit in self._length_limits if node in used]
        limits += [node["self"].shape[node["dim"]] for node in used if _is_lookup_by_position(node)]
        return min((int(limit) for limit in limits if limit < 2**31), default=None)

    def _import_tensor(self, target: str) -> Node:
        """Returns the node of a weight, or of a constant that the model holds or makes."""
        value = self._program.state_dict.get(target)
        if value is None:
            value = self._program.constants[target]  # type: ignore[assignment]
        assert isinstance(value, Tensor)
        weight_name = self._weight_names.get(id(value))
        if weight_name:
            return self._deduplicate(Node("weight", tuple(value.shape), value.dtype, name=weight_name))
        name = next((name for name, known in self._tensors.items() if _are_equal(known, value)), target)
        self._tensors[name] = value.detach()
        return self._deduplicate(Node("tensor", tuple(value.shape), value.dtype, name=name))

    def _import_graph(self, module: fx.GraphModule, inputs: list[Any]) -> Any:
        placeholders = module.graph.find_nodes(op="placeholder", sort=False)
        values: dict[fx.Node, Any] = dict(zip(placeholders, inputs, strict=True))
        for node in module.graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op == "call_function":
                values[node] = self._import_call(node.target, list(args), dict(kwargs), node.meta.get("val"))
        return args[0]  # The last node is the output.

    def _import_call(self, target: Any, args: list[Any], kwargs: dict[str, Any], result: Any) -> Any:
        """Returns a node, a list of nodes or a number. `result` is the fake value that the call gave in the trace."""
        if target is operator.getitem:
            return args[0][args[1]]
        if target.__name__ in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            body = next(index for index, arg in enumerate(args) if isinstance(arg, fx.GraphModule))
            return self._import_graph(args[body], args[body + 1 :])
        if not isinstance(result, Tensor | list | tuple):
            return self._import_scalar(result)
        if not isinstance(target, torch._ops.OpOverload):
            raise DeploymentError(f"it uses {target.__name__}, which is no plain PyTorch op")
        if target._schema.is_mutable:
            target = _out_of_place_form(target)
        named = _arguments_by_name(target, args, kwargs)
        if isinstance(result, Tensor):
            return self._import_result(str(target), named, result)
        return [self._import_result(str(target), named | {"item": item}, x) for item, x in enumerate(result)]

    def _import_scalar(self, result: Any) -> Node | int:
        """Returns a fixed size as a number. Any other size, and an assertion, becomes a "length" node."""
        if not isinstance(result, int | torch.SymInt):
            return Node("length", (), is_whole=False)
        size = self._import_size(result)
        if size >= 0:
            return size
        return Node("length", (), is_whole=isinstance(result, torch.SymInt) and size == TOKENS)

    def _import_result(self, op: str, args: dict[str, Any], result: Tensor) -> Node:
        sizes = [self._size_while_short(size) for size in result.shape]
        shape = tuple(size for size, _ in sizes)
        node = self._deduplicate(self._simplify(Node(op, shape, result.dtype, **args)))
        self._length_limits += [(node, limit) for _, limit in sizes if limit]
        return node

    def _import_size(self, size: Any) -> int:
        """Returns a traced size as a node's shape has it: a number, a multiple of `TOKENS`, or `IRREGULAR`."""
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        factor, rest = size.node.expr.as_coeff_Mul()
        if rest in self._length_symbols and factor.is_Integer and factor > 0:
            return TOKENS * int(factor)
        return IRREGULAR

    def _size_while_short(self, size: Any) -> tuple[int, int | None]:
        """Returns what a size such as min(T, 2048) is for short sequences, and the length up to which it is that."""
        imported = self._import_size(size)
        if imported != IRREGULAR or not re.fullmatch(r"([-+*,() \d]|Min|Max|s\d+)*", str(size.node.expr)):
            return imported, None

        def size_at(length: int) -> int:
            return int(size.node.expr.subs(dict.fromkeys(self._length_symbols, length)))

        is_fixed = size_at(1) == size_at(2)

        def deviates_at(length: int) -> bool:
            expected = size_at(1) if is_fixed else length
            return size_at(length) != expected

        first_deviation = bisect_left(range(2**31 + 1), True, 1, key=deviates_at)
        if first_deviation <= _SHORTEST_LIMIT:
            return IRREGULAR, None
        if is_fixed:
            return size_at(1), first_deviation - 1
        return TOKENS, first_deviation - 1

    def _deduplicate(self, node: Node) -> Node:
        return self._nodes_by_identity.setdefault(identity_of(node), node)


def _arguments_by_name(op: Any, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns all arguments of an ATen call under the names of its schema, defaults included."""
    parameters = op._schema.arguments
    named = {parameter.name: parameter.default_value for parameter in parameters if parameter.has_default_value()}
    named |= {parameter.name: arg for parameter, arg in zip(parameters, args, strict=False)}
    named |= kwargs
    return {name: value for name, value in named.items() if name not in _PLACEMENT_ARGS}


def _is_lookup_by_position(node: Node) -> bool:
    if node.op != "aten.index_select.default":
        return False
    index = node["index"]
    return index.op == "from_rows" and index["x"].op in ("positions", "indices")


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and first.equal(second)
