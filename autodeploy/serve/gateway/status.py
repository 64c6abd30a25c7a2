"""The gateway's routes that report on all models. None of them loads a model, or keeps one loaded."""

import asyncio
import json
from collections.abc import Iterable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response

from autodeploy.serve.errors import ApiError
from autodeploy.serve.gateway.metrics import render_metrics
from autodeploy.serve.gateway.pool import Model, ModelPool
from autodeploy.serve.gateway.relay import fetch
from autodeploy.serve.json_response import JsonResponse
from autodeploy.serve.metrics import MEDIA_TYPE
from autodeploy.serve.routes.status import model_card, version

_REPORT_SECONDS = 2  # A model that takes longer is left out, so that it cannot hide the others.

router = APIRouter()
router.add_api_route("/version", version)


async def _pool_of(request: Request) -> ModelPool:
    return request.app.state.pool


CurrentPool = Annotated[ModelPool, Depends(_pool_of)]


@router.get("/health")
async def health(pool: CurrentPool) -> Response:
    """Answers 200, also while a model has failed: restarting the server for it would stop the others."""
    pool.check_health()
    return Response()


@router.get("/health_generate")
async def health_generate(pool: CurrentPool) -> Response:
    """Generates one token with each model that is loaded."""
    pool.check_health()
    models = pool.loaded
    answers = await asyncio.gather(*(fetch(model, "/health_generate") for model in models))
    if any(answer is None and model.status == "loaded" for model, answer in zip(models, answers, strict=True)):
        raise ApiError(503, "A model is loaded, but has not generated a token. The log has the cause.")
    return Response()


@router.get("/v1/models")
async def models(pool: CurrentPool) -> Response:
    """Lists the models and their LoRA adapters, loaded or not."""
    cards = await _all_cards(pool.models.values())
    return JsonResponse({"object": "list", "data": list(cards.values())})


@router.get("/v1/models/{name:path}")
async def model(name: str, pool: CurrentPool) -> Response:
    """Describes a model or a LoRA adapter."""
    cards = await _all_cards(pool.models.values())
    if name not in cards:
        raise ApiError(404, f"There is no model {name!r:.80}. /v1/models lists them.", "model", "model_not_found")
    return JsonResponse(cards[name])


@router.get("/prometheus/metrics")
async def prometheus_metrics(request: Request, pool: CurrentPool) -> Response:
    """Returns the series of the loaded models, and those of the pool."""
    loaded = pool.loaded
    pages = await asyncio.gather(*(_fetch_report(model, "/prometheus/metrics") for model in loaded))
    texts = {model.name: page.decode() for model, page in zip(loaded, pages, strict=True) if page}
    error_counts = dict(request.app.state.error_counts)
    return Response(await asyncio.to_thread(render_metrics, pool, texts, error_counts), media_type=MEDIA_TYPE)


async def cards_of(model: Model) -> dict[str, dict[str, Any]]:
    """Returns the entries of /v1/models for a model and its adapters, by name."""
    listing = await _fetch_report(model, "/v1/models") if model.status == "loaded" else None
    if listing:
        cards = json.loads(listing)["data"]
    else:
        cards = [model_card(model.name)]
        cards += [model_card(name) | {"parent": model.name} for name, _ in model.spec.settings.lora]
    state = {"status": model.status}
    if model.failure:
        state["error"] = model.failure
    return {card["id"]: card | state for card in cards}


async def _all_cards(models: Iterable[Model]) -> dict[str, dict[str, Any]]:
    return {name: card for cards in await asyncio.gather(*map(cards_of, models)) for name, card in cards.items()}


async def _fetch_report(model: Model, path: str) -> bytes | None:
    try:
        return await asyncio.wait_for(fetch(model, path), _REPORT_SECONDS)
    except TimeoutError:
        return None
