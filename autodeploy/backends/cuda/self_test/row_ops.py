"""The self-test of the ops that treat each row by itself, such as matmuls and norms.

A few distinct rows repeat through steps of every size. So the definition runs once, and in little memory.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.backends.cuda.kernels.lora import LoraTables
from autodeploy.backends.cuda.kernels.quantized import FP8_BLOCK
from autodeploy.backends.cuda.self_test.calls import Comparison, KernelCall, Launcher, in_float32, sizes_up_to
from autodeploy.ops.lora import Adapter, LoraWeights
from autodeploy.quantization.quantized_weight import QuantizedWeight

_DISTINCT_ROWS = 127  # A prime, so that no two tiles hold the same rows.
_WEIGHTS_AT_ONCE = 2**25  # The definition has them in float32.
_ADAPTER_RANK = 20


def compare_row_op(call: KernelCall, launcher: Launcher) -> Iterator[Comparison]:
    """Runs the launcher on steps of each size, and yields its results beside those of the op's definition."""
    node = call.node
    limits = call.program.limits
    rows = {name: _random_operand(call, name, like).to(like.dtype) for name, like in call.rows.items()}
    if getattr(launcher, "rounds_inputs", False):
        rows["x"] = _exact_in_fp8(rows["x"])
    if node.op == "route":
        rows["logits"] = _without_ties(call, rows["logits"])
    tables = None
    lora = None
    if node["adapters"]:
        tables, lora = _random_adapter(call)
    expected = _run_definition(call, in_float32(rows), lora)

    max_rows = limits.max_tokens
    if node in call.plan.on_logit_rows():
        max_rows = limits.max_logit_rows
    for count in sizes_up_to(max_rows):
        # Each size starts at another row. Else memory that a kernel fails to write could hold the last, right result.
        row_numbers = torch.arange(count, dtype=torch.int32, device=expected.device)
        picked = (row_numbers + count) % len(expected)
        wanted = expected.roll(-count, 0)
        lora_operands = {}
        if tables:
            batch = replace(call.args["batch"], adapter_slots=picked % 2, logit_rows=row_numbers)
            lora_operands = {"adapters": tables.tables[0], "batch": batch}
        actual = call.launch(launcher, {name: x[picked] for name, x in rows.items()}, **lora_operands)
        if node.op == "route":  # Ids must be equal.
            weights, ids = actual.chunk(2, dim=1)
            wanted, wanted_ids = wanted.chunk(2, dim=1)
            actual = weights.where(ids == wanted_ids[row_numbers % len(wanted)], torch.inf)
        yield Comparison(f"{count} rows" if count > 1 else "1 row", actual, wanted)


