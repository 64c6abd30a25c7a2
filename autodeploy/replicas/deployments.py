"""The deployments of Ray Serve, and the front's way to the replicas through a handle."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import ray
from fastapi import FastAPI
from ray import cloudpickle, serve
from ray.actor import ActorHandle
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from autodeploy.core.outputs import EngineOutput
from autodeploy.errors import OptionError, RequestError, describe
from autodeploy.replicas.behind_proxy import BehindProxyMiddleware, log_through_serve
from autodeploy.replicas.counters import ReplicaCounters
from autodeploy.replicas.errors import ReplicaLostError
from autodeploy.replicas.front import FrontLLM
from autodeploy.replicas.mailbox import Inbox, Mailbox, Outbox, Part
from autodeploy.replicas.messages import ModelDescription
from autodeploy.replicas.replica import Replica
from autodeploy.replicas.scaling import ALL_REQUESTS, ReplicaPlan
from autodeploy.replicas.ticket import Ticket
from autodeploy.serve.app import create_app
from autodeploy.serve.settings import ServerSettings
from autodeploy.utils.heap import trim_heap

logger = logging.getLogger(__name__)

_ROUTER = "autodeploy.replicas.router:PrefixAndLoadRouter"
_HEALTH_CHECK_SECONDS = 2  # A dead replica is replaced only after its next check.
_COUNTERS_SECONDS = 1
_START_ATTEMPTS = 3
_STATS_SECONDS = 5
_QUIET = {"enable_access_log": False}  # Serve would log a line for each call.
_LOSSES = (
    RayActorError,
    NodeDiedError,
    ObjectLostError,  # A large output lies in the memory of the replica's node.
    OutOfMemoryError,  # Ray has killed the replica, because its node was nearly full.
)


class Engine:
    """The deployment whose replicas hold the model."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._replica = Replica(options, on_failure=_exit)
        self._outboxes = WeakValueDictionary[ActorHandle[Mailbox], Outbox]()  # Each lasts while a request uses it.

    async def generate(self, ticket: None, mailbox: ActorHandle[Mailbox], key: int, *arguments: Any) -> Part:
        outbox = self._outboxes.setdefault(mailbox, Outbox(mailbox.put.remote))
        async with aclosing(self._replica.generate(*arguments)) as batches:
            return await outbox.send(key, batches)

    async def describe(self, counters: None) -> bytes:
        return await asyncio.to_thread(_pickled, self._replica.description)

    async def check_adapter(self, path: str) -> Exception | None:
        return await self._replica.check_adapter(path)

    async def drain_stats(self) -> list[dict[str, Any]]:
        name = serve.get_replica_context().replica_id.unique_id
        return [record | {"replica": name} for record in self._replica.drain_stats()]

    async def record_routing_stats(self) -> dict[str, int]:
        return self._replica.counters()

    async def check_health(self) -> None:
        self._replica.check_health()
        await asyncio.to_thread(trim_heap)


def _exit(error: BaseException) -> NoReturn:
    """Ends a replica whose engine has stopped. Until its next health check, its low load would attract requests."""
    logger.error("The replica ends, because its engine has stopped (%s).", describe(error))
    os._exit(1)


def _pickled(description: ModelDescription) -> bytes:
    """Pickles a description, with any code of the checkpoint's own that it needs, since the front has no files."""
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers_modules."):
            cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(description)


class HandleReplicas:
    """The `Replicas` behind a handle of the `Engine` deployment."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self._handle = handle
        self._generate: Any = None

    async def generate(self, ticket: Ticket, *arguments: Any) -> AsyncGenerator[list[EngineOutput], None]:
        if self._inbox.is_lost:
            ray.kill(self._mailbox)
            self._start_mailbox()
        mailbox = self._mailbox

        async def call(key: int) -> Part:
            response = self._generate.remote(ticket, mailbox, key, *arguments)
            try:
                return await response
            except asyncio.CancelledError:
                response.cancel()
                raise

        with ticket, _translated_errors():
            async with aclosing(self._inbox.receive(call)) as batches:
                async for batch in batches:
                    yield batch

    async def describe(self, counters: ReplicaCounters) -> ModelDescription:
        self._start_mailbox()
        with _translated_errors():
            pickled = await self._handle.describe.remote(counters)
            await self._mailbox.__ray_ready__.remote()
        self._generate = self._handle.options(method_name="generate")  # It now shares the router.
        return cloudpickle.loads(pickled)

    def _start_mailbox(self) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        self._mailbox = ray.remote(Mailbox).options(num_cpus=0, scheduling_strategy=here).remote()
        self._inbox = Inbox(self._mailbox.take.remote)

    async def check_adapter(self, path: str) -> Exception | None:
        with _translated_errors():
            return await self._handle.check_adapter.remote(path)

    async def drain_stats(self) -> list[dict[str, Any]]:
        try:
            response = self._handle.broadcast("drain_stats")
            replies = await response.results_async(timeout_s=_STATS_SECONDS, return_exceptions=True)
        except (DeploymentUnavailableError, TimeoutError):
            return []
        return [record for reply in replies if isinstance(reply, list) for record in reply]


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except _LOSSES as error:
        raise ReplicaLostError(type(error).__name__) from None
    except RayTaskError as error:
        raise error.cause from None
    except DeploymentUnavailableError:
        raise RequestError("No replica can be started. `serve status` says why.") from None


@serve.ingress()
class Front:
    """The deployment that runs the HTTP server's application."""

    def __init__(self, engine: DeploymentHandle, max_replicas: int, settings: ServerSettings) -> None:
        if serve.get_replica_context().world_size > 1:
            raise OptionError(
                "The deployment Front must have one replica, because it keeps the stored responses and the names of"
                " adapters. For more, deploy the application several times."
            )
        log_through_serve()
        self._app = create_app(FrontLLM(HandleReplicas(engine), max_replicas).as_llm(), settings)
        self._app.add_middleware(BehindProxyMiddleware)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def check_health(self) -> None:
        await asyncio.to_thread(trim_heap)


def bind_engine(plan: ReplicaPlan, settings: ServerSettings) -> serve.Application:
    """Returns the application of the replicas alone."""
    deployment = serve.deployment(
        Engine,
        **plan.deployment_options(),
        request_router_config=RequestRouterConfig(
            request_router_class=_ROUTER, request_routing_stats_period_s=_COUNTERS_SECONDS
        ),
        graceful_shutdown_timeout_s=settings.drain_seconds,
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        max_constructor_retry_count=_START_ATTEMPTS,
        logging_config=_QUIET,
    )
    return deployment.bind(plan.llm_options)


def bind_front(plan: ReplicaPlan, settings: ServerSettings) -> serve.Application:
    """Returns the application of the front and the replicas."""
    deployment = serve.deployment(
        Front,
        ray_actor_options={"num_cpus": 0},  # So it fits on a head node, which is never scaled down.
        max_ongoing_requests=ALL_REQUESTS,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        max_constructor_retry_count=_START_ATTEMPTS,
    )
    return deployment.bind(bind_engine(plan, settings), plan.scaling.most_replicas, settings)
