"""Which device, cores and memory a rank gets."""

import psutil
import pytest
import torch

from autodeploy import LlmArgs, OptionError
from autodeploy.distributed.host import HostResources
from autodeploy.distributed.placement import place_ranks
from autodeploy.platforms import choose_platform
from autodeploy.utils import resources

GIB = 2**30


def host(name="a", cpus=range(8), gpus=0, visible=None):
    return HostResources(name, 1, frozenset(cpus), 8, 12 * GIB, psutil.Process().memory_info().rss, gpus, visible)


def placements(hosts, **options):
    return place_ranks(LlmArgs(model="m", **{"device": "auto"} | options), hosts)


def test_ranks_divide_the_cores_and_the_memory_of_their_own_host(monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda _: range(100, 108))
    monkeypatch.setattr(resources, "_cgroups", lambda *_: [tmp_path])
    monkeypatch.setattr(resources, "available_memory", lambda: 12 * GIB)

    def shares(hosts, **options):
        args = LlmArgs(model="m", **options)
        platforms = [choose_platform(args, torch.float32, {}, placement) for placement in placements(hosts)]
        return [(platform.num_threads, round(platform.free_memory() / GIB)) for platform in platforms]

    assert shares([host(), host(), host(), host("b")]) == [(2, 4), (2, 4), (2, 4), (8, 12)]
    assert shares([host(), host()], num_threads=7) == [(7, 6)] * 2
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert shares([host(), host()]) == [(4, 6)] * 2
    bound = [host(cpus=range(8)), host(cpus=range(8, 16))]
    assert shares(bound) == [(8, 6)] * 2
    (tmp_path / "cpu.max").write_text("600000 100000")
    assert shares(bound) == [(3, 6)] * 2


def test_a_binding_that_leaves_most_cores_idle_gets_a_warning(caplog):
    placements([host(cpus=range(4)), host(cpus=range(4, 8))])
    assert not caplog.text
    placements([host(cpus=[0]), host(cpus=[1])])
    assert "bound to 2 of this host's 8 CPUs" in caplog.text


@pytest.mark.parametrize(
    ("hosts", "options", "expected"),
    [
        ([host(gpus=4)] * 2 + [host("b", gpus=4)], {}, "cuda:0 cuda:1 cuda:0"),
        ([host(gpus=4), host("b", gpus=4)] * 2, {"devices": ["cuda:3", 1]}, "cuda:3 cuda:3 cuda:1 cuda:1"),
        ([host(gpus=1, visible="4"), host(gpus=1, visible="5")], {}, "cuda:0 cuda:0"),
        ([host(gpus=4)], {"devices": "2"}, "cuda:2"),
        ([host(gpus=4)] * 2, {"device": "cpu"}, "cpu cpu"),
    ],
)
def test_each_rank_gets_a_gpu_of_its_own(hosts, options, expected):
    assert [placement.device for placement in placements(hosts, **options)] == expected.split()


@pytest.mark.parametrize(
    ("hosts", "options", "message"),
    [
        ([host(gpus=1)] * 2, {}, "Rank 1 needs a GPU of its own on a, and PyTorch sees 1"),
        ([host(gpus=4)] * 3, {"devices": [0, 1]}, "Rank 2 needs .* devices names 2"),
        ([host(gpus=4)], {"devices": [0, 1]}, "names 2 GPUs for 1 ranks"),
        ([host()], {"devices": [0]}, "names GPU 0, but rank 0 sees 0"),
        ([host(gpus=4)] * 2, {"device": "cuda:1"}, "is one GPU, for 2 ranks"),
    ],
)
def test_gpus_that_do_not_fit_the_ranks_are_refused(hosts, options, message):
    with pytest.raises(OptionError, match=message):
        placements(hosts, **options)
