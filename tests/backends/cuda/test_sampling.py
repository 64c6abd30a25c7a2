"""The sampler's Triton kernels against their definitions. Run as a script, it checks their machine code."""

import sys
from types import SimpleNamespace

import pytest
import torch

from autodeploy.backends.cuda.kernels import logits as kernels
from autodeploy.backends.cuda.kernels import sampling as sampling_kernels
from autodeploy.backends.cuda.self_test.sampler import choose_sampler
from autodeploy.backends.program import LogitKernels
from autodeploy.core.sampling_settings import Settings
from autodeploy.ops import logits as defined
from autodeploy.ops import sampling
from tests.support.gpu import machine_code
from tests.support.gpu.fake_gpu import HAS_GPU, slow, some_gpu

DEVICE = "cuda" if HAS_GPU else "cpu"
WIDTHS = [50, 1003, slow(128256), slow(151936)]


@pytest.fixture(autouse=True)
def few_lanes(monkeypatch, request):
    """So that the lanes of a small vocabulary have more logits than their registers hold, as a real one's do."""
    if request.node.callspec.params["width"] < 2000:
        monkeypatch.setattr(sampling_kernels, "_MAX_LANES", 128)


def random_logits(rows, width, seed=0):
    logits = torch.randn(rows, width + 5, generator=torch.Generator().manual_seed(seed)) * 3
    logits[:, 1::7] = -torch.inf
    logits[::2] = logits[::2].bfloat16().float()  # With ties, as a head in 16 bits gives them.
    return logits.to(DEVICE)[:, :width]


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def settings_grid():
    grid = torch.cartesian_prod(*map(torch.tensor, ([0.3, 1.5], [0.0, 2, 40, 900], [1e-6, 0.8, 0.97, 1])))
    rest = torch.rand(len(grid), 2, generator=torch.Generator().manual_seed(1))
    rest[:, 0] = 0.05 * (rest[:, 0] < 0.3)
    edges = [Settings(), Settings(1e-20, 0, 0.5, 0, 0.7), Settings(1e30, 3, 1, 0, 0.7), Settings(1, 2**30, 1, 1, 0.5)]
    edges += [Settings(1, 5, 1, 0, 0), Settings(1, 5, 1, 0, 1 - 2**-24)]
    return torch.cat([torch.cat([grid, rest], 1), torch.tensor(edges)]).to(DEVICE)


@pytest.mark.parametrize("width", WIDTHS)
def test_samples_and_thresholds_are_those_of_the_definition(width):
    settings = settings_grid()
    logits = random_logits(len(settings), width)
    assert sampling_kernels.sample(logits, settings).tolist() == sampling.sample(logits, settings).tolist()
    assert sampling_kernels.sample(logits, None).tolist() == sampling.sample(logits, None).tolist()
    ours, theirs = (
        (logits >= cut_offs(logits, settings).unsqueeze(1)) & logits.isfinite()
        for cut_offs in (sampling_kernels.cut_offs, sampling.cut_offs)
    )
    assert ours.sum(1).tolist() == theirs.sum(1).tolist()


