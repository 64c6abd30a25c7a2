"""Trials of the ops that keep something between steps. They run on a small cache or state of random values."""

import copy
import random
from array import array
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.backends.cuda.padding import StepShape
from autodeploy.backends.cuda.self_test.calls import Comparison, KernelCall, Launcher, sizes_up_to, widened
from autodeploy.backends.program import Limits
from autodeploy.core.step_input import StepInput
from autodeploy.ops.state import Batch, PagedCache

_LONGEST_CONTEXT = 5000  # Beyond the usual windows, and long enough to be split.
_LONGEST_PROMPT = 1000
# A scan's definition takes tokens one by one, and a state is large. Their kernels have no variants beyond these.
_MAX_RECURRENT_TOKENS = 301
_MAX_RECURRENT_SEQUENCES = 6


def step_outcomes(call: KernelCall, launcher: Launcher) -> Iterator[Comparison]:
    program = call.program
    limits = call.program.limits
    dice = random.Random(0)
    name = "cache" if "cache" in call.args else "state"
    if name == "state":
        tokens = min(limits.max_tokens, _MAX_RECURRENT_TOKENS)
        limits = replace(limits, max_tokens=tokens, max_sequences=min(limits.max_sequences, _MAX_RECURRENT_SEQUENCES))
    limits = replace(limits, num_blocks=limits.max_tokens // limits.block_size + 8)
    for setting, counts, empty in _shapes(limits):
        step = _step(call, limits, counts, dice)
        kept = _cache(call, limits) if name == "cache" else call.normal(len(counts) + 1, *call.args[name].shape[1:])
        rows = {name: _drawn(call, name, sum(counts)).to(like.dtype) for name, like in call.rows.items()}
        wanted = copy.deepcopy(kept)
        defining = widened(rows) | {name: wanted, "batch": Batch.of(step, program.device)}
        expected = ops.OPS[call.node.op](**call.args | defining)
        for _ in range(empty):
            step.add([], 0, [0], 0, program.position_axes, len(counts))
        actual = call.launch(launcher, rows, **{name: kept, "batch": program.staging.batch(step)})
        yield Comparison(setting, actual, expected)
        if call.node.op != "paged_attention":
            for left, right in zip(_matrices(kept), _matrices(wanted), strict=True):
                yield Comparison(f"the {name} that it leaves after {setting}", left, right)


def _shapes(limits: Limits) -> Iterator[tuple[str, list[int], int]]:
    """For each step: its name, the tokens of each sequence, and the count of empty sequences that pad it."""
    for size in sizes_up_to(min(limits.max_sequences, limits.max_tokens)):
        yield f"{size} decodes" if size > 1 else "1 decode", [1] * size, 0
    for size in sizes_up_to(limits.max_tokens)[1:]:
        decodes = min(2, size // 4, limits.max_sequences // 3)
        counts = [1] * decodes
        prompts = min(limits.max_sequences - decodes, size // min(limits.max_seq_len, _LONGEST_PROMPT) + 1 + (size > 8))
        for left in range(prompts, 0, -1):
            counts.append(min(limits.max_seq_len, (size - sum(counts)) // left))
        empty = StepShape.of_mixed(sum(counts), limits).sequences - len(counts)
        yield f"a step of {sum(counts)} tokens with prompts", counts, empty


def _step(call: KernelCall, limits: Limits, counts: list[int], dice: random.Random) -> StepInput:
    """The first sequence has the longest context, and the second starts afresh. All read from the same few blocks."""
    step = StepInput(limits.block_size)
    longest = min(limits.max_seq_len, _LONGEST_CONTEXT)
    for index, count in enumerate(counts):
        share = 1 if index == 0 else 0 if index == 1 else dice.random() ** 3
        start = int(share * max(0, longest - count))
        block_table = dice.choices(range(limits.num_blocks), k=-(-(start + count) // limits.block_size))
        step.add([0] * count, start, block_table, 0, call.program.position_axes, len(counts) - 1 - index)
        if call.plan.is_two_way:
            step.make_bidirectional()
    step.slots = array("i", dice.sample(range(limits.num_blocks * limits.block_size), len(step.slots)))
    return step


def _cache(call: KernelCall, limits: Limits) -> PagedCache:
    one_layer = copy.copy(call.program)
    one_layer.cache_specs = [call.program.cache_specs[call.node["cache"]["index"]]]
    (cache,) = one_layer.new_caches(limits)
    for stored in (cache.keys, cache.values):
        values = call.normal(*stored.shape)
        stored.copy_(values if stored.is_floating_point() else (40 * values).clamp(-127, 127))
    for scales in (cache.key_scales, cache.value_scales):
        if scales is not None:
            scales.copy_((0.5 + call.uniform(*scales.shape)) / 40)
    return cache


def _drawn(call: KernelCall, name: str, tokens: int) -> Tensor:
    """Random rows in the range for which the op is meant."""
    op = call.node.op
    args = call.args
    shape = tokens, args[name].shape[1]
    if op == "paged_attention":  # Scores then have a deviation of 2, so that some keys count far more than others.
        return call.normal(*shape) * 2 / (args["scale"] * args["cache"].keys.shape[3] ** 0.5)
    if op == "scan" and name == "key":  # The delta rule grows without bound on keys that are longer than 1.
        keys = call.normal(*shape).unflatten(1, (-1, args["state"].shape[2]))
        return torch.nn.functional.normalize(keys, dim=2).flatten(1)
    if name == "decay":  # From columns that remember across chunks to some that forget at once. Rates are negative.
        sizes = call.uniform(*shape) * torch.logspace(-2.5, 0.5, shape[1], device=call.program.device)
        return -sizes if args.get("rates") is None else sizes
    return call.uniform(*shape) if name == "beta" else call.normal(*shape)


def _matrices(kept: PagedCache | Tensor) -> list[Tensor]:
    tensors = [kept] if isinstance(kept, Tensor) else filter(torch.is_tensor, vars(kept).values())
    return [x.flatten(0, -2) for x in tensors if x.numel()]
