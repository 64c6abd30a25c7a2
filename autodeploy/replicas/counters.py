"""The sums of the replicas' counters, from the reports that Serve brings to the router."""

import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache

from autodeploy.core.counters import Counters

_GAUGES = ("num_running", "num_waiting", "num_blocks", "num_used_blocks")
_TOTALS = ("num_preemptions", "num_draft_tokens", "num_accepted_draft_tokens")
_REMEMBERED_REPLICAS = 10_000


class ReplicaCounters:
    """The gauges are those of the running replicas. The totals keep the share of lost ones, so they never fall.

    A call would have to wait for a slot on a full replica, so the replicas report instead. This object reaches the
    router as the first argument of a call, in which a replica gets None.
    """

    def __init__(self) -> None:
        self._sums = Counter[str]()
        # Serve may drop a replica and then list it again, which must not count its totals twice.
        self._latest: LRUCache[str, Mapping[str, int]] = LRUCache(_REMEMBERED_REPLICAS)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def update(self, reports: Mapping[str, Mapping[str, int]]) -> None:
        """Takes the fields of each running replica's `Counters`, by its name. A new one has none yet."""
        reports = {replica: report for replica, report in reports.items() if report}
        with self._lock:
            for name in _GAUGES:
                self._sums[name] = sum(report[name] for report in reports.values())
            for replica, report in reports.items():
                before = self._latest.get(replica, {})
                for name in _TOTALS:
                    self._sums[name] += report[name] - before.get(name, 0)
                self._latest[replica] = report

    def read(self, block_size: int, num_queued: int) -> Counters:
        """Returns the sums. The `num_queued` requests that wait in the front are added to those in the replicas."""
        with self._lock:
            sums = {name: self._sums[name] for name in (*_GAUGES, *_TOTALS)}
        sums["num_waiting"] += num_queued
        return Counters(block_size=block_size, **sums)
