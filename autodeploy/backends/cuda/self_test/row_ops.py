"""Trials of the ops that treat each row by itself.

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
from autodeploy.backends.cuda.self_test.calls import Comparison, KernelCall, Launcher, sizes_up_to, widened
from autodeploy.ops.lora import Adapter, LoraWeights
from autodeploy.quantization.quantized_weight import QuantizedWeight

_DISTINCT_ROWS = 127  # A prime, so that no two tiles hold the same rows.
_WEIGHTS_AT_ONCE = 2**25  # The definition has them in float32.
_ADAPTER_RANK = 20


def row_outcomes(call: KernelCall, launcher: Launcher) -> Iterator[Comparison]:
    node = call.node
    limits = call.program.limits
    rows = {name: _drawn(call, name, like).to(like.dtype) for name, like in call.rows.items()}
    if getattr(launcher, "rounds_inputs", False):
        rows["x"] = _exact_in_fp8(rows["x"])
    if node.op == "route":
        rows["logits"] = _without_ties(call, rows["logits"])
    tables, change = _adapter(call) if node["adapters"] else (None, None)
    expected = _defined(call, widened(rows), change)
    on_logit_rows = node in call.plan.on_logit_rows()
    for count in sizes_up_to(limits.max_logit_rows if on_logit_rows else limits.max_tokens):
        # Each size starts at another row. Else memory that a kernel fails to write could hold the last, right result.
        places = torch.arange(count, dtype=torch.int32, device=expected.device)
        picked = (places + count) % len(expected)
        wanted = expected.roll(-count, 0)
        adapting = {}
        if tables:
            batch = replace(call.args["batch"], adapter_slots=picked % 2, logit_rows=places)
            adapting = {"adapters": tables.tables[0], "batch": batch}
        actual = call.launch(launcher, {name: x[picked] for name, x in rows.items()}, **adapting)
        if node.op == "route":  # Ids must be equal.
            (weights, ids), (wanted, wanted_ids) = actual.chunk(2, dim=1), wanted.chunk(2, dim=1)
            actual = weights.where(ids == wanted_ids[places % len(wanted)], torch.inf)
        yield Comparison(f"{count} rows" if count > 1 else "1 row", actual, wanted)


def _drawn(call: KernelCall, name: str, like: Tensor) -> Tensor:
    node = call.node
    width = like.shape[1]
    if node.op == "embedding":  # A rank's part of a table also gets the ids of others.
        size = call.args["table"].shape[0]
        first = node["first"]
        low, high = (0, size) if first is None else (max(0, first - size // 4), first + size + size // 4)
        return torch.randint(low, high, (_DISTINCT_ROWS, 1), generator=call.generator, device=like.device)
    if name == "ids":  # Distinct within a row, and some are no expert's.
        return call.uniform(_DISTINCT_ROWS, call.args["weight"].shape[0] + width).argsort(1)[:, :width]
    if name == "logits":  # The best lie near 0, where 16 bits tell them apart.
        ranks = call.uniform(_DISTINCT_ROWS, width).argsort(1)
        return ranks / -width * (3 + 3 * call.uniform(_DISTINCT_ROWS, 1))
    return call.normal(_DISTINCT_ROWS, width)


def _exact_in_fp8(x: Tensor) -> Tensor:
    """About the same values, which a scale for each row or block rounds to FP8 with no loss. The scales differ."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    codes = (128 * x.float()).clamp(-largest, largest).to(torch.float8_e4m3fn).float()
    codes[:, ::FP8_BLOCK] = largest
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    exponents = rows.unsqueeze(1) % 3 - (rows.unsqueeze(1) + columns // FP8_BLOCK) % 2
    return (codes * (2 ** (exponents + 1)) / 512).to(x.dtype)


def _without_ties(call: KernelCall, logits: Tensor) -> Tensor:
    """The rows in which a slight tilt, one way or the other, changes no choice. In the others, both would be right."""
    tilt = torch.linspace(-1e-3, 1e-3, logits.shape[1], device=logits.device)
    ids = [ops.OPS["route"](**call.args | {"logits": logits.float() + x}).chunk(2, dim=1)[1] for x in (tilt, -tilt)]
    return logits[(ids[0] == ids[1]).all(1)]


def _adapter(call: KernelCall) -> tuple[LoraTables, LoraWeights | None]:
    """Tables of their own, with a random adapter in slot 1 that changes a product by about a half."""
    program = call.program
    generator = torch.Generator().manual_seed(0)
    cuts = program.lora_slices[call.node["adapters"]["index"]]
    changes = {}
    for name in dict.fromkeys(cut.name for cut in cuts):
        outputs, inputs = (1 + max(int(cut.index[dim].max()) for cut in cuts if cut.name == name) for dim in (0, 1))
        down = torch.randn(_ADAPTER_RANK, inputs, generator=generator) / inputs**0.5
        up = torch.randn(outputs, _ADAPTER_RANK, generator=generator) / (2 * _ADAPTER_RANK**0.5)
        changes[name] = LoraWeights(down, up, 0.5 + torch.rand(outputs, generator=generator))
    tables = LoraTables([cuts], program.limits, program.device, program.dtype)
    adapter = Adapter(b"", changes)
    tables.set(1, adapter)
    return tables, adapter.for_slices(cuts)


def _defined(call: KernelCall, rows: dict[str, Tensor], change: LoraWeights | None) -> Tensor:
    op = call.node.op
    args = call.args | rows
    for name in args.keys() & {"weight", "table"}:
        if args[name] is not None and not torch.is_tensor(args[name]):
            args[name] = call.constants.quantized(call.node[name])  # As read, so that its packing is on trial too.
    if op in ("linear", "gated_linear"):
        return _linear(op, args, change)
    if op == "expert_linear":
        return _expert_linear(args)
    if isinstance(args.get("table"), QuantizedWeight):
        return ops.OPS[op](**args | {"ids": args["ids"].cpu()}).to(call.program.device)
    return ops.OPS[op](**args)


def _taken(matrix: Tensor | QuantizedWeight | None, index: Tensor, device: torch.device) -> Any:
    if isinstance(matrix, QuantizedWeight):
        return matrix.select(0, index).to(device)
    return None if matrix is None else matrix[index.to(matrix.device)].to(device)


def _linear(op: str, args: dict[str, Any], change: LoraWeights | None) -> Tensor:
    """Some outputs at a time."""
    x, (height, depth), pieces = args["x"], args["weight"].shape, []
    outputs = torch.arange(height).view(2 if op == "gated_linear" else 1, -1)
    for part in outputs.split(max(1, _WEIGHTS_AT_ONCE // depth // len(outputs)), dim=1):
        index = part.flatten()
        own = {name: _taken(args.get(name), index, x.device) for name in ("weight", "bias")}
        if change:
            up, gains = (_taken(rows, index, x.device) for rows in (change.up, change.gains))
            batch = replace(args["batch"], adapter_slots=torch.arange(len(x), device=x.device) % 2)
            own |= {"adapters": {1: LoraWeights(change.down.to(x.device), up, gains)}, "batch": batch}
        pieces.append(ops.OPS[op](x, activation=args.get("activation"), **own))
    return torch.cat(pieces, dim=1)


def _expert_linear(args: dict[str, Any]) -> Tensor:
    """Some experts at a time. The ids of all others give zeros."""
    x = args["x"]
    ids = args.get("ids")
    (experts, height, depth) = args["weight"].shape
    ids = torch.arange(experts, device=x.device).expand(len(x), -1) if ids is None else ids
    total = x.new_zeros(())
    for index in torch.arange(experts).split(max(1, _WEIGHTS_AT_ONCE // (height * depth))):
        own = {name: _taken(args.get(name), index, x.device) for name in ("weight", "bias")}
        total = total + ops.OPS["expert_linear"](**args | own | {"ids": ids - int(index[0])})
    return total
