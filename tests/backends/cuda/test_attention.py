"""Every launcher of attention against the op's definition, the work lists, and the cache of latent attention."""

import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from autodeploy.backends.cache_size import cache_bytes_per_token
from autodeploy.backends.cuda.kernels import attention, rope
from autodeploy.backends.cuda.kernels.attention_tiling import HeadShape, tuned_tilings
from autodeploy.backends.cuda.kernels.attention_work import build_work_list
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.step_input import StepInput
from autodeploy.distributed.placement import RankPlacement
from autodeploy.graph.nodes import columns
from autodeploy.loader.memory_plan import bytes_per_token
from autodeploy.ops import attention as definition
from autodeploy.ops.attention import LatentCache
from autodeploy.ops.state import Batch, PagedCache
from autodeploy.plan import CacheSpec, LatentSpec, Plan, rows
from autodeploy.platforms.cuda import CudaPlatform
from tests.support import zoo_models
from tests.support.gpu.fake_gpu import StandInGpu, slow, some_gpu
from tests.support.gpu.kernel_cases import assert_matches, on_gpu
from tests.support.op_cases import Case, run
from tests.support.plans import plan_of

KINDS = ["tuned", "plain"]
LAUNCHERS = pytest.mark.parametrize("launcher", [0, 1], ids=KINDS)
EMPTY = (0, 0)
# The tokens and the length of each sequence. A decode and a prompt are split, and others are not.
MIXED = [(1, 390), EMPTY, (3, 70), (37, 1061), (1, 1), (21, 21), EMPTY, EMPTY]


