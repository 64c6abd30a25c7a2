"""Keeps the stored responses of all models in the gateway. They outlive a model, and any model can continue one."""

import os
import threading
from multiprocessing.managers import BaseManager
from typing import Any, NamedTuple

from autodeploy.serve.responses.store import ResponseStore


class StoreAddress(NamedTuple):
    """Where the store is, and the secret that opens it."""

    socket: Any
    key: bytes


class _Manager(BaseManager):
    store: Any


def share_store(store: ResponseStore) -> StoreAddress:
    """Serves the store to other processes, from threads that last as long as this process."""
    _Manager.register("store", lambda: store)
    key = os.urandom(32)
    server = _Manager(authkey=key).get_server()
    threading.Thread(target=server.serve_forever, name="autodeploy-store", daemon=True).start()
    return StoreAddress(server.address, key)


def connect_store(address: StoreAddress) -> ResponseStore:
    """Returns a proxy of the gateway's store."""
    _Manager.register("store")
    manager = _Manager(address.socket, address.key)
    manager.connect()
    return manager.store()
