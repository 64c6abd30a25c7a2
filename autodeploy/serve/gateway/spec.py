"""What the gateway is told of its models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from autodeploy.serve.settings import ServerSettings

if TYPE_CHECKING:
    from autodeploy import LLM


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """One of several models.

    Attributes:
        name: What clients call it.
        make_llm: Loads it. It is pickled, and called in the model's process.
        settings: The options of its own server.
        idle_seconds: How long it stays loaded without a request. None keeps it loaded from the start.
    """

    name: str
    make_llm: Callable[[], "LLM"]
    settings: ServerSettings
    idle_seconds: float | None

    @property
    def is_kept(self) -> bool:
        return self.idle_seconds is None


@dataclass(frozen=True, kw_only=True)
class PoolLimits:
    """How much may be loaded at once."""

    max_models: int | None = None
    max_bytes: int | None = None  # Resident in the host's memory, over the processes of all models.