def step_of(sequences, block_size=32):
    """Blocks are shuffled. Block 0 is the spare one."""
    counts = [-(-length // block_size) for _, length in sequences]
    free = random.Random(0).sample(range(1, 1 + sum(counts)), sum(counts))
    step = StepInput(block_size)
    for (tokens, length), count in zip(sequences, counts, strict=True):
        step.add([0] * tokens, length - tokens, [free.pop() for _ in range(count)] or [0], 0)
    return step


def blank_cache(num_blocks, block_size, kv_heads, key_dim, value_dim, dtype, latent, device):
    def blank(*dim, dtype=dtype):
        filler = torch.nan if dtype.is_floating_point else 127
        return torch.full((num_blocks, kv_heads, block_size, *dim), filler, dtype=dtype, device=device)

    keys = blank(key_dim)
    scales = [blank(dtype=torch.float32) for _ in range(2 if dtype == torch.int8 else 0)]
    return LatentCache(keys, keys[..., :value_dim], *scales) if latent else PagedCache(keys, blank(value_dim), *scales)


def assert_attends(
    launcher, sequences, sizes, dtype, cache_dtype=None, latent=False, block_size=32, ahead=(), gpu=None, **options
):
    """The cache holds NaN wherever no token of the step may look. `ahead` has rows and their horizon."""
    heads, kv_heads, key_dim, value_dim = sizes
    gpu = gpu or some_gpu()
    step = step_of(sequences, block_size)
    generator = torch.Generator().manual_seed(0)
    slots = []

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(gpu.device, dtype)

    for (tokens, length), first in zip(sequences, step.block_table_starts, strict=True):
        start = definition.first_visible(torch.tensor(length - tokens), options.get("window"), False).clamp(min=0)
        slots += [
            step.block_table[first + at // block_size] * block_size + at % block_size for at in range(start, length)
        ]
    if ahead:
        step.set_horizon(*ahead)
    batch = Batch.of(step, gpu.device)
    cache = blank_cache(
        max(step.block_table) + 1, block_size, kv_heads, key_dim, value_dim, cache_dtype or dtype, latent, gpu.device
    )
    key = normal(len(slots), kv_heads * key_dim)
    value = key[:, :value_dim] if latent else normal(len(slots), kv_heads * value_dim)
    definition.write_cache(key, key, value, cache, replace(batch, slots=torch.tensor(slots, device=gpu.device)))

    query = normal(len(step.token_ids), heads * key_dim + 16)[:, 16:]
    options = {"scale": 2 * key_dim**-0.5} | options
    options = {name: x.to(gpu.device) if torch.is_tensor(x) else x for name, x in options.items()}
    expected = definition.paged_attention(query.float(), cache, batch, **options)
    actual = attention.candidates(gpu)["paged_attention"][launcher](query, cache, batch, **options)
    tolerance = max(2e-5, 4 * torch.finfo(dtype).eps)
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


SINKS = torch.tensor([5.0, -torch.inf])
SLOPES = torch.tensor([0.1, 0.001])
OPTIONS = {
    "causal": {},
    "window": {"window": 300, "block_size": 96},
    "sinks, soft cap and slopes": {"sinks": SINKS, "softcap": 3.0, "slopes": SLOPES},
    "chunks": {"window": 260, "chunked": True},
    "horizons": {"ahead": (range(4, 39), 1058), "window": 1030},
    "int8": {"cache_dtype": torch.int8},
    "sinks in a window": {"sinks": SINKS, "window": 1040},
    "window of one": {"window": 1},
    "negative scale": {"scale": -4.0},
    "large scores": {"scale": 8.0},
}


@pytest.mark.parametrize(
    ("name", "launcher"),
    [
        (pytest.param if number < (6, 1)[launcher] else slow)(name, launcher, id=f"{name}-{KINDS[launcher]}")
        for number, name in enumerate(OPTIONS)
        for launcher in (0, 1)
    ],
)
def test_a_mixed_step_with_splits_and_empty_sequences(name, launcher):
    assert_attends(launcher, MIXED, (2, 1, 16, 16), torch.float16, **OPTIONS[name])


@LAUNCHERS
@pytest.mark.parametrize("name", list(map(slow, OPTIONS)))
def test_a_mixed_step_in_float32(name, launcher):
    """Only this type's tolerance shows one key too many among a thousand, wherever it is."""
    options = OPTIONS[name] | ({"scale": OPTIONS[name]["scale"] / 8} if "scale" in OPTIONS[name] else {})
    assert_attends(launcher, MIXED, (2, 1, 16, 16), torch.float32, **options)


@pytest.mark.parametrize("dtype", [torch.float16, slow(torch.float32)], ids=str)
@pytest.mark.parametrize("window", [None, 127, 128, 129])
def test_the_masks_at_the_borders_of_key_tiles(window, dtype):
    """Slopes of either sign give nearly all weight to the first or the last key that a row sees."""
    sequences = [(33, 192), (18, 208), (17, 208), (1, 256), (1, 255)]
    slopes = torch.tensor([2.0, -0.25])
    assert_attends(0, sequences, (2, 1, 16, 16), dtype, window=window, slopes=slopes)


REAL_HEADS = {
    "128": ((8, 2, 128, 128), {}),
    "256": ((2, 1, 256, 256), {"softcap": 50.0}),
    "latent": ((16, 1, 576, 512), {"latent": True}),
    "latent in int8": ((16, 1, 576, 512), {"latent": True, "cache_dtype": torch.int8}),
    "latent with a group that spans tiles": ((128, 1, 576, 512), {"latent": True}),
    "latent of odd sizes": ((5, 1, 56, 40), {"latent": True, "softcap": 2.0}),
    "64 in a group of 7": ((14, 2, 64, 64), {}),
    "192 and 128": ((4, 2, 192, 128), {}),
    "128 in int8": ((8, 2, 128, 128), {"cache_dtype": torch.int8}),
    "512": ((4, 1, 512, 512), {}),
}


@pytest.mark.parametrize("launcher", [0, slow(1)], ids=KINDS)
@pytest.mark.parametrize("name", [*list(REAL_HEADS)[:4], *map(slow, list(REAL_HEADS)[4:])])
def test_real_heads_in_bfloat16(name, launcher):
    sizes, options = REAL_HEADS[name]
    prompt = (3, 70) if sizes[0] == 128 else (5, 70) if sizes[0] == 16 else (19, 150)
    assert_attends(launcher, [(1, 270), prompt, EMPTY, EMPTY, EMPTY], sizes, torch.bfloat16, **options)


@LAUNCHERS
@pytest.mark.parametrize("name", list(map(slow, ["128", "latent"])))
def test_long_contexts_in_bfloat16(name, launcher):
    """With the multiprocessors of an H100, there are more splits than the merge takes at once."""
    sizes, options = REAL_HEADS[name]
    gpu = some_gpu()
    gpu.multiprocessors = 132
    assert_attends(launcher, [(1, 4500), (1, 40)], sizes, torch.bfloat16, gpu=gpu, **options)
    assert_attends(launcher, [(40, 1100), (1, 300)], sizes, torch.bfloat16, gpu=gpu, **options)


def work_for(sequences, group=4, kv_heads=8, window=2**30):
    """On an H100, with heads of 128. Gives the work and the items in use, as lists."""
    h100 = StandInGpu()
    h100.multiprocessors = 132
    tilings = tuned_tilings(HeadShape(group, 128, 128, False, torch.bfloat16, torch.bfloat16), h100)
    step = step_of(sequences, block_size=4096)
    work = build_work_list(Batch.of(step, some_gpu().device), len(step.token_ids), tilings, kv_heads, group, window)
    return work, {tiling: [item for item in items.tolist() if item[0]] for tiling, items in work.items.items()}


@pytest.mark.parametrize("seed", range(12))
def test_work_lists_hold_each_tile_and_split_once_in_scratch_memory_of_its_own(seed):
    rng = random.Random(seed)
    group = rng.choice([1, 3, 4, 7, 16, 71])
    kv_heads = rng.choice([1, 2, 8])
    counts = [1, *(rng.choice([1, 1, 1, 2, 5, 9, 33, 300] if seed % 3 else [1]) for _ in range(rng.randrange(9)))]
    sequences = [(count, count + int(10 ** rng.uniform(0, 5))) for count in counts]
    sequences += [EMPTY] * (20 if max(counts) > 1 and sum(counts) != len(counts) + 20 else 0)
    work, lists = work_for(sequences, group, kv_heads)

    rows_done = Counter()
    slots = {}
    merges = set()
    for tiling, items in lists.items():
        shares = [length // splits for _, _, length, _, _, _, splits, _ in items]
        assert shares == sorted(shares, reverse=True)
        for count, first_token, _, _, first_row, split, splits, slot in items:
            for row in range(first_row, min(first_row + tiling.rows, count * group)):
                token = first_token + row // group
                rows_done[token, row % group, split, splits] += 1
                if splits > 1:
                    assert slots.setdefault(slot + row // group * splits + split, (token, split)) == (token, split)
                    merges.add((token, slot + row // group * splits, splits))
    splits_of = dict.fromkeys(range(sum(counts)), 1) | {token: splits for token, _, splits in merges}
    assert rows_done == Counter(
        (token, head, split, n) for token, n in splits_of.items() for head in range(group) for split in range(n)
    )
    assert max(slots, default=0) < work.slots
    assert sorted(map(tuple, work.merges[: work.counts[0, 1]].tolist())) == sorted(merges)


@pytest.mark.parametrize(("short", "prompts"), [(30, [(2000, 2000)]), slow(256, [])], ids=["mixed", "decodes"])
def test_one_long_context_is_split_among_many_short_ones(short, prompts):
    """Decodes keep their small tiles beside a prompt. 257 sequences are more than a program looks at in one go."""
    work, lists = work_for([(1, 100)] * short + [(1, 100_000), *prompts])
    tiling, items = next(iter(lists.items()))
    splits = Counter(length for _, _, length, *_ in items)
    assert (tiling.rows, splits[100]) == (16, short)
    assert 8 * splits[100_000] >= 132
    assert work.counts[0, 1] == 1


def test_contexts_that_fill_the_device_or_fit_a_window_are_not_split():
    for work, _ in (work_for([(1, 4096)] * 32), work_for([(1, 100_000)], window=128)):
        assert not work.counts.any()


def test_empty_sequences_get_no_work_and_no_scratch_memory():
    sequences = [(1, 5000), (40, 3000)]
    tight, expected = work_for(sequences)
    padded, actual = work_for(sequences + [EMPTY] * 300)
    assert (actual, padded.slots) == (expected, tight.slots)
    assert sum(map(len, padded.items.values())) < 150  # The grid is bounded by the tokens too.


def test_layers_share_a_work_list_and_each_replay_makes_it_anew(monkeypatch):
    calls = []
    monkeypatch.setattr(attention, "build_work_list", lambda *args: calls.append(args[-1]) or build_work_list(*args))

    def build(case):
        first, second, third = (case.attention(2, 1, 16, 16, window=window) for window in (None, 9, None))
        return rows("add", 32, x=rows("add", 32, x=first, y=second), y=third)

    case = Case()
    program = case.program(on_gpu(torch.float32), build(case))
    calls.clear()
    run(program, [5])
    assert sorted(calls) == [9, 2**30]
    assert_matches(build, torch.float32, [[20, 1], [1, 1], [1, 0]], graph_sizes=[2])


def test_a_latent_is_found_in_a_stored_plan_and_counted_as_each_device_holds_it(tmp_path):
    zoo_models.build("deepseek_v3", tmp_path)
    captured = plan_of(tmp_path)
    args = LlmArgs(model=tmp_path, dtype="float32")
    plan = Plan.from_data(captured.to_data(), captured.tensors)
    assert plan.compact_caches() == [LatentSpec(1, 24, 16)] * 2
    platform = CudaPlatform(args, torch.float32, {}, RankPlacement(0, "host", 0, "cuda"), some_gpu())
    assert bytes_per_token(plan, platform) == 2 * 24 * 4
    with_c_kernels = SimpleNamespace(library=object(), cache_dtype=torch.float32)
    assert bytes_per_token(plan, with_c_kernels) == 2 * (24 + 32) * 4  # Values are padded.
    assert cache_bytes_per_token([LatentSpec(1, 576, 512)], torch.int8) == 576 + 2 * 4


@pytest.mark.parametrize("change", ["nothing", "other columns", "another value", "a rotated key"])
def test_values_share_memory_only_if_they_are_the_fronts_of_the_keys(change):
    case = Case()
    rotary_dim = 8 if change == "a rotated key" else 0
    output = case.attention(2, 1, 24, 16, rotary_dim=rotary_dim, latent=change != "another value")
    if change == "other columns":
        writer = output["query"]
        output = output.but(query=writer.but(value=columns(writer["key"], 8, 24)))
    program = case.program(PyTorchProgram, output)
    (spec,) = program.cache_specs
    (cache,) = program.caches
    assert type(spec) is (LatentSpec if change == "nothing" else CacheSpec)
    assert (cache.keys.data_ptr() == cache.values.data_ptr()) == (change == "nothing")


def test_a_latent_held_once_gives_what_it_gives_held_twice():
    case = Case()
    steps = [[40, 3], [1, 1]]
    output = case.attention(3, 1, 24, 16, latent=True)
    twice = case.program(PyTorchProgram, output)
    twice.caches = [PagedCache(cache.keys, cache.values.clone()) for cache in twice.caches]
    torch.testing.assert_close(run(case.program(on_gpu(torch.float32), output), *steps), run(twice, *steps))


@pytest.mark.parametrize("write", [definition.write_cache, rope.write_cache], ids=["definition", "kernel"])
def test_a_large_rotary_part_costs_a_latent_in_int8_no_digits(write):
    device = some_gpu().device
    key = (torch.randn(5, 56, generator=torch.Generator().manual_seed(0)) * torch.tensor([1] * 40 + [300] * 16)).to(
        device
    )
    cache = blank_cache(2, 32, 1, 56, 40, torch.int8, True, device)
    write(key, key, key[:, :40], cache, Batch.of(step_of([(5, 5)]), device))
    for part, scales in ((slice(0, 40), cache.value_scales), (slice(40, 56), cache.key_scales)):
        errors = cache.keys[1, 0, :5, part] * scales[1, 0, :5, None] - key[:, part]
        assert (errors.abs() <= key[:, part].abs().amax(1, keepdim=True) / 253).all()
