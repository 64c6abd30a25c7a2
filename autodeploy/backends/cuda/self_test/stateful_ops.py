"""The self-test of the ops that have a KV cache or a recurrent state. They run on a small one of random values."""

import copy
import math
import random
from array import array
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from autodeploy import ops
from autodeploy.backends.cuda.padding import StepShape
from autodeploy.backends.cuda.self_test.calls import Comparison, KernelCall, Launcher, in_float32, sizes_up_to
from autodeploy.backends.cuda.staging import StagingBuffer
from autodeploy.backends.program import Limits
from autodeploy.core.step_input import StateRoute, StepInput
from autodeploy.ops.indexer import best_positions
from autodeploy.ops.state import Batch, PagedCache

_MAX_CONTEXT_TOKENS = 5000  # Beyond the usual windows, and long enough to be split.
_MAX_PROMPT_TOKENS = 1000
# A scan's definition takes tokens one by one, and a state is large. Their kernels have no variants beyond these.
_MAX_RECURRENT_TOKENS = 301
_MAX_RECURRENT_SEQUENCES = 6
_TAIL_TOKENS = 3


def compare_stateful_op(call: KernelCall, launcher: Launcher) -> Iterator[Comparison]:
    """Runs the launcher and the op's definition on steps of each shape, and yields both results.

    For an op that writes its cache or state, it also yields what each of them leaves there.
    """
    program = call.program
    rng = random.Random(0)
    operand = "cache" if "cache" in call.args else "state"
    limits = _small_limits(program.limits, is_recurrent=operand == "state")
    staging = StagingBuffer(program.gpu, replace(program.limits, layer_groups=None), program.position_axes)
    for setting, counts, num_empty in _shapes(limits):
        step = _random_step(call, limits, counts, rng)
        stored: PagedCache | Tensor
        if operand == "cache":
            stored = _random_cache(call, limits)
        else:
            stored = call.normal(len(counts) + 3, *call.args["state"].shape[1:])
            _route_states(step, counts)
        rows = {name: _random_operand(call, name, sum(counts)).to(like.dtype) for name, like in call.rows.items()}
        if "selected" in rows:
            rows["selected"] = _random_selection(call, step)

        expected_stored = copy.deepcopy(stored)
        reference_operands = in_float32(rows) | {operand: expected_stored, "batch": Batch.of(step, program.device)}
        expected = ops.OPS[call.node.op](**call.args | reference_operands)

        for _ in range(num_empty):
            step.add([], 0, [0], 0, program.position_axes, len(counts))
        if step.state_routes:
            step.fill_state_routes()
        actual = call.launch(launcher, rows, **{operand: stored, "batch": staging.batch(step)})
        if call.node.op == "select_keys":  # Positions must be equal.
            actual = actual.where(actual == expected, torch.inf)
        yield Comparison(setting, actual, expected)
        if operand == "state" or call.node.op == "write_cache":
            for left, right in zip(_as_matrices(stored), _as_matrices(expected_stored), strict=True):
                yield Comparison(f"the {operand} that it leaves after {setting}", left, right)