def _random_operand(call: KernelCall, name: str, like: Tensor) -> Tensor:
    """Random rows for the operand `name`, in the range for which the op is meant."""
    node = call.node
    width = like.shape[1]
    if node.op == "embedding":  # A rank's part of a table also gets the ids of others.
        size = call.args["table"].shape[0]
        first = node["first"]
        low = 0
        high = size
        if first is not None:
            low = max(0, first - size // 4)
            high = first + size + size // 4
        return torch.randint(low, high, (_DISTINCT_ROWS, 1), generator=call.generator, device=like.device)
    if name == "positions":  # Of all magnitudes that a sequence reaches.
        return (call.program.limits.max_seq_len ** call.uniform(_DISTINCT_ROWS, width)).long() - 1
    if name == "ids":  # Distinct within a row, and some are no expert's.
        return call.uniform(_DISTINCT_ROWS, call.args["weight"].shape[0] + width).argsort(1)[:, :width]
    if name == "logits":  # The best lie near 0, where 16 bits tell them apart.
        ranks = call.uniform(_DISTINCT_ROWS, width).argsort(1)
        return ranks / -width * (3 + 3 * call.uniform(_DISTINCT_ROWS, 1))
    return call.normal(_DISTINCT_ROWS, width)


def _exact_in_fp8(x: Tensor) -> Tensor:
    """Rounds `x` to values that a scale for each row or block quantizes to FP8 with no loss. The scales differ."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    codes = (128 * x.float()).clamp(-largest, largest).to(torch.float8_e4m3fn).float()
    codes[:, ::FP8_BLOCK] = largest
    rows = torch.arange(x.shape[0], device=x.device)
    columns = torch.arange(x.shape[1], device=x.device)
    exponents = rows.unsqueeze(1) % 3 - (rows.unsqueeze(1) + columns // FP8_BLOCK) % 2
    return (codes * (2 ** (exponents + 1)) / 512).to(x.dtype)


def _without_ties(call: KernelCall, logits: Tensor) -> Tensor:
    """Keeps the rows in which a slight tilt, one way or the other, changes no choice of experts.

    In the other rows, either choice would be right.
    """
    tilt = torch.linspace(-1e-3, 1e-3, logits.shape[1], device=logits.device)

    def chosen_ids(tilted: Tensor) -> Tensor:
        routed: Tensor = ops.OPS["route"](**call.args | {"logits": tilted})
        return routed.chunk(2, dim=1)[1]

    is_stable = chosen_ids(logits.float() + tilt) == chosen_ids(logits.float() - tilt)
    return logits[is_stable.all(1)]


def _random_adapter(call: KernelCall) -> tuple[LoraTables, LoraWeights | None]:
    """New LoRA tables with a random adapter in slot 1, and its weights. It changes a matmul by about a half."""
    program = call.program
    generator = torch.Generator().manual_seed(0)
    slices = program.lora_slices[call.node["adapters"]["index"]]
    weights = {}
    for name in dict.fromkeys(part.name for part in slices):
        own_slices = [part for part in slices if part.name == name]
        outputs = 1 + max(int(part.index[0].max()) for part in own_slices)
        inputs = 1 + max(int(part.index[1].max()) for part in own_slices)
        down = torch.randn(_ADAPTER_RANK, inputs, generator=generator) / inputs**0.5
        up = torch.randn(outputs, _ADAPTER_RANK, generator=generator) / (2 * _ADAPTER_RANK**0.5)
        weights[name] = LoraWeights(down, up, 0.5 + torch.rand(outputs, generator=generator))
    tables = LoraTables([slices], program.limits, program.device, program.dtype)
    adapter = Adapter(b"", weights)
    tables.set(1, adapter)
    return tables, adapter.for_slices(slices)


def _run_definition(call: KernelCall, rows: dict[str, Tensor], lora: LoraWeights | None) -> Tensor:
    """The result of the op's PyTorch definition on these rows. Odd rows take the adapter `lora`, if there is one."""
    op = call.node.op
    args = call.args | rows
    for name in args.keys() & {"weight", "table"}:
        if args[name] is not None and not torch.is_tensor(args[name]):
            args[name] = call.constants.quantized(call.node[name])  # As read, so that its packing is tested too.
    if op in ("linear", "gated_linear"):
        return _linear(op, args, lora)
    if op == "expert_linear":
        return _expert_linear(args)
    if isinstance(args.get("table"), QuantizedWeight):
        return ops.OPS[op](**args | {"ids": args["ids"].cpu()}).to(call.program.device)
    return ops.OPS[op](**args)


def _select_rows(matrix: Tensor | QuantizedWeight | None, index: Tensor, device: torch.device) -> Any:
    if isinstance(matrix, QuantizedWeight):
        return matrix.select(0, index).to(device)
    if matrix is None:
        return None
    return matrix[index.to(matrix.device)].to(device)


def _linear(op: str, args: dict[str, Any], lora: LoraWeights | None) -> Tensor:
    """Runs the definition of `linear` or `gated_linear`, on some outputs at a time."""
    x = args["x"]
    height, depth = args["weight"].shape
    num_projections = 2 if op == "gated_linear" else 1  # A gate's rows must stay with those of its up projection.
    outputs = torch.arange(height).view(num_projections, -1)
    pieces = []
    for part in outputs.split(max(1, _WEIGHTS_AT_ONCE // depth // len(outputs)), dim=1):
        index = part.flatten()
        own = {name: _select_rows(args.get(name), index, x.device) for name in ("weight", "bias")}
        if lora:
            up = _select_rows(lora.up, index, x.device)
            gains = _select_rows(lora.gains, index, x.device)
            batch = replace(args["batch"], adapter_slots=torch.arange(len(x), device=x.device) % 2)
            own |= {"adapters": {1: LoraWeights(lora.down.to(x.device), up, gains)}, "batch": batch}
        pieces.append(ops.OPS[op](x, activation=args.get("activation"), **own))
    return torch.cat(pieces, dim=1)


def _expert_linear(args: dict[str, Any]) -> Tensor:
    """Runs the definition of `expert_linear`, on some experts at a time. The ids of all others give zeros."""
    x = args["x"]
    ids = args.get("ids")
    experts, height, depth = args["weight"].shape
    if ids is None:
        ids = torch.arange(experts, device=x.device).expand(len(x), -1)
    total = x.new_zeros(())
    for index in torch.arange(experts).split(max(1, _WEIGHTS_AT_ONCE // (height * depth))):
        own = {name: _select_rows(args.get(name), index, x.device) for name in ("weight", "bias")}
        total = total + ops.OPS["expert_linear"](**args | own | {"ids": ids - int(index[0])})
    return total
