"""The front's sums of the replicas' counters."""

from dataclasses import asdict

from autodeploy.core.counters import Counters
from autodeploy.replicas.counters import ReplicaCounters


def counters(running=0, waiting=0, blocks=100, total=0):
    totals = {"num_preemptions": total, "num_draft_tokens": 3 * total, "num_accepted_draft_tokens": 2 * total}
    load = {"num_running": running, "num_waiting": waiting, "num_used_blocks": 4 * running}
    return Counters(num_blocks=blocks, block_size=32, **load, **totals)


def test_gauges_follow_the_running_replicas_and_totals_never_fall():
    sums = ReplicaCounters()
    for reports, expected in [
        ({"a": counters(2, 1, total=5), "b": counters(3, total=7)}, counters(5, 1, blocks=200, total=12)),
        ({"a": counters(1, total=6), "new": None}, counters(1, total=13)),
        ({"a": counters(total=6), "b": counters(total=8)}, counters(blocks=200, total=14)),  # Serve lists it again.
        ({}, counters(blocks=0, total=14)),
    ]:
        sums.update({name: asdict(report) if report else {} for name, report in reports.items()})
        assert sums.read(32, num_queued=0) == expected


def test_requests_that_no_replica_has_room_for_are_waiting():
    sums = ReplicaCounters()
    sums.update({"a": asdict(counters(running=4, waiting=2))})
    assert sums.read(32, num_queued=4) == counters(running=4, waiting=6)
