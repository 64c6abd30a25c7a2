"""Carries a request's demand to Serve's router, and counts it as the load of the replica that the router chooses."""

import hashlib
import threading
from collections.abc import Iterable
from copy import copy
from typing import Any

from autodeploy.engine.request import Request
from autodeploy.executor.routing import Demand, ReplicaCosts
from autodeploy.replicas.messages import ModelLimits


class Ledger:
    """The costs of all replicas, which the front's executor and the router's thread share."""

    def __init__(self, limits: ModelLimits) -> None:
        cache = limits.config.cache
        self._sizes = (cache.block_size, limits.num_blocks if cache.enable_block_reuse else 0)
        self.costs = ReplicaCosts[str](*self._sizes)
        self.unaccepted: set[Ticket] = set()  # Those of the requests that wait for a replica with room.
        self.lock = threading.Lock()

    def ticket_for(self, request: Request) -> "Ticket":
        if request.mm_inputs:  # The front does not know where each image lies, so all count from the first block on.
            request = copy(request)
            request.salt += _digest_of_images(request)
        return Ticket(self, Demand.of(request, *self._sizes))

    def keep_prefixes_of(self, replicas: Iterable[str]) -> None:
        with self.lock:
            self.costs.keep_prefixes_of(replicas)


class Ticket:
    """The first argument of a request's call. Only the router sees it: a replica gets None in its place.

    While it is entered, the request counts as the load of the replica to which it was last assigned. It is
    entered again only if that replica was lost, and then avoids it: Serve may still offer one that has died.
    """

    def __init__(self, ledger: Ledger, demand: Demand) -> None:
        self.ledger = ledger
        self._demand = demand
        self._is_open = False
        self._replica: str | None = None
        self._load = 0
        self._tried: set[str] = set()

    def __enter__(self) -> None:
        self._is_open = True
        self.ledger.unaccepted.add(self)

    def __exit__(self, *exception: object) -> None:
        with self.ledger.lock:
            self._is_open = False
            self.ledger.unaccepted.discard(self)
            if self._replica is not None:
                self._tried.add(self._replica)
            self._release()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def choose(self, replicas: list[str]) -> str:
        """Assigns the request to the replica with the lowest cost, and returns that."""
        with self.ledger.lock:
            self._release()
            untried = [replica for replica in replicas if replica not in self._tried]
            chosen = self.ledger.costs.cheapest(untried or replicas, self._demand)
        self._assign(chosen)
        return chosen

    def accept(self, replica: str) -> None:
        """Says that a replica has taken the request. It need not be the chosen one."""
        self.ledger.unaccepted.discard(self)
        self._assign(replica)

    def _assign(self, replica: str) -> None:
        with self.ledger.lock:
            if self._is_open and replica != self._replica:
                self._release()
                self._replica = replica
                self._load = self.ledger.costs.add(replica, self._demand)

    def _release(self) -> None:
        if self._replica is not None:
            self.ledger.costs.release(self._replica, self._load)
            self._replica = None


def _digest_of_images(request: Request) -> bytes:
    assert request.mm_inputs
    digest = hashlib.blake2b()
    for tensor in request.mm_inputs.module_inputs.values():
        digest.update(tensor.float().contiguous().numpy().data)
    return digest.digest()
