"""The scans that take many tokens of a prompt at once, against the definition, and their machine code."""

import sys

import pytest
import torch
from torch.nn import functional

from autodeploy.backends.cuda.kernels import recurrent, token_scan
from autodeploy.core.step_input import StepInput
from autodeploy.ops import recurrent as defined
from autodeploy.ops.state import Batch
from tests.support.gpu import machine_code
from tests.support.gpu.fake_gpu import HAS_GPU, slow, some_gpu

# Heads, heads of keys, their width, that of values, what has a decay of its own, and whether it is the delta rule.
SMALL = {
    "mamba 2": (2, 1, 70, 40, "head", False),
    "delta rule": (2, 1, 24, 70, "head", True),
    "decay by key": (1, 1, 35, 9, "key", False),
    "delta rule with decay by key": (2, 2, 19, 17, "key", True),
    "mamba": (1, 1, 7, 40, "rates", False),
}
REAL = {
    "Qwen3-Next": (32, 16, 128, 128, "head", True),
    "Mamba-2": (80, 1, 128, 64, "head", False),
    "Mamba": (1, 1, 16, 5120, "rates", False),
    "Falcon-H1": (24, 1, 256, 64, "head", False),
    "Kimi Linear": (32, 32, 128, 128, "key", True),
}
DTYPES = [torch.float32, torch.bfloat16, slow(torch.float16)]


