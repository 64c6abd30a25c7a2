"""Which replica a request goes to."""

from types import SimpleNamespace

from autodeploy import SamplingParams
from autodeploy.core.outputs import EngineOutput
from autodeploy.engine.request import Request
from autodeploy.executor.dp_router import DataParallelRouter


class Routed:
    """A router over three replicas that only record their requests."""

    def __init__(self, num_blocks=100):
        self.batches = [[], [], []]
        self.router = DataParallelRouter(
            [SimpleNamespace(submit=batch.extend) for batch in self.batches], 32, num_blocks
        )
        self.count = 0

    def send(self, prompt, salt=b"", finish=True):
        self.count += 1
        request = Request(self.count, prompt, SamplingParams(), len(prompt) + 20, salt, False, lambda _: None)
        self.router.submit([request])
        if finish:
            request.send(EngineOutput(finished=True))
        return next(number for number, batch in enumerate(self.batches) if request in batch)


def test_a_request_follows_its_prefix_until_that_replica_is_busier_than_the_prefix_is_long():
    routed = Routed()
    prefix = [1] * 100
    assert [routed.send([token] * 100) for token in (0, 1, 2)] == [0, 1, 2]
    assert [routed.send([*prefix, 5]) for _ in range(3)] == [1, 1, 1]
    assert routed.send(prefix, salt=b"other") == 2
    chosen = [routed.send(prefix, finish=False) for _ in range(60)]
    assert chosen[:4] == [1] * 4
    assert all(16 <= chosen.count(number) <= 24 for number in range(3))


def test_short_requests_avoid_a_replica_that_has_a_long_one():
    routed = Routed()
    assert routed.send([0] * 1000, finish=False) == 0
    assert {routed.send([token], finish=False) for token in range(20)} == {1, 2}


def test_the_router_forgets_what_a_cache_cannot_hold():
    routed = Routed(num_blocks=3)
    assert [routed.send([token] * 100) for token in (0, 1, 2, 3, 0)] == [0, 1, 2, 0, 1]
    assert (routed.router._costs._loads, routed.router._replica_of) == ({}, {})
