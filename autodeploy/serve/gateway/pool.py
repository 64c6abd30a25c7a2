"""Decides which models are loaded. Everything here runs on the gateway's event loop."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from autodeploy.errors import describe
from autodeploy.serve.errors import ApiError
from autodeploy.serve.gateway.messages import Failed, Start
from autodeploy.serve.gateway.model_process import ModelProcess
from autodeploy.serve.gateway.shared_store import StoreAddress
from autodeploy.serve.gateway.spec import ModelSpec, PoolLimits
from autodeploy.utils.resources import available_memory

logger = logging.getLogger(__name__)

_ROOM_SECONDS = 60  # That a load waits for another model to finish its requests.
_POLL_SECONDS = 0.05
_FIRST_BACKOFF_SECONDS = 5  # It doubles with each further failure.
_MAX_BACKOFF_SECONDS = 300
_STABLE_SECONDS = 60  # A crash after so long in service does not count as a further failure.
_RESERVE_SHARE = 0.1  # Of the memory that the models have or could have. With less than that free, memory is short.
_MAX_RESERVE_BYTES = 4 * 2**30


class Model:
    """One model of the pool.

    Attributes:
        process: Its process, from the start of loading until it is unloaded or has died.
        loading: The task that loads it, which may still be waiting for its turn.
        num_requests: Those that it answers, and those that wait for it to load.
        failure: Why it has last crashed or not loaded. It is None once it has loaded again.
        retry_time: Until then, requests get `failure` instead of another attempt.
    """

    def __init__(self, spec: ModelSpec, socket_path: Path) -> None:
        self.spec = spec
        self.name = spec.name
        self.socket_path = socket_path
        self.process: ModelProcess | None = None
        self.loading: asyncio.Task[None] | None = None
        self.num_requests = 0
        self.last_used = 0.0
        self.failure: str | None = None
        self.retry_time = 0.0
        self.num_loads = 0
        self.num_failures = 0
        self.backoff_seconds = 0.0

    @property
    def status(self) -> str:
        if self.loading:
            return "loading"
        if self.process:
            return "loaded"
        return "failed" if self.failure else "unloaded"

    def fail(self, reason: str, backoff_seconds: float) -> None:
        logger.error("%s", reason)
        self.failure = reason
        self.num_failures += 1
        self.retry_time = time.monotonic() + backoff_seconds

    def next_backoff(self) -> float:
        self.backoff_seconds = min(max(_FIRST_BACKOFF_SECONDS, 2 * self.backoff_seconds), _MAX_BACKOFF_SECONDS)
        return self.backoff_seconds


class ModelPool:
    """Loads models when requests need them, and unloads those that have none.

    Models load one at a time, since each sizes its KV cache by the memory that is free.

    Args:
        specs: The models.
        limits: How much may be loaded at once.
        folder: A private folder for the models' sockets.
        store: The stored responses that they share.
    """

    def __init__(self, specs: Sequence[ModelSpec], limits: PoolLimits, folder: Path, store: StoreAddress) -> None:
        self.models = {spec.name: Model(spec, folder / str(number)) for number, spec in enumerate(specs)}
        self.has_stopped = False
        self._limits = limits
        self._store = store
        self._turn_to_load = asyncio.Lock()
        self._leaving: set[asyncio.Task[None]] = set()  # They wait for the processes that were told to end.
        self._watching: set[asyncio.Task[None]] = set()

    @property
    def loaded(self) -> list[Model]:
        return [model for model in self.models.values() if model.status == "loaded"]

    def check_health(self) -> None:
        """Raises a 503 if the server is stopping."""
        if self.has_stopped:
            raise ApiError(503, "The server is shutting down. Send the request again later.")

    @asynccontextmanager
    async def use(self, model: Model) -> AsyncIterator[ModelProcess]:
        """Loads a model if need be, and keeps it loaded inside the block.

        Raises:
            ApiError: If it does not load, has just failed, or has too many requests waiting for it.
        """
        self.check_health()
        if model.loading and model.num_requests > model.spec.settings.max_queued_requests:
            raise ApiError(429, f"The model {model.name!r} is loading, and its queue is full. Try again later.")
        model.num_requests += 1
        try:
            loading = self._start_loading(model)
            if loading:
                await asyncio.wait([loading])  # It goes on if this request is cancelled.
            self.check_health()
            if model.process is None or model.loading:
                raise _unavailable(model)
            yield model.process
        finally:
            model.num_requests -= 1
            model.last_used = time.monotonic()

    def tend(self) -> None:
        """Loads the models that are kept, and unloads those that are idle or in the way. Call it often."""
        now = time.monotonic()
        for model in self.models.values():
            if model.spec.is_kept:
                self._start_loading(model)
        for model in self._idle():
            if now - model.last_used >= (model.spec.idle_seconds or 0):
                self._unload(model, f"it has been idle for {model.spec.idle_seconds:g} s")
        idle = self._idle()
        if idle and not self._leaving and self._is_memory_short():
            self._unload(idle[0], "memory is short")

    async def close(self) -> None:
        """Ends all processes. Their open requests get an error."""
        self.has_stopped = True
        loading = [model.loading for model in self.models.values() if model.loading]
        for task in loading:
            task.cancel()
        await asyncio.gather(*loading, return_exceptions=True)
        for model in self.models.values():
            self._stop_process(model)
        await asyncio.gather(*self._leaving)

    def _idle(self) -> list[Model]:
        """Returns the models that may be unloaded now, the least recently used first."""
        idle = [model for model in self.loaded if not model.num_requests and not model.spec.is_kept]
        return sorted(idle, key=lambda model: model.last_used)

    def _is_memory_short(self) -> bool:
        memories = [model.process.memory() for model in self.models.values() if model.process]
        if len(memories) < 2:  # A lone model would only be loaded again for each request.
            return False
        resident = sum(memory.resident for memory in memories)
        if self._limits.max_bytes and resident > self._limits.max_bytes:
            return True
        free = available_memory() - sum(memory.mapped for memory in memories)
        return free < min(_RESERVE_SHARE * (resident + free), _MAX_RESERVE_BYTES)

    def _unload(self, model: Model, reason: str) -> None:
        logger.info("Unloading %r, because %s.", model.name, reason)
        self._stop_process(model)

    def _stop_process(self, model: Model) -> None:
        if model.process:
            _start_task(model.process.stop(), self._leaving)
            model.process = None

    def _start_loading(self, model: Model) -> asyncio.Task[None] | None:
        """Returns the task that loads the model. There is none if it is loaded, or may not be tried again yet."""
        if not (model.process or model.loading) and time.monotonic() >= model.retry_time:
            model.loading = asyncio.create_task(self._load(model))
        return model.loading

    async def _load(self, model: Model) -> None:
        try:
            async with self._turn_to_load:
                if model.num_requests or model.spec.is_kept:  # Its clients may have given up.
                    await self._load_in_turn(model)
        except Exception as error:  # As when the system has no room for another process.
            self._stop_process(model)
            model.fail(f"The model {model.name!r} has not loaded ({describe(error)}).", model.next_backoff())
        finally:
            model.loading = None

    async def _load_in_turn(self, model: Model) -> None:
        if len(self.loaded) == self._limits.max_models and not await self._make_room_for(model, count=1):
            reason = f"The model {model.name!r} has not loaded: --max_loaded_models others are in use all the time."
            model.fail(reason, backoff_seconds=0)
            return
        failure = await self._attempt(model)
        count: int | None = 1
        while failure and failure.lacks_memory and await self._make_room_for(model, count):
            failure = await self._attempt(model)
            count = None  # Each attempt takes seconds.
        if failure:
            model.fail(f"The model {model.name!r} has not loaded. {failure.reason}", model.next_backoff())

    async def _make_room_for(self, model: Model, count: int | None) -> bool:
        """Unloads so many idle models, or all of them, after waiting for one. Returns whether there was any."""
        deadline = time.monotonic() + _ROOM_SECONDS
        num_loaded = len(self.loaded)
        while not self._idle():
            if len(self.loaded) < num_loaded:  # One has gone for another reason.
                return True
            if all(other.spec.is_kept for other in self.loaded) or time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        for other in self._idle()[:count]:
            self._unload(other, f"{model.name!r} needs room")
        return True

    async def _attempt(self, model: Model) -> Failed | None:
        """Starts the model's process once the memory of those that are leaving is free, and loads the model."""
        while self._leaving:
            await asyncio.wait(self._leaving)
        logger.info("Loading %r.", model.name)
        start_time = time.monotonic()
        process = await ModelProcess.start(Start(model.spec, model.socket_path, self._store))
        model.process = process
        failure = await process.load()
        if failure:
            model.process = None
            return failure
        model.failure = None
        model.num_loads += 1
        model.last_used = time.monotonic()
        logger.info("Loaded %r in %.1f s, in process %d.", model.name, model.last_used - start_time, process.pid)
        _start_task(self._watch(model, process), self._watching)
        return None

    async def _watch(self, model: Model, process: ModelProcess) -> None:
        """Waits for a loaded model's process to end, which is a crash unless the model was unloaded."""
        start_time = time.monotonic()
        ending = await process.wait()
        has_crashed = model.process is process
        if not has_crashed or time.monotonic() - start_time > _STABLE_SECONDS:
            model.backoff_seconds = 0
        if not has_crashed:
            return
        self._stop_process(model)
        reason = f"The model {model.name!r} has crashed. {ending}"
        if model.spec.settings.allow_weight_updates:  # It would answer with the checkpoint's weights again.
            model.fail(f"{reason} Its updated weights are lost, so restart the server.", math.inf)
        else:
            model.fail(reason, model.backoff_seconds)
            model.next_backoff()


def _start_task(work: Coroutine[Any, Any, None], tasks: set[asyncio.Task[None]]) -> None:
    """Runs the work in a task, which is in the set until it ends."""
    task = asyncio.create_task(work)
    tasks.add(task)
    task.add_done_callback(tasks.discard)


def _unavailable(model: Model) -> ApiError:
    error = ApiError(503, model.failure or f"The model {model.name!r} is not loaded. Send the request again.")
    if model.retry_time < math.inf:
        error.headers["Retry-After"] = str(max(1, round(model.retry_time - time.monotonic())))
    return error
