"""Finds embeddings, products, norms, activations and plain arithmetic."""

from typing import Any, TypeGuard

import torch

from autodeploy.errors import DeploymentError
from autodeploy.graph.nodes import aten, constant_row, expand, full, in_place_of, reshape, to_rows, transposed
from autodeploy.graph.rewrite import Context, evaluate, regions, rule
from autodeploy.ops.dense import ACTIVATIONS
from autodeploy.plan import TOKENS, Node, Varies, in_order

_ACTIVATION_OPS = {
    f"aten.{name}"
    for name in (
        *("silu.default", "gelu.default", "relu.default", "sigmoid.default", "tanh.default", "erf.default"),
        *("add.Tensor", "mul.Tensor", "div.Tensor", "pow.Tensor_Scalar"),
    )
}
_NORM_OPS = {f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div")} | {"aten.pow.Tensor_Scalar"}
_NORM_OPS |= {"aten.mean.dim", "aten.sum.dim_IntList", "aten.rsqrt.default", "aten.sqrt.default", "aten.square.default"}
# Dense around 0, and far enough out to show any clamp.
_GRID = torch.cat([torch.linspace(-8, 8, 129), torch.logspace(1, 5, 9), -torch.logspace(1, 5, 9)]).double()


def _is_activations(value: Any) -> TypeGuard[Node]:
    """Whether it holds float32 values for each token."""
    return isinstance(value, Node) and value.varies == Varies.WITH_TOKENS and _is_rows(value)


def _is_rows(node: Node) -> bool:
    return node.dtype == torch.float32 and node.token_axis is not None


def _is_constant(value: Any) -> bool:
    return not isinstance(value, Node) or (value.is_constant and value.dtype == torch.float32)


def _optional_row(value: Node | None, shape: tuple[int, ...]) -> Node | None:
    return None if value is None else constant_row(value, shape)


@rule
def match_embeddings(node: Node, context: Context) -> Node | None:
    if node.op == "autodeploy.embedded.default" and _is_activations(node):
        return in_place_of(node, "overlay", x=to_rows(node["x"]), batch=Node("batch", ()))
    if node.op == "aten.embedding.default" and _is_constant(node["weight"]) and node["indices"].width == 1:
        if node.token_axis is None:
            return None
        if node.varies == Varies.WITH_POSITIONS:  # Learnt positions end with their table.
            plan, count = context.plan, node["weight"].shape[0]
            plan.max_positions = min(plan.max_positions or count, count)
        return in_place_of(node, "embedding", table=node["weight"], ids=to_rows(node["indices"]))
    return None


@rule
def match_linears(node: Node, context: Context) -> Node | None:
    if node.op == "aten.linear.default":
        x, weight, bias = node["input"], node["weight"], node["bias"]
    elif node.op == "aten.addmm.default" and node["alpha"] == node["beta"] == 1:
        x, weight, bias = node["mat1"], transposed(node["mat2"]), node["self"]
    elif node.op in ("aten.mm.default", "aten.matmul.default", "aten.bmm.default"):
        return _as_product(node, node["self"], node["mat2"] or node["other"])
    else:
        return None
    if not (_is_activations(x) and _is_constant(weight) and _is_constant(bias) and weight.shape[1:] == x.shape[-1:]):
        return None
    if x.width == x.shape[-1]:
        return in_place_of(node, "linear", x=to_rows(x), weight=weight, bias=_optional_row(bias, node.shape))
    count = x.width // x.shape[-1]  # One matrix for each of a token's heads or streams.
    weight, bias = (y and expand(y, (count, *y.shape)) for y in (weight, bias))
    return in_place_of(node, "expert_linear", x=to_rows(x), weight=weight, bias=bias)


def _as_product(node: Node, left: Node, right: Node) -> Node | None:
    """x @ weight or weight @ x, where the weight may be a stack of matrices, one for each head."""
    if _is_activations(left) and _is_constant(right) and left.shape[-1] > 0 and len(right.shape) > 1:
        shape = (*right.shape[:-2], right.shape[-1], right.shape[-2])
        x, weight = left, aten("transpose.int", Node("", shape), self=right, dim0=-1, dim1=-2)
    elif _is_activations(right) and _is_constant(left) and right.shape[-1] == TOKENS and len(left.shape) > 1:
        x, weight = right, left
    else:
        return None
    outputs, depth = weight.shape[-2:]
    if x.width == depth and node.width == outputs:
        return in_place_of(node, "linear", x=to_rows(x), weight=reshape(weight, (outputs, depth)), bias=None)
    if x.shape[:-2] != node.shape[:-2] or TOKENS not in x.shape[-2:]:
        return None
    stack = reshape(expand(weight, (*x.shape[:-2], outputs, depth)), (x.width // depth, outputs, depth))
    return in_place_of(node, "expert_linear", x=to_rows(x), weight=stack)


@rule
def match_recurrences(node: Node, context: Context) -> Node | None:
    """The markers that capture left. Each call has a state of its own."""
    if node.op == "autodeploy.causal_conv.default":
        shape: tuple[int, ...] = (node["weight"].shape[0] - 1, node.width)
    elif node.op == "autodeploy.scan.default":
        shape = (node.shape[2], node["key"].shape[3], node.shape[3])
    else:
        return None
    operands = {name: x if _is_constant(x) else to_rows(x) for name, x in node.args.items()}
    if node.shape[:2] != (1, TOKENS) or not all(_is_constant(node[name]) for name in ("weight", "bias", "rates")):
        raise DeploymentError("its recurrent layers do not run over one sequence with fixed weights")
    state = Node("state", (), index=len(context.plan.states))
    context.plan.states.append(shape)
    return in_place_of(node, node.op.split(".")[1], **operands, state=state, batch=Node("batch", ()))


@rule
def match_norms(node: Node, context: Context) -> Node | None:
    """PyTorch's norms over the last axis, and formulas such as x * rsqrt(mean(x ** 2) + eps) that amount to one."""
    if not _is_activations(node) or node.shape[-1] < 0:
        return None
    if node.op in ("aten.mul.Tensor", "aten.div.Tensor"):
        return _as_norm(node)
    if node.op not in ("aten.layer_norm.default", "aten.rms_norm.default") or len(node["normalized_shape"]) != 1:
        return None
    if not (_is_constant(node["weight"]) and _is_constant(node["bias"])):
        return None
    options = {name: _optional_row(node[name], node.shape) for name in ("weight", "bias")}
    eps, centered = torch.finfo(torch.float32).eps if node["eps"] is None else node["eps"], "layer" in node.op
    return in_place_of(
        node, "norm", x=to_rows(node["input"]), group=node.shape[-1], eps=eps, centered=centered, **options
    )


def _as_norm(node: Node) -> Node | None:
    """A huge input shows the formula's factor and a tiny one its epsilon. Inputs of all sizes then confirm both."""
    group = node.shape[-1]
    if not any(x.shape == (*node.shape[:-1], 1) and x.op in _NORM_OPS for x in node.inputs) or group < 2:
        return None
    sizes = torch.logspace(-12, 12, 13, dtype=torch.float64).unsqueeze(1)
    trial = sizes * (torch.randn(len(sizes), group, generator=torch.Generator().manual_seed(0), dtype=sizes.dtype) + 1)
    for x, others in reversed(list(regions(node, lambda node: node.op in _NORM_OPS, max_size=10))):
        inside = in_order(node, lambda node: node is x)[1:]  # noqa: B023
        if (
            others
            or x.shape != node.shape
            or any(y.shape[:-1] != x.shape[:-1] or y["keepdim"] is False for y in inside)
        ):
            continue
        result = evaluate(node, {x: trial.view(*[1] * (len(x.shape) - 2), *trial.shape)}).view(trial.shape)
        for centered in (False, True):
            plain = trial - trial.mean(1, keepdim=True) * centered
            factor = result[-1].square().mean().sqrt()
            eps = float(f"{(factor * plain[0].norm() / result[0].norm()) ** 2:.6g}")
            if torch.allclose(result, factor * plain * (plain.square().mean(1, keepdim=True) + eps).rsqrt(), 1e-5, 0):
                weight = None if abs(factor - 1) < 1e-9 else full(node.width, float(factor))
                options = {"group": group, "eps": eps, "centered": centered, "weight": weight, "bias": None}
                return in_place_of(node, "norm", x=to_rows(x), **options)
    return None


def _is_power(node: Node, exponent: float) -> bool:
    return node.op == "aten.pow.Tensor_Scalar" and node["exponent"] == exponent


@rule
def match_activations(node: Node, context: Context) -> Node | None:
    """Any formula in one variable whose curve is that of an activation, such as GELU spelt out with tanh."""
    if not _is_activations(node):
        return None
    for x, others in regions(node, lambda node: node.op in _ACTIVATION_OPS):
        if others or x.shape != node.shape or x.dtype != node.dtype:
            break
        curve = evaluate(node, {x: _GRID})
        for name in ("silu", "gelu", "gelu_tanh", "relu"):  # sigmoid and tanh are parts of these, and come later.
            if torch.allclose(curve, ACTIVATIONS[name](_GRID), rtol=1e-7, atol=1e-7):
                return in_place_of(node, "activate", x=to_rows(x), activation=name)
    return None


@rule
def match_arithmetic(node: Node, context: Context) -> Node | None:
    """Sums and products, and the functions that gates and soft caps use."""
    if not _is_activations(node) or not node.op.startswith("aten."):
        return None
    name, x, y = node.op.split(".")[1], node["self"], node["other"]
    if name in ("tanh", "sigmoid") or (name == "softplus" and node["beta"] == 1 and node["threshold"] >= 20):
        return in_place_of(node, "activate", x=to_rows(x), activation=name) if _is_activations(x) else None
    if name in ("clamp", "clamp_min", "clamp_max") and _is_activations(x) and node.inputs == [x]:
        return in_place_of(node, "clamp", x=to_rows(x), low=node["min"], high=node["max"])
    if _is_power(node, 2) or name == "square":
        return _combined(node, "mul", x, x)
    if name == "neg" or (node.op == "aten.div.Tensor" and not isinstance(y, Node) and y):
        return _combined(node, "mul", x, -1 if name == "neg" else 1 / y)
    if node.op == "aten.sub.Tensor" and node["alpha"] == 1:
        negated = -y if not isinstance(y, Node) else _combined(y, "mul", y, -1) or aten("neg.default", y, self=y)
        return _combined(node, "add", x, negated)
    if node.op == "aten.mul.Tensor" or (node.op == "aten.add.Tensor" and node["alpha"] == 1):
        return _combined(node, name, x, y)
    return None


def _combined(like: Node, op: str, x: Any, y: Any) -> Node | None:
    if not _is_activations(x) or (x.shape != like.shape and _is_activations(y)):
        x, y = y, x
    if not _is_activations(x) or not (_is_constant(y) or _is_rows(y)):
        return None
    x = x if x.shape == like.shape else expand(x, like.shape)
    if _is_constant(y):
        is_neutral = y == {"add": 0, "mul": 1}[op]
        return x if is_neutral else in_place_of(like, op, x=to_rows(x), y=constant_row(y, like.shape))
    served = torch.arange(y.width).view(tuple(map(abs, y.shape))).expand(tuple(map(abs, like.shape))).flatten()
    repeat = int((served == 0).cumprod(0).sum())
    if not served.equal(torch.arange(like.width) // repeat % y.width):
        y, repeat = expand(y, like.shape), 1
    return in_place_of(like, op, x=to_rows(x), y=to_rows(y), repeat=repeat)