def _small_limits(limits: Limits, is_recurrent: bool) -> Limits:
    """The program's limits, with one layer's cache of few blocks, and with small steps for a recurrent op."""
    if is_recurrent:
        max_tokens = min(limits.max_tokens, _MAX_RECURRENT_TOKENS)
        max_sequences = min(limits.max_sequences, _MAX_RECURRENT_SEQUENCES)
        limits = replace(limits, max_tokens=max_tokens, max_sequences=max_sequences)
    return replace(limits, num_blocks=limits.max_tokens // limits.block_size + 8, layer_groups=None)


def _shapes(limits: Limits) -> Iterator[tuple[str, list[int], int]]:
    """Yields, for each step: its name, the tokens of each sequence, and the number of empty sequences that pad it."""
    for size in sizes_up_to(min(limits.max_sequences, limits.max_tokens)):
        yield f"{size} decodes" if size > 1 else "1 decode", [1] * size, 0
    for size in sizes_up_to(limits.max_tokens)[1:]:
        decodes = min(2, size // 4, limits.max_sequences // 3)
        counts = [1] * decodes
        prompts = size // min(limits.max_seq_len, _MAX_PROMPT_TOKENS) + 1
        if size > 8:
            prompts += 1
        prompts = min(prompts, limits.max_sequences - decodes)
        for left in range(prompts, 0, -1):
            counts.append(min(limits.max_seq_len, (size - sum(counts)) // left))
        empty = StepShape.of_mixed(sum(counts), limits).sequences - len(counts)
        yield f"a step of {sum(counts)} tokens with prompts", counts, empty


def _random_step(call: KernelCall, limits: Limits, counts: list[int], rng: random.Random) -> StepInput:
    """A step whose sequences have `counts` tokens, after contexts of random lengths.

    The first sequence has the longest context, and the second starts afresh. All read from the same few blocks.
    """
    step = StepInput(limits.block_size)
    longest = min(limits.max_seq_len, _MAX_CONTEXT_TOKENS)
    for index, count in enumerate(counts):
        if index == 0:
            share = 1.0
        elif index == 1:
            share = 0.0
        else:
            share = rng.random() ** 3
        start = int(share * max(0, longest - count))
        block_table = rng.choices(range(limits.num_blocks), k=math.ceil((start + count) / limits.block_size))
        step.add([0] * count, start, block_table, 0, call.program.position_axes, len(counts) - 1 - index)
        if call.plan.is_two_way:
            step.make_bidirectional()
    step.slots = array("i", rng.sample(range(limits.num_blocks * limits.block_size), len(step.slots)))
    return step


def _route_states(step: StepInput, counts: list[int]) -> None:
    """Has every second sequence start from one shared slot, and the last leave its state before a tail in another."""
    shared = len(counts) + 1
    for index, (slot, count) in enumerate(zip(step.state_slots, counts, strict=True)):
        tail_length = min(count - 1, _TAIL_TOKENS) if index == len(counts) - 1 else 0
        step.state_routes.extend(
            StateRoute(slot if index % 2 else shared, shared + 1 if tail_length else slot, tail_length)
        )


def _random_cache(call: KernelCall, limits: Limits) -> PagedCache:
    """A KV cache for the call's layer, full of random values."""
    one_layer = copy.copy(call.program)
    one_layer.cache_specs = [call.program.cache_specs[call.node["cache"]["index"]]]
    (cache,) = one_layer.new_caches(limits)
    is_indexer = call.node.op == "select_keys"  # Its scores must be exact, so that rounding selects no other keys.
    for stored in (cache.keys, cache.values):
        values = call.normal(*stored.shape)
        if not stored.is_floating_point():
            values = (40 * values).clamp(-127, 127)
        stored.copy_(values.round() if is_indexer else values)
    for scales in (cache.key_scales, cache.value_scales):
        if scales is not None:
            sizes = 0.5 + call.uniform(*scales.shape)
            scales.copy_(sizes.ceil() / 32 if is_indexer else sizes / 40)
    return cache


def _random_selection(call: KernelCall, step: StepInput) -> Tensor:
    """Random positions for each token to attend to."""
    positions = torch.tensor(step.positions[:: call.program.position_axes], device=call.program.device)
    scores = call.uniform(len(positions), max(step.context_lengths))
    group = call.args.get("group", 1)
    return best_positions(scores, positions, call.args["selected"].shape[1] // group, group).float()


def _random_operand(call: KernelCall, name: str, tokens: int) -> Tensor:
    """Random rows in the range for which the op is meant."""
    op = call.node.op
    args = call.args
    shape = tokens, args[name].shape[1]
    if op == "select_keys":
        return call.normal(*shape).round()
    if "scale" in args and name == "query":  # Scores then have a deviation of 2, so some keys count far more.
        return call.normal(*shape) * 2 / (args["scale"] * args["cache"].keys.shape[3] ** 0.5)
    if op == "scan" and name == "key":  # The delta rule grows without bound on keys that are longer than 1.
        keys = call.normal(*shape).unflatten(1, (-1, args["state"].shape[2]))
        return torch.nn.functional.normalize(keys, dim=2).flatten(1)
    if name == "decay":  # From columns that remember across chunks to some that forget at once. Rates are negative.
        sizes = call.uniform(*shape) * torch.logspace(-2.5, 0.5, shape[1], device=call.program.device)
        return -sizes if args.get("rates") is None else sizes
    if name == "beta":
        return call.uniform(*shape)
    return call.normal(*shape)


def _as_matrices(stored: PagedCache | Tensor) -> list[Tensor]:
    tensors = [stored] if isinstance(stored, Tensor) else list(vars(stored).values())
    return [x.flatten(0, -2) for x in tensors if torch.is_tensor(x) and x.numel()]
