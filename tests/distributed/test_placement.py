"""Which device, cores and memory a rank gets, and which replica a request."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from autodeploy import LlmArgs, OptionError, SamplingParams
from autodeploy.core.outputs import EngineOutput
from autodeploy.distributed.placement import HostResources, assign_places
from autodeploy.executor.dp_router import DataParallelRouter
from autodeploy.platforms import choose_platform
from autodeploy.utils import resources

GIB = 2**30


def seat(host="a", cpus=range(8), gpus=0, visible=None):
    return HostResources(host, 1, frozenset(cpus), 8, 12 * GIB, psutil.Process().memory_info().rss, gpus, visible)


def places(seats, **options):
    return assign_places(LlmArgs(model="m", **{"device": "auto"} | options), seats)


def test_ranks_divide_the_cores_and_the_memory_of_their_own_host(monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda _: range(100, 108))
    monkeypatch.setattr(resources, "_cgroups", lambda *_: [tmp_path])
    monkeypatch.setattr(resources, "available_memory", lambda: 12 * GIB)

    def shares(seats, **options):
        args = LlmArgs(model="m", **options)
        targets = [choose_platform(args, torch.float32, {}, place) for place in places(seats)]
        return [(target.num_threads, round(target.free_memory() / GIB)) for target in targets]

    assert shares([seat(), seat(), seat(), seat("b")]) == [(2, 4), (2, 4), (2, 4), (8, 12)]
    assert shares([seat(), seat()], num_threads=7) == [(7, 6)] * 2
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert shares([seat(), seat()]) == [(4, 6)] * 2
    bound = [seat(cpus=range(8)), seat(cpus=range(8, 16))]
    assert shares(bound) == [(8, 6)] * 2
    (tmp_path / "cpu.max").write_text("600000 100000")
    assert shares(bound) == [(3, 6)] * 2


def test_a_binding_that_leaves_most_cores_idle_gets_a_warning(caplog):
    places([seat(cpus=range(4)), seat(cpus=range(4, 8))])
    assert not caplog.text
    places([seat(cpus=[0]), seat(cpus=[1])])
    assert "bound to 2 of this host's 8 CPUs" in caplog.text


@pytest.mark.parametrize(
    ("seats", "options", "expected"),
    [
        ([seat(gpus=4)] * 2 + [seat("b", gpus=4)], {}, "cuda:0 cuda:1 cuda:0"),
        ([seat(gpus=4), seat("b", gpus=4)] * 2, {"devices": ["cuda:3", 1]}, "cuda:3 cuda:3 cuda:1 cuda:1"),
        ([seat(gpus=1, visible="4"), seat(gpus=1, visible="5")], {}, "cuda:0 cuda:0"),
        ([seat(gpus=4)], {"devices": "2"}, "cuda:2"),
        ([seat(gpus=4)] * 2, {"device": "cpu"}, "cpu cpu"),
    ],
)
def test_each_rank_gets_a_gpu_of_its_own(seats, options, expected):
    assert [place.device for place in places(seats, **options)] == expected.split()


@pytest.mark.parametrize(
    ("seats", "options", "message"),
    [
        ([seat(gpus=1)] * 2, {}, "Rank 1 needs a GPU of its own on a, and PyTorch sees 1"),
        ([seat(gpus=4)] * 3, {"devices": [0, 1]}, "Rank 2 needs .* devices names 2"),
        ([seat(gpus=4)], {"devices": [0, 1]}, "names 2 GPUs for 1 ranks"),
        ([seat()], {"devices": [0]}, "names GPU 0, but rank 0 sees 0"),
        ([seat(gpus=4)] * 2, {"device": "cuda:1"}, "is one GPU, for 2 ranks"),
    ],
)
def test_gpus_that_do_not_fit_the_ranks_are_refused(seats, options, message):
    with pytest.raises(OptionError, match=message):
        places(seats, **options)


class Routed:
    def __init__(self, num_blocks=100):
        self.shares = [[], [], []]
        self.router = DataParallelRouter(
            [SimpleNamespace(submit=share.extend) for share in self.shares], 32, num_blocks
        )
        self.count = 0

    def send(self, prompt, salt=b"", finish=True):
        self.count += 1
        fields = {"prompt": prompt, "max_length": len(prompt) + 20, "salt": salt, "media": None, "send": lambda _: None}
        self.router.submit([request := SimpleNamespace(id=self.count, params=SamplingParams(), **fields)])
        if finish:
            request.send(EngineOutput(finished=True))
        return next(number for number, share in enumerate(self.shares) if request in share)


def test_a_request_follows_its_prefix_until_that_replica_is_busier_than_the_prefix_is_long():
    routed, prefix = Routed(), [1] * 100
    assert [routed.send([token] * 100) for token in (0, 1, 2)] == [0, 1, 2]
    assert [routed.send([*prefix, 5]) for _ in range(3)] == [1, 1, 1]
    assert routed.send(prefix, salt=b"other") == 2
    homes = [routed.send(prefix, finish=False) for _ in range(60)]
    assert homes[:4] == [1] * 4
    assert all(16 <= homes.count(number) <= 24 for number in range(3))


def test_short_requests_avoid_a_replica_that_has_a_long_one():
    routed = Routed()
    assert routed.send([0] * 1000, finish=False) == 0
    assert {routed.send([token], finish=False) for token in range(20)} == {1, 2}


def test_the_router_forgets_what_a_cache_cannot_hold():
    routed = Routed(num_blocks=3)
    assert [routed.send([token] * 100) for token in (0, 1, 2, 3, 0)] == [0, 1, 2, 0, 1]
    assert (routed.router._loads, routed.router._homes) == ([0, 0, 0], {})
