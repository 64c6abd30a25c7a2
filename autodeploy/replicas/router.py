"""The cost rule of `executor/routing.py`, behind Ray Serve's interface for routers."""

from typing import Any, TypeVar

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from autodeploy.replicas.counters import ReplicaCounters
from autodeploy.replicas.ticket import Ticket

T = TypeVar("T")


class PrefixAndLoadRouter(RequestRouter):
    """Sends a request to the replica with room that has the lowest cost. It runs in the front's process."""

    def initialize_state(self, **options: Any) -> None:
        self._have_replicas_changed = False
        self._counters: ReplicaCounters | None = None

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._have_replicas_changed = True
        self._pass_on_counters()

    def _pass_on_counters(self) -> None:
        if self._counters:
            replicas = self.curr_replicas.items()
            self._counters.update({replica_id.unique_id: replica.routing_stats for replica_id, replica in replicas})

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ranks the cheapest replica first. If that does not answer, Serve takes the one with the shortest queue."""
        if pending_request:
            pending_request.routing_context.should_backoff = True
        ticket = _first_argument(pending_request, Ticket)
        with_room = self.select_available_replicas(candidate_replicas)
        if not (ticket and with_room):
            return [candidate_replicas]
        if self._have_replicas_changed:
            self._have_replicas_changed = False
            ticket.ledger.keep_prefixes_of(replica.unique_id for replica in self.curr_replicas)
        by_name = {replica.replica_id.unique_id: replica for replica in with_room}
        return [[by_name[ticket.choose(list(by_name))]], candidate_replicas]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if ticket := _first_argument(pending_request, Ticket):
            ticket.accept(replica_id.unique_id)
        if counters := _first_argument(pending_request, ReplicaCounters):
            self._counters = counters
            self._pass_on_counters()


def _first_argument(pending_request: PendingRequest | None, kind: type[T]) -> T | None:
    """Returns the first argument of a call, if it is of this kind. That of a request is its ticket."""
    if pending_request and pending_request.args and isinstance(pending_request.args[0], kind):
        return pending_request.args[0]
    return None