def operands(shape, dtype, counts, fresh=(), device="cpu"):
    """Sequences go on from a random state, but for those in `fresh`. Their slots, and the spare one, hold NaN."""
    heads, key_heads, key_dim, value_dim, decays, delta = shape
    generator = torch.Generator().manual_seed(0)
    step = StepInput(32)
    tokens = sum(counts)
    state = torch.randn(len(counts) + 1, heads, key_dim, value_dim, generator=generator)
    state[[0, *(len(counts) - index for index in fresh)]] = torch.nan
    for index, count in enumerate(counts):
        start = 5 if count and index not in fresh else 0
        step.add([0] * count, start, [0] * (count // 32 + 2), 0, state_slot=len(counts) - index if count else 0)

    def unit_rows():
        return functional.normalize(torch.randn(tokens, key_heads, key_dim, generator=generator), dim=2).flatten(1)

    sizes = torch.rand(tokens, heads * {"head": 1, "key": key_dim, "rates": value_dim}[decays], generator=generator)
    rows = {
        "query": unit_rows(),
        "key": unit_rows(),
        "value": torch.randn(tokens, heads * value_dim, generator=generator),
        "decay": sizes**4 * (0.3 if decays == "rates" else -0.3),
        **({"beta": torch.rand(tokens, heads, generator=generator)} if delta else {}),
    }
    args = {name: functional.pad(x, (16, 0)).to(device, dtype)[:, 16:] for name, x in rows.items()}
    if decays == "rates":
        args["rates"] = -torch.rand(heads, key_dim, value_dim, generator=generator).to(device)
    return args | {"state": state.to(device), "batch": Batch.of(step, device)}


def assert_matches(args, rank=0):
    launcher = recurrent.candidates(some_gpu())["scan"][rank]
    state = args["state"].clone()
    dtype = args["value"].dtype
    expected = defined.scan(**args | {"state": state, "value": args["value"].float()})
    tolerance = max(2e-5, 4 * torch.finfo(dtype).eps)
    assert expected.isfinite().all()
    torch.testing.assert_close(launcher(**args).float(), expected, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(args["state"], state, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.fixture
def device(monkeypatch):
    if not HAS_GPU:  # The interpreter takes its time over each token.
        monkeypatch.setattr(token_scan, "SEGMENT", 16)
        monkeypatch.setattr(recurrent, "SEGMENT", 16)
    return some_gpu().device


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SMALL)
def test_a_padded_step_of_prompts_and_decodes(name, dtype, device):
    """Prompts begin inside windows, several begin in one, and they end before, at and after the end of a chunk."""
    scale = 8 if HAS_GPU else 1
    assert_matches(operands(SMALL[name], dtype, [1, 67 * scale, 9, 2, 32 * scale, 1, 0, 0], (2, 4, 5), device))


@pytest.mark.parametrize("name", ["mamba 2", "delta rule with decay by key", "mamba"])
def test_states_that_come_from_another_slot_and_stop_over_before_a_tail(name, device):
    """Long and short sequences have tails. Two share a source, one is fresh, and one stops over in its source."""
    scale = 8 if HAS_GPU else 1
    args = operands(SMALL[name], torch.float32, [38 * scale, 5, 20 * scale, 1, 12, 0], (2,), device)
    args["state"] = torch.cat([args["state"], args["state"][[6, 5, 0, 0, 0]]])
    routes = [(7, 9, 3), (8, 8, 4), (4, 10, 1), (7, 3, 0), (2, 11, 10), (0, 0, 0)]
    args["batch"].state_routes = torch.tensor(routes, dtype=torch.int32, device=device).flatten()
    assert_matches(args)


@pytest.mark.parametrize("rank", [0, 1], ids=["parallel", "plain"])
def test_programs_that_take_several_sequences_each(rank, device, monkeypatch):
    monkeypatch.setattr(token_scan, "_ENOUGH_WARPS", 2)
    monkeypatch.setattr("autodeploy.backends.cuda.kernels.chunked_scan._ENOUGH_PROGRAMS", 2)
    counts = [8, 9, 1, 0, 10, 1, 0]
    assert_matches(operands((1, 1, 8, 8, "head", True), torch.float32, counts, (4,), device), rank)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SMALL)
def test_decay_of_any_strength(name, dtype, device):
    """Beside a huge sum of decays, the small ones that follow would lose their digits."""
    args = operands(SMALL[name], dtype, [40], device=device)
    sign = 1 if "rates" in args else -1
    args["decay"][[2, 21], ::2] = sign * 6e4
    args["decay"][5] = sign * torch.inf
    args["decay"][30:36] = sign * 30
    assert_matches(args)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["delta rule", "delta rule with decay by key"])
def test_one_key_overwritten_again_and_again_with_no_decay(name, dtype, device):
    """As from a repeated token. A power series for the inverse would then cancel terms of 10^8."""
    args = operands(SMALL[name], dtype, [66], device=device)
    args["key"][:] = args["key"][0].clone()
    args["beta"][:] = 1
    args["decay"][:] = 0
    assert_matches(args)


def test_a_state_beyond_the_range_of_float16(device):
    args = operands(SMALL["mamba 2"], torch.float16, [20], device=device)
    args["state"] *= 2**17
    args["query"] /= 2**10
    expected = defined.scan(**args | {"state": args["state"].clone()})
    torch.testing.assert_close(recurrent.scan(**args), expected, atol=0.5, rtol=4e-3)


@pytest.mark.parametrize("name", list(map(slow, REAL)))
def test_real_sizes_in_bfloat16(name, device):
    shape = REAL[name] if HAS_GPU else (1, 1, REAL[name][2], min(128, REAL[name][3]), *REAL[name][4:])
    assert_matches(operands(shape, torch.bfloat16, [1, 2000 if HAS_GPU else 200, 40, 0], (2,), device))


@pytest.mark.parametrize(
    "builds",
    [
        ["sm_90,Qwen3-Next,bfloat16", "sm_90,Mamba,bfloat16"],
        *(
            pytest.param([f"{gpu},{name},{dtype}" for name in REAL], marks=pytest.mark.heavy)
            for gpu in ("sm_80", "sm_86", "sm_90")
            for dtype in ("bfloat16", "float16", "float32")
        ),
    ],
    ids=lambda builds: f"{builds[0].split(',')[0]}-{builds[0].split(',')[2]}-{len(builds)}",
)
def test_machine_code(builds):
    machine_code.run_script(__file__, *builds)


def check_machine_code(device, name, dtype):
    with machine_code.compiling(device) as (gpu, binaries):
        for counts in ([1, 1], [200, 1], [1], [1] * 16, [256], [*[20] * 15, 0]):
            recurrent.candidates(gpu)["scan"][0](**operands(REAL[name], getattr(torch, dtype), counts))
    print(device, name, dtype, *binaries, sep="\n  ", file=sys.stderr)
    in_chunks = name != "Mamba"
    others = ["_chunk_kernel", "_carry_kernel"] if in_chunks else ["_segment_kernel"] * 2
    assert [x.name for x in binaries] == ["_scan_kernel", *others, "_scan_kernel"]  # No step needs another variant.
    assert not binaries[0].loops  # Decodes pay nothing for what mixed steps need.
    assert all(x.shared <= 99 * 1024 for x in binaries)
    if in_chunks:
        chunk, carry = binaries[1:3]
        by_warp_groups = device == "sm_90" and dtype != "float32" and name != "Falcon-H1"
        assert chunk.opcodes["HMMA"]
        assert carry.main_loop["HGMMA" if by_warp_groups else "HMMA"]
    if dtype == "bfloat16":  # Without wgmma, decay by key spills a register or two.
        assert all(x.stack <= (16 if name == "Kimi Linear" and device != "sm_90" else 0) for x in binaries)


if __name__ == "__main__":
    for build in sys.argv[1:]:
        check_machine_code(*build.split(","))
