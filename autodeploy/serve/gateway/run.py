"""Runs the gateway."""

import resource
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from autodeploy.serve import probes
from autodeploy.serve.gateway.app import create_gateway
from autodeploy.serve.gateway.pool import ModelPool
from autodeploy.serve.gateway.shared_store import share_store
from autodeploy.serve.gateway.spec import ModelSpec, PoolLimits
from autodeploy.serve.responses.store import ResponseStore
from autodeploy.serve.run import DrainingServer, bind, run_to_end, start_probes
from autodeploy.serve.settings import ServerSettings
from autodeploy.utils.heap import use_one_arena

_TICKS_PER_TENDING = 2  # uvicorn has ten ticks a second.


def serve_models(specs: Sequence[ModelSpec], settings: ServerSettings, limits: PoolLimits) -> int:
    """Serves several models on one port, until a signal comes. Returns the exit status."""
    use_one_arena()
    _allow_more_files()
    with ExitStack() as stack:
        sockets = [stack.enter_context(bound) for bound in bind(settings.host, settings.port)]
        status = start_probes(settings, stack)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="autodeploy-")))  # Only for this user.
        store = ResponseStore()
        pool = ModelPool(specs, limits, folder, share_store(store))
        gateway = Gateway(pool, settings, store)
        status.state = gateway.state
        return run_to_end(gateway, sockets)


def _allow_more_files() -> None:
    """Lifts the soft limit on open files, since a relayed request has two sockets here."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports a limit that it does not grant.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


class Gateway(DrainingServer):
    """The HTTP server around a pool of models."""

    def __init__(self, pool: ModelPool, settings: ServerSettings, store: ResponseStore) -> None:
        super().__init__(create_gateway(pool, settings, store), settings, ", ".join(pool.models))
        self.pool = pool

    def state(self) -> str:
        """It is ready once each model that stays loaded has loaded or has failed to."""
        state = super().state()
        kept = [model for model in self.pool.models.values() if model.spec.is_kept]
        if state == probes.READY and not all(model.num_loads or model.num_failures for model in kept):
            return probes.LOADING
        return state

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_TENDING == 0:
            self.pool.tend()
        return await super().on_tick(counter)

    async def end_requests(self) -> None:
        await self.pool.close()
