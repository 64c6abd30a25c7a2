"""The routes that report on the server: its models, its health and its metrics."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Request, Response

from autodeploy import SamplingParams, __version__
from autodeploy.serve.errors import ApiError
from autodeploy.serve.json_response import JsonResponse
from autodeploy.serve.metrics import MEDIA_TYPE
from autodeploy.serve.service import CurrentService, Service

_STARTED = int(time.time())

router = APIRouter()


@router.get("/health")
async def health(service: CurrentService) -> Response:
    """Answers 200, or 503 if the engine has failed or the server is stopping."""
    service.check_health()
    return Response()


@router.get("/health_generate")
async def health_generate(request: Request, service: CurrentService) -> Response:
    """Checks the engine by generating one token.

    This needs neither an API key nor room in the queue, so all who ask at the same time share that one token.
    A model that is asleep is healthy without it: a restart would lose its updated weights.
    """
    if service.llm.refusal:
        return await health(service)
    state = request.app.state
    if not hasattr(state, "probe") or state.probe.done():
        state.probe = asyncio.create_task(_generate_one_token(service))
    await asyncio.shield(state.probe)
    return Response()


async def _generate_one_token(service: Service) -> None:
    generation = service.admit(0)
    if service.llm.labels:
        await service.run_in_thread(lambda: generation.submit_classification([0]), is_slow=False)
    elif service.llm.only_embeds:
        await service.run_in_thread(lambda: generation.submit_embedding([0]), is_slow=False)
    else:
        await service.run_in_thread(lambda: generation.submit([0], SamplingParams(max_tokens=1), False), is_slow=False)
    try:
        await generation.results[0]
    finally:
        service.check_health()


@router.get("/version")
async def version() -> Response:
    """Returns the version of autodeploy."""
    return JsonResponse({"version": __version__})


@router.get("/v1/models")
async def models(service: CurrentService) -> Response:
    """Lists the model and its LoRA adapters."""
    return JsonResponse({"object": "list", "data": list(_model_cards(service).values())})


@router.get("/v1/models/{name:path}")
async def model(name: str, service: CurrentService) -> Response:
    """Describes the model or one of its LoRA adapters."""
    cards = _model_cards(service)
    if name not in cards:
        message = f"This server has only the model {service.model_name!r}"
        if len(cards) > 1:
            message += " and the adapters that /v1/models lists"
        raise ApiError(404, f"{message}.", "model")
    return JsonResponse(cards[name])


def model_card(name: str) -> dict[str, Any]:
    """Returns the fields that OpenAI lists for a model."""
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "autodeploy"}


def _model_cards(service: Service) -> dict[str, dict[str, Any]]:
    card = model_card(service.model_name)
    card["max_model_len"] = service.llm.args.max_seq_len
    adapters = {name: card | {"id": name, "parent": service.model_name} for name in service.llm.adapters}
    return {service.model_name: card} | adapters


@router.get("/metrics")
async def metrics(service: CurrentService) -> Response:
    """Returns a record for each engine step since the last call."""
    if service.llm.args.runtime == "demollm":
        return JsonResponse([])
    return JsonResponse(await asyncio.to_thread(service.llm.get_stats, 0))


@router.get("/prometheus/metrics")
async def prometheus_metrics(request: Request, service: CurrentService) -> Response:
    """Returns the load, the counts and the latencies in Prometheus' text format."""
    return Response(await service.render_metrics(request.app.state.error_counts), media_type=MEDIA_TYPE)
