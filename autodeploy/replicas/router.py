"""The cost rule of `executor/routing.py`, behind Ray Serve's interface for routers."""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from autodeploy.replicas.ticket import Ticket


class PrefixAndLoadRouter(RequestRouter):
    """Sends a request to the replica with room that has the lowest cost. It runs in the front's process."""

    def initialize_state(self, **options: Any) -> None:
        self._have_replicas_changed = False

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._have_replicas_changed = True

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ranks the cheapest replica first. If that does not answer, Serve takes the one with the shortest queue."""
        if pending_request:
            pending_request.routing_context.should_backoff = True
        ticket = _ticket_of(pending_request)
        with_room = self.select_available_replicas(candidate_replicas)
        if not (ticket and with_room):
            return [candidate_replicas]
        if self._have_replicas_changed:
            self._have_replicas_changed = False
            ticket.ledger.keep_prefixes_of(replica.unique_id for replica in self.curr_replicas)
        by_name = {replica.replica_id.unique_id: replica for replica in with_room}
        return [[by_name[ticket.choose(list(by_name))]], candidate_replicas]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        ticket = _ticket_of(pending_request)
        if ticket:
            ticket.assign(replica_id.unique_id)


def _ticket_of(pending_request: PendingRequest | None) -> Ticket | None:
    """Returns None for a call that is no request, such as the one for the model's description."""
    if pending_request and pending_request.args and isinstance(pending_request.args[0], Ticket):
        return pending_request.args[0]
    return None
