"""Small plans around each canonical op, with ragged sizes. Every backend is compared with PyTorch on them."""

import random

import torch

from autodeploy.backends.program import Limits
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.core.step_input import StateRoute, StepInput
from autodeploy.graph.nodes import columns
from autodeploy.ops.constants import Constants
from autodeploy.ops.indexer import selection_width
from autodeploy.plan import TOKENS, CacheSpec, Node, Plan, rows

NUM_IDS = 97
BATCH = Node("batch", ())


class Case:
    """Builds a plan whose inputs are rows of random tables, picked by token id."""

    def __init__(self, weight_dtype=torch.float32):
        self.tensors = {}
        self.caches = []
        self.states = []
        self.weight_dtype = weight_dtype
        self.generator = torch.Generator().manual_seed(0)
        self.ids = Node("token_ids", (TOKENS, 1), torch.int64)

    def constant(self, *shape, scale=1.0, dtype=torch.float32):
        """A node for a random tensor."""
        name = str(len(self.tensors))
        self.tensors[name] = (torch.randn(shape, generator=self.generator) * scale).to(dtype)
        return Node("tensor", shape, name=name)

    def given(self, tensor):
        """A node for this tensor."""
        name = str(len(self.tensors))
        self.tensors[name] = tensor
        return Node("tensor", tensor.shape, tensor.dtype, name=name)

    def weight(self, *shape):
        return self.constant(*shape, scale=shape[-1] ** -0.5, dtype=self.weight_dtype)

    def state(self, *shape):
        """The arguments that give an op a new recurrent state."""
        self.states.append(shape)
        return {"state": Node("state", (), index=len(self.states) - 1), "batch": BATCH}

    def input(self, width, scale=1.0):
        """A random input, as columns of something wider, so that a kernel must mind the stride."""
        table = self.constant(NUM_IDS, width + 5, scale=scale, dtype=self.weight_dtype)
        return columns(rows("embedding", width + 5, table=table, ids=self.ids), 3, 3 + width)

    def attention(self, heads, kv_heads, key_dim, value_dim, rotary_dim=0, interleaved=False, sinks=False, **options):
        """A `write_cache` and a `paged_attention` on random inputs. With `latent=True`, a value is its key's front."""
        state = {"cache": Node("cache", (), index=len(self.caches)), "batch": BATCH}
        self.caches.append(CacheSpec(kv_heads, key_dim, value_dim, options.get("window")))
        widths = {"query": heads * key_dim, "key": kv_heads * key_dim, "value": kv_heads * value_dim}
        operands = {name: self.input(width) for name, width in widths.items()}
        if options.pop("latent", False):
            operands["value"] = columns(operands["key"], 0, value_dim)
        if rotary_dim:
            operands |= {
                "cos": self.input(rotary_dim, 0.7),
                "sin": self.input(rotary_dim, 0.7),
                "interleaved": interleaved,
            }
        query = rows("write_cache", heads * key_dim, **operands, **state)
        options |= {"scale": key_dim**-0.5, "sinks": self.constant(heads) if sinks is True else sinks or None}
        op = "paged_compressed_attention" if "recent" in options else "paged_attention"
        return rows(op, heads * value_dim, query=query, **state, **options)

    def indexer(self, heads, dim, count, group=1, weighted=True):
        """A `select_keys` with many ties. Its inputs are 0, 1 and -1, on which any type selects alike."""

        def signs(width):
            table = torch.randint(-1, 2, (NUM_IDS, width + 5), generator=self.generator).to(self.weight_dtype)
            self.tensors[name := str(len(self.tensors))] = table
            lookup = rows("embedding", width + 5, table=Node("tensor", table.shape, name=name), ids=self.ids)
            return columns(lookup, 3, 3 + width)

        state = {"cache": Node("cache", (), index=len(self.caches)), "batch": BATCH}
        self.caches.append(CacheSpec(1, dim, 0))
        query = rows("write_cache", heads * dim, query=signs(heads * dim), key=signs(dim), value=None, **state)
        operands = {"query": query, "weights": signs(heads) if weighted else None, "count": count, "group": group}
        return rows("select_keys", selection_width(count, group), **operands, **state)

    def program(self, make, output, cache_dtype=torch.float32, block_size=32, threads=2, max_tokens=320):
        """Calls `make(plan, constants, limits)` for the plan that ends in `output`."""
        plan = Plan(rows("select_rows", output.width, x=output, batch=BATCH), self.tensors, self.caches)
        plan.states = self.states
        limits = Limits(max_tokens, 8, max_tokens, 1024, 2048 // block_size, block_size, cache_dtype, threads)
        program = make(plan, Constants(self.tensors), limits)
        for cache in program.caches:  # Whatever is read before it is written then shows.
            for stored in filter(torch.is_tensor, vars(cache).values()):
                stored.fill_(torch.nan if stored.is_floating_point() else 127)
        for state in program.states:
            state.fill_(torch.nan)
        return program


def run(program, *steps, block_size=32, spans=(), exact=True, observer=None):
    """Runs steps, each a count of tokens for each sequence. Returns every token's row, sequence by sequence.

    Within each of `spans`, a range of positions that no step splits, attention is bidirectional.
    """
    shuffled = random.Random(0).sample(range(2048 // block_size), 2048 // block_size)
    totals = [sum(counts) for counts in zip(*steps, strict=True)]
    block_tables = [[shuffled.pop() for _ in range(-(-total // block_size))] for total in totals]
    ids = [random.Random(index).choices(range(NUM_IDS), k=total) for index, total in enumerate(totals)]
    results = [[] for _ in totals]
    for counts in steps:
        step = StepInput(block_size)
        active = [index for index, count in enumerate(counts) if count]
        for index in active:
            start = sum(map(len, results[index]))
            step.add(
                ids[index][start : start + counts[index]],
                start,
                block_tables[index],
                counts[index],
                state_slot=7 - index,
            )
        if spans:
            step.horizons.extend(next((span[-1] for span in spans if p in span), p) for p in step.positions)
        output = program.forward(step, exact=exact, observer=observer).cpu().clone()
        chunks = output.split([counts[index] for index in active])
        for index, chunk in zip(active, chunks, strict=True):
            results[index].append(chunk)
    return torch.cat([chunk for chunks in results for chunk in chunks])


def assert_states_follow_their_routes(program, tolerance):
    """Asserts that a sequence goes on from the state before a tail, or in another slot, as if it had not stopped."""
    ids = random.Random(0).choices(range(NUM_IDS), k=20)

    def forward(*sequences):
        step = StepInput(32)
        for start, stop, slot, route in sequences:
            step.add(ids[start:stop], start, [0], stop - start, state_slot=slot)
            step.state_routes.extend(StateRoute(*route))
        expected = torch.cat([whole[start:stop] for start, stop, _, _ in sequences])
        torch.testing.assert_close(program.forward(step).cpu(), expected, atol=tolerance, rtol=tolerance)

    whole = run(program, [20])
    forward((0, 13, 0, (0, 1, 2)))  # Slot 1 gets the state at 11.
    forward((11, 13, 2, (1, 3, 1)), (11, 12, 4, (1, 4, 0)), (13, 15, 0, (0, 5, 1)))
    forward((12, 14, 6, (3, 3, 1)), (13, 14, 2, (2, 2, 0)), (12, 13, 4, (4, 4, 0)))
    forward((11, 12, 7, (1, 7, 0)), (13, 14, 3, (3, 3, 0)), (14, 15, 5, (5, 5, 0)), (15, 16, 0, (0, 0, 0)))
    forward((14, 20, 6, (6, 6, 0)))


def assert_matches(make, case, output, steps, tolerance=2e-5, spans=(), **options):
    """Asserts that the program from `make` runs every op as a kernel, and gives the results of `PyTorchProgram`."""
    program = case.program(make, output, **options)
    assert not program.pytorch_ops
    reference = case.program(PyTorchProgram, output, **options)
    block_size = options.get("block_size", 32)
    expected = run(reference, *steps, block_size=block_size, spans=spans)
    found = run(program, *steps, block_size=block_size, spans=spans)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def linear_op(case, op, outputs, inputs, bias, activation):
    """A "linear" or "gated_linear" node on a random input."""
    count = outputs * (2 if op == "gated_linear" else 1)
    operands = {
        "x": case.input(inputs),
        "weight": case.weight(count, inputs),
        "bias": case.constant(count) if bias else None,
    }
    return rows(op, outputs, **operands, activation=activation)


def _norm(case, width, group, centered, residual=False, affine=True):
    operands = {name: case.constant(width) for name in ("weight", "bias") if affine}
    operands |= {"x": case.input(width), "group": group, "eps": 1e-2, "centered": centered}
    if residual:
        return rows("add_norm", 2 * width, residual=case.input(width), **operands)
    return rows("norm", width, **operands)


def _tied(case):
    table = case.weight(NUM_IDS, 37)
    return rows("linear", NUM_IDS, x=rows("embedding", 37, table=table, ids=case.ids), weight=table)


def _rope(case, dim, interleaved):
    return rows(
        "rope", 120, x=case.input(120), cos=case.input(dim), sin=case.input(dim), head_dim=40, interleaved=interleaved
    )


def _sinusoids(case, width, factor=None, **options):
    columns = torch.arange(width)
    operands = {"axes": columns * 0, "is_sine": columns % 2, "frequencies": 0.8**columns, "scales": 1 + columns / 99}
    if "original_length" in options:
        operands |= {"long_frequencies": 0.7**columns / 4, "long_scales": 2 - columns / 99}
    if factor:
        operands["exponents"] = -columns / width
    operands = {name: case.given(x) for name, x in operands.items()}
    positions = Node("positions", (TOKENS, 1), torch.int64)
    return rows("sinusoids", width, positions=positions, **operands, factor=factor, **options)


def route_op(case, experts, count, scoring, normalised, **options):
    """A "route" node that chooses `count` experts from random logits."""
    return rows(
        "route",
        2 * count,
        logits=case.input(experts, 2),
        count=count,
        scoring=scoring,
        normalised=normalised,
        **options,
    )


def experts_op(case, experts, count, outputs, inputs, own_inputs=False, bias=False, spare_ids=0, **options):
    """An "expert_linear" node. With `spare_ids`, some ids are no expert's. With no `count`, there are no ids."""
    ids = None
    if count:
        ids = columns(route_op(case, experts + spare_ids, count, "softmax", False), count, 2 * count)
    else:
        count = experts
    height = 2 * outputs if options.get("gated") else outputs
    operands = {
        "weight": case.weight(experts, height, inputs),
        "bias": case.constant(experts, height) if bias else None,
    }
    x = case.input(inputs * (count if own_inputs else 1))
    return rows("expert_linear", count * outputs, x=x, ids=ids, **operands, **options)


def _gather(case, sources):
    index = case.given(torch.randint(30 * sources, (77,), generator=case.generator))
    return rows("gather", 77, x=case.input(30), y=case.input(30) if sources > 1 else None, index=index)


def _conv(case, width, taps, **options):
    weight = case.constant(taps, width)
    return rows("causal_conv", width, x=case.input(width), weight=weight, **case.state(taps - 1, width), **options)


def scan_op(case, heads, key_heads, key_dim, value_dim, decays, delta=False):
    """A "scan" node on random inputs. `decays` is "head", "key" or "rates"."""

    def positive(width, activation):
        return rows("activate", width, x=case.input(width), activation=activation)

    operands = {name: case.input(key_heads * key_dim, 0.7 * key_dim**-0.5) for name in ("query", "key")}
    operands["decay"] = positive(heads * {"head": 1, "key": key_dim, "rates": value_dim}[decays], "softplus")
    if decays == "rates":
        operands["rates"] = case.given(-torch.rand(heads, key_dim, value_dim, generator=case.generator))
    else:
        operands["decay"] = rows(
            "mul", operands["decay"].width, x=operands["decay"], y=case.given(torch.tensor([-0.1]))
        )
    operands |= {"value": case.input(heads * value_dim), "beta": positive(heads, "sigmoid") if delta else None}
    return rows("scan", heads * value_dim, **operands, **case.state(heads, key_dim, value_dim))


MATMULS = {
    "plain": lambda case: linear_op(case, "linear", 300, 70, False, None),
    "one column": lambda case: linear_op(case, "linear", 1, 3, True, None),
    "deep": lambda case: linear_op(case, "linear", 45, 2101, True, "gelu_tanh"),
    "gated": lambda case: linear_op(case, "gated_linear", 75, 33, True, "silu"),
    "tied": _tied,
    "gated experts": lambda case: experts_op(case, 7, 3, 37, 50, bias=True, gated=True, activation="silu"),
    "experts with their own inputs": lambda case: experts_op(case, 5, 2, 70, 33, own_inputs=True, spare_ids=2),
    "one deep expert of two": lambda case: experts_op(case, 2, 1, 20, 1100, activation="relu"),
    "a matrix for each head": lambda case: experts_op(case, 3, None, 40, 17, own_inputs=True),
}
ROW_OPS = {
    "rms norm": lambda case: _norm(case, 77, 77, False, affine=False),
    "layer norm": lambda case: _norm(case, 77, 77, True),
    "norm per head": lambda case: _norm(case, 60, 20, False),
    "residual and norm": lambda case: _norm(case, 83, 83, True, residual=True),
    "add": lambda case: rows("add", 35, x=case.input(35), y=case.input(35)),
    "mul by a constant": lambda case: rows("mul", 35, x=case.input(35), y=case.constant(35)),
    "add one head to all": lambda case: rows("add", 57, x=case.input(57), y=case.input(19)),
    "mul by a value for each head": lambda case: rows("mul", 114, x=case.input(114), y=case.input(3), repeat=19),
    "clamp": lambda case: rows("clamp", 35, x=case.input(35), low=-0.5, high=1.0),
    "clamp from above": lambda case: rows("clamp", 35, x=case.input(35), low=None, high=0.0),
    "gather": lambda case: _gather(case, 1),
    "gather from two": lambda case: _gather(case, 2),
    "mix": lambda case: rows("mix", 21, x=case.input(63), weights=case.input(3)),
    "route": lambda case: route_op(case, 37, 5, "softmax", True, eps=0.01),
    "route by groups": lambda case: route_op(
        case,
        24,
        4,
        "sigmoid",
        False,
        scale=2.5,
        bias=case.constant(24, scale=0.3),
        groups=6,
        kept_groups=2,
        group_best=2,
    ),
    "sinusoids": lambda case: _sinusoids(case, 131, shift=1_000_000),
    "sinusoids of LongRoPE": lambda case: _sinusoids(case, 20, original_length=3),
    "sinusoids of dynamic RoPE": lambda case: _sinusoids(case, 20, original_length=3, factor=2.0),
    "rope": lambda case: _rope(case, 40, False),
    "partial rope": lambda case: _rope(case, 10, False),
    "interleaved rope": lambda case: _rope(case, 22, True),
    **{
        f"{name} at {scale}": lambda case, name=name, scale=scale: rows(
            "activate", 99, x=case.input(99, scale), activation=name
        )
        for name in ("silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh", "softplus")
        for scale in (1, 100)
    },
}
ATTENTIONS = {
    "grouped": lambda case: case.attention(6, 2, 64, 64, rotary_dim=64),
    "one head each": lambda case: case.attention(3, 3, 20, 20),
    "large group": lambda case: case.attention(14, 1, 24, 40, rotary_dim=8, interleaved=True),
    "window": lambda case: case.attention(4, 2, 16, 16, window=45),
    "window of one": lambda case: case.attention(2, 1, 16, 16, window=1),
    "soft cap and sinks": lambda case: case.attention(4, 2, 80, 80, softcap=1.5, sinks=True, window=270),
    "chunks": lambda case: case.attention(4, 2, 16, 16, window=50, chunked=True),
    "alibi": lambda case: case.attention(6, 2, 16, 16, slopes=case.given(0.5 ** torch.arange(6.0))),
    "latent": lambda case: case.attention(20, 1, 144, 128),
    "biases": lambda case: case.attention(4, 2, 16, 16, biases=case.input(4 * 21), sinks=case.input(4)),
}
INDEXERS = {
    "indexer": lambda case: case.indexer(14, 24, 37),
    "indexer of groups": lambda case: case.indexer(2, 16, 5, group=3, weighted=False),
}
SPARSE_ATTENTIONS = {
    "selected": lambda case: case.attention(6, 2, 24, 40, sinks=True, selected=case.indexer(2, 16, 5, group=3)),
    "selected latent": lambda case: case.attention(70, 1, 80, 64, latent=True, selected=case.indexer(3, 8, 37)),
    "compressed": lambda case: case.attention(3, 2, 20, 20, sinks=True, recent=9, group=5),
    "compressed and selected": lambda case: case.attention(
        4, 2, 16, 16, recent=35, group=2, selected=case.indexer(3, 8, 7, group=2)
    ),
}
RECURRENCES = {
    "convolution": lambda case: _conv(case, 300, 4, bias=case.constant(300), activation="silu"),
    "short convolution": lambda case: _conv(case, 21, 2),
    "mamba": lambda case: scan_op(case, 1, 1, 7, 75, "rates"),
    "mamba 2": lambda case: scan_op(case, 4, 2, 20, 40, "head"),
    "delta rule": lambda case: scan_op(case, 4, 2, 24, 17, "head", delta=True),
    "delta rule with a decay for each key": lambda case: scan_op(case, 2, 2, 19, 33, "key", delta=True),
}