@pytest.mark.parametrize("width", [1003])
@pytest.mark.parametrize("settings", [None, Settings(1, 0, 0.9, 0, 0.999), Settings(1, 7, 1, 0, 0.999)], ids=str)
def test_rows_with_no_distribution_or_an_odd_one(width, settings):
    logits = random_logits(8, width)
    logits[0, 500] = torch.nan
    logits[1] = -torch.inf
    logits[2, -1] = torch.inf
    logits[3, [9, 1000]] = 50
    logits[4] = 1.25
    logits[5, :-1] = -torch.inf
    logits[6, 3:] = -1e30
    logits[7, ::128] = 20  # The last fills one lane.
    if settings:
        settings = torch.tensor([settings] * 8, device=DEVICE)
    tokens = sampling_kernels.sample(logits, settings).tolist()
    assert tokens[:3] == [-1, -1, -1]
    assert tokens == sampling.sample(logits, settings).tolist()


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("top", [0, 5, 20, 21])
def test_scores(width, top):
    logits = random_logits(4, width)
    logits[1, 3:] = -torch.inf
    logits[3, ::128] = 20 + torch.arange(-(-width // 128), device=DEVICE)
    table = ints([[3, -1], [0, 8], [1, -2], [0, width - 1], [2, -3]])
    sampled = ints([5, 2, -1])
    ours = kernels.score(logits, table, sampled, top)
    theirs = defined.score(logits, table, sampled, top)
    torch.testing.assert_close(ours[:, : 2 + top], theirs[:, : 2 + top], atol=2e-5, rtol=0)
    rows = logits[table[:, 0]]
    ids = ours[:, 2 + top :].long()
    assert rows.gather(1, ids).equal(rows.topk(top).values)  # Ties may come in any order.
    assert all(len(set(row)) == top for row in ids.tolist())


@pytest.mark.parametrize("width", [1500])
def test_penalties_and_masks(width):
    generator = torch.Generator().manual_seed(0)
    ours = random_logits(4, width)
    tokens = torch.stack([torch.randperm(width, generator=generator)[:1300] for _ in range(3)])
    seen = torch.stack([tokens, torch.randint(3, tokens.shape, generator=generator)], 2).int().to(DEVICE)[:, :1200]
    updates = [[3, 0, 1200, 1100, tokens[0, 1250], 4], [0, 2, 1, 0, 5, 1], [1, 1, 77, 76, tokens[1, 76], 3]]
    penalties = torch.tensor([[1.3, 0.5, -0.2], [0.5, 0, 0], [1, 1, 1]], device=DEVICE)
    table = torch.cat([ints(updates), penalties.view(torch.int32)], 1)
    before = ours.clone()
    theirs = ours.clone()
    their_seen = seen.clone()
    kernels.penalize(ours, seen, table, 1200)
    defined.penalize(theirs, their_seen, table, 1200)
    torch.testing.assert_close(ours, theirs)
    assert seen.equal(their_seen)
    assert seen[0, 1100].tolist() == [tokens[0, 1250], 4]
    assert (ours != before).any(1).tolist() == [True, True, False, True]
    allowed = torch.randint(256, (2, width // 8 + 3), generator=generator).to(DEVICE, torch.uint8)
    kernels.mask(ours, ints([2, 0]), allowed)
    defined.mask(theirs, ints([2, 0]), allowed)
    torch.testing.assert_close(ours, theirs)


def off_by_one(kernel):
    def faulty(logits, *operands):
        before = logits.clone()
        result = kernel(logits, *operands)
        if result is None:
            logits[:, -64:] = before[:, -64:]
        return None if result is None else result + 1

    return faulty


@pytest.mark.parametrize("width", [300, slow(49152), slow(128256)])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_kernel_that_disagrees_at_start_gives_way_to_its_definition(width, is_faulty, caplog):
    own = [sampling_kernels.sample, kernels.penalize, kernels.mask, kernels.score, sampling_kernels.cut_offs]
    sample, *others = own = [off_by_one(kernel) if is_faulty else kernel for kernel in own]
    program = SimpleNamespace(gpu=some_gpu(), device=DEVICE, logits=torch.empty(1, width))
    program.sample_kernel = sample
    program.logit_kernels = LogitKernels(*others)
    choose_sampler(program)
    chosen = [program.sample_kernel, *vars(program.logit_kernels).values()]
    assert chosen == ([sampling.sample, *vars(LogitKernels.defined()).values()] if is_faulty else own)
    assert caplog.text.count("A plainer one takes its place") == 5 * is_faulty


@pytest.mark.parametrize(("device", "width"), [("sm_90", 128256), slow("sm_80", 262144), slow("sm_86", 32000)])
def test_they_compile_without_spills(device, width):
    names = machine_code.run_script(__file__, device, str(width)).split()
    assert sorted(set(names)) == ["_mask_kernel", "_penalize_kernel", "_sample_kernel", "_score_kernel"]


if __name__ == "__main__":
    rows = torch.zeros(2, int(sys.argv[2]))
    index = torch.zeros(2, 3, dtype=torch.int32)
    with machine_code.compiling(sys.argv[1]) as (_, binaries):
        sampling_kernels.sample(rows, None)
        sampling_kernels.sample(rows, rows)
        sampling_kernels.cut_offs(rows, rows)
        kernels.score(rows, index, index, 5)
        kernels.penalize(rows, index.unsqueeze(2), index, 3)
        kernels.mask(rows, index, index.to(torch.uint8))
    for binary in binaries:
        assert not binary.stack, binary
        print(binary.name)
