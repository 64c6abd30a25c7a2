"""The gateway's application. It answers for the server as a whole, and relays every other request to one model."""

import asyncio
from dataclasses import replace
from functools import partial

from fastapi import FastAPI, Request
from pydantic import BaseModel
from starlette.routing import Match
from starlette.types import Receive, Scope, Send

from autodeploy.errors import suggestion
from autodeploy.serve import page, responses
from autodeploy.serve.app import empty_app, model_app
from autodeploy.serve.body import SMALL_BODY, parse_body
from autodeploy.serve.errors import ApiError
from autodeploy.serve.gateway import status
from autodeploy.serve.gateway.pool import Model, ModelPool
from autodeploy.serve.gateway.relay import relay
from autodeploy.serve.limits import Name
from autodeploy.serve.responses.store import ResponseStore
from autodeploy.serve.settings import ServerSettings


class _Addressed(BaseModel):
    """All that the gateway reads of a body."""

    model: Name | None = None


def create_gateway(pool: ModelPool, settings: ServerSettings, store: ResponseStore) -> FastAPI:
    """Builds the application that serves the models of a pool."""
    app = empty_app(settings)
    app.state.pool = pool
    app.state.responses = store
    app.include_router(status.router)
    app.include_router(responses.stored_router)
    app.include_router(page.files_router)
    relayed = model_app(replace(settings, otlp_traces_endpoint=None))  # It never runs. It tells which routes there are.
    app.openapi = relayed.openapi  # type: ignore[method-assign]
    app.router.default = partial(_relay_request, relayed)
    return app


async def _relay_request(relayed: FastAPI, scope: Scope, receive: Receive, send: Send) -> None:
    if not any(route.matches(dict(scope))[0] is Match.FULL for route in relayed.routes):
        await relayed.router(scope, receive, send)  # It answers 404 or 405.
        return
    request = Request(scope, receive)
    pool: ModelPool = request.app.state.pool
    body = await request.body()
    model = await _find_model(pool, await _name_in_body(request, body) or _name_in_query(request, pool))
    async with pool.use(model):
        await relay(model, scope, body, send)


async def _name_in_body(request: Request, body: bytes) -> str | None:
    if not body or "json" not in request.headers.get("content-type", "").lower():
        return None
    parse = partial(parse_body, body, _Addressed, request.app.state.settings)
    addressed = parse() if len(body) <= SMALL_BODY else await asyncio.to_thread(parse)
    return addressed.model


def _name_in_query(request: Request, pool: ModelPool) -> str | None:
    """The query cannot name an adapter: the model's server reads only the body, and would answer without it."""
    name = request.query_params.get("model")
    if name and name not in pool.models and len(pool.models) > 1:
        message = f"There is no model {name!r:.80}. /v1/models lists them. Name an adapter as model in the body."
        raise ApiError(404, message + suggestion(name[:256], pool.models), "model", "model_not_found")
    return name


async def _find_model(pool: ModelPool, name: str | None) -> Model:
    """Returns the model of this name, or the one that has an adapter of this name."""
    if len(pool.models) == 1:  # Its own server decides about the name.
        return next(iter(pool.models.values()))
    if not name:
        message = "This server has several models. Name one as model in the body, or as ?model=NAME."
        raise ApiError(400, f"{message} /v1/models lists them.", "model")
    if name in pool.models:
        return pool.models[name]
    owners = {adapter: model for model in pool.models.values() for adapter, _ in model.spec.settings.lora}
    if name not in owners:
        updated = [model for model in pool.loaded if model.spec.settings.allow_adapter_updates]
        having = [model for model in updated if name in await status.cards_of(model)]
        if len(having) > 1:
            raise ApiError(400, f"Several models have an adapter {name!r:.80}. Unload all but one.", "model")
        if having:
            return having[0]
    if name not in owners:
        hint = suggestion(name[:256], [*pool.models, *owners])
        raise ApiError(404, f"There is no model {name!r:.80}. /v1/models lists them.{hint}", "model", "model_not_found")
    return owners[name]
