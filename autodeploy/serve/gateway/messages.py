"""What the gateway and a model's process tell each other. They are pickled, and travel only through a socket pair."""

from dataclasses import dataclass
from pathlib import Path

from autodeploy.serve.gateway.shared_store import StoreAddress
from autodeploy.serve.gateway.spec import ModelSpec


@dataclass(frozen=True)
class Start:
    """The only message to the process. It ends when the gateway closes the connection."""

    spec: ModelSpec
    socket_path: Path  # Where it serves.
    store: StoreAddress


@dataclass(frozen=True)
class Ready:
    """The model is loaded, and its server listens."""

    pids: list[int]  # Of its ranks.
    num_threads: int  # That compute on the CPU, over all its ranks. It is 0 on a GPU.


@dataclass(frozen=True)
class Failed:
    """The model has not loaded, and its process ends."""

    reason: str
    lacks_memory: bool
